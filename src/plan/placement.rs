//! The `[from]` and `[to]` sections.

use super::{Fault, Text, settings};
use crate::placement::{Hash, Scheme, Spec, Splits, Token};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use toml::{Spanned, Value};

const MAX_SHARDS: usize = 4096;
const MAX_RING_POINTS: u64 = 1_000_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    scheme: Option<Text>,
    shards: Option<Spanned<Vec<Text>>>,
    hash: Option<Text>,
    vnodes: Option<Spanned<u32>>,
    weights: Option<Spanned<BTreeMap<Text, Spanned<u32>>>>,
    splits: Option<Spanned<Vec<Spanned<Value>>>>,
    null_key: Option<Text>,
    count: Option<Spanned<Value>>,
    slots: Option<Spanned<Value>>,
    pins: Option<Spanned<Value>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Single,
    Modulo,
    Ring,
    Range,
}

pub fn read(place: &Spanned<Section>, known: &BTreeMap<Text, Text>) -> Result<Spec, Fault> {
    let section = place.get_ref();
    let kinds = [("ring", Kind::Ring), ("modulo", Kind::Modulo), ("range", Kind::Range)];
    let kind = match &section.scheme {
        Some(word) => settings::word(word, &kinds, &["slots", "rendezvous", "jump", "directory"])?,
        None => Kind::Single,
    };
    if let Some(pins) = &section.pins {
        return Err(Fault::unsupported(pins, "`pins`"));
    }
    let list = section.shards.as_ref().ok_or_else(|| Fault::at(place, "missing setting `shards`"))?;
    let shards = list.get_ref();
    if !(1..=MAX_SHARDS).contains(&shards.len()) {
        return Err(Fault::at(list, format!("a placement has 1 to {MAX_SHARDS} shards")));
    }
    for shard in shards.iter().chain(&section.null_key) {
        settings::name(shard)?;
        if !known.contains_key(shard.get_ref().as_str()) {
            let help = settings::suggestion(shard.get_ref(), known.keys().map(|name| name.get_ref().as_str()))
                .unwrap_or_default();
            return Err(Fault::at(shard, format!("shard `{shard}` is not in `[shards]`{help}")));
        }
    }
    if kind == Kind::Single && shards.len() > 1 {
        return Err(Fault::at(list, "several shards need a `scheme`: `ring`, `modulo` or `range`"));
    }
    only_for(&section.vnodes, kind == Kind::Ring, "`vnodes` belongs to the scheme `ring`")?;
    only_for(&section.weights, kind == Kind::Ring, "`weights` belongs to the scheme `ring`")?;
    only_for(&section.splits, kind == Kind::Range, "`splits` belongs to the scheme `range`")?;
    only_for(&section.count, false, "`count` belongs to the scheme `slots`")?;
    only_for(&section.slots, false, "`slots` belongs to the scheme `slots`")?;
    only_for(&section.hash, kind != Kind::Single, "`hash` needs a `scheme`")?;

    let hashes = [("md5", Hash::Md5), ("sha256", Hash::Sha256), ("identity", Hash::Identity)];
    let later = ["crc32", "crc16", "murmur3", "fnv1a", "postgres"];
    let hash = section.hash.as_ref().map(|word| settings::word(word, &hashes, &later)).transpose()?;
    let scheme = match (kind, hash) {
        (Kind::Single, _) => Scheme::Single,
        (Kind::Modulo, Some(hash)) => Scheme::Modulo { hash },
        (Kind::Modulo, None) => {
            return Err(Fault::unsupported(
                place,
                "the hash `postgres`, which `modulo` takes where `hash` is not set,",
            ));
        }
        (Kind::Ring, Some(Hash::Identity)) => return Err(Fault::at(place, "a ring needs the hash `md5` or `sha256`")),
        (Kind::Ring, _) => ring(place, shards, hash.unwrap_or(Hash::Md5))?,
        (Kind::Range, _) => {
            let splits =
                section.splits.as_ref().ok_or_else(|| Fault::at(place, "the scheme `range` needs `splits`"))?;
            if splits.get_ref().len() + 1 != shards.len() {
                let (splits_len, shards_len) = (splits.get_ref().len(), shards.len());
                return Err(Fault::at(
                    splits,
                    format!("{splits_len} splits need {} shards, not {shards_len}", splits_len + 1),
                ));
            }
            Scheme::Range { hash, splits: range_splits(splits.get_ref(), hash)? }
        }
    };
    Ok(Spec {
        shards: shards.iter().map(|shard| shard.get_ref().clone()).collect(),
        scheme,
        null_key: section.null_key.as_ref().map(|shard| shard.get_ref().clone()),
    })
}

fn only_for<T>(setting: &Option<Spanned<T>>, allowed: bool, message: &str) -> Result<(), Fault> {
    match setting {
        Some(setting) if !allowed => Err(Fault::at(setting, message)),
        _ => Ok(()),
    }
}

fn ring(place: &Spanned<Section>, shards: &[Text], hash: Hash) -> Result<Scheme, Fault> {
    let section = place.get_ref();
    let mut seen = BTreeSet::new();
    if let Some(again) = shards.iter().find(|shard| !seen.insert(*shard)) {
        return Err(Fault::at(again, format!("`{again}` is on the ring twice; use `weights` to give it more")));
    }
    let positive = |number: &Spanned<u32>| match *number.get_ref() {
        0 => Err(Fault::at(number, "expected 1 or more")),
        number => Ok(number),
    };
    let vnodes = section.vnodes.as_ref().map_or(Ok(128), positive)?;
    let mut weights = BTreeMap::new();
    for (shard, weight) in section.weights.iter().flat_map(Spanned::get_ref) {
        if !seen.contains(shard) {
            return Err(Fault::at(shard, format!("`{shard}` is not among this ring's `shards`")));
        }
        if positive(weight)? != 1 {
            weights.insert(shard.get_ref().clone(), *weight.get_ref());
        }
    }
    let weight: u64 = shards.iter().map(|shard| u64::from(*weights.get(shard.get_ref()).unwrap_or(&1))).sum();
    if weight.saturating_mul(vnodes.into()) > MAX_RING_POINTS {
        return Err(Fault::at(
            place,
            format!("a ring has at most {MAX_RING_POINTS} points; lower `vnodes` or `weights`"),
        ));
    }
    Ok(Scheme::Ring { hash, vnodes, weights })
}

fn range_splits(splits: &[Spanned<Value>], hash: Option<Hash>) -> Result<Splits, Fault> {
    fn ascending<T: Ord>(
        splits: &[Spanned<Value>],
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Vec<T>, Fault> {
        let mut values: Vec<T> = Vec::new();
        for split in splits {
            let value = read(split.get_ref()).ok_or_else(|| Fault::at(split, format!("expected {expected}")))?;
            if values.last().is_some_and(|last| *last >= value) {
                return Err(Fault::at(split, "each split must be greater than the one before"));
            }
            values.push(value);
        }
        Ok(values)
    }
    if let Some(date) = splits.iter().find(|split| split.get_ref().is_datetime()) {
        return Err(Fault::unsupported(date, "a date or timestamp as a key"));
    }
    let Some(hash) = hash else {
        return Ok(if splits.first().is_some_and(|split| split.get_ref().is_str()) {
            Splits::Text(ascending(splits, "text, like the first split", |split| split.as_str().map(str::to_owned))?)
        } else {
            Splits::Signed(ascending(splits, "all integers or all text", Value::as_integer)?)
        });
    };
    // TOML has no integers past 2^63, so a token may be written in quotes.
    let range = hash.tokens();
    let tokens = ascending(splits, &format!("a token from {} to {}", range.start(), range.end()), |split| {
        let token = split.as_integer().map(Token::from).or_else(|| split.as_str()?.parse().ok());
        token.filter(|token| range.contains(token))
    })?;
    Ok(match tokens.iter().map(|&token| i64::try_from(token)).collect() {
        Ok(signed) => Splits::Signed(signed),
        Err(_) => Splits::Unsigned(tokens.iter().map(|&token| token as u64).collect()),
    })
}
