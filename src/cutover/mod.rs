//! Switching writes from one side to the other. A rollback is the same with the sides swapped.
//!
//! 1. Take each shard's gate lock alone. That waits for the writers of moving keys that are in
//!    flight, and holds up those that come later.
//! 2. Commit a marker on each source, and wait until its targets have everything before it.
//! 3. Close each gate, on the connection that holds its lock, which proves the lock was never lost.
//! 4. The driver records the decision. **This is the point of no return.**
//! 5. Open each gate to the new side, and let go. The writers that waited are told `MOVED`.
//!
//! If the driver hangs before step 3, the servers end its sessions and writes go on as before. From
//! there on the gates stay closed, and moving keys fail with `40001`, until a driver has looked at
//! the record and opened them to the side that it names.

mod fence;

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
use std::time::{Duration, Instant};

/// Steps 1 to 3, tried until they fit into `max_pause`. `None` if the verification is void.
/// `wanted` is asked before each try.
pub async fn fence(
    mv: &Move,
    streams: &Streams,
    state: &State,
    limits: Cutover,
    wanted: &dyn Fn() -> bool,
) -> Result<Option<Fence>> {
    let deadline = Instant::now() + limits.timeout;
    let (mut bounce, mut backoff) = (false, Duration::from_millis(50));
    let mut obstacle = "the stream is behind".to_owned();
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        if !wanted() {
            return Err(Error::failed("the switch was called off; writes are where they were"));
        }
        if known::standing(mv).await?.0 != Standing::Verified {
            return Ok(None);
        }
        let Ok(readied) = tokio::time::timeout(left, ready(mv, streams, state.writes())).await else { break };
        let (lag, sequences_reached) = readied?;
        if lag > limits.max_lag {
            obstacle = format!("the lag is {lag:.1?}, over max_lag");
            continue;
        }
        match Fence::attempt(mv, streams, state, &Attempt { max_pause: limits.max_pause, bounce, sequences_reached })
            .await?
        {
            Ok(fence) => return Ok(Some(fence)),
            Err(Setback::Void) => return Ok(None),
            Err(Setback::Locked(shard)) => {
                obstacle = format!(
                    "on shard {}, moving rows are being written by {}",
                    mv.name(shard),
                    mv.gate_holders(shard).await
                );
                // A writer that waits for us may hold a row that one in flight needs.
                bounce = true;
            }
            Err(Setback::Slow) => {
                obstacle = "draining the streams and closing the gates took longer than max_pause allows".to_owned()
            }
        }
        tracing::warn!("the attempt was undone: {obstacle}");
        tokio::time::sleep(backoff.min(left)).await;
        backoff = (backoff * 2).min(limits.max_pause * 4);
    }
    Err(Error::failed(format!(
        "gave up the switch after {:?}, and writes are where they were: {obstacle}",
        limits.timeout
    )))
}

/// Does all that can be done before the pause, and measures the lag. A marker through each stream
/// of the other side shows that the way back works.
async fn ready(mv: &Move, streams: &Streams, writes: Side) -> Result<(Duration, Vec<i128>)> {
    let reached = sequences::catch_up(mv, writes.other()).await?;
    streams.catch_up(&mv.topology().sources(writes.other())).await?;
    let asked = Instant::now();
    streams.catch_up(&mv.topology().sources(writes)).await?;
    Ok((asked.elapsed(), reached))
}
