//! The commands that only read: `check` and the dry run.

use super::report::{self, Output};
use crate::catalog::Layout;
use crate::error::{Error, Result};
use crate::fleet::Fleet;
use crate::placement::Side;
use crate::preflight::{self, Finding};
use crate::state::{Stage, State, Store};
use crate::verify::Comparison;
use serde_json::json;

/// Preflight for a move that has not started; for one that has, whether its tables are still the same.
async fn preflight(fleet: &Fleet, loaded_targets_allowed: bool) -> Result<(Layout, Option<State>, Vec<Finding>)> {
    let record = match Store::connect(&fleet.plan).await {
        Ok(store) => store.load().await?,
        Err(unreachable) => {
            // The control database is usually a shard, and then preflight tells of it with the rest.
            preflight::before_start(fleet, loaded_targets_allowed).await?;
            return Err(Error::refused(unreachable.message));
        }
    };
    let Some(record) = record else {
        let cleared = preflight::before_start(fleet, loaded_targets_allowed).await?;
        return Ok((cleared.layout, None, cleared.findings.warnings()));
    };
    if (Stage::Verifying..=Stage::WritesSwitched).contains(&record.state.stage) {
        preflight::unchanged(fleet, &record.layout, record.state.writes()).await?;
    }
    Ok((record.layout, Some(record.state), Vec::new()))
}

pub async fn check(fleet: &Fleet) -> Result<Output> {
    let (layout, state, warnings) = preflight(fleet, false).await?;
    let (name, tables) = (&fleet.plan.name, layout.tables.len());
    let mut text: String = warnings.iter().map(|warning| format!("warning: {warning}\n")).collect();
    text += &match state {
        None => format!(
            "{name} can start: {} on {} shards.",
            report::count(tables as u64, "table"),
            fleet.topology().names().len()
        ),
        Some(state) => format!("{name} has started, and is in phase {}.", state.phase()),
    };
    Ok(Output { text, fields: json!({ "problems": [], "warnings": warnings, "tables": tables }) })
}

pub async fn dry_run(fleet: &Fleet) -> Result<Output> {
    let (layout, state, warnings) = preflight(fleet, true).await?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let side = state.as_ref().map_or(Side::From, State::writes);
    let (targets, remedy) = match state {
        None => (preflight::loaded_targets(fleet, &layout).await?, "A move starts only with empty targets."),
        Some(state) if !state.streams() && state.stage != Stage::Preparing => {
            return Err(Error::refused(format!("the move is in phase {}, and has no flows left", state.phase())));
        }
        Some(state) if state.stage < Stage::CatchingUp => (Default::default(), ""),
        Some(_) => (
            fleet.topology().receivers(side),
            "If the stream is behind, that may be all it is: `reshard verify` is exact under live writes.",
        ),
    };
    fleet.progress.begin("reading");
    let findings = Comparison { fleet, side, tables: layout.tables, targets }.unaligned().await?;
    let found = findings.report(fleet.topology()).passed(remedy)?;
    let mut fields = json!(found);
    fields["warnings"] = json!(warnings);
    Ok(Output { text: format!("{}\nNothing was changed.", report::flows(&found)), fields })
}
