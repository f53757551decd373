//! Folding many changes into their net effect on each row. No I/O.
//!
//! A row is its cells in the order of [`Table::columns`], each a length and then a value, which is
//! also how an array in binary frames its elements. The key comes first, so it is a prefix of the row.

use crate::catalog::Table;
use crate::pg::pgoutput::Cell;
use foldhash::{HashMap, HashSet};
use std::collections::{BTreeMap, BTreeSet};

const NULL: [u8; 4] = (-1i32).to_be_bytes();
/// Stands for a value that the log left out because it did not change.
pub const GAP: [u8; 4] = (-2i32).to_be_bytes();
/// About what a map entry and its allocations cost beyond the bytes of the row.
const ENTRY_BYTES: usize = 128;

pub type Row = Vec<u8>;

pub fn encode(cells: &[Cell]) -> Row {
    let len = |cell: &Cell| if let Cell::Value(value) = cell { 4 + value.len() } else { 4 };
    let mut row = Vec::with_capacity(cells.iter().map(len).sum());
    for cell in cells {
        match cell {
            Cell::Null => row.extend(NULL),
            Cell::Unchanged => row.extend(GAP),
            Cell::Value(value) => {
                row.extend((value.len() as i32).to_be_bytes());
                row.extend_from_slice(value);
            }
        }
    }
    row
}

/// Each cell of a row, with its length in front.
pub fn cells(mut row: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = i32::from_be_bytes(*row.first_chunk()?).max(0) as usize;
        row.split_off(..4 + len)
    })
}

pub fn has_gaps(row: &[u8]) -> bool {
    cells(row).any(|cell| cell == GAP)
}

/// What tells a row from the others: its key, or all of it where the table has none.
pub fn key<'a>(table: &Table, row: &'a [u8]) -> &'a [u8] {
    if table.key.is_empty() { row } else { &row[..cells(row).take(table.key.len()).map(<[u8]>::len).sum()] }
}

/// Where the target holds a pending row now.
#[derive(Debug, PartialEq)]
pub enum Origin {
    Nowhere,
    SameKey,
    Key(Row),
}

#[derive(Debug, Default)]
pub struct Changes {
    /// The keys of rows that the target holds and must lose.
    pub deleted: Vec<Row>,
    /// By key, the rows that it must end with. Gaps are filled from the origin.
    pub rows: HashMap<Row, (Origin, Row)>,
    /// For a table with no key: how many more of each row there must be.
    pub counts: HashMap<Row, i64>,
    /// While the copy runs: the keys that were touched at all.
    pub dirty: HashSet<Row>,
}

/// The changes for one target, by index in the layout's tables.
#[derive(Debug, Default)]
pub struct Fold {
    pub tables: BTreeMap<usize, Changes>,
    /// Tables with a change that could not be followed.
    pub stale: BTreeSet<usize>,
    pub bytes: usize,
}

impl Fold {
    /// One row's change: `old` is its [`key`] before, and `new` is the row after.
    pub fn change(&mut self, index: usize, table: &Table, old: Option<&[u8]>, new: Option<Row>) {
        self.bytes += ENTRY_BYTES + old.map_or(0, <[u8]>::len) + new.as_ref().map_or(0, Vec::len);
        let changes = self.tables.entry(index).or_default();
        if table.key.is_empty() {
            for (row, count) in old.map(|old| (old.to_vec(), -1)).into_iter().chain(new.map(|new| (new, 1))) {
                *changes.counts.entry(row).or_default() += count;
            }
            return;
        }
        let earlier = old.and_then(|old| changes.rows.remove(old));
        let origin = match &earlier {
            None | Some((Origin::SameKey, _)) => old,
            Some((Origin::Nowhere, _)) => None,
            Some((Origin::Key(key), _)) => Some(key.as_slice()),
        };
        let Some(mut new) = new else { return changes.deleted.extend(origin.map(<[u8]>::to_vec)) };
        if let Some((_, earlier)) = earlier.as_ref().filter(|_| has_gaps(&new)) {
            new = cells(&new)
                .zip(cells(earlier))
                .map(|(now, then)| if now == GAP { then } else { now })
                .collect::<Vec<_>>()
                .concat();
        }
        let new_key = key(table, &new);
        let origin = match origin {
            None => Origin::Nowhere,
            Some(origin) if origin == new_key => Origin::SameKey,
            Some(origin) => Origin::Key(origin.to_vec()),
        };
        changes.rows.insert(new_key.to_vec(), (origin, new));
    }

    pub fn lose(&mut self, index: usize) {
        self.bytes += usize::from(self.stale.insert(index));
    }

    /// A fuzzy copy may have caught the row in any state, so even a change that was undone counts.
    pub fn touch(&mut self, index: usize, key: &[u8]) {
        let dirty = &mut self.tables.entry(index).or_default().dirty;
        if !dirty.contains(key) {
            self.bytes += ENTRY_BYTES + key.len();
            dirty.insert(key.to_vec());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{KeyColumn, Route};
    use crate::plan::TableName;
    use proptest::prelude::*;

    fn row(key: u8, value: Option<u8>) -> Row {
        let value = value.map(|value| [value]);
        encode(&[Cell::Value(&[key]), value.as_ref().map_or(Cell::Unchanged, |value| Cell::Value(value))])
    }

    proptest! {
        /// The model is a map that takes the changes one at a time.
        #[test]
        fn a_fold_has_the_effect_of_its_changes(
            before in prop::collection::btree_map(0..6u8, any::<u8>(), 0..6),
            steps in prop::collection::vec((prop::option::of(0..6u8), prop::option::of(0..6u8), any::<Option<u8>>()), 0..40),
        ) {
            let table = Table {
                name: TableName { schema: "s".into(), name: "t".into() },
                ancestors: vec![], route: Route::Reference, generated: vec![], unique: vec![], columns: vec![], fuzzy: true,
                key: vec![KeyColumn { name: "k".into(), equals: "=".into() }],
            };
            let (mut model, mut fold) = (before.clone(), Fold::default());
            for (old, new, value) in steps {
                let legal = old.map_or(value.is_some(), |old| model.contains_key(&old))
                    && new.map_or(old.is_some(), |new| Some(new) == old || !model.contains_key(&new));
                if legal {
                    let kept = old.and_then(|old| model.remove(&old));
                    model.extend(new.zip(value.or(kept)));
                    let old = old.map(|old| row(old, None));
                    fold.change(0, &table, old.as_deref().map(|old| key(&table, old)), new.map(|new| row(new, value)));
                }
            }

            let (mut target, changes) = (before, fold.tables.remove(&0).unwrap_or_default());
            for key in &changes.deleted {
                prop_assert!(target.remove(&key[4]).is_some());
            }
            let arrivals: Vec<_> = changes.rows.iter().map(|(key, (origin, row))| {
                let kept = match origin {
                    Origin::Nowhere => None,
                    Origin::SameKey => Some(target.remove(&key[4]).unwrap()),
                    Origin::Key(old) => Some(target.remove(&old[4]).unwrap()),
                };
                (key[4], cells(row).nth(1).unwrap().get(4).copied().or(kept).unwrap())
            }).collect();
            for (key, value) in arrivals {
                prop_assert!(target.insert(key, value).is_none());
            }
            prop_assert_eq!(target, model);
        }
    }
}
