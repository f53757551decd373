//! All that a move would do to each shard, as SQL for a DBA to read. It comes from the code that does it.

use crate::fleet::{Fleet, GATE_LOCK, LOCK_CLASS, shard_schema, slot_name};
use crate::pg::sql;
use crate::placement::{ShardId, Side};
use crate::preflight::Cleared;
use crate::schema::guard::{self, Duty};
use crate::schema::{publish, sequences};
use crate::state::Store;

const ID: &str = "MOVE_ID";

pub fn footprint(fleet: &Fleet, cleared: &Cleared) -> String {
    let values =
        [("name", &*fleet.plan.name), ("lock", &format!("{LOCK_CLASS}, {GATE_LOCK}")), ("control", &Store::schema())];
    let shards = fleet.topology().all().map(|shard| on_shard(fleet, cleared, shard));
    sql::join([sql::fill(include_str!("footprint.sql"), &values)].into_iter().chain(shards), "\n")
}

fn on_shard(fleet: &Fleet, Cleared { layout, catalogs, .. }: &Cleared, shard: ShardId) -> String {
    let (topology, endpoint) = (fleet.topology(), fleet.endpoint(shard));
    let leader = &catalogs[topology.leader(Side::From).0];
    let lacks_tables = layout.tables.iter().any(|table| !catalogs[shard.0].relations.contains_key(&table.name));
    let (catalog, major) = (if lacks_tables { leader } else { &catalogs[shard.0] }, catalogs[shard.0].major);
    let (role, database) = (sql::ident(&endpoint.user), sql::ident(&endpoint.dbname));
    let replica = match major {
        ..=14 => format!("ALTER ROLE {role} SET session_replication_role = replica"),
        _ => format!("GRANT SET ON PARAMETER session_replication_role TO {role}"),
    };
    let restarts =
        layout.sequences.iter().filter(|sequence| sequence.stride.is_some() || !topology.serves(Side::From, shard));
    let triggers = guard::triggers(fleet, layout, shard, Duty::Moving(catalog));
    let published = sql::list(layout.tables.iter().map(|table| format!("ONLY {}", table.sql())));
    let schema = "-- What `pg_dump --schema-only` gives for the objects that this shard lacks, with indexes and constraints after the rows.";
    let sections = [
        (
            "Grants that the role needs, beside ownership of the tables and sequences.",
            vec![
                format!("ALTER ROLE {role} REPLICATION"),
                format!("GRANT CREATE, TEMPORARY ON DATABASE {database} TO {role}"),
                replica,
            ],
        ),
        (
            "The tool's own schema. It locks nothing of the application's.",
            vec![shard_schema(), guard::functions(fleet, layout, shard, None), sequences::FUNCTIONS.to_owned()],
        ),
        ("The application's schema.", lacks_tables.then(|| schema.to_owned()).into_iter().collect()),
        (
            "Sequences. Each takes SHARE ROW EXCLUSIVE.",
            restarts.map(|sequence| sequences::restart_statement(shard, sequence, ":highest_so_far")).collect(),
        ),
        (
            "Guards. Each takes SHARE ROW EXCLUSIVE on its table, and ACCESS EXCLUSIVE to be dropped.",
            triggers
                .iter()
                .flat_map(|(table, triggers)| triggers.iter().map(|trigger| trigger.create(table)))
                .collect(),
        ),
        (
            "Replica identities. Each takes ACCESS EXCLUSIVE, and again to be restored.",
            publish::widenings(layout, catalog).into_iter().map(|(_, text)| text).collect(),
        ),
        (
            "The publication takes SHARE UPDATE EXCLUSIVE on each table. A second slot comes and goes for each snapshot.",
            vec![
                format!("CREATE PUBLICATION reshard_{ID} FOR TABLE {published} WITH ({})", publish::options(major)),
                format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", slot_name(ID, shard)),
            ],
        ),
    ];
    let section = |(heading, statements): &(&str, Vec<String>)| {
        format!(
            "-- {heading}\n{};\n",
            sql::join(statements.iter().map(|text| text.trim_end().trim_end_matches(';')), ";\n")
        )
    };
    let body = sql::join(sections.iter().filter(|(_, statements)| !statements.is_empty()).map(section), "\n");
    format!("-- ======== Shard {} ========\n\n{body}", topology.name(shard))
}
