//! The plan file: one move, described in TOML. No I/O.

mod draft;
mod fault;
mod hooks;
mod map;
mod outset;
mod pins;
mod placement;
mod schema;
mod schemes;
mod settings;
mod tables;
mod throttle;

pub use draft::{Draft, Note};
pub use hooks::Hooks;
pub use map::{KeyTypes, Location, Map};
pub use outset::{Outset, check_name, default_spec, expand};
pub use schema::json_schema;
pub use settings::suggestion;
pub use tables::{TableName, TableRule, Tables};
pub use throttle::{Rate, Rates, ThrottleSettings, parse_rate};

use crate::error::Result;
use crate::placement::{Side, Topology};
use fault::Fault;
use schemars::JsonSchema;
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
    pub throttle: ThrottleSettings,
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

const SEQUENCE_MODES: [(&str, SequenceMode); 3] =
    [("interleave", SequenceMode::Interleave), ("continue", SequenceMode::Continue), ("leave", SequenceMode::Leave)];

type Text = Spanned<String>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "A reshard plan")]
struct File {
    /// Each move needs a new one.
    #[schemars(with = "String", pattern("^[A-Za-z0-9_-]{1,100}$"))]
    name: Text,
    /// The database that keeps the move's state. By default, the first shard of `[to]`.
    #[schemars(with = "Option<String>")]
    control: Option<Text>,
    /// States that every query names a key, or has `reshard.owns(key)`. Needed where a shard stays in service.
    #[schemars(with = "Option<String>", extend("enum" = ["filtered"]))]
    scatter_queries: Option<Text>,
    /// How ids are kept apart. By default interleave, but continue from one shard to one.
    #[schemars(with = "Option<String>", extend("enum" = schema::words(&SEQUENCE_MODES)))]
    sequences: Option<Text>,
    /// A connection string for each name. `${VAR}` comes from the environment.
    #[schemars(with = "BTreeMap<String, String>")]
    shards: BTreeMap<Text, Text>,
    /// A rule for each table, named as in SQL. `"*"` is every table that is not named.
    #[schemars(schema_with = "schema::tables")]
    #[serde(default)]
    tables: BTreeMap<Text, Spanned<toml::Value>>,
    /// Where the rows are now.
    #[schemars(with = "placement::Section")]
    from: Spanned<placement::Section>,
    /// Where they are to be.
    #[schemars(with = "placement::Section")]
    to: Spanned<placement::Section>,
    /// Limits on bulk work: the copy, checks, verification and cleanup.
    #[serde(default)]
    throttle: throttle::Section,
    /// Limits on a switch.
    #[serde(default)]
    cutover: CutoverSection,
    /// Shell commands around a switch.
    #[serde(default)]
    hooks: hooks::Section,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Cutover")]
struct CutoverSection {
    /// A switch waits until the lag is below this.
    #[schemars(with = "Option<String>", extend("default" = "1s"))]
    max_lag: Option<Text>,
    /// An attempt that would pause writes longer is undone, and tried again.
    #[schemars(with = "Option<String>", extend("default" = "500ms"))]
    max_pause: Option<Text>,
    /// After this a switch gives up, and names what blocked it.
    #[schemars(with = "Option<String>", extend("default" = "60s"))]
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

        let sequences = match &file.sequences {
            Some(word) => settings::word(word, &SEQUENCE_MODES)?,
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
            throttle: ThrottleSettings::read(&file.throttle)?,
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
