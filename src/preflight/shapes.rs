//! Whether the shards agree on their tables. Columns are matched by name, in any order.

use super::tables::counts;
use super::{Shard, Survey};
use crate::catalog::{Layout, Relation, RelationKind};
use crate::placement::Side;
use crate::plan::{SequenceMode, TableName};
use std::collections::BTreeSet;

/// Compares every shard with the leader of `side`. Those not `required` to may lack whole tables.
pub fn agree(survey: &Survey, side: Side, required: &[&Shard]) {
    let leader = survey.leader(side);
    for shard in survey.shards.iter().filter(|shard| shard.id != leader.id) {
        let (name, leader_name) = (survey.name(shard), survey.name(leader));
        let required = required.iter().any(|required| required.id == shard.id);
        for ours in leader.catalog.relations.values().filter(|relation| counts(survey, relation)) {
            let difference = match shard.catalog.relations.get(&ours.name) {
                Some(theirs) => difference(ours, theirs),
                None if required || shard.catalog.relations.contains_key(ours.root()) => {
                    Some("it is missing".to_owned())
                }
                None => None,
            };
            if let Some(difference) = difference {
                survey.findings.problem(
                    format!("table {} on shard {name} is not as on {leader_name}: {difference}", ours.name),
                    "Make the two the same.",
                );
            }
        }
        for theirs in shard.catalog.relations.values().filter(|relation| counts(survey, relation)) {
            let known = |name| leader.catalog.relations.contains_key(name);
            let in_service = side == Side::From && survey.fleet.topology().serves(side, shard.id);
            if !known(&theirs.name) && (in_service || known(theirs.root())) {
                let remedy =
                    format!("Create it on {leader_name}, or set it to {{ ignore = true }} before the move starts.");
                survey
                    .findings
                    .problem(format!("table {} is on shard {name} and not on {leader_name}", theirs.name), remedy);
            }
        }
    }
}

fn difference(ours: &Relation, theirs: &Relation) -> Option<String> {
    if (ours.kind, &ours.ancestors, &ours.bound) != (theirs.kind, &theirs.ancestors, &theirs.bound) {
        return Some("it is partitioned differently".to_owned());
    }
    let missing = ours.columns.iter().find_map(|column| match theirs.column(&column.name) {
        None => Some(format!("it lacks the column {}", column.name)),
        Some(other) if (&other.declared, &other.base) != (&column.declared, &column.base) => {
            Some(format!("column {} is {}, not {}", column.name, other.declared, column.declared))
        }
        Some(other) if (other.generated, other.assignable) != (column.generated, column.assignable) => {
            Some(format!("column {} is generated on only one of them", column.name))
        }
        Some(_) => None,
    });
    missing.or_else(|| {
        theirs
            .columns
            .iter()
            .find(|column| ours.column(&column.name).is_none())
            .map(|column| format!("it has the extra column {}", column.name))
    })
}

pub fn strangers(survey: &Survey) -> BTreeSet<TableName> {
    let names = |shard: &Shard| {
        shard.catalog.relations.keys().chain(shard.catalog.sequences.keys()).cloned().collect::<BTreeSet<_>>()
    };
    &survey.new_shards().flat_map(names).collect::<BTreeSet<_>>() - &names(survey.leader(Side::From))
}

/// Whether the shards that own writes have the tables and sequences of the layout, and no others.
pub fn match_layout(survey: &Survey, side: Side, layout: &Layout) {
    let remedy = match side {
        Side::From => "Undo the change, or abort the move and start a new one.",
        Side::To => "Undo the change, or give up the rollback with `reshard complete --force`.",
    };
    let tables: BTreeSet<_> = layout.tables.iter().map(|table| &table.name).collect();
    let sequences: BTreeSet<_> = layout.sequences.iter().map(|sequence| &sequence.name).collect();
    for shard in survey.serving(side) {
        let changed = |what: String| {
            survey.findings.problem(format!("{what} on shard {} since the move began", survey.name(shard)), remedy)
        };
        for table in &layout.tables {
            let same = shard.catalog.relations.get(&table.name).is_some_and(|relation| {
                let stored = relation.columns.iter().filter(|column| !column.generated);
                stored.count() == table.columns.len()
                    && table
                        .columns
                        .iter()
                        .all(|ours| relation.column(&ours.name).is_some_and(|theirs| theirs.declared == ours.declared))
                    && relation.ancestors == table.ancestors
                    && !relation.needs_widening(table)
            });
            if !same {
                changed(format!("table {} has changed", table.name));
            }
        }
        let leaves = shard
            .catalog
            .relations
            .values()
            .filter(|relation| relation.kind == RelationKind::Leaf && counts(survey, relation));
        for new in leaves.filter(|leaf| !tables.contains(&leaf.name) && !layout.strangers.contains(&leaf.name)) {
            changed(format!("table {} has appeared", new.name));
        }
        let new =
            shard.catalog.sequences.keys().filter(|name| !sequences.contains(name) && !layout.strangers.contains(name));
        for new in new.filter(|_| survey.fleet.plan.sequences != SequenceMode::Leave) {
            changed(format!("sequence {new} has appeared"));
        }
    }
}
