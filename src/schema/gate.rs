//! A shard's gate and map: who owns the moving keys now.
//!
//! The gate is one number, so that a guard reads it at once: the epoch times 8, plus 4 if `[to]`
//! owns writes, plus a [`Mode`].

use crate::fleet::Move;
use crate::pg::sql;
use crate::placement::Side;
use crate::state::State;
use serde_json::json;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Open = 1,
    /// Like open, but a writer that would have to wait for a switch is turned away with `40001`.
    Draining = 2,
    /// Nobody owns the moving keys.
    Closed = 3,
}

/// It takes effect at once, and survives a crash once its transaction has committed.
pub fn set(state: &State, mode: Mode) -> String {
    let side = if state.writes() == Side::To { 4 } else { 0 };
    format!("SELECT setval('reshard.gate', {})", state.epoch * 8 + side + mode as i64)
}

/// The statements that make a shard's map and gate agree with the state.
pub fn publish(mv: &Move, state: &State) -> String {
    let spec = |side| mv.topology().placement(side).spec();
    let map = json!({
        "version": 1,
        "move": mv.plan.name,
        "from": spec(Side::From),
        "to": spec(Side::To),
        "reads": state.reads(),
        "writes": state.writes(),
    });
    let (epoch, map) = (state.epoch, sql::literal(&map.to_string()));
    format!(
        "WITH new AS (UPDATE reshard.shard SET epoch = {epoch}, map = {map} WHERE epoch IS DISTINCT FROM {epoch} RETURNING 1)
         SELECT pg_notify('reshard', '{epoch}') FROM new; {}",
        set(state, Mode::Open)
    )
}
