//! Folding many changes into their net effect on each row. No I/O.
//!
//! A row is its cells in the order of [`Table::columns`], each a length and then a value, which is
//! also how an array in binary frames its elements. The key comes first, so it is a prefix of the row.

use crate::catalog::Table;
use crate::pg::pgoutput::Cell;
use foldhash::{HashMap, HashSet};
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::ops::Range;

const NULL: [u8; 4] = (-1i32).to_be_bytes();
/// Stands for a value that the log left out because it did not change.
pub const GAP: [u8; 4] = (-2i32).to_be_bytes();
/// About what a map entry and its allocation cost beyond the bytes of the row.
const ENTRY_BYTES: usize = 128;

pub type Row = Vec<u8>;

fn encode_into(row: &mut Row, cells: &[Cell]) {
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
}

fn encode(cells: &[Cell]) -> Row {
    let mut row = Vec::with_capacity(encoded_len(cells));
    encode_into(&mut row, cells);
    row
}

fn encoded_len(cells: &[Cell]) -> usize {
    cells.iter().map(|cell| if let Cell::Value(value) = cell { 4 + value.len() } else { 4 }).sum()
}

/// Each cell of a row, with its length in front.
pub fn cells(mut row: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = i32::from_be_bytes(*row.first_chunk()?).max(0) as usize;
        row.split_off(..4 + len)
    })
}

/// A row that the target must end with.
pub struct Arrival<'a> {
    pub key: &'a [u8],
    /// The key under which the target holds it now, if it does. Gaps are filled from there.
    pub origin: Option<&'a [u8]>,
    pub row: &'a [u8],
}

/// An [`Arrival`] as places in the arena.
#[derive(Debug)]
struct Pending {
    hash: u64,
    row: Range<usize>,
    key_end: usize,
    origin: Option<Range<usize>>,
}

#[derive(Debug, Default)]
pub struct Changes {
    /// Every row and key, end to end. One thread fills it and another frees it, which is slow for many small pieces.
    arena: Vec<u8>,
    deleted: Vec<Range<usize>>,
    pending: HashTable<Pending>,
    hasher: foldhash::fast::RandomState,
    /// For a table with no key: how many more of each row there must be.
    pub counts: HashMap<Row, i64>,
    /// While the copy runs: the keys that were touched at all.
    pub dirty: HashSet<Row>,
}

impl Changes {
    /// The keys of rows that the target holds and must lose.
    pub fn deleted(&self) -> impl Iterator<Item = &[u8]> {
        self.deleted.iter().map(|key| &self.arena[key.clone()])
    }

    pub fn arrivals(&self) -> impl Iterator<Item = Arrival<'_>> {
        self.pending.iter().map(|pending| Arrival {
            key: &self.arena[pending.row.start..pending.key_end],
            origin: pending.origin.clone().map(|origin| &self.arena[origin]),
            row: &self.arena[pending.row.clone()],
        })
    }

    fn store(&mut self, cells: &[Cell]) -> Range<usize> {
        let start = self.arena.len();
        encode_into(&mut self.arena, cells);
        start..self.arena.len()
    }

    fn change(&mut self, key_cells: usize, old: Option<&[Cell]>, new: Option<&[Cell]>) {
        let old = old.map(|old| self.store(old));
        let earlier = old.clone().and_then(|old| self.take(old));
        let origin = earlier.as_ref().map_or(old, |earlier| earlier.origin.clone());
        let Some(new) = new else { return self.deleted.extend(origin) };
        let row = match earlier.filter(|_| new.contains(&Cell::Unchanged)) {
            None => self.store(new),
            Some(earlier) => self.store_over(new, earlier.row),
        };
        let (arena, key_end) =
            (&self.arena, row.start + cells(&self.arena[row.clone()]).take(key_cells).map(<[u8]>::len).sum::<usize>());
        let key = &arena[row.start..key_end];
        let hash = self.hasher.hash_one(key);
        let pending = Pending { hash, row, key_end, origin };
        match self.pending.entry(hash, |it| arena[it.row.start..it.key_end] == *key, |it| it.hash) {
            Entry::Occupied(mut entry) => *entry.get_mut() = pending,
            Entry::Vacant(entry) => drop(entry.insert(pending)),
        }
    }

    fn take(&mut self, key: Range<usize>) -> Option<Pending> {
        let (arena, key) = (&self.arena, &self.arena[key]);
        let entry = self.pending.find_entry(self.hasher.hash_one(key), |it| arena[it.row.start..it.key_end] == *key);
        Some(entry.ok()?.remove().0)
    }

    /// Fills the gaps of a row from an earlier version.
    fn store_over(&mut self, new: &[Cell], earlier: Range<usize>) -> Range<usize> {
        let (start, mut at) = (self.arena.len(), earlier.start);
        for cell in new {
            let then = at..at + cells(&self.arena[at..earlier.end]).next().map_or(0, <[u8]>::len);
            at = then.end;
            match cell {
                Cell::Unchanged => self.arena.extend_from_within(then),
                _ => encode_into(&mut self.arena, &[*cell]),
            }
        }
        start..self.arena.len()
    }
}

/// The changes for one target, by index in the layout's tables.
#[derive(Debug, Default)]
pub struct Fold {
    pub tables: BTreeMap<usize, Changes>,
    /// Tables with a change that could not be followed.
    pub stale: BTreeSet<usize>,
    pub bytes: usize,
    /// How many went into it.
    pub changes: u64,
}

impl Fold {
    /// One row's change: `old` is its key before, or all of it where the table has none, and `new` is the row after.
    pub fn change(&mut self, index: usize, table: &Table, old: Option<&[Cell]>, new: Option<&[Cell]>) {
        self.changes += 1;
        let changes = self.tables.entry(index).or_default();
        if table.key.is_empty() {
            for (row, count) in old.map(|old| (old, -1)).into_iter().chain(new.map(|new| (new, 1))) {
                self.bytes += ENTRY_BYTES + encoded_len(row);
                *changes.counts.entry(encode(row)).or_default() += count;
            }
            return;
        }
        let (stored, entries) = (changes.arena.len(), changes.pending.len() + changes.deleted.len());
        changes.change(table.key.len(), old, new);
        let added = (changes.pending.len() + changes.deleted.len()).saturating_sub(entries);
        self.bytes += changes.arena.len() - stored + added * size_of::<Pending>();
    }

    pub fn lose(&mut self, index: usize) {
        self.bytes += usize::from(self.stale.insert(index));
    }

    /// A fuzzy copy may have caught the row in any state, so even a change that was undone counts.
    pub fn touch(&mut self, index: usize, key: &[Cell]) {
        if self.tables.entry(index).or_default().dirty.insert(encode(key)) {
            self.bytes += ENTRY_BYTES + encoded_len(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{KeyColumn, Route};
    use crate::plan::TableName;
    use proptest::prelude::*;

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
                    let cell = |byte| Cell::Value(std::slice::from_ref(byte));
                    let (old, new) = (old.as_ref().map(|old| [cell(old)]), new.as_ref());
                    let new = new.map(|new| [cell(new), value.as_ref().map_or(Cell::Unchanged, cell)]);
                    fold.change(0, &table, old.as_ref().map(|old| &old[..]), new.as_ref().map(|new| &new[..]));
                }
            }

            let (mut target, changes) = (before, fold.tables.remove(&0).unwrap_or_default());
            for key in changes.deleted() {
                prop_assert!(target.remove(&key[4]).is_some());
            }
            let arrivals: Vec<_> = changes.arrivals().map(|Arrival { key, origin, row }| {
                let kept = origin.map(|old| target.remove(&old[4]).unwrap());
                (key[4], cells(row).nth(1).unwrap().get(4).copied().or(kept).unwrap())
            }).collect();
            for (key, value) in arrivals {
                prop_assert!(target.insert(key, value).is_none());
            }
            prop_assert_eq!(target, model);
        }
    }
}
