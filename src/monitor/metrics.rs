//! The status as Prometheus reads it.

use super::Status;
use crate::fleet::Reading;
use crate::plan::Plan;
use crate::state::Phase;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use std::sync::atomic::AtomicU64;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Their values are names of moves and shards, which need no escapes.
type Labels = Vec<(&'static str, String)>;

/// With no status, it says only that: an old figure would hide the trouble.
pub fn text(plan: &Plan, status: Option<&Status>) -> String {
    let mut registry =
        Registry::with_prefix_and_labels("reshard", [("move".into(), plan.name.clone().into())].into_iter());
    let help = "Whether the control database answers";
    registry.register("state_readable", help, ConstGauge::new(i64::from(status.is_some())));
    if let Some(status) = status {
        add_figures(&mut registry, plan, status);
        add_families(&mut registry, status);
    }
    let mut text = String::new();
    encode(&mut text, &registry).expect("writing to a string");
    text
}

fn add_figures(registry: &mut Registry, plan: &Plan, status: &Status) {
    let (flag, progress) = (|set: bool| Some(f64::from(u8::from(set))), status.progress.as_ref());
    let of_progress = |figure: fn(&Reading) -> u64| progress.map(|reading| figure(reading) as f64);
    for (name, help, value) in [
        ("driver_alive", "Whether any process drives the move", flag(status.driver_alive)),
        (
            "lag_seconds",
            "The lag of the slowest stream; with no driver, also the time since there was one",
            status.lag_seconds,
        ),
        ("max_lag_seconds", "The plan's max_lag", Some(plan.cutover.max_lag.as_secs_f64())),
        ("keeping_up", "Whether the lag is low or falling", status.keeping_up.and_then(flag)),
        (
            "max_retained_wal_bytes",
            "Past this a slot is given up",
            plan.throttle.max_retained_wal.map(|most| most.get() as f64),
        ),
        ("work_done_bytes", "Of the copy, verification or cleanup in hand", of_progress(|reading| reading.done)),
        ("work_bytes", "The size of the work in hand, or 0", of_progress(|reading| reading.total)),
        ("paused", "Whether a pause is in force", flag(status.paused)),
        (
            "held",
            "Whether the throttle holds bulk work back",
            flag(progress.is_some_and(|reading| reading.held.is_some())),
        ),
        ("blocked", "Whether the status has a blocked_reason", flag(status.blocked_reason.is_some())),
        ("needs_person", "Whether that reason lasts until a person acts", flag(status.needs_person)),
        ("rollback_available", "Whether a rollback would work now", flag(status.rollback_available)),
        (
            "verified_timestamp_seconds",
            "When the last verification passed",
            status.verified_at.map(|at| at.as_second() as f64),
        ),
    ] {
        value.into_iter().for_each(|value| registry.register(name, help, ConstGauge::new(value)));
    }
}

fn add_families(registry: &mut Registry, status: &Status) {
    let mut family = |name: &str, help: &str| {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        registry.register(name, help, family.clone());
        move |labels: &Labels, value: Option<f64>| {
            value.into_iter().for_each(|value| _ = family.get_or_create(labels).set(value))
        }
    };
    let in_phase = family("phase", "1 for the phase that the move is in");
    for phase in [Phase::New, Phase::Aborted].into_iter().chain(Phase::COURSE) {
        in_phase(&vec![("phase", phase.to_string())], Some(u8::from(phase == status.phase).into()));
    }
    let (up, retained) = (
        family("shard_up", "Whether the shard answers"),
        family("retained_wal_bytes", "WAL that the shard keeps for the move"),
    );
    for shard in &status.shards {
        let labels = vec![("shard", shard.name.clone())];
        up(&labels, Some(u8::from(shard.retained_wal_bytes.is_some()).into()));
        retained(&labels, shard.retained_wal_bytes.map(|bytes| bytes as f64));
    }
    let (lag, rows) =
        (family("flow_lag_seconds", "How far the target trails the source"), Family::<Labels, Counter>::default());
    for flow in status.flows.iter().filter(|flow| flow.lag_seconds.is_some()) {
        let labels = vec![("source", flow.source.clone()), ("target", flow.target.clone())];
        lag(&labels, flow.lag_seconds);
        rows.get_or_create(&labels).inc_by(flow.rows);
    }
    registry.register("flow_rows", "Rows copied or changed since the driver started", rows);
}
