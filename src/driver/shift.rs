//! One term of a driver: its hold on the shards, its streams, and the running of single steps.

use super::machine::{self, Outcome, Step};
use super::steps;
use crate::cutover::{self, Fence};
use crate::error::{Error, Kind, Result};
use crate::fleet::{Claim, Fleet, Move};
use crate::placement::Side;
use crate::plan::Cutover;
use crate::preflight;
use crate::state::{Answer, Stage, State, Store};
use crate::stream::Streams;
use std::sync::Arc;

/// After a step has failed or been cut short, a shift is of no more use: the next term starts clean.
pub struct Shift<'a> {
    store: &'a Store,
    mv: Arc<Move>,
    streams: Streams,
    pub state: State,
    /// Held from the end of [`Step::Fence`] to [`Step::Publish`].
    fence: Option<Fence>,
}

/// What the steps taken for one wish have to tell.
#[derive(Default)]
pub struct Log {
    pub done: Vec<Step>,
    pause_ms: Option<f64>,
    verification: Option<serde_json::Value>,
}

impl Log {
    pub fn answer(self, state: &State) -> Answer {
        Answer { phase: state.phase(), epoch: state.epoch, pause_ms: self.pause_ms, verification: self.verification }
    }
}

impl<'a> Shift<'a> {
    /// Only the holder of the seat writes the record, so it is final before the shards are fenced.
    pub async fn start(fleet: &Fleet, store: &'a Store, aborting: bool) -> Result<Self> {
        let term = store.next_term().await?;
        let record = store.load().await?.ok_or_else(|| Error::blocked("the move is gone from the control database"))?;
        let claim = match record.state.stage {
            Stage::Preparing if aborting => Claim::Finish,
            Stage::Preparing => Claim::Start,
            _ if record.state.streams() => Claim::Resume,
            _ => Claim::Finish,
        };
        let mv = Arc::new(Move::claim(fleet, &record.id, term, record.layout, claim).await?);
        Ok(Self { store, streams: Streams::new(mv.clone()), mv, state: record.state, fence: None })
    }

    /// Keeps the streams running, until one fails.
    pub async fn stream(&mut self) -> Error {
        self.mv.progress.begin("streaming");
        match self.open_streams().await {
            Ok(()) => self.streams.watch().await,
            Err(error) => error,
        }
    }

    async fn open_streams(&mut self) -> Result<()> {
        let topology = self.mv.topology();
        let mut shards = topology.sources(Side::From);
        shards.extend(topology.sources(Side::To).into_iter().filter(|_| self.state.armed));
        shards.sort();
        shards.dedup();
        self.streams.open(&shards, self.state.writes()).await
    }

    async fn record(&mut self, state: State) -> Result<()> {
        if state != self.state {
            self.store.save(&state).await?;
            self.streams.set_writes(state.writes());
        }
        if state.phase() != std::mem::replace(&mut self.state, state).phase() && self.fence.is_none() {
            tracing::info!("phase {}", self.state.phase());
        }
        Ok(())
    }

    pub async fn run(&mut self, step: Step, limits: Cutover, wanted: &dyn Fn() -> bool, log: &mut Log) -> Result<()> {
        match step {
            Step::Prepare | Step::Publish => {}
            Step::Complete { .. } | Step::Abort => self.streams = Streams::new(self.mv.clone()),
            _ => self.open_streams().await?,
        }
        self.mv.progress.begin(activity(step));
        self.record(machine::before(&self.state, step)).await?;
        let Self { mv, streams, state, fence, .. } = self;
        let outcome = match step {
            // These must end by themselves, with the gates in order; they notice a failed stream.
            Step::Fence | Step::Publish => perform(step, mv, streams, state, fence, limits, wanted, log).await,
            _ => tokio::select! {
                outcome = perform(step, mv, streams, state, fence, limits, wanted, log) => outcome,
                fault = streams.watch() => Err(fault),
            },
        };
        let (outcome, result) = match outcome {
            Err(error) if error.kind == Kind::Differs => (Outcome::Differs, Err(error)),
            outcome => (outcome?, Ok(())),
        };
        self.record(machine::after(&self.state, step, outcome)).await?;
        log.done.push(step);
        result
    }
}

#[expect(clippy::too_many_arguments, reason = "the parts of a shift, borrowed apart")]
async fn perform(
    step: Step,
    mv: &Arc<Move>,
    streams: &Streams,
    state: &State,
    fence: &mut Option<Fence>,
    limits: Cutover,
    wanted: &dyn Fn() -> bool,
    log: &mut Log,
) -> Result<Outcome> {
    let writes = state.writes();
    match step {
        Step::Prepare => steps::prepare(mv, state).await?,
        Step::Copy => steps::copy(mv, streams).await?,
        Step::Finish => steps::finish(mv, streams).await?,
        Step::CatchUp | Step::MoveReads(Side::To) => streams.catch_up(&mv.topology().sources(writes)).await?,
        Step::MoveReads(Side::From) => {}
        Step::Verify { repair } => {
            let (verification, report) = steps::verify(mv, streams, writes, repair).await?;
            log.verification = Some(serde_json::json!(report));
            return Ok(Outcome::Verified(verification));
        }
        Step::Arm => steps::arm(mv).await?,
        Step::Fence => {
            if writes == Side::From {
                preflight::links_still_local(mv, &mv.layout).await?;
            }
            *fence = cutover::fence(mv, streams, state, limits, wanted).await?;
            if fence.is_none() {
                tracing::warn!("a table or a guard has changed since the verification, so that is done again");
                return Ok(Outcome::Void);
            }
        }
        Step::Publish => match fence.take() {
            Some(fence) => {
                let pause = fence.open(mv, state).await?;
                tracing::info!("phase {}: `[{writes}]` owns writes, after a pause of {pause:.1?}", state.phase());
                log.pause_ms = Some(pause.as_micros() as f64 / 1000.0);
            }
            None => steps::publish(mv, state).await?,
        },
        Step::Align => steps::align(mv, streams, writes).await?,
        Step::Complete { keep_rows } => steps::complete(mv, keep_rows).await?,
        Step::Abort => steps::abort(mv, state, state.stage == Stage::Aborting { copied: true }).await?,
    }
    Ok(Outcome::Done)
}

fn activity(step: Step) -> &'static str {
    match step {
        Step::Prepare => "preparing",
        Step::Copy => "copying",
        Step::Finish | Step::CatchUp => "catching up",
        Step::Verify { .. } | Step::Align => "verifying",
        Step::Arm | Step::MoveReads(_) | Step::Fence | Step::Publish => "switching",
        Step::Complete { .. } => "completing",
        Step::Abort => "aborting",
    }
}
