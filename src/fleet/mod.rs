//! The shards of a move, as every job reaches them.

mod blockers;
mod progress;
mod term;
mod throttle;

pub use progress::{Progress, Reading};
pub use term::{Claim, GATE_LOCK, LOCK_CLASS, Move, slot_name};
pub use throttle::{Meter, Throttle};

use crate::error::{Context, Result};
use crate::pg::replication::Replication;
use crate::pg::{Access, Endpoint, Session};
use crate::placement::{ShardId, Topology};
use crate::plan::{Address, Plan};
use futures_util::future::try_join_all;
use std::sync::Arc;

#[derive(Clone)]
pub struct Fleet {
    pub plan: Arc<Plan>,
    pub progress: Progress,
    endpoints: Arc<[Endpoint]>,
    throttles: Arc<[Throttle]>,
    /// How the `application_name` of each connection begins.
    application: String,
}

pub fn endpoint(address: &Address) -> Result<Endpoint> {
    Endpoint::parse(&address.conninfo).context(&address.origin)
}

impl Fleet {
    /// Connects to nothing yet.
    pub fn new(plan: Plan) -> Result<Self> {
        Ok(Self {
            endpoints: plan.addresses.iter().map(endpoint).collect::<Result<_>>()?,
            throttles: plan.addresses.iter().map(|_| Throttle::new(plan.copy_bytes_per_second)).collect(),
            plan: Arc::new(plan),
            progress: Progress::default(),
            application: "reshard".to_owned(),
        })
    }

    pub fn topology(&self) -> &Topology {
        &self.plan.topology
    }

    pub fn name(&self, shard: ShardId) -> &str {
        self.topology().name(shard)
    }

    pub fn endpoint(&self, shard: ShardId) -> &Endpoint {
        &self.endpoints[shard.0]
    }

    pub fn throttle(&self, shard: ShardId) -> &Throttle {
        &self.throttles[shard.0]
    }

    /// Counts rows read from `shard` against its throttle and into the progress.
    pub fn meter(&self, shard: ShardId) -> Meter<'_> {
        Meter::new(self.throttle(shard), &self.progress)
    }

    /// A connection that cannot write. `job` shows in `pg_stat_activity`.
    pub async fn reader(&self, shard: ShardId, job: &str) -> Result<Session> {
        self.connect(shard, job, Access::Read).await
    }

    pub async fn connect(&self, shard: ShardId, job: &str, access: Access) -> Result<Session> {
        Session::connect(self.endpoint(shard), self.place(shard), &format!("{} {job}", self.application), access).await
    }

    pub async fn replication(&self, shard: ShardId, job: &str) -> Result<Replication> {
        Replication::connect(self.endpoint(shard), self.place(shard), &format!("{} {job}", self.application)).await
    }

    fn place(&self, shard: ShardId) -> String {
        format!("shard {}", self.name(shard))
    }
}

/// Runs one piece of work for each item, all at once.
pub async fn each<I: IntoIterator, T, F: Future<Output = Result<T>>>(
    items: I,
    work: impl FnMut(I::Item) -> F,
) -> Result<Vec<T>> {
    try_join_all(items.into_iter().map(work)).await
}
