//! Asking before what cannot be undone.

use crate::driver;
use crate::error::{Error, Result};
use crate::fleet::Fleet;
use crate::placement::Side;
use crate::preflight::{self, Finding};
use crate::state::{Goal, Store, Wish};
use std::io::{self, IsTerminal, Write};

/// Gives the warnings that it has shown.
pub async fn wish(fleet: &Fleet, wish: Wish, yes: bool) -> Result<Vec<Finding>> {
    let name = &fleet.plan.name;
    let (question, keeper) = match wish {
        Wish::Complete { keep_rows, .. } => (
            Some(format!("Complete the move {name}? There is no rollback after this.")),
            (!keep_rows).then_some(Side::To),
        ),
        Wish::Reach(Goal::Completed) => (None, Some(Side::To)),
        Wish::Abort { force } => {
            (Some(format!("Abort the move {name}, and remove all that it has copied?")), (!force).then_some(Side::From))
        }
        _ => return Ok(Vec::new()),
    };
    let mut warnings = Vec::new();
    // The command itself tells of a server that is out of reach.
    if let Ok(store) = Store::connect(&fleet.plan).await {
        let record = store.load().await?;
        // There is no sense in asking for what would be refused, or is done.
        if driver::settled(record.as_ref(), wish, name)?.is_some() {
            return Ok(warnings);
        }
        if let Some((record, keeper)) = record.zip(keeper) {
            warnings = preflight::cleanup_warnings(&fleet.afresh(), &record.layout, keeper).await.unwrap_or_default();
        }
    }
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    match question.filter(|_| !yes) {
        Some(question) if io::stdin().is_terminal() => ask(&question)?,
        Some(question) => {
            return Err(Error::usage(format!("{question} There is no terminal to ask on, so add --yes.")));
        }
        None => {}
    }
    Ok(warnings)
}

pub fn uninstall(fleet: &Fleet, yes: bool) -> Result<()> {
    let question = format!(
        "Remove the guards of {}? A client with an old map could then write to the wrong shard.",
        fleet.plan.name
    );
    if !yes && io::stdin().is_terminal() { ask(&question) } else { Ok(()) }
}

fn ask(question: &str) -> Result<()> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Error::refused("nothing was changed")),
    }
}
