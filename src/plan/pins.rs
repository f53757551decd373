//! `pins`, and the directories that are made of them alone.

use super::Fault;
use super::placement::Section;
use crate::placement::{Scheme, Side, Spec};
use std::collections::BTreeMap;
use toml::{Spanned, Value};

/// Each pin with its shard, and its text if it is a key.
fn written(section: &Section) -> impl Iterator<Item = (&String, &Spanned<Value>, Option<String>)> {
    let lists = section.pins.iter().flat_map(Spanned::get_ref);
    lists.flat_map(|(shard, keys)| keys.iter().map(move |key| (shard.get_ref(), key))).map(|(shard, key)| {
        let text = match key.get_ref() {
            Value::Integer(number) => Some(number.to_string()),
            value => value.as_str().filter(|text| !text.contains('\0')).map(str::to_owned),
        };
        (shard, key, text)
    })
}

pub fn read(section: &Section) -> Result<BTreeMap<String, String>, Fault> {
    let mut pins = BTreeMap::new();
    for (shard, key, text) in written(section) {
        let text = text.ok_or_else(|| {
            Fault::at(
                key,
                "expected a key: an integer, or text in quotes, with `:` between the parts of a compound key",
            )
        })?;
        if let Some(other) = pins.insert(text, shard.clone()).filter(|other| other != shard) {
            return Err(Fault::at(key, format!("this key is pinned to both `{other}` and `{shard}`")));
        }
    }
    Ok(pins)
}

/// Two directories must list the same keys. Beside a scheme, a directory leaves the keys that it does
/// not list where that scheme has them, so it is that scheme with further pins.
pub fn complete_directories(mut specs: [Spec; 2], places: [&Spanned<Section>; 2]) -> Result<[Spec; 2], Fault> {
    let directories = specs.each_ref().map(|spec| spec.scheme == Scheme::Directory);
    for (index, side) in Side::BOTH.into_iter().enumerate().filter(|&(index, _)| directories[index]) {
        let (ours, theirs) = (&specs[index], &specs[1 - index]);
        if !directories[1 - index] {
            let mut completed = theirs.clone();
            completed.pins.extend(ours.pins.clone());
            completed.null_key = ours.null_key.clone().or(completed.null_key);
            specs[index] = completed;
            continue;
        }
        let unmatched = |text: &Option<String>| text.as_ref().is_some_and(|text| !theirs.pins.contains_key(text));
        if let Some((_, key, _)) = written(places[index].get_ref()).find(|(.., text)| unmatched(text)) {
            return Err(Fault::at(key, format!("`[{}]` must pin this key too", side.other())));
        }
        if ours.null_key.is_some() && theirs.null_key.is_none() {
            return Err(Fault::at(
                places[1 - index],
                format!("`[{side}]` has a `null_key`, so this directory needs one"),
            ));
        }
    }
    Ok(specs)
}
