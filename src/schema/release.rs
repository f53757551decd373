//! Letting go of a shard at the end of a move.

use super::guard::{self, Duty};
use crate::error::Result;
use crate::fleet::Move;
use crate::pg::sql;
use crate::placement::{ShardId, Side};
use tokio_postgres::error::SqlState;

/// Leaves guards that hold `side` to be the owner for good, and frees the shard for the next move.
pub async fn settle(mv: &Move, shard: ShardId, side: Side) -> Result<()> {
    mv.run(shard, &guard::functions(mv, &mv.layout, shard, Some(side))).await?;
    guard::set_triggers(mv, shard, Duty::Settled(side)).await?;
    let departed = serde_json::to_string(&guard::departed(mv.topology(), &mv.layout, shard, side))?;
    mv.run(shard, &format!("UPDATE reshard.shard SET departed = {}", sql::literal(&departed))).await?;
    free(mv, shard).await
}

async fn free(mv: &Move, shard: ShardId) -> Result<()> {
    let tables = "reshard.flow, reshard.unsettled, reshard.known, reshard.copied, reshard.dirty, reshard.pending, reshard.created";
    mv.run(shard, &format!("TRUNCATE {tables}; UPDATE reshard.shard SET active = false")).await
}

/// Leaves the shard as the move found it, which is with guards only if an earlier move left some.
pub async fn restore(mv: &Move, shard: ShardId) -> Result<()> {
    if mv.session(shard).text("SELECT inherited FROM reshard.shard").await? == "t" {
        return settle(mv, shard, Side::From).await;
    }
    guard::set_triggers(mv, shard, Duty::None).await?;
    match mv.alter(shard, "reshard.gate", include_str!("uninstall.sql")).await {
        Err(error) if error.is(&SqlState::DEPENDENT_OBJECTS_STILL_EXIST) => {
            tracing::warn!("{error}; so the functions of schema reshard stay");
            mv.run(shard, &guard::functions(mv, &mv.layout, shard, Some(Side::From))).await?;
            free(mv, shard).await
        }
        removed => removed,
    }
}
