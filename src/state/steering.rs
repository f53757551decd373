//! What `pause`, `resume` and `throttle` have set. It outlasts the driver.

use super::{Deed, Store, Subject};
use crate::error::Result;
use crate::plan::Rates;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Steering {
    pub paused: bool,
    pub throttle: Option<Override>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Override {
    pub rates: Rates,
    /// What the plan said when they were set.
    pub planned: Rates,
    pub at: Timestamp,
}

impl Steering {
    /// The rates for a process that read its plan at `began`. A plan that was edited since `throttle` has the last word.
    pub fn rates(&self, planned: &Rates, began: Timestamp) -> Rates {
        self.throttle.as_ref().filter(|set| set.planned == *planned || set.at > began).map_or(*planned, |set| set.rates)
    }
}

impl Store {
    pub async fn steering(&self) -> Result<Steering> {
        if !self.is_migrated().await? {
            return Ok(Steering::default());
        }
        let query = sqlx::query_scalar("SELECT steering FROM reshard.move WHERE name = $1").bind(&self.name);
        Ok(query
            .fetch_optional(&mut *self.connection.lock().await)
            .await?
            .map(|Json(steering)| steering)
            .unwrap_or_default())
    }

    /// Sets the fields that `change` has.
    pub async fn steer(&self, change: serde_json::Value, words: &str) -> Result<()> {
        self.note(&Deed::new(Subject::Steering, words)).await?;
        let query = sqlx::query("UPDATE reshard.move SET steering = steering || $2 WHERE name = $1");
        query.bind(&self.name).bind(change).execute(&mut *self.connection.lock().await).await?;
        Ok(())
    }
}
