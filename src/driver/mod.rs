//! The one process that advances a move. A command becomes the driver if the seat is free, and
//! otherwise hands its wish to the one that has it.

pub mod footprint;
pub mod machine;
mod seat;
mod shift;
mod steps;
mod upkeep;

use crate::error::{Error, Kind, Result};
use crate::fleet::Fleet;
use crate::preflight;
use crate::state::{Answer, Record, Request, State, Store, Wish};
use std::time::Duration;
use tokio_util::sync::CancellationToken;

const POLL: Duration = Duration::from_millis(25);
const STANDBY_POLL: Duration = Duration::from_millis(500);

pub struct Granted {
    pub answer: Answer,
    /// This process ran the streams, so they stop with it.
    pub drove: bool,
}

/// Cancelling `stop` ends it at the next safe moment.
pub async fn grant(fleet: &Fleet, wish: Wish, stop: &CancellationToken) -> Result<Granted> {
    let store = match Store::connect(&fleet.plan).await {
        // Its address is wrong in a way that no retry mends, and nothing has been touched.
        Err(error) if error.kind == Kind::Blocked => return Err(Error::refused(error.message)),
        store => store?,
    };
    let request = Request { wish, cutover: fleet.plan.cutover };
    let (mut posted, mut told) = (None, false);
    loop {
        let seated = store.take_seat().await?;
        if let Some(id) = posted
            && let Some(answer) = store.collect(id, seated).await?
        {
            return Ok(Granted { answer: answer?, drove: false });
        }
        if seated || posted.is_none() {
            let record = store.load().await?;
            if let Some(answer) = settled(record.as_ref(), wish, &fleet.plan.name)? {
                return Ok(Granted { answer, drove: false });
            }
            if seated {
                return Ok(Granted {
                    answer: seat::drive(fleet, &store, record.is_none(), request, stop).await?,
                    drove: true,
                });
            }
            if record.is_some() && wish != Wish::Run {
                posted = Some(store.post(request).await?);
            }
        }
        if !std::mem::replace(&mut told, true) {
            tracing::info!(
                "{}",
                if wish == Wish::Run {
                    "another driver is running; standing by"
                } else {
                    "waiting for the running driver"
                }
            );
        }
        let pause = tokio::time::sleep(if posted.is_some() { POLL } else { STANDBY_POLL });
        stop.run_until_cancelled(pause).await.ok_or_else(interrupted)?;
    }
}

/// The answer, where it takes no driver to give it.
pub fn settled(record: Option<&Record>, wish: Wish, name: &str) -> Result<Option<Answer>> {
    let Some(Record { state, .. }) = record else {
        return match wish {
            Wish::Run | Wish::Reach(_) => Ok(None),
            _ => Err(Error::refused(format!("the move {name} has not started; run `reshard run` first"))),
        };
    };
    match machine::refusal(state, wish) {
        Some(refusal) => Err(Error::refused(refusal)),
        None => Ok(state.finished().then(|| Answer::of(state))),
    }
}

/// Runs preflight, and only then records the move.
async fn begin(fleet: &Fleet, store: &Store) -> Result<()> {
    let cleared = preflight::before_start(fleet, false).await?;
    cleared.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    store.migrate().await?;
    store.create(&cleared.layout, &State::new(cleared.epoch)).await
}

fn interrupted() -> Error {
    Error::failed("interrupted; run the same command to resume")
}
