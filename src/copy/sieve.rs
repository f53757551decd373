//! Sparing a shard that stays the sending of rows that stay with it.
//!
//! Working out each row's owner in SQL would cost the server more than sending the row. But most rows have
//! one of few keys, so a sample finds the common ones, and the server passes over those that do not move.
//! Whatever else it sends is routed as ever.

use crate::catalog::{File, Table};
use crate::error::Result;
use crate::fleet::Move;
use crate::pg::copy::Reader;
use crate::pg::sql;
use crate::placement::{KeyType, ShardId, Side};

/// A table with fewer is sent whole.
const FEWEST_PAGES: u32 = 64;
const MOST_SAMPLED_PAGES: f64 = 2000.0;
const MOST_SAMPLED_SHARE: f64 = 0.04;
const MOST_KEYS: usize = 20_000;
const MOST_KEY_BYTES: usize = 64;

/// A condition on row `t` that holds for every row that `source` sends while `side` owns writes.
pub async fn condition(
    mv: &Move,
    side: Side,
    source: ShardId,
    from: &mut Reader,
    table: &Table,
    file: File,
) -> Result<Option<String>> {
    let (topology, key_type) = (mv.topology(), table.key_type(side));
    let one_column = Side::BOTH.iter().all(|&side| table.key_places(side) == [0]);
    if !topology.stays(source) || !one_column || key_type == KeyType::Timestamp || file.pages < FEWEST_PAGES {
        return Ok(None);
    }
    let key = if key_type == KeyType::Text { table.key_text(side, "t") } else { table.key_sql(side, "t") };
    let percent = 100.0 * (MOST_SAMPLED_PAGES / f64::from(file.pages)).min(MOST_SAMPLED_SHARE);
    let sample = format!(
        "SELECT coalesce(json_agg(k::text), '[]') FROM (
             SELECT {key} AS k FROM ONLY {} t TABLESAMPLE SYSTEM ({percent}) GROUP BY 1
             HAVING count(*) > 1 ORDER BY count(*) DESC LIMIT {MOST_KEYS}) common
         WHERE octet_length(k::text) <= {MOST_KEY_BYTES}",
        table.sql()
    );
    let mut keys: Vec<String> = serde_json::from_str(&from.command(&sample).await?.concat())?;
    keys.retain(|key| table.owner_from(topology, side.other(), Some(key.as_bytes()), source) == Some(source));
    let list = sql::list(keys.iter().map(|key| sql::literal(key)));
    // Written so, the list is hashed on every version.
    Ok((!keys.is_empty()).then(|| format!("({key} = ANY (ARRAY[{list}]::{}[])) IS NOT TRUE", key_type.sql())))
}
