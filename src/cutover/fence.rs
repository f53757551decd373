//! One attempt to stop the writes of moving keys on every shard.

use super::hooks::{self, Hook};
use super::protocol::{Act, FENCE};
use crate::error::{Error, Result};
use crate::failpoint;
use crate::fleet::{GATE_LOCK, LOCK_CLASS, Move, each};
use crate::pg::Session;
use crate::placement::ShardId;
use crate::schema::gate::{self, Mode};
use crate::schema::known::{self, Standing};
use crate::schema::sequences::{self, Goals};
use crate::state::State;
use crate::stream::Streams;
use futures_util::future::join_all;
use std::time::{Duration, Instant};
use tokio::time::{timeout, timeout_at};

/// How long opening a gate may take before the shard is taken to be out of reach.
const OPEN_DEADLINE: Duration = Duration::from_secs(10);

pub struct Attempt<'a> {
    pub state: &'a State,
    /// The state if it succeeds.
    pub next: &'a State,
    pub max_pause: Duration,
    /// Writers that would wait are turned away with `40001`.
    pub bounce: bool,
    pub sequences_reached: Vec<i128>,
}

/// Why an attempt was undone.
pub enum Setback {
    Hook(Error),
    SlowHook,
    /// Writers on this shard did not finish in time.
    Locked(ShardId),
    Slow,
    /// Something has changed that the verification did not see.
    Void,
}

/// No shard takes a moving key, and the targets have every write.
pub struct Fence {
    /// By shard. Each holds its shard's gate lock.
    sessions: Vec<Session>,
    /// When the pause began.
    pub began: Instant,
}

impl Fence {
    pub async fn attempt(mv: &Move, streams: &Streams, attempt: &Attempt<'_>) -> Result<Result<Self, Setback>> {
        let sessions = each(mv.topology().all(), async |shard| {
            let session = mv.writer(shard, "switch").await?;
            // The first run of each statement in a session is the slow one.
            session.batch(&mv.work(&known::standing_query(mv))).await?;
            Ok(session)
        });
        let (sessions, hooks) = (sessions.await?, hooks::current(&mv.plan));
        let fence = Self { sessions, began: Instant::now() };
        // The rest of the pause is for the decision and for opening the gates.
        let budget = attempt.max_pause * 4 / 5;
        if let Err(error) = Hook::Pause.run(mv, &hooks, attempt.next, budget.min(hooks.timeout)).await {
            return Ok(Err(if fence.began.elapsed() >= budget { Setback::SlowHook } else { Setback::Hook(error) }));
        }
        failpoint::reach("fence: paused");
        streams.set_eager(true);
        let closed = timeout_at((fence.began + budget).into(), fence.raise(mv, streams, attempt)).await;
        streams.set_eager(false);
        let Some(setback) = closed.unwrap_or(Ok(Some(Setback::Slow))).transpose() else { return Ok(Ok(fence)) };
        let reopened = fence.open(mv, attempt.state).await;
        setback.and_then(|setback| reopened.map(|()| Err(setback)))
    }

    async fn raise(&self, mv: &Move, streams: &Streams, attempt: &Attempt<'_>) -> Result<Option<Setback>> {
        let (writes, mut goals) = (attempt.state.writes(), Goals::new());
        for act in FENCE {
            let setback = match act {
                Act::Lock => self.lock(mv, attempt).await?,
                Act::Drain if failpoint::broken("drain") => None,
                Act::Drain => {
                    let sources = mv.topology().sources(writes);
                    let drawn = sequences::drawn_since(mv, writes, &attempt.sequences_reached);
                    ((), goals) = tokio::try_join!(streams.catch_up(&sources), drawn)?;
                    None
                }
                Act::Close => self.close(mv, attempt.state, &goals).await?,
            };
            if setback.is_some() {
                return Ok(setback);
            }
            failpoint::reach(format_args!("fence: {act:?}"));
        }
        Ok(None)
    }

    async fn lock(
        &self,
        mv: &Move,
        &Attempt { state, max_pause, bounce, .. }: &Attempt<'_>,
    ) -> Result<Option<Setback>> {
        let wait = (max_pause / if bounce { 2 } else { 5 }).as_millis().max(1);
        let drain = if bounce { gate::set(state, Mode::Draining) } else { String::new() };
        let lock = mv.work(&format!(
            "SET idle_session_timeout = {}; SET LOCAL lock_timeout = {wait}; SET LOCAL synchronous_commit = off;
             {drain}; SELECT pg_advisory_lock({LOCK_CLASS}, {GATE_LOCK})",
            max_pause.as_millis()
        ));
        let answers = join_all(self.sessions.iter().map(|session| session.batch(&lock))).await;
        for (shard, locked) in mv.topology().all().zip(answers) {
            match locked {
                Err(error) if error.is_contention() => return Ok(Some(Setback::Locked(shard))),
                locked => locked?,
            }
        }
        Ok(None)
    }

    /// Also takes the next owners' sequences to their goals, and sees that no table has changed.
    async fn close(&self, mv: &Move, state: &State, goals: &Goals) -> Result<Option<Setback>> {
        let (topology, standing) = (mv.topology(), known::standing_query(mv));
        let closed = each(topology.all().zip(&self.sessions), async |(shard, session)| {
            let next_owner = topology.serves(state.writes().other(), shard);
            let advance = if next_owner { sequences::advance(mv, shard, goals) } else { String::new() };
            let statements = format!("{}; {advance}; {standing}", gate::set(state, Mode::Closed));
            let mut answers = session.texts(&mv.work(&statements)).await?;
            // The term and the gate give a row each, and then each sequence that fell short.
            let unchanged = answers.pop().flatten().is_some_and(|answer| Standing::of(&answer) == Standing::Verified);
            Ok((unchanged, answers.len() == 2))
        })
        .await?;
        Ok(match (closed.iter().all(|(unchanged, _)| *unchanged), closed.iter().all(|(_, advanced)| *advanced)) {
            (false, _) => Some(Setback::Void),
            (_, false) => Some(Setback::Slow),
            _ => None,
        })
    }

    /// Opens every gate to the side that `state` names, and lets go. Every shard is tried, whatever
    /// becomes of the others.
    pub async fn open(self, mv: &Move, state: &State) -> Result<()> {
        let publish = mv.work(&gate::publish(mv, state));
        // On the fence's own session it queues behind a closing that may still be on its way.
        let and_let_go = format!("BEGIN; {publish}; COMMIT; SELECT pg_advisory_unlock_all()");
        let on_shard = async |(shard, session): (ShardId, Session)| {
            let opening = async {
                match session.batch(&and_let_go).await {
                    Err(_) if session.client().check_connection().await.is_err() => {
                        mv.session(shard).batch(&publish).await
                    }
                    opened => opened,
                }
            };
            let late = |_| Error::passing(format!("shard {} does not answer", mv.name(shard)));
            timeout(OPEN_DEADLINE, opening).await.map_err(late)??;
            failpoint::reach("publish: one gate");
            Ok(())
        };
        join_all(mv.topology().all().zip(self.sessions).map(on_shard)).await.into_iter().collect()
    }
}
