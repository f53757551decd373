//! `abort --force` with the control database dead: the shards know enough to undo the move.

use super::{steps, takeover};
use crate::catalog::Layout;
use crate::cutover::hooks::Hook;
use crate::error::{Error, Result};
use crate::fleet::{Claim, Fleet, Move};
use crate::placement::Side;
use crate::schema::gate::{self, Mode};
use crate::state::{Answer, Stage, State};

pub async fn abort(fleet: &Fleet) -> Result<Answer> {
    let (topology, name) = (fleet.topology(), &fleet.plan.name);
    let visited = fleet.tenants().await;
    let Some((session, tenancy)) = visited.iter().max_by_key(|(_, tenancy)| tenancy.term) else {
        return Err(Error::refused(format!(
            "the control database does not answer, and no shard that does is in the move {name}; check the plan's name and addresses"
        )));
    };
    let layout: Layout = session.json("SELECT layout FROM reshard.shard").await?;
    let published = |side: Side| {
        tenancy.placements.as_ref().is_none_or(|specs| specs[side as usize] == *topology.placement(side).spec())
    };
    if !Side::BOTH.into_iter().all(published) {
        return Err(Error::refused(format!(
            "`[from]` or `[to]` has changed since the move {name} started; change it back"
        )));
    }

    let mut mv = Move::claim(fleet, &tenancy.move_id, tenancy.term + 1, layout, Claim::Reachable).await?;
    takeover::write_off_emptied(&mut mv).await?;
    takeover::widen_layout(&mut mv).await?;
    // Under the new term no gate can close, so no switch can be decided from here on.
    let gates = gate::evidence(&mv).await?.gates;
    let newest = gates.iter().max_by_key(|gate| gate.epoch);
    if newest.is_some_and(|gate| gate.writes == Side::To) {
        return Err(Error::refused("`[to]` owns writes, so an abort would lose them; bring the dead shard back"));
    }
    // Past any epoch that the record may have, too.
    let earlier = mv.layout.legacy.iter().map(|legacy| legacy.epoch).max();
    let state =
        State { stage: Stage::Aborted, ..State::new(newest.map(|gate| gate.epoch).or(earlier).unwrap_or(0) + 2) };
    takeover::can_spare_the_dead(&mv, takeover::Purpose::ForcedAbort, &state)?;
    if gates.iter().any(|gate| gate.mode == Mode::Closed) {
        tracing::warn!(
            "a switch was under way, and the dead shard may believe that it owns writes: keep the application away from it"
        );
    }
    steps::mark_aborting(&mv).await?;
    steps::announce(&mv, &state).await?;
    // Only the control database knew whether they are owed.
    for hook in [Hook::Switch, Hook::Resume] {
        if let Err(error) = hook.run(&mv, &fleet.plan.hooks, &state, fleet.plan.hooks.timeout).await {
            tracing::warn!("{error}");
        }
    }
    steps::abort(&mv, &state).await?;
    Ok(Answer::of(&state))
}
