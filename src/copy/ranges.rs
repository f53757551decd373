//! Copying a source's tables in page ranges. A range's rows and its mark commit together on each
//! target, so an interruption loses only the ranges in flight.

use super::pump::Pump;
use super::{entries, in_flow};
use crate::catalog::{self, Column, File, Table};
use crate::error::{Context, Result};
use crate::failpoint;
use crate::fleet::{Move, each};
use crate::pg::{Session, sql};
use crate::placement::{ShardId, Side};
use crate::stream::mark_dirty;
use crate::stream::slots;
use crate::stream::stages::{Stages, TableStage};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use tokio::task::JoinSet;

/// For each source. While one range commits, another keeps the bytes moving.
const WORKERS: usize = 2;
/// Two ranges can each hold a row that the other has a second copy of, on different targets, where
/// no server sees the deadlock.
const LOCK_TIMEOUT: &str = "SET lock_timeout = '2s'";
const ATTEMPTS: u32 = 30;
const STAGE: &str = "reshard_stage";

/// A range that a target has, and the file that it came from.
type Mark = (i64, Range<u32>);

#[derive(Clone)]
struct Job {
    table: Arc<Table>,
    file: File,
    pages: Range<u32>,
    targets: Vec<ShardId>,
}

/// By target, the tables whose ranges are still to come.
type Wanted = BTreeMap<ShardId, BTreeSet<usize>>;

/// Copies all that `source` has not yet while `side` owns writes, and marks those tables as ready to mend.
pub async fn copy(mv: &Arc<Move>, side: Side, source: ShardId) -> Result<()> {
    let mut wanted = Wanted::new();
    for target in mv.topology().targets(side, source) {
        wanted.insert(target, Stages::read(mv, source, target).await?.at(TableStage::Copying));
    }
    wanted.retain(|_, tables| !tables.is_empty());
    if wanted.is_empty() {
        return Ok(());
    }
    slots::outlast_older_transactions(mv, source).await?;
    // Pages added from here on hold only dirty rows, so one pass is enough unless a table is rewritten.
    let mut again = true;
    while again {
        let jobs = plan(mv, side, source, &wanted).await?;
        let mut workers = JoinSet::new();
        let jobs = Arc::new(Mutex::new(jobs));
        for _ in 0..WORKERS {
            workers.spawn(work(mv.clone(), side, source, jobs.clone()));
        }
        again = false;
        while let Some(rewritten) = workers.join_next().await {
            again |= rewritten??;
        }
    }
    let finish = async |(target, tables): (ShardId, BTreeSet<usize>)| {
        let name = mv.literal(source);
        let whole = tables.into_iter().map(|index| &mv.layout.tables[index]).filter(|table| !table.fuzzy);
        let whole = sql::join(whole.map(|table| mark_dirty(table, &name, "SELECT '[]'::jsonb")), ";");
        mv.run(
            target,
            &format!(
                "{whole}; UPDATE reshard.unsettled SET stage = 'mending' WHERE source = {name} AND stage = 'copying'"
            ),
        )
        .await
    };
    each(wanted, finish).await.map(drop)
}

/// The ranges that some target lacks.
async fn plan(mv: &Move, side: Side, source: ShardId, wanted: &Wanted) -> Result<VecDeque<Job>> {
    let mut marks: BTreeMap<(ShardId, String), Vec<Mark>> = BTreeMap::new();
    for &target in wanted.keys() {
        let query =
            "SELECT tbl, filenode, first_page, end_page FROM reshard.copied WHERE source = $1 ORDER BY first_page";
        for row in mv.session(target).query(query, &[&mv.name(source)]).await? {
            marks
                .entry((target, row.get(0)))
                .or_default()
                .push((row.get(1), row.get::<_, i64>(2) as u32..row.get::<_, i64>(3) as u32));
        }
    }
    let tables: Vec<_> = mv.layout.tables.iter().enumerate().filter(|(_, table)| table.fuzzy).collect();
    let files = catalog::files(mv.session(source), tables.iter().map(|(_, table)| &table.name)).await?;
    let (mut jobs, mut done_bytes) = (VecDeque::new(), 0);
    for ((index, table), file) in tables.into_iter().zip(files) {
        let mut done = BTreeMap::new();
        for (&target, _) in wanted.iter().filter(|(_, tables)| tables.contains(&index)) {
            let mut marks = marks.remove(&(target, table.sql())).unwrap_or_default();
            if marks.iter().any(|(node, _)| *node != file.node) {
                tracing::warn!(
                    "shard {}: table {} was rewritten, so its copy starts again",
                    mv.name(source),
                    table.name
                );
                let rows = format!("DELETE FROM ONLY {} t WHERE {}", table.sql(), in_flow(table, side, source, target));
                mv.run(target, &format!("{rows}; DELETE FROM reshard.copied WHERE {}", entries(mv, source, table)))
                    .await?;
                marks.clear();
            }
            done.insert(target, marks.into_iter().map(|(_, pages)| pages).collect::<Vec<_>>());
        }
        for (pages, targets) in missing(file.pages, &done) {
            if targets.is_empty() {
                done_bytes += if done.is_empty() { 0 } else { file.bytes_in(&pages) };
                continue;
            }
            jobs.push_back(Job { table: table.clone(), file, pages, targets });
        }
    }
    mv.progress.update(|reading| {
        reading.done += done_bytes;
        reading.total += done_bytes + jobs.iter().map(|job| job.file.bytes_in(&job.pages)).sum::<u64>();
    });
    Ok(jobs)
}

/// Cuts a table wherever a target's ranges, which are in order, begin or end, and says who lacks each piece.
fn missing(pages: u32, done: &BTreeMap<ShardId, Vec<Range<u32>>>) -> Vec<(Range<u32>, Vec<ShardId>)> {
    let edges = done.values().flatten().flat_map(|range| [range.start, range.end]);
    let edges: Vec<_> =
        edges.filter(|&edge| edge < pages).chain([0, pages]).collect::<BTreeSet<_>>().into_iter().collect();
    let lacks = |ranges: &[Range<u32>], page| {
        !ranges.get(ranges.partition_point(|range| range.end <= page)).is_some_and(|range| range.contains(&page))
    };
    let lacking = |page| done.iter().filter(|(_, ranges)| lacks(ranges, page)).map(|(&target, _)| target).collect();
    edges.windows(2).map(|edge| (edge[0]..edge[1], lacking(edge[0]))).collect()
}

struct Sessions {
    from: Session,
    to: BTreeMap<ShardId, Session>,
}

/// Says whether it met a table that was rewritten.
async fn work(mv: Arc<Move>, side: Side, source: ShardId, jobs: Arc<Mutex<VecDeque<Job>>>) -> Result<bool> {
    let (mut sessions, mut rewritten) = (None, false);
    // The table in which a second copy of a row has met a unique index.
    let mut colliding = None;
    while let Some(job) = next_job(&mv, &jobs).await {
        for attempt in 1.. {
            let current = match sessions.take() {
                Some(sessions) => sessions,
                None => connect(&mv, side, source).await?,
            };
            let staged = colliding.as_ref() == Some(&job.table.name);
            let loaded = tokio::select! {
                loaded = load(&mv, side, source, &current, &job, staged) => loaded,
                // At a much lower rate this range would hold its snapshot for long, so it is cut anew.
                () = mv.throttle.changed() => {
                    jobs.lock().expect("no panic under this lock").push_front(job);
                    break;
                }
            };
            match loaded {
                // Closing the sessions rolls back every target, wherever its COPY stood.
                Err(error) if attempt < ATTEMPTS && (error.is_contention() || error.is_collision() && !staged) => {
                    colliding = Some(job.table.name.clone());
                }
                loaded => {
                    let loaded = loaded.context(format_args!("copying table {}", job.table.name))?;
                    let end = if loaded { "COMMIT" } else { "ROLLBACK" };
                    each(
                        job.targets.iter().map(|target| &current.to[target]).chain([&current.from]),
                        async |session| {
                            session.batch(end).await.inspect(|()| failpoint::reach("copy: one commit of a range"))
                        },
                    )
                    .await?;
                    (sessions, rewritten) = (Some(current), rewritten || !loaded);
                    mv.progress.update(|reading| reading.done += job.file.bytes_in(&job.pages));
                    break;
                }
            }
        }
    }
    Ok(rewritten)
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

async fn connect(mv: &Move, side: Side, source: ShardId) -> Result<Sessions> {
    let to = each(mv.topology().targets(side, source), async |target| {
        let session = mv.writer(target, "copy").await?;
        session.batch(LOCK_TIMEOUT).await?;
        Ok((target, session))
    });
    let (from, to) = tokio::try_join!(mv.reader(source, "copy"), to)?;
    Ok(Sessions { from, to: to.into_iter().collect() })
}

/// Writes a range and its marks, and leaves the transactions open. False if the table was rewritten.
async fn load(mv: &Move, side: Side, source: ShardId, sessions: &Sessions, job: &Job, staged: bool) -> Result<bool> {
    let Job { table, file, pages, .. } = job;
    let (name, source_name) = (table.sql(), mv.literal(source));
    let targets: Vec<_> = job.targets.iter().map(|target| (*target, &sessions.to[target])).collect();
    let mut begin = format!(
        "{}; INSERT INTO reshard.copied VALUES ({source_name}, {}, {}, {}, {})",
        mv.begin(),
        sql::literal(&name),
        pages.start,
        pages.end,
        file.node
    );
    if staged {
        begin += &format!(
            "; CREATE TEMP TABLE {STAGE} ON COMMIT DROP AS SELECT {} FROM {name} WITH NO DATA",
            Column::list(&table.columns)
        );
    }
    // The lock comes before COPY takes its snapshot: to an older one, a rewritten table looks empty.
    let lock =
        format!("BEGIN; LOCK ONLY {name} IN ACCESS SHARE MODE; SELECT pg_relation_filenode({})", sql::literal(&name));
    let (node, _) = tokio::try_join!(sessions.from.text(&lock), each(&targets, |(_, session)| session.batch(&begin)))?;
    if node != file.node.to_string() {
        return Ok(false);
    }
    let stage = format!("pg_temp.{STAGE}");
    Pump { mv, side, source, from: &sessions.from, table }
        .run(&catalog::in_pages(pages), staged.then_some(&stage), &targets)
        .await?;
    if staged {
        // A row that is passed over becomes dirty, so the mend either places it or names the conflict.
        let (key, columns) = (table.key_json(), table.stored_list());
        let insert = format!(
            "WITH placed AS (INSERT INTO {name} AS t ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} FROM {stage}
                             ON CONFLICT DO NOTHING RETURNING {key}) {}",
            mark_dirty(table, &source_name, &format!("SELECT {key} FROM {stage} t EXCEPT TABLE placed"))
        );
        each(&targets, |(_, session)| session.batch(&insert)).await?;
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_target_gets_only_the_pages_that_it_lacks() {
        let (a, b) = (ShardId(0), ShardId(1));
        let done = BTreeMap::from([(a, vec![0..4, 8..12]), (b, vec![0..4, 4..6])]);
        assert_eq!(missing(10, &done), [(0..4, vec![]), (4..6, vec![a]), (6..8, vec![a, b]), (8..10, vec![b])]);
        assert_eq!(missing(0, &done), []);
    }
}
