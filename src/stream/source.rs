//! The handle on one source's running stream.

use super::apply::Applier;
use super::fold::Fold;
use super::reader::{Link, Orders, Reader, Watermark};
use super::route::{Outbox, Router};
use super::slots;
use super::stages::{Stages, TableStage};
use crate::error::{Error, Result};
use crate::fleet::{Move, each};
use crate::pg::{Lsn, Session, sql};
use crate::placement::{ShardId, Side};
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::runtime::{self, Handle};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

/// The most that the folds of all links hold between transactions. Batches in flight, their arrays
/// and large transactions take a small multiple.
const FOLD_BYTES: usize = 24 << 20;

pub struct Source {
    pub shard: ShardId,
    mv: Arc<Move>,
    /// For markers and lag, which must never queue behind other work.
    session: Arc<Session>,
    pub(super) orders: watch::Sender<Orders>,
    applied: watch::Receiver<Watermark>,
    fault: watch::Sender<Option<Error>>,
    /// Ends of the log that have not been reached yet, each with the time when it was the end.
    samples: Mutex<VecDeque<Watermark>>,
    _stop: DropGuard,
}

impl Source {
    pub(super) async fn open(
        mv: Arc<Move>,
        shard: ShardId,
        writes: Side,
        fault: watch::Sender<Option<Error>>,
    ) -> Result<Self> {
        let topology = mv.topology();
        let links = each(topology.neighbours(shard), async |target| {
            let (stages, start) =
                tokio::try_join!(Stages::read(&mv, shard, target), slots::position(&mv, shard, target))?;
            let applier = Applier::connect(mv.clone(), shard, target, stages.at(TableStage::Stale)).await?;
            let tracking = Arc::new(&stages.at(TableStage::Copying) | &stages.at(TableStage::Mending));
            Ok((Link::new(applier, start), Outbox { target, start, tracking, fold: Fold::default() }))
        });
        let (links, session) = tokio::try_join!(links, mv.writer(shard, "marker"))?;
        let session = Arc::new(session);
        let oids = session.query("SELECT tbl, relid FROM reshard.known", &[]).await?;
        let oids: BTreeMap<&str, u32> = oids.iter().map(|row| (row.get(0), row.get(1))).collect();
        let tables = mv
            .layout
            .tables
            .iter()
            .enumerate()
            .filter_map(|(index, table)| Some((*oids.get(table.sql().as_str())?, index)))
            .collect();
        let (links, outboxes): (Vec<_>, Vec<_>) = links.into_iter().unzip();
        let starts = outboxes.iter().map(|outbox| outbox.start);
        let (earliest, latest) = (starts.clone().min().unwrap_or_default(), starts.max().unwrap_or_default());

        let tracking = outboxes.iter().map(|outbox| (outbox.target, outbox.tracking.clone())).collect();
        let (orders, heard) = watch::channel(Orders { writes, limit: Lsn::MAX, eager: false, tracking });
        let (report, applied) = watch::channel(Watermark::default());
        let all_links: usize = topology.all().map(|shard| topology.neighbours(shard).len()).sum();
        let batch_bytes = (FOLD_BYTES / all_links).clamp(64 << 10, 4 << 20);
        let (stop, workers, faulted) = (CancellationToken::new(), Handle::current(), fault.clone());
        let (stopped, router, moving) =
            (stop.clone(), Router::new(mv.clone(), shard, writes, tables, outboxes), mv.clone());
        let asking = session.clone();
        let reading = async move {
            let mut connection = moving.replication(shard, "stream").await?;
            let started = connection
                .start(&moving.slot(shard), &moving.publication(), earliest, moving.layout.stream_format())
                .await;
            if let Some(fault) = slots::fault_between(&asking, &moving.slot(shard), [earliest, latest]).await? {
                return Err(Error::passing(fault.message));
            }
            drop(asking);
            started?;
            Reader::new(connection, router, links, earliest, workers, batch_bytes).run(heard, report).await
        };
        let thread = tokio::task::spawn_blocking(move || {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(stopped.run_until_cancelled(reading)).transpose()
        });
        tokio::spawn(async move {
            if let Err(error) = thread.await.unwrap_or_else(|panic| Err(panic.into())) {
                faulted.send_modify(|first| *first = first.take().or(Some(error)));
            }
        });
        Ok(Self { shard, mv, session, orders, applied, fault, samples: Mutex::default(), _stop: stop.drop_guard() })
    }

    /// Waits until every target has committed all that the source had when this was called.
    pub async fn catch_up(&self) -> Result<()> {
        self.reach(self.mark().await?).await
    }

    /// The end of the log may trail a commit made with `synchronous_commit = off`. A marker that is
    /// committed synchronously cannot.
    pub(super) async fn mark(&self) -> Result<Lsn> {
        self.session.text(&self.mv.work("SELECT pg_logical_emit_message(true, 'reshard', 'marker')")).await?.parse()
    }

    pub(super) async fn reach(&self, position: Lsn) -> Result<()> {
        let mut applied = self.applied.clone();
        if applied.wait_for(|applied| applied.position >= position).await.is_ok() {
            return Ok(());
        }
        Err(super::first_fault(&self.fault).await)
    }

    /// How long ago the source was last in the state that its targets are in now.
    pub(super) async fn lag(&self) -> Result<Duration> {
        let query = format!(
            "SELECT json_build_array(pg_current_wal_flush_lsn(), (extract(epoch FROM now()) * 1e6)::bigint,
                 EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = {} AND active))",
            sql::literal(&self.mv.slot(self.shard))
        );
        let started = *self.applied.borrow() != Watermark::default();
        let (position, unix_micros, active): (String, _, bool) =
            self.session.in_time(self.session.json(&query)).await?;
        if started && !active {
            return Err(Error::passing(format!("{}: the server has ended the stream", self.session.place())));
        }
        let now = Watermark { position: position.parse()?, unix_micros };
        let asked = std::time::Instant::now();
        let reached = tokio::time::timeout(Duration::from_millis(250), self.reach(now.position)).await;
        let (applied, mut samples) = (*self.applied.borrow(), self.samples.lock().expect("no panic under this lock"));
        if let Ok(reached) = reached {
            *samples = [now].into();
            return reached.map(|()| asked.elapsed());
        }
        samples.push_back(now);
        while samples.get(1).is_some_and(|next| next.position <= applied.position) {
            samples.pop_front();
        }
        // The oldest sample bounds the lag only once it is reached, or when no commit has been seen.
        let oldest = samples[0];
        let sampled =
            if oldest.position <= applied.position || applied.unix_micros == 0 { oldest.unix_micros } else { 0 };
        let behind = now.unix_micros - sampled.max(applied.unix_micros);
        Ok(Duration::from_micros(behind.max(0) as u64) + asked.elapsed())
    }
}
