//! A placement as a plan states it, with the defaults filled in. The map publishes this form.

use super::{Hash, Token};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub shards: Vec<String>,
    #[serde(flatten)]
    pub scheme: Scheme,
    /// By the text of a key, the shard that overrides the scheme.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pins: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub null_key: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "scheme", rename_all = "lowercase")]
pub enum Scheme {
    Single,
    Modulo {
        hash: Hash,
    },
    /// Each shard has ascending ranges of slots, first to last, and no two of its ranges touch.
    Slots {
        hash: Hash,
        count: u32,
        slots: BTreeMap<String, Vec<(u32, u32)>>,
    },
    /// A weight of 1 is left out.
    Ring {
        hash: Hash,
        vnodes: u32,
        weights: BTreeMap<String, u32>,
    },
    Rendezvous {
        hash: Hash,
    },
    Jump {
        hash: Hash,
    },
    Range {
        hash: Option<Hash>,
        splits: Splits,
    },
    /// Pins alone. Other keys stay wherever they are.
    Directory,
}

/// Ascending. `Unsigned` is for tokens that may not fit a signed integer. Dates and timestamps are text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Splits {
    Signed(Vec<i64>),
    Unsigned(Vec<u64>),
    Text(Vec<String>),
}

impl Splits {
    /// For ascending tokens of one hash.
    pub fn of_tokens(tokens: &[Token]) -> Self {
        match tokens.iter().map(|&token| i64::try_from(token)).collect() {
            Ok(signed) => Self::Signed(signed),
            Err(_) => Self::Unsigned(tokens.iter().map(|&token| token as u64).collect()),
        }
    }
}

impl Spec {
    pub fn new(shards: Vec<String>, scheme: Scheme) -> Self {
        Self { shards, scheme, pins: BTreeMap::new(), null_key: None }
    }

    /// Each shard once: those of the scheme in its order, then those that only have pins, then that of NULL.
    pub fn names(&self) -> Vec<&String> {
        let (pinned, mut seen) = (self.pins.values().collect::<BTreeSet<_>>(), BTreeSet::new());
        self.shards.iter().chain(pinned).chain(&self.null_key).filter(|&name| seen.insert(name)).collect()
    }

    /// Whether the two are the same but for an order of shards that does not matter.
    pub fn matches(&self, other: &Self) -> bool {
        let same_shards = match self.scheme {
            Scheme::Modulo { .. } | Scheme::Jump { .. } | Scheme::Range { .. } => self.shards == other.shards,
            _ => BTreeSet::from_iter(&self.shards) == BTreeSet::from_iter(&other.shards),
        };
        same_shards && (&self.scheme, &self.pins, &self.null_key) == (&other.scheme, &other.pins, &other.null_key)
    }
}

impl Scheme {
    /// From the holder of each slot in turn.
    pub fn slots<'a>(hash: Hash, holders: impl IntoIterator<Item = &'a str>) -> Self {
        let (mut count, mut slots) = (0, BTreeMap::<&str, Vec<(u32, u32)>>::new());
        for holder in holders {
            let ranges = slots.entry(holder).or_default();
            match ranges.last_mut() {
                Some((_, last)) if *last + 1 == count => *last = count,
                _ => ranges.push((count, count)),
            }
            count += 1;
        }
        Self::Slots { hash, count, slots: slots.into_iter().map(|(name, ranges)| (name.to_owned(), ranges)).collect() }
    }

    /// `count` slots in equal runs, in the order of the shards.
    pub fn even_slots(hash: Hash, count: u32, shards: &[String]) -> Self {
        let count = count as usize;
        Self::slots(hash, (0..count).map(|slot| shards[slot * shards.len() / count].as_str()))
    }

    pub fn hash(&self) -> Option<Hash> {
        match *self {
            Self::Single | Self::Directory => None,
            Self::Range { hash, .. } => hash,
            Self::Modulo { hash }
            | Self::Slots { hash, .. }
            | Self::Ring { hash, .. }
            | Self::Rendezvous { hash }
            | Self::Jump { hash } => Some(hash),
        }
    }
}
