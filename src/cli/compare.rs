//! `reshard plan --compare`.

use super::draw::{paragraph, percent, table};
use super::report::Output;
use crate::advisor::compare::{self, Contest, MAX_KEYS, MAX_SHARDS};
use crate::advisor::{Origin, Start};
use crate::error::{Context, Error, Result};
use crate::text::count;
use clap::Args;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const MAX_KEY_FILE_BYTES: u64 = 256 << 20;
const SHARDS: usize = 4;
const SYNTHETIC_KEYS: usize = 100_000;

#[derive(Args)]
#[group(skip)]
pub struct Compare {
    /// Write no plan, and set the schemes side by side: on the keys of SOURCE, of --keys, or synthetic ones
    #[arg(long)]
    pub compare: bool,
    /// One key a line, each with a tab and its weight if you like; - is stdin
    #[arg(long, value_name = "FILE", requires = "compare", conflicts_with_all = ["sources", "key"])]
    keys: Option<PathBuf>,
    /// How many synthetic keys [default: 100000]
    #[arg(long, value_name = "N", requires = "compare", conflicts_with_all = ["sources", "key", "keys"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_KEYS as i64))]
    synthetic: Option<u32>,
    /// The exponent of their Zipf weights: 0 makes all alike, and 1 is typical of tenants [default: 0]
    #[arg(long, value_name = "EXPONENT", requires = "compare", conflicts_with_all = ["sources", "key", "keys"])]
    #[arg(value_parser = exponent)]
    zipf: Option<f64>,
}

fn exponent(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|exponent| (0.0..=4.0).contains(exponent)).ok_or("expected a number from 0 to 4")
}

impl Compare {
    pub async fn run(&self, origin: Option<Origin>, shards: Option<usize>) -> Result<Output> {
        if shards.is_some_and(|shards| !(2..=MAX_SHARDS).contains(&shards)) {
            return Err(Error::usage(format!("--compare takes 2 to {MAX_SHARDS} shards")));
        }
        let (comparison, kind) = match (origin, &self.keys) {
            (Some(origin), _) => {
                let start = Start::find(origin).await?;
                start.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                let in_service = Some(start.shard_count().min(MAX_SHARDS)).filter(|&count| count > 1);
                (compare::compare(start.keys(), shards.or(in_service).unwrap_or(SHARDS))?, "sampled key")
            }
            (None, Some(path)) => {
                let text = read(path).context(path.display())?;
                let keys = compare::listed(&text).context(path.display())?;
                (compare::compare(keys, shards.unwrap_or(SHARDS))?, "key")
            }
            (None, None) => {
                let keys = compare::synthetic(
                    self.synthetic.map_or(SYNTHETIC_KEYS, |it| it as usize),
                    self.zipf.unwrap_or(0.0),
                );
                (compare::compare(keys, shards.unwrap_or(SHARDS))?, "synthetic key")
            }
        };
        Ok(Output { text: text(&comparison, kind), fields: serde_json::json!(comparison) })
    }
}

fn read(path: &Path) -> Result<String> {
    let unreadable = |error: io::Error| Error::usage(error.to_string());
    let file: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(std::fs::File::open(path).map_err(unreadable)?) };
    let text = io::read_to_string(file.take(MAX_KEY_FILE_BYTES + 1)).map_err(unreadable)?;
    if text.len() as u64 > MAX_KEY_FILE_BYTES {
        return Err(Error::usage(format!("a list of keys is at most {} MiB", MAX_KEY_FILE_BYTES >> 20)));
    }
    Ok(text)
}

fn text(comparison: &Contest, kind: &str) -> String {
    let (shards, skew) = (comparison.shards, |skew: f64| format!("{skew:.2}"));
    let heading = format!(
        "{} on {shards} shards; the largest key has {} of the weight",
        count(comparison.keys as u64, kind),
        percent(comparison.largest_key_share)
    );
    let rows = comparison.schemes.iter().map(|row| {
        let [add, drain] = [&row.add, &row.drain].map(|it| vec![percent(it.share_moved), skew(it.skew)]);
        [vec![row.scheme.to_owned(), skew(row.skew)], add, drain].concat()
    });
    let [add, drain] = [shards + 1, shards].map(|count| percent(1.0 / count as f64));
    let ideal = ["(ideal)", "1.00", &add, "1.00", &drain, "1.00"].map(str::to_owned).to_vec();
    let header = ["scheme", "skew", "adding one moves", "skew", "draining s0 moves", "skew"];
    let mut lines = vec![paragraph("", &heading), table(&header, rows.chain([ideal]))];
    lines.push("\nSkew is the largest shard over the mean.".to_owned());
    if comparison.keys_tried < comparison.keys {
        lines
            .push(format!("The figures are from a weighted sample of {}.", count(comparison.keys_tried as u64, "key")));
    }
    lines.extend(comparison.left_out.iter().map(|(scheme, why)| paragraph("", &format!("Without {scheme}: {why}."))));
    lines.join("\n")
}
