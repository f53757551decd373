//! Shard keys, and the hashes that turn them into tokens.

use md5::Md5;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KeyType {
    Integer,
    Uuid,
    Text,
}

impl KeyType {
    pub const ALL: [Self; 3] = [Self::Integer, Self::Uuid, Self::Text];

    /// The key type of a column, given its base type as PostgreSQL names it.
    pub fn of(base_type: &str) -> Option<Self> {
        match base_type {
            "smallint" | "integer" | "bigint" => Some(Self::Integer),
            "uuid" => Some(Self::Uuid),
            "text" | "character varying" => Some(Self::Text),
            _ => None,
        }
    }

    /// The type that the SQL functions take for such keys.
    pub fn sql(self) -> &'static str {
        match self {
            Self::Integer => "bigint",
            Self::Uuid => "uuid",
            Self::Text => "text",
        }
    }
}

/// A uuid is the text of its canonical form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key<'a> {
    Null,
    Integer(i64),
    Text(&'a [u8]),
}

impl<'a> Key<'a> {
    /// Reads what `key::text` gives. `None` if that is no value of the type.
    pub fn from_text(key_type: KeyType, text: Option<&'a [u8]>) -> Option<Self> {
        Some(match (text, key_type) {
            (None, _) => Self::Null,
            (Some(text), KeyType::Integer) => Self::Integer(str::from_utf8(text).ok()?.parse().ok()?),
            (Some(text), _) => Self::Text(text),
        })
    }
}

/// Wide enough for both an unsigned 64-bit digest and a negative integer key.
pub type Token = i128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hash {
    Md5,
    Sha256,
    Identity,
}

impl Hash {
    /// `None` for NULL, and for text under `identity`.
    pub fn token(self, key: Key) -> Option<Token> {
        match (self, key) {
            (_, Key::Null) | (Self::Identity, Key::Text(_)) => None,
            (Self::Identity, Key::Integer(value)) => Some(value.into()),
            (_, Key::Integer(value)) => self.token(Key::Text(itoa::Buffer::new().format(value).as_bytes())),
            (Self::Md5, Key::Text(text)) => Some(u32::from_be_bytes(*Md5::digest(text).first_chunk()?).into()),
            (Self::Sha256, Key::Text(text)) => Some(u64::from_be_bytes(*Sha256::digest(text).first_chunk()?).into()),
        }
    }

    pub fn tokens(self) -> std::ops::RangeInclusive<Token> {
        match self {
            Self::Md5 => 0..=u32::MAX.into(),
            Self::Sha256 => 0..=u64::MAX.into(),
            Self::Identity => i64::MIN.into()..=i64::MAX.into(),
        }
    }
}
