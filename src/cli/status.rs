//! `reshard status` and `reshard history`.

use super::progress::describe;
use super::report::Output;
use crate::driver::not_started;
use crate::error::Result;
use crate::fleet::Fleet;
use crate::monitor::{Monitor, Status};
use crate::pg::sql;
use crate::state::{Event, Store};
use crate::text::{printable, size};
use serde_json::json;

pub const LABEL_WIDTH: usize = 14;

pub async fn show(fleet: &Fleet) -> Result<Output> {
    let (status, _) = Monitor::new(fleet).look(0).await?;
    let heading = [("move", status.name.clone()), ("phase", status.phase.to_string())];
    let lines = heading.into_iter().chain(facts(&status)).map(|(label, value)| format!("{label:<LABEL_WIDTH$}{value}"));
    Ok(Output { text: sql::join(lines, "\n"), fields: json!(status) })
}

/// Each with its label.
pub fn facts(status: &Status) -> Vec<(&'static str, String)> {
    let (alive, progress) = (status.driver_alive, status.progress.as_ref());
    let retained = || match status.shards.iter().find(|shard| shard.retained_wal_bytes.is_none()) {
        Some(shard) => format!("unknown: shard {} does not answer", shard.name),
        None => size(status.retained_wal_bytes.unwrap_or(0)),
    };
    let paused = if status.paused { "; paused until `reshard resume`" } else { "" };
    let facts = [
        ("driver", status.driver().map(|driver| driver + if alive { "" } else { "; `reshard run` starts one" })),
        ("progress", progress.map(|reading| format!("{} {}", reading.headline(), describe(reading, &[])))),
        ("lag", status.lag_seconds.map(|lag| format!("{}{lag:.2} s", if alive { "" } else { "up to " }))),
        ("retained WAL", status.lag_seconds.map(|_| retained())),
        ("throttle", status.throttle.map(|rates| format!("{rates}{paused}"))),
        ("held", progress.and_then(|reading| reading.held.clone()).filter(|_| !status.paused)),
        ("verified", status.verified_at.map(|at| format!("{at:.0}"))),
        ("rollback", status.rollback_available.then(|| "available".to_owned())),
        ("blocked", status.blocked_reason.clone()),
        ("next", status.next.clone()),
    ];
    facts
        .into_iter()
        .filter_map(|(label, value)| Some((label, sql::join(value?.trim_end().lines().map(printable), "\n"))))
        .collect()
}

pub async fn history(fleet: &Fleet, last: u32) -> Result<Output> {
    let store = Store::connect_for(&fleet.plan, "history").await?;
    store.load().await?.ok_or_else(|| not_started(&fleet.plan.name))?;
    let events = store.history(last).await?;
    let who_width = events.iter().map(|event| event.deed.who.len()).max().unwrap_or(0);
    let lines = |Event { at, deed, .. }: &Event| {
        let detail =
            deed.detail.iter().flat_map(|detail| detail.lines()).map(|line| format!("\n    {}", printable(line)));
        format!(
            "{at:.0}  {:who_width$}  {:12}  {}{}",
            printable(&deed.who),
            deed.kind.to_string(),
            deed.text,
            detail.collect::<String>()
        )
    };
    Ok(Output { text: sql::join(events.iter().map(lines), "\n"), fields: json!({ "events": events }) })
}
