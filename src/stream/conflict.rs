//! Naming the two rows behind a unique violation, of which the server names only the value.

use super::fold::Changes;
use super::statements;
use crate::catalog::Table;
use crate::error::{Context, Result};
use crate::pg::copy::Format;
use crate::pg::{Session, sql};

/// The columns of each unique index that is on whole columns and all rows.
const UNIQUES: &str = "SELECT ARRAY(SELECT attname::text FROM generate_series(0, indnkeyatts - 1) k
        JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[k])
    FROM pg_index WHERE indrelid = $1::text::regclass AND indisunique AND indexprs IS NULL AND indpred IS NULL";

/// A row of `changes`, and the other row on the target that has one of its unique values.
pub async fn find(session: &Session, table: &Table, changes: &Changes, format: Format) -> Result<Option<[String; 2]>> {
    let (given, set) = statements::arriving(table, changes, format);
    let key_json = table.key_json();
    for unique in session.query(UNIQUES, &[&table.sql()]).await? {
        let columns = unique.get::<_, Vec<&str>>(0);
        let [theirs, ours] =
            ["t", "new"].map(|row| sql::list(columns.iter().map(|name| format!("{row}.{}", sql::ident(name)))));
        let query = format!(
            "SELECT new.reshard_key::text, {key_json}::text FROM (SELECT t.*, {key_json} AS reshard_key FROM ({given}) t) new
             JOIN ONLY {} t ON ({theirs}) = ({ours}) AND {key_json} <> new.reshard_key LIMIT 1",
            table.sql()
        );
        let arrays: Vec<_> = set.arrays.iter().map(|array| array as _).collect();
        if let Some(pair) = session.client().query_opt(&query, &arrays).await.context(session.place())? {
            let label = |index: usize| table.label_of(pair.get::<_, &str>(index).as_bytes());
            return Ok(Some([label(0)?, label(1)?]));
        }
    }
    Ok(None)
}
