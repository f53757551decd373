//! The `[throttle]` section.

use super::{Fault, Text, settings};
use crate::text::size;
use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::num::NonZeroU64;
use std::time::Duration;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Throttle")]
pub struct Section {
    /// Read from each shard, or "off".
    #[schemars(with = "Option<String>", extend("default" = "100MB/s"))]
    copy: Option<Text>,
    /// Written to each shard.
    #[schemars(with = "Option<String>", extend("default" = "off"))]
    per_target: Option<Text>,
    /// Read from all shards together.
    #[schemars(with = "Option<String>", extend("default" = "off"))]
    total: Option<Text>,
    /// Bulk work waits while a physical replica is further behind.
    #[schemars(with = "Option<String>", extend("default" = "10s"))]
    max_replica_lag: Option<Text>,
    /// Replicas that are delayed on purpose, by `application_name`.
    #[serde(default)]
    ignore_replicas: Vec<String>,
    /// Bulk work waits unless this gives true on every shard.
    #[schemars(with = "Option<String>")]
    health_query: Option<Text>,
    /// Past this a shard's slot is given up.
    #[schemars(with = "Option<String>", extend("default" = "20GB"))]
    max_retained_wal: Option<Text>,
}

/// Bytes a second. `None` is no limit.
pub type Rate = Option<NonZeroU64>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    /// Read from each shard.
    pub copy: Rate,
    /// Written to each.
    pub per_target: Rate,
    /// Read from all together.
    pub total: Rate,
}

impl fmt::Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits = [(self.copy, "from each shard"), (self.per_target, "to each shard"), (self.total, "in all")];
        let limit = |(rate, what): (Rate, _)| Some(format!("{}/s {what}", size(rate?.get())));
        let limits: Vec<_> = limits.into_iter().filter_map(limit).collect();
        f.write_str(&if limits.is_empty() { "off".to_owned() } else { limits.join(", ") })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ThrottleSettings {
    pub rates: Rates,
    pub max_replica_lag: Option<Duration>,
    /// By `application_name`.
    pub ignore_replicas: Vec<String>,
    pub health_query: Option<String>,
    /// Bytes, on each shard.
    pub max_retained_wal: Option<NonZeroU64>,
}

impl ThrottleSettings {
    pub(super) fn read(section: &Section) -> Result<Self, Fault> {
        let rate = |text: &Option<Text>, default| match text {
            Some(text) => parse_rate(text.get_ref()).map_err(|why| Fault::at(text, why)),
            None => Ok(NonZeroU64::new(default)),
        };
        let max_retained_wal = match &section.max_retained_wal {
            Some(text) => parse_size(text.get_ref(), ByteSize::mb(16))
                .ok_or_else(|| Fault::at(text, "expected a size of 16MB or more, such as \"20GB\", or \"off\""))?,
            None => NonZeroU64::new(ByteSize::gb(20).as_u64()),
        };
        let max_replica_lag = match &section.max_replica_lag {
            Some(text) if is_off(text.get_ref()) => None,
            text => Some(settings::duration(text, Duration::from_secs(10))?),
        };
        Ok(Self {
            rates: Rates {
                copy: rate(&section.copy, 100_000_000)?,
                per_target: rate(&section.per_target, 0)?,
                total: rate(&section.total, 0)?,
            },
            max_replica_lag,
            ignore_replicas: section.ignore_replicas.clone(),
            health_query: section.health_query.as_ref().map(|query| query.get_ref().clone()),
            max_retained_wal,
        })
    }
}

fn is_off(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("off")
}

fn parse_size(text: &str, least: ByteSize) -> Option<Option<NonZeroU64>> {
    let size = text.trim().parse::<ByteSize>().ok().filter(|&size| size >= least);
    if is_off(text) { Some(None) } else { size.map(|size| NonZeroU64::new(size.as_u64())) }
}

pub fn parse_rate(text: &str) -> Result<Rate, &'static str> {
    let text = text.trim().to_lowercase();
    parse_size(text.strip_suffix("/s").unwrap_or(&text), ByteSize::kb(1))
        .ok_or("expected a rate of 1kB/s or more, such as \"100MB/s\", or \"off\"")
}
