//! What a comparison found.

use super::scan::{RowHash, Sum};
use crate::catalog::Table;
use crate::error::{Error, Kind};
use crate::placement::{ShardId, Topology};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The most rows that a report lists.
const MOST_LISTED: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mismatch {
    Changed,
    Missing,
    Extra,
    /// Neither placement puts the row on this shard.
    Misplaced,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Difference {
    /// Where the row is wrong.
    pub shard: ShardId,
    /// Where it is right. A misplaced row has only its own shard.
    pub source: ShardId,
    pub key: Vec<Option<String>>,
    pub fault: Mismatch,
    /// Of the versions involved, so that a later look can tell whether they are still the same.
    pub hashes: Vec<RowHash>,
}

/// The differences in one table.
pub struct Damage {
    pub table: Arc<Table>,
    pub rows: Vec<Difference>,
    /// Too many differ to name them all.
    pub partial: bool,
}

/// The bytes of the rows that a shard owns, by what becomes of them.
#[derive(Clone, Copy, Default)]
pub struct Held {
    pub leaving_bytes: u64,
    pub staying_bytes: u64,
    /// Of whole tables that stay, which the copy does not read.
    pub resting_bytes: u64,
}

impl Held {
    pub fn bytes(self) -> u64 {
        self.leaving_bytes + self.staying_bytes + self.resting_bytes
    }
}

#[derive(Default)]
pub struct Reckoning {
    /// By source and target: the source's rows, and the target's if they were compared.
    pub flows: BTreeMap<(ShardId, ShardId), (Sum, Option<Sum>)>,
    pub staying: Sum,
    pub moving: Sum,
    pub held: BTreeMap<ShardId, Held>,
    /// On the leader.
    pub reference_bytes: u64,
    pub damage: Vec<Damage>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub flows: Vec<FlowReport>,
    /// Rows of sharded tables that change owner, and those that do not.
    pub rows_moving: u64,
    pub rows_staying: u64,
    pub differences: Vec<RowReport>,
    /// More rows differ than are listed.
    pub more_differences: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FlowReport {
    pub source: String,
    pub target: String,
    pub rows: u64,
    pub bytes: u64,
    pub checksum: String,
    pub target_rows: Option<u64>,
    pub target_checksum: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RowReport {
    pub table: String,
    /// Such as `(tenant_id, id)=(7, 42)`.
    pub row: String,
    pub fault: Mismatch,
    pub shard: String,
    pub source: String,
}

impl Reckoning {
    pub fn report(&self, topology: &Topology) -> Report {
        let name = |shard| topology.name(shard).to_owned();
        let flows = self.flows.iter().map(|(&(source, target), (sent, held))| FlowReport {
            source: name(source),
            target: name(target),
            rows: sent.rows,
            bytes: sent.bytes,
            checksum: sent.checksum(),
            target_rows: held.map(|held| held.rows),
            target_checksum: held.map(|held| held.checksum()),
        });
        let mut rows = self.damage.iter().flat_map(|damage| damage.rows.iter().map(move |row| (&damage.table, row)));
        let differences = rows.by_ref().take(MOST_LISTED).map(|(table, row)| RowReport {
            table: table.name.to_string(),
            row: table.label(&row.key),
            fault: row.fault,
            shard: name(row.shard),
            source: name(row.source),
        });
        Report {
            flows: flows.collect(),
            rows_moving: self.moving.rows,
            rows_staying: self.staying.rows,
            differences: differences.collect(),
            more_differences: rows.next().is_some() || self.damage.iter().any(|damage| damage.partial),
        }
    }
}

impl Report {
    pub fn lines(&self) -> Vec<String> {
        let line = |RowReport { table, row, fault, shard, source }: &RowReport| match fault {
            Mismatch::Changed => format!("table {table}, row {row}: differs between {source} and {shard}"),
            Mismatch::Missing => format!("table {table}, row {row}: is on {source} and missing on {shard}"),
            Mismatch::Extra => format!("table {table}, row {row}: is on {shard} and not on {source}"),
            Mismatch::Misplaced => format!("table {table}, row {row}: is on {shard}, where neither placement puts it"),
        };
        self.differences.iter().map(line).chain(self.more_differences.then(|| "and more".to_owned())).collect()
    }

    /// Itself, if no row differs.
    pub fn passed(self, remedy: &str) -> Result<Self, Error> {
        if self.differences.is_empty() && !self.more_differences {
            return Ok(self);
        }
        Err(Error::new(Kind::Differs, format!("checksums differ:\n  {}\n{remedy}", self.lines().join("\n  ")))
            .with_report(&self))
    }
}
