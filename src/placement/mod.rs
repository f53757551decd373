//! Which shard owns a key. No I/O.

mod key;
mod sql;
mod topology;

pub use key::{Hash, Key, KeyType, Token};
pub use topology::{Homes, Side, Topology};

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// A shard's place among the sorted names of a move's shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShardId(pub usize);

/// A placement as a plan states it, with the defaults filled in. The map publishes this form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub shards: Vec<String>,
    #[serde(flatten)]
    pub scheme: Scheme,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub null_key: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "scheme", rename_all = "lowercase")]
pub enum Scheme {
    Single,
    Modulo { hash: Hash },
    Ring { hash: Hash, vnodes: u32, weights: BTreeMap<String, u32> },
    Range { hash: Option<Hash>, splits: Splits },
}

/// Ascending. `Unsigned` is for tokens that may not fit a signed integer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Splits {
    Signed(Vec<i64>),
    Unsigned(Vec<u64>),
    Text(Vec<String>),
}

impl Spec {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.shards.iter().chain(&self.null_key)
    }
}

/// A [`Spec`] made ready for lookups.
#[derive(Clone, Debug)]
pub struct Placement {
    spec: Spec,
    rule: Rule,
    /// Indexed by what the rule computes.
    owners: Vec<ShardId>,
    null_owner: Option<ShardId>,
    /// Each once, in the order of the plan.
    shards: Vec<ShardId>,
}

#[derive(Clone, Debug)]
enum Rule {
    Constant,
    Remainder(Hash),
    /// The number of bounds at or below the token. Rings and numeric ranges both come to this.
    TokenBounds(Hash, Vec<Token>),
    TextBounds(Vec<String>),
}

impl Placement {
    /// `names` is sorted, and holds every shard of the spec.
    pub fn new(spec: Spec, names: &[String]) -> Self {
        let id = |name: &String| ShardId(names.binary_search(name).expect("a shard of the move"));
        let mut owners: Vec<_> = spec.shards.iter().map(id).collect();
        let rule = match &spec.scheme {
            Scheme::Single => Rule::Constant,
            Scheme::Modulo { hash } => Rule::Remainder(*hash),
            Scheme::Range { hash, splits } => {
                let hash = hash.unwrap_or(Hash::Identity);
                match splits {
                    Splits::Signed(at) => Rule::TokenBounds(hash, at.iter().map(|&n| n.into()).collect()),
                    Splits::Unsigned(at) => Rule::TokenBounds(hash, at.iter().map(|&n| n.into()).collect()),
                    Splits::Text(at) => Rule::TextBounds(at.clone()),
                }
            }
            Scheme::Ring { hash, vnodes, weights } => {
                let mut points = Vec::new();
                for name in &spec.shards {
                    for v in 0..vnodes * weights.get(name).unwrap_or(&1) {
                        let token = hash.token(Key::Text(format!("{name}#{v}").as_bytes()));
                        points.push((token.expect("a ring hashes text"), id(name)));
                    }
                }
                points.sort_unstable();
                points.dedup_by_key(|point| point.0);
                // A point owns the tokens up to itself; those past the last wrap to the first.
                owners = points.iter().chain(points.first()).map(|point| point.1).collect();
                let bounds = points.iter().map(|point| point.0 + 1);
                Rule::TokenBounds(*hash, bounds.filter(|bound| hash.tokens().contains(bound)).collect())
            }
        };
        let mut seen = BTreeSet::new();
        let shards = spec.names().map(id).filter(|&shard| seen.insert(shard)).collect();
        let only = matches!(rule, Rule::Constant).then(|| owners[0]);
        let null_owner = spec.null_key.as_ref().map(id).or(only);
        Self { spec, rule, owners, null_owner, shards }
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn shards(&self) -> &[ShardId] {
        &self.shards
    }

    /// Whether the owner depends on the key at all.
    pub fn needs_key(&self) -> bool {
        !matches!(self.rule, Rule::Constant) || self.shards.len() > 1
    }

    /// `None` for NULL without `null_key`, and for a type that [`Self::objection`] rules out.
    pub fn owner(&self, key: Key) -> Option<ShardId> {
        let index = match (&self.rule, key) {
            (_, Key::Null) => return self.null_owner,
            (Rule::Constant, _) => 0,
            (Rule::Remainder(hash), _) => hash.token(key)?.rem_euclid(self.owners.len() as Token) as usize,
            (Rule::TokenBounds(hash, bounds), _) => {
                let token = hash.token(key)?;
                bounds.partition_point(|&bound| bound <= token)
            }
            (Rule::TextBounds(bounds), Key::Text(text)) => bounds.partition_point(|bound| bound.as_bytes() <= text),
            (Rule::TextBounds(_), Key::Integer(_)) => return None,
        };
        Some(self.owners[index])
    }

    /// Why keys of this type cannot be placed, if they cannot.
    pub fn objection(&self, key_type: KeyType) -> Option<&'static str> {
        match (&self.rule, key_type) {
            (Rule::Remainder(Hash::Identity) | Rule::TokenBounds(Hash::Identity, _), KeyType::Uuid | KeyType::Text) => {
                Some("`identity` and integer splits need an integer key")
            }
            (Rule::TextBounds(_), KeyType::Integer) => Some("its splits are text, and the key is an integer"),
            (Rule::TextBounds(bounds), KeyType::Uuid) => {
                let canonical = |c: char| matches!(c, '0'..='9' | 'a'..='f' | '-');
                let odd = bounds.iter().any(|bound| !bound.chars().all(canonical));
                odd.then_some("the splits of a uuid key must be written in lower-case hexadecimal")
            }
            _ => None,
        }
    }

    /// Every pair of owners that one row can have here and under `other`. Exact where the two share
    /// a key, a hash and a kind of rule; otherwise every pair is taken to be possible.
    fn pairs(&self, other: &Self, same_key: bool) -> BTreeSet<(ShardId, ShardId)> {
        fn overlaps<T: Ord>(ours: &[T], theirs: &[T]) -> Vec<(usize, usize)> {
            let index = |bounds: &[T], at: &T| bounds.partition_point(|bound| bound <= at);
            ours.iter().chain(theirs).map(|at| (index(ours, at), index(theirs, at))).chain([(0, 0)]).collect()
        }
        let (n, m) = (self.owners.len(), other.owners.len());
        let every = || self.shards.iter().flat_map(|&a| other.shards.iter().map(move |&b| (a, b))).collect();
        let indexes = match (&self.rule, &other.rule) {
            _ if !same_key => return every(),
            (Rule::TokenBounds(a, ours), Rule::TokenBounds(b, theirs)) if a == b => overlaps(ours, theirs),
            (Rule::TextBounds(ours), Rule::TextBounds(theirs)) => overlaps(ours, theirs),
            (Rule::Remainder(a), Rule::Remainder(b)) if a == b => (0..n * m).map(|t| (t % n, t % m)).collect(),
            _ => return every(),
        };
        let keyed = indexes.into_iter().map(|(i, j)| (self.owners[i], other.owners[j]));
        keyed.chain(self.null_owner.zip(other.null_owner)).collect()
    }
}
