//! An ordinary connection, with pinned settings and errors that name the shard.

use super::endpoint::{Endpoint, SslMode};
use super::tls;
use crate::error::{Context, Error, Result};
use serde::de::DeserializeOwned;
use std::time::Duration;
use tokio_postgres::types::{FromSqlOwned, ToSql};
use tokio_postgres::{Client, Config, Row, SimpleQueryMessage, config};
use tokio_util::task::AbortOnDropHandle;

/// Settings that decide how values are written as text. Every reader and writer must agree on them.
pub const VALUE_SETTINGS: [(&str, &str); 8] = [
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("xmloption", "content"),
    ("array_nulls", "on"),
];

/// `row_security=off` bypasses nothing: it turns silent filtering into an error.
const SESSION_SETTINGS: &str = r"-c statement_timeout=0 -c lock_timeout=0 -c idle_session_timeout=0
    -c idle_in_transaction_session_timeout=0 -c row_security=off -c synchronous_commit=on -c jit=off
    -c default_transaction_isolation=read\ committed -c standard_conforming_strings=on -c client_min_messages=error";

/// The setting exists from version 17, so it cannot go with the others at start-up.
pub const NO_TRANSACTION_TIMEOUT: &str = "SELECT set_config('transaction_timeout', '0', false) WHERE current_setting('transaction_timeout', true) IS NOT NULL";

pub(super) const KEEPALIVE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Cannot write, and prints every name with its schema.
    Read,
    /// Fires no triggers and passes the guards. It keeps the database's `search_path`, which the
    /// functions in constraints may rely on.
    Write,
}

pub(super) fn startup_options(endpoint: &Endpoint, access: Access) -> String {
    let values: String = VALUE_SETTINGS.iter().map(|(name, value)| format!(" -c {name}={value}")).collect();
    let access = match access {
        Access::Read => "-c search_path=pg_catalog -c default_transaction_read_only=on",
        Access::Write => "-c reshard.driver=on",
    };
    format!("{} {SESSION_SETTINGS}{values} {access}", endpoint.get("options").unwrap_or_default())
}

pub type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Dropping it closes the socket at once, which rolls back whatever was open.
pub struct Session {
    client: Client,
    place: String,
    _connection: AbortOnDropHandle<()>,
}

impl Session {
    /// `place` stands in front of every error, such as "shard s0".
    pub async fn connect(endpoint: &Endpoint, place: String, application: &str, access: Access) -> Result<Self> {
        let mut config = Config::new();
        config
            .host(&endpoint.host)
            .port(endpoint.port)
            .user(&endpoint.user)
            .dbname(&endpoint.dbname)
            .application_name(application)
            .options(startup_options(endpoint, access))
            .keepalives_idle(KEEPALIVE)
            .keepalives_interval(KEEPALIVE)
            .ssl_mode(match endpoint.sslmode {
                SslMode::Disable => config::SslMode::Disable,
                SslMode::Prefer => config::SslMode::Prefer,
                _ => config::SslMode::Require,
            });
        if let Some(password) = endpoint.get("password") {
            config.password(password);
        }
        let connecting = async { Ok(config.connect(tls::connector(endpoint)?).await?) };
        let (client, connection) = endpoint.in_time(connecting).await.context(&place)?;
        // Every call on the client reports a broken connection, so its own error adds nothing.
        let _connection = AbortOnDropHandle::new(tokio::spawn(async move { drop(connection.await) }));
        let session = Self { client, place, _connection };
        // Managed services accept the role only after start-up.
        let role = if access == Access::Write { "SET session_replication_role = replica" } else { "" };
        session.batch(&format!("{NO_TRANSACTION_TIMEOUT}; {role}")).await?;
        Ok(session)
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn place(&self) -> &str {
        &self.place
    }

    /// Runs statements in one round trip. Without `BEGIN` they are one transaction.
    pub async fn batch(&self, sql: &str) -> Result<()> {
        self.client.batch_execute(sql).await.context(&self.place)
    }

    /// Like [`Self::batch`], and returns the first column of every row, as text.
    pub async fn texts(&self, sql: &str) -> Result<Vec<Option<String>>> {
        let messages = self.client.simple_query(sql).await.context(&self.place)?;
        let first = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).map(str::to_owned)),
            _ => None,
        };
        Ok(messages.into_iter().filter_map(first).collect())
    }

    /// The last value of [`Self::texts`].
    pub async fn text(&self, sql: &str) -> Result<String> {
        let last = self.texts(sql).await?.pop().flatten();
        last.ok_or_else(|| Error::failed(format!("{}: a query gave no value", self.place)))
    }

    pub async fn execute(&self, sql: &str, params: Params<'_>) -> Result<u64> {
        self.client.execute(sql, params).await.context(&self.place)
    }

    pub async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        self.client.query(sql, params).await.context(&self.place)
    }

    pub async fn value<T: FromSqlOwned>(&self, sql: &str, params: Params<'_>) -> Result<T> {
        self.client.query_one_scalar(sql, params).await.context(&self.place)
    }

    /// Runs a query whose one value is JSON.
    pub async fn json<T: DeserializeOwned>(&self, sql: &str) -> Result<T> {
        serde_json::from_str(&self.text(sql).await?).context(&self.place)
    }
}

impl Endpoint {
    pub async fn in_time<T>(&self, connecting: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| Err(Error::failed(format!("no answer in {} s", self.connect_timeout.as_secs())));
        let result = tokio::time::timeout(self.connect_timeout, connecting).await.unwrap_or_else(late);
        result.context(format_args!("cannot connect to {}:{}/{} as {}", self.host, self.port, self.dbname, self.user))
    }
}
