//! Switching writes from one side to the other. A rollback is the same with the sides swapped.
//!
//! 1. The `pause` hook, and then the fence: lock, drain, close ([`protocol`]).
//! 2. The driver records the decision. **This is the point of no return.**
//! 3. Open each gate to the new side, and let go. The writers that waited are told `MOVED`.
//! 4. The `switch` and `resume` hooks.
//!
//! If the driver hangs before the gates close, the servers end its sessions and writes go on as
//! before. From there on the gates stay closed, and moving keys fail with `40001`, until a driver has
//! looked at the record and opened them to the side that it names.

mod fence;
pub mod hooks;
pub mod lease;
pub mod protocol;

pub use fence::Fence;

use crate::error::{Error, Result};
use crate::fleet::Move;
use crate::placement::Side;
use crate::plan::Cutover;
use crate::schema::known::{self, Standing};
use crate::schema::sequences;
use crate::state::State;
use crate::stream::Streams;
use fence::{Attempt, Setback};
use hooks::Hook;
use std::time::{Duration, Instant};

/// How often the `pause` hook may fail before the switch is given up.
const MOST_HOOK_FAILURES: u32 = 3;

pub struct Switch<'a> {
    pub mv: &'a Move,
    pub streams: &'a Streams,
    pub limits: Cutover,
    /// Says whether anyone still waits for the switch.
    pub wanted: &'a dyn Fn() -> bool,
}

/// Unless it is fenced, the gates are open as they were and the application has been resumed.
pub enum Fenced {
    Yes(Fence),
    /// Something has changed that the verification did not see.
    Void,
    GaveUp(Error),
}

impl Switch<'_> {
    /// Waits until the lag is low enough for the first lease.
    pub async fn reads(&self) -> Result<()> {
        let Cutover { max_lag, timeout, .. } = self.limits;
        let renewing = async {
            while lease::renew(self.mv, self.streams, max_lag).await? > max_lag {}
            Ok(())
        };
        let late = |_| {
            Error::failed(format!(
                "gave up the switch after {timeout:?}: the lag is over max_lag; run it again once `reshard status` shows less"
            ))
        };
        tokio::time::timeout(timeout, renewing).await.map_err(late)?
    }

    /// Tries until a fence fits into `max_pause`. `next` is the state that a decision would give.
    pub async fn fence(&self, state: &State, next: &State) -> Result<Fenced> {
        let Self { mv, streams, limits, wanted } = *self;
        let deadline = Instant::now() + limits.timeout;
        let (mut bounce, mut backoff, mut hook_failures) = (false, Duration::from_millis(50), 0);
        let (mut obstacle, mut blockers) = ("the stream is behind".to_owned(), None);
        while Instant::now() < deadline && hook_failures < MOST_HOOK_FAILURES {
            if !wanted() {
                return Ok(Fenced::GaveUp(Error::failed("the switch was called off; writes are where they were")));
            }
            // While a transaction that outlasted one attempt is open, another would pause writers in vain.
            if let Some((shard, open)) = &blockers
                && !mv.gate_transactions(*shard).await?.is_disjoint(open)
            {
                tokio::time::sleep(Duration::from_millis(20)).await;
                continue;
            }
            if known::standing(mv).await?.0 != Standing::Verified {
                return Ok(Fenced::Void);
            }
            let Ok(readied) = tokio::time::timeout_at(deadline.into(), self.ready(state.writes())).await else { break };
            let (lag, sequences_reached) = readied?;
            if lag > limits.max_lag {
                obstacle = format!("the lag is {lag:.1?}, over max_lag");
                continue;
            }
            let attempt = Attempt { state, next, max_pause: limits.max_pause, bounce, sequences_reached };
            let setback = match Fence::attempt(mv, streams, &attempt).await? {
                Ok(fence) => return Ok(Fenced::Yes(fence)),
                Err(setback) => setback,
            };
            Hook::Resume.insist(mv, state, limits.timeout, wanted).await?;
            obstacle = match setback {
                Setback::Void => return Ok(Fenced::Void),
                Setback::Locked(shard) => {
                    // A writer that waits for us may hold a row that one in flight needs.
                    (bounce, blockers) = (true, Some((shard, mv.gate_transactions(shard).await?)));
                    format!(
                        "on shard {}, moving rows are being written by {}",
                        mv.name(shard),
                        mv.gate_holders(shard).await
                    )
                }
                Setback::Slow => {
                    "draining the streams and closing the gates took longer than max_pause allows".to_owned()
                }
                Setback::SlowHook => {
                    let open = mv.oldest_transactions(mv.topology().leader(state.writes())).await;
                    format!("the hook `pause` took longer than max_pause allows; it may be waiting for {open}")
                }
                Setback::Hook(error) => {
                    hook_failures += 1;
                    error.message
                }
            };
            tracing::warn!("the attempt was undone: {obstacle}");
            tokio::time::sleep_until(deadline.min(Instant::now() + backoff).into()).await;
            backoff = (backoff * 2).min(limits.max_pause * 8);
        }
        Ok(Fenced::GaveUp(Error::failed(format!(
            "gave up the switch, and writes are where they were: {obstacle}\n    Deal with that, or raise the limits of `[cutover]`, and run the command again."
        ))))
    }

    /// Does all that can be done before the pause, and measures the lag. A marker through each stream
    /// of the other side shows that the way back works.
    async fn ready(&self, writes: Side) -> Result<(Duration, Vec<i128>)> {
        let Self { mv, streams, .. } = *self;
        let reached = sequences::catch_up(mv, writes.other()).await?;
        streams.catch_up(&mv.topology().sources(writes.other())).await?;
        let asked = Instant::now();
        streams.catch_up(&mv.topology().sources(writes)).await?;
        Ok((asked.elapsed(), reached))
    }
}
