//! Replication slots, and the record that each target keeps of what it has had from one.

use super::stages::{self, TableStage};
use crate::error::{Error, Result};
use crate::fleet::{Move, each};
use crate::pg::replication::Replication;
use crate::pg::{Lsn, Session, sql};
use crate::placement::{ShardId, Side};
use std::time::{Duration, Instant};

/// A new slot waits for every transaction that has written. Each try waits this long for one of them.
const SLOT_WAIT: &str = "SET lock_timeout = '5s'";
const PATIENCE: Duration = Duration::from_secs(300);

/// All that the source committed before this is accounted for on the target.
pub async fn position(mv: &Move, source: ShardId, target: ShardId) -> Result<Lsn> {
    let query = format!("SELECT position FROM reshard.flow WHERE source = {}", mv.literal(source));
    let lost = || {
        Error::blocked(format!("shard {} has lost its record of what shard {} sent", mv.name(target), mv.name(source)))
    };
    mv.session(target).texts(&query).await?.pop().flatten().ok_or_else(lost)?.parse()
}

/// Gives a source a new slot, and each of its targets a flow that starts there. The source must be
/// published already, and must not yet have taken any write that only its slot knows of.
pub async fn create(mv: &Move, source: ShardId) -> Result<()> {
    drop_slot(mv, source).await?;
    let mut waiting = Waiting::new();
    let position = loop {
        match try_slot(mv, source, &format!("{} LOGICAL pgoutput NOEXPORT_SNAPSHOT", mv.slot(source))).await? {
            Some((_, created)) => break created[1].parse::<Lsn>()?,
            None => waiting.again(mv, source).await?,
        }
    };
    each(mv.topology().neighbours(source), async |target| {
        let copied = mv.layout.tables.iter().filter(|table| table.targets(mv.topology(), Side::From, source).contains(&target));
        let (name, stages) = (mv.literal(source), stages::set(mv, source, copied.map(|table| &**table), TableStage::Copying));
        let flow = format!("INSERT INTO reshard.flow VALUES ({name}, '{position}') ON CONFLICT (source) DO UPDATE SET position = excluded.position");
        mv.run(target, &format!("{flow}; {stages}")).await
    })
    .await?;
    Ok(())
}

/// A commit can be in the log, and so behind the stream, while no snapshot sees it yet.
pub async fn outlast_older_transactions(mv: &Move, source: ShardId) -> Result<()> {
    let mut waiting = Waiting::new();
    let session = mv.session(source);
    let ours = session.text("SELECT pg_current_xact_id()").await?;
    let (mut pause, query) =
        (Duration::from_millis(1), format!("SELECT pg_snapshot_xmin(pg_current_snapshot()) > '{ours}'"));
    while session.text(&query).await? != "t" {
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(4));
        if pause == Duration::from_secs(4) {
            waiting.again(mv, source).await?;
        }
    }
    Ok(())
}

/// Its stream must be closed; the server may take a moment to notice that it is.
pub async fn drop_slot(mv: &Move, shard: ShardId) -> Result<()> {
    let slot = format!("FROM pg_replication_slots WHERE slot_name = {}", sql::literal(&mv.slot(shard)));
    mv.run(
        shard,
        &format!(
            "SELECT pg_terminate_backend(active_pid, 5000) {slot}; SELECT pg_drop_replication_slot(slot_name) {slot}"
        ),
    )
    .await
}

/// The server starts a stream from the slot's own position, silently, if that is later than asked.
pub async fn check_continuous(mv: &Move, source: ShardId, earliest: Lsn, latest: Lsn) -> Result<()> {
    let query = format!(
        "SELECT CASE WHEN wal_status = 'lost' THEN 'has lost the log that it needs'
                     WHEN confirmed_flush_lsn > '{earliest}' THEN 'is past changes that a target never got'
                     WHEN pg_current_wal_insert_lsn() < '{latest}' THEN 'is on a server that has gone back in time' END
         FROM pg_replication_slots WHERE slot_name = {}",
        sql::literal(&mv.slot(source))
    );
    let fault = match mv.session(source).texts(&query).await?.pop() {
        Some(None) => return Ok(()),
        Some(Some(fault)) => fault,
        None => "is gone".to_owned(),
    };
    Err(Error::blocked(format!(
        "shard {}: the slot {} {fault}, so the stream cannot go on",
        mv.name(source),
        mv.slot(source)
    )))
}

/// A transaction that sees exactly what the source committed before `position`.
pub struct Snapshot {
    pub session: Session,
    pub position: Lsn,
}

/// `None` if a transaction stayed open for too long.
pub async fn try_snapshot(mv: &Move, source: ShardId) -> Result<Option<Snapshot>> {
    let name = format!("{}_{:08x}", mv.slot(source), rand::random::<u32>());
    let definition = format!("{name} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
    let (slot, session) = tokio::try_join!(try_slot(mv, source, &definition), mv.reader(source, "snapshot"))?;
    let Some((mut connection, created)) = slot else { return Ok(None) };
    session
        .batch(&format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {}",
            sql::literal(&created[2])
        ))
        .await?;
    connection.command(&format!("DROP_REPLICATION_SLOT {name}")).await?;
    Ok(Some(Snapshot { session, position: created[1].parse()? }))
}

/// Gives the slot's name, position and snapshot. The snapshot lasts until the connection's next command.
async fn try_slot(mv: &Move, source: ShardId, definition: &str) -> Result<Option<(Replication, Vec<String>)>> {
    let mut connection = mv.replication(source, "slot").await?;
    connection.command(SLOT_WAIT).await?;
    match connection.command(&format!("CREATE_REPLICATION_SLOT {definition}")).await {
        Ok(created) => Ok(Some((connection, created))),
        Err(error) if error.is_contention() => Ok(None),
        Err(error) => Err(error),
    }
}

/// A bounded wait for a source's open transactions, which names them meanwhile.
pub(super) struct Waiting(Instant);

impl Waiting {
    pub fn new() -> Self {
        Self(Instant::now() + PATIENCE)
    }

    pub async fn again(&mut self, mv: &Move, source: ShardId) -> Result<()> {
        let message = format!("shard {}: waiting for {} to end", mv.name(source), mv.oldest_writers(source).await);
        if Instant::now() > self.0 {
            return Err(Error::failed(format!("{message}; gave up after {} s", PATIENCE.as_secs())));
        }
        tracing::warn!("{message}");
        Ok(())
    }
}
