//! Whether a move can follow the last one that used its shards.

use super::{Shard, Survey};
use crate::catalog::Legacy;
use crate::fleet::Tenancy;
use crate::placement::{Key, KeyType, Scheme, Side};
use crate::plan::{TableRule, Tables};
use std::collections::BTreeMap;

pub fn legacy(survey: &Survey, shard: &Shard) -> Legacy {
    let Some(earlier) = &shard.server.earlier else { return Legacy::default() };
    let departed = if survey.fleet.topology().is_directory() { earlier.departed.clone() } else { BTreeMap::new() };
    Legacy { epoch: earlier.epoch.unwrap_or(0), departed }
}

pub fn check(survey: &Survey) {
    for shard in &survey.shards {
        let (Some(earlier), name) = (&shard.server.earlier, survey.name(shard)) else { continue };
        if earlier.active {
            let message = format!("shard {name} is in use by the move {}", earlier.move_name);
            survey.findings.problem(message, "Complete or abort that move first.");
        } else if earlier.leftovers {
            let message = format!("shard {name} still has the rows that the move {} kept", earlier.move_name);
            survey.findings.problem(message, "Run `reshard complete` with that plan, without --keep-rows.");
        } else if let Some((how, remedy)) = contradiction(survey, shard, earlier) {
            let message =
                format!("`[from]` contradicts the map that the move {} left on shard {name}", earlier.move_name);
            survey.findings.problem(format!("{message}: {how}"), remedy);
        }
    }
}

fn contradiction(survey: &Survey, shard: &Shard, earlier: &Tenancy) -> Option<(String, &'static str)> {
    let (topology, name) = (survey.fleet.topology(), survey.name(shard));
    let (from, published) =
        (topology.placement(Side::From).spec(), &earlier.placements.as_ref()?[earlier.writes? as usize]);
    if !topology.serves(Side::From, shard.id) {
        return None;
    }
    if earlier.name != name {
        return Some((format!("it calls that shard {}", earlier.name), "Keep the shard's name."));
    }
    // A directory says nothing of other keys, and the rows themselves are checked against `[from]`.
    if published.scheme == Scheme::Directory {
        return after_a_directory(survey, shard, earlier, published.null_key.as_ref());
    }
    let shown: String = serde_json::json!(published).to_string().chars().take(500).collect();
    let remedy = "Make `[from]` that placement; `reshard plan` writes a plan from it. To move a few keys, give `[to]` the same with `pins`.";
    (!published.matches(from)).then_some((shown, remedy))
}

/// The guards must go on refusing the keys that directories have taken away.
fn after_a_directory(
    survey: &Survey,
    shard: &Shard,
    earlier: &Tenancy,
    null_key: Option<&String>,
) -> Option<(String, &'static str)> {
    let (from, tables) = (survey.fleet.topology().placement(Side::From), &survey.fleet.plan.tables);
    let remedy = "Make `[from]` and `[tables]` say so too, or run `reshard uninstall` with that move's plan.";
    let here = |text: &String| {
        let mut keys = KeyType::ALL.into_iter().filter_map(|key_type| Key::from_text(key_type, Some(text.as_bytes())));
        keys.next().is_some_and(|key| from.owner(key) == Some(shard.id))
    };
    if let Some((key, owner)) = earlier.departed.iter().find(|(key, _)| here(key)) {
        return Some((format!("it pins the key {key:?} to {owner}"), remedy));
    }
    if let Some(owner) = null_key.filter(|&owner| from.spec().null_key.as_ref() != Some(owner)) {
        return Some((format!("its null_key is {owner}"), remedy));
    }
    let key = |tables: &Tables, name| tables.rule(name).filter(|rule| matches!(rule, TableRule::Key { .. })).cloned();
    let (then, mut roots) =
        (earlier.tables.as_ref()?, shard.catalog.relations.values().map(|relation| relation.root()));
    let changed = roots.find(|&name| {
        survey.fleet.topology().is_directory() && key(then, name).is_some_and(|then| Some(then) != key(tables, name))
    })?;
    Some((format!("table {changed} has another shard key there"), remedy))
}
