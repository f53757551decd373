//! Talking to PostgreSQL: connections, quoting, COPY framing, replication and pgoutput.

mod conninfo;
pub mod copy;
mod endpoint;
mod handover;
mod login;
pub mod pgoutput;
pub mod programs;
pub mod replication;
mod session;
pub mod sql;
mod tls;
mod wire;

pub use conninfo::redirected;
pub use endpoint::Endpoint;
pub use handover::Carrier;
pub use login::{Access, Login, VALUE_SETTINGS};
pub use session::Session;

use crate::error::Error;
use std::fmt;
use std::str::FromStr;

/// From 1970, where Unix counts from, to 2000, where PostgreSQL does.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

/// A connection can go dead with no word from either end.
pub async fn in_time<T>(place: &str, request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    const SILENCE: std::time::Duration = std::time::Duration::from_secs(20);
    let late = |_| Error::passing(format!("{place}: no answer in {} s", SILENCE.as_secs()));
    tokio::time::timeout(SILENCE, request).await.map_err(late)?
}

/// A position in a server's log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lsn(pub u64);

impl Lsn {
    pub const MAX: Self = Self(u64::MAX);
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        tokio_postgres::types::PgLsn::from(self.0).fmt(f)
    }
}

impl FromStr for Lsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed = text.parse::<tokio_postgres::types::PgLsn>();
        parsed.map(|lsn| Self(lsn.into())).map_err(|_| Error::failed(format!("`{text}` is not a log position")))
    }
}
