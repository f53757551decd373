//! Choosing what becomes of each sequence, and refusing those that would fail.

use super::{Shard, Survey, tables};
use crate::catalog::{self, Sequence, SequenceShape};
use crate::error::Result;
use crate::fleet::each;
use crate::pg::sql;
use crate::plan::{SequenceMode, TableName, TableRule};
use crate::schema::sequences::stride;
use std::collections::BTreeMap;

/// Those of a move under way keep what was chosen for them.
pub async fn resolve(survey: &Survey<'_>) -> Result<Vec<Sequence>> {
    let (leader, mode) = (survey.leader(), survey.fleet.plan.sequences);
    if mode == SequenceMode::Leave {
        return Ok(Vec::new());
    }
    let ours = |name: &&TableName| survey.earlier.is_none_or(|layout| !layout.strangers.contains(name));
    for shard in survey.serving() {
        for name in
            shard.catalog.sequences.keys().filter(ours).filter(|&name| !leader.catalog.sequences.contains_key(name))
        {
            let message =
                format!("sequence {name} is on shard {} and not on {}", survey.name(shard), survey.name(leader));
            survey.findings.problem(message, "Create it there.");
        }
    }
    let chosen: BTreeMap<_, _> =
        survey.earlier.iter().flat_map(|layout| &layout.sequences).map(|sequence| (&sequence.name, sequence)).collect();
    let all = leader
        .catalog
        .sequences
        .values()
        .filter(|shape| ours(&&shape.name) && (!survey.building || chosen.contains_key(&shape.name)));
    let (old, new): (Vec<_>, Vec<_>) =
        all.filter(|shape| usable(survey, shape)).partition(|shape| chosen.contains_key(&shape.name));
    let next = each(&survey.shards, async |shard| match survey.serves(shard) {
        true => catalog::next_values(&shard.session, new.iter().map(|shape| &shape.name)).await,
        false => Ok(Vec::new()),
    })
    .await?;
    let choose = |(index, shape): (usize, &&SequenceShape)| {
        // The application writes a reference table on every shard, and must get the same id on each.
        let reference = |name| {
            leader
                .catalog
                .relations
                .get(name)
                .is_some_and(|table| tables::rule(survey, table) == Some(TableRule::Reference))
        };
        let in_step = !shape.tables.is_empty() && shape.tables.iter().all(reference);
        let next: Vec<_> = next.iter().map(|values| values.get(index).copied()).collect();
        let interleaved = mode == SequenceMode::Interleave && !in_step;
        let increment = |shard: &Shard| shard.catalog.sequences.get(&shape.name).map(|theirs| theirs.increment);
        let serving: Vec<_> = next.iter().zip(&survey.shards).map(|(next, shard)| next.zip(increment(shard))).collect();
        let stride = interleaved.then(|| stride(&serving, survey.fleet.topology().is_directory())).flatten();
        if interleaved {
            enough_left(survey, shape, &next, stride.as_ref().map(|stride| stride.increment));
        } else if shape.cached && !in_step && survey.fleet.topology().in_place() {
            let message = format!(
                "sequence {} has a cache, so sessions on a shard that stays could issue ids that arriving rows have",
                shape.name
            );
            survey.findings.problem(message, "Give it CACHE 1, or set sequences = \"interleave\".");
        }
        Sequence { name: shape.name.clone(), increment: shape.increment, in_step, stride }
    };
    let mut sequences: Vec<_> =
        old.iter().map(|shape| chosen[&shape.name].clone()).chain(new.iter().enumerate().map(choose)).collect();
    sequences.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(sequences)
}

fn usable(survey: &Survey, shape: &SequenceShape) -> bool {
    let (leader, problems) = (survey.leader(), survey.findings.problems_met());
    let refuse = |why: String, remedy: &str| {
        let or_leave = if survey.earlier.is_none() {
            ", or set sequences = \"leave\" and see to the sequences yourself"
        } else {
            ""
        };
        survey.findings.problem(format!("sequence {} {why}", shape.name), format!("{remedy}{or_leave}."));
    };
    if shape.cycles {
        refuse("cycles, so it has no highest value for a new shard to start above".into(), "Make it NO CYCLE");
    }
    for shard in &survey.shards {
        let (name, serves) = (survey.name(shard), survey.serves(shard));
        let lacks = |table| !shard.catalog.relations.contains_key(table);
        // A sequence is created with the schema, unless it belongs to a table that is there already.
        let comes = if shape.tables.is_empty() {
            leader.catalog.relations.keys().any(lacks)
        } else {
            shape.tables.iter().any(lacks)
        };
        match shard.catalog.sequences.get(&shape.name) {
            None if comes && !serves && survey.earlier.is_none() => {}
            None => refuse(format!("is missing on shard {name}"), "Create it there"),
            Some(theirs) if !theirs.owned => refuse(
                format!("on shard {name} belongs to another role"),
                &format!("Grant that role to {}", sql::ident(&shard.server.role)),
            ),
            Some(theirs) if serves && !goes_with(survey, shape, theirs) => {
                refuse(format!("has another increment on shard {name}"), "Make them the same")
            }
            Some(_) => {}
        }
    }
    survey.findings.problems_met() == problems
}

/// Directory moves interleave a few shards at a time, and so leave them with different increments.
fn goes_with(survey: &Survey, ours: &SequenceShape, theirs: &SequenceShape) -> bool {
    let restrided = survey.earlier.is_none() && survey.fleet.plan.sequences == SequenceMode::Interleave;
    ours.increment == theirs.increment || restrided && ours.increment.signum() == theirs.increment.signum()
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
