//! An application that writes all through a move, and keeps its own record of what was acknowledged.
//!
//! It writes to `notes(tenant_id, id, version, body)`, where `id` has a default. It knows nothing of
//! placements: it starts with where it finds each tenant's rows, and asks a shard when told `MOVED`.

use super::server::connect;
use crate::error::{Context, Error, Result};
use crate::pg::sql::literal;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use tokio::task::JoinSet;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, SimpleQueryMessage};
use tokio_util::sync::CancellationToken;

/// URLs by the name of the shard.
pub type Shards = BTreeMap<String, String>;

/// By tenant and id: the version and the body.
type Notes = BTreeMap<(String, i64), (i32, String)>;

const WRITERS: usize = 4;
/// Large enough, and random enough, to be stored out of line.
const LARGE_BODY: usize = 6000;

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
    /// Writes that were told `MOVED`, and succeeded elsewhere.
    pub redirected: u64,
    /// With its retries.
    pub slowest_ms: f64,
}

async fn read_notes(url: &str) -> Result<Vec<((String, i64), (i32, String))>> {
    let rows = connect(url).await?.query("SELECT tenant_id::text, id::bigint, version, body FROM notes", &[]).await?;
    Ok(rows.iter().map(|row| ((row.get(0), row.get(1)), (row.get(2), row.get(3)))).collect())
}

impl Writers {
    /// `owners` hold the rows now. `key_type` is the SQL type of `tenant_id`.
    pub async fn start(shards: &Shards, owners: &[&str], key_type: &str, seed: u64) -> Result<Self> {
        let mut writers = Vec::new();
        for index in 0..WRITERS {
            let mut clients = BTreeMap::new();
            for (name, url) in shards {
                clients.insert(name.clone(), connect(url).await?);
            }
            let random = SmallRng::seed_from_u64(seed.wrapping_add(index as u64));
            writers.push(Writer {
                clients,
                key_type: key_type.to_owned(),
                homes: BTreeMap::new(),
                record: Record::default(),
                random,
            });
        }
        // Each tenant has one writer, so the order of its writes is never in doubt.
        let mut assigned = BTreeMap::new();
        for &owner in owners {
            for (key, note) in read_notes(&shards[owner]).await? {
                let next = assigned.len() % WRITERS;
                let writer = &mut writers[*assigned.entry(key.0.clone()).or_insert(next)];
                writer.homes.insert(key.0.clone(), owner.to_owned());
                writer.record.ids.push(key.1);
                writer.record.notes.insert(key, note);
            }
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
    clients: BTreeMap<String, Client>,
    key_type: String,
    /// Where it believes each of its tenants to be.
    homes: BTreeMap<String, String>,
    record: Record,
    random: SmallRng,
}

impl Writer {
    async fn run(mut self, acknowledged: Arc<AtomicU64>, stop: CancellationToken) -> Result<Self> {
        let tenants: Vec<_> = self.homes.keys().cloned().collect();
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

    /// Runs a statement on the shard of both tenants until it is acknowledged, and gives the note's
    /// id. `None` if the two are on different shards.
    async fn execute(&mut self, statement: &str, tenant: &str, other: &str) -> Result<Option<i64>> {
        let deadline = Instant::now() + Duration::from_secs(60);
        while self.homes[tenant] == self.homes[other] {
            let shard = self.homes[tenant].clone();
            match self.clients[&shard].simple_query(&format!("{statement} RETURNING id")).await {
                Ok(messages) => {
                    let id = |message: &SimpleQueryMessage| {
                        if let SimpleQueryMessage::Row(row) = message { row.get(0)?.parse().ok() } else { None }
                    };
                    if let Some(id) = messages.iter().find_map(id) {
                        return Ok(Some(id));
                    }
                    // A shard that stays in service does not refuse a statement that matches nothing.
                    self.learn(&shard).await?;
                    if self.homes[tenant] == shard {
                        self.record.vanished += 1;
                        break;
                    }
                }
                Err(error) if Instant::now() > deadline => return Err(error.into()),
                Err(error) if error.code().is_some_and(|code| code.code() == "RS001") => {
                    self.record.redirected += 1;
                    self.learn(&shard).await?;
                }
                Err(error) if error.code() == Some(&SqlState::T_R_SERIALIZATION_FAILURE) => {
                    tokio::time::sleep(Duration::from_millis(2)).await
                }
                Err(error) => return Err(Error::from(error)).context(shard),
            }
        }
        Ok(None)
    }

    async fn learn(&mut self, shard: &str) -> Result<()> {
        let query = format!("SELECT t, (reshard.route(t::{})).write_shard FROM unnest($1::text[]) t", self.key_type);
        let rows = self.clients[shard].query(&query, &[&self.homes.keys().collect::<Vec<_>>()]).await?;
        // A directory has no answer for the tenants that it leaves alone.
        self.homes.extend(rows.iter().filter_map(|row| Some((row.get(0), row.get::<_, Option<_>>(1)?))));
        Ok(())
    }
}
