//! Advice before a move: which key to shard by, what the next plan should be, and what it would cost.
//!
//! All of it rests on a sample of pages, and none of it changes a database. Sizes are the bytes of live
//! rows as a copy carries them. Sizes on disk would mislead: a shard that has just given half its rows
//! away keeps its files as they were.

pub mod analysis;
mod carriers;
mod census;
mod classify;
pub mod compare;
mod forecast;
mod propose;
mod reshape;
mod sample;
mod shards;
mod start;

pub use forecast::{Forecast, of_dry_run};
pub use propose::{Proposal, Request, propose};
pub use shards::{Database, name_all};
pub use start::{Origin, Start};

use std::ops::AddAssign;

/// An estimate, so not in whole numbers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub rows: f64,
    pub bytes: f64,
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.bytes += other.bytes;
    }
}

/// Nothing is no share of nothing.
pub fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 && part > 0.0 { part / whole } else { 0.0 }
}

fn whole(estimate: f64) -> u64 {
    estimate.round() as u64
}
