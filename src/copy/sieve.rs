//! Sorting most rows by owner on the server, at little cost.
//!
//! Working out a row's owner in SQL costs more than sending the row would. But most rows have one of few
//! keys, so a sample finds the common ones, and the server only has to look each row up in a list. That
//! says nothing of the other rows.

use crate::catalog::{File, Table};
use crate::error::Result;
use crate::pg::{Session, sql};
use crate::placement::{KeyType, Side};
use crate::plan::TableName;

/// A smaller table is not worth a sample.
const FEWEST_PAGES: u32 = 64;
const MOST_SAMPLED_PAGES: f64 = 2000.0;
const MOST_SAMPLED_SHARE: f64 = 0.04;
const MOST_KEYS: usize = 20_000;
const MOST_KEY_BYTES: usize = 64;

#[derive(Default)]
pub struct Sieve {
    /// That of row `t`, with its type.
    key: (String, &'static str),
    common: Vec<String>,
}

impl Sieve {
    /// `name` is the table's now. It knows no key unless the shard key is one column, and does not change.
    pub async fn sample(session: &Session, table: &Table, name: &TableName, file: File) -> Result<Self> {
        let key_type = table.key_type(Side::From);
        let one_column = Side::BOTH.iter().all(|&side| table.key_places(side) == [0]);
        if !one_column || key_type == KeyType::Timestamp || file.pages < FEWEST_PAGES {
            return Ok(Self::default());
        }
        let key =
            if key_type == KeyType::Text { table.key_text(Side::From, "t") } else { table.key_sql(Side::From, "t") };
        let percent = 100.0 * (MOST_SAMPLED_PAGES / f64::from(file.pages)).min(MOST_SAMPLED_SHARE);
        let sample = format!(
            "SELECT k::text FROM (SELECT {key} AS k FROM ONLY {} t TABLESAMPLE SYSTEM ({percent}) GROUP BY 1
                                  HAVING count(*) > 1 ORDER BY count(*) DESC LIMIT {MOST_KEYS}) common
             WHERE octet_length(k::text) <= {MOST_KEY_BYTES}",
            sql::table(name)
        );
        Ok(Self { key: (key, key_type.sql()), common: session.texts(&sample).await?.into_iter().flatten().collect() })
    }

    /// The condition that row `t` has a common key whose text is `wanted`, if there is any such key. It is NULL for
    /// a NULL key.
    pub fn among(&self, wanted: impl Fn(&[u8]) -> bool) -> Option<String> {
        let keys = sql::list(self.common.iter().filter(|key| wanted(key.as_bytes())).map(|key| sql::literal(key)));
        // Written so, the list is hashed on every version.
        (!keys.is_empty()).then(|| format!("({} = ANY (ARRAY[{keys}]::{}[]))", self.key.0, self.key.1))
    }
}
