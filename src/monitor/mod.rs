//! Watching a move from outside. It reads the control database and the shards' slots, and changes nothing.

mod metrics;
mod page;
mod picture;
pub mod serve;
mod status;

pub use status::{ShardStatus, Status, next_command};

use crate::error::Result;
use crate::fleet::{Fleet, from_slot, slot_name};
use crate::pg::Session;
use crate::placement::ShardId;
use crate::state::{Event, Store};
use futures_util::future::join_all;
use status::Slot;
use std::time::Duration;

/// A shard that is down must not keep the status from the operator.
const SHARD_DEADLINE: Duration = Duration::from_secs(2);
const JOB: &str = "status";

/// Keeps its connections between looks, and opens anew any that fails.
pub struct Monitor {
    fleet: Fleet,
    store: Option<Store>,
    /// By [`ShardId`].
    sessions: Vec<Option<Session>>,
}

impl Monitor {
    pub fn new(fleet: &Fleet) -> Self {
        Self { fleet: fleet.clone(), store: None, sessions: fleet.topology().all().map(|_| None).collect() }
    }

    /// With so many of the last events.
    pub async fn look(&mut self, events: u32) -> Result<(Status, Vec<Event>)> {
        let store = match self.store.take() {
            Some(store) => store,
            None => Store::connect_for(&self.fleet.plan, JOB).await?,
        };
        let record = store.in_time(store.load()).await?;
        let events =
            if events > 0 && record.is_some() { store.in_time(store.history(events)).await? } else { Vec::new() };
        self.store = Some(store);
        let Some(record) = record else { return Ok((Status::unstarted(&self.fleet), events)) };
        let fleet = &self.fleet.with_new(&record.layout.new_shards);
        let has_slots = !record.state.finished() || record.state.leftovers;
        let slot =
            async |(shard, session)| if has_slots { slot(fleet, &record.id, shard, session).await } else { Slot::None };
        let slots = join_all(fleet.topology().all().zip(&mut self.sessions).map(slot)).await;
        Ok((Status::of(fleet, &record, &slots), events))
    }
}

async fn slot(fleet: &Fleet, move_id: &str, shard: ShardId, kept: &mut Option<Session>) -> Slot {
    let query = format!(
        "SELECT pg_current_wal_insert_lsn() - restart_lsn {} AND wal_status <> 'lost'",
        from_slot(&slot_name(move_id, shard))
    );
    let reading = async {
        let session = match kept.take().filter(|session| !session.client().is_closed()) {
            Some(session) => session,
            None => fleet.afresh().reader(shard, JOB).await?,
        };
        let bytes = session.texts(&query).await?.pop().flatten();
        *kept = Some(session);
        Ok::<_, crate::error::Error>(bytes.and_then(|bytes| bytes.parse().ok()))
    };
    match tokio::time::timeout(SHARD_DEADLINE, reading).await {
        Ok(Ok(bytes)) => bytes.map_or(Slot::None, Slot::Retains),
        _ => Slot::Unknown,
    }
}
