//! Copying one range after another from a source.

use super::pump::{Columns, Pump};
use super::sieve::Sieve;
use crate::catalog::{self, Column, File, Table};
use crate::error::{Context, Result};
use crate::failpoint;
use crate::fleet::{Move, each};
use crate::pg::copy::Reader;
use crate::pg::{Access, Session, sql};
use crate::placement::{ShardId, Side};
use crate::plan::TableName;
use crate::stream::mark_dirty;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// Two ranges can each hold a row that the other has a second copy of, on different targets, where
/// no server sees the deadlock.
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '2s'";
const ATTEMPTS: u32 = 30;
const STAGE: &str = "reshard_stage";
/// A smaller table does not wait for its commit to be flushed. A crash would take its mark with its rows,
/// and the commit that ends the copy flushes all before it.
const FLUSHED_BYTES: u64 = 256 << 10;

#[derive(Clone)]
pub struct Job {
    pub table: Arc<Table>,
    pub file: File,
    pub pages: Range<u32>,
    pub targets: Vec<ShardId>,
}

pub struct Worker {
    mv: Arc<Move>,
    side: Side,
    source: ShardId,
    /// The table in which a second copy of a row has met a unique index.
    colliding: Option<TableName>,
    /// What [`Self::leaving`] gave for the last table.
    sieve: Option<(TableName, Option<String>)>,
}

/// Dropping them rolls back every target, wherever its COPY stood.
struct Sessions {
    from: Reader,
    to: BTreeMap<ShardId, Session>,
}

impl Worker {
    pub fn new(mv: Arc<Move>, side: Side, source: ShardId) -> Self {
        Self { mv, side, source, colliding: None, sieve: None }
    }

    /// Says whether it met a table that was rewritten.
    pub async fn work(mut self, jobs: Arc<Mutex<VecDeque<Job>>>) -> Result<bool> {
        let (mv, mut sessions, mut rewritten) = (self.mv.clone(), None, false);
        while let Some(job) = next_job(&mv, &jobs).await {
            for attempt in 1.. {
                let mut current = match sessions.take() {
                    Some(sessions) => sessions,
                    None => self.connect().await?,
                };
                let staged = self.colliding.as_ref() == Some(&job.table.name);
                let loaded = tokio::select! {
                    loaded = self.load(&mut current, &job, staged) => loaded,
                    // At a much lower rate this range would hold its snapshot for long, so it is cut anew.
                    () = mv.throttle.changed() => {
                        jobs.lock().expect("no panic under this lock").push_front(job);
                        break;
                    }
                };
                if let Err(error) = &loaded
                    && attempt < ATTEMPTS
                    && (error.is_contention() || error.is_collision() && !staged)
                {
                    self.colliding = Some(job.table.name.clone());
                    continue;
                }
                let loaded = loaded.context(format_args!("copying table {}", job.table.name))?;
                match loaded {
                    Some(unpaid) => sessions = Some(self.commit(current, &job, unpaid).await?),
                    None => rewritten = true,
                }
                mv.progress.advance(&job.table.name, job.file.bytes_in(&job.pages));
                break;
            }
        }
        for (target, session) in sessions.into_iter().flat_map(|sessions| sessions.to) {
            mv.put_back(target, Access::Write, session);
        }
        Ok(rewritten)
    }

    async fn connect(&self) -> Result<Sessions> {
        let (mv, targets) = (&self.mv, self.mv.topology().targets(self.side, self.source));
        let to = each(targets, async |target| Ok((target, mv.writer(target, "copy").await?)));
        let (from, to) = tokio::try_join!(mv.scanner(self.source, "copy", Access::Read), to)?;
        Ok(Sessions { from, to: to.into_iter().collect() })
    }

    async fn commit(&self, sessions: Sessions, job: &Job, unpaid: u64) -> Result<Sessions> {
        let commit = async |target| {
            sessions.to[target].batch("COMMIT").await.inspect(|()| failpoint::reach("copy: one commit of a range"))
        };
        each(&job.targets, commit).await?;
        self.mv.throttle.read_at_leisure(self.source, unpaid).await;
        Ok(sessions)
    }

    /// Writes a range and its marks, and leaves the targets' transactions open. Gives the bytes that the source
    /// has read and not sent, or `None` if the table was rewritten.
    async fn load(&mut self, sessions: &mut Sessions, job: &Job, staged: bool) -> Result<Option<u64>> {
        let (Job { table, file, pages, .. }, Sessions { from, to }) = (job, sessions);
        let (mv, side, source, name) = (&*self.mv, self.side, self.source, table.sql());
        if self.sieve.as_ref().is_none_or(|(of, _)| *of != table.name) {
            self.sieve = Some((table.name.clone(), self.leaving(job).await?));
        }
        let sieve = self.sieve.as_ref().and_then(|(_, condition)| condition.as_deref());
        let targets: Vec<_> = job.targets.iter().map(|target| (*target, &to[target])).collect();
        let stage = format!("pg_temp.{STAGE}");
        let columns = Columns::of(table, staged.then_some(&stage));
        let query = columns.query(&format!("{} AND {}", catalog::in_pages(pages), sieve.unwrap_or("true")));
        // The lock comes before COPY takes its snapshot: to an older one, a rewritten table looks empty.
        let lock = format!(
            "BEGIN; LOCK ONLY {name} IN ACCESS SHARE MODE; SELECT pg_relation_filenode({})",
            sql::literal(&name)
        );
        let begin = self.begin(job, staged);
        // The two requests go out in this order, and share a round trip.
        let writers = each(&targets, async |(_, session)| {
            let (begun, writer) = tokio::join!(biased; session.batch(&begin), columns.writer(session));
            begun.and(writer)
        });
        let (node, writers) = tokio::try_join!(from.open_between(&lock, &query, table.format(), "COMMIT"), writers)?;
        if node != [file.node.to_string()] {
            return Ok(None);
        }
        let sent = Pump { mv, side, source, from, table }.pour(&columns, writers, &targets).await?;
        if staged {
            // A row that is passed over becomes dirty, so the mend either places it or names the conflict.
            let (key, columns) = (table.key_json(), table.stored_list());
            let insert = format!(
                "WITH placed AS (INSERT INTO {name} AS t ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} FROM {stage}
                                 ON CONFLICT DO NOTHING RETURNING {key}) {}",
                mark_dirty(table, &mv.literal(source), &format!("SELECT {key} FROM {stage} t EXCEPT TABLE placed"))
            );
            each(&targets, |(_, session)| session.batch(&insert)).await?;
        }
        let scanned = u64::from(file.page_bytes) * pages.len() as u64;
        Ok(Some(sieve.map_or(0, |_| scanned.saturating_sub(sent))))
    }

    /// A condition that spares a source which stays the sending of most rows that stay with it.
    async fn leaving(&self, Job { table, file, .. }: &Job) -> Result<Option<String>> {
        let Self { ref mv, side, source, .. } = *self;
        if !mv.topology().stays(source) {
            return Ok(None);
        }
        let session = mv.reader(source, "sample").await?;
        let sieve = Sieve::sample(&session, table, &table.name, *file).await?;
        mv.put_back(source, Access::Read, session);
        let staying =
            sieve.among(|key| table.owner_from(mv.topology(), side.other(), Some(key), source) == Some(source));
        Ok(staying.map(|staying| format!("{staying} IS NOT TRUE")))
    }

    fn begin(&self, Job { table, file, pages, .. }: &Job, staged: bool) -> String {
        let (mv, name) = (&self.mv, table.sql());
        let mark = format!(
            "{}, {}, {}, {}, {}",
            mv.literal(self.source),
            sql::literal(&name),
            pages.start,
            pages.end,
            file.node
        );
        let mut begin = format!("{}; {LOCK_TIMEOUT}; INSERT INTO reshard.copied VALUES ({mark})", mv.begin());
        if file.bytes < FLUSHED_BYTES {
            begin += "; SET LOCAL synchronous_commit = off";
        }
        if staged {
            let columns = Column::list(&table.columns);
            begin +=
                &format!("; CREATE TEMP TABLE {STAGE} ON COMMIT DROP AS SELECT {columns} FROM {name} WITH NO DATA");
        }
        begin
    }
}

/// Cuts a range off the first job, to the measure of the throttle as it is now.
async fn next_job(mv: &Move, jobs: &Mutex<VecDeque<Job>>) -> Option<Job> {
    mv.throttle.clear().await;
    let mut jobs = jobs.lock().expect("no panic under this lock");
    let mut rest = jobs.pop_front()?;
    let first = Job { pages: mv.throttle.cut(rest.file, &mut rest.pages)?, ..rest.clone() };
    if !rest.pages.is_empty() {
        jobs.push_front(rest);
    }
    Some(first)
}
