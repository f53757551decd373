//! Which column would make the best shard key, and which of its values are hot.

mod candidates;
mod profile;
mod queries;
mod writes;

pub use candidates::{Candidate, TrapKind};

use super::carriers::{Carriers, Schema};
use super::census::Census;
use super::shards::{Database, Shards};
use super::{Load, share, whole};
use crate::error::{Error, Result};
use crate::plan::TableRule;
use futures_util::future::join_all;
use serde::Serialize;
use std::collections::BTreeMap;
use std::time::Duration;

pub struct Options {
    /// Whose hot values to show, if not the best candidate's.
    pub key: Option<String>,
    pub top: usize,
    pub sample_bytes: Option<u64>,
    /// Zero leaves the change log alone.
    pub watch: Duration,
}

#[derive(Serialize)]
pub struct Analysis {
    /// From a sample, and not from every row.
    pub sampled: bool,
    pub tables: usize,
    pub shards: Vec<ShardSize>,
    pub candidates: Vec<Candidate>,
    pub key: String,
    pub largest_keys: Vec<LargeKey>,
    pub writes: Option<Writes>,
    /// What could not be looked at, and why.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct ShardSize {
    pub shard: String,
    pub rows: u64,
    pub bytes: u64,
    pub disk_bytes: u64,
}

#[derive(Serialize)]
pub struct LargeKey {
    /// `None` is NULL.
    pub key: Option<String>,
    pub rows: u64,
    pub bytes: u64,
    /// Of the bytes of the tables that carry the key.
    pub share: f64,
    pub shards: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Writes {
    pub seconds: f64,
    /// Rows inserted, updated or deleted.
    pub changes: u64,
    pub changes_without_key: u64,
    pub by_shard: BTreeMap<String, u64>,
    pub keys: Vec<BusyKey>,
}

#[derive(Serialize)]
pub struct BusyKey {
    pub key: Option<String>,
    pub changes: u64,
    /// Of the changes that have a key.
    pub share: f64,
}

pub async fn analyze(sources: Vec<Database>, options: &Options) -> Result<Analysis> {
    let shards = Shards::open(sources, options.sample_bytes).await?;
    let (schema, mut notes) = (Schema::new(&shards), Vec::new());
    let hidden: Vec<_> = shards.leaves.keys().filter(|table| !shards.readable(table)).collect();
    if let Some(first) = hidden.first() {
        let others = if hidden.len() > 1 { format!(" and {} more", hidden.len() - 1) } else { String::new() };
        let why = format!("this role lacks SELECT on table {first}{others}, or row security hides rows from it");
        if hidden.len() == shards.leaves.len() {
            return Err(Error::refused(why));
        }
        notes.push(format!("Some rows are not counted: {why}"));
    }
    let chosen = options.key.as_deref().map(|typed| schema.column(typed)).transpose()?;
    let statements = queries::statements(&shards).await.unwrap_or_else(|why| {
        notes.push(format!("Queries are not counted: {why}"));
        Vec::new()
    });
    let mut candidates = candidates::rank(&schema, chosen, &statements).await?;
    let best = chosen.or(candidates.first().map(|best| &best.column)).cloned();
    let key = best.ok_or_else(|| Error::refused("no table has an integer, uuid, text, date or timestamp column"))?;
    let mut places = 0..;
    candidates.retain(|it| places.next() < Some(options.top) || it.column == key);

    let carriers = schema.carriers(&key);
    let (census, writes) = tokio::join!(count(&shards, &carriers), watch(&shards, &carriers, options, &mut notes));
    let census = census?;
    Ok(Analysis {
        sampled: !census.exact,
        tables: shards.leaves.len(),
        shards: sizes(&shards, &census),
        largest_keys: largest_keys(&shards, &census, options.top),
        candidates,
        key,
        writes,
        notes,
    })
}

async fn count(shards: &Shards, carriers: &Carriers<'_>) -> Result<Census> {
    let rule = |table| match carriers.get(table) {
        Some(it) => TableRule::Key { from: vec![it.column.clone()], to: Vec::new() },
        None => TableRule::Reference,
    };
    let rules: BTreeMap<_, _> =
        shards.leaves.keys().filter(|it| shards.readable(it)).map(|it| (it, rule(it))).collect();
    Census::take(shards, |table| rules.get(table)).await
}

fn sizes(shards: &Shards, census: &Census) -> Vec<ShardSize> {
    let mut loads = census.references.clone();
    census.keys.iter().for_each(|holding| *loads.entry(holding.shard).or_default() += holding.load);
    let size = |shard| {
        let Load { rows, bytes } = loads.get(&shard).copied().unwrap_or_default();
        let (name, disk_bytes) = (shards.name(shard).to_owned(), shards.disk_bytes(shard));
        ShardSize { shard: name, rows: whole(rows), bytes: whole(bytes), disk_bytes }
    };
    (0..shards.all.len()).map(size).collect()
}

fn largest_keys(shards: &Shards, census: &Census, top: usize) -> Vec<LargeKey> {
    let all = census.keys.iter().map(|holding| holding.load.bytes).sum();
    let keys = census.keys.chunk_by(|a, b| a.text == b.text);
    let mut keys: Vec<_> = keys.map(|same| (same.iter().map(|it| it.load.bytes).sum::<f64>(), same)).collect();
    keys.sort_by(|a, b| b.0.total_cmp(&a.0));
    let large = keys.into_iter().take(top).map(|(bytes, same)| LargeKey {
        key: same[0].text.as_ref().map(|text| String::from_utf8_lossy(text).into_owned()),
        rows: whole(same.iter().map(|it| it.load.rows).sum()),
        bytes: whole(bytes),
        share: share(bytes, all),
        shards: same.chunk_by(|a, b| a.shard == b.shard).map(|it| shards.name(it[0].shard).to_owned()).collect(),
    });
    large.collect()
}

/// `None` if no shard could be watched.
async fn watch(shards: &Shards, carriers: &Carriers<'_>, options: &Options, notes: &mut Vec<String>) -> Option<Writes> {
    let leaves =
        carriers.iter().flat_map(|(&table, it)| shards.leaves[table].iter().map(|leaf| (&leaf.name, it.column)));
    let (columns, mut all, mut by_key) = (leaves.collect(), Writes::default(), BTreeMap::<_, u64>::new());
    let sources = shards.all.iter().map(|shard| &shard.source).filter(|_| !options.watch.is_zero());
    let watches = join_all(sources.clone().map(|source| writes::watch(source, &columns, options.watch))).await;
    for (source, watched) in sources.zip(watches) {
        let Ok(watched) = watched.map_err(|why| notes.push(format!("Writes are not counted on {why}"))) else {
            continue;
        };
        all.seconds = all.seconds.max(watched.seconds);
        all.changes += watched.changes;
        all.changes_without_key += watched.keyless;
        all.by_shard.insert(source.name.clone(), watched.changes);
        watched.by_key.into_iter().for_each(|(key, changes)| *by_key.entry(key).or_default() += changes);
    }
    let keyed = (all.changes - all.changes_without_key) as f64;
    all.keys.extend(by_key.into_iter().map(|(key, changes)| BusyKey {
        key,
        changes,
        share: share(changes as f64, keyed),
    }));
    all.keys.sort_by_key(|key| std::cmp::Reverse(key.changes));
    all.keys.truncate(options.top);
    Some(all).filter(|all| !all.by_shard.is_empty())
}
