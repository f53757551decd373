//! Arguments in; reports, progress and exit codes out.

mod analyze;
mod args;
mod compare;
mod confirm;
mod draw;
mod forecast;
mod inspect;
mod logs;
mod manual;
mod planner;
mod progress;
mod report;
mod route;
mod sources;
mod status;
mod steer;
mod watch;

use crate::driver::{self, watchdog};
use crate::error::{Context, Error, Result};
use crate::fleet::Fleet;
use crate::monitor::serve;
use crate::plan::{MAX_PLAN_BYTES, Plan};
use crate::state::{Phase, Wish};
use args::{Cli, Command, PlanFile, Switch};
use clap::Parser;
use indicatif::ProgressBar;
use logs::LogFormat;
use report::Output;
use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub async fn main() -> ExitCode {
    let cli = Cli::parse();
    let bar = logs::init(cli.log_format);
    let result = match &cli.command {
        // It needs no address, and writes its own output.
        Command::Route { plan, keys } => read_text(&plan.path)
            .and_then(|text| Plan::unexpanded(&text, &plan.path.display().to_string()))
            .and_then(|plan| route::run(&plan.topology, keys, cli.json))
            .map(|()| None),
        Command::Status { plan, watch: true } => async { watch::run(&open(plan, &bar)?.0).await.map(|()| None) }.await,
        _ => run(&cli, &bar).await.map(Some),
    };
    bar.finish_and_clear();
    let printed = result.and_then(|output| match output {
        Some(output) => print(&if cli.json { output.json(true).to_string() } else { output.text }),
        None => Ok(()),
    });
    let Err(error) = printed.map_err(Error::with_remedy) else { return ExitCode::SUCCESS };
    match cli.log_format {
        LogFormat::Text => drop(writeln!(io::stderr(), "error: {error}")),
        LogFormat::Json => tracing::error!(exit_code = error.kind as u8, "{error}"),
    }
    if cli.json {
        drop(print(&Output::of_error(&error).json(false).to_string()));
    }
    ExitCode::from(error.kind as u8)
}

/// A reader that has gone away changes nothing about the outcome.
fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::failed(format!(
            "the command has done its work, and cannot write its output: {error}; send that elsewhere"
        ))),
        _ => Ok(()),
    }
}

async fn run(cli: &Cli, bar: &ProgressBar) -> Result<Output> {
    let (plan, wish) = match cli.command {
        Command::Demo => return crate::demo::run().await.and_then(report::demo),
        Command::Route { .. } => unreachable!("it has no output to return"),
        Command::Analyze(ref analyze) => return analyze.run().await,
        Command::Plan(ref planner) => return planner.run(cli.json).await,
        Command::Check { ref plan, sql } => {
            let (fleet, _shown) = open(plan, bar)?;
            return watchdog::beside(&fleet, false, inspect::check(&fleet, sql)).await;
        }
        Command::Run { ref plan, dry_run: true, .. } => {
            let (fleet, _shown) = open(plan, bar)?;
            return watchdog::beside(&fleet, false, inspect::dry_run(&fleet)).await;
        }
        Command::Pause(ref plan) => return steer::pause(&open(plan, bar)?.0, true).await,
        Command::Resume(ref plan) => return steer::pause(&open(plan, bar)?.0, false).await,
        Command::Throttle { ref plan, ref limits } => return steer::throttle(&open(plan, bar)?.0, limits).await,
        Command::Uninstall(ref plan) => {
            let (fleet, _shown) = open(plan, bar)?;
            confirm::uninstall(&fleet, cli.yes)?;
            return driver::uninstall(&fleet).await.map(report::uninstalled);
        }
        Command::Status { ref plan, .. } => return status::show(&open(plan, bar)?.0).await,
        Command::History { ref plan, last } => return status::history(&open(plan, bar)?.0, last).await,
        Command::Completions { shell } => return Ok(manual::completions(shell)),
        Command::Man { ref folder } => return manual::man(folder.as_deref()),
        Command::Schema => return Ok(manual::schema()),
        Command::Run { ref plan, until, .. } => (plan, until.map_or(Wish::Run, Wish::Reach)),
        Command::Verify { ref plan, repair } => (plan, Wish::Verify { repair }),
        Command::Switch(Switch::Reads(ref plan)) => (plan, Wish::SwitchReads),
        Command::Switch(Switch::Writes { ref plan, rehearse }) => {
            (plan, if rehearse { Wish::Rehearse } else { Wish::SwitchWrites })
        }
        Command::Rollback(ref plan) => (plan, Wish::Rollback),
        Command::Complete { ref plan, keep_rows, force } => (plan, Wish::Complete { keep_rows, force }),
        Command::Abort { ref plan, force } => (plan, Wish::Abort { force }),
    };
    let (fleet, _shown) = open(plan, bar)?;
    let _served = match &cli.command {
        Command::Run { listen: Some(address), .. } => Some(serve::start(&fleet, address).await?),
        _ => None,
    };
    let warnings = confirm::wish(&fleet, wish, cli.yes).await?;
    let (stop, _listening) = stop_on_signal()?;
    let granted = driver::grant(&fleet, wish, &stop).await?;
    let phase = granted.answer.phase;
    if granted.drove && !matches!(phase, Phase::Completed | Phase::Aborted) {
        tracing::warn!(
            "nothing streams once this exits, and the shards keep their WAL until `reshard run {}` does",
            plan.path.display()
        );
    }
    if granted.drove && phase == Phase::ReadsSwitched {
        tracing::warn!("reads fall back to `[from]` while no driver runs");
    }
    let mut output = report::answer(&fleet.plan, wish, &granted.answer)?;
    output.fields["warnings"] = serde_json::json!(warnings);
    Ok(output)
}

fn read_text(file: &std::path::Path) -> Result<String> {
    let path = file.display().to_string();
    let mut text = String::new();
    let unreadable = |error: io::Error| match error.kind() {
        io::ErrorKind::InvalidData => Error::usage("a plan must be saved as UTF-8"),
        io::ErrorKind::NotFound => Error::usage("there is no such file; name a plan, or write one with `reshard plan`"),
        _ => Error::usage(error.to_string()),
    };
    let read = std::fs::File::open(file).and_then(|file| file.take(MAX_PLAN_BYTES + 1).read_to_string(&mut text));
    if read.map_err(unreadable).context(&path)? as u64 > MAX_PLAN_BYTES {
        return Err(Error::usage(format!("{path}: a plan is at most {} MiB", MAX_PLAN_BYTES >> 20)));
    }
    Ok(text)
}

/// The fleet's progress is shown for as long as the handle lives.
fn open(file: &PlanFile, bar: &ProgressBar) -> Result<(Fleet, AbortOnDropHandle<()>)> {
    let plan =
        Plan::parse(&read_text(&file.path)?, &file.path.display().to_string(), &|name| std::env::var(name).ok())?;
    let fleet = Fleet::new(plan)?;
    let shown = AbortOnDropHandle::new(tokio::spawn(progress::show(fleet.progress.clone(), bar.clone())));
    Ok((fleet, shown))
}

fn stop_on_signal() -> Result<(CancellationToken, AbortOnDropHandle<()>)> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Under nohup neither is a terminal, and the signal must stay ignored.
    let on_terminal = io::stdin().is_terminal() || io::stderr().is_terminal();
    let mut hangup = signal(if on_terminal { SignalKind::hangup() } else { SignalKind::terminate() })?;
    let stop = CancellationToken::new();
    let stopping = stop.clone().drop_guard();
    let listening = tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
        drop(stopping);
    });
    Ok((stop, AbortOnDropHandle::new(listening)))
}
