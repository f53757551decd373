//! Whether the placements mean what they seem to for the shard keys that the tables have.

use super::{Shard, Survey};
use crate::catalog::Layout;
use crate::error::Result;
use crate::fleet::each;
use crate::placement::{Hash, Key, KeyType, Side};
use crate::schema::guard;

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

/// The functions for other arguments than this move's, which it drops.
pub async fn check_functions(survey: &Survey<'_>, layout: &Layout) -> Result<()> {
    let query = format!(
        "SELECT json_build_array(f.oid::regprocedure, (SELECT min(pg_describe_object(classid, objid, 0)) FROM pg_depend
             WHERE refclassid = 'pg_proc'::regclass AND refobjid = f.oid)) FROM ({}) f",
        guard::outdated(survey.fleet, layout)
    );
    let on_shard = async |shard: &Shard| {
        for row in shard.session.texts(&query).await?.into_iter().flatten() {
            match serde_json::from_str::<(String, Option<String>)>(&row)? {
                (function, Some(user)) => survey.findings.problem(
                    format!("on shard {}, {user} calls {function}, which the move cannot replace", survey.name(shard)),
                    "Have it call the function that takes one `key`, of type bigint, uuid or text.",
                ),
                (function, None) if function.contains(',') => survey.findings.warning(
                    "the functions of schema reshard will take only one key, since this move changes none",
                    "First have the application pass only the key that is in force.",
                ),
                _ => {}
            }
        }
        Ok(())
    };
    each(&survey.shards, on_shard).await.map(drop)
}
