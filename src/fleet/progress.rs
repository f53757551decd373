//! How far the work has come, for the progress bar and for `status`.

use serde::{Deserialize, Serialize};
use std::sync::{Arc, Mutex};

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
    /// Why bulk work is held back, if it is.
    pub held: Option<String>,
}

impl Reading {
    /// Such as "copying 40%".
    pub fn headline(&self) -> String {
        match (100 * self.done).checked_div(self.total) {
            Some(percent) => format!("{} {}%", self.activity, percent.min(100)),
            None => self.activity.clone(),
        }
    }
}

#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<Reading>>);

impl Progress {
    pub fn read(&self) -> Reading {
        self.update(|reading| reading.clone())
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Reading) -> T) -> T {
        change(&mut self.0.lock().expect("no update panics"))
    }

    pub fn begin(&self, activity: &str) {
        self.update(|old| {
            *old = Reading { activity: activity.to_owned(), rows: 0, bytes: 0, done: 0, total: 0, ..old.clone() }
        });
    }
}
