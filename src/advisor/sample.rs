//! Reading a bounded number of pages from each table. It needs no statistics, and the same data gives
//! the same sample.

use super::Load;
use super::shards::{Leaf, Shards};
use crate::catalog::{Column, Relation};
use crate::error::{Context, Error, Result};
use crate::pg::sql;
use crate::plan::TableName;
use futures_util::{StreamExt, TryStreamExt, stream};
use std::hash::BuildHasher;

const PAGE_BYTES: u64 = 8192;
/// A table of this many pages is read whole, however many tables there are.
const FEWEST_PAGES: f64 = 16.0;
/// Queries in flight, so that many small tables do not cost a round trip each.
const PIPELINE: usize = 32;

/// The sampled rows of one leaf, in the order of their pages.
pub struct Batch {
    pub shard: usize,
    /// The chance that each page had of being read.
    pub chance: f64,
    rows: Vec<tokio_postgres::Row>,
}

pub struct Row<'a> {
    pub page: u32,
    /// Of all the rows that it stands for.
    pub load: Load,
    values: &'a tokio_postgres::Row,
}

impl Batch {
    pub fn rows(&self) -> impl Iterator<Item = Result<Row<'_>>> {
        self.rows.iter().map(|row| {
            let page = row.try_get::<_, &[u8]>(0)?.first_chunk().copied().map_or(0, u32::from_be_bytes);
            let load = Load { rows: 1.0 / self.chance, bytes: f64::from(row.try_get::<_, i32>(1)?) / self.chance };
            Ok(Row { page, load, values: row })
        })
    }
}

impl Row<'_> {
    /// The text of one of the expressions that were asked for.
    pub fn value(&self, index: usize) -> Result<Option<&[u8]>> {
        Ok(self.values.try_get::<_, Option<&str>>(2 + index)?.map(str::as_bytes))
    }
}

impl Shards {
    /// The share of each table's pages that a sample reads. Half the budget goes by size, and half evenly.
    fn chances(&self) -> impl Fn(&TableName) -> f64 {
        let pages = |table: &TableName| self.sum(table, |leaf| leaf.pages) as f64;
        let (all, budget) = (self.leaves.keys().map(pages).sum::<f64>(), (self.sample_bytes / PAGE_BYTES) as f64);
        move |table| {
            let allowed = budget / 2.0 * (pages(table) / all + 1.0 / self.leaves.len() as f64);
            if all <= budget { 1.0 } else { (allowed.max(FEWEST_PAGES) / pages(table)).min(1.0) }
        }
    }

    /// Whether a sample reads every row of these tables.
    pub fn read_whole<'a>(&self, mut tables: impl Iterator<Item = &'a TableName>) -> bool {
        let chance = self.chances();
        tables.all(|table| chance(table) == 1.0)
    }

    /// Reads expressions of type text from each table, and hands over the batches of one table at a
    /// time, with its place in `wanted`. Tables with no pages are left out.
    pub async fn sample(
        &self,
        wanted: &[(&Relation, Vec<String>)],
        mut take: impl FnMut(usize, &[Batch]) -> Result<()>,
    ) -> Result<()> {
        let chance = self.chances();
        let reads = wanted.iter().enumerate().flat_map(|(index, (table, values))| {
            let leaves: Vec<_> = self.leaves[&table.name].iter().filter(|leaf| leaf.pages > 0).collect();
            let (count, chance) = (leaves.len(), chance(&table.name));
            leaves.into_iter().map(move |leaf| async move {
                let batch = self.read(table, leaf, values, chance).await;
                Ok::<_, Error>((index, count, batch.context(format_args!("sampling table {}", leaf.name))?))
            })
        });
        let (mut reads, mut batches) = (stream::iter(reads).buffered(PIPELINE), Vec::new());
        while let Some((index, count, batch)) = reads.try_next().await? {
            batches.push(batch);
            if batches.len() == count {
                take(index, &std::mem::take(&mut batches))?;
            }
        }
        Ok(())
    }

    async fn read(&self, table: &Relation, leaf: &Leaf, values: &[String], chance: f64) -> Result<Batch> {
        // One seed would pick the same page numbers from every partition.
        let seed = foldhash::quality::FixedState::default().hash_one((&leaf.name, leaf.shard)) as u32;
        let sizes = table.columns.iter().filter(|column| !column.generated).map(travelling_size);
        let size =
            format!("least({}, 2147483647)::int", sql::join(["0::bigint".to_owned()].into_iter().chain(sizes), " + "));
        let query = format!(
            "SELECT {} FROM ONLY {} TABLESAMPLE SYSTEM ({}) REPEATABLE ({seed})",
            sql::list(["tidsend(ctid)", &size].into_iter().chain(values.iter().map(String::as_str))),
            sql::table(&leaf.name),
            100.0 * chance
        );
        let rows = self.all[leaf.shard].session.query(&query, &[]).await?;
        Ok(Batch { shard: leaf.shard, chance, rows })
    }
}

/// About the bytes that a value takes in a binary COPY, without fetching one that is stored out of line.
fn travelling_size(column: &Column) -> String {
    let name = sql::ident(&column.name);
    let size = match column.base.as_str() {
        "text" | "character varying" | "bpchar" | "bytea" => format!("octet_length({name})"),
        "json" | "jsonb" => format!(
            "CASE WHEN pg_column_size({name}) < 2000 THEN octet_length({name}::text) ELSE pg_column_size({name}) END"
        ),
        "numeric" => format!("pg_column_size({name}) + 5"),
        _ => format!("pg_column_size({name})"),
    };
    format!("coalesce(4 + {size}, 4)")
}
