//! Publishing a shard's tables, with replica identities that carry what the stream needs.

use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::fleet::Move;
use crate::pg::sql;
use crate::placement::ShardId;

/// Few enough that the locks of one transaction fit any server.
const TABLES_BATCH: usize = 200;

/// Identities come first: a table that is published without one refuses updates.
pub async fn publish(mv: &Move, shard: ShardId, catalog: &Catalog) -> Result<()> {
    for table in &mv.layout.tables {
        let missing = || Error::blocked(format!("shard {}: table {} is gone", mv.name(shard), table.name));
        let relation = catalog.relations.get(&table.name).ok_or_else(missing)?;
        if relation.needs_widening(table) {
            let identity = match (relation.identity, relation.uniques.iter().find(|unique| unique.is_identity)) {
                ('i', Some(index)) => format!("USING INDEX {}", sql::ident(&index.name)),
                ('d', _) => "DEFAULT".to_owned(),
                _ => "NOTHING".to_owned(),
            };
            let name = table.sql();
            let remember = format!(
                "INSERT INTO reshard.widened VALUES ({}, {}) ON CONFLICT DO NOTHING",
                sql::literal(&name),
                sql::literal(&identity)
            );
            mv.alter(shard, &name, &format!("{remember}; ALTER TABLE ONLY {name} REPLICA IDENTITY FULL")).await?;
        }
    }
    let publication = mv.publication();
    let mut start = format!("DROP PUBLICATION IF EXISTS {publication}; CREATE PUBLICATION {publication};");
    for tables in mv.layout.tables.chunks(TABLES_BATCH) {
        let names = sql::list(tables.iter().map(|table| format!("ONLY {}", table.sql())));
        // This lock holds up no query, and autovacuum yields to it within a second.
        let add = format!("SET LOCAL lock_timeout = '60s'; ALTER PUBLICATION {publication} ADD TABLE {names}");
        mv.run(shard, &(std::mem::take(&mut start) + &add)).await?;
    }
    Ok(())
}

/// Fails unless the publication is still as [`publish`] made it.
pub async fn check(mv: &Move, shard: ShardId) -> Result<()> {
    let query = "SELECT count(*) FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
                 WHERE pubname::text = $1 AND pubinsert AND pubupdate AND pubdelete";
    if mv.session(shard).value::<i64>(query, &[&mv.publication()]).await? == mv.layout.tables.len() as i64 {
        return Ok(());
    }
    Err(Error::blocked(format!(
        "shard {}: the publication {} has been changed, so writes may have been missed",
        mv.name(shard),
        mv.publication()
    )))
}

pub async fn unpublish(mv: &Move, shard: ShardId) -> Result<()> {
    mv.run(shard, &format!("DROP PUBLICATION IF EXISTS {}", mv.publication())).await?;
    for row in mv.session(shard).query("SELECT tbl, identity FROM reshard.widened", &[]).await? {
        let (table, identity): (&str, &str) = (row.get(0), row.get(1));
        let forget = format!("DELETE FROM reshard.widened WHERE tbl = {}", sql::literal(table));
        mv.alter(shard, table, &format!("ALTER TABLE IF EXISTS ONLY {table} REPLICA IDENTITY {identity}; {forget}"))
            .await?;
    }
    Ok(())
}
