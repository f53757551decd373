//! `reshard status`.

use super::progress::describe;
use super::report::{Output, next_command, size};
use crate::error::Result;
use crate::fleet::{Fleet, Reading, slot_name};
use crate::pg::sql;
use crate::state::{Phase, Record, Stage, Store, Upkeep};
use futures_util::future::join_all;
use jiff::Timestamp;
use serde::Serialize;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

/// A shard that is down must not keep the status from the operator.
const SHARD_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Serialize)]
struct Status {
    name: String,
    phase: Phase,
    epoch: Option<i64>,
    driver_alive: bool,
    driver_seen_at: Option<Timestamp>,
    progress: Option<Reading>,
    lag_seconds: Option<f64>,
    /// On the shard that retains most.
    retained_wal_bytes: Option<u64>,
    verified_at: Option<Timestamp>,
    rollback_available: bool,
    blocked_reason: Option<String>,
    next: Option<String>,
}

pub async fn show(fleet: &Fleet, plan: &Path, watch: bool) -> Result<Output> {
    let store = Store::connect(&fleet.plan).await?;
    loop {
        let status = read(&fleet.afresh(), store.load().await?, plan).await;
        let output = Output { text: status.text(), fields: serde_json::json!(status) };
        let clear = if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
        if !watch || status.next.is_none() || writeln!(io::stdout(), "{clear}{}\n", output.text).is_err() {
            return Ok(output);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn read(fleet: &Fleet, record: Option<Record>, plan: &Path) -> Status {
    let phase = record.as_ref().map_or(Phase::New, |record| record.state.phase());
    let mut status = Status {
        name: fleet.plan.name.clone(),
        phase,
        epoch: None,
        driver_alive: false,
        driver_seen_at: None,
        progress: None,
        lag_seconds: None,
        retained_wal_bytes: Some(0),
        verified_at: None,
        rollback_available: false,
        blocked_reason: None,
        next: next_command(phase, plan),
    };
    let Some(record) = record else { return status };
    let (state, alive) = (&record.state, record.driver_alive);
    let half_done = match state.stage {
        Stage::Aborting { .. } => Some("an abort was interrupted"),
        Stage::Completing { .. } => Some("`reshard complete` was interrupted"),
        _ if !state.published => Some("a switch was interrupted, and writes of moving keys may be failing"),
        _ => None,
    };
    if half_done.is_some() && !alive {
        status.next = Some(format!("reshard run {}", plan.display()));
    } else if alive && state.stage < Stage::Verified && record.blocked_reason.is_none() {
        status.next = Some("wait for phase verified".to_owned());
    }
    if !state.finished() {
        status.retained_wal_bytes = retained_wal(fleet, &record.id).await;
    }
    let upkeep = (state.streams() && state.verified_at.is_some() && state.upkeep != Upkeep::Done)
        .then_some("tables have changed, and a switch waits until the driver has copied and verified them again");
    // With no driver, all since the last one was seen is still to apply.
    let unattended = if alive { 0.0 } else { record.seconds_since_driver };
    Status {
        epoch: Some(state.epoch),
        driver_alive: alive,
        driver_seen_at: Some(record.driver_seen_at),
        lag_seconds: state.streams().then(|| record.progress.lag_seconds.unwrap_or(0.0) + unattended),
        progress: alive.then_some(Reading { lag_seconds: None, ..record.progress }),
        verified_at: state.verified_at,
        rollback_available: state.stage == Stage::ReadsSwitched
            || state.stage == Stage::WritesSwitched
                && state.verified_at.is_some()
                && state.upkeep == Upkeep::Done
                && !record.needs_person,
        blocked_reason: half_done
            .filter(|_| !alive)
            .map(str::to_owned)
            .or(record.blocked_reason)
            .or(upkeep.map(str::to_owned)),
        ..status
    }
}

/// `None` if a shard does not answer.
async fn retained_wal(fleet: &Fleet, move_id: &str) -> Option<u64> {
    let on_shard = async |shard| {
        let slot = sql::literal(&slot_name(move_id, shard));
        let query = format!(
            "SELECT coalesce(max(pg_current_wal_insert_lsn() - restart_lsn), 0) FROM pg_replication_slots WHERE slot_name = {slot}"
        );
        let reading = async { fleet.reader(shard, "status").await?.text(&query).await };
        tokio::time::timeout(SHARD_DEADLINE, reading).await.ok()?.ok()?.parse().ok()
    };
    join_all(fleet.topology().all().map(on_shard))
        .await
        .into_iter()
        .try_fold(0, |most: u64, bytes| Some(most.max(bytes?)))
}

impl Status {
    fn text(&self) -> String {
        let streams = self.lag_seconds.is_some();
        let driver = self.driver_seen_at.filter(|_| self.next.is_some()).map(|seen| match self.driver_alive {
            true => "running".to_owned(),
            false => format!("none since {seen:.0}, so nothing streams; `reshard run` starts one"),
        });
        let lines = [
            ("move", Some(self.name.clone())),
            ("phase", Some(self.phase.to_string())),
            ("driver", driver),
            (
                "progress",
                self.progress.as_ref().map(|reading| format!("{} {}", reading.headline(), describe(reading, &[]))),
            ),
            ("lag", self.lag_seconds.map(|lag| format!("{}{lag:.2} s", if self.driver_alive { "" } else { "up to " }))),
            (
                "retained WAL",
                streams.then(|| self.retained_wal_bytes.map_or("unknown: a shard does not answer".to_owned(), size)),
            ),
            ("verified", self.verified_at.map(|at| format!("{at:.0}"))),
            ("rollback", self.rollback_available.then(|| "available".to_owned())),
            ("blocked", self.blocked_reason.clone()),
            ("next", self.next.clone()),
        ];
        sql::join(
            lines.into_iter().filter_map(|(label, value)| Some(format!("{label:<14}{}", value?.trim_end()))),
            "\n",
        )
    }
}
