//! `reshard pause`, `resume` and `throttle`.

use super::report::Output;
use crate::driver;
use crate::error::{Error, Result};
use crate::fleet::Fleet;
use crate::plan::{Rate, Rates, parse_rate};
use crate::state::{Override, Record, Store};
use clap::Args;
use serde_json::json;

#[derive(Args)]
pub struct Limits {
    /// Read from each shard, such as 20MB/s, or off. With no rate at all, the plan's apply again
    #[arg(value_name = "RATE", value_parser = given)]
    copy: Option<Given>,
    /// Written to each shard
    #[arg(long, value_name = "RATE", value_parser = given)]
    per_target: Option<Given>,
    /// Read from all shards together
    #[arg(long, value_name = "RATE", value_parser = given)]
    total: Option<Given>,
}

#[derive(Clone, Copy)]
struct Given(Rate);

fn given(text: &str) -> Result<Given, &'static str> {
    parse_rate(text).map(Given)
}

async fn under_way(fleet: &Fleet) -> Result<(Store, Record)> {
    let store = Store::connect(&fleet.plan).await?;
    let record = store.load().await?.ok_or_else(|| driver::not_started(&fleet.plan.name))?;
    if record.state.finished() && !record.state.leftovers {
        return Err(Error::refused(format!(
            "the move is in phase {}, and has no work left to steer",
            record.state.phase()
        )));
    }
    Ok((store, record))
}

pub async fn pause(fleet: &Fleet, paused: bool) -> Result<Output> {
    under_way(fleet).await?.0.steer(json!({ "paused": paused }), if paused { "pause" } else { "resume" }).await?;
    let text = match paused {
        true => {
            "Copying, verifying and cleanup are paused until `reshard resume`. The stream goes on, so that no WAL piles up."
        }
        false => "Copying, verifying and cleanup go on.",
    };
    Ok(Output { text: text.to_owned(), fields: json!({ "paused": paused }) })
}

pub async fn throttle(fleet: &Fleet, limits: &Limits) -> Result<Output> {
    let ((store, record), planned) = (under_way(fleet).await?, fleet.plan.throttle.rates);
    let now = match limits.copy.or(limits.per_target).or(limits.total) {
        Some(_) => record.steering.rates(&planned, fleet.began),
        None => planned,
    };
    let or = |given: Option<Given>, rate| given.map_or(rate, |given| given.0);
    let rates = Rates {
        copy: or(limits.copy, now.copy),
        per_target: or(limits.per_target, now.per_target),
        total: or(limits.total, now.total),
    };
    let change = json!({ "throttle": Override { rates, planned, at: jiff::Timestamp::now() } });
    store.steer(change, &format!("throttle {rates}")).await?;
    Ok(Output { text: format!("The throttle is {rates}."), fields: json!({ "throttle": rates }) })
}
