//! The settings of rings, slots and ranges.

use super::Fault;
use super::placement::Section;
use crate::placement::{Hash, Micros, Scheme, Splits, Token};
use std::collections::BTreeMap;
use toml::{Spanned, Value};

const MAX_RING_POINTS: u64 = 1_000_000;
const MAX_SLOTS: u32 = 1 << 20;

fn positive(number: &Spanned<u32>) -> Result<u32, Fault> {
    Some(*number.get_ref()).filter(|&number| number > 0).ok_or_else(|| Fault::at(number, "expected 1 or more"))
}

pub fn ring(place: &Spanned<Section>, shards: &[String], hash: Hash) -> Result<Scheme, Fault> {
    let section = place.get_ref();
    let vnodes = section.vnodes.as_ref().map_or(Ok(128), positive)?;
    let mut weights = BTreeMap::new();
    for (shard, weight) in section.weights.iter().flat_map(Spanned::get_ref) {
        if !shards.contains(shard.get_ref()) {
            return Err(Fault::at(shard, format!("`{shard}` is not among this ring's `shards`")));
        }
        if positive(weight)? != 1 {
            weights.insert(shard.get_ref().clone(), *weight.get_ref());
        }
    }
    let weight: u64 = shards.iter().map(|shard| u64::from(*weights.get(shard).unwrap_or(&1))).sum();
    if weight.saturating_mul(vnodes.into()) > MAX_RING_POINTS {
        let message = format!("a ring has at most {MAX_RING_POINTS} points; lower `vnodes` or `weights`");
        return Err(Fault::at(place, message));
    }
    Ok(Scheme::Ring { hash, vnodes, weights })
}

pub fn slots(place: &Spanned<Section>, shards: &[String], hash: Hash) -> Result<Scheme, Fault> {
    let section = place.get_ref();
    let count = section.count.as_ref().map_or(Ok(16384), positive)?;
    let most = Token::from(MAX_SLOTS).min(hash.tokens().end() + 1);
    if let Some(count) = section.count.as_ref().filter(|_| Token::from(count) > most) {
        return Err(Fault::at(count, format!("there are at most {most} slots under this hash")));
    }
    let Some(lists) = &section.slots else { return Ok(Scheme::even_slots(hash, count, shards)) };
    let mut holders: Vec<Option<&str>> = vec![None; count as usize];
    for (shard, ranges) in lists.get_ref() {
        if !shards.contains(shard.get_ref()) {
            return Err(Fault::at(shard, format!("`{shard}` is not among this placement's `shards`")));
        }
        for range in ranges {
            let expected = || format!("expected a slot below {count}, or a range of them such as \"0-99\"");
            let slots = slot_range(range.get_ref()).filter(|&(first, last)| first <= last && last < holders.len());
            let (first, last) = slots.ok_or_else(|| Fault::at(range, expected()))?;
            for (holder, slot) in holders[first..=last].iter_mut().zip(first..) {
                if let Some(other) = holder.replace(shard.get_ref()) {
                    return Err(Fault::at(range, format!("slot {slot} is given to `{other}` already")));
                }
            }
        }
    }
    match holders.iter().position(Option::is_none) {
        Some(slot) => Err(Fault::at(lists, format!("no shard holds slot {slot} of {count}"))),
        None => Ok(Scheme::slots(hash, holders.into_iter().flatten())),
    }
}

fn slot_range(value: &Value) -> Option<(usize, usize)> {
    let text = value.as_integer().map(|slot| slot.to_string()).or_else(|| value.as_str().map(str::to_owned))?;
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    first.trim().parse().ok().zip(last.trim().parse().ok())
}

pub fn range(place: &Spanned<Section>, shards: &[String], hash: Option<Hash>) -> Result<Scheme, Fault> {
    let list = place.get_ref().splits.as_ref().ok_or_else(|| Fault::at(place, "the scheme `range` needs `splits`"))?;
    let splits = list.get_ref();
    if splits.len() + 1 != shards.len() {
        let message = format!("{} splits need {} shards, not {}", splits.len(), splits.len() + 1, shards.len());
        return Err(Fault::at(list, message));
    }
    let splits = match (hash, splits.first().map(Spanned::get_ref)) {
        (Some(hash), _) => tokens(splits, hash)?,
        (None, Some(Value::String(_))) => {
            Splits::Text(ascending(splits, "text, like the first split", |split| split.as_str().map(str::to_owned))?)
        }
        (None, Some(Value::Datetime(_))) => {
            let time = |split: &Value| {
                Micros::parse(&split.as_datetime()?.to_string())?.civil().filter(|time| time.year() > 0)
            };
            let times = ascending(splits, "a date or a timestamp, like the first split", time)?;
            Splits::Text(times.iter().map(|time| time.to_string().trim_end_matches("T00:00:00").to_owned()).collect())
        }
        (None, _) => Splits::Signed(ascending(splits, "all integers, all text or all dates", Value::as_integer)?),
    };
    Ok(Scheme::Range { hash, splits })
}

/// TOML has no integers past 2^63, so a token may be written in quotes.
fn tokens(splits: &[Spanned<Value>], hash: Hash) -> Result<Splits, Fault> {
    let range = hash.tokens();
    let tokens = ascending(splits, &format!("a token from {} to {}", range.start(), range.end()), |split| {
        let token = split.as_integer().map(Token::from).or_else(|| split.as_str()?.parse().ok());
        token.filter(|token| range.contains(token))
    })?;
    Ok(Splits::of_tokens(&tokens))
}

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
