//! The connections to one shard, and transactions on them.

use super::Error;
use super::error::is_lost;
use crate::pg::{Access, Carrier, Endpoint};
use deadpool::managed::{self, Metrics, Object, PoolError, RecycleError, RecycleResult};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::time::Instant;
use tokio_postgres::{Client, SimpleQueryMessage};

/// The function is made in the transaction that publishes a shard's first map, and dropped with the last.
pub const HAS_MAP: &str =
    "SELECT EXISTS (SELECT FROM pg_catalog.pg_proc JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
    WHERE proname = 'seen' AND nspname = 'reshard')";

pub async fn connect(endpoint: &Endpoint, notified: impl Fn() + Send + 'static) -> Result<(Client, Carrier), Error> {
    let application = std::env::var("PGAPPNAME").unwrap_or_else(|_| "reshard-router".to_owned());
    Ok(endpoint.log_in(&application, Access::Application).await?.into_client(notified).await?)
}

struct Connector(Endpoint);

impl managed::Manager for Connector {
    type Type = (Arc<Client>, Carrier);
    type Error = Error;

    async fn create(&self) -> Result<Self::Type, Error> {
        connect(&self.0, || ()).await.map(|(client, carrier)| (Arc::new(client), carrier))
    }

    async fn recycle(&self, (client, _): &mut Self::Type, _: &Metrics) -> RecycleResult<Error> {
        // A caller that has kept the client must not reach into the next one's transaction.
        if client.is_closed() || Arc::strong_count(client) > 1 { Err(RecycleError::message("unfit")) } else { Ok(()) }
    }
}

pub struct Pool {
    name: String,
    connections: managed::Pool<Connector>,
    /// As last seen. With none, the shard holds only its own rows.
    has_map: AtomicBool,
}

/// Dropping it closes its connection, which rolls it back.
pub struct Transaction {
    connection: Option<Object<Connector>>,
    has_map: bool,
}

impl Pool {
    pub fn new(name: &str, endpoint: Endpoint, size: usize) -> Self {
        let connections =
            managed::Pool::builder(Connector(endpoint)).max_size(size).build().expect("it sets no timeouts");
        Self { name: name.to_owned(), connections, has_map: AtomicBool::new(true) }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.connections.manager().0
    }

    /// `confirm` is a query that must give true where the shard has a map. It shares a round trip with `begin`.
    pub async fn begin(&self, begin: &str, confirm: &str, deadline: Instant) -> Result<Transaction, Error> {
        let unavailable = |why: &str| Error::Unavailable(format!("shard {} {why}", self.name));
        let connection = match tokio::time::timeout_at(deadline, self.connections.get()).await {
            Ok(Ok(connection)) => connection,
            Ok(Err(PoolError::Backend(error))) => return Err(error),
            _ => return Err(unavailable("has no connection free")),
        };
        let mut transaction =
            Transaction { connection: Some(connection), has_map: self.has_map.load(Ordering::Relaxed) };
        for _ in 0..2 {
            let (client, had_map) = (transaction.client(), transaction.has_map);
            let error = match is_true(client, &format!("{begin}; {}", if had_map { confirm } else { HAS_MAP }))
                .await
                .map_err(Error::from)
            {
                Ok(answer) if answer == had_map => return Ok(transaction),
                Ok(_) if had_map => return transaction.end(Err(unavailable("has another map"))).await,
                Ok(_) => None,
                Err(error) if error.is_passing() => return transaction.end(Err(error)).await,
                // Functions that are not there, or are being dropped, fail in many ways.
                Err(error) => Some(error),
            };
            transaction.has_map = is_true(client, &format!("ROLLBACK; {HAS_MAP}")).await?;
            self.has_map.store(transaction.has_map, Ordering::Relaxed);
            if let Some(error) = error.filter(|_| transaction.has_map) {
                // It has a map, and no function for these keys: a move may just have begun or ended.
                return transaction.end(Err(unavailable(&format!("says: {error}")))).await;
            }
        }
        Err(unavailable("is getting or losing its map"))
    }
}

pub async fn is_true(client: &Client, statements: &str) -> Result<bool, tokio_postgres::Error> {
    let is_true =
        |message: &SimpleQueryMessage| matches!(message, SimpleQueryMessage::Row(row) if row.get(0) == Some("t"));
    Ok(client.simple_query(statements).await?.iter().any(is_true))
}

impl Transaction {
    pub fn client(&self) -> &Arc<Client> {
        &self.connection.as_ref().expect("it has not ended").0
    }

    pub fn has_map(&self) -> bool {
        self.has_map
    }

    /// Commits after a success, and rolls back after an error.
    pub async fn end<T>(mut self, mut outcome: Result<T, Error>) -> Result<T, Error> {
        if outcome.is_ok() {
            // After an error that the work passed over, COMMIT alone would roll back and report success.
            match self.client().batch_execute("SELECT; COMMIT").await {
                Err(error) if is_lost(&error) => return Err(Error::CommitUnknown(error)),
                Err(error) => outcome = Err(error.into()),
                Ok(()) => {}
            }
        }
        if outcome.is_ok() || self.client().batch_execute("ROLLBACK").await.is_ok() {
            self.connection = None;
        }
        outcome
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.connection.take().map(Object::take);
    }
}
