//! What the progress and the history say of steps and answers.

use super::machine::{Outcome, Step};
use crate::error::{Kind, Result};
use crate::placement::Side;
use crate::state::{Answer, Deed, State, Subject, Wish};
use crate::text::count;
use crate::verify::Report;
use std::time::Duration;

pub fn activity(step: Step) -> &'static str {
    match step {
        Step::Prepare => "preparing",
        Step::Copy | Step::Recopy => "copying",
        Step::Finish | Step::CatchUp => "catching up",
        Step::Halt | Step::Reslot => "replacing slots",
        Step::Adapt | Step::Reset => "checking tables",
        Step::Verify { .. } | Step::Reverify | Step::Align => "verifying",
        Step::Arm | Step::MoveReads(_) | Step::Fence | Step::Rehearse | Step::Publish | Step::Hooks => "switching",
        Step::Complete { .. } => "completing",
        Step::Abort => "aborting",
    }
}

fn name(step: Step) -> &'static str {
    match step {
        Step::Prepare => "prepare the shards",
        Step::Copy => "copy and index",
        Step::Finish => "finish the schema",
        Step::CatchUp => "catch up",
        Step::Verify { repair: false } => "verify",
        Step::Verify { repair: true } => "repair and verify",
        Step::Halt => "give up the slots",
        Step::Reslot => "replace lost slots",
        Step::Adapt => "compare the shards' tables",
        Step::Reset => "empty the stale copies",
        Step::Recopy => "copy the stale tables",
        Step::Reverify => "verify the changed tables",
        Step::Arm => "start the reverse streams",
        Step::MoveReads(Side::To) => "send reads to [to]",
        Step::MoveReads(Side::From) => "send reads to [from]",
        Step::Fence => "close the gates and decide",
        Step::Rehearse => "close the gates for a rehearsal",
        Step::Publish => "open the gates and publish the map",
        Step::Hooks => "run the hooks that are owed",
        Step::Align => "align the reference tables",
        Step::Complete { .. } => "complete",
        Step::Abort => "abort",
    }
}

/// `report` is that of a verification.
pub fn step(
    step: Step,
    outcome: &Outcome,
    took: Duration,
    [before, after]: [&State; 2],
    report: Option<&Report>,
) -> Deed {
    let ending = match (outcome, report) {
        (Outcome::Verified(_), Some(report)) => format!("equal, in {}", count(report.rows_moving, "moving row")),
        (Outcome::Differs, _) => "checksums differ".to_owned(),
        (Outcome::Void, _) => "put off, as a table has changed".to_owned(),
        (Outcome::Undone, _) => "given up".to_owned(),
        (Outcome::Partly, _) => "done in part".to_owned(),
        _ => "done".to_owned(),
    };
    let phase = if before.phase() == after.phase() { String::new() } else { format!("; phase {}", after.phase()) };
    let kind =
        if matches!(outcome, Outcome::Verified(_) | Outcome::Differs) { Subject::Verification } else { Subject::Step };
    Deed::new(kind, format!("{}: {ending} ({:.2} s){phase}", name(step), took.as_secs_f64()))
}

pub fn wish(wish: Wish) -> Deed {
    Deed::new(Subject::Wish, wish.to_string())
}

pub fn answer(wish: Wish, answer: Result<&Answer, &crate::error::Error>) -> Deed {
    let deed = |ending: &str| Deed::new(Subject::Answer, format!("{wish}: {ending}"));
    match answer {
        Ok(Answer { pause_ms: Some(pause), .. }) => deed(&format!("done, with a pause of {pause:.1} ms")),
        Ok(_) if wish == Wish::Run => deed("stopped"),
        Ok(_) => deed("done"),
        Err(error) if error.kind == Kind::Refused => deed("refused").with_detail(error),
        Err(error) => deed(&format!("exit {}", error.kind as u8)).with_detail(error),
    }
}
