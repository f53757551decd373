//! An application that writes all through a move, and keeps its own record of what was acknowledged.
//!
//! It writes to `notes(tenant_id, id, version, body)`, where `id` has a default.

use super::server::connect;
use crate::Router;
use crate::error::{Context, Error, Result};
use crate::pg::sql::literal;
use futures_util::future::BoxFuture;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use tokio::task::JoinSet;
use tokio_postgres::Row;
use tokio_util::sync::CancellationToken;

/// URLs by the name of the shard.
pub type Shards = BTreeMap<String, String>;

/// By tenant and id: the version and the body.
type Notes = BTreeMap<(String, i64), (i32, String)>;

const WRITERS: usize = 4;
/// Large enough, and random enough, to be stored out of line.
const LARGE_BODY: usize = 6000;

/// One writer's way to the shards.
pub trait Courier: Send + Sync {
    /// Runs a statement that returns a note's id, on the shard of both tenants, until it is acknowledged.
    fn deliver<'a>(&'a mut self, statement: &'a str, tenants: [&'a str; 2]) -> BoxFuture<'a, Result<Delivery>>;
}

pub enum Delivery {
    /// With whether the tenant turned out to have moved.
    Done { id: i64, redirected: bool },
    /// The tenants are on different shards.
    Apart,
    /// The owner lacks the note.
    Vanished,
}

/// For tenants that are integers.
impl Courier for Router {
    fn deliver<'a>(&'a mut self, statement: &'a str, tenants: [&'a str; 2]) -> BoxFuture<'a, Result<Delivery>> {
        let [tenant, other] = tenants.map(|tenant| tenant.parse::<i64>().expect("an integer"));
        let router = &*self;
        Box::pin(async move {
            let first = &router.shard(tenant).ok();
            let delivered = router.transaction(tenant, |client| async move {
                let shard = router.shard(tenant)?;
                if shard != router.shard(other)? {
                    return Ok(Delivery::Apart);
                }
                let done = |row: Row| Delivery::Done { id: row.get(0), redirected: first.as_ref() != Some(&shard) };
                Ok(client.query_opt(statement, &[]).await?.map_or(Delivery::Vanished, done))
            });
            delivered.await.map_err(|error| Error::failed(error.to_string()))
        })
    }
}

pub struct Writers {
    tasks: JoinSet<Result<Writer>>,
    resting: Vec<Writer>,
    acknowledged: Arc<AtomicU64>,
    stop: CancellationToken,
}

#[derive(Default)]
pub struct Record {
    notes: Notes,
    ids: Vec<i64>,
    acknowledged: u64,
    /// Writes that found their row missing on the shard that owned it.
    vanished: u64,
    redirected: u64,
    slowest: Duration,
}

#[derive(Debug, Serialize)]
pub struct Audit {
    pub acknowledged: u64,
    /// Rows that their owner lacks, or holds in another state than was acknowledged.
    pub lost: u64,
    /// Rows on their owner that should not exist.
    pub unexpected: u64,
    /// Rows on a shard that does not own them.
    pub leftovers: u64,
    pub repeated_ids: u64,
    /// Writes that were turned away, and succeeded elsewhere.
    pub redirected: u64,
    /// With its retries.
    pub slowest_ms: f64,
}

async fn read_notes(url: &str) -> Result<Vec<((String, i64), (i32, String))>> {
    let rows = connect(url).await?.query("SELECT tenant_id::text, id::bigint, version, body FROM notes", &[]).await?;
    Ok(rows.iter().map(|row| ((row.get(0), row.get(1)), (row.get(2), row.get(3)))).collect())
}

impl Writers {
    /// `owners` hold the rows now. `courier` is given the shard of each of one writer's tenants.
    pub async fn start<C: Courier + 'static>(
        shards: &Shards,
        owners: &[&str],
        seed: u64,
        courier: impl AsyncFn(BTreeMap<String, String>) -> Result<C>,
    ) -> Result<Self> {
        // Each tenant has one writer, so the order of its writes is never in doubt.
        let (mut assigned, mut shares) = (BTreeMap::new(), <[(BTreeMap<_, _>, Record); WRITERS]>::default());
        for &owner in owners {
            for (key, note) in read_notes(&shards[owner]).await? {
                let next = assigned.len() % WRITERS;
                let (homes, record) = &mut shares[*assigned.entry(key.0.clone()).or_insert(next)];
                homes.insert(key.0.clone(), owner.to_owned());
                record.ids.push(key.1);
                record.notes.insert(key, note);
            }
        }
        let mut writers = Vec::new();
        for ((homes, record), index) in shares.into_iter().zip(0..) {
            let (tenants, random) =
                (homes.keys().cloned().collect(), SmallRng::seed_from_u64(seed.wrapping_add(index)));
            writers.push(Writer { tenants, courier: Box::new(courier(homes).await?), record, random });
        }
        let mut writers = Self {
            tasks: JoinSet::new(),
            resting: writers,
            acknowledged: Arc::default(),
            stop: CancellationToken::new(),
        };
        writers.resume();
        Ok(writers)
    }

    pub fn resume(&mut self) {
        self.tasks
            .extend(self.resting.drain(..).map(|writer| writer.run(self.acknowledged.clone(), self.stop.clone())));
    }

    /// Waits until this many more writes have been acknowledged.
    pub async fn wait_for(&mut self, writes: u64) -> Result<()> {
        let goal = self.acknowledged.load(Ordering::Relaxed) + writes;
        while self.acknowledged.load(Ordering::Relaxed) < goal {
            if let Some(ended) = self.tasks.try_join_next() {
                ended??;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    /// Stops them, and gives the record of all that they have done. They can [`Self::resume`].
    pub async fn stop(&mut self) -> Result<Record> {
        std::mem::take(&mut self.stop).cancel();
        while let Some(writer) = self.tasks.join_next().await {
            self.resting.push(writer??);
        }
        let mut all = Record::default();
        for Writer { record, .. } in &self.resting {
            all.notes.extend(record.notes.clone());
            all.ids.extend(&record.ids);
            all.acknowledged += record.acknowledged;
            all.vanished += record.vanished;
            all.redirected += record.redirected;
            all.slowest = all.slowest.max(record.slowest);
        }
        Ok(all)
    }
}

impl Record {
    /// The tenant of each row that should exist.
    pub fn tenants(&self) -> impl Iterator<Item = &str> {
        self.notes.keys().map(|(tenant, _)| tenant.as_str())
    }

    /// Compares the record with these shards, where `owner` names each tenant's.
    pub async fn audit(&self, shards: &Shards, owner: impl Fn(&str) -> String) -> Result<Audit> {
        let (mut missing, mut unexpected, mut leftovers): (BTreeSet<_>, _, _) = (self.notes.keys().collect(), 0, 0);
        for (name, url) in shards {
            for (key, note) in read_notes(url).await? {
                match self.notes.get(&key) {
                    _ if owner(&key.0) != *name => leftovers += 1,
                    Some(expected) if *expected != note => {}
                    _ => unexpected += u64::from(!missing.remove(&key)),
                }
            }
        }
        Ok(Audit {
            acknowledged: self.acknowledged,
            lost: missing.len() as u64 + self.vanished,
            unexpected,
            leftovers,
            repeated_ids: (self.ids.len() - self.ids.iter().collect::<BTreeSet<_>>().len()) as u64,
            redirected: self.redirected,
            slowest_ms: self.slowest.as_secs_f64() * 1000.0,
        })
    }
}

struct Writer {
    tenants: Vec<String>,
    courier: Box<dyn Courier>,
    record: Record,
    random: SmallRng,
}

impl Writer {
    async fn run(mut self, acknowledged: Arc<AtomicU64>, stop: CancellationToken) -> Result<Self> {
        let tenants = self.tenants.clone();
        while !stop.is_cancelled() && !tenants.is_empty() {
            let began = Instant::now();
            let [tenant, other] = [(); 2].map(|()| &tenants[self.random.random_range(0..tenants.len())]);
            if self.write(tenant, other).await.context("a writer")? {
                self.record.acknowledged += 1;
                acknowledged.fetch_add(1, Ordering::Relaxed);
            }
            self.record.slowest = self.record.slowest.max(began.elapsed());
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(self)
    }

    /// Inserts, updates or deletes a note, or gives it to the `other` tenant. Says whether it did.
    async fn write(&mut self, tenant: &str, other: &str) -> Result<bool> {
        let notes = self.record.notes.range((tenant.to_owned(), 0)..=(tenant.to_owned(), i64::MAX));
        let count = notes.clone().count();
        let old =
            notes.clone().nth(self.random.random_range(0..count.max(1))).map(|(key, note)| (key.clone(), note.clone()));
        let length = if self.random.random_ratio(1, 10) { LARGE_BODY } else { 20 };
        let body = Alphanumeric.sample_string(&mut self.random, length);
        let Some((key, (version, old_body))) = old.filter(|_| self.random.random_ratio(3, 4)) else {
            let insert =
                format!("INSERT INTO notes (tenant_id, version, body) VALUES ({}, 0, '{body}')", literal(tenant));
            let Some(id) = self.execute(&insert, tenant, tenant).await? else { return Ok(false) };
            self.record.ids.push(id);
            self.record.notes.insert((tenant.to_owned(), id), (0, body));
            return Ok(true);
        };
        let bump = "UPDATE notes SET version = version + 1";
        let (change, new) = match self.random.random_range(0..10) {
            0..2 => ("DELETE FROM notes".to_owned(), None),
            2..4 => (format!("{bump}, tenant_id = {}", literal(other)), Some((other, old_body))),
            4..6 => (format!("{bump}, body = '{body}'"), Some((tenant, body))),
            _ => (bump.to_owned(), Some((tenant, old_body))),
        };
        let statement =
            format!("{change} WHERE tenant_id = {} AND id = {} AND version = {version}", literal(tenant), key.1);
        let done = self.execute(&statement, tenant, new.as_ref().map_or(tenant, |new| new.0)).await?.is_some();
        if done {
            self.record.notes.remove(&key);
            self.record.notes.extend(new.map(|(tenant, body)| ((tenant.to_owned(), key.1), (version + 1, body))));
        }
        Ok(done)
    }

    /// Gives the note's id, if the statement took effect.
    async fn execute(&mut self, statement: &str, tenant: &str, other: &str) -> Result<Option<i64>> {
        match self.courier.deliver(&format!("{statement} RETURNING id::bigint"), [tenant, other]).await? {
            Delivery::Done { id, redirected } => {
                self.record.redirected += u64::from(redirected);
                return Ok(Some(id));
            }
            Delivery::Vanished => self.record.vanished += 1,
            Delivery::Apart => {}
        }
        Ok(None)
    }
}
