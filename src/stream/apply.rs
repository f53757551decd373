//! Writing a source's folded changes to one target, in one transaction with the flow's position.

use super::fold::Fold;
use super::statements::{self, Set, Shape};
use crate::error::{Context, Result};
use crate::fleet::Move;
use crate::pg::{Lsn, Session};
use crate::placement::ShardId;
use foldhash::HashMap;
use futures_util::FutureExt;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio_postgres::Statement;

/// A row from another source may hold a unique value that its own stream is about to free.
const CONFLICT_PATIENCE: Duration = Duration::from_secs(30);

pub struct Applier {
    mv: Arc<Move>,
    source: ShardId,
    session: Session,
    prepared: HashMap<(usize, Shape), Statement>,
    /// The first part of a source transaction is written, and not committed.
    open: bool,
    missed: bool,
}

impl Applier {
    pub async fn connect(mv: Arc<Move>, source: ShardId, target: ShardId) -> Result<Self> {
        let session = mv.writer(target, "apply").await?;
        // Each row is found through its key's index. Left to itself, the planner scans the whole table
        // for a large set, again for every batch.
        let by_index = "SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_seqscan = off; SET enable_bitmapscan = off";
        session.batch(&format!("{by_index}; SET plan_cache_mode = force_generic_plan; SET work_mem = '32MB'")).await?;
        Ok(Self { mv, source, session, prepared: HashMap::default(), open: false, missed: false })
    }

    /// With no position, the fold ends inside a source transaction, and the commit waits for the rest.
    pub async fn apply(&mut self, fold: Fold, position: Option<Lsn>) -> Result<()> {
        let (begin, undo) = match self.open {
            true => ("RELEASE part; SAVEPOINT part".to_owned(), "ROLLBACK TO part"),
            false if position.is_none() => (format!("{}; SAVEPOINT part", self.mv.begin()), "ROLLBACK"),
            false => (self.mv.begin(), "ROLLBACK"),
        };
        let deadline = Instant::now() + CONFLICT_PATIENCE;
        let mut careful = false;
        while let Err(error) = self.write(&begin, &fold, careful).await {
            if !(error.is_collision() || error.is_contention()) || Instant::now() > deadline {
                return Err(error).context(format_args!("applying changes from shard {}", self.mv.name(self.source)));
            }
            self.session.batch(undo).await?;
            if std::mem::replace(&mut careful, true) {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        self.open = position.is_none();
        let Some(position) = position else { return Ok(()) };
        let (misses, source) = (u8::from(std::mem::take(&mut self.missed)), self.mv.literal(self.source));
        let record =
            format!("UPDATE reshard.flow SET position = greatest(position, '{position}'), misses = misses + {misses}");
        self.session.batch(&format!("{record} WHERE source = {source}; COMMIT")).await
    }

    async fn write(&mut self, begin: &str, fold: &Fold, careful: bool) -> Result<()> {
        let tables = &self.mv.layout.tables;
        let mut sets: Vec<(usize, Set)> = Vec::new();
        for (&index, changes) in &fold.tables {
            sets.extend(statements::sets(&tables[index], changes, careful).into_iter().map(|set| (index, set)));
        }
        let (client, place) = (self.session.client(), self.session.place());
        for (index, set) in &sets {
            if !self.prepared.contains_key(&(*index, set.shape)) {
                let sql =
                    statements::statement(&tables[*index], set.shape, set.arrays.len(), &self.mv.literal(self.source));
                let statement =
                    client.prepare(&sql).await.context(format_args!("{place}, table {}", tables[*index].name))?;
                self.prepared.insert((*index, set.shape), statement);
            }
        }

        let begun = sent(self.session.batch(begin));
        let requests =
            sets.iter().map(|(index, set)| sent(client.execute_raw(&self.prepared[&(*index, set.shape)], &set.arrays)));
        let requests: Vec<_> = requests.collect();
        begun.await?;
        let mut missed = None;
        for (request, (index, set)) in requests.into_iter().zip(&sets) {
            let changed = request.await;
            let table = &tables[*index].name;
            let changed = changed.context(format_args!("{place}, table {table}"))?;
            missed = missed.or(set.expected.filter(|&expected| expected != changed).map(|_| table));
        }
        if let Some(table) = missed {
            tracing::warn!(
                "{place}, table {table}: a row that the stream expected is not there; a switch will verify first"
            );
            self.missed = true;
        }
        Ok(())
    }
}

/// A request goes out when it is first polled. Polling each now, in order, makes them one round trip.
fn sent<T>(request: impl Future<Output = T>) -> impl Future<Output = T> {
    let mut request = Box::pin(request);
    let early = request.as_mut().now_or_never();
    async move {
        match early {
            Some(answer) => answer,
            None => request.await,
        }
    }
}
