//! Which move a shard is in, or was in last.

use super::Fleet;
use crate::error::Result;
use crate::pg::Session;
use crate::placement::{Side, Spec};
use crate::plan::Tables;
use futures_util::future::join_all;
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
    pub aborting: bool,
    /// `complete` has kept rows here that the shard does not own.
    pub leftovers: bool,
    /// By key, the other shard that a directory has put it on.
    pub departed: BTreeMap<String, String>,
    /// These are as last published.
    pub epoch: Option<i64>,
    pub writes: Option<Side>,
    /// By [`Side`]. `None` until the move has published its map.
    pub placements: Option<[Spec; 2]>,
    pub tables: Option<Tables>,
}

impl Fleet {
    /// Each shard that answers and is in the move of this plan's name, with a session on it.
    pub async fn tenants(&self) -> Vec<(Session, Tenancy)> {
        let visit = async |shard| {
            let session = self.afresh().reader(shard, "check").await.ok()?;
            let tenancy = Tenancy::read(&session).await.ok()??;
            tenancy.is_in(&self.plan.name).then_some((session, tenancy))
        };
        join_all(self.topology().all().map(visit)).await.into_iter().flatten().collect()
    }
}

impl Tenancy {
    pub fn is_in(&self, move_name: &str) -> bool {
        self.active && self.move_name == move_name
    }

    pub async fn read(session: &Session) -> Result<Option<Self>> {
        if session.text("SELECT to_regclass('reshard.shard') IS NULL").await? == "t" {
            return Ok(None);
        }
        let placements = "CASE WHEN map_move_id = move_id THEN jsonb_build_array(map -> 'from', map -> 'to') END";
        let row = format!(
            "SELECT to_jsonb(s) - 'map' - 'layout' || jsonb_build_object('placements', {placements}, 'tables', map -> 'tables') FROM reshard.shard s"
        );
        session.json(&row).await
    }
}
