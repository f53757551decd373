//! Which move a shard is in, or was in last.

use crate::error::Result;
use crate::pg::Session;
use crate::placement::{Side, Spec};
use serde::Deserialize;
use std::collections::BTreeMap;

#[derive(Deserialize)]
pub struct Tenancy {
    /// What the move calls the shard.
    pub name: String,
    pub move_id: String,
    pub move_name: String,
    pub term: i64,
    /// False once the move has let go of the shard.
    pub active: bool,
    /// By key, the other shard that a directory has put it on.
    pub departed: BTreeMap<String, String>,
    /// These are as last published.
    pub epoch: Option<i64>,
    pub writes: Option<Side>,
    /// By [`Side`]. `None` until the move has published its map.
    pub placements: Option<[Spec; 2]>,
}

impl Tenancy {
    pub async fn read(session: &Session) -> Result<Option<Self>> {
        if session.text("SELECT to_regclass('reshard.shard') IS NULL").await? == "t" {
            return Ok(None);
        }
        let placements = "CASE WHEN map_move_id = move_id THEN jsonb_build_array(map -> 'from', map -> 'to') END";
        let row = format!(
            "SELECT to_jsonb(s) - 'map' - 'layout' || jsonb_build_object('placements', {placements}) FROM reshard.shard s"
        );
        session.json(&row).await
    }
}
