//! Finding a row's homes from the bytes of its shard key, the one value that is ever decoded.

use super::Table;
use crate::error::Result;
use crate::pg::copy::Format;
use crate::placement::{Homes, Key, KeyType, Topology};
use std::hash::BuildHasher;

const REMEMBERED: usize = 4096;
const SHORT_KEY: usize = 39;

#[derive(Clone, Copy)]
struct Memory {
    key: [u8; SHORT_KEY],
    len: u8,
    homes: Homes,
}

/// Rows of one tenant come again and again, so recent answers are kept. One locator must see
/// keys in one format only.
pub struct Locator {
    recent: Vec<Option<Memory>>,
    hasher: foldhash::fast::FixedState,
}

impl Default for Locator {
    fn default() -> Self {
        Self { recent: vec![None; REMEMBERED], hasher: Default::default() }
    }
}

impl Locator {
    /// For the fields of a COPY row. `None` if the row has no owner.
    pub fn of_row(
        &mut self,
        topology: &Topology,
        table: &Table,
        format: Format,
        fields: &[u8],
    ) -> Result<Option<Homes>> {
        Ok(self.of_key(topology, table, format, format.first(fields)?.as_deref()))
    }

    /// For the value of a row's first column.
    pub fn of_key(
        &mut self,
        topology: &Topology,
        table: &Table,
        format: Format,
        value: Option<&[u8]>,
    ) -> Option<Homes> {
        let (Some(key_type), Some(value)) = (table.key_type, value) else { return topology.homes(Key::Null) };
        let slot = &mut self.recent[self.hasher.hash_one(value) as usize % REMEMBERED];
        if let Some(known) = slot.as_ref().filter(|known| known.key[..known.len.into()] == *value) {
            return Some(known.homes);
        }
        let mut uuid = uuid::Uuid::encode_buffer();
        let homes = topology.homes(match (format, key_type, value.len()) {
            (Format::Binary, KeyType::Integer, 2) => Key::Integer(i16::from_be_bytes(value.try_into().ok()?).into()),
            (Format::Binary, KeyType::Integer, 4) => Key::Integer(i32::from_be_bytes(value.try_into().ok()?).into()),
            (Format::Binary, KeyType::Integer, _) => Key::Integer(i64::from_be_bytes(value.try_into().ok()?)),
            (Format::Binary, KeyType::Uuid, _) => {
                Key::Text(uuid::Uuid::from_slice(value).ok()?.hyphenated().encode_lower(&mut uuid).as_bytes())
            }
            _ => Key::from_text(key_type, Some(value))?,
        })?;
        if value.len() <= SHORT_KEY {
            let memory = slot.insert(Memory { key: [0; SHORT_KEY], len: value.len() as u8, homes });
            memory.key[..value.len()].copy_from_slice(value);
        }
        Some(homes)
    }
}
