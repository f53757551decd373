//! Logs on stderr.

use clap::ValueEnum;
use indicatif::ProgressBar;
use std::io::{self, Write};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Keeps logs clear of the bar that it returns.
pub fn init(format: LogFormat) -> ProgressBar {
    let bar = if format == LogFormat::Json { ProgressBar::hidden() } else { ProgressBar::no_length() };
    let above = AboveBar(bar.clone());
    let filter = EnvFilter::try_from_env("RESHARD_LOG").unwrap_or_else(|_| EnvFilter::new("reshard=info"));
    let clock: fn(&mut Writer) -> std::fmt::Result = |line| write!(line, "{:.3}", jiff::Timestamp::now());
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_timer(clock)
        .with_writer(move || above.clone());
    match format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    bar
}

#[derive(Clone)]
struct AboveBar(ProgressBar);

impl Write for AboveBar {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A log that nobody reads must not stop a move.
        drop(self.0.suspend(|| io::stderr().write_all(line)));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
