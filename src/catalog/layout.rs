//! The tables and sequences of a move. Preflight fixes them, and the control database keeps them.

use super::{Column, KeyColumn};
use crate::pg::copy::Format;
use crate::pg::sql;
use crate::placement::{KeyType, ShardId, Side, Topology};
use crate::plan::TableName;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::sync::Arc;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    pub tables: Vec<Arc<Table>>,
    pub sequences: Vec<Sequence>,
    /// Tables and sequences that only new shards had when the move began. They are none of its business.
    pub strangers: BTreeSet<TableName>,
}

/// A leaf table whose rows move.
#[derive(Debug, Serialize, Deserialize)]
pub struct Table {
    pub name: TableName,
    pub ancestors: Vec<TableName>,
    pub reference: bool,
    /// The type of the shard key, which is then the first column. Reference tables have none, and
    /// neither has any table in a move from one shard to one.
    pub key_type: Option<KeyType>,
    /// The columns that travel, in the order they travel in. Generated ones do not.
    pub columns: Vec<Column>,
    /// The first columns, which name one row: the shard key and a unique key. With the shard key in
    /// it, a match can never touch another flow's row. Empty where the table has no unique key.
    pub key: Vec<KeyColumn>,
    /// Can be copied in ranges and mended by key. Other tables are copied under one snapshot.
    pub fuzzy: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sequence {
    pub name: TableName,
    /// Before the move.
    pub increment: i64,
    /// `None` where each new owner simply continues.
    pub stride: Option<Stride>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stride {
    pub increment: i64,
    /// By [`ShardId`].
    pub residues: Vec<i64>,
}

impl Table {
    pub fn sql(&self) -> String {
        sql::table(&self.name)
    }

    pub fn format(&self) -> Format {
        if self.columns.iter().all(|column| column.portable) { Format::Binary } else { Format::Text }
    }

    pub fn column_list(&self) -> String {
        sql::list(self.columns.iter().map(|column| sql::ident(&column.name)))
    }

    /// The table and its columns, as `COPY` and `INSERT` want them.
    pub fn with_columns(&self) -> String {
        format!("{} ({})", self.sql(), self.column_list())
    }

    /// The rows that meet a condition, in which the table is `t`.
    pub fn select(&self, condition: &str) -> String {
        format!("SELECT {} FROM ONLY {} t WHERE {condition}", self.column_list(), self.sql())
    }

    /// The shard key of the row called `row`, as the functions of schema `reshard` take it.
    pub fn shard_key(&self, row: &str) -> String {
        match self.key_type {
            Some(key_type) => format!("{row}.{}::{}", sql::ident(&self.columns[0].name), key_type.sql()),
            None => "NULL::text".to_owned(),
        }
    }

    /// The condition that row `t` has the key whose parts, as text, are `part(0)`, `part(1)` and so on.
    pub fn has_key(&self, part: impl Fn(usize) -> String) -> String {
        let equal = |(i, (key, column)): (usize, (&KeyColumn, &Column))| {
            // Only a shard key can be NULL, and then the unique key beside it finds the row.
            let equals = if column.not_null { &key.equals } else { "IS NOT DISTINCT FROM" };
            format!("t.{}::{base} {equals} ({})::{base}", sql::ident(&key.name), part(i), base = column.base)
        };
        sql::join(self.key.iter().zip(&self.columns).enumerate().map(equal), " AND ")
    }

    /// The first `count` columns of row `t` as a JSON array of text: the form that dirty keys take.
    pub fn key_json(&self, count: usize) -> String {
        let parts = self.columns[..count].iter().map(|column| format!("t.{}::text", sql::ident(&column.name)));
        format!("to_jsonb(ARRAY[{}]::text[])", sql::list(parts))
    }

    /// Names a row for a person, given the values of its first columns.
    pub fn label(&self, values: &[Option<String>]) -> String {
        if values.is_empty() {
            return "(no key)".to_owned();
        }
        let names = self.columns.iter().take(values.len()).map(|column| &column.name);
        let values = values
            .iter()
            .map(|value| value.as_ref().map_or("NULL".to_owned(), |text| text.escape_debug().take(200).collect()));
        format!("({})=({})", sql::list(names), sql::list(values))
    }

    /// The shards that `source` sends this table's rows to while `side` owns writes.
    pub fn targets(&self, topology: &Topology, side: Side, source: ShardId) -> BTreeSet<ShardId> {
        match self.reference {
            false => topology.targets(side, source),
            true if source == topology.leader(side) => topology.followers(side).into_iter().collect(),
            true => BTreeSet::new(),
        }
    }
}
