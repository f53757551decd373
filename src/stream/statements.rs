//! Turning a table's folded changes into a few statements over arrays. No I/O.

use super::fold::{self, Changes, GAP, Origin};
use crate::catalog::Table;
use crate::pg::sql;
use bytes::BytesMut;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    /// Takes keys.
    Delete,
    /// Takes rows, then their gaps.
    Update,
    /// Deletes rows and inserts them again, keeping the values of their gaps. Takes rows, their gaps
    /// and their old keys. All are gone before the first returns, so unique values may be swapped.
    Reinsert,
    /// Takes rows.
    Insert,
    /// For a table with no key. Takes rows, then how many of each to delete.
    DeleteTwins,
    /// Takes keys.
    MarkDirty,
}

pub struct Set {
    pub shape: Shape,
    pub arrays: Vec<TextArray>,
    /// How many rows it must change, or else the target was not as the source left it.
    pub expected: Option<u64>,
}

impl Set {
    fn new(shape: Shape, width: usize) -> Self {
        Self { shape, arrays: (0..width).map(|_| TextArray::default()).collect(), expected: Some(0) }
    }

    fn push<'a>(&mut self, cells: impl Iterator<Item = &'a [u8]>, rows: u64) {
        for (array, cell) in self.arrays.iter_mut().zip(cells) {
            array.len += 1;
            array.elements.extend_from_slice(if cell == GAP { &[0xff; 4] } else { cell });
        }
        self.expected = self.expected.map(|expected| expected + rows);
    }
}

/// The sets for a table, in the order to run them. `careful` avoids UPDATE, which checks unique
/// values one row at a time.
pub fn sets(table: &Table, changes: &Changes, careful: bool) -> Vec<Set> {
    let (width, key_width) = (table.columns.len(), table.key.len());
    let mut delete = Set::new(Shape::Delete, key_width);
    let mut twins = Set::new(Shape::DeleteTwins, width + 1);
    let mut update = Set::new(Shape::Update, width + 1);
    let mut reinsert = Set::new(Shape::Reinsert, width + 1 + key_width);
    let mut insert = Set::new(Shape::Insert, width);
    let mut dirty = Set::new(Shape::MarkDirty, key_width);

    let values = &table.columns[key_width..];
    let updatable = !careful && !table.reference && !values.is_empty() && values.iter().all(|column| column.assignable);
    changes.deleted.iter().for_each(|key| delete.push(fold::cells(key), 1));
    // Bytewise order is near enough to an index's for neighbours to share its pages.
    let mut rows: Vec<_> = changes.rows.iter().collect();
    rows.sort_unstable_by_key(|(key, _)| *key);
    for (key, (origin, row)) in rows {
        let old_key = if let Origin::Key(old_key) = origin { old_key } else { key };
        let gaps = gaps(row);
        let with_gaps = fold::cells(row).chain([gaps.as_deref().unwrap_or(&GAP)]);
        if *origin == Origin::SameKey && updatable {
            update.push(with_gaps, 1);
        } else if gaps.is_some() {
            reinsert.push(with_gaps.chain(fold::cells(old_key)), 1);
        } else {
            if *origin != Origin::Nowhere {
                delete.push(fold::cells(old_key), 1);
            }
            if table.reference {
                delete.push(fold::cells(key), 1);
            }
            insert.push(fold::cells(row), 1);
        }
    }
    for (row, &count) in &changes.counts {
        (0..count).for_each(|_| insert.push(fold::cells(row), 1));
        if count < 0 {
            twins.push(
                fold::cells(row).chain([&*cell(count.unsigned_abs().to_string().as_bytes())]),
                count.unsigned_abs(),
            );
        }
    }
    changes.dirty.iter().for_each(|key| dirty.push(fold::cells(key), 1));

    let mut sets = vec![delete, twins, update, reinsert, insert, dirty];
    sets.retain(|set| set.expected > Some(0));
    // The application writes a reference table one shard at a time, so a shard that has just left
    // service may be a write ahead of its leader, or behind.
    sets.iter_mut().filter(|set| table.reference || set.shape == Shape::MarkDirty).for_each(|set| set.expected = None);
    sets
}

fn cell(text: &[u8]) -> Vec<u8> {
    [&(text.len() as i32).to_be_bytes(), text].concat()
}

/// A cell with `1` for each column that is a gap, if any is.
fn gaps(row: &[u8]) -> Option<Vec<u8>> {
    fold::has_gaps(row).then(|| cell(&fold::cells(row).map(|cell| b'0' + u8::from(cell == GAP)).collect::<Vec<_>>()))
}

/// The statement for a set of `arrays` arrays, which it calls `v.c0`, `v.c1` and so on. `source` is a literal.
pub fn statement(table: &Table, shape: Shape, arrays: usize, source: &str) -> String {
    let (name, width) = (table.sql(), table.columns.len());
    let given = format!(
        "ROWS FROM ({}) WITH ORDINALITY v({}, n)",
        sql::list((1..=arrays).map(|i| format!("unnest(${i}::text[])"))),
        sql::list((0..arrays).map(|i| format!("c{i}")))
    );
    let value = |i: usize| format!("v.c{i}::{}", table.columns[i].base);
    let stored = |i: usize| format!("t.{}", sql::ident(&table.columns[i].name));
    let value_or_stored = |i: usize| match table.columns[i].toastable {
        true => format!("CASE WHEN substr(v.c{width}, {}, 1) = '1' THEN {} ELSE {} END", i + 1, stored(i), value(i)),
        false => value(i),
    };
    let key_at = |first: usize| table.has_key(|i| format!("v.c{}", first + i));
    let insert = format!("INSERT INTO {} OVERRIDING SYSTEM VALUE", table.with_columns());
    match shape {
        Shape::Delete => format!("DELETE FROM ONLY {name} t USING {given} WHERE {}", key_at(0)),
        Shape::Insert => format!("{insert} SELECT {} FROM {given}", sql::list((0..width).map(value))),
        Shape::Update => {
            let set = (table.key.len()..width)
                .map(|i| format!("{} = {}", sql::ident(&table.columns[i].name), value_or_stored(i)));
            format!("UPDATE ONLY {name} t SET {} FROM {given} WHERE {}", sql::list(set), key_at(0))
        }
        Shape::Reinsert => format!(
            "WITH gone AS (DELETE FROM ONLY {name} t USING {given} WHERE {} RETURNING {})
             {insert} SELECT * FROM gone WHERE (SELECT count(*) FROM gone) > 0",
            key_at(width + 1),
            sql::list((0..width).map(|i| format!("{} AS c{i}", value_or_stored(i))))
        ),
        Shape::DeleteTwins => {
            // Text tells 1.0 from 1.00, matches NULLs, and needs no `=` of the column's type.
            let digest = |columns: String| format!("sha256(convert_to(ROW({columns})::text, 'UTF8'))::text");
            let first = &table.columns[0];
            let narrow = match table.key_type.filter(|_| first.not_null) {
                Some(_) => format!("{}::{base} = ANY ($1::text[]::{base}[])", stored(0), base = first.base),
                None => "true".to_owned(),
            };
            let (wanted, found) = (digest(sql::list((0..width).map(value))), digest(sql::list((0..width).map(stored))));
            let values = [
                ("table", &name),
                ("given", &given),
                ("count", &format!("v.c{width}")),
                ("narrow", &narrow),
                ("wanted", &wanted),
                ("found", &found),
            ];
            sql::fill(include_str!("delete_twins.sql"), &values.map(|(name, value)| (name, value.as_str())))
        }
        Shape::MarkDirty => {
            let parts = sql::list((0..arrays).map(|i| format!("v.c{i}")));
            mark_dirty(table, source, &format!("SELECT to_jsonb(ARRAY[{parts}]) FROM {given}"))
        }
    }
}

/// The statement that makes dirty each key that a query gives as JSON. `source` is a literal.
pub fn mark_dirty(table: &Table, source: &str, keys: &str) -> String {
    format!(
        "INSERT INTO reshard.dirty (source, tbl, digest, key)
         SELECT {source}, {}, sha256(convert_to(key::text, 'UTF8')), key FROM ({keys}) k(key) ON CONFLICT DO NOTHING",
        sql::literal(&table.sql())
    )
}

/// A `text[]` whose elements are framed already.
#[derive(Debug, Default)]
pub struct TextArray {
    len: i32,
    elements: Vec<u8>,
}

impl ToSql for TextArray {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        // One dimension, NULLs allowed, the element type, the length and the first index.
        for word in [1, 1, Type::TEXT.oid() as i32, self.len, 1] {
            out.extend_from_slice(&word.to_be_bytes());
        }
        out.extend_from_slice(&self.elements);
        Ok(IsNull::No)
    }

    fn accepts(ty: &Type) -> bool {
        *ty == Type::TEXT_ARRAY
    }

    to_sql_checked!();
}
