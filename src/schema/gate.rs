//! A shard's gate and map: who owns the moving keys now.
//!
//! The gate is one number, so that a guard reads it at once: the epoch times 8, plus 4 if `[to]`
//! owns writes, plus a [`Mode`].

use super::guard;
use crate::fleet::Move;
use crate::pg::sql;
use crate::placement::{ShardId, Side};
use crate::plan::{KeyTypes, Location, Map};
use crate::state::State;
use serde_json::json;
use std::collections::BTreeMap;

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

/// What `reshard.map` gives once a state is published, but for the lease.
pub fn map(mv: &Move, state: &State) -> Map {
    let topology = mv.topology();
    let [from, to] = Side::BOTH.map(|side| topology.placement(side).spec().clone());
    let [from_types, to_types] = Side::BOTH.map(|side| mv.layout.key_types(topology, side));
    Map {
        version: Map::VERSION,
        name: mv.plan.name.clone(),
        move_id: mv.id.clone(),
        from,
        to,
        tables: mv.plan.tables.clone(),
        key_types: KeyTypes { from: from_types, to: to_types },
        shards: locations(mv),
        writes: state.writes(),
        reads: state.reads(),
        reads_until: None,
    }
}

fn locations(mv: &Move) -> BTreeMap<String, Location> {
    mv.topology().all().map(|shard| (mv.name(shard).to_owned(), mv.endpoint(shard).location())).collect()
}

/// The statements that give a shard the move's functions and its whole map, which may be megabytes.
pub fn announce(mv: &Move, shard: ShardId, state: &State) -> String {
    let (id, map) = (sql::literal(&mv.id), sql::literal(&json!(map(mv, state)).to_string()));
    let functions = guard::functions(mv, &mv.layout, shard, None);
    format!("UPDATE reshard.shard SET map_move_id = {id}, map = {map}; {functions}; {}", publish(mv, state))
}

/// The statements that make a shard's gate, and the part of its map that changes, agree with the state.
pub fn publish(mv: &Move, state: &State) -> String {
    let values = [
        ("epoch", state.epoch.to_string()),
        ("reads", state.reads().to_string()),
        ("writes", state.writes().to_string()),
        ("locations", sql::literal(&json!(locations(mv)).to_string())),
        ("open", set(state, Mode::Open)),
    ];
    sql::fill(include_str!("gate.sql"), &values.each_ref().map(|(name, value)| (*name, value.as_str())))
}
