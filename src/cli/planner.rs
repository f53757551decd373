//! `reshard plan`.

use super::compare::Compare;
use super::draw::paragraph;
use super::forecast;
use super::report::Output;
use super::sources::{self, Sample};
use crate::advisor::{self, Database, Origin, Proposal, Request, Start};
use crate::error::{Context, Error, Result};
use crate::pg::sql;
use crate::plan::{Outset, check_name};
use crate::text::count;
use clap::Args;
use clap::builder::PossibleValuesParser;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The most decisions, or variables, that are repeated beside the forecast.
const MOST_LISTED: usize = 8;
const SCHEMES: [&str; 6] = ["slots", "ring", "rendezvous", "jump", "modulo", "range"];

#[derive(Args)]
#[command(after_help = "Examples:
  reshard plan postgres://db/shop --key tenant_id --shards 4 -o first.toml
  reshard plan first.toml --add s4=postgres://db4/shop -o grow.toml
  reshard plan postgres://db0/shop --isolate 42
  reshard plan --compare")]
pub struct Planner {
    /// The last plan, or a database's URL; NAME=URL gives a shard its name or another address
    #[arg(value_name = "SOURCE", required_unless_present = "compare")]
    sources: Vec<String>,
    /// The shard key of a first plan; again for each part of a compound key
    #[arg(long, value_name = "COLUMN")]
    key: Vec<String>,
    /// How many shards are to serve; new ones are named for you [first plan: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    shards: Option<u16>,
    #[command(flatten, next_help_heading = "The move")]
    change: Change,
    #[command(flatten, next_help_heading = "Comparing schemes")]
    compare: Compare,
    #[command(flatten, next_help_heading = "Options")]
    sample: Sample,
}

#[derive(Args)]
#[group(conflicts_with = "compare")]
struct Change {
    /// A new shard
    #[arg(long, value_name = "NAME[=URL]", num_args = 1..)]
    add: Vec<String>,
    /// Move all off a shard
    #[arg(long, value_name = "SHARD")]
    drain: Vec<String>,
    /// Even out the shards' bytes
    #[arg(long)]
    rebalance: bool,
    /// Give a key a new shard of its own
    #[arg(long, value_name = "KEY", allow_negative_numbers = true)]
    isolate: Vec<String>,
    /// Move the isolated keys to this shard instead
    #[arg(long, value_name = "SHARD", requires = "isolate")]
    onto: Option<String>,
    /// Give a new shard the half of this one above the median of its data
    #[arg(long, value_name = "SHARD")]
    split: Vec<String>,
    /// Place keys by this scheme [first plan: slots, or range for a date]
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(SCHEMES))]
    scheme: Option<String>,
    /// The scheme's hash, if not its default; with range, it makes hash ranges
    #[arg(long, requires = "scheme")]
    hash: Option<String>,
    /// In a first plan, keep the database as one of the shards
    #[arg(long)]
    in_place: bool,
    /// State scatter_queries = "filtered": every query names a key, or has reshard.owns(key)
    #[arg(long)]
    scatter_queries_filtered: bool,
    /// The name of the move
    #[arg(long)]
    name: Option<String>,
    /// Write the plan to this new file, and not to stdout
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Planner {
    pub async fn run(&self, json: bool) -> Result<Output> {
        let shards = self.shards.map(usize::from);
        if self.compare.compare {
            let origin = (!self.sources.is_empty()).then(|| self.origin()).transpose()?;
            return self.compare.run(origin, shards).await;
        }
        let (request, output) = (self.change.request(shards)?, self.change.output.as_deref());
        if let Some(path) = output.filter(|path| path.symlink_metadata().is_ok()) {
            return Err(Error::usage(format!("{} exists, and is never overwritten", path.display())));
        }
        let proposal = advisor::propose(&Start::find(self.origin()?).await?, &request)?;
        if let Some(path) = output {
            let written = std::fs::File::create_new(path).and_then(|mut file| writeln!(file, "{}", proposal.plan));
            written.map_err(|error| Error::usage(error.to_string())).context(path.display())?;
        }
        if !json {
            drop(writeln!(io::stderr(), "{}\n", summary(&proposal)));
        }
        let fields = serde_json::json!(proposal);
        let wrote = |path: &Path| format!("Wrote {0}, and started nothing.\nNext: reshard check {0}", path.display());
        Ok(Output { text: output.map_or(proposal.plan, wrote), fields })
    }

    fn origin(&self) -> Result<Origin> {
        // What may be a mistyped URL must not be repeated as the name of a missing file.
        let is_address = |source: &str| sources::is_database(source) || source.contains('@') || source.is_empty();
        let is_file = |source: &&String| Path::new(source).exists() || !is_address(source);
        let (files, databases): (Vec<_>, Vec<_>) = self.sources.iter().partition(is_file);
        let databases = sources::databases(databases)?;
        let outset = match files[..] {
            [] => None,
            [_] if databases.iter().any(|database| database.name.is_empty()) => {
                return Err(Error::usage("beside a plan, an address needs the name of its shard: NAME=URL"));
            }
            [path] => Some(Outset::after(&super::read_text(Path::new(path))?, path)?),
            _ => return Err(Error::usage("give one plan, the last that has run, or else URLs")),
        };
        Ok(Origin { outset, databases, key: self.key.clone(), sample_bytes: self.sample.bytes })
    }
}

impl Change {
    fn request(&self, shards: Option<usize>) -> Result<Request> {
        let new_shard = |argument: &String| {
            let (name, address) = argument.split_once('=').map_or((&**argument, None), |(name, it)| (name, Some(it)));
            check_name(name).context("--add takes NAME or NAME=URL")?;
            let given = address.map(sources::database);
            let conninfo = given.transpose().context(format_args!("--add {name}"))?.map(|it| it.conninfo);
            Ok(Database { name: name.to_owned(), conninfo: conninfo.unwrap_or_default() })
        };
        self.name.iter().try_for_each(|name| check_name(name)).context("--name")?;
        Ok(Request {
            name: self.name.clone(),
            shards,
            add: self.add.iter().map(new_shard).collect::<Result<_>>()?,
            drain: self.drain.clone(),
            rebalance: self.rebalance,
            isolate: self.isolate.clone(),
            onto: self.onto.clone(),
            split: self.split.clone(),
            scheme: self.scheme.as_deref().map(str::to_lowercase),
            hash: self.hash.clone(),
            in_place: self.in_place,
            scatter_queries_filtered: self.scatter_queries_filtered,
        })
    }
}

fn summary(Proposal { forecast, decisions, variables, warnings, .. }: &Proposal) -> String {
    let mut sections = vec![forecast::flows(forecast), forecast::outlook(forecast)];
    sections.extend(warnings.iter().map(|warning| paragraph("warning: ", warning)));
    if !decisions.is_empty() {
        let mut lines = vec![format!("The plan marks {} with DECIDE:", count(decisions.len() as u64, "choice"))];
        lines.extend(decisions.iter().take(MOST_LISTED).map(|decision| paragraph(" - ", decision)));
        lines.extend((decisions.len() > MOST_LISTED).then(|| " - and more".to_owned()));
        sections.push(lines.join("\n"));
    }
    if !variables.is_empty() {
        let more = (variables.len() > MOST_LISTED).then_some("and the others under [shards]");
        let names = sql::list(variables.values().map(String::as_str).take(MOST_LISTED).chain(more));
        sections.push(paragraph("", &format!("The plan holds no password. Set the addresses in {names}.")));
    }
    sections.join("\n\n")
}
