//! What commands ask of the driver, and its answers.

use super::bell::CHANNEL;
use super::{Phase, State, Store};
use crate::error::Result;
use crate::fleet::LOCK_CLASS;
use crate::plan::Cutover;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use std::fmt;

/// With a wish's id, the lock that its command holds for as long as it lives.
const WISH_CLASS: i32 = LOCK_CLASS + 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Goal {
    CaughtUp,
    Verified,
    ReadsSwitched,
    WritesSwitched,
    Completed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Wish {
    /// `run` with no goal: as far as `verified`, and then stream.
    Run,
    Reach(Goal),
    Verify {
        repair: bool,
    },
    SwitchReads,
    SwitchWrites,
    Rehearse,
    Rollback,
    Complete {
        keep_rows: bool,
        force: bool,
    },
    Abort {
        force: bool,
    },
}

impl Wish {
    /// Whether it takes reads or writes away from `[from]`, or ends the way back.
    pub fn leaves_from(self) -> bool {
        matches!(self, Self::SwitchReads | Self::SwitchWrites | Self::Complete { .. })
            || matches!(self, Self::Reach(goal) if goal >= Goal::ReadsSwitched)
    }

    /// Whether it may run the hooks.
    pub fn switches_writes(self) -> bool {
        matches!(
            self,
            Self::SwitchWrites | Self::Rehearse | Self::Rollback | Self::Reach(Goal::WritesSwitched | Goal::Completed)
        )
    }
}

/// As it is typed.
impl fmt::Display for Wish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flag = |set: bool, flag: &'static str| if set { flag } else { "" };
        match *self {
            Self::Run => f.write_str("run"),
            Self::Reach(goal) => f.write_str("run --until ").and_then(|()| goal.serialize(f)),
            Self::Verify { repair } => write!(f, "verify{}", flag(repair, " --repair")),
            Self::SwitchReads => f.write_str("switch reads"),
            Self::SwitchWrites => f.write_str("switch writes"),
            Self::Rehearse => f.write_str("switch writes --rehearse"),
            Self::Rollback => f.write_str("rollback"),
            Self::Complete { keep_rows, force } => {
                write!(f, "complete{}{}", flag(keep_rows, " --keep-rows"), flag(force, " --force"))
            }
            Self::Abort { force } => write!(f, "abort{}", flag(force, " --force")),
        }
    }
}

/// A wish, with the limits of the plan as its command read it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub wish: Wish,
    pub cutover: Cutover,
    /// The [digest](crate::plan::Hooks::digest) of its hooks.
    pub hooks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Posted {
    pub id: i32,
    pub request: Request,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub phase: Phase,
    pub epoch: i64,
    /// How long writes of moving keys were held up, if they were switched.
    pub pause_ms: Option<f64>,
    /// The report of the verification, if there was one.
    pub verification: Option<serde_json::Value>,
}

impl Answer {
    pub fn of(state: &State) -> Self {
        Self { phase: state.phase(), epoch: state.epoch, pause_ms: None, verification: None }
    }
}

impl Store {
    pub async fn post(&self, request: Request) -> Result<i32> {
        let query = sqlx::query_scalar(
            "WITH wish AS (INSERT INTO reshard.wish (move, request) VALUES ($1, $2) RETURNING id)
             SELECT id FROM wish, pg_advisory_lock($3, id), pg_notify($4, '')",
        );
        Ok(query
            .bind(&self.name)
            .bind(Json(request))
            .bind(WISH_CLASS)
            .bind(CHANNEL)
            .fetch_one(&mut *self.connection.lock().await)
            .await?)
    }

    /// The unanswered wishes whose commands are still alive, oldest first.
    pub async fn wishes(&self) -> Result<Vec<Posted>> {
        let query = sqlx::query_as(
            "SELECT id, request FROM reshard.wish
             WHERE CASE WHEN move = $1 AND answer IS NULL THEN NOT pg_try_advisory_xact_lock_shared($2, id) END ORDER BY id",
        );
        let rows = query.bind(&self.name).bind(WISH_CLASS).fetch_all(&mut *self.connection.lock().await).await?;
        Ok(rows.into_iter().map(|(id, Json(request))| Posted { id, request }).collect())
    }

    pub async fn answer(&self, id: i32, answer: &Result<Answer>) -> Result<()> {
        let query = sqlx::query("UPDATE reshard.wish SET answer = $2 WHERE id = $1 RETURNING pg_notify($3, '')");
        query.bind(id).bind(Json(answer)).bind(CHANNEL).execute(&mut *self.connection.lock().await).await?;
        Ok(())
    }

    /// Takes the answer to a wish of our own, once there is one. With `withdraw`, takes the wish back if not.
    pub async fn collect(&self, id: i32, withdraw: bool) -> Result<Option<Result<Answer>>> {
        let query = sqlx::query_scalar(
            "DELETE FROM reshard.wish WHERE id = $1 AND (answer IS NOT NULL OR $2) RETURNING answer",
        );
        let answer: Option<Option<Json<_>>> =
            query.bind(id).bind(withdraw).fetch_optional(&mut *self.connection.lock().await).await?;
        Ok(answer.flatten().map(|answer| answer.0))
    }
}
