//! The two placements of a move, and who sends rows to whom.

use super::flows::Flows;
use super::{Key, Placement, Scheme, ShardId, Spec};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;
use std::sync::OnceLock;

const SMALL_KEYS: usize = 1 << 15;
/// The most hashes that are spent on them.
const SMALL_KEY_HASHES: usize = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    From,
    To,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::From, Self::To];

    pub fn other(self) -> Self {
        match self {
            Self::From => Self::To,
            Self::To => Self::From,
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::From => "from",
            Self::To => "to",
        })
    }
}

/// A key's owner under each placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Homes {
    pub from: ShardId,
    pub to: ShardId,
}

impl Homes {
    pub fn on(self, side: Side) -> ShardId {
        match side {
            Side::From => self.from,
            Side::To => self.to,
        }
    }

    /// Where `source` sends the row while `side` owns writes. `None` if it stays, or is not its to send.
    pub fn target(self, side: Side, source: ShardId) -> Option<ShardId> {
        (self.on(side) == source && self.from != self.to).then(|| self.on(side.other()))
    }
}

#[derive(Clone, Debug)]
pub struct Topology {
    names: Vec<String>,
    from: Placement,
    to: Placement,
    flows: Flows,
    small_keys: OnceLock<Vec<Homes>>,
}

impl Topology {
    /// `same_key` is false if any table changes its shard key.
    pub fn new(from: Spec, to: Spec, same_key: bool) -> Self {
        let names: BTreeSet<_> = from.names().into_iter().chain(to.names()).cloned().collect();
        let names: Vec<_> = names.into_iter().collect();
        let (mut from, mut to) = (Placement::new(from, &names), Placement::new(to, &names));
        let flows = Flows::new(&from, &to, names.len(), same_key);
        // A directory says nothing of the other keys, so each shard goes on serving those that it has.
        for placement in [&mut from, &mut to].into_iter().filter(|placement| placement.spec.scheme == Scheme::Directory)
        {
            let unlisted: Vec<_> =
                (0..names.len()).map(ShardId).filter(|shard| !placement.shards.contains(shard)).collect();
            placement.shards.extend(unlisted);
        }
        Self { names, from, to, flows, small_keys: OnceLock::new() }
    }

    /// Whether both placements are directories. Then a key with no owner stays wherever it is.
    pub fn is_directory(&self) -> bool {
        self.from.spec.scheme == Scheme::Directory
    }

    /// These shards of a directory have turned out to be new: nothing is served there yet.
    pub fn set_new(&mut self, new: &BTreeSet<ShardId>) {
        self.from.shards.retain(|shard| !new.contains(shard));
    }

    /// For a table that moves whole.
    pub fn add_flow(&mut self, homes: Homes) {
        self.flows.add(homes);
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn name(&self, shard: ShardId) -> &str {
        &self.names[shard.0]
    }

    pub fn id(&self, name: &str) -> Option<ShardId> {
        self.names.binary_search_by(|known| known.as_str().cmp(name)).ok().map(ShardId)
    }

    pub fn all(&self) -> impl Iterator<Item = ShardId> + Clone + use<> {
        (0..self.names.len()).map(ShardId)
    }

    pub fn placement(&self, side: Side) -> &Placement {
        match side {
            Side::From => &self.from,
            Side::To => &self.to,
        }
    }

    pub fn needs_key(&self) -> bool {
        self.from.needs_key() || self.to.needs_key()
    }

    pub fn moves_nothing(&self) -> bool {
        self.flows.is_empty()
    }

    pub fn homes(&self, key: Key) -> Option<Homes> {
        Some(Homes { from: self.from.owner(key)?, to: self.to.owner(key)? })
    }

    /// The homes of the integers from 0 up.
    pub fn small_keys(&self) -> &[Homes] {
        self.small_keys.get_or_init(|| {
            let draws = [&self.from, &self.to].iter().any(|side| matches!(side.spec.scheme, Scheme::Rendezvous { .. }));
            let count = SMALL_KEYS.min(SMALL_KEY_HASHES / if draws { 2 * self.names.len() } else { 2 });
            (0..count as i64).map_while(|key| self.homes(Key::Integer(key))).collect()
        })
    }

    /// Whether the shard is in service while `side` owns writes.
    pub fn serves(&self, side: Side, shard: ShardId) -> bool {
        self.placement(side).shards().contains(&shard)
    }

    pub fn stays(&self, shard: ShardId) -> bool {
        self.serves(Side::From, shard) && self.serves(Side::To, shard)
    }

    /// Whether any shard stays.
    pub fn in_place(&self) -> bool {
        self.all().any(|shard| self.stays(shard))
    }

    /// The shard whose reference tables the [`Self::followers`] follow while `side` owns writes.
    pub fn leader(&self, side: Side) -> ShardId {
        self.placement(side).shards()[0]
    }

    /// The shards out of service while `side` owns writes: new ones, or retired ones.
    pub fn followers(&self, side: Side) -> Vec<ShardId> {
        self.all().filter(|&shard| !self.serves(side, shard)).collect()
    }

    /// The shards that `source` sends to while `side` owns writes.
    pub fn targets(&self, side: Side, source: ShardId) -> BTreeSet<ShardId> {
        let rows = self.all().filter(|&target| {
            self.flows.has(if side == Side::From {
                Homes { from: source, to: target }
            } else {
                Homes { from: target, to: source }
            })
        });
        let leads = source == self.leader(side);
        rows.chain(if leads { self.followers(side) } else { Vec::new() }).collect()
    }

    /// The shards that send anything while `side` owns writes.
    pub fn sources(&self, side: Side) -> Vec<ShardId> {
        self.all().filter(|&shard| !self.targets(side, shard).is_empty()).collect()
    }

    /// The shards that receive anything while `side` owns writes.
    pub fn receivers(&self, side: Side) -> BTreeSet<ShardId> {
        self.all().flat_map(|source| self.targets(side, source)).collect()
    }

    /// The shards that `source` sends to at any time.
    pub fn neighbours(&self, source: ShardId) -> BTreeSet<ShardId> {
        &self.targets(Side::From, source) | &self.targets(Side::To, source)
    }
}
