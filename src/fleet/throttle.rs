//! The token bucket that all bulk reading of a shard draws on.

use super::Progress;
use crate::catalog::File;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use std::num::{NonZeroU32, NonZeroU64};
use std::ops::Range;
use std::time::Duration;

/// `governor` rounds to whole nanoseconds a token, so a token cannot be one byte.
const TOKEN_BYTES: u64 = 1024;
/// The bucket holds this much time: enough to ride over a commit, too little to show as a surge.
const BURST: Duration = Duration::from_millis(100);
const MAX_RANGE_BYTES: u64 = 32 << 20;

pub struct Throttle {
    bucket: Option<(DefaultDirectRateLimiter, NonZeroU32)>,
    range_bytes: u64,
}

impl Throttle {
    pub fn new(bytes_per_second: Option<NonZeroU64>) -> Self {
        let bucket = bytes_per_second.and_then(|rate| {
            let period = Duration::from_nanos(TOKEN_BYTES * 1_000_000_000 / rate.get());
            let quota = Quota::with_period(period)?;
            let burst = NonZeroU32::new(BURST.div_duration_f64(period) as u32).unwrap_or(NonZeroU32::MIN);
            Some((RateLimiter::direct(quota.allow_burst(burst)), burst))
        });
        Self { bucket, range_bytes: bytes_per_second.map_or(MAX_RANGE_BYTES, |rate| rate.get().min(MAX_RANGE_BYTES)) }
    }

    pub async fn take(&self, bytes: u64) {
        let Some((bucket, burst)) = &self.bucket else { return };
        let mut owed = bytes.div_ceil(TOKEN_BYTES);
        while let Some(tokens) = NonZeroU32::new(owed.min(burst.get().div_ceil(4).into()) as u32) {
            bucket.until_n_ready(tokens).await.expect("a charge fits the burst");
            owed -= u64::from(tokens.get());
        }
    }

    /// Cuts pages into ranges of about a second's work each, which keeps their snapshots short.
    pub fn ranges(&self, file: File, pages: Range<u32>) -> impl Iterator<Item = Range<u32>> + use<> {
        let step = (self.range_bytes / file.bytes_in(&(0..1)).max(1)).max(1) as u32;
        pages.clone().step_by(step as usize).map(move |start| start..start.saturating_add(step).min(pages.end))
    }
}

impl File {
    /// The share of the table's bytes that falls on these pages.
    pub fn bytes_in(&self, pages: &Range<u32>) -> u64 {
        (self.bytes / u64::from(self.pages.max(1))).max(self.page_bytes.into()) * pages.len() as u64
    }
}

/// Gathers small rows into charges worth making.
pub struct Meter<'a> {
    throttle: &'a Throttle,
    progress: &'a Progress,
    rows: u64,
    bytes: u64,
}

impl<'a> Meter<'a> {
    pub(super) fn new(throttle: &'a Throttle, progress: &'a Progress) -> Self {
        Self { throttle, progress, rows: 0, bytes: 0 }
    }

    /// Counts a row, and says whether it is time to [`Self::pay`].
    pub fn count(&mut self, row: &[u8]) -> bool {
        self.rows += 1;
        self.bytes += row.len() as u64;
        self.bytes >= 64 * TOKEN_BYTES
    }

    pub async fn pay(&mut self) {
        let (rows, bytes) = (std::mem::take(&mut self.rows), std::mem::take(&mut self.bytes));
        self.throttle.take(bytes).await;
        self.progress.update(|reading| {
            reading.rows += rows;
            reading.bytes += bytes;
        });
    }
}
