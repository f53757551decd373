//! The one error type. Its kind is the exit code.

use serde::{Deserialize, Serialize};
use std::fmt;
use tokio_postgres::error::SqlState;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Running the command again resumes.
    Failed = 1,
    /// The command line or the plan file is wrong.
    Usage = 2,
    /// Preflight or the move's phase said no, and nothing was changed.
    Refused = 3,
    /// Checksums differ.
    Differs = 4,
    /// Running the command again will not help until a person acts.
    Blocked = 5,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    sqlstate: Option<String>,
    /// What `--json` prints beside the message: the findings, or the rows that differ.
    pub report: Option<serde_json::Value>,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), sqlstate: None, report: None }
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Kind::Failed, message)
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(Kind::Usage, message)
    }

    pub fn refused(message: impl Into<String>) -> Self {
        Self::new(Kind::Refused, message)
    }

    pub fn blocked(message: impl Into<String>) -> Self {
        Self::new(Kind::Blocked, message)
    }

    pub fn with_report(mut self, report: &impl Serialize) -> Self {
        self.report = Some(serde_json::json!(report));
        self
    }

    /// An error that a server sent. Bad data, broken constraints, missing objects and missing
    /// privileges do not go away by themselves; all else may.
    pub fn server(sqlstate: &str, message: &str, detail: Option<&str>) -> Self {
        let lasting = ["0A", "22", "23", "42"].iter().any(|class| sqlstate.starts_with(class));
        // Other details may quote a whole row; these name only a key or an object.
        let detail = detail.filter(|_| ["23503", "23505", "23P01", "2BP01"].contains(&sqlstate));
        Self {
            kind: if lasting { Kind::Blocked } else { Kind::Failed },
            message: detail.map_or(message.to_owned(), |detail| format!("{message}: {detail}")),
            sqlstate: Some(sqlstate.to_owned()),
            report: None,
        }
    }

    pub fn is(&self, state: &SqlState) -> bool {
        self.sqlstate.as_deref() == Some(state.code())
    }

    /// A table, column or other object is not there.
    pub fn is_undefined(&self) -> bool {
        [SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_COLUMN, SqlState::UNDEFINED_OBJECT]
            .iter()
            .any(|state| self.is(state))
    }

    /// A lock was not to be had in time.
    pub fn is_contention(&self) -> bool {
        self.is(&SqlState::LOCK_NOT_AVAILABLE) || self.is(&SqlState::T_R_DEADLOCK_DETECTED)
    }

    /// Two rows claim one unique value.
    pub fn is_collision(&self) -> bool {
        self.is(&SqlState::UNIQUE_VIOLATION) || self.is(&SqlState::EXCLUSION_VIOLATION)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        match (error.as_db_error(), std::error::Error::source(&error)) {
            (Some(db), _) => Self::server(db.code().code(), db.message(), db.detail()),
            (None, Some(cause)) => Self::failed(format!("{error}: {cause}")),
            (None, None) => Self::failed(error.to_string()),
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let error = match error.as_database_error() {
            Some(db) => Self::server(&db.code().unwrap_or_default(), db.message(), None),
            None => Self::failed(error.to_string()),
        };
        Self { message: format!("control database: {error}"), ..error }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::failed(error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::failed(format!("unreadable JSON: {error}"))
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::failed(error.to_string())
    }
}

pub trait Context<T> {
    /// Puts the place or the work that failed in front of the message.
    fn context(self, what: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl fmt::Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            Error { message: format!("{what}: {error}"), ..error }
        })
    }
}
