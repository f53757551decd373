//! The state machine. No I/O.
//!
//! The driver asks [`next`] for a step, records [`before`], runs the step, and records [`after`]. A
//! step may be cut short anywhere and run again.

use crate::placement::Side;
use crate::state::{Goal, Stage, State, Upkeep, Wish};
use jiff::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Schema, sequences, guards, publications and slots.
    Prepare,
    /// Ranges, indexes and the mend.
    Copy,
    /// The rest of the schema, and the new shards' own guards and publications.
    Finish,
    /// Waits until all that is committed now has been applied.
    CatchUp,
    Verify {
        repair: bool,
    },
    /// Checks that the shards agree on their tables, and takes note of what has changed.
    Adapt,
    /// Guards and publishes what is new, and empties the copies that have gone stale.
    Reset,
    Recopy,
    /// Verifies the tables that have changed.
    Reverify,
    /// Analyzes the targets and starts the reverse streams.
    Arm,
    MoveReads(Side),
    /// Closes every gate. What follows it is the point of no return.
    Fence,
    /// Makes gates and maps agree with the state, which undoes or finishes a switch.
    Publish,
    /// Makes the reference tables of shards that have just left service equal to the leader's.
    Align,
    Complete {
        keep_rows: bool,
    },
    Abort,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// [`Step::Adapt`] found nothing to copy.
    Unchanged,
    Verified(Timestamp),
    Differs,
    /// The shards' tables have changed, so the step did not do its work.
    Void,
}

/// Why a wish cannot be granted from this state, if it cannot.
pub fn refusal(state: &State, wish: Wish) -> Option<String> {
    use Stage::*;
    let why = match (wish, state.stage) {
        (Wish::Run, _) | (Wish::Abort, Aborting { .. } | Aborted) => return None,
        (_, Aborting { .. }) => "it is being aborted; run `reshard abort` to finish that",
        (_, Aborted) => "it was aborted; to try again, give the plan a new name",
        (Wish::Reach(_), _) => return None,
        (Wish::Abort, WritesSwitched) => "`[to]` owns writes; run `reshard rollback` first",
        (Wish::Abort | Wish::Rollback | Wish::Verify { .. }, Completing { .. } | Completed) => {
            "`reshard complete` has ended its streams"
        }
        (Wish::Verify { .. }, Preparing | Copying) => {
            "its copy is not finished; run `reshard run --until caught-up` first"
        }
        (Wish::SwitchReads | Wish::SwitchWrites, stage) if stage < Verified => {
            "it is not verified; run `reshard run --until verified` first"
        }
        (Wish::Rollback, stage) if stage < Verified => "nothing has been switched",
        (Wish::Complete { .. }, stage) if stage < WritesSwitched => {
            "`[from]` still owns writes; run `reshard switch writes` first"
        }
        _ => return None,
    };
    Some(format!("the move is in phase {}, and {why}", state.phase()))
}

/// The next step towards a wish that has no [`refusal`], or `None` once it is granted.
/// `done` has the steps taken for it so far. What an interruption left half done comes first.
pub fn next(state: &State, wish: Wish, done: &[Step]) -> Option<Step> {
    match (state.stage, wish) {
        (Stage::Completed | Stage::Aborted, _) => None,
        _ if !state.published => Some(Step::Publish),
        (Stage::Completing { keep_rows }, _) | (_, Wish::Complete { keep_rows, force: true }) => {
            Some(Step::Complete { keep_rows })
        }
        (Stage::Aborting { .. }, _) | (_, Wish::Abort) => Some(Step::Abort),
        _ if state.upkeep == Upkeep::Adapt => Some(Step::Adapt),
        _ if state.upkeep == Upkeep::Reset => Some(Step::Reset),
        _ if state.upkeep == Upkeep::Recopy => Some(Step::Recopy),
        _ if state.upkeep == Upkeep::Reverify => Some(Step::Reverify),
        _ if !state.aligned => Some(Step::Align),
        (Stage::Preparing, _) => Some(Step::Prepare),
        (Stage::Copying, _) => Some(Step::Copy),
        (Stage::CatchingUp, _) => Some(Step::Finish),
        _ => towards(state, wish, done),
    }
}

/// From `Verifying` to `WritesSwitched`, where the streams run.
fn towards(state: &State, wish: Wish, done: &[Step]) -> Option<Step> {
    let verify = Step::Verify { repair: false };
    let once = |step| (!done.contains(&step)).then_some(step);
    let verified = |step| if state.verified_at.is_some() { step } else { verify };
    let armed = |step| verified(if state.armed { step } else { Step::Arm });
    let since_switch = done.rsplit(|step| *step == Step::Fence).next().unwrap_or_default();
    let complete = |keep_rows| if since_switch.contains(&verify) { Step::Complete { keep_rows } } else { verify };
    let goal = match wish {
        Wish::Verify { repair } => return once(Step::Verify { repair }),
        Wish::Complete { keep_rows, .. } => return Some(complete(keep_rows)),
        Wish::Rollback if state.writes() == Side::To => return Some(verified(Step::Fence)),
        Wish::Rollback => return (state.reads() == Side::To).then_some(Step::MoveReads(Side::From)),
        Wish::Abort => return Some(Step::Abort),
        Wish::Run => Goal::Verified,
        Wish::SwitchReads => Goal::ReadsSwitched,
        Wish::SwitchWrites => Goal::WritesSwitched,
        Wish::Reach(goal) => goal,
    };
    match state.stage {
        Stage::Verifying if goal >= Goal::Verified => Some(verify),
        Stage::Verified if goal >= Goal::ReadsSwitched => Some(armed(Step::MoveReads(Side::To))),
        Stage::ReadsSwitched if goal >= Goal::WritesSwitched => Some(armed(Step::Fence)),
        Stage::WritesSwitched if goal == Goal::Completed => Some(complete(false)),
        // Each of these ends caught up with a moment after the wish was made.
        _ if done.iter().any(|step| matches!(step, Step::Finish | Step::Verify { .. } | Step::Fence)) => None,
        _ => once(Step::CatchUp).filter(|_| matches!(wish, Wish::Reach(_))),
    }
}

/// What must be on record before a step touches any shard.
pub fn before(state: &State, step: Step) -> State {
    let mut state = state.clone();
    match (step, state.stage) {
        (Step::Fence, _) => state.published = false,
        (Step::Verify { repair: true }, _) => state.verified_at = None,
        (Step::Complete { keep_rows }, _) => state.stage = Stage::Completing { keep_rows },
        (Step::Abort, Stage::Aborting { .. }) => {}
        (Step::Abort, stage) => {
            state.stage = Stage::Aborting { copied: stage != Stage::Preparing };
            // Reads must leave the copies before those are removed.
            state.epoch += i64::from(stage == Stage::ReadsSwitched);
        }
        _ => {}
    }
    state
}

/// What is recorded once a step has run.
pub fn after(state: &State, step: Step, outcome: Outcome) -> State {
    let mut new = state.clone();
    match (step, outcome) {
        (Step::Reverify, Outcome::Verified(_)) => new.upkeep = Upkeep::Done,
        (_, Outcome::Verified(at)) => (new.verified_at, new.stage) = (Some(at), state.stage.max(Stage::Verified)),
        (_, Outcome::Void) => {
            new.upkeep = Upkeep::Adapt;
            if state.stage == Stage::ReadsSwitched {
                new.stage = Stage::Verified;
            }
        }
        (_, Outcome::Differs) => {
            (new.verified_at, new.upkeep) = (None, Upkeep::Done);
            if state.writes() == Side::From {
                new.stage = Stage::Verifying;
            }
        }
        (Step::Adapt, Outcome::Done) => new.upkeep = Upkeep::Reset,
        // The copy itself takes up whatever was reset.
        (Step::Reset, _) if state.stage > Stage::Copying => new.upkeep = Upkeep::Recopy,
        (Step::Adapt | Step::Reset | Step::Recopy, _) => {
            new.upkeep = if state.verified_at.is_some() { Upkeep::Reverify } else { Upkeep::Done }
        }
        (Step::Prepare, _) => new.stage = Stage::Copying,
        (Step::Copy, _) => (new.stage, new.upkeep) = (Stage::CatchingUp, Upkeep::Adapt),
        (Step::Finish, _) => (new.stage, new.upkeep) = (Stage::Verifying, Upkeep::Adapt),
        (Step::Arm, _) => new.armed = true,
        (Step::MoveReads(Side::To), _) => new.stage = Stage::ReadsSwitched,
        (Step::MoveReads(Side::From), _) => new.stage = Stage::Verified,
        (Step::Fence, _) => {
            new.stage = if state.writes() == Side::From { Stage::WritesSwitched } else { Stage::Verified };
            new.aligned = false;
        }
        (Step::Publish, _) => new.published = true,
        (Step::Align, _) => new.aligned = true,
        (Step::Complete { .. }, _) => new.stage = Stage::Completed,
        (Step::Abort, _) => new.stage = Stage::Aborted,
        (Step::CatchUp | Step::Verify { .. } | Step::Reverify, _) => {}
    }
    if (new.reads(), new.writes()) != (state.reads(), state.writes()) {
        (new.epoch, new.published) = (state.epoch + 1, false);
    }
    new
}

#[cfg(test)]
mod tests;
