//! The one place that decides what is tried again, and when.

use crate::error::{Cause, Error, Kind, Result};
use crate::state::{Request, Wish};
use std::time::{Duration, Instant};
use tokio_util::sync::CancellationToken;

const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(3)];
/// A failure this long after the last one is a new matter.
const CALM: Duration = Duration::from_secs(10);

pub struct Patience {
    /// How long the servers may be out of reach. A plain `run` waits for ever.
    limit: Option<Duration>,
    failing_since: Option<Instant>,
    /// The last failure, and the pause after it.
    last: Option<(Instant, Duration)>,
}

impl Patience {
    pub fn new(request: Request) -> Self {
        Self { limit: (request.wish != Wish::Run).then_some(request.cutover.timeout), failing_since: None, last: None }
    }

    /// Every server has answered.
    pub fn renew(&mut self) {
        self.failing_since = None;
    }

    /// A step has succeeded, so the last failure is over.
    pub fn progress(&mut self) {
        self.last = None;
    }

    /// How long to wait before trying again, or the error if that is of no use.
    pub fn after(&mut self, error: Error, stop: &CancellationToken) -> Result<Duration> {
        let since = *self.failing_since.get_or_insert_with(Instant::now);
        let worth_it = match self.limit {
            Some(limit) => error.cause == Cause::Connection && since.elapsed() < limit,
            None => error.kind == Kind::Failed,
        };
        if !worth_it || stop.is_cancelled() {
            return Err(error);
        }
        let recent = self.last.filter(|(at, _)| at.elapsed() < CALM);
        let pause = recent.map_or(PAUSES[0], |(_, pause)| (pause * 2).min(PAUSES[1]));
        self.last = Some((Instant::now(), pause));
        tracing::warn!("{error}\ntrying again in {pause:?}");
        Ok(pause)
    }
}
