//! The map as a router reads it.

use super::pool::{HAS_MAP, is_true};
use super::{Error, Keys};
use crate::pg::sql;
use crate::placement::{Key, KeyType, Side, Spec, Topology};
use crate::plan::{Location, Map};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use tokio_postgres::{Client, SimpleQueryMessage};

/// The map at one moment.
#[derive(Clone)]
pub struct View {
    /// Empty for a placement that the application gave.
    pub move_id: String,
    pub epoch: i64,
    pub writes: Side,
    /// While reads are switched and writes are not: when they fall back.
    pub lease: Option<Instant>,
    pub placements: Arc<Placements>,
}

pub struct Placements {
    pub topology: Topology,
    /// By [`Side`].
    key_types: [Vec<KeyType>; 2],
    changes_key: bool,
    pub locations: BTreeMap<String, Location>,
}

impl View {
    pub fn fixed(spec: Spec) -> Self {
        let (key_types, locations) = Default::default();
        let placements =
            Placements { topology: Topology::new(spec.clone(), spec, true), key_types, changes_key: false, locations };
        Self { move_id: String::new(), epoch: 0, writes: Side::From, lease: None, placements: Arc::new(placements) }
    }

    /// `None` if the shard has no map. The placements are fetched only if they may not be those of `known`.
    pub async fn fetch(client: &Client, known: Option<&Self>) -> Result<Option<Self>, Error> {
        if !is_true(client, HAS_MAP).await? {
            return Ok(None);
        }
        let (move_id, epoch) = known.map_or(("", 0), |known| (&known.move_id, known.epoch));
        let query = format!(
            "SELECT json_build_array(epoch, extract(epoch FROM reads_until - clock_timestamp()),
                 (SELECT map FROM reshard.map WHERE (s.move_id, s.epoch) <> ({}, {epoch}))) FROM reshard.sides s",
            sql::literal(move_id)
        );
        let (asked, answer) = (Instant::now(), client.simple_query(&query).await?);
        let row = answer
            .iter()
            .find_map(|message| if let SimpleQueryMessage::Row(row) = message { row.get(0) } else { None });
        let unreadable = |error| Error::Setup(format!("the map cannot be read by this version of the router: {error}"));
        let (epoch, left, map): (i64, Option<f64>, Option<Map>) =
            serde_json::from_str(row.unwrap_or_default()).map_err(unreadable)?;
        let lease = left.map(|seconds| asked + Duration::from_secs_f64(seconds.max(0.0)));
        let Some(Map { move_id, from, to, tables, key_types, shards, writes, .. }) = map else {
            return Ok(known.map(|known| Self { lease, ..known.clone() }));
        };
        let (changes_key, key_types) = (tables.changes_a_key(), [key_types.from, key_types.to]);
        let placements =
            Placements { topology: Topology::new(from, to, !changes_key), key_types, changes_key, locations: shards };
        Ok(Some(Self { move_id, epoch, writes, lease, placements: Arc::new(placements) }))
    }

    pub fn reads(&self) -> Side {
        if self.lease.is_some_and(|until| Instant::now() < until) { Side::To } else { self.writes }
    }

    pub fn owner(&self, side: Side, keys: Keys) -> Result<&str, Error> {
        let Placements { topology, key_types, changes_key, .. } = &*self.placements;
        if !changes_key && keys.from != keys.to {
            return Err(Error::Setup("the map changes no shard key, so pass only the one that is in force".to_owned()));
        }
        let (given, types) = (keys.on(side), &key_types[side as usize]);
        // Like the shards' own functions, it reads a key of another type as one of the tables' types.
        let foreign = !types.is_empty() && given.key_type().is_some_and(|own| !types.contains(&own));
        let text = given.text().filter(|_| foreign);
        let owner = text
            .as_ref()
            .map_or(Some(given), |text| Key::guess(text, types))
            .and_then(|key| topology.placement(side).owner(key));
        owner
            .map(|shard| topology.name(shard))
            .ok_or_else(|| Error::Setup("the map gives this key no shard".to_owned()))
    }

    /// For the functions of schema `reshard`.
    pub fn arguments(&self, keys: Keys) -> Result<String, Error> {
        let argument = |key: Key| match (key.key_type(), key.text()) {
            // Text with an offset means the same to a column of any of these types, in any session.
            (Some(KeyType::Timestamp), Some(text)) => Ok(format!("'{text}Z'::text")),
            (Some(key_type), Some(text)) => Ok(format!("{}::{}", sql::literal(&text), key_type.sql())),
            (None, _) => Ok("NULL::text".to_owned()),
            (_, None) => Err(Error::Setup("a timestamp past the year 9999 cannot be routed".to_owned())),
        };
        let from = argument(keys.from)?;
        Ok(if self.placements.changes_key { format!("{from}, {}", argument(keys.to)?) } else { from })
    }

    pub fn in_service(&self) -> Result<Vec<&str>, Error> {
        match self.placements.topology.is_directory() {
            true => Err(Error::Setup("the map is a directory, which does not know every shard".to_owned())),
            false => Ok(self.owners().collect()),
        }
    }

    pub fn owners(&self) -> impl Iterator<Item = &str> + Clone {
        let topology = &self.placements.topology;
        topology.placement(self.writes).shards().iter().map(|&shard| topology.name(shard))
    }

    pub fn is_of(&self, other: &Self) -> bool {
        (&self.move_id, self.epoch) == (&other.move_id, other.epoch)
    }
}
