//! Reading one table on one shard, and summing the SHA-256 of its rows.

use super::View;
use crate::catalog::{RowLocator, Table};
use crate::error::{Context, Result};
use crate::fleet::Fleet;
use crate::pg::sql;
use crate::placement::{ShardId, Side};
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::Arc;

pub type RowHash = [u8; 32];

/// A count of rows and the sum of their hashes, which no order of rows can change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sum {
    pub rows: u64,
    pub bytes: u64,
    halves: [u128; 2],
}

impl Sum {
    fn of(hash: &RowHash, bytes: usize) -> Self {
        let (halves, _) = hash.as_chunks();
        Self { rows: 1, bytes: bytes as u64, halves: [0, 1].map(|half| u128::from_be_bytes(halves[half])) }
    }

    pub fn add(&mut self, other: &Self) {
        let (low, carry) = self.halves[1].overflowing_add(other.halves[1]);
        self.halves = [self.halves[0].wrapping_add(other.halves[0]).wrapping_add(carry.into()), low];
        self.rows += other.rows;
        self.bytes += other.bytes;
    }

    pub fn checksum(&self) -> String {
        format!("{:032x}{:032x}", self.halves[0], self.halves[1])
    }
}

/// What a row is to the view that reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// On its owner, with no other home.
    Stays,
    /// On its owner, with its other home.
    Original(ShardId),
    /// On its other home, with its owner.
    Copy(ShardId),
    /// Neither placement puts it here.
    Misplaced,
    /// A row of a reference table.
    Reference,
}

pub struct Named {
    pub role: Role,
    pub key: Vec<Option<String>>,
    pub hash: RowHash,
}

pub struct Tally {
    /// The originals that the other side should hold, or the copies, by the hash of their key.
    pub buckets: Vec<Sum>,
    /// Likewise for misplaced rows.
    pub misplaced: BTreeMap<usize, u64>,
    pub totals: BTreeMap<Role, Sum>,
    pub named: Vec<Named>,
}

#[derive(Clone)]
pub struct Scan {
    pub fleet: Fleet,
    pub side: Side,
    pub table: Arc<Table>,
    pub buckets: usize,
    /// The targets whose rows count in the buckets.
    pub compared: Arc<BTreeSet<ShardId>>,
    /// The buckets whose rows are to be named.
    pub open: Arc<BTreeSet<usize>>,
}

/// The most rows that one scan names.
const MOST_NAMED: usize = 250_000;

impl Scan {
    pub async fn run(self, view: Arc<View>) -> Result<Tally> {
        self.read(&view).await.context(format_args!("reading table {}", self.table.name))
    }

    async fn read(&self, view: &View) -> Result<Tally> {
        let (table, topology, side) = (&*self.table, self.fleet.topology(), self.side);
        let format = table.format();
        let columns = table.columns.iter().map(|column| match (column.base.as_str(), sql::ident(&column.name)) {
            // There are many NaNs in binary and one in text, which is how the stream carries them.
            ("real" | "double precision", name) => format!("CASE WHEN {name} = 'NaN' THEN 'NaN' ELSE {name} END"),
            (_, name) => name,
        });
        let label = (!self.open.is_empty()).then(|| format!("{}::text", table.key_json()));
        let query = format!("SELECT {} FROM ONLY {} t", sql::list(columns.chain(label)), table.sql());
        let mut reader = view.reader.lock().await;
        reader.open(&query, format).await?;

        let mut tally = Tally {
            buckets: vec![Sum::default(); self.buckets],
            misplaced: BTreeMap::new(),
            totals: BTreeMap::new(),
            named: Vec::new(),
        };
        let (mut locator, mut meter) = (RowLocator::new(topology, table, format), self.fleet.meter(view.shard));
        meter.table = (view.originals && view.shard == topology.leader(side)).then_some(&table.name);
        let hasher = foldhash::quality::FixedState::default();
        while let Some(row) = reader.next().await? {
            if meter.count(row) {
                meter.pay().await?;
            }
            let fields = format.fields(row)?;
            let (fields, label) =
                if self.open.is_empty() { (fields, &[][..]) } else { format.split(fields, table.columns.len())? };
            let role = if table.is_reference() {
                Role::Reference
            } else {
                let homes = locator.of(fields)?;
                match homes.map(|homes| (homes.on(side), homes.on(side.other()))) {
                    Some((owner, other)) if owner == view.shard && view.originals => {
                        if other == owner {
                            Role::Stays
                        } else {
                            Role::Original(other)
                        }
                    }
                    Some((owner, other)) if owner != view.shard && other == view.shard && !view.originals => {
                        Role::Copy(owner)
                    }
                    Some((owner, other)) if owner == view.shard || other == view.shard => continue,
                    None if topology.is_directory() && view.originals => Role::Stays,
                    None if topology.is_directory() => continue,
                    // A shard that is read twice must not report such a row twice.
                    _ if !view.originals && topology.serves(side, view.shard) => continue,
                    _ => Role::Misplaced,
                }
            };
            let total = tally.totals.entry(role).or_default();
            if role == Role::Stays {
                total.add(&Sum { rows: 1, bytes: fields.len() as u64, ..Sum::default() });
                continue;
            }
            let hash: RowHash = Sha256::digest(fields).into();
            let sum = Sum::of(&hash, fields.len());
            total.add(&sum);
            let key = if table.key.is_empty() { fields } else { format.split(fields, table.key.len())?.0 };
            let bucket = hasher.hash_one(key) as usize % self.buckets;
            match role {
                Role::Original(target) if !self.compared.contains(&target) => continue,
                Role::Misplaced => *tally.misplaced.entry(bucket).or_default() += 1,
                _ => tally.buckets[bucket].add(&sum),
            }
            if self.open.contains(&bucket) && tally.named.len() < MOST_NAMED {
                let key = serde_json::from_slice(&format.value(label, 0)?.unwrap_or_default())?;
                tally.named.push(Named { role, key, hash });
            }
        }
        meter.pay().await?;
        Ok(tally)
    }
}
