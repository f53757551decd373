//! Which shard owns a key. No I/O.

mod flows;
mod hash;
mod key;
mod partition_hash;
mod rule;
mod spec;
mod sql;
mod topology;

pub use hash::{Hash, Token};
pub use key::{Key, KeyType, Micros};
pub use spec::{Scheme, Spec, Splits};
pub use topology::{Homes, Side, Topology};

use rule::Rule;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// A shard's place among the sorted names of a move's shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShardId(pub usize);

/// A [`Spec`] made ready for lookups.
#[derive(Clone, Debug)]
pub struct Placement {
    spec: Spec,
    rule: Rule,
    /// Indexed by what the rule computes.
    owners: Vec<ShardId>,
    pins: foldhash::HashMap<Box<[u8]>, ShardId>,
    null_owner: Option<ShardId>,
    /// Those in service, each once, in the order of the plan.
    shards: Vec<ShardId>,
}

impl Placement {
    /// `names` is sorted, and holds every shard of the spec.
    pub fn new(spec: Spec, names: &[String]) -> Self {
        let id = |name: &String| ShardId(names.binary_search(name).expect("a shard of the move"));
        let (rule, owners) = Rule::new(&spec, id);
        let pins = spec.pins.iter().map(|(key, name)| (key.as_bytes().into(), id(name))).collect();
        let null_owner = spec.null_key.as_ref().map(id).or((rule == Rule::Constant).then(|| owners[0]));
        Self { shards: spec.names().into_iter().map(id).collect(), spec, rule, owners, pins, null_owner }
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn shards(&self) -> &[ShardId] {
        &self.shards
    }

    /// Whether the owner depends on the key at all.
    pub fn needs_key(&self) -> bool {
        self.rule != Rule::Constant || self.shards.len() > 1
    }

    /// `None` for NULL without `null_key`, for a type that [`Self::objection`] rules out, and for a
    /// key that a directory does not list.
    pub fn owner(&self, key: Key) -> Option<ShardId> {
        if key == Key::Null { self.null_owner } else { self.pinned(key).or_else(|| self.unpinned(key)) }
    }

    /// For the SQL of a shard that knows of further keys. `shard` may lie past the shards of the move.
    pub fn pin_unless_pinned(&mut self, key: &str, shard: ShardId) {
        self.pins.entry(key.as_bytes().into()).or_insert(shard);
    }

    /// Whether a lookup computes a hash.
    pub fn hashes(&self) -> bool {
        self.spec.scheme.hash().is_some_and(|hash| hash != Hash::Identity)
    }

    fn pinned(&self, key: Key) -> Option<ShardId> {
        if self.pins.is_empty() { None } else { key.with_text(|text| self.pins.get(text).copied())? }
    }

    fn unpinned(&self, key: Key) -> Option<ShardId> {
        Some(self.owners[self.rule.index(key)?])
    }

    pub fn is_ring(&self) -> bool {
        matches!(self.spec.scheme, Scheme::Ring { .. })
    }

    /// A ring's preference list: the owner, and then each other shard as it comes round the ring.
    /// `None` for any other scheme.
    pub fn replicas(&self, key: Key) -> Option<impl Iterator<Item = ShardId>> {
        let start = self.rule.index(key).filter(|_| self.is_ring())?;
        let (round, mut seen) = (self.owners[start..].iter().chain(&self.owners[..start]), BTreeSet::new());
        Some(self.pinned(key).into_iter().chain(round.copied()).filter(move |&shard| seen.insert(shard)))
    }

    /// Whether keys of this type have owners.
    pub fn takes(&self, key_type: KeyType) -> bool {
        self.rule.takes(key_type) && (self.pins.is_empty() || key_type != KeyType::Timestamp)
    }

    /// Why a column of this type cannot be placed as the plan means it, if it cannot.
    pub fn objection(&self, key_type: KeyType) -> Option<String> {
        let hexadecimal = |bound: &String| bound.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f' | '-'));
        let why = match (&self.rule, key_type) {
            (Rule::TextBounds(bounds, _), KeyType::Uuid) if !bounds.iter().all(hexadecimal) => {
                "the splits of a uuid key must be written in lower-case hexadecimal"
            }
            _ if self.takes(key_type) => {
                return self.pinned_keys(key_type).find_map(|(written, key)| {
                    let (text, written) =
                        (key.text().filter(|text| text.as_bytes() != written)?, String::from_utf8_lossy(written));
                    Some(format!("the pin {written:?} must be written {text:?}, as PostgreSQL prints it"))
                });
            }
            (_, KeyType::Timestamp) => "a date or timestamp needs the scheme `range` with dates as splits, and no pins",
            (Rule::TextBounds(..), _) => "its splits are text or dates, and the key is an integer",
            _ => "`identity` and integer splits need an integer key",
        };
        Some(why.to_owned())
    }

    /// The pins that are values of a type, each as it is written.
    pub fn pinned_keys(&self, key_type: KeyType) -> impl Iterator<Item = (&[u8], Key<'_>)> {
        self.pins.keys().filter_map(move |text| Some((&**text, Key::from_text(key_type, Some(text))?)))
    }
}
