//! Creating the source's schema on new shards.
//!
//! The statements are first stored on the shard. Each then runs in the transaction that strikes it
//! off, so it runs once however often the move is interrupted.

use super::dump::{self, Part, Statement};
use crate::error::{Context, Error, Kind, Result};
use crate::fleet::{Move, each};
use crate::pg::{Access, Session, sql};
use crate::placement::{ShardId, Side};
use crate::plan::TableName;
use std::collections::BTreeMap;
use std::sync::Mutex;
use tokio_postgres::error::SqlState;

/// Few enough that the locks of one transaction fit any server.
const TABLES_BATCH: usize = 100;

/// Indexes that a shard builds at once.
const LANES: usize = 2;

/// The lock timeout is under the deadlock timeout, so that it is this session that yields to a stream.
/// Parallel workers cost a small index more than they save.
const SETTINGS: &str = "SET LOCAL check_function_bodies = off; SET LOCAL maintenance_work_mem = '256MB';
    SET LOCAL min_parallel_table_scan_size = '128MB'; SET LOCAL lock_timeout = '500ms'";

/// A statement with its position in `reshard.pending`.
type Stored<'a> = (i32, &'a str);

/// Stores, on each new shard that lacks a table, the statements for all that it lacks.
pub async fn plan(mv: &Move) -> Result<()> {
    let names = |shard| mv.session(shard).json::<Vec<(TableName, bool)>>(include_str!("relation_names.sql"));
    let look = async |shard| {
        let planned = mv.session(shard).text("SELECT EXISTS (TABLE reshard.pending) OR EXISTS (TABLE reshard.created)");
        let (present, planned) = tokio::try_join!(names(shard), planned)?;
        Ok((shard, present, planned == "t"))
    };
    let topology = mv.topology();
    let (wanted, new) =
        tokio::try_join!(names(topology.leader(Side::From)), each(topology.followers(Side::From), look))?;
    let mut by_present: BTreeMap<Vec<TableName>, Vec<ShardId>> = BTreeMap::new();
    for (shard, present, planned) in new {
        if !planned && wanted.iter().any(|table| table.1 && present.binary_search(table).is_err()) {
            by_present.entry(present.into_iter().map(|(name, _)| name).collect()).or_default().push(shard);
        }
    }
    for (present, shards) in by_present {
        let statements = read_dump(mv, &present).await?;
        let row = |(i, Statement { part, object, text }): (usize, &Statement)| {
            format!("({i}, '{}', {}, {})", part.name(), sql::literal(object), sql::literal(text))
        };
        let store = format!("INSERT INTO reshard.pending VALUES {}", sql::list(statements.iter().enumerate().map(row)));
        each(shards, |shard| mv.run(shard, &store)).await?;
    }
    Ok(())
}

async fn read_dump(mv: &Move, present: &[TableName]) -> Result<Vec<Statement>> {
    let leader = mv.topology().leader(Side::From);
    let source = mv.session(leader);
    let (major, filled) = tokio::try_join!(
        source.json("SELECT current_setting('server_version_num')::int / 10000"),
        source.texts("SELECT format('%I.%I', schemaname, matviewname) FROM pg_matviews WHERE ispopulated")
    )?;
    let program = dump::program(major).await?;
    let filled: Vec<_> = filled.into_iter().flatten().collect();
    dump::read(&program, mv.endpoint(leader), present, &filled).await.context(source.place())
}

/// A copy can take days, and meanwhile the source may drop or alter what a stored statement makes.
/// Says whether that has happened to any.
async fn refresh(mv: &Move, shard: ShardId) -> Result<bool> {
    let fresh: BTreeMap<_, _> =
        read_dump(mv, &[]).await?.into_iter().map(|statement| (statement.object, statement.text)).collect();
    let stored = mv
        .session(shard)
        .query("SELECT position, object, statement FROM reshard.pending WHERE statement <> ''", &[])
        .await?;
    let changes = stored.iter().filter_map(|row| {
        let now = fresh.get(row.get::<_, &str>(1)).map_or("", String::as_str);
        (now != row.get::<_, &str>(2)).then(|| {
            format!(
                "UPDATE reshard.pending SET statement = {} WHERE position = {}",
                sql::literal(now),
                row.get::<_, i32>(0)
            )
        })
    });
    let changes = sql::join(changes, ";");
    mv.run(shard, &changes).await?;
    Ok(!changes.is_empty())
}

/// Runs a new shard's stored statements of one part.
pub async fn run(mv: &Move, shard: ShardId, part: Part) -> Result<()> {
    loop {
        match run_stored(mv, shard, part).await {
            Err(error) if error.kind == Kind::Blocked && part != Part::Tables && refresh(mv, shard).await? => {}
            result => return result,
        }
    }
}

async fn run_stored(mv: &Move, shard: ShardId, part: Part) -> Result<()> {
    let query = "SELECT position, statement FROM reshard.pending WHERE part = $1 ORDER BY position";
    let rows = mv.session(shard).query(query, &[part.name()]).await?;
    let statements: Vec<Stored> = rows.iter().map(|row| (row.get(0), row.get(1))).collect();
    if statements.is_empty() {
        return Ok(());
    }
    let waves = if part == Part::Indexes { waves(&statements) } else { vec![vec![statements]] };
    for wave in waves {
        let (lanes, wave) = (wave.len().min(LANES), Mutex::new(wave.into_iter()));
        let lane = async |_| {
            let session = mv.writer(shard, "schema").await?;
            let next = || wave.lock().expect("no panic under this lock").next();
            while let Some(statements) = next() {
                in_order(mv, &session, part, &statements).await?;
            }
            mv.put_back(shard, Access::Write, session);
            Ok(())
        };
        each(0..lanes, lane).await?;
    }
    // This commit flushes those before it.
    mv.run(shard, "").await
}

/// Sorts index statements into waves, of lists that can run side by side. Adding a constraint locks its table
/// against all else, while plain indexes share theirs. Whatever does more than either comes last.
fn waves<'a>(statements: &[Stored<'a>]) -> Vec<Vec<Vec<Stored<'a>>>> {
    let (mut constraints, mut indexes, mut others) = (BTreeMap::<_, Vec<_>>::new(), Vec::new(), Vec::new());
    for &(position, text) in statements {
        match text.split_once("\n    ADD CONSTRAINT ") {
            Some((table, _)) => constraints.entry(table).or_default().push((position, text)),
            None if text.starts_with("CREATE ") && !text.contains("\nALTER ") => indexes.push(vec![(position, text)]),
            None => others.push((position, text)),
        }
    }
    vec![constraints.into_values().collect(), indexes, Vec::from_iter((!others.is_empty()).then_some(others))]
}

async fn in_order(mv: &Move, session: &Session, part: Part, statements: &[Stored<'_>]) -> Result<()> {
    for batch in statements.chunks(if part == Part::Tables { TABLES_BATCH } else { 1 }) {
        if part != Part::Tables {
            mv.throttle.clear().await;
        }
        if batch.len() > 1 && execute(mv, session, part, batch).await.is_ok() {
            continue;
        }
        for &(position, text) in batch {
            match execute(mv, session, part, &[(position, text)]).await {
                // A type, function or schema that the user made for tables of their own.
                Err(error) if part == Part::Tables && exists_already(&error) => {
                    execute(mv, session, part, &[(position, "")]).await?
                }
                result => {
                    result.context(format_args!("running `{}`", sql::join(text.split_whitespace().take(12), " ")))?
                }
            }
        }
    }
    Ok(())
}

/// Runs statements that are not stored, in one transaction.
pub async fn at_once(mv: &Move, shard: ShardId, statements: &str) -> Result<()> {
    execute(mv, &mv.writer(shard, "schema").await?, Part::Tables, &[(-1, statements)]).await?;
    mv.run(shard, "").await
}

fn exists_already(error: &Error) -> bool {
    [SqlState::DUPLICATE_OBJECT, SqlState::DUPLICATE_FUNCTION, SqlState::DUPLICATE_SCHEMA]
        .iter()
        .any(|state| error.is(state))
}

/// Does not wait for its commit to be flushed.
async fn execute(mv: &Move, session: &Session, part: Part, statements: &[Stored<'_>]) -> Result<()> {
    let texts = sql::join(statements.iter().map(|(_, text)| text), "\n;\n");
    let positions = sql::list(statements.iter().map(|(position, _)| position.to_string()));
    // An index goes with its table, and needs no note of its own.
    let note = if part == Part::Indexes { "" } else { include_str!("note_created.sql") };
    let work =
        sql::fill(include_str!("create.sql"), &[("statements", &texts), ("positions", &positions), ("note", note)]);
    let mut attempt = session.batch(&mv.work(&format!("{SETTINGS}; {work}"))).await;
    for _ in 0..60 {
        if !attempt.as_ref().is_err_and(Error::is_contention) {
            break;
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        // A longer wait also makes autovacuum yield.
        attempt = session.batch(&mv.work(&format!("{SETTINGS}; SET LOCAL lock_timeout = '5s'; {work}"))).await;
    }
    attempt
}

/// Drops what [`run`] created, once the copies are gone. If a table still has rows, they are the
/// application's, and everything stays. So does an object that something of the user's depends on.
pub async fn undo(mv: &Move, shard: ShardId) -> Result<()> {
    let session = mv.session(shard);
    let rows = session.query("SELECT kind, identity FROM reshard.created ORDER BY position DESC", &[]).await?;
    let mut objects: Vec<(&str, &str)> = rows.iter().map(|row| (row.get(0), row.get(1))).collect();
    let tables: Vec<_> = objects.iter().filter(|(kind, _)| *kind == "table").map(|&(_, table)| table).collect();
    for table in &tables {
        let occupied = session.text(&format!("SELECT EXISTS (TABLE {table})")).await;
        if !occupied.as_ref().is_err_and(|error| error.is(&SqlState::UNDEFINED_TABLE)) && occupied? == "t" {
            tracing::warn!(
                "{}: table {table} holds rows that the move did not copy, so the schema stays",
                session.place()
            );
            return Ok(());
        }
    }
    let foreign_keys = "SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname) FROM pg_constraint
                        WHERE contype = 'f' AND conparentid = 0 AND conrelid IN (SELECT to_regclass(identity) FROM reshard.created WHERE kind = 'table')";
    for row in session.query(foreign_keys, &[]).await? {
        mv.run(shard, row.get(0)).await?;
    }
    loop {
        let mut left = Vec::new();
        for &(kind, identity) in &objects {
            match mv.run(shard, &format!("DROP {} IF EXISTS {identity}", kind.trim_end_matches(" object"))).await {
                Err(error) if error.is(&SqlState::DEPENDENT_OBJECTS_STILL_EXIST) => left.push((kind, identity)),
                result => result?,
            }
        }
        if left.len() == objects.len() {
            return Ok(());
        }
        objects = left;
    }
}
