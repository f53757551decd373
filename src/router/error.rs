//! What a router's calls can fail with.

use std::fmt;
use tokio_postgres::error::SqlState;

#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The transaction was rolled back.
    Database(tokio_postgres::Error),
    /// For `work` to end its transaction with. It was rolled back.
    Application(Box<dyn std::error::Error + Send + Sync>),
    /// The connection was lost during the commit, which may or may not have taken effect.
    CommitUnknown(tokio_postgres::Error),
    /// No try succeeded in time, and none took effect. This is the last one's error.
    Deadline(Box<Self>),
    /// A shard could not be reached, or does not have the key any more.
    Unavailable(String),
    /// An address, a login or a key is wrong, or there is no map.
    Setup(String),
}

impl Error {
    /// Whether another try may succeed, and is safe.
    pub(super) fn is_passing(&self) -> bool {
        match self {
            Self::Unavailable(_) => true,
            Self::Database(error) => {
                error.code().is_some_and(|code| code.code() == "RS001" || *code == SqlState::T_R_SERIALIZATION_FAILURE)
                    || is_lost(error)
            }
            _ => false,
        }
    }
}

pub(super) fn is_lost(error: &tokio_postgres::Error) -> bool {
    crate::error::Error::of_client(error).cause == crate::error::Cause::Connection
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Database(error) => crate::error::Error::of_client(error).fmt(f),
            Self::Application(error) => error.fmt(f),
            Self::CommitUnknown(error) => {
                write!(f, "it is not known whether the commit took effect: {}", crate::error::Error::of_client(error))
            }
            Self::Deadline(last) => write!(f, "gave up at the deadline: {last}"),
            Self::Unavailable(message) | Self::Setup(message) => f.write_str(message),
        }
    }
}

impl std::error::Error for Error {}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Database(error)
    }
}

impl From<crate::error::Error> for Error {
    fn from(error: crate::error::Error) -> Self {
        match error.cause {
            crate::error::Cause::Connection => Self::Unavailable(error.message),
            _ => Self::Setup(error.message),
        }
    }
}
