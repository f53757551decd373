//! What has been asked and done, by whom and when.

use super::Store;
use crate::error::Result;
use nix::unistd::{Uid, User, gethostname};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use std::fmt;
use std::sync::LazyLock;

/// Records the [`Deed`] that is `$2`, if any, for the move named `$1`. A failure that keeps coming is recorded once.
pub(super) const RECORD: &str = include_str!("record.sql");

static WHO: LazyLock<String> = LazyLock::new(|| {
    let uid = Uid::effective();
    let user = User::from_uid(uid).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name);
    let user = std::env::var("SUDO_USER").map_or_else(|_| user.clone(), |real| format!("{real} as {user}"));
    format!("{user}@{}[{}]", gethostname().unwrap_or_default().display(), std::process::id())
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    Wish,
    Answer,
    Step,
    Verification,
    Steering,
    Failure,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deed {
    pub who: String,
    pub kind: Subject,
    /// In the tool's own words, with no data in them.
    pub text: String,
    pub detail: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// By the control database's clock.
    pub at: jiff::Timestamp,
    /// That of the control database's connection.
    pub role: String,
    #[serde(flatten)]
    pub deed: Deed,
}

impl Deed {
    pub fn new(kind: Subject, text: impl Into<String>) -> Self {
        Self { who: WHO.clone(), kind, text: text.into(), detail: None }
    }

    pub fn with_detail(self, detail: impl ToString) -> Self {
        // The server takes no NUL, which a hook's output may have.
        Self { detail: Some(detail.to_string().replace('\0', "")), ..self }
    }
}

impl Store {
    /// Does nothing for a move that has not started.
    pub async fn note(&self, deed: &Deed) -> Result<()> {
        let insert = async || -> Result<()> {
            sqlx::query(RECORD).bind(&self.name).bind(Json(deed)).execute(&mut *self.connection.lock().await).await?;
            Ok(())
        };
        match insert().await {
            Err(error) if error.is_undefined() && self.is_migrated().await? => self.migrate().await?,
            Err(error) if error.is_undefined() => return Ok(()),
            noted => return noted,
        }
        insert().await
    }

    /// The last events, oldest first.
    pub async fn history(&self, most: u32) -> Result<Vec<Event>> {
        let query = sqlx::query_scalar(
            "SELECT to_jsonb(e) FROM (SELECT * FROM reshard.event WHERE move = $1 ORDER BY id DESC LIMIT $2) e ORDER BY id",
        );
        let events = query.bind(&self.name).bind(i64::from(most)).fetch_all(&mut *self.connection.lock().await).await;
        match events.map_err(crate::error::Error::from) {
            Err(error) if error.is_undefined() => Ok(Vec::new()),
            events => Ok(events?.into_iter().map(|Json(event)| event).collect()),
        }
    }
}
