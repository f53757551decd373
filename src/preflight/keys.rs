//! Whether the placements mean what they seem to for the shard keys that the tables have.

use super::Survey;
use crate::catalog::Layout;
use crate::placement::{Hash, Key, KeyType, Side};

pub fn check(survey: &Survey, layout: &Layout) {
    let topology = survey.fleet.topology();
    for side in Side::BOTH.into_iter().filter(|_| !layout.tables.is_empty()) {
        let (spec, key_types) = (topology.placement(side).spec(), layout.key_types(topology, side));
        if let Some(pin) = spec.pins.keys().find(|pin| Key::guess(pin, &key_types).is_none()) {
            let message = format!("`[{side}]` pins {pin:?}, which is no value of any table's shard key");
            survey.findings.problem(message, "Correct the pin.");
        }
        if spec.scheme.hash() != Some(Hash::Postgres) {
            continue;
        }
        let encoding = &survey.leader().server.encoding;
        if key_types.contains(&KeyType::Text) && !["UTF8", "SQL_ASCII"].contains(&encoding.as_str()) {
            let message =
                format!("the hash `postgres` of `[{side}]` takes text keys only in UTF8, and these are {encoding}");
            survey.findings.problem(message, "Choose another `hash`.");
        }
        if let Some(table) = layout.tables.iter().find(|table| table.key_places(side).len() > 1) {
            survey.findings.warning(
                format!("table {} has a compound key, which the hash `postgres` takes as one text", table.root()),
                "Its rows go where PARTITION BY HASH puts the parts joined with `:`, not where it puts the columns.",
            );
        } else if key_types.len() > 1 && key_types.contains(&KeyType::Text) {
            survey.findings.warning(
                "some shard keys are text and others are not, and the hash `postgres` puts 42 and '42' on different shards",
                "If they hold the same values, give them one type, or choose a `hash` that works on text.",
            );
        }
    }
}
