//! `reshard uninstall`: taking the guards and the schema `reshard` off the shards of a move that has ended.

use crate::catalog::Layout;
use crate::error::{Error, Result};
use crate::fleet::{Claim, Fleet, Move, Tenancy, each};
use crate::pg::sql;
use crate::schema::release;
use crate::state::Store;

/// Gives the names of the shards that it changed.
pub async fn uninstall(fleet: &Fleet) -> Result<Vec<String>> {
    let (store, name) = (Store::connect(&fleet.plan).await?, &fleet.plan.name);
    let record = store.load().await?;
    if let Some(state) = record.as_ref().map(|record| &record.state).filter(|state| !state.finished()) {
        let message =
            format!("the move is in phase {}, and needs its guards; run `reshard complete` first", state.phase());
        return Err(Error::refused(message));
    }
    let visited = each(fleet.topology().all(), async |shard| {
        let session = fleet.reader(shard, "uninstall").await?;
        let Some(tenancy) = Tenancy::read(&session).await? else { return Ok(None) };
        let (place, theirs) = (session.place(), &tenancy.move_name);
        if tenancy.active {
            return Err(Error::refused(format!(
                "{place} is in use by the move {theirs}; complete or abort that first"
            )));
        }
        if theirs != name {
            tracing::warn!("{place} keeps the guards of the move {theirs}; uninstall those with its plan");
            return Ok(None);
        }
        if tenancy.leftovers {
            return Err(Error::refused(format!(
                "{place} still has rows that it does not own; run `reshard complete` without --keep-rows first"
            )));
        }
        match &release::dependents(&session).await?[..] {
            [] => Ok(Some(tenancy)),
            dependents => Err(Error::refused(format!(
                "on {place}, these use the schema reshard: {}\n    Drop or rewrite them first.",
                sql::list(dependents)
            ))),
        }
    });
    let mut changed = Vec::new();
    if let Some(last) = visited.await?.into_iter().flatten().max_by_key(|tenancy| tenancy.term) {
        let mv = Move::claim(fleet, &last.move_id, last.term + 1, Layout::default(), Claim::Finish).await?;
        each(&mv.held, |&shard| release::remove(&mv, shard)).await?;
        changed.extend(mv.held.iter().map(|&shard| mv.name(shard).to_owned()));
    }
    if record.is_some() {
        store.forget().await?;
    }
    Ok(changed)
}
