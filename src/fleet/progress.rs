//! How far the work has come, for the progress bar and for whoever watches the move.

use crate::placement::ShardId;
use crate::plan::TableName;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// A reading is stored every second, so it has only the tables in hand and the flows that lag most.
const MOST_TABLES: usize = 100;
pub const MOST_FLOWS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    /// Such as "copying". Empty when there is nothing to tell.
    pub activity: String,
    pub rows: u64,
    /// Read from the shards.
    pub bytes: u64,
    /// Bytes of table, as the shards store them. `total` is 0 for work of unknown length.
    pub done: u64,
    pub total: u64,
    pub lag_seconds: Option<f64>,
    /// Why the stream is not keeping up, if it is not.
    pub behind: Option<String>,
    /// Why bulk work is held back, if it is. Only its first line is sure to quote no data.
    pub held: Option<String>,
    /// Those in hand come first, and those that are done last.
    pub tables: Vec<TableReading>,
    pub tables_done: usize,
    pub tables_total: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flows: Vec<FlowReading>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableReading {
    pub table: String,
    pub done: u64,
    pub total: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FlowReading {
    pub source: String,
    pub target: String,
    /// Copied or changed, since the driver started.
    pub rows: u64,
    pub rows_per_second: Option<f64>,
    pub lag_seconds: Option<f64>,
}

impl Reading {
    /// Such as "copying 40%".
    pub fn headline(&self) -> String {
        match (100 * self.done).checked_div(self.total) {
            Some(percent) => format!("{} {percent}%", self.activity),
            None => self.activity.clone(),
        }
    }
}

#[derive(Clone)]
pub struct Progress(Arc<Mutex<Tallies>>);

struct Tallies {
    reading: Reading,
    /// By [`ShardId`].
    names: Vec<String>,
    /// Bytes done, and in all.
    tables: BTreeMap<TableName, (u64, u64)>,
    /// By source and target.
    delivered: BTreeMap<(ShardId, ShardId), u64>,
    /// When the flows were last measured, and what had been delivered by then.
    measured: (Instant, BTreeMap<(ShardId, ShardId), u64>),
}

impl Progress {
    pub(super) fn new(names: &[String]) -> Self {
        let ((reading, tables, delivered), measured) = (Default::default(), (Instant::now(), BTreeMap::new()));
        Self(Arc::new(Mutex::new(Tallies { reading, names: names.to_vec(), tables, delivered, measured })))
    }

    fn tallies(&self) -> MutexGuard<'_, Tallies> {
        self.0.lock().expect("no update panics")
    }

    pub fn read(&self) -> Reading {
        let tallies = self.tallies();
        let mut tables: Vec<_> = tallies.tables.iter().collect();
        tables.sort_by_key(|(_, (done, total))| (done == total, *done == 0));
        let listed = tables.iter().take(MOST_TABLES);
        Reading {
            done: tables.iter().map(|(_, (done, _))| done).sum(),
            total: tables.iter().map(|(_, (_, total))| total).sum(),
            tables: listed
                .map(|&(name, &(done, total))| TableReading { table: name.to_string(), done, total })
                .collect(),
            tables_done: tables.iter().filter(|(_, (done, total))| done == total).count(),
            tables_total: tables.len(),
            ..tallies.reading.clone()
        }
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Reading) -> T) -> T {
        change(&mut self.tallies().reading)
    }

    pub fn begin(&self, activity: &str) {
        let Tallies { reading, tables, .. } = &mut *self.tallies();
        (reading.activity, reading.rows, reading.bytes) = (activity.to_owned(), 0, 0);
        tables.clear();
    }

    /// Adds to the work that a table will take.
    pub fn expect(&self, table: &TableName, bytes: u64) {
        self.tallies().tables.entry(table.clone()).or_default().1 += bytes;
    }

    /// No further than was expected.
    pub fn advance(&self, table: &TableName, bytes: u64) {
        if let Some((done, total)) = self.tallies().tables.get_mut(table) {
            *done = done.saturating_add(bytes).min(*total);
        }
    }

    pub fn start_again(&self, table: &TableName) {
        self.tallies().tables.entry(table.clone()).or_default().0 = 0;
    }

    pub fn deliver(&self, source: ShardId, target: ShardId, rows: u64) {
        *self.tallies().delivered.entry((source, target)).or_default() += rows;
    }

    /// Takes the lag of each flow, by source and target, and works out its rate since the last call.
    pub fn measure(&self, mut lags: Vec<((ShardId, ShardId), Duration)>) {
        let Tallies { reading, names, delivered, measured, .. } = &mut *self.tallies();
        let (then, before) = std::mem::replace(measured, (Instant::now(), delivered.clone()));
        lags.sort_by_key(|&(_, lag)| std::cmp::Reverse(lag));
        lags.truncate(MOST_FLOWS);
        lags.sort();
        let flow = |(flow, lag): ((ShardId, ShardId), Duration)| {
            let [rows, earlier] = [&*delivered, &before].map(|counts| counts.get(&flow).copied().unwrap_or(0));
            FlowReading {
                source: names[flow.0.0].clone(),
                target: names[flow.1.0].clone(),
                rows,
                rows_per_second: Some(((rows - earlier) as f64 / then.elapsed().as_secs_f64()).round()),
                lag_seconds: Some(lag.as_micros() as f64 / 1e6),
            }
        };
        reading.flows = lags.into_iter().map(flow).collect();
    }
}
