//! The command line.

use super::logs::LogFormat;
use crate::state::Goal;
use clap::{Args, Parser, Subcommand};
use std::path::PathBuf;

/// Reshards live PostgreSQL: copy, catch up, verify, switch, and stream back until you are sure.
#[derive(Parser)]
#[command(version, after_help = include_str!("help.txt"))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON document on stdout
    #[arg(long, global = true)]
    pub json: bool,
    /// Do not ask for confirmation
    #[arg(long, short, global = true)]
    pub yes: bool,
    /// How to write logs on stderr
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        env = "RESHARD_LOG_FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    pub log_format: LogFormat,
}

#[derive(Args)]
pub struct PlanFile {
    /// The plan file
    #[arg(value_name = "PLAN", value_hint = clap::ValueHint::FilePath)]
    pub path: PathBuf,
}

#[derive(Subcommand)]
pub enum Command {
    /// Reshard throwaway local servers under live writes, and audit the result
    #[command(after_help = "Example:
  reshard demo")]
    Demo,
    /// Rank candidate shard keys, and show skew and hot keys; reads a sample, and changes nothing
    #[command(after_help = "Examples:
  reshard analyze postgres://db/shop
  reshard analyze s0=postgres://db0/shop s1=postgres://db1/shop --key tenant_id")]
    Analyze(super::analyze::Analyze),
    /// Write a plan to review, with a forecast: a first one, or the next after the last; starts nothing
    Plan(Box<super::planner::Planner>),
    /// Print the owners of keys under [from] and [to], from the plan alone
    #[command(after_help = "Examples:
  reshard route plan.toml 42 43
  reshard route plan.toml < keys.txt")]
    Route {
        #[command(flatten)]
        plan: PlanFile,
        #[command(flatten)]
        keys: super::route::Arguments,
    },
    /// Find everything that would stop the move; changes nothing
    #[command(after_help = "Examples:
  reshard check plan.toml
  reshard check plan.toml --sql")]
    Check {
        #[command(flatten)]
        plan: PlanFile,
        /// Print each grant, statement and lock that the move needs
        #[arg(long)]
        sql: bool,
    },
    /// Start or resume the move as far as `verified`, then keep streaming and obey the other commands
    #[command(after_help = "Examples:
  reshard run plan.toml --dry-run
  reshard run plan.toml --listen 9187
  reshard run plan.toml --until verified")]
    Run {
        #[command(flatten)]
        plan: PlanFile,
        /// Take the move to this phase, apply all that was committed before now, and exit
        #[arg(long, value_name = "PHASE", ignore_case = true)]
        until: Option<Goal>,
        /// Check, then count and checksum each flow, against the targets' rows if they have any; changes nothing
        #[arg(long, conflicts_with = "until")]
        dry_run: bool,
        /// Serve a status page, /metrics and /healthz, to anyone who can connect; a bare port means loopback
        #[arg(long, value_name = "ADDR", conflicts_with = "dry_run", value_parser = listen_address)]
        listen: Option<String>,
    },
    /// Show the phase, progress, lag, retained WAL and what to do next
    #[command(after_help = "Examples:
  reshard status plan.toml --watch
  reshard status plan.toml --json")]
    Status {
        #[command(flatten)]
        plan: PlanFile,
        /// Keep one screen current, with each table and flow
        #[arg(long, conflicts_with = "json")]
        watch: bool,
    },
    /// Show who asked for what, and each step and verification
    #[command(after_help = "Example:
  reshard history plan.toml --last 20")]
    History {
        #[command(flatten)]
        plan: PlanFile,
        /// Show only so many of the latest events
        #[arg(long, value_name = "N", default_value_t = 100_000)]
        last: u32,
    },
    /// Compare checksums under live writes, and name the rows that differ
    #[command(after_help = "Examples:
  reshard verify plan.toml
  reshard verify plan.toml --repair")]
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
    #[command(after_help = "Example:
  reshard rollback plan.toml")]
    Rollback(PlanFile),
    /// Verify, end the streams, and delete leftover rows on shards that stay; there is no rollback after it
    #[command(after_help = "Examples:
  reshard complete plan.toml
  reshard complete plan.toml --keep-rows --yes")]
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
    #[command(after_help = "Example:
  reshard abort plan.toml")]
    Abort {
        #[command(flatten)]
        plan: PlanFile,
        /// Go on without targets that do not answer, even if one holds the move's state
        #[arg(long)]
        force: bool,
    },
    /// After `complete`: remove the guards and the schema reshard
    #[command(after_help = "Example:
  reshard uninstall plan.toml")]
    Uninstall(PlanFile),
    /// Stop copying, verifying and cleanup until `resume`; the stream goes on
    #[command(after_help = "Example:
  reshard pause plan.toml")]
    Pause(PlanFile),
    /// End a pause
    #[command(after_help = "Example:
  reshard resume plan.toml")]
    Resume(PlanFile),
    /// Change the rates of a move under way
    #[command(after_help = "Examples:
  reshard throttle plan.toml 20MB/s
  reshard throttle plan.toml off --total 200MB/s
  reshard throttle plan.toml")]
    Throttle {
        #[command(flatten)]
        plan: PlanFile,
        #[command(flatten)]
        limits: super::steer::Limits,
    },
    /// Print the completions for a shell
    #[command(after_help = "Example:
  reshard completions bash > ~/.local/share/bash-completion/completions/reshard")]
    Completions { shell: clap_complete::Shell },
    /// Print the man page, or write one for each command
    #[command(after_help = "Examples:
  reshard man | man -l -
  reshard man /usr/local/share/man/man1")]
    Man {
        /// Where to write them
        folder: Option<PathBuf>,
    },
    /// Print the JSON Schema of a plan, for editors
    #[command(after_help = "Example:
  reshard schema > plan.schema.json")]
    Schema,
}

#[derive(Subcommand)]
pub enum Switch {
    /// Send reads to [to], which trails writes by the lag
    #[command(after_help = "Example:
  reshard switch reads plan.toml")]
    Reads(PlanFile),
    /// Pause the writers of moving keys for a moment, and make [to] their owner
    #[command(after_help = "Examples:
  reshard switch writes plan.toml --rehearse
  reshard switch writes plan.toml")]
    Writes {
        #[command(flatten)]
        plan: PlanFile,
        /// Go as far as the point of no return, undo it, and report the pause
        #[arg(long)]
        rehearse: bool,
    },
}

fn listen_address(text: &str) -> Result<String, &'static str> {
    match text.trim().rsplit_once(':').unwrap_or(("127.0.0.1", text.trim())) {
        (host, port) if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() => {
            Ok(format!("{host}:{port}"))
        }
        _ => Err("expected a port such as 9187, for this machine alone, or an address such as 0.0.0.0:9187"),
    }
}
