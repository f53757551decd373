//! The command line.

use crate::state::Goal;
use clap::{Args, Parser, Subcommand};
use std::path::PathBuf;

/// Reshards live PostgreSQL: copy, catch up, verify, switch, and stream back until you are sure.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 done, 1 failed (run it again), 2 bad command line or plan, 3 refused, 4 checksums differ, 5 needs a person."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON document on stdout
    #[arg(long, global = true)]
    pub json: bool,
    /// Do not ask for confirmation
    #[arg(long, short, global = true)]
    pub yes: bool,
}

#[derive(Args)]
pub struct PlanFile {
    /// The plan file
    #[arg(value_name = "PLAN")]
    pub path: PathBuf,
}

#[derive(Subcommand)]
pub enum Command {
    /// Reshard throwaway local servers under live writes, and audit the result
    Demo,
    /// Rank candidate shard keys, and show skew and hot keys; reads a sample, and changes nothing
    Analyze(super::analyze::Analyze),
    /// Write a plan to review, with a forecast: a first one, or the next after the last; starts nothing
    Plan(Box<super::planner::Planner>),
    /// Print the owners of keys under [from] and [to], from the plan alone
    Route {
        #[command(flatten)]
        plan: PlanFile,
        #[command(flatten)]
        keys: super::route::Arguments,
    },
    /// Find everything that would stop the move; changes nothing
    Check {
        #[command(flatten)]
        plan: PlanFile,
        /// Print each grant, statement and lock that the move needs
        #[arg(long)]
        sql: bool,
    },
    /// Start or resume the move as far as `verified`, then keep streaming and obey the other commands
    Run {
        #[command(flatten)]
        plan: PlanFile,
        /// Take the move to this phase, apply all that was committed before now, and exit
        #[arg(long, value_name = "PHASE", ignore_case = true)]
        until: Option<Goal>,
        /// Check, then count and checksum each flow, against the targets' rows if they have any; changes nothing
        #[arg(long, conflicts_with = "until")]
        dry_run: bool,
    },
    /// Show the phase, progress, lag, retained WAL and what to do next
    Status {
        #[command(flatten)]
        plan: PlanFile,
        /// Show it again every second
        #[arg(long, conflicts_with = "json")]
        watch: bool,
    },
    /// Compare checksums under live writes, and name the rows that differ
    Verify {
        #[command(flatten)]
        plan: PlanFile,
        /// First copy the rows that differ again, from the side that owns writes
        #[arg(long)]
        repair: bool,
    },
    /// Hand reads or writes to the shards of [to]
    #[command(subcommand)]
    Switch(Switch),
    /// Return writes and reads to [from], with nothing lost
    Rollback(PlanFile),
    /// Verify, end the streams, and delete leftover rows on shards that stay; there is no rollback after it
    Complete {
        #[command(flatten)]
        plan: PlanFile,
        /// Leave the leftover rows for a later `complete` to delete
        #[arg(long)]
        keep_rows: bool,
        /// Do not verify first, and go on without retired shards that do not answer
        #[arg(long)]
        force: bool,
    },
    /// While [from] owns writes: remove the copies and all that the move installed
    Abort {
        #[command(flatten)]
        plan: PlanFile,
        /// Go on without targets that do not answer, even if one holds the move's state
        #[arg(long)]
        force: bool,
    },
    /// After `complete`: remove the guards and the schema reshard
    Uninstall(PlanFile),
    /// Stop copying, verifying and cleanup until `resume`; the stream goes on
    Pause(PlanFile),
    /// End a pause
    Resume(PlanFile),
    /// Change the rates of a move under way
    Throttle {
        #[command(flatten)]
        plan: PlanFile,
        #[command(flatten)]
        limits: super::steer::Limits,
    },
}

#[derive(Subcommand)]
pub enum Switch {
    /// Send reads to [to], which trails writes by the lag
    Reads(PlanFile),
    /// Pause the writers of moving keys for a moment, and make [to] their owner
    Writes {
        #[command(flatten)]
        plan: PlanFile,
        /// Go as far as the point of no return, undo it, and report the pause
        #[arg(long)]
        rehearse: bool,
    },
}
