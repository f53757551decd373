//! Letting go of a shard at the end of a move.

use super::guard::{self, Duty};
use crate::error::Result;
use crate::fleet::Move;
use crate::placement::{ShardId, Side};

/// Leaves guards that hold `side` to be the owner for good, and frees the shard for the next move.
pub async fn settle(mv: &Move, shard: ShardId, side: Side) -> Result<()> {
    mv.run(shard, &guard::functions(mv, shard, Some(side))).await?;
    guard::set_triggers(mv, shard, Duty::Settled(side)).await?;
    let tables = "reshard.flow, reshard.copied, reshard.dirty, reshard.pending, reshard.created";
    mv.run(shard, &format!("TRUNCATE {tables}; UPDATE reshard.shard SET active = false")).await
}

/// Leaves the shard as the move found it, which is with guards only if an earlier move left some.
pub async fn restore(mv: &Move, shard: ShardId) -> Result<()> {
    if mv.session(shard).text("SELECT inherited FROM reshard.shard").await? == "t" {
        return settle(mv, shard, Side::From).await;
    }
    guard::set_triggers(mv, shard, Duty::None).await?;
    mv.alter(shard, "reshard.gate", include_str!("uninstall.sql")).await
}
