//! The schemes side by side on one set of keys. Each column is what `reshard plan` would do. No I/O.

use super::reshape::{self, Change, Weights, placed};
use super::share;
use crate::error::{Error, Result};
use crate::placement::{Key, KeyType, Spec};
use crate::plan::default_spec;
use serde::Serialize;
use std::collections::BTreeMap;

pub const MAX_SHARDS: usize = 256;
pub const MAX_KEYS: usize = 5_000_000;
const MOST_KEYS_TRIED: usize = 200_000;
/// The most keys that are looked up, times the shards: rendezvous hashes each key once for each.
const MOST_LOOKUPS: usize = 10_000_000;
/// Each row's label, scheme, and hash if that is not the default.
const ROWS: [(&str, &str, Option<&str>); 7] = [
    ("modulo", "modulo", None),
    ("slots", "slots", None),
    ("ring", "ring", None),
    ("rendezvous", "rendezvous", None),
    ("jump", "jump", None),
    ("range", "range", None),
    ("hash range", "range", Some("md5")),
];

#[derive(Serialize)]
pub struct Contest {
    pub keys: usize,
    /// Fewer, where light keys stand in for each other.
    pub keys_tried: usize,
    pub shards: usize,
    /// Of all the weight.
    pub largest_key_share: f64,
    pub schemes: Vec<Row>,
    /// The schemes that cannot place these keys, each with the reason.
    pub left_out: BTreeMap<&'static str, String>,
}

#[derive(Serialize)]
pub struct Row {
    pub scheme: &'static str,
    /// The largest shard over the mean.
    pub skew: f64,
    pub add: Outcome,
    /// Of the first shard.
    pub drain: Outcome,
}

#[derive(Serialize)]
pub struct Outcome {
    pub share_moved: f64,
    pub skew: f64,
}

/// The integers from 1. The weight of each is its rank to the power of `-exponent`.
pub fn synthetic(count: usize, exponent: f64) -> Vec<(Key<'static>, f64)> {
    (1..=count as i64).map(|key| (Key::Integer(key), (key as f64).powf(-exponent))).collect()
}

/// One key a line, with a tab and a weight if it is not 1. The keys are integers, uuids or timestamps
/// if all read as such.
pub fn listed(text: &str) -> Result<Vec<(Key<'_>, f64)>> {
    let mut weights = BTreeMap::<&str, f64>::new();
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..).filter(|(line, _)| !line.is_empty()) {
        let (key, weight) = line.rsplit_once('\t').unwrap_or((line, "1"));
        let weight = weight.trim().parse::<f64>().ok().filter(|weight| (0.0..=1e18).contains(weight));
        let bad = || Error::usage(format!("line {number}: what follows the tab must be a weight from 0 to 1e18"));
        *weights.entry(key).or_default() += weight.ok_or_else(bad)?;
        if weights.len() > MAX_KEYS {
            return Err(Error::usage(format!("there are more than {MAX_KEYS} keys; a sample of them will do")));
        }
    }
    let all_as = |key_type| weights.iter().map(|(text, &it)| Some((Key::guess(text, &[key_type])?, it))).collect();
    Ok([KeyType::Integer, KeyType::Uuid, KeyType::Timestamp, KeyType::Text]
        .into_iter()
        .find_map(all_as)
        .unwrap_or_default())
}

/// `shards` is 2 or more.
pub fn compare(mut keys: Vec<(Key, f64)>, shards: usize) -> Result<Contest> {
    keys.retain(|&(key, weight)| key != Key::Null && weight > 0.0);
    if keys.is_empty() {
        return Err(Error::usage("there are no keys to compare the schemes on"));
    }
    let (count, all) = (keys.len(), keys.iter().map(|key| key.1).sum());
    let largest_key_share = share(keys.iter().map(|key| key.1).fold(0.0, f64::max), all);
    let weights = Weights { keys, ..Weights::default() }.thinned((MOST_LOOKUPS / shards).min(MOST_KEYS_TRIED));
    let (keys_tried, schemes, left_out) = (weights.keys.len(), Vec::new(), BTreeMap::new());
    let mut comparison = Contest { keys: count, keys_tried, shards, largest_key_share, schemes, left_out };
    let types = weights.key_types();
    let names: Vec<_> = (0..=shards).map(|number| format!("s{number}")).collect();
    let (old, new) = names.split_at(shards);
    for (scheme, word, hash) in ROWS {
        let row = || {
            let spec = default_spec(word, hash, old)?;
            if spec.scheme.hash().is_some_and(|hash| !types.iter().all(|&key_type| hash.takes(key_type))) {
                return Err(Error::usage("dates and timestamps are not hashed"));
            }
            let spec = reshape::lay_out(spec, old, &weights)?;
            let after = |change| reshape::resize(&spec, &change, &weights).map(|next| outcome(&spec, &next, &weights));
            let add = after(Change { add: new, ..Change::default() })?;
            let drain = after(Change { drain: &old[..1], ..Change::default() })?;
            Ok(Row { scheme, skew: reshape::skew(&spec, &weights), add, drain })
        };
        match row() {
            Ok(row) => comparison.schemes.push(row),
            Err(why) => drop(comparison.left_out.insert(scheme, why.message)),
        }
    }
    Ok(comparison)
}

fn outcome(from: &Spec, to: &Spec, weights: &Weights) -> Outcome {
    let sides = [placed(from), placed(to)];
    let moves = |key: Key| {
        let [from, to] = sides.each_ref().map(|(names, placement)| placement.owner(key).map(|owner| &names[owner.0]));
        from != to
    };
    let moved = weights.keys.iter().filter(|key| moves(key.0)).map(|key| key.1).sum();
    Outcome { share_moved: share(moved, weights.keys.iter().map(|key| key.1).sum()), skew: reshape::skew(to, weights) }
}
