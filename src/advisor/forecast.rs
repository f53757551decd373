//! What a move will carry, how large it makes each shard, and how long the throttle makes it take.

use super::census::Census;
use super::shards::{self, Shards};
use super::{Load, share, whole};
use crate::error::Result;
use crate::fleet::{Fleet, each};
use crate::placement::{Homes, ShardId, Side};
use crate::plan::{Plan, Rates, TableRule};
use crate::verify::{Held, Reckoning};
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Serialize)]
pub struct Forecast {
    /// From a sample, and not from every row.
    pub sampled: bool,
    pub flows: Vec<Flow>,
    pub shards: Vec<Sizes>,
    /// These leave out reference tables, which are copied and do not move.
    pub bytes_moving: u64,
    pub share_moved: f64,
    /// What the shards that shrink must lose, however they come to their sizes.
    pub least_share: f64,
    pub throttle_bytes_per_second: Option<u64>,
    pub copy_seconds: Option<f64>,
    pub verify_seconds: Option<f64>,
}

#[derive(Serialize)]
pub struct Flow {
    pub source: String,
    pub target: String,
    pub rows: u64,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct Sizes {
    pub shard: String,
    pub before_bytes: u64,
    /// It has its new rows, and has not yet deleted those that left.
    pub peak_bytes: u64,
    pub after_bytes: u64,
    /// It leaves service, and keeps its rows.
    pub retired: bool,
    /// With indexes and free space.
    pub disk_bytes: u64,
    pub peak_disk_bytes: u64,
}

/// What a forecast is worked out from.
#[derive(Default)]
struct Volumes {
    sampled: bool,
    /// By source and target, with the reference tables.
    flows: BTreeMap<(ShardId, ShardId), Load>,
    held: BTreeMap<ShardId, Held>,
    reference_bytes: u64,
    disk_bytes: BTreeMap<ShardId, u64>,
}

pub async fn of_dry_run(fleet: &Fleet, reckoning: &Reckoning) -> Result<Forecast> {
    let on_disk = async |&shard: &ShardId| {
        let leaves = shards::leaves(&fleet.reader(shard, "check").await?).await?;
        Ok((shard, leaves.iter().map(|leaf| leaf.disk_bytes).sum()))
    };
    let flows = reckoning.flows.iter();
    let volumes = Volumes {
        sampled: false,
        flows: flows.map(|(&ends, (sum, _))| (ends, Load { rows: sum.rows as f64, bytes: sum.bytes as f64 })).collect(),
        held: reckoning.held.clone(),
        reference_bytes: reckoning.reference_bytes,
        disk_bytes: each(fleet.topology().placement(Side::From).shards(), on_disk).await?.into_iter().collect(),
    };
    Ok(volumes.forecast(&fleet.plan))
}

/// The census has only rows that are where `[from]` puts them.
pub fn of_census(plan: &Plan, shards: &Shards, census: &Census) -> Forecast {
    let topology = &plan.topology;
    let ids: Vec<_> = shards.all.iter().map(|shard| topology.id(&shard.source.name)).collect();
    let (mut by_homes, mut volumes) = (BTreeMap::<_, Load>::new(), Volumes::default());
    for holding in &census.keys {
        let Some(from) = ids[holding.shard] else { continue };
        let to = topology.placement(Side::To).owner(holding.key()).unwrap_or(from);
        *by_homes.entry((from, to)).or_default() += holding.load;
    }
    for ((table, shard), &load) in &census.homes {
        let Some(from) = ids[*shard] else { continue };
        let to = match plan.tables.rule(table) {
            Some(TableRule::Home { to, .. }) => topology.id(to).unwrap_or(from),
            _ => topology.leader(Side::To),
        };
        match (Homes { from, to }).target(Side::From, from) {
            Some(to) => *by_homes.entry((from, to)).or_default() += load,
            None => volumes.held.entry(from).or_default().resting_bytes += whole(load.bytes),
        }
    }
    for ((from, to), load) in by_homes {
        let held = volumes.held.entry(from).or_default();
        if from == to {
            held.staying_bytes += whole(load.bytes);
        } else {
            held.leaving_bytes += whole(load.bytes);
            volumes.flows.insert((from, to), load);
        }
    }
    let leader = topology.leader(Side::From);
    for (_, &reference) in census.references.iter().filter(|&(&shard, _)| ids[shard] == Some(leader)) {
        volumes.reference_bytes = whole(reference.bytes);
        for follower in topology.followers(Side::From) {
            *volumes.flows.entry((leader, follower)).or_default() += reference;
        }
    }
    volumes.sampled = !census.exact;
    volumes.disk_bytes = ids.iter().enumerate().filter_map(|(at, &id)| Some((id?, shards.disk_bytes(at)))).collect();
    volumes.forecast(plan)
}

impl Volumes {
    fn forecast(&self, plan: &Plan) -> Forecast {
        let topology = &plan.topology;
        let held = |shard| self.held.get(&shard).copied().unwrap_or_default();
        let before = |shard| held(shard).bytes() + self.reference_bytes * u64::from(topology.serves(Side::From, shard));
        let disk = |shard| self.disk_bytes.get(&shard).copied().unwrap_or(0);
        // Rows that arrive are taken to need as much disk as they have where they are.
        let mut arriving = vec![(0, 0.0); topology.names().len()];
        for (&(source, target), load) in &self.flows {
            arriving[target.0].0 += whole(load.bytes);
            arriving[target.0].1 += disk(source) as f64 * share(load.bytes, before(source) as f64);
        }
        let sizes = |shard: ShardId| {
            let (peak_bytes, retired) = (before(shard) + arriving[shard.0].0, !topology.serves(Side::To, shard));
            Sizes {
                shard: topology.name(shard).to_owned(),
                before_bytes: before(shard),
                peak_bytes,
                after_bytes: if retired { 0 } else { peak_bytes - held(shard).leaving_bytes },
                retired,
                disk_bytes: disk(shard),
                peak_disk_bytes: disk(shard) + whole(arriving[shard.0].1),
            }
        };
        let shards: Vec<_> = topology.all().map(sizes).collect();
        let sum = |of: &dyn Fn(ShardId) -> u64| topology.all().map(of).sum::<u64>();
        let (all, bytes_moving) = (sum(&|shard| held(shard).bytes()) as f64, sum(&|shard| held(shard).leaving_bytes));
        let least = sum(&|shard| held(shard).leaving_bytes.saturating_sub(arriving[shard.0].0));

        // A source reads whole tables to find the rows that leave, and each shard has a throttle of its own.
        let Rates { copy, per_target, total } = plan.throttle.rates;
        let seconds = |read: Vec<u64>, written: Option<u64>| {
            let limits = [(read.iter().max().copied(), copy), (Some(read.iter().sum()), total), (written, per_target)];
            limits.into_iter().filter_map(|(bytes, rate)| Some(bytes? as f64 / rate?.get() as f64)).reduce(f64::max)
        };
        let copied = topology.sources(Side::From).into_iter().map(|shard| before(shard) - held(shard).resting_bytes);
        // A shard that stays and receives is read twice: for its own rows, and for the copies.
        let reads = |shard| 1 + u64::from(topology.serves(Side::From, shard) && arriving[shard.0].0 > 0);
        let verified = topology.all().map(|shard| shards[shard.0].peak_bytes * reads(shard));
        let flows = self.flows.iter().map(|(&(source, target), load)| Flow {
            source: topology.name(source).to_owned(),
            target: topology.name(target).to_owned(),
            rows: whole(load.rows),
            bytes: whole(load.bytes),
        });
        Forecast {
            sampled: self.sampled,
            flows: flows.collect(),
            bytes_moving,
            share_moved: share(bytes_moving as f64, all),
            least_share: share(least as f64, all),
            throttle_bytes_per_second: [copy, per_target, total].into_iter().flatten().min().map(u64::from),
            copy_seconds: seconds(copied.collect(), arriving.iter().map(|(bytes, _)| *bytes).max()),
            verify_seconds: seconds(verified.collect(), None),
            shards,
        }
    }
}
