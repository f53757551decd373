//! Whether a move can follow the last one that used its shards.

use super::{Shard, Survey};
use crate::catalog::Legacy;
use crate::fleet::Tenancy;
use crate::placement::{Scheme, Side};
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
        let mut here = from.pins.iter().filter(|(_, owner)| *owner == name);
        let (key, owner) = here.find_map(|(key, _)| earlier.departed.get_key_value(key))?;
        return Some((format!("it pins the key {key:?} to {owner}"), "Pin the key where it is now."));
    }
    let shown: String = serde_json::json!(published).to_string().chars().take(500).collect();
    let remedy = "Make `[from]` that placement; `reshard plan` writes a plan from it. To move a few keys, give `[to]` the same with `pins`.";
    (!published.matches(from)).then_some((shown, remedy))
}
