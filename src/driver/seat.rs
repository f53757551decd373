//! The driver's loop: pick a wish, ask the state machine for a step, run it.

use super::machine::{self, Step};
use super::shift::{Errand, Shift};
use super::{begin, interrupted};
use crate::error::{Error, Kind, Result};
use crate::fleet::Fleet;
use crate::state::{Answer, Posted, Record, Request, Store, Upkeep, Wish};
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
    let mut seat = Seat {
        fleet,
        store,
        stop,
        own,
        posted,
        shift: None,
        errands: BTreeMap::new(),
        answered: BTreeSet::new(),
        watched: String::new(),
    };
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
    errands: BTreeMap<Option<i32>, Errand>,
    /// Our own `run` is in here while it has nothing to do but watch.
    answered: BTreeSet<Option<i32>>,
    /// How the shards' tables stood at the last look.
    watched: String,
}

impl<'a> Seat<'a> {
    async fn work(&mut self) -> Result<Answer> {
        loop {
            let waiting = self.posted.borrow_and_update().clone();
            let waiting = waiting.into_iter().map(|posted| (Some(posted.id), posted.request)).chain([(None, self.own)]);
            let first = waiting
                .filter(|(id, _)| !self.answered.contains(id))
                .min_by_key(|(_, request)| request.wish != Wish::Abort);
            let (id, request) = first.unwrap_or((None, self.own));
            let advanced = if first.is_some() { self.advance(id, request).await } else { self.idle().await };
            let answer = match advanced {
                Ok(None) => continue,
                Ok(Some(answer)) => Ok(answer),
                Err(error) => Err(self.recover(error).await),
            };
            self.answered.insert(id);
            match (id, answer) {
                // A command whose driver is stopping does the work itself.
                (Some(_), Err(error)) if self.stop.is_cancelled() => return Err(error),
                (Some(id), answer) => {
                    self.errands.remove(&Some(id));
                    self.store.answer(id, &answer).await?;
                }
                (None, answer) if first.is_none() || request.wish != Wish::Run => return answer,
                (None, Ok(_)) => tracing::info!("streaming, and waiting for commands"),
                (None, Err(error)) if self.can_wait_out(&error).await? => {
                    tracing::warn!("{error}\nstreaming meanwhile")
                }
                (None, Err(error)) => return Err(error),
            }
        }
    }

    /// A driver that stays does more good than one that exits while the tables wait for a person.
    async fn can_wait_out(&self, error: &Error) -> Result<bool> {
        let Some(Record { state, .. }) = self.store.load().await? else { return Ok(false) };
        let has_streamed = !self.watched.is_empty();
        Ok(state.streams()
            && (error.kind == Kind::Blocked && state.upkeep != Upkeep::Done
                || error.kind == Kind::Differs && has_streamed))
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
        let errand = self.errands.entry(id).or_insert_with(|| Errand::new(request.cutover));
        if let Some(refusal) = machine::refusal(&state, request.wish) {
            return Err(Error::refused(refusal));
        }
        let Some(mut step) = machine::next(&state, request.wish, &errand.done) else {
            return Ok(Some(std::mem::replace(errand, Errand::new(request.cutover)).answer(&state)));
        };
        let mut shift = self.shift.take().expect("it has started");
        let (posted, stop, answered) = (&self.posted, self.stop, &self.answered);
        let wanted =
            || !stop.is_cancelled() && id.is_none_or(|id| posted.borrow().iter().any(|posted| posted.id == id));
        let mut listening = posted.clone();
        let abort = listening.wait_for(|posted| {
            posted.iter().any(|posted| posted.request.wish == Wish::Abort && !answered.contains(&Some(posted.id)))
        });
        if matches!(step, Step::Fence | Step::Publish) {
            // Nothing may come between the closing of the gates and their opening.
            while step == Step::Fence || !shift.state.published {
                shift.run(std::mem::replace(&mut step, Step::Publish), errand, &wanted).await?;
            }
        } else {
            tokio::select! {
                result = shift.run(step, errand, &wanted) => result?,
                () = stop.cancelled() => return Err(interrupted()),
                Ok(_) = abort, if step != Step::Abort => return Ok(None),
            }
        }
        if errand.done.last().is_some_and(|done| *done != Step::Publish) {
            self.store.set_blocked(None).await?;
        }
        self.shift = Some(shift).filter(|shift| !shift.spent);
        Ok(None)
    }

    /// Records why the move is stuck, and leaves no gate closed if that can be helped.
    async fn recover(&mut self, mut error: Error) -> Error {
        if error.kind == Kind::Refused {
            return error;
        }
        if error.is_collision() {
            error.message +=
                "\n    Rows from two shards have this value. Change one of them, on the shard that owns it.";
        }
        self.shift = None;
        self.errands.clear();
        let tidy = async {
            self.store.set_blocked(Some(&error).filter(|_| !self.stop.is_cancelled())).await?;
            if self.store.load().await?.is_some_and(|record| !record.state.published) {
                let mut shift = Shift::start(self.fleet, self.store, false).await?;
                shift.run(Step::Publish, &mut Errand::new(self.own.cutover), &|| true).await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(further) = tidy.await {
            tracing::warn!("{further}");
        }
        error
    }

    /// Streams until another command has a wish, or the shards' tables change. Gives the answer to
    /// `run` once there is no more to do.
    async fn idle(&mut self) -> Result<Option<Answer>> {
        self.shift(false).await?;
        let shift = self.shift.as_mut().expect("it has started");
        let answer = Answer::of(&shift.state);
        if shift.state.finished() {
            return Ok(Some(answer));
        }
        if !(shift.state.streams() && shift.state.published) {
            // Another command's work was cut short.
            self.answered.remove(&None);
            return Ok(None);
        }
        shift.open_streams().await?;
        tokio::select! {
            biased;
            () = self.stop.cancelled() => return Ok(Some(answer)),
            _ = self.posted.changed() => return Ok(None),
            changed = shift.watch(&mut self.watched) => changed?,
        }
        shift.notice_change().await?;
        self.errands.remove(&None);
        self.answered.remove(&None);
        Ok(None)
    }
}
