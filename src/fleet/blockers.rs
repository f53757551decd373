//! Naming the transactions that stand in the way. Their statements are left out, as they hold data.

use super::{Fleet, GATE_LOCK, LOCK_CLASS, Move};
use crate::error::Result;
use crate::pg::sql;
use crate::placement::ShardId;
use std::collections::BTreeSet;

impl Fleet {
    /// The oldest transactions that have written anything, on the shard's whole server.
    pub async fn oldest_writers(&self, shard: ShardId) -> String {
        self.holders(shard, "locktype = 'transactionid' AND mode = 'ExclusiveLock'").await
    }

    /// The transactions that have written a moving row.
    pub async fn gate_holders(&self, shard: ShardId) -> String {
        self.holders(shard, &gate_locks()).await
    }

    /// The oldest transactions of any kind in the shard's database.
    pub async fn oldest_transactions(&self, shard: ShardId) -> String {
        let clients =
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name !~ '^reshard '";
        self.holders(shard, &format!("locktype = 'virtualxid' AND pid IN ({clients})")).await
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

impl Move {
    /// What tells apart the transactions that have written a moving row.
    pub async fn gate_transactions(&self, shard: ShardId) -> Result<BTreeSet<Option<String>>> {
        let query = format!(
            "SELECT virtualtransaction FROM pg_locks WHERE granted AND mode = 'ShareLock' AND {}",
            gate_locks()
        );
        Ok(self.session(shard).texts(&query).await?.into_iter().collect())
    }
}

fn gate_locks() -> String {
    format!("{HERE} AND locktype = 'advisory' AND (classid, objid) = ({LOCK_CLASS}, {GATE_LOCK})")
}

const HERE: &str = "database = (SELECT oid FROM pg_database WHERE datname = current_database())";
