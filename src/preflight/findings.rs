//! What the checks found, each with its remedy.

use crate::error::{Error, Kind, Result};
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
        add(&mut self.lists().problems, message.into(), remedy.into());
    }

    pub(super) fn warning(&self, message: impl Into<String>, remedy: impl Into<String>) {
        add(&mut self.lists().warnings, message.into(), remedy.into());
    }

    pub fn warnings(&self) -> Vec<Finding> {
        self.lists().warnings.clone()
    }

    pub(super) fn passed(&self) -> bool {
        self.lists().problems.is_empty()
    }

    /// Refuses a move that has not started, if there is any problem.
    pub(super) fn verdict(&self) -> Result<()> {
        self.error(Kind::Refused, "the move cannot start")
    }

    /// Stops a move under way, if there is any problem.
    pub(super) fn obstacle(&self) -> Result<()> {
        self.error(Kind::Blocked, "the move cannot go on")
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
