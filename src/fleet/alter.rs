//! Statements that lock a relation against the application.

use super::Move;
use crate::error::{Error, Result};
use crate::pg::sql;
use crate::placement::ShardId;
use futures_util::future::join_all;
use std::time::{Duration, Instant};

/// The longest that the application's queries queue behind a lock request of ours.
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);
const LOCK_PATIENCE: Duration = Duration::from_secs(60);
/// Transactions that are sent without waiting for answers. One transaction of the application could queue behind
/// them all, so they share the timeout.
const PIPELINE: u32 = 32;

fn briefly(timeout: Duration, statements: &str) -> String {
    format!("SET LOCAL lock_timeout = {}; {statements}", timeout.as_millis())
}

impl Move {
    /// Like [`Self::alter`] for many relations, each in a transaction of its own, and in any order.
    pub async fn alter_all(&self, shard: ShardId, changes: &[(String, String)]) -> Result<()> {
        for chunk in changes.chunks(PIPELINE as usize) {
            // No lock is held while the log is flushed: the empty transaction at the end does that for all.
            let unflushed = chunk
                .iter()
                .map(|(_, it)| briefly(LOCK_TIMEOUT / PIPELINE, &format!("SET LOCAL synchronous_commit = off; {it}")));
            let all: Vec<_> = unflushed.chain([String::new()]).collect();
            let mut answers = join_all(all.iter().map(|statements| self.run(shard, statements))).await;
            answers.pop().transpose()?;
            for ((relation, statements), _) in chunk.iter().zip(answers).filter(|(_, answer)| answer.is_err()) {
                self.alter(shard, relation, statements).await?;
            }
        }
        Ok(())
    }

    /// Waits only briefly for the lock each time.
    pub async fn alter(&self, shard: ShardId, relation: &str, statements: &str) -> Result<()> {
        let statements = briefly(LOCK_TIMEOUT, statements);
        let deadline = Instant::now() + LOCK_PATIENCE;
        let mut attempt = self.run(shard, &statements).await;
        while attempt.as_ref().is_err_and(Error::is_contention) {
            let holders = self.table_holders(shard, relation).await;
            let message = format!("shard {}: {relation} is in use by {holders}", self.name(shard));
            if Instant::now() > deadline {
                return Err(Error::failed(format!("{message}; end that, and run the command again")));
            }
            tracing::warn!("{message}; trying again");
            tokio::time::sleep(LOCK_TIMEOUT * 4).await;
            // Autovacuum yields only to a longer wait, and this lock can wait without holding up queries.
            let evict = sql::fill(include_str!("evict_autovacuum.sql"), &[("relation", &sql::literal(relation))]);
            let evict = format!("SET LOCAL lock_timeout = '3s'; DO {}", sql::literal(&evict));
            attempt = self.run(shard, &format!("{evict}; {statements}")).await;
        }
        attempt
    }
}
