//! A client for applications: it finds each key's shard, and rides through a switch.
//!
//! Its copy of the map only says where to try first. Every transaction begins by having the shard
//! confirm that, so a copy that is out of date costs a retry and never a wrong answer.

mod atlas;
mod builder;
mod error;
mod pool;
mod view;

pub use builder::Builder;
pub use error::Error;
pub use tokio_postgres::{Client, IsolationLevel, Row};

use crate::pg::sql;
use crate::placement::{Key, Side};
use atlas::Atlas;
use futures_util::future::try_join_all;
use pool::Transaction;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use tokio_postgres::types::ToSql;
use tokio_util::task::AbortOnDropHandle;
use view::View;

const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];
/// One snapshot serves both the shard's confirmation and the rows.
const BEGIN_READ: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";

/// Cheap to clone; clones share their connections.
///
/// ```no_run
/// # async fn example() -> Result<(), reshard::router::Error> {
/// let router = reshard::Router::connect("postgres://app@db0/shop").await?;
/// let tenant = 42_i64;
/// router
///     .transaction(tenant, |client| async move {
///         client.execute("UPDATE accounts SET balance = balance + 1 WHERE tenant_id = $1", &[&tenant]).await?;
///         Ok(())
///     })
///     .await?;
/// let counts = router.scatter("tenant_id", |owned| format!("SELECT count(*) FROM accounts WHERE {owned}"), &[]).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Router {
    atlas: Arc<Atlas>,
    deadline: Duration,
    begin: &'static str,
    _following: Arc<AbortOnDropHandle<()>>,
}

/// A row's shard key under `[from]` and under `[to]`. Any one key converts into it.
#[derive(Clone, Copy, Debug)]
pub struct Keys<'a> {
    pub from: Key<'a>,
    pub to: Key<'a>,
}

impl<'a, K: Into<Key<'a>>> From<K> for Keys<'a> {
    fn from(key: K) -> Self {
        let key = key.into();
        Self { from: key, to: key }
    }
}

impl Router {
    /// From any one shard that has a map. The others are reached at the map's addresses, with the same credentials.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::builder().seed(url).connect().await
    }

    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The same router, with its [transactions](Self::transaction) at this level in place of the server's default.
    pub fn with_isolation(&self, level: IsolationLevel) -> Self {
        let begin = match level {
            IsolationLevel::Serializable => "BEGIN ISOLATION LEVEL SERIALIZABLE",
            IsolationLevel::RepeatableRead => "BEGIN ISOLATION LEVEL REPEATABLE READ",
            _ => "BEGIN ISOLATION LEVEL READ COMMITTED",
        };
        Self { begin, ..self.clone() }
    }

    /// The shard that owns a key's writes, as far as the router knows.
    pub fn shard<'a>(&self, keys: impl Into<Keys<'a>>) -> Result<String, Error> {
        let view = self.atlas.view();
        view.owner(view.writes, keys.into()).map(str::to_owned)
    }

    /// Runs `work` in a transaction on the shard that owns the key's writes, and commits it.
    ///
    /// After `MOVED`, `40001` or a connection that was lost before the commit, all of it runs again,
    /// so it should have no effect outside the database. Any other error rolls it back.
    pub async fn transaction<'a, T, F: Future<Output = Result<T, Error>>>(
        &self,
        keys: impl Into<Keys<'a>>,
        work: impl FnMut(Arc<Client>) -> F,
    ) -> Result<T, Error> {
        let keys = keys.into();
        let aim = |view: &View, _| {
            let shard = view.owner(view.writes, keys)?.to_owned();
            Ok((shard, format!("SELECT true FROM reshard.enter({})", view.arguments(keys)?)))
        };
        self.on_one_shard(self.begin, aim, work).await
    }

    /// Like [`Self::transaction`], but read-only, under one snapshot, and on the shard that serves the
    /// key's reads. Between `switch reads` and `switch writes` that trails writes by up to `max_lag`.
    pub async fn read<'a, T, F: Future<Output = Result<T, Error>>>(
        &self,
        keys: impl Into<Keys<'a>>,
        work: impl FnMut(Arc<Client>) -> F,
    ) -> Result<T, Error> {
        let keys = keys.into();
        let aim = |view: &View, first_try| {
            // Whatever went wrong on a copy, the owner has the rows.
            let shard = view.owner(if first_try { view.reads() } else { view.writes }, keys)?.to_owned();
            let (name, key) = (sql::literal(&shard), view.arguments(keys)?);
            Ok((shard, format!("SELECT {name} IN (read_shard, write_shard) FROM reshard.route({key})")))
        };
        self.on_one_shard(BEGIN_READ, aim, work).await
    }

    /// Runs a query on every shard in service, and gives all their rows.
    ///
    /// `key` is SQL for the shard key, such as `o.tenant_id`, or for both keys with a comma between them.
    /// `query` is given a condition that must be in its `WHERE`; then it sees each row exactly once. The
    /// shards' snapshots are taken at about the same time, but are not one snapshot.
    pub async fn scatter(
        &self,
        key: &str,
        query: impl Fn(&str) -> String,
        parameters: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>, Error> {
        let mut tries = self.tries();
        loop {
            let view = self.atlas.view();
            let shards = view.in_service()?;
            // Each snapshot must give every key to the side whose shards are asked.
            let (move_id, side) = (sql::literal(&view.move_id), view.writes);
            let confirm = format!("SELECT move_id = {move_id} AND writes = '{side}' FROM reshard.sides");
            let gathered = async {
                let mut opening = Vec::new();
                for shard in &shards {
                    opening.push(self.open(&view, shard, BEGIN_READ, &confirm, tries.deadline));
                }
                let ask = try_join_all(opening).await?.into_iter().map(|transaction| {
                    let owned = if transaction.has_map() { format!("reshard.owns({key})") } else { "true".to_owned() };
                    gather(transaction, query(&owned), parameters)
                });
                try_join_all(ask.collect::<Vec<_>>()).await
            };
            match gathered.await {
                Ok(rows) => return Ok(rows.into_iter().flatten().collect()),
                Err(error) => tries.again(&view, &shards, error).await?,
            }
        }
    }

    /// For each try, `aim` gives a shard and the query that confirms it there. It is told which try is the first.
    async fn on_one_shard<T, F: Future<Output = Result<T, Error>>>(
        &self,
        begin: &str,
        aim: impl Fn(&View, bool) -> Result<(String, String), Error>,
        mut work: impl FnMut(Arc<Client>) -> F,
    ) -> Result<T, Error> {
        let mut tries = self.tries();
        loop {
            let view = self.atlas.view();
            let (shard, confirm) = aim(&view, tries.count == 0)?;
            let opened = self.open(&view, &shard, begin, &confirm, tries.deadline).await;
            match run(opened, &mut work).await {
                Err(error) => tries.again(&view, &[&shard], error).await?,
                done => return done,
            }
        }
    }

    async fn open(
        &self,
        view: &View,
        shard: &str,
        begin: &str,
        confirm: &str,
        deadline: Instant,
    ) -> Result<Transaction, Error> {
        let transaction = self.atlas.pool(view, shard)?.begin(begin, confirm, deadline).await?;
        if !transaction.has_map() {
            self.atlas.outlive_map(view)?;
        }
        Ok(transaction)
    }

    fn tries(&self) -> Tries<'_> {
        Tries { atlas: &self.atlas, deadline: Instant::now() + self.deadline, count: 0 }
    }
}

async fn run<T, F: Future<Output = Result<T, Error>>>(
    opened: Result<Transaction, Error>,
    work: &mut impl FnMut(Arc<Client>) -> F,
) -> Result<T, Error> {
    let transaction = opened?;
    let outcome = work(transaction.client().clone()).await;
    transaction.end(outcome).await
}

async fn gather(
    transaction: Transaction,
    query: String,
    parameters: &[&(dyn ToSql + Sync)],
) -> Result<Vec<Row>, Error> {
    let rows = transaction.client().query(&query, parameters).await;
    transaction.end(rows.map_err(Error::from)).await
}

struct Tries<'a> {
    atlas: &'a Atlas,
    deadline: Instant,
    count: u32,
}

impl Tries<'_> {
    /// Gets ready for another try after `error` from these shards, or gives the error that ends them.
    async fn again(&mut self, view: &Arc<View>, shards: &[&str], error: Error) -> Result<(), Error> {
        if !error.is_passing() {
            return Err(error);
        }
        let waiting = async {
            // A new map is reason enough to try at once.
            if !self.atlas.refresh(view, shards, self.deadline).await || self.count > 0 {
                let pause = (PAUSES[0] * 2_u32.pow(self.count.min(10))).min(PAUSES[1]);
                tokio::time::sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
            }
        };
        if tokio::time::timeout_at(self.deadline, waiting).await.is_err() || Instant::now() >= self.deadline {
            return Err(Error::Deadline(Box::new(error)));
        }
        self.count += 1;
        Ok(())
    }
}

impl Keys<'_> {
    fn on(&self, side: Side) -> Key<'_> {
        if side == Side::From { self.from } else { self.to }
    }
}
