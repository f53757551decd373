//! The start of a term: taking the shards, and holding the record against what they say.

use super::{gaps, machine};
use crate::catalog::Table;
use crate::error::{Error, Result};
use crate::failpoint;
use crate::fleet::{Claim, Fleet, Move, Tenancy, each};
use crate::placement::{ShardId, Side};
use crate::schema::gate;
use crate::state::{Deed, Stage, State, Store, Subject};
use std::collections::BTreeMap;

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
    let record = store.load().await?.ok_or_else(|| {
        Error::blocked(
            "the move is gone from the control database; check `control` in the plan, or restore that database",
        )
    })?;
    let claim = match (purpose, record.state.stage) {
        _ if purpose.does_without_shards() => Claim::Reachable,
        (Purpose::Drive, Stage::Preparing) => Claim::Start,
        _ if record.state.streams() => Claim::Resume,
        _ => Claim::Finish,
    };
    let mut mv = Move::claim(fleet, &record.id, term, record.layout, claim).await?;
    let mut state = record.state.clone();
    failpoint::reach("term raised");
    if claim == Claim::Reachable {
        write_off_emptied(&mut mv).await?;
    }
    if state.stage <= Stage::WritesSwitched {
        let mut seen = gate::evidence(&mv).await?;
        if seen.aborting || claim == Claim::Reachable && state.streams() {
            seen.aborting = is_aborting(&mv, &state, purpose, seen.aborting).await?;
        }
        state = machine::notice(&state, &seen);
    }
    if purpose != Purpose::Drive || state.stage > Stage::WritesSwitched {
        widen_layout(&mut mv).await?;
    }
    can_spare_the_dead(&mv, purpose, &state)?;
    // What a gap means depends on who owns writes, which the gates have only now confirmed.
    if purpose == Purpose::Drive
        && state.streams()
        && let Some(gap) = gaps::find(&mv, &state).await?
    {
        state = machine::notice_gap(&state, gap);
    }
    if state != record.state {
        store
            .save(&state, Some(&Deed::new(Subject::Step, format!("took note of the shards; phase {}", state.phase()))))
            .await?;
    }
    Ok((mv, state))
}

/// A source that answers without its rows, as a replacement would, is as good as dead.
pub async fn write_off_emptied(mv: &mut Move) -> Result<()> {
    let has_rows = async |mv: &Move, shard| {
        let catalog = mv.catalog(shard).await?;
        let present = |table: &Table| !table.is_reference() && catalog.relations.contains_key(&table.name);
        Ok::<_, Error>(!mv.layout.occupied(mv.session(shard), present).await?.is_empty())
    };
    for source in mv.topology().sources(Side::From) {
        if mv.held.contains(&source) || mv.dead.contains(&source) || has_rows(mv, source).await? {
            continue;
        }
        let targets = mv.topology().targets(Side::From, source).into_iter().filter(|target| mv.held.contains(target));
        if each(targets, |target| has_rows(mv, target)).await?.contains(&true) {
            mv.dead.push(source);
        }
    }
    Ok(())
}

/// The end of a move adapts to nothing, so it must know every table that any shard knows.
pub async fn widen_layout(mv: &mut Move) -> Result<()> {
    for stored in each(&mv.held, |&shard| mv.stored_layout(shard)).await? {
        mv.layout.absorb(stored);
    }
    Ok(())
}

/// `marked` says that a shard has the mark of an abort. One that the abort has let go of has no mark any more.
async fn is_aborting(mv: &Move, state: &State, purpose: Purpose, marked: bool) -> Result<bool> {
    let read = async |&shard| Ok(Tenancy::read(mv.session(shard)).await?.map(|tenancy| (shard, tenancy)));
    let tenancies: BTreeMap<_, _> = each(&mv.held, read).await?.into_iter().flatten().collect();
    let on_to = |it: &Tenancy| it.placements.is_some() && it.writes == Some(Side::To) && !it.aborting;
    let answering = mv.topology().placement(Side::From).shards().iter().filter(|shard| !mv.dead.contains(shard));
    let left: Vec<_> = answering.filter(|shard| !tenancies.get(shard).is_some_and(|it| it.active)).collect();
    let completed = left.iter().filter_map(|shard| tenancies.get(shard)).any(on_to);
    if !marked {
        if left.is_empty() || completed || state.writes() == Side::To && state.published {
            return Ok(false);
        }
        if purpose != Purpose::ForcedAbort {
            return Err(Error::blocked(
                "a shard of `[from]` has left the move; if `abort --force` did that, run it again",
            ));
        }
    }
    let rolled_back = |it: &Tenancy| state.writes() == Side::From && it.epoch < Some(state.epoch);
    match tenancies.iter().find(|(_, it)| on_to(it) && !rolled_back(it)) {
        None => Ok(true),
        Some((&shard, _)) => Err(Error::blocked(format!(
            "`[from]` has left the move, and on shard {} `[to]` still owns writes, so an abort could lose some\n    \
             If `abort --force` did without that shard, keep the application from writing moving keys there, save what it \
             wrote, run UPDATE reshard.shard SET aborting = true there, and abort again.\n    \
             If `[from]` is lost, stop it and run `reshard complete --force`.",
            mv.name(shard)
        ))),
    }
}

pub fn can_spare_the_dead(mv: &Move, purpose: Purpose, state: &State) -> Result<()> {
    let is_needed = |&shard: &ShardId| match (purpose, state.writes()) {
        (Purpose::ForcedAbort, Side::From) => mv.topology().sources(Side::From).contains(&shard),
        (Purpose::ForcedCompletion, _) => mv.topology().serves(Side::To, shard),
        // It could tell of an abort that has overruled the switch.
        (_, writes) => writes == Side::To && !state.published && mv.topology().serves(Side::From, shard),
    };
    let Some(shard) = mv.dead.iter().copied().find(is_needed) else { return Ok(()) };
    Err(Error::refused(format!(
        "shard {} does not answer or has lost its rows, and the move cannot do without it: the copies may be all that is left of its rows\n    Bring it back or restore it, and run the command again.",
        mv.name(shard)
    )))
}
