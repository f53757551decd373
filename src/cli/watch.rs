//! `reshard status --watch`: the whole move on one screen, with no colour.

use super::draw::label;
use super::status::{LABEL_WIDTH, facts};
use crate::error::{Error, Result};
use crate::fleet::{Fleet, FlowReading, TableReading};
use crate::monitor::{Monitor, Status};
use crate::pg::sql;
use crate::state::Phase;
use crate::text::{printable, size};
use console::{Alignment, Term, pad_str, truncate_str};
use indicatif::HumanCount;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(1);
const SPARKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const SPARKLINE: usize = 16;
/// So that a lag of a few milliseconds looks as flat as it is.
const LEAST_LAG_SCALE_SECONDS: f64 = 0.1;
const NAME_WIDTH: usize = 22;
const BAR: usize = 30;
/// Of one reason.
const MOST_LINES: usize = 4;
const STEPS: [&str; 7] = ["copy", "catch up", "verify", "verified", "reads", "writes", "completed"];

/// By source and target, the latest rates and lags.
type Trends = BTreeMap<(String, String), VecDeque<[f64; 2]>>;

/// Ends when the move does, or when nobody reads.
pub async fn run(fleet: &Fleet) -> Result<()> {
    let (mut monitor, mut trends) = (Monitor::new(fleet), Trends::new());
    let (mut status, mut trouble) = (monitor.look(0).await?.0, None);
    let on_terminal = io::stdout().is_terminal();
    let mut start = if on_terminal { "\x1b[H\x1b[2J" } else { "" };
    loop {
        let (height, width) =
            Term::stdout().size_checked().map_or((usize::MAX, 80), |(rows, columns)| (rows.into(), columns.into()));
        let lines = screen(&status, &trends, trouble.as_ref(), width, height.saturating_sub(1));
        // Writing over the last screen does not flicker, as clearing it would.
        let (line_end, end) = if on_terminal { ("\x1b[K\n", "\x1b[J") } else { ("\n", "\n") };
        let text = format!("{start}{}{line_end}{end}", lines.join(line_end));
        if io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()).is_err() || status.next.is_none()
        {
            return Ok(());
        }
        start = if on_terminal { "\x1b[H" } else { "" };
        tokio::time::sleep(INTERVAL).await;
        trouble = monitor.look(0).await.map(|(now, _)| status = now).err();
        for flow in status.flows.iter().filter(|_| trouble.is_none()) {
            let trend = trends.entry((flow.source.clone(), flow.target.clone())).or_default();
            trend.extend(flow.rows_per_second.zip(flow.lag_seconds).map(<[_; 2]>::from));
            trend.drain(..trend.len().saturating_sub(SPARKLINE));
        }
    }
}

fn screen(status: &Status, trends: &Trends, trouble: Option<&Error>, width: usize, height: usize) -> Vec<String> {
    // Writing in the last column would make some terminals wrap.
    let width = width.max(LABEL_WIDTH + 10) - 1;
    let step = |(name, phase): (&str, Phase)| {
        if phase == status.phase { format!("[{}]", name.to_uppercase()) } else { name.to_owned() }
    };
    let mut lines = vec![
        format!("{}: {} at {:.0}", label(Some(&status.name), None), status.phase, jiff::Timestamp::now()),
        sql::join(STEPS.into_iter().zip(Phase::COURSE).map(step), " > "),
        String::new(),
    ];
    for (name, value) in
        trouble.map(|error| ("OUT OF DATE", printable(&error.message))).into_iter().chain(facts(status))
    {
        let wrapped = textwrap::wrap(&value, width - LABEL_WIDTH);
        let names = [name].into_iter().chain(std::iter::repeat(""));
        lines.extend(
            names.zip(wrapped.iter().take(MOST_LINES)).map(|(name, line)| format!("{name:<LABEL_WIDTH$}{line}")),
        );
        lines.extend(
            (wrapped.len() > MOST_LINES).then(|| format!("{:LABEL_WIDTH$}... `reshard status` has the rest", "")),
        );
    }

    let progress = status.progress.as_ref().filter(|reading| reading.total > 0);
    let tables = progress.map_or(&[][..], |reading| &reading.tables);
    let mut flows: Vec<_> = status.flows.iter().collect();
    // Each list has a blank line and a heading. They share the room, and one takes what the other leaves.
    let room =
        height.saturating_sub(lines.len() + 2 * (usize::from(!tables.is_empty()) + usize::from(!flows.is_empty())));
    let flow_room = flows.len().min(room - tables.len().min(room / 2));
    if let Some(reading) = progress {
        lines.extend([String::new(), format!("tables: {} of {} done", reading.tables_done, reading.tables_total)]);
        lines.extend(tables.iter().take(room - flow_room).map(table));
    }
    if !flows.is_empty() {
        let mut heading = "flow".to_owned();
        if flow_room < flows.len() {
            flows.sort_by(|a, b| b.lag_seconds.unwrap_or(0.0).total_cmp(&a.lag_seconds.unwrap_or(0.0)));
            heading = format!("slowest {flow_room} of {} flows", flows.len());
        }
        lines.extend([String::new(), format!("{heading:NAME_WIDTH$} {:>10} {:SPARKLINE$} {:>9}", "rows/s", "", "lag")]);
        lines.extend(flows.into_iter().take(flow_room).map(|it| flow(it, trends)));
    }
    lines.iter().take(height).map(|line| truncate_str(line.trim_end(), width, "").into_owned()).collect()
}

fn name(text: &str) -> String {
    pad_str(&printable(text), NAME_WIDTH, Alignment::Left, Some("~")).into_owned()
}

fn table(TableReading { table, done, total }: &TableReading) -> String {
    let share = if done == total { 1.0 } else { *done as f64 / *total as f64 };
    let bar = "#".repeat((share * BAR as f64) as usize);
    format!("{} [{bar:.<BAR$}] {:>3}% of {}", name(table), (100.0 * share) as u8, size(*total))
}

fn flow(flow: &FlowReading, trends: &Trends) -> String {
    let trend = trends.get(&(flow.source.clone(), flow.target.clone()));
    let sparkline = |index: usize, least: f64| -> String {
        let values = trend.into_iter().flatten().map(|sample| sample[index]);
        let scale = values.clone().fold(least, f64::max);
        values.map(|value| SPARKS[(value / scale * (SPARKS.len() - 1) as f64).round() as usize]).collect()
    };
    format!(
        "{} {:>10} {:SPARKLINE$} {:>9} {}",
        name(&format!("{} -> {}", flow.source, flow.target)),
        flow.rows_per_second.map_or("-".to_owned(), |rate| HumanCount(rate as u64).to_string()),
        sparkline(0, 1.0),
        flow.lag_seconds.map_or("-".to_owned(), |lag| format!("{lag:.2} s")),
        sparkline(1, LEAST_LAG_SCALE_SECONDS)
    )
}
