//! How much each key, each whole table and each shard holds.

use super::Load;
use super::sample::{Batch, Row};
use super::shards::Shards;
use crate::catalog::Relation;
use crate::error::Result;
use crate::pg::sql;
use crate::placement::{Key, KeyType};
use crate::plan::{TableName, TableRule};
use std::collections::BTreeMap;

/// The rows of one key on one shard.
pub struct Holding {
    pub key_type: KeyType,
    /// `None` is NULL.
    pub text: Option<Box<[u8]>>,
    pub shard: usize,
    pub load: Load,
}

#[derive(Default)]
pub struct Census {
    /// In the order of their texts.
    pub keys: Vec<Holding>,
    /// The tables that have a home, by shard.
    pub homes: BTreeMap<(TableName, usize), Load>,
    /// The reference tables, by shard.
    pub references: BTreeMap<usize, Load>,
    /// Every row was read.
    pub exact: bool,
}

impl Holding {
    pub fn key(&self) -> Key<'_> {
        Key::from_text(self.key_type, self.text.as_deref()).unwrap_or(Key::Null)
    }
}

/// `None` if the table lacks a column, or its type cannot be a key's.
pub fn key_type(table: &Relation, columns: &[String]) -> Option<KeyType> {
    let types = columns.iter().map(|name| KeyType::of(&table.column(name)?.base)).collect::<Option<Vec<_>>>()?;
    Some(if let [only] = types[..] { only } else { KeyType::Text })
}

impl Census {
    /// Goes by each rule's `from`. Leaves out a table that has no rule, or lacks its key.
    pub async fn take<'a>(shards: &Shards, rule: impl Fn(&TableName) -> Option<&'a TableRule>) -> Result<Self> {
        let (mut wanted, mut kinds) = (Vec::new(), Vec::new());
        for table in shards.tables() {
            let (values, key_type) = match rule(&table.name) {
                None | Some(TableRule::Ignore) => continue,
                Some(TableRule::Key { from, .. }) => {
                    let Some(key_type) = key_type(table, from) else { continue };
                    let parts = from.iter().map(|name| format!("{}::text COLLATE \"C\"", sql::ident(name)));
                    (vec![sql::join(parts, " || ':' || ")], Some(key_type))
                }
                Some(_) => (Vec::new(), None),
            };
            wanted.push((table, values));
            kinds.push(key_type);
        }
        let mut census = Self { exact: shards.read_whole(wanted.iter().map(|it| &it.0.name)), ..Self::default() };
        let mut keys = BTreeMap::<(KeyType, usize), Tally>::new();
        let count = |index: usize, batches: &[Batch]| {
            let table = &wanted[index].0.name;
            for batch in batches {
                if let Some(key_type) = kinds[index] {
                    let tally = keys.entry((key_type, batch.shard)).or_default();
                    batch.rows().try_for_each(|row| tally.add(&row?))?;
                    continue;
                }
                let load = match rule(table) {
                    Some(TableRule::Reference) => census.references.entry(batch.shard).or_default(),
                    _ => census.homes.entry((table.clone(), batch.shard)).or_default(),
                };
                batch.rows().try_for_each(|row| row.map(|row| *load += row.load))?;
            }
            Ok(())
        };
        shards.sample(&wanted, count).await?;
        for ((key_type, shard), tally) in keys {
            let loads = tally.values.into_iter().map(|(text, load)| (Some(text), load));
            let loads = loads.chain(tally.nulls.map(|load| (None, load)));
            census.keys.extend(loads.map(|(text, load)| Holding { key_type, text, shard, load }));
        }
        census.keys.sort_unstable_by(|a, b| (&a.text, a.key_type, a.shard).cmp(&(&b.text, b.key_type, b.shard)));
        Ok(census)
    }
}

#[derive(Default)]
struct Tally {
    values: foldhash::HashMap<Box<[u8]>, Load>,
    nulls: Option<Load>,
}

impl Tally {
    fn add(&mut self, row: &Row) -> Result<()> {
        match row.value(0)? {
            None => *self.nulls.get_or_insert_default() += row.load,
            Some(text) => match self.values.get_mut(text) {
                Some(load) => *load += row.load,
                None => drop(self.values.insert(text.into(), row.load)),
            },
        }
        Ok(())
    }
}
