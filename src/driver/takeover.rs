//! The start of a term: taking the shards, and holding the record against what they say.

use super::{gaps, machine};
use crate::error::{Error, Result};
use crate::failpoint;
use crate::fleet::{Claim, Fleet, Move, Tenancy, each};
use crate::placement::{ShardId, Side};
use crate::schema::gate::{self, Gate, Mode};
use crate::state::{Stage, State, Store};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Drive,
    Abort,
    ForcedAbort,
    ForcedCompletion,
    /// To open the gates and run the hooks after a failure.
    Rescue,
}

impl Purpose {
    pub fn does_without_shards(self) -> bool {
        !matches!(self, Self::Drive | Self::Abort)
    }
}

/// Only the holder of the seat writes the record, so it is final before the shards are fenced.
pub async fn take_over(fleet: &Fleet, store: &Store, purpose: Purpose) -> Result<(Move, State)> {
    let term = store.next_term().await?;
    let record = store.load().await?.ok_or_else(|| Error::blocked("the move is gone from the control database"))?;
    let claim = match (purpose, record.state.stage) {
        _ if purpose.does_without_shards() => Claim::Reachable,
        (Purpose::Drive, Stage::Preparing) => Claim::Start,
        _ if record.state.streams() => Claim::Resume,
        _ => Claim::Finish,
    };
    let (mv, mut state) = (Move::claim(fleet, &record.id, term, record.layout, claim).await?, record.state.clone());
    failpoint::reach("term raised");
    if state.stage <= Stage::WritesSwitched {
        let mut seen = gate::evidence(&mv).await?;
        if claim == Claim::Reachable && state.streams() && has_lost_a_source(&mv).await? {
            if purpose != Purpose::ForcedAbort {
                return Err(Error::blocked(
                    "a shard of `[from]` has left the move; if `abort --force` did that, run it again",
                ));
            }
            seen.aborting = true;
        }
        if seen.aborting
            && seen.gates.iter().any(|gate| matches!(gate, Gate { writes: Side::To, mode: Mode::Open, .. }))
        {
            return Err(Error::blocked(
                "`abort --force` gave writes back to `[from]`, and a shard that it could not reach had been opened for `[to]`\n    \
                 Keep the application away from that shard, save any writes that it took, and drop its database.",
            ));
        }
        state = machine::notice(&state, &seen);
    }
    if let Some(&shard) = mv.dead.iter().find(|&&shard| is_needed(&mv, shard, purpose, &state)) {
        return Err(indispensable(&mv, shard));
    }
    // What a gap means depends on who owns writes, which the gates have only now confirmed.
    if purpose == Purpose::Drive
        && state.streams()
        && let Some(gap) = gaps::find(&mv, &state).await?
    {
        state = machine::notice_gap(&state, gap);
    }
    if state != record.state {
        store.save(&state).await?;
    }
    Ok((mv, state))
}

/// Whether a shard of `[from]` answers, and is not in the move any more.
async fn has_lost_a_source(mv: &Move) -> Result<bool> {
    let answering = mv.topology().placement(Side::From).shards().iter().filter(|shard| !mv.dead.contains(shard));
    let is_in = async |&shard| {
        Ok(mv.held.contains(&shard) && Tenancy::read(mv.session(shard)).await?.is_some_and(|it| it.active))
    };
    Ok(each(answering, is_in).await?.contains(&false))
}

fn is_needed(mv: &Move, shard: ShardId, purpose: Purpose, state: &State) -> bool {
    match (purpose, state.writes()) {
        (Purpose::ForcedAbort, Side::From) => mv.topology().sources(Side::From).contains(&shard),
        (Purpose::ForcedCompletion, _) => mv.topology().serves(Side::To, shard),
        // It could tell of an abort that has overruled the switch.
        (_, writes) => writes == Side::To && !state.published && mv.topology().serves(Side::From, shard),
    }
}

pub fn indispensable(mv: &Move, shard: ShardId) -> Error {
    Error::refused(format!(
        "shard {} does not answer, and the move cannot do without it: the copies may be all that is left of its rows",
        mv.name(shard)
    ))
}
