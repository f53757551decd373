//! What the checks found, each with its remedy.

use crate::error::{Error, Kind, Result};
use crate::placement::Side;
use serde::Serialize;
use std::fmt;
use std::sync::{Mutex, MutexGuard};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub message: String,
    pub remedy: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n    {}", self.message, self.remedy)
    }
}

#[derive(Default, Serialize)]
struct Lists {
    problems: Vec<Finding>,
    warnings: Vec<Finding>,
    #[serde(skip)]
    problems_met: usize,
}

/// Checks that run at once all add to it.
#[derive(Default, Serialize)]
#[serde(transparent)]
pub struct Findings(Mutex<Lists>);

impl Findings {
    fn lists(&self) -> MutexGuard<'_, Lists> {
        self.0.lock().expect("no panic under this lock")
    }

    pub(super) fn problem(&self, message: impl Into<String>, remedy: impl Into<String>) {
        let mut lists = self.lists();
        lists.problems_met += 1;
        add(&mut lists.problems, message.into(), remedy.into());
    }

    /// `otherwise` is the remedy for an error that has none of its own.
    pub(super) fn failure(&self, error: &Error, otherwise: &str) {
        let (what, remedy) = error.message.split_once("\n    ").unzip();
        let known = error.remedy().filter(|_| !error.is_undefined());
        self.problem(what.unwrap_or(&error.message), remedy.or(known).unwrap_or(otherwise));
    }

    pub(super) fn warning(&self, message: impl Into<String>, remedy: impl Into<String>) {
        add(&mut self.lists().warnings, message.into(), remedy.into());
    }

    pub fn warnings(&self) -> Vec<Finding> {
        self.lists().warnings.clone()
    }

    /// With repeats, so that a check can tell whether it has met any.
    pub(super) fn problems_met(&self) -> usize {
        self.lists().problems_met
    }

    /// Refuses a move that has not started, if there is any problem.
    pub(super) fn verdict(&self) -> Result<()> {
        self.error(Kind::Refused, "the move cannot start")
    }

    /// Stops a move under way, if there is any problem.
    pub(super) fn obstacle(&self, side: Side) -> Result<()> {
        self.error(
            Kind::Blocked,
            match side {
                Side::From => "the switch waits for these to be put right",
                Side::To => "there is no rollback until these are put right (`reshard complete --force` gives it up)",
            },
        )
    }

    fn error(&self, kind: Kind, heading: &str) -> Result<()> {
        let lines: String = self.lists().problems.iter().map(|problem| format!("\n  - {problem}")).collect();
        if lines.is_empty() { Ok(()) } else { Err(Error::new(kind, format!("{heading}:{lines}")).with_report(self)) }
    }
}

/// The partitions of a table often share a fault, which is then told once.
fn add(list: &mut Vec<Finding>, message: String, remedy: String) {
    let finding = Finding { message, remedy };
    if !list.contains(&finding) {
        list.push(finding);
    }
}
