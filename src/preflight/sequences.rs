//! Choosing what becomes of each sequence, and refusing those that would fail.

use super::{Survey, tables};
use crate::catalog::{self, Sequence, SequenceShape};
use crate::error::Result;
use crate::fleet::each;
use crate::pg::sql;
use crate::placement::Side;
use crate::plan::{SequenceMode, TableRule};
use crate::schema::sequences::stride;

const LEAVE: &str = "set sequences = \"leave\" and see to the sequences yourself";

pub async fn resolve(survey: &Survey<'_>) -> Result<Vec<Sequence>> {
    let (leader, mode) = (survey.leader(Side::From), survey.fleet.plan.sequences);
    if mode == SequenceMode::Leave {
        return Ok(Vec::new());
    }
    for shard in survey.serving(Side::From) {
        for name in shard.catalog.sequences.keys().filter(|&name| !leader.catalog.sequences.contains_key(name)) {
            let message =
                format!("sequence {name} is on shard {} and not on {}", survey.name(shard), survey.name(leader));
            survey.findings.problem(message, format!("Create it there, or {LEAVE}."));
        }
    }
    let shapes: Vec<_> = leader.catalog.sequences.values().filter(|shape| usable(survey, shape)).collect();
    let next = each(&survey.shards, async |shard| match survey.fleet.topology().serves(Side::From, shard.id) {
        true => catalog::next_values(&shard.session, shapes.iter().map(|shape| &shape.name)).await,
        false => Ok(Vec::new()),
    })
    .await?;
    let resolve = |(index, shape): (usize, &&SequenceShape)| {
        // The application writes a reference table on every shard, and must get the same id on each.
        let reference = |name| {
            leader
                .catalog
                .relations
                .get(name)
                .is_some_and(|table| tables::rule(survey, table) == Some(TableRule::Reference))
        };
        let interleaved =
            mode == SequenceMode::Interleave && (shape.tables.is_empty() || !shape.tables.iter().all(reference));
        let next: Vec<_> = next.iter().map(|values| values.get(index).copied()).collect();
        let stride = interleaved.then(|| stride(shape.increment, &next)).flatten();
        if interleaved {
            enough_left(survey, shape, &next, stride.as_ref().map(|stride| stride.increment));
        }
        Sequence { name: shape.name.clone(), increment: shape.increment, stride }
    };
    Ok(shapes.iter().enumerate().map(resolve).collect())
}

fn usable(survey: &Survey, shape: &SequenceShape) -> bool {
    let leader = survey.leader(Side::From);
    let mut usable = true;
    let mut refuse = |why: String, remedy: &str| {
        survey.findings.problem(format!("sequence {} {why}", shape.name), format!("{remedy}, or {LEAVE}."));
        usable = false;
    };
    if shape.cycles {
        refuse("cycles, which is not supported yet".into(), "Make it NO CYCLE");
    }
    for shard in &survey.shards {
        let (name, serves) = (survey.name(shard), survey.fleet.topology().serves(Side::From, shard.id));
        let lacks = |table| !shard.catalog.relations.contains_key(table);
        // A sequence is created with the schema, unless it belongs to a table that is there already.
        let to_be_created = !serves
            && if shape.tables.is_empty() {
                leader.catalog.relations.keys().any(lacks)
            } else {
                shape.tables.iter().any(lacks)
            };
        match shard.catalog.sequences.get(&shape.name) {
            None if to_be_created => {}
            None => refuse(format!("is missing on shard {name}"), "Create it there"),
            Some(theirs) if !theirs.owned => refuse(
                format!("on shard {name} belongs to another role"),
                &format!("Grant that role to {}", sql::ident(&shard.server.role)),
            ),
            Some(theirs) if serves && theirs.increment != shape.increment => {
                refuse(format!("has another increment on shard {name}"), "Make them the same")
            }
            Some(_) => {}
        }
    }
    usable
}

/// Each shard must be left with a thousand values, and a tenth as many as have been issued.
fn enough_left(survey: &Survey, shape: &SequenceShape, next: &[Option<i128>], stride: Option<i64>) {
    let distance = |to: i64| next.iter().flatten().map(move |next| (i128::from(to) - next).abs());
    let issued = distance(shape.start).max().unwrap_or(0) / i128::from(shape.increment).abs();
    let left = stride.map_or(0, |stride| distance(shape.last).min().unwrap_or(0) / i128::from(stride).abs());
    if left < (issued / 10).max(1000) {
        survey.findings.problem(
            format!(
                "sequence {} would soon run out: interleaved, it has {left} values left for each shard",
                shape.name
            ),
            "Make it and its columns bigint, or set sequences = \"continue\" if ids need be unique only within a key.",
        );
    }
}
