//! `reshard status`.

use super::progress::describe;
use super::report::{Output, next_command, size};
use super::steer;
use crate::error::Result;
use crate::fleet::{Fleet, Reading, slot_name};
use crate::pg::sql;
use crate::placement::ShardId;
use crate::plan::Rates;
use crate::state::{Owed, Phase, Record, Stage, Store, Upkeep};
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
    keeping_up: Option<bool>,
    paused: bool,
    throttle: Option<Rates>,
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
        keeping_up: None,
        paused: false,
        throttle: None,
        retained_wal_bytes: Some(0),
        verified_at: None,
        rollback_available: false,
        blocked_reason: None,
        next: next_command(phase, plan),
    };
    let Some(record) = record else { return status };
    let (state, alive) = (&record.state, record.driver_alive);
    let half_done = match state.stage {
        Stage::Aborting => Some("an abort was interrupted"),
        Stage::Completing { .. } => Some("`reshard complete` was interrupted"),
        _ if !state.published => Some("a switch was interrupted, and writes of moving keys may be failing"),
        _ if state.owed != Owed::Nothing && fleet.plan.hooks.resume.is_some() => {
            Some("a switch was interrupted before its hooks had run, and the application may be paused")
        }
        _ => None,
    };
    if half_done.is_some() && !alive {
        status.next = Some(format!("reshard run {}", plan.display()));
    } else if alive && state.stage < Stage::Verified && record.blocked_reason.is_none() {
        status.next = Some("wait for phase verified".to_owned());
    }
    let (fleet, mut slot_lost) = (&fleet.with_new(&record.layout.new_shards), None);
    if state.leftovers {
        let command = if state.stage == Stage::Aborted { "abort --force" } else { "complete" };
        status.next = Some(format!("reshard {command} {}", plan.display()));
    }
    if !state.finished() || state.leftovers {
        let slots = join_all(fleet.topology().all().map(|shard| slot(fleet, &record.id, shard))).await;
        status.retained_wal_bytes = slots.iter().try_fold(0, |most: u64, slot| Some(most.max((*slot)?.unwrap_or(0))));
        slot_lost = fleet
            .topology()
            .sources(state.writes())
            .into_iter()
            .find(|shard| state.streams() && slots[shard.0] == Some(None));
    }
    let gap = (slot_lost.is_some() || matches!(state.upkeep, Upkeep::Broken | Upkeep::Reslot)) && state.streams();
    if state.streams() && state.upkeep == Upkeep::Broken {
        status.next = Some(format!("reshard verify --repair {0}, or reshard complete --force {0}", plan.display()));
    } else if gap && !alive {
        status.next = Some(format!("reshard run {}", plan.display()));
    }
    let gap = gap.then(|| match slot_lost {
        Some(shard) => format!("the slot on shard {} is lost, so its stream has a gap", fleet.name(shard)),
        None => "a stream has a gap".to_owned(),
    });
    let upkeep = (state.streams() && state.verified_at.is_some() && state.upkeep != Upkeep::Done)
        .then_some("a switch waits until the driver has copied and verified some tables again");
    // With no driver, all since the last one was seen is still to apply.
    let unattended = if alive { 0.0 } else { record.seconds_since_driver };
    Status {
        epoch: Some(state.epoch),
        driver_alive: alive,
        driver_seen_at: Some(record.driver_seen_at),
        lag_seconds: state.streams().then(|| record.progress.lag_seconds.unwrap_or(0.0) + unattended),
        keeping_up: (alive && state.streams()).then_some(record.progress.behind.is_none()),
        paused: record.steering.paused,
        throttle: (!state.finished()).then(|| record.steering.rates(&fleet.plan.throttle.rates, fleet.began)),
        progress: alive.then_some(Reading { lag_seconds: None, behind: None, ..record.progress.clone() }),
        verified_at: state.verified_at,
        rollback_available: state.stage == Stage::ReadsSwitched
            || state.stage == Stage::WritesSwitched
                && state.verified_at.is_some()
                && state.upkeep == Upkeep::Done
                && gap.is_none()
                && !record.needs_person,
        blocked_reason: half_done
            .filter(|_| !alive)
            .map(str::to_owned)
            .or(record.blocked_reason)
            .or(gap)
            .or(upkeep.map(str::to_owned))
            .or(record.progress.behind.filter(|_| alive)),
        ..status
    }
}

/// The WAL that a shard's slot retains, if it has one that works. `None` if the shard does not answer.
async fn slot(fleet: &Fleet, move_id: &str, shard: ShardId) -> Option<Option<u64>> {
    let query = format!(
        "SELECT pg_current_wal_insert_lsn() - restart_lsn FROM pg_replication_slots WHERE slot_name = {} AND wal_status <> 'lost'",
        sql::literal(&slot_name(move_id, shard))
    );
    let reading = async { fleet.reader(shard, "status").await?.texts(&query).await };
    let bytes = tokio::time::timeout(SHARD_DEADLINE, reading).await.ok()?.ok()?.pop().flatten();
    Some(bytes.and_then(|bytes| bytes.parse().ok()))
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
            (
                "throttle",
                self.throttle.map(|rates| {
                    steer::describe(rates) + if self.paused { "; paused until `reshard resume`" } else { "" }
                }),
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
