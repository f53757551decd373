//! Deleting the second copy of each moved row, at the end of a move. No trigger or cascade fires.

use super::owner;
use crate::catalog;
use crate::error::Result;
use crate::fleet::Move;
use crate::pg::sql;
use crate::placement::{ShardId, Side};
use tokio_postgres::error::SqlState;

/// On a shard that stays in service: deletes the rows that only the other side than `keeper` puts here.
pub async fn delete(mv: &Move, shard: ShardId, keeper: Side) -> Result<()> {
    if mv.topology().targets(keeper.other(), shard).is_empty() {
        return Ok(());
    }
    let (session, me) = (mv.writer(shard, "cleanup").await?, mv.literal(shard));
    for table in mv.layout.tables.iter().filter(|table| !table.reference) {
        let leftover = format!("{} <> {me} AND {} = {me}", owner(table, keeper), owner(table, keeper.other()));
        // Nothing writes these rows any more, so only a rewrite of the table can move one.
        let mut cleaned = None;
        loop {
            let file = match catalog::files(&session, [&table.name]).await {
                Err(error) if error.is(&SqlState::UNDEFINED_TABLE) => break,
                files => files?[0],
            };
            if cleaned.replace(file.node) == Some(file.node) {
                break;
            }
            mv.progress.update(|reading| reading.total += file.bytes_in(&(0..file.pages)));
            for pages in mv.throttle(shard).ranges(file, 0..file.pages) {
                let bytes = file.bytes_in(&pages);
                let delete =
                    format!("DELETE FROM ONLY {} t WHERE {} AND {leftover}", table.sql(), catalog::in_pages(&pages));
                let counted = mv.work(&format!("WITH gone AS ({delete} RETURNING 1) SELECT count(*) FROM gone"));
                let (rows, ()) = tokio::join!(session.text(&counted), mv.throttle(shard).take(bytes));
                let rows: u64 = rows?.parse().unwrap_or_default();
                mv.progress
                    .update(|reading| (reading.rows, reading.done) = (reading.rows + rows, reading.done + bytes));
            }
        }
    }
    Ok(())
}

/// On a new shard: empties every table that was copied.
pub async fn truncate(mv: &Move, shard: ShardId) -> Result<()> {
    let names: Vec<_> = mv.layout.tables.iter().map(|table| table.sql()).collect();
    let present = "SELECT ARRAY(SELECT t FROM unnest($1::text[]) t WHERE to_regclass(t) IS NOT NULL)";
    let names: Vec<String> = mv.session(shard).value(present, &[&names]).await?;
    let Some(first) = names.first() else { return Ok(()) };
    match mv
        .alter(shard, first, &format!("TRUNCATE {}", sql::list(names.iter().map(|name| format!("ONLY {name}")))))
        .await
    {
        // A foreign key of a partitioned table, or more tables than one transaction can lock.
        Err(error) if error.is(&SqlState::FEATURE_NOT_SUPPORTED) || error.is(&SqlState::OUT_OF_MEMORY) => {
            for name in names {
                mv.run(shard, &format!("DELETE FROM ONLY {name}")).await?;
            }
            Ok(())
        }
        result => result,
    }
}
