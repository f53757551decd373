//! The map: what every shard publishes of a move, as `reshard.map` gives it.

use super::Tables;
use crate::placement::{KeyType, Side, Spec};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Map {
    pub version: u32,
    #[serde(rename = "move")]
    pub name: String,
    pub move_id: String,
    pub from: Spec,
    pub to: Spec,
    pub tables: Tables,
    pub key_types: KeyTypes,
    pub shards: BTreeMap<String, Location>,
    pub writes: Side,
    pub reads: Side,
    /// While reads are switched and writes are not: when `reads` falls back to `writes`, by the shard's clock.
    pub reads_until: Option<jiff::Timestamp>,
}

/// The types of the shard keys under each placement.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyTypes {
    pub from: Vec<KeyType>,
    pub to: Vec<KeyType>,
}

/// Where the tool reaches a shard, as in a connection string: several hosts and ports have commas between them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub host: String,
    pub port: String,
    pub dbname: String,
}

impl Map {
    pub const VERSION: u32 = 1;

    pub fn spec(&self, side: Side) -> &Spec {
        if side == Side::From { &self.from } else { &self.to }
    }
}
