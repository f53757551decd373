//! Finding a row's homes from the bytes of its shard keys, the only values that are ever decoded.

use super::{Column, Route, Table};
use crate::error::Result;
use crate::pg::copy::Format;
use crate::placement::{Homes, Key, KeyType, Micros, Side, Topology};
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
    #[inline]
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
        let (placement, places) = (topology.placement(side), table.key_places(side));
        let mut joined = Vec::new();
        for (index, &place) in places.iter().enumerate() {
            let Some(value) = value(place)? else { return Ok(placement.owner(Key::Null)) };
            let Some(part) = table.columns[place].key(format, &value) else { return Ok(None) };
            if places.len() == 1 {
                return Ok(placement.owner(part));
            }
            joined.extend_from_slice(&b":"[..index.min(1)]);
            part.with_text(|text| joined.extend_from_slice(text));
        }
        Ok(table.owner(topology, side, Some(&joined)))
    };
    Ok(owner(Side::From)?.zip(owner(Side::To)?).map(|(from, to)| Homes { from, to }))
}

impl Column {
    /// `None` if the bytes are no value of this column of a shard key.
    fn key<'a>(&self, format: Format, value: &'a [u8]) -> Option<Key<'a>> {
        let number = || {
            let sign = if *value.first()? < 0x80 { 0 } else { -1 };
            Some(value.iter().fold(sign, |number: i64, &byte| number << 8 | i64::from(byte)))
        };
        Some(match (format, KeyType::of(&self.base)?) {
            (Format::Binary, KeyType::Integer) => Key::Integer(number()?),
            (Format::Binary, KeyType::Uuid) => Key::Uuid(uuid::Uuid::from_slice(value).ok()?),
            (Format::Binary, KeyType::Timestamp) => Key::Timestamp(Micros(i128::from(number()?) * self.tick())),
            (_, key_type) => Key::from_text(key_type, Some(value))?,
        })
    }

    /// What a date or a timestamp counts in binary, where the ends of its range are the infinities.
    fn tick(&self) -> i128 {
        if self.base == "date" { Micros::DAY } else { 1 }
    }

    /// A value of a shard key's column in a format, given its text.
    pub fn key_value(&self, format: Format, text: Vec<u8>) -> Option<Vec<u8>> {
        let number = match (format, Key::from_text(KeyType::of(&self.base)?, Some(&text))?) {
            (Format::Binary, Key::Uuid(value)) => return Some(value.as_bytes().to_vec()),
            (Format::Binary, Key::Integer(number)) => number.into(),
            (Format::Binary, Key::Timestamp(Micros(micros))) => micros / self.tick(),
            _ => return Some(text),
        };
        let width = match self.base.as_str() {
            "smallint" => 2,
            "integer" | "date" => 4,
            _ => 8,
        };
        let end = 1_i128 << (8 * width - 1);
        Some(number.clamp(-end, end - 1).to_be_bytes()[16 - width..].to_vec())
    }
}
