//! Finding a row's homes from the bytes of its shard keys, the only values that are ever decoded.

use super::{Column, Route, Table};
use crate::error::Result;
use crate::pg::copy::Format;
use crate::placement::{Homes, KeyType, Side, Topology};
use std::borrow::Cow;
use std::hash::BuildHasher;

const REMEMBERED: usize = 4096;
const SHORT_KEY: usize = 38;

#[derive(Clone, Copy)]
struct Memory {
    key: [u8; SHORT_KEY],
    len: u8,
    key_type: KeyType,
    homes: Homes,
}

/// Rows of one tenant come again and again, so recent answers are kept.
pub struct Locator {
    format: Format,
    recent: Vec<Option<Memory>>,
    hasher: foldhash::fast::FixedState,
}

impl Locator {
    pub fn new(format: Format) -> Self {
        Self { format, recent: vec![None; REMEMBERED], hasher: Default::default() }
    }

    /// For the fields of a COPY row. `None` if the row has no owner.
    pub fn of_row(&mut self, topology: &Topology, table: &Table, fields: &[u8]) -> Result<Option<Homes>> {
        let format = self.format;
        self.of(topology, table, |place| format.value(fields, place))
    }

    /// For a row whose value at each place is `value(place)`.
    pub fn of<'a>(
        &mut self,
        topology: &Topology,
        table: &Table,
        value: impl Fn(usize) -> Result<Option<Cow<'a, [u8]>>>,
    ) -> Result<Option<Homes>> {
        let simple = match &table.route {
            Route::Keyed { from, to } if from[..] == [0] && to[..] == [0] => {
                value(0)?.filter(|key| key.len() <= SHORT_KEY)
            }
            _ => None,
        };
        let Some(key) = simple else { return work_out(topology, table, self.format, value) };
        let (slot, key_type) =
            (&mut self.recent[self.hasher.hash_one(&key) as usize % REMEMBERED], table.key_type(Side::From));
        if let Some(known) =
            slot.as_ref().filter(|known| known.key_type == key_type && known.key[..known.len.into()] == *key)
        {
            return Ok(Some(known.homes));
        }
        let homes = work_out(topology, table, self.format, value)?;
        *slot = homes.map(|homes| Memory { key: [0; SHORT_KEY], len: key.len() as u8, key_type, homes });
        slot.iter_mut().for_each(|memory| memory.key[..key.len()].copy_from_slice(&key));
        Ok(homes)
    }
}

fn work_out<'a>(
    topology: &Topology,
    table: &Table,
    format: Format,
    value: impl Fn(usize) -> Result<Option<Cow<'a, [u8]>>>,
) -> Result<Option<Homes>> {
    let owner = |side| -> Result<_> {
        let mut text = Some(Vec::with_capacity(SHORT_KEY));
        for (index, &place) in table.key_places(side).iter().enumerate() {
            let Some((value, key)) = value(place)?.zip(text.as_mut()) else {
                text = None;
                break;
            };
            key.extend_from_slice(&b":"[..index.min(1)]);
            if write_text(&table.columns[place], format, &value, key).is_none() {
                return Ok(None);
            }
        }
        Ok(table.owner(topology, side, text.as_deref()))
    };
    Ok(owner(Side::From)?.zip(owner(Side::To)?).map(|(from, to)| Homes { from, to }))
}

/// `None` if the bytes are no value of the column.
fn write_text(column: &Column, format: Format, value: &[u8], text: &mut Vec<u8>) -> Option<()> {
    match (format, KeyType::of(&column.base)?) {
        (Format::Binary, KeyType::Integer) => {
            let number = value
                .iter()
                .fold(if *value.first()? < 0x80 { 0 } else { -1 }, |number: i64, &byte| number << 8 | i64::from(byte));
            text.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        }
        (Format::Binary, KeyType::Uuid) => {
            text.extend_from_slice(
                uuid::Uuid::from_slice(value)
                    .ok()?
                    .hyphenated()
                    .encode_lower(&mut uuid::Uuid::encode_buffer())
                    .as_bytes(),
            );
        }
        _ => text.extend_from_slice(value),
    }
    Some(())
}

impl Column {
    /// A value of a shard key's column in a format, given its text.
    pub fn key_value(&self, format: Format, text: Vec<u8>) -> Option<Vec<u8>> {
        let width = match (format, self.base.as_str()) {
            (Format::Binary, "uuid") => return Some(uuid::Uuid::try_parse_ascii(&text).ok()?.as_bytes().to_vec()),
            (Format::Binary, "smallint") => 2,
            (Format::Binary, "integer") => 4,
            (Format::Binary, "bigint") => 8,
            _ => return Some(text),
        };
        Some(str::from_utf8(&text).ok()?.parse::<i64>().ok()?.to_be_bytes()[8 - width..].to_vec())
    }
}
