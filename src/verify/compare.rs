//! Comparing one table across shards: sums first, then the rows of the buckets that differ.

use super::View;
use super::report::{Damage, Difference, Mismatch, Reckoning};
use super::scan::{Named, Role, RowHash, Scan, Sum, Tally};
use crate::error::Result;
use crate::fleet::each;
use crate::placement::ShardId;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tokio_util::task::AbortOnDropHandle;

/// The most rows that are held in memory to name those that differ.
const MOST_OPENED: u64 = 200_000;

/// For a reference table the first view is the leader's, and each other is compared with it.
pub async fn table(mut scan: Scan, views: &[Arc<View>], reckoning: &mut Reckoning) -> Result<()> {
    let tallies = scan_all(&scan, views).await?;
    add_totals(&scan, views, &tallies, reckoning);

    let sum = |originals: bool, bucket: usize| {
        let mut sum = Sum::default();
        views
            .iter()
            .zip(&tallies)
            .filter(|(view, _)| view.originals == originals)
            .for_each(|(_, tally)| sum.add(&tally.buckets[bucket]));
        sum
    };
    let differs = |&bucket: &usize| match scan.table.is_reference() {
        true => tallies.iter().any(|tally| tally.buckets[bucket] != tallies[0].buckets[bucket]),
        false => {
            sum(true, bucket) != sum(false, bucket) || tallies.iter().any(|tally| tally.misplaced.contains_key(&bucket))
        }
    };
    let differing: Vec<_> = (0..scan.buckets).filter(differs).collect();
    if differing.is_empty() {
        return Ok(());
    }

    let rows_in = |bucket: usize| {
        tallies.iter().map(|tally| tally.buckets[bucket].rows + tally.misplaced.get(&bucket).unwrap_or(&0)).sum::<u64>()
    };
    let mut opened = 0;
    let fitting = differing.iter().take_while(|&&bucket| {
        opened += rows_in(bucket);
        opened <= MOST_OPENED
    });
    scan.open = Arc::new(fitting.chain(&differing[..1]).copied().collect());
    let named: Vec<_> = scan_all(&scan, views).await?.into_iter().map(|tally| tally.named).collect();
    let all_named = named.iter().map(|rows| rows.len() as u64).sum::<u64>()
        == scan.open.iter().map(|&bucket| rows_in(bucket)).sum::<u64>();
    let rows = if all_named { differences(views, &named) } else { Vec::new() };
    reckoning.damage.push(Damage {
        partial: scan.open.len() < differing.len() || rows.is_empty(),
        table: scan.table,
        rows,
    });
    Ok(())
}

async fn scan_all(scan: &Scan, views: &[Arc<View>]) -> Result<Vec<Tally>> {
    each(views, async |view| AbortOnDropHandle::new(tokio::spawn(scan.clone().run(view.clone()))).await?).await
}

fn add_totals(scan: &Scan, views: &[Arc<View>], tallies: &[Tally], reckoning: &mut Reckoning) {
    let (topology, leader) = (scan.fleet.topology(), views[0].shard);
    let mut add = |source, target, sum: &Sum, held: bool| {
        let flow = reckoning
            .flows
            .entry((source, target))
            .or_insert((Sum::default(), scan.compared.contains(&target).then(Sum::default)));
        if held { flow.1.get_or_insert_default() } else { &mut flow.0 }.add(sum);
    };
    for (view, tally) in views.iter().zip(tallies) {
        for (role, sum) in &tally.totals {
            let held = reckoning.held.entry(view.shard).or_default();
            match *role {
                Role::Stays => {
                    let is_whole = scan.table.routing().is_empty();
                    *if is_whole { &mut held.resting_bytes } else { &mut held.staying_bytes } += sum.bytes;
                    reckoning.staying.add(sum);
                }
                Role::Original(target) => {
                    held.leaving_bytes += sum.bytes;
                    reckoning.moving.add(sum);
                    add(view.shard, target, sum, false);
                }
                Role::Copy(source) => add(source, view.shard, sum, true),
                Role::Reference if view.shard == leader => {
                    reckoning.reference_bytes += sum.bytes;
                    topology.followers(scan.side).into_iter().for_each(|target| add(leader, target, sum, false))
                }
                Role::Reference if !view.originals => add(leader, view.shard, sum, true),
                Role::Reference | Role::Misplaced => {}
            }
        }
    }
}

/// Cancels each original against its copy, and describes what is left.
fn differences(views: &[Arc<View>], named: &[Vec<Named>]) -> Vec<Difference> {
    type Place<'a> = (ShardId, ShardId, &'a [Option<String>]);
    let mut balance: BTreeMap<Place, BTreeMap<RowHash, i64>> = BTreeMap::new();
    let mut misplaced = BTreeSet::new();
    let leader = views[0].shard;
    for (view, rows) in views.iter().zip(named) {
        for Named { role, key, hash } in rows {
            let mut count =
                |shard, source, by| *balance.entry((shard, source, key)).or_default().entry(*hash).or_default() += by;
            match *role {
                Role::Original(target) => count(target, view.shard, 1),
                Role::Copy(source) => count(view.shard, source, -1),
                Role::Reference if view.shard == leader => {
                    views[1..].iter().for_each(|other| count(other.shard, leader, 1))
                }
                Role::Reference => count(view.shard, leader, -1),
                Role::Misplaced => {
                    misplaced.insert(Difference {
                        shard: view.shard,
                        source: view.shard,
                        key: key.clone(),
                        fault: Mismatch::Misplaced,
                        hashes: vec![*hash],
                    });
                }
                Role::Stays => {}
            }
        }
    }
    let unbalanced = balance.into_iter().filter_map(|((shard, source, key), mut counts)| {
        counts.retain(|_, count| *count != 0);
        let fault = match (counts.values().any(|&count| count > 0), counts.values().any(|&count| count < 0)) {
            (true, true) => Mismatch::Changed,
            (true, false) => Mismatch::Missing,
            (false, true) => Mismatch::Extra,
            (false, false) => return None,
        };
        Some(Difference { shard, source, key: key.to_vec(), fault, hashes: counts.into_keys().collect() })
    });
    unbalanced.chain(misplaced).collect()
}
