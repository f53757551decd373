//! One term of a driver: its hold on the shards, its streams, and the running of single steps.

use super::machine::{self, Outcome, Step};
use super::{steps, upkeep};
use crate::cutover::{self, Fence};
use crate::error::{Error, Kind, Result};
use crate::fleet::{Claim, Fleet, Move};
use crate::placement::Side;
use crate::plan::Cutover;
use crate::preflight;
use crate::schema::known::{self, Standing};
use crate::state::{Answer, Stage, State, Store, Upkeep};
use crate::stream::Streams;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The least time between two looks at the shards' tables. Where a look is slow, they are further apart.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Not every remedy shows in the catalog.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// How often the tables may change under one wish before it is given up.
const MOST_VOIDS: u32 = 20;

/// After a step has failed or been cut short, a shift is of no more use: the next term starts clean.
pub struct Shift<'a> {
    store: &'a Store,
    mv: Arc<Move>,
    streams: Streams,
    pub state: State,
    /// Its layout or its streams are out of date.
    pub spent: bool,
}

/// One wish, as its steps see it, and what they have to tell.
pub struct Errand {
    limits: Cutover,
    pub done: Vec<Step>,
    voids: u32,
    /// Held from the end of [`Step::Fence`] to [`Step::Publish`].
    fence: Option<Fence>,
    pause_ms: Option<f64>,
    verification: Option<serde_json::Value>,
}

impl Errand {
    pub fn new(limits: Cutover) -> Self {
        Self { limits, done: Vec::new(), voids: 0, fence: None, pause_ms: None, verification: None }
    }

    pub fn answer(self, state: &State) -> Answer {
        Answer { pause_ms: self.pause_ms, verification: self.verification, ..Answer::of(state) }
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
        Ok(Self { store, streams: Streams::new(mv.clone()), mv, state: record.state, spent: false })
    }

    pub async fn open_streams(&mut self) -> Result<()> {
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
        // A switch tells of itself once the pause is over.
        if state.phase() != self.state.phase() && state.writes() == self.state.writes() {
            tracing::info!("phase {}", state.phase());
        }
        self.state = state;
        Ok(())
    }

    /// `wanted` says whether anyone still waits for the wish.
    pub async fn run(&mut self, step: Step, errand: &mut Errand, wanted: &dyn Fn() -> bool) -> Result<()> {
        match step {
            Step::Prepare | Step::Publish => {}
            Step::Complete { .. } | Step::Abort => self.streams = Streams::new(self.mv.clone()),
            _ => self.open_streams().await?,
        }
        self.mv.progress.begin(activity(step));
        self.record(machine::before(&self.state, step)).await?;
        let outcome = match step {
            // These must end by themselves, with the gates in order; they notice a failed stream.
            Step::Fence | Step::Publish => self.perform(step, errand, wanted).await,
            _ => tokio::select! {
                outcome = self.perform(step, errand, wanted) => outcome,
                fault = self.streams.watch() => return Err(fault),
            },
        };
        let reads_tables = matches!(
            step,
            Step::Copy | Step::Finish | Step::Verify { .. } | Step::Recopy | Step::Reverify | Step::Align
        );
        let (outcome, result) = match outcome {
            Ok(outcome) => (outcome, Ok(())),
            Err(error)
                if reads_tables
                    && error.kind != Kind::Failed
                    && known::standing(&self.mv).await?.0 == Standing::Changed =>
            {
                self.spent = true;
                (Outcome::Void, Ok(()))
            }
            Err(error) if error.kind == Kind::Differs => (Outcome::Differs, Err(error)),
            Err(error) => return Err(error),
        };
        self.spent |= matches!((step, &outcome), (Step::Adapt | Step::Reset, Outcome::Done));
        match outcome {
            Outcome::Void => errand.voids += 1,
            _ => errand.done.push(step),
        }
        self.record(machine::after(&self.state, step, outcome)).await?;
        if errand.voids > MOST_VOIDS {
            return Err(Error::blocked(
                "the shards' tables keep changing; hold schema changes back, and run the command again",
            ));
        }
        result
    }

    async fn perform(&self, step: Step, errand: &mut Errand, wanted: &dyn Fn() -> bool) -> Result<Outcome> {
        let Self { mv, streams, state, store, .. } = self;
        let writes = state.writes();
        let unless_changed =
            async |outcome| Ok(if known::standing(mv).await?.0 == Standing::Changed { Outcome::Void } else { outcome });
        match step {
            Step::Prepare => steps::prepare(mv, state).await?,
            Step::Copy if !steps::copy(mv, streams).await? => return Ok(Outcome::Void),
            Step::Copy | Step::MoveReads(Side::From) => {}
            Step::Finish => steps::finish(mv, streams).await?,
            Step::CatchUp | Step::MoveReads(Side::To) => {
                streams.catch_up(&mv.topology().sources(writes)).await?;
                return unless_changed(Outcome::Done).await;
            }
            Step::Verify { .. } | Step::Reverify => {
                if unless_changed(Outcome::Done).await? == Outcome::Void {
                    return Ok(Outcome::Void);
                }
                let report = steps::verify(mv, streams, writes, step).await?;
                errand.verification = Some(serde_json::json!(report)).filter(|_| step != Step::Reverify);
                return Ok(Outcome::Verified(jiff::Timestamp::now()));
            }
            Step::Adapt if !upkeep::adapt(mv, streams, store, state).await? => return Ok(Outcome::Unchanged),
            Step::Adapt => {}
            Step::Reset => upkeep::reset(mv, state).await?,
            Step::Recopy => upkeep::recopy(mv, streams, writes).await?,
            Step::Arm => steps::arm(mv).await?,
            Step::Fence => {
                if writes == Side::From && unless_changed(Outcome::Done).await? == Outcome::Done {
                    preflight::Survey::under_way(mv, &mv.layout, state).await?.links_still_local().await?;
                }
                errand.fence = cutover::fence(mv, streams, state, errand.limits, wanted).await?;
                return Ok(if errand.fence.is_some() { Outcome::Done } else { Outcome::Void });
            }
            Step::Publish => match errand.fence.take() {
                Some(fence) => {
                    let pause = fence.open(mv, state).await?;
                    tracing::info!("phase {}: `[{writes}]` owns writes, after a pause of {pause:.1?}", state.phase());
                    errand.pause_ms = Some(pause.as_micros() as f64 / 1000.0);
                }
                None => steps::publish(mv, state).await?,
            },
            Step::Align => steps::align(mv, streams, writes).await?,
            Step::Complete { keep_rows } => steps::complete(mv, keep_rows).await?,
            Step::Abort => steps::abort(mv, state, state.stage == Stage::Aborting { copied: true }).await?,
        }
        Ok(Outcome::Done)
    }

    /// Streams until there is something new to do about the shards' tables. `watched` is how they
    /// stood at the last look, so that a change which has been tried is not tried again at once.
    pub async fn watch(&self, watched: &mut String) -> Result<()> {
        self.mv.progress.begin("streaming");
        let looking = async {
            let (began, mut pause) = (Instant::now(), WATCH_INTERVAL);
            loop {
                tokio::time::sleep(pause).await;
                let asked = Instant::now();
                let (standing, text) = known::standing(&self.mv).await?;
                pause = WATCH_INTERVAL.max(asked.elapsed() * 50);
                let troubled = standing == Standing::Changed
                    || standing == Standing::Unverified && self.state.verified_at.is_some();
                let tried = std::mem::replace(watched, text) == *watched
                    && self.state.upkeep != Upkeep::Done
                    && began.elapsed() < RETRY_INTERVAL;
                if !tried && (troubled || self.state.upkeep != Upkeep::Done) {
                    return Ok(());
                }
            }
        };
        tokio::select! {
            changed = looking => changed,
            fault = self.streams.watch() => Err(fault),
        }
    }

    pub async fn notice_change(&mut self) -> Result<()> {
        self.record(machine::after(&self.state, Step::CatchUp, Outcome::Void)).await
    }
}

fn activity(step: Step) -> &'static str {
    match step {
        Step::Prepare => "preparing",
        Step::Copy | Step::Recopy => "copying",
        Step::Finish | Step::CatchUp => "catching up",
        Step::Adapt | Step::Reset => "checking tables",
        Step::Verify { .. } | Step::Reverify | Step::Align => "verifying",
        Step::Arm | Step::MoveReads(_) | Step::Fence | Step::Publish => "switching",
        Step::Complete { .. } => "completing",
        Step::Abort => "aborting",
    }
}
