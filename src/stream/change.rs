//! From the tuples in the log, and the guards' notes, to rows in the layout's order. No I/O.

use crate::catalog::{Column, Table};
use crate::pg::copy::Format;
use crate::pg::pgoutput::{self, Cell, Message};
use std::sync::Arc;

/// A table as the log last described it.
pub struct Logged {
    /// In the layout.
    pub index: usize,
    pub table: Arc<Table>,
    /// For each of the table's columns, its place in the log's tuples, and whether old tuples have it.
    /// A generated column has none. `None` if the log's table is not the layout's.
    places: Option<Vec<Option<(usize, bool)>>>,
    width: usize,
    /// The log lacks a shard key of old rows, and of new ones.
    lacks_keys: (bool, bool),
}

pub struct Change<'a> {
    /// The row's key before, or all of it in a table with none.
    pub old: Option<Vec<Cell<'a>>>,
    pub new: Option<Vec<Cell<'a>>>,
}

impl Logged {
    pub fn new(index: usize, table: Arc<Table>, logged: &[pgoutput::Column]) -> Self {
        let place = |name: &str| {
            logged.iter().position(|column| column.name == name).map(|place| (place, logged[place].in_identity))
        };
        let places: Vec<_> =
            table.columns.iter().map(|column| place(&column.name).filter(|_| !column.generated)).collect();
        let known = |name: &str| {
            table.columns.iter().map(|column| &column.name).chain(&table.generated).any(|known| known == name)
        };
        let fits = logged.iter().all(|column| known(column.name))
            && table.stored().all(|(at, column)| {
                places[at].is_some_and(|(_, old)| old || !(table.key.is_empty() || table.unique.contains(&column.name)))
            });
        let routing = &places[..table.routing().len()];
        let lacks_keys = (routing.iter().any(|place| !place.is_some_and(|(_, old)| old)), routing.contains(&None));
        Self { index, places: fits.then_some(places), width: logged.len(), lacks_keys, table }
    }

    pub fn awaits_keys(&self, message: &Message) -> bool {
        if matches!(message, Message::Insert { .. }) { self.lacks_keys.1 } else { self.lacks_keys.0 }
    }

    /// The values of a `keys` note, which is a row as text: the old shard keys, if any, then the new.
    pub fn noted_keys(&self, format: Format, note: &[u8]) -> Option<Vec<Option<Vec<u8>>>> {
        let fields = pgoutput::record_fields(Format::Text, note)?.into_iter().zip(self.table.routing().iter().cycle());
        fields.map(|(text, column)| text.map_or(Some(None), |text| column.key_value(format, text).map(Some))).collect()
    }

    /// `None` if it cannot be followed.
    pub fn change<'a>(&self, message: &Message<'a>, keys: Option<&'a [Option<Vec<u8>>]>) -> Option<Change<'a>> {
        let places = self.places.as_ref()?;
        let (existed, before, after) = match message {
            Message::Insert { new, .. } => (false, None, Some(new)),
            Message::Update { old, new, .. } => (true, old.as_ref(), Some(new)),
            Message::Delete { old, .. } => (true, Some(old), None),
            _ => return None,
        };
        if before.map(|old| &old.cells).into_iter().chain(after).any(|cells| cells.len() != self.width) {
            return None;
        }
        let old_cell = |(place, in_identity): (usize, bool)| {
            before.filter(|old| old.full || in_identity).map(|old| old.cells[place])
        };
        let new_cell = |place: (usize, bool)| match after?[place.0] {
            Cell::Unchanged => old_cell(place).or(Some(Cell::Unchanged)),
            cell => Some(cell),
        };
        let row = |places: &[Option<(usize, bool)>], cell: &dyn Fn((usize, bool)) -> Option<Cell<'a>>| -> Vec<_> {
            places.iter().map(|place| place.and_then(cell).unwrap_or(Cell::Null)).collect()
        };
        // Without an old tuple, the key is as it is now.
        let identifying = if self.table.key.is_empty() { places.len() } else { self.table.key.len() };
        let mut old =
            existed.then(|| row(&places[..identifying], &|place| old_cell(place).or_else(|| new_cell(place))));
        let mut new = after.map(|_| row(places, &new_cell));
        if self.awaits_keys(message) {
            let (mut keys, routing) = (keys?.iter(), self.table.routing().len());
            for cell in old.iter_mut().chain(&mut new).flat_map(|row| &mut row[..routing]) {
                *cell = keys.next()?.as_deref().map_or(Cell::Null, Cell::Value);
            }
        }
        Some(Change { old, new })
    }

    /// A `carry` note is the names of the columns as a line of JSON, and then the row in the stream's format.
    pub fn carried(&self, format: Format, note: &[u8]) -> Option<Vec<Option<Vec<u8>>>> {
        let (names, record) = note.split_at(note.iter().position(|&byte| byte == b'\n')?);
        let (names, mut fields): (Vec<String>, _) =
            (serde_json::from_slice(names).ok()?, pgoutput::record_fields(format, &record[1..])?);
        let value = |column: &Column| {
            let place = names.iter().position(|known| *known == column.name).filter(|_| !column.is_virtual)?;
            Some(fields.get_mut(place)?.take())
        };
        self.table.columns.iter().map(value).collect()
    }
}
