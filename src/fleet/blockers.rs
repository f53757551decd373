//! Naming the transactions that stand in the way. Their statements are left out, as they hold data.

use super::{Fleet, GATE_LOCK, LOCK_CLASS};
use crate::pg::sql;
use crate::placement::ShardId;

impl Fleet {
    /// The oldest transactions that have written anything, on the shard's whole server.
    pub async fn oldest_writers(&self, shard: ShardId) -> String {
        self.holders(shard, "locktype = 'transactionid' AND mode = 'ExclusiveLock'").await
    }

    /// The transactions that have written a moving row.
    pub async fn gate_holders(&self, shard: ShardId) -> String {
        self.holders(
            shard,
            &format!("{HERE} AND locktype = 'advisory' AND (classid, objid) = ({LOCK_CLASS}, {GATE_LOCK})"),
        )
        .await
    }

    pub async fn table_holders(&self, shard: ShardId, table: &str) -> String {
        self.holders(shard, &format!("{HERE} AND relation = to_regclass({})", sql::literal(table))).await
    }

    /// For a message, so it gives what it can and never fails.
    async fn holders(&self, shard: ShardId, locks: &str) -> String {
        let query = sql::fill(include_str!("blockers.sql"), &[("locks", locks)]);
        let found = async { self.reader(shard, "blockers").await?.texts(&query).await };
        match found.await {
            Ok(holders) if !holders.is_empty() => sql::list(holders.iter().flatten()),
            _ => "a transaction that has since ended".to_owned(),
        }
    }
}

const HERE: &str = "database = (SELECT oid FROM pg_database WHERE datname = current_database())";
