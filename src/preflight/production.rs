//! Whether what protects production during the move is in place.

use super::{Shard, Survey, publications};
use crate::catalog::Layout;
use crate::error::{Cause, Result};
use crate::fleet::{each, health};
use crate::pg::{Access, sql};
use crate::placement::Side;

pub async fn check(survey: &Survey<'_>, layout: &Layout) -> Result<()> {
    let (fleet, throttle) = (survey.fleet, &survey.fleet.plan.throttle);
    let names = |has: fn(&Shard) -> bool| {
        sql::list(survey.shards.iter().filter(|shard| has(shard)).map(|shard| survey.name(shard)))
    };
    let unbounded = names(|shard| !shard.server.bounds_slots);
    if !unbounded.is_empty() {
        // Above the driver's own limit, so that the server steps in only when no driver does.
        let megabytes = throttle.max_retained_wal.map_or(40_000, |most| most.get() / 500_000);
        survey.findings.warning(
            format!("while no driver runs, nothing bounds the WAL that is kept for the move on {unbounded}"),
            format!("If the disk has room for that much, run ALTER SYSTEM SET max_slot_wal_keep_size = '{megabytes}MB'; SELECT pg_reload_conf(). It applies to every slot."),
        );
    }
    let hiding = names(|shard| shard.server.hides_replicas);
    if !hiding.is_empty() && throttle.max_replica_lag.is_some() {
        survey.findings.warning(
            format!("this role cannot see the lag of the replicas of {hiding}, so the throttle cannot heed it"),
            format!("Run GRANT pg_read_all_stats TO {} there.", sql::ident(&survey.leader().server.role)),
        );
    }
    for shard in survey.shards.iter().filter(|shard| fleet.topology().stays(shard.id)) {
        for (publication, table) in
            Side::BOTH.into_iter().flat_map(|side| publications::exposed(fleet, layout, shard.id, &shard.catalog, side))
        {
            survey.findings.warning(
                format!("on shard {}, the publication {publication} will see the rows of table {table} that the move copies and deletes", survey.name(shard)),
                "Make sure that its subscribers can take those for what they are.",
            );
        }
    }
    let ask = async |shard: &Shard| match health::ask(
        fleet,
        shard.id,
        &fleet.connect(shard.id, "check", Access::Control).await?,
    )
    .await
    {
        Err(error) if error.cause != Cause::Connection => {
            survey.findings.problem(
                format!("health_query fails on {error}"),
                "Make it give one boolean: true while the shard is well.",
            );
            Ok(false)
        }
        answer => answer.map(|_| true),
    };
    match each(survey.shards.iter().filter(|_| throttle.health_query.is_some()), ask).await?.contains(&false) {
        // It would hold the other checks back for ever.
        true => survey.findings.verdict(),
        false => Ok(()),
    }
}
