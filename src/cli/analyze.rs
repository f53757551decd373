//! `reshard analyze`.

use super::draw::{bar, label, paragraph, percent, table};
use super::report::Output;
use super::sources::{self, Sample};
use crate::advisor::analysis::{self, Analysis, Candidate, Options, TrapKind, Writes};
use crate::advisor::name_all;
use crate::error::Result;
use crate::pg::sql;
use crate::text::{count, size};
use clap::Args;
use indicatif::HumanCount;
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Args)]
pub struct Analyze {
    /// The database, or each shard; NAME=URL gives it a name
    #[arg(value_name = "URL", required = true)]
    databases: Vec<String>,
    /// Show the hot values of this column, and not of the best candidate
    #[arg(long, value_name = "COLUMN")]
    key: Option<String>,
    /// How many candidates and hot values to show
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    top: u16,
    /// Count writes for this long, through a temporary replication slot; "off" makes no slot
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = watch_length)]
    watch_writes: Duration,
    #[command(flatten)]
    sample: Sample,
}

fn watch_length(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_lowercase();
    let text = if text == "off" || text == "0" { "0s" } else { &text };
    let length = text.parse::<jiff::SignedDuration>().ok().and_then(|signed| signed.try_into().ok());
    length
        .filter(|length| *length <= Duration::from_hours(1))
        .ok_or("expected a duration up to 1h, such as 10s, or off")
}

impl Analyze {
    pub async fn run(&self) -> Result<Output> {
        let (key, top, sample_bytes) = (self.key.clone(), self.top.into(), self.sample.bytes);
        let options = Options { key, top, sample_bytes, watch: self.watch_writes };
        let found = analysis::analyze(name_all(&sources::databases(&self.databases)?), &options).await?;
        let mut sections = vec![shards(&found), candidates(&found.candidates)];
        sections.extend(traps(&found.candidates));
        sections.push(largest_keys(&found));
        sections.extend(found.writes.iter().map(|writes| busiest_keys(&found.key, writes)));
        sections.extend(found.notes.iter().map(|note| paragraph("", &format!("{note}."))));
        Ok(Output { text: sections.join("\n\n"), fields: serde_json::json!(found) })
    }
}

fn shards(found: &Analysis) -> String {
    let largest = found.shards.iter().map(|shard| shard.bytes).max().unwrap_or(0);
    let rows = found.shards.iter().map(|it| {
        let name = label(Some(&it.shard), Some(16));
        vec![name, HumanCount(it.rows).to_string(), size(it.bytes), size(it.disk_bytes), bar(it.bytes, largest)]
    });
    let basis = if found.sampled { "a sample of pages" } else { "every row" };
    let sizes = table(&["shard", "rows", "size", "on disk", ""], rows);
    format!("Size of {}, from {basis}\n{sizes}", count(found.tables as u64, "table"))
}

fn candidates(candidates: &[Candidate]) -> String {
    let round = |share: f64| format!("{:.0}%", 100.0 * share);
    let rows = candidates.iter().map(|it| {
        let links = it.foreign_keys_kept + it.foreign_keys_at_risk;
        vec![
            label(Some(&it.column), Some(16)),
            format!("{:.0}", it.score),
            HumanCount(it.distinct).to_string(),
            percent(it.largest_share),
            round(it.table_share),
            round(it.data_share),
            if links == 0 { "-".to_owned() } else { format!("{}/{links}", it.foreign_keys_kept) },
            it.query_share.map_or("-".to_owned(), round),
        ]
    });
    let legend = "largest: the heaviest value's share. tables, data: how much carries the column. links: foreign keys \
                  kept on one shard. queries: calls that name it.";
    let header = ["column", "score", "distinct", "largest", "tables", "data", "links", "queries"];
    format!("Candidate keys\n{}\n{}", table(&header, rows), paragraph(" ", legend))
}

fn traps(candidates: &[Candidate]) -> Option<String> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for candidate in candidates {
        for trap in &candidate.traps {
            by_kind.entry(trap.kind).or_default().push(format!("{} ({})", candidate.column, trap.detail));
        }
    }
    let warning = |(kind, columns): (&TrapKind, &Vec<String>)| {
        let what = match kind {
            TrapKind::FewValues => "Few distinct values cannot be spread evenly",
            TrapKind::Null => "NULL collects rows, which all go to one shard",
            TrapKind::Default => "A default value collects rows, which all go to one shard",
            TrapKind::HotValue => "One value has much of the data, and a key is never divided",
            TrapKind::Grows => "Under range placement, a growing key sends all new values to the last shard",
            TrapKind::Unrelated => "Tables share the name and not its meaning, so related rows would part",
        };
        paragraph(" - ", &format!("{what}: {}.", sql::list(columns)))
    };
    (!by_kind.is_empty()).then(|| format!("Warnings\n{}", sql::join(by_kind.iter().map(warning), "\n")))
}

/// Long keys get their room from the bars.
fn keys(header: &[&str], rows: Vec<(Option<&str>, Vec<String>, u64)>) -> String {
    let largest = rows.iter().map(|row| row.2).max().unwrap_or(0);
    let is_wide = rows.iter().any(|row| label(row.0, None).chars().count() > 20);
    let row = |(key, figures, value): (Option<&str>, _, u64)| {
        [vec![label(key, None)], figures, vec![bar(value, largest * if is_wide { 3 } else { 1 })]].concat()
    };
    table(header, rows.into_iter().map(row))
}

fn largest_keys(found: &Analysis) -> String {
    let column = label(Some(&found.key), None);
    if found.largest_keys.is_empty() {
        return format!("The tables that carry {column} have no rows.");
    }
    let rows = found.largest_keys.iter().map(|it| {
        (it.key.as_deref(), vec![HumanCount(it.rows).to_string(), size(it.bytes), percent(it.share)], it.bytes)
    });
    format!("Largest values of {column}\n{}", keys(&["key", "rows", "size", "share", ""], rows.collect()))
}

fn busiest_keys(column: &str, writes: &Writes) -> String {
    let (column, seconds) = (label(Some(column), None), writes.seconds);
    let seen = format!("{} in {seconds:.1} s", count(writes.changes, "changed row"));
    let keyless = HumanCount(writes.changes_without_key);
    let keyless = if keyless.0 > 0 { format!(", {keyless} of them logged without it") } else { String::new() };
    if writes.keys.is_empty() {
        return paragraph("", &format!("No write to a value of {column} was seen: {seen}."));
    }
    let rows = writes.keys.iter();
    let rows =
        rows.map(|it| (it.key.as_deref(), vec![HumanCount(it.changes).to_string(), percent(it.share)], it.changes));
    let heading = paragraph("", &format!("Most written values of {column}, from {seen}{keyless}"));
    format!("{heading}\n{}", keys(&["key", "writes", "share", ""], rows.collect()))
}
