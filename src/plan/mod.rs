//! The plan file: one move, described in TOML. No I/O.

mod draft;
mod fault;
mod hooks;
mod map;
mod pins;
mod placement;
mod schemes;
mod settings;
mod standing;
mod tables;
mod throttle;

pub use draft::{Draft, Note, printable};
pub use hooks::Hooks;
pub use map::{KeyTypes, Location, Map};
pub use settings::suggestion;
pub use standing::{Standing, check_name, default_spec, expand};
pub use tables::{TableName, TableRule, Tables};
pub use throttle::{Rate, Rates, Throttle, parse_rate};

use crate::error::Result;
use crate::placement::{Side, Topology};
use fault::Fault;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use toml::Spanned;

pub const MAX_PLAN_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct Plan {
    pub name: String,
    pub control: Address,
    /// By [`crate::placement::ShardId`]. Shards that neither placement names are left out.
    pub addresses: Vec<Address>,
    pub tables: Tables,
    pub topology: Topology,
    pub scatter_queries_filtered: bool,
    pub sequences: SequenceMode,
    pub throttle: Throttle,
    pub cutover: Cutover,
    pub hooks: Hooks,
    /// The file that it was read from.
    pub path: String,
}

/// A connection string with its variables filled in. It may hold a password.
#[derive(Clone)]
pub struct Address {
    pub conninfo: String,
    /// `file:line`, for errors.
    pub origin: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SequenceMode {
    Interleave,
    Continue,
    Leave,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cutover {
    pub max_lag: Duration,
    pub max_pause: Duration,
    pub timeout: Duration,
}

type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: Text,
    control: Option<Text>,
    scatter_queries: Option<Text>,
    sequences: Option<Text>,
    shards: BTreeMap<Text, Text>,
    #[serde(default)]
    tables: BTreeMap<Text, Spanned<toml::Value>>,
    from: Spanned<placement::Section>,
    to: Spanned<placement::Section>,
    #[serde(default)]
    throttle: throttle::Section,
    #[serde(default)]
    cutover: CutoverSection,
    #[serde(default)]
    hooks: hooks::Section,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct CutoverSection {
    max_lag: Option<Text>,
    max_pause: Option<Text>,
    timeout: Option<Text>,
}

impl Plan {
    /// `path` appears in errors; `env` looks up a `${VARIABLE}`.
    pub fn parse(text: &str, path: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        Self::read(text, path, env).map_err(|fault| fault.render(text, path))
    }

    fn read(text: &str, path: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<Self, Fault> {
        let file: File = toml::from_str(text)?;
        settings::name(&file.name)?;
        let tables = Tables::read(&file.tables)?;
        let [from, to] = placement::read_both(&file.from, &file.to, &file.shards, tables.changes_a_key())?;
        let mut topology = Topology::new(from, to, !tables.changes_a_key());
        for rule in file.tables.values() {
            tables::add_flow(rule, &mut topology)?;
        }
        if topology.moves_nothing() {
            return Err(Fault::at(
                &file.to,
                "`[to]` gives every key the owner that `[from]` does, so nothing would move",
            ));
        }
        if topology.needs_key() && file.tables.is_empty() {
            return Err(Fault::at(
                &file.to,
                "a move between several shards needs `[tables]`, such as \"*\" = \"tenant_id\"",
            ));
        }

        let line_starts: Vec<_> = text.match_indices('\n').map(|(at, _)| at + 1).collect();
        let address = |conninfo: &Text| -> Result<Address, Fault> {
            let line = line_starts.partition_point(|&start| start <= conninfo.span().start) + 1;
            Ok(Address { conninfo: settings::expand(conninfo, env)?, origin: format!("{path}:{line}") })
        };
        let addresses = topology.names().iter().map(|name| address(&file.shards[name.as_str()]));
        let addresses = addresses.collect::<Result<Vec<_>, _>>()?;
        let control = match &file.control {
            Some(control) => address(control)?,
            None => addresses[topology.leader(Side::To).0].clone(),
        };

        let modes = [
            ("interleave", SequenceMode::Interleave),
            ("continue", SequenceMode::Continue),
            ("leave", SequenceMode::Leave),
        ];
        let sequences = match &file.sequences {
            Some(word) => settings::word(word, &modes)?,
            None if topology.needs_key() => SequenceMode::Interleave,
            None => SequenceMode::Continue,
        };
        let filtered = file.scatter_queries.map(|word| settings::word(&word, &[("filtered", ())]));
        Ok(Self {
            name: file.name.into_inner(),
            hooks: Hooks::read(&file.hooks)?,
            path: path.to_owned(),
            control,
            addresses,
            tables,
            topology,
            scatter_queries_filtered: filtered.transpose()?.is_some(),
            sequences,
            throttle: Throttle::read(&file.throttle)?,
            cutover: Cutover {
                max_lag: settings::duration(&file.cutover.max_lag, Duration::from_secs(1))?,
                max_pause: settings::duration(&file.cutover.max_pause, Duration::from_millis(500))?,
                timeout: settings::duration(&file.cutover.timeout, Duration::from_secs(60))?,
            },
        })
    }

    /// The part that may not change once the move has started, by setting.
    pub fn essence(&self) -> serde_json::Value {
        serde_json::json!({
            "tables": self.tables,
            "from": self.topology.placement(Side::From).spec(),
            "to": self.topology.placement(Side::To).spec(),
            "sequences": self.sequences,
            "flows": self.topology.all().map(|shard| self.topology.neighbours(shard)).collect::<Vec<_>>(),
        })
    }
}
