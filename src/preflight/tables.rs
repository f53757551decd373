//! From the plan's rules and the catalogs to the tables that move, refusing those that cannot.

use super::{Shard, Survey};
use crate::catalog::{Column, KeyColumn, Relation, RelationKind, Table, Unique};
use crate::pg::sql;
use crate::placement::{KeyType, Side};
use crate::plan::{TableName, TableRule};
use std::sync::Arc;

const IGNORE: &str = "Set it to { ignore = true } in `[tables]`, and move its rows some other way.";

/// `None` for a table that the plan does not account for.
pub fn rule(survey: &Survey, relation: &Relation) -> Option<TableRule> {
    let whole = (!survey.fleet.topology().needs_key()).then(|| TableRule::Key(String::new()));
    survey.fleet.plan.tables.rule(relation.root()).cloned().or(whole)
}

/// Whether its rows are the move's business.
pub fn counts(survey: &Survey, relation: &Relation) -> bool {
    let holds_no_rows = relation.kind == RelationKind::Foreign && relation.ancestors.is_empty();
    !holds_no_rows && rule(survey, relation) != Some(TableRule::Ignore)
}

pub fn resolve(survey: &Survey) -> Vec<Arc<Table>> {
    let leader = survey.leader(Side::From);
    survey.fleet.plan.tables.named.keys().for_each(|name| named_table(survey, name));
    let mut tables = Vec::new();
    for relation in leader.catalog.relations.values().filter(|relation| counts(survey, relation)) {
        let root = relation.root();
        match (rule(survey, relation), relation.kind) {
            (None, _) => survey.findings.problem(
                format!("table {root} is not in `[tables]`"),
                "Give it a shard key, { reference = true } or { ignore = true }.",
            ),
            (_, RelationKind::Foreign) => survey
                .findings
                .problem(format!("table {root} has a foreign table, {}, as a partition", relation.name), IGNORE),
            (_, RelationKind::Partitioned) => {}
            (Some(rule), RelationKind::Leaf) => tables.extend(leaf(survey, relation, &rule).map(Arc::new)),
        }
    }
    if tables.is_empty() && survey.findings.passed() {
        survey.findings.problem(
            format!("shard {} has no table to move", survey.name(leader)),
            "Check the name of its database in the plan.",
        );
    }
    tables
}

fn named_table(survey: &Survey, name: &TableName) {
    let relations = &survey.leader(Side::From).catalog.relations;
    match relations.get(name) {
        Some(relation) if relation.root() != name => {
            survey.findings.problem(
                format!("table {name} is a partition of {}", relation.root()),
                "Name only the partitioned table in `[tables]`.",
            );
        }
        None if !survey.shards.iter().any(|shard| shard.catalog.relations.contains_key(name)) => {
            let like = relations.keys().find(|known| known.name.eq_ignore_ascii_case(&name.name));
            let remedy = like.map_or("Take it out of the plan.".to_owned(), |like| format!("Did you mean '{like}'?"));
            survey.findings.problem(format!("`[tables]` names {name}, and there is no such table"), remedy);
        }
        _ => {}
    }
}

fn leaf(survey: &Survey, relation: &Relation, rule: &TableRule) -> Option<Table> {
    let copies: Vec<_> =
        survey.shards.iter().filter_map(|shard| Some((shard, shard.catalog.relations.get(&relation.name)?))).collect();
    let shard_key = match rule {
        TableRule::Key(column) if survey.fleet.topology().needs_key() => Some(shard_key(survey, relation, column)?),
        _ => None,
    };
    let mut key: Vec<_> =
        shard_key.iter().map(|(column, _)| KeyColumn { name: column.name.clone(), equals: "=".into() }).collect();
    // A key must hold on every shard, since any may come to own writes.
    let holds = |unique: &Unique, copy: &Relation| {
        copy.keys().any(|theirs| {
            theirs.columns.iter().all(|column| key.iter().chain(&unique.columns).any(|ours| ours.name == column.name))
        })
    };
    let unique = relation.keys().find(|unique| copies.iter().all(|(_, copy)| holds(unique, copy)));
    key.extend(unique.iter().flat_map(|unique| &unique.columns).cloned());
    let mut columns: Vec<Column> = Vec::new();
    key.retain(|part| {
        let new = columns.iter().all(|column| column.name != part.name);
        columns.extend(relation.column(&part.name).filter(|_| new).cloned());
        new
    });
    if unique.is_none() {
        key.clear();
    }
    let rest: Vec<_> =
        relation.columns.iter().filter(|column| !column.generated && !columns.contains(column)).cloned().collect();
    columns.extend(rest);
    if let Some(first) = columns.first_mut().filter(|_| shard_key.is_some()) {
        // With no `null_key` the guard lets no NULL in, so plain equality will do.
        first.not_null |= Side::BOTH
            .iter()
            .any(|&side| survey.fleet.topology().placement(side).owner(crate::placement::Key::Null).is_none());
    }
    let table = Table {
        name: relation.name.clone(),
        ancestors: relation.ancestors.clone(),
        reference: *rule == TableRule::Reference,
        key_type: shard_key.map(|(_, key_type)| key_type),
        // `ON CONFLICT`, which a fuzzy copy falls back on, does not work beside a deferrable constraint.
        fuzzy: !key.is_empty() && copies.iter().all(|(_, copy)| copy.uniques.iter().all(|unique| unique.immediate)),
        columns,
        key,
    };
    copies.iter().for_each(|(shard, copy)| can_move(survey, shard, copy, &table));
    advise(survey, relation, &table);
    Some(table)
}

fn shard_key<'a>(survey: &Survey, relation: &'a Relation, name: &str) -> Option<(&'a Column, KeyType)> {
    let (root, topology) = (relation.root(), survey.fleet.topology());
    let refuse = |why: String, remedy: &str| {
        survey.findings.problem(format!("table {root}: the shard key {name} {why}"), remedy)
    };
    let Some(column) = relation.column(name) else {
        refuse(
            "is not one of its columns".into(),
            "Give the table its own line in `[tables]`: another column, { reference = true } or { ignore = true }.",
        );
        return None;
    };
    let Some(key_type) = KeyType::of(&column.base) else {
        refuse(
            format!("has the type {}, which is not supported", column.declared),
            "Use an integer, uuid, text or varchar column.",
        );
        return None;
    };
    if column.generated {
        refuse("is a generated column, which is not supported yet".into(), "Use an ordinary column.");
    }
    if !column.exact_equality {
        refuse(
            "has a collation under which equal values can have different text".into(),
            "Use a deterministic collation.",
        );
    }
    for side in Side::BOTH {
        if let Some(objection) = topology.placement(side).objection(key_type) {
            refuse(format!("does not suit `[{side}]`: {objection}"), "Change the placement or the key.");
        }
    }
    Some((column, key_type))
}

/// What must hold on each shard that has the table.
fn can_move(survey: &Survey, shard: &Shard, relation: &Relation, table: &Table) {
    let refuse = |when: bool, why: &str, remedy: &str| {
        if when {
            survey.findings.problem(format!("table {} on shard {} {why}", table.name, survey.name(shard)), remedy);
        }
    };
    let role = sql::ident(&shard.server.role);
    refuse(!relation.owned, "belongs to another role", &format!("Grant its owner's role to {role}."));
    refuse(
        !relation.logged,
        "is unlogged, so its changes cannot be streamed",
        &format!("Run ALTER TABLE {} SET LOGGED. Or: {IGNORE}", table.name),
    );
    refuse(!relation.heap, "is not stored as a heap", IGNORE);
    refuse(table.columns.is_empty(), "has no columns", IGNORE);
    refuse(
        relation.rows_hidden,
        "has row security that hides rows from this role",
        &format!("Run ALTER ROLE {role} BYPASSRLS."),
    );
    for new in survey.new_shards().filter(|new| relation.forces_row_security && !new.server.bypasses_row_security) {
        let remedy =
            format!("Run ALTER ROLE {} BYPASSRLS on shard {}.", sql::ident(&new.server.role), survey.name(new));
        refuse(true, "forces row security on its owner", &remedy);
    }
    for trigger in &relation.fire_on_apply {
        refuse(
            true,
            &format!("has {trigger} enabled for replicas, so it would fire again on each copied row"),
            "Enable it the ordinary way for the move.",
        );
    }
    for column in table.columns.iter().filter(|column| column.base == "oid" && shard.server.large_objects) {
        refuse(
            true,
            &format!("may refer to large objects in column {}, and those are not streamed", column.name),
            IGNORE,
        );
    }
    let generated = shard.server.major >= 18 && relation.columns.iter().any(|column| column.generated);
    if relation.needs_widening(table) || relation.identity == 'f' {
        let remedy = "Give it a unique index over NOT NULL columns that include the shard key, and make that its REPLICA IDENTITY.";
        let full = "needs REPLICA IDENTITY FULL for the move, which would make its updates fail";
        refuse(generated, &format!("{full}, as it has a generated column"), remedy);
        for publication in &relation.column_lists {
            refuse(true, &format!("{full} under the column list of publication {publication}"), remedy);
        }
    }
}

fn advise(survey: &Survey, relation: &Relation, table: &Table) {
    let root = relation.root();
    if table.key.is_empty() {
        survey.findings.warning(
            format!("table {root} has no unique key on every shard, so it is copied under one snapshot, and its updates and deletes stream slowly"),
            "Give it a primary key that is not deferrable, if it is large.",
        );
    }
    let Some(shard_key) = table.key_type.map(|_| &table.columns[0].name) else { return };
    let spanning =
        relation.uniques.iter().filter(|unique| unique.columns.iter().all(|column| column.name != *shard_key));
    for unique in spanning {
        let columns = sql::list(unique.columns.iter().map(|column| &column.name));
        survey.findings.warning(
            format!("table {root}: ({columns}) is unique only within a shard, since it lacks the shard key"),
            "Keep such values unique across shards: two rows that share one and meet on a shard stop the stream.",
        );
    }
}
