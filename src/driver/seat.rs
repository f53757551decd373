//! The driver's loop: pick a wish, ask the state machine for a step, run it.

use super::machine::{self, Step};
use super::shift::{Log, Shift};
use super::{begin, interrupted};
use crate::error::{Error, Kind, Result};
use crate::fleet::Fleet;
use crate::state::{Answer, Posted, Request, Store, Wish};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

const WISH_POLL: Duration = Duration::from_millis(100);
const POLLS_A_HEARTBEAT: u64 = 10;

/// Grants the command's own request, and meanwhile those of other commands, which come first.
pub async fn drive(fleet: &Fleet, store: &Store, new: bool, own: Request, stop: &CancellationToken) -> Result<Answer> {
    let keep_seat = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            store.ping().await?;
        }
    };
    tokio::select! {
        ready = async { if new { begin(fleet, store).await } else { store.migrate().await } } => ready?,
        lost = keep_seat => return lost,
        () = stop.cancelled() => return Err(interrupted()),
    }
    let (posting, posted) = watch::channel(store.wishes().await?);
    let mut seat =
        Seat { fleet, store, stop, own, posted, shift: None, logs: BTreeMap::new(), answered: BTreeSet::new() };
    let result = tokio::select! {
        result = seat.work() => result,
        Err(lost) = listen(fleet, store, posting) => return Err(lost),
    };
    // The outcome stands whether or not this last word gets through.
    drop(store.heartbeat(&fleet.progress.read()).await);
    result
}

async fn listen(fleet: &Fleet, store: &Store, posting: watch::Sender<Vec<Posted>>) -> Result<Infallible> {
    let mut polls = 0;
    loop {
        tokio::time::sleep(WISH_POLL).await;
        let wishes = store.wishes().await?;
        posting.send_if_modified(|old| std::mem::replace(old, wishes) != *old);
        if polls % POLLS_A_HEARTBEAT == 0 {
            store.heartbeat(&fleet.progress.read()).await?;
        }
        polls += 1;
    }
}

struct Seat<'a> {
    fleet: &'a Fleet,
    store: &'a Store,
    stop: &'a CancellationToken,
    own: Request,
    posted: watch::Receiver<Vec<Posted>>,
    shift: Option<Shift<'a>>,
    /// By the id of a posted wish; `None` is our own.
    logs: BTreeMap<Option<i32>, Log>,
    answered: BTreeSet<Option<i32>>,
}

impl<'a> Seat<'a> {
    async fn work(&mut self) -> Result<Answer> {
        loop {
            let waiting = self.posted.borrow_and_update().clone();
            let waiting = waiting.into_iter().map(|posted| (Some(posted.id), posted.request)).chain([(None, self.own)]);
            let first = waiting
                .filter(|(id, _)| !self.answered.contains(id))
                .min_by_key(|(_, request)| request.wish != Wish::Abort);
            let Some((id, request)) = first else {
                match self.idle().await? {
                    Some(answer) => return Ok(answer),
                    None => continue,
                }
            };
            let answer = match self.advance(id, request).await {
                Ok(None) => continue,
                Ok(Some(answer)) => Ok(answer),
                Err(error) => Err(self.recover(error).await),
            };
            self.answered.insert(id);
            match id {
                // A command whose driver is stopping does the work itself.
                Some(_) if self.stop.is_cancelled() && answer.is_err() => return answer,
                Some(id) => self.store.answer(id, &answer).await?,
                None if answer.is_err() || request.wish != Wish::Run => return answer,
                None => tracing::info!("streaming, and waiting for commands"),
            }
        }
    }

    async fn shift(&mut self, aborting: bool) -> Result<&mut Shift<'a>> {
        Ok(match &mut self.shift {
            Some(shift) => shift,
            none => none.insert(
                self.stop
                    .run_until_cancelled(Shift::start(self.fleet, self.store, aborting))
                    .await
                    .ok_or_else(interrupted)??,
            ),
        })
    }

    /// Takes one step towards a wish, or gives its answer.
    async fn advance(&mut self, id: Option<i32>, request: Request) -> Result<Option<Answer>> {
        let state = self.shift(request.wish == Wish::Abort).await?.state.clone();
        let log = self.logs.entry(id).or_default();
        if let Some(refusal) = machine::refusal(&state, request.wish) {
            return Err(Error::refused(refusal));
        }
        let Some(step) = machine::next(&state, Some(request.wish), &log.done) else {
            return Ok(self.logs.remove(&id).map(|log| log.answer(&state)));
        };
        self.run(step, id, request).await?;
        Ok(None)
    }

    async fn run(&mut self, mut step: Step, id: Option<i32>, request: Request) -> Result<()> {
        let mut shift = self.shift.take().expect("a shift has started");
        let (log, posted, stop) = (self.logs.entry(id).or_default(), &self.posted, self.stop);
        let wanted =
            || !stop.is_cancelled() && id.is_none_or(|id| posted.borrow().iter().any(|posted| posted.id == id));
        let mut listening = posted.clone();
        let abort = listening.wait_for(|posted| {
            posted.iter().any(|posted| posted.request.wish == Wish::Abort && !self.answered.contains(&Some(posted.id)))
        });
        if matches!(step, Step::Fence | Step::Publish) {
            // Nothing may come between the closing of the gates and their opening.
            while {
                shift.run(step, request.cutover, &wanted, log).await?;
                !shift.state.published
            } {
                step = Step::Publish;
            }
        } else {
            tokio::select! {
                result = shift.run(step, request.cutover, &wanted, log) => result?,
                () = stop.cancelled() => return Err(interrupted()),
                Ok(_) = abort, if step != Step::Abort => return Ok(()),
            }
        }
        if !matches!(step, Step::Publish | Step::Align) || log.done.contains(&Step::Fence) {
            self.store.set_blocked(None).await?;
        }
        self.shift = Some(shift);
        Ok(())
    }

    /// Records why the move is stuck, and leaves no gate closed if that can be helped.
    async fn recover(&mut self, error: Error) -> Error {
        if error.kind == Kind::Refused {
            return error;
        }
        let tidy = async {
            self.store.set_blocked(Some(&error).filter(|_| !self.stop.is_cancelled())).await?;
            if self.store.load().await?.is_some_and(|record| !record.state.published) {
                let mut shift = Shift::start(self.fleet, self.store, false).await?;
                shift.run(Step::Publish, self.own.cutover, &|| true, &mut Log::default()).await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(further) = tidy.await {
            tracing::warn!("{further}");
        }
        error
    }

    /// Streams until another command has a wish. Gives the answer to `run` once there is no more to do.
    async fn idle(&mut self) -> Result<Option<Answer>> {
        let (mut posted, stop) = (self.posted.clone(), self.stop);
        let result = async {
            let state = self.shift(false).await?.state.clone();
            if let Some(step) = machine::next(&state, None, &[]) {
                return self.run(step, None, self.own).await.map(|()| None);
            }
            let answer = Log::default().answer(&state);
            if state.finished() {
                return Ok(Some(answer));
            }
            tokio::select! {
                biased;
                () = stop.cancelled() => Ok(Some(answer)),
                fault = self.shift(false).await?.stream() => Err(fault),
                _ = posted.changed() => Ok(None),
            }
        };
        match result.await {
            Err(error) => Err(self.recover(error).await),
            result => result,
        }
    }
}
