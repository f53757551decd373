//! The hashes that turn keys into tokens. `hashes.sql` has the twins of those that PostgreSQL lacks.

use super::{Key, KeyType, partition_hash};
use crc::{CRC_16_XMODEM, CRC_32_ISO_HDLC, Crc};
use md5::Md5;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

static CRC16: Crc<u16> = Crc::<u16>::new(&CRC_16_XMODEM);
static CRC32: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);

/// Wide enough for both an unsigned 64-bit digest and a negative integer key.
pub type Token = i128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hash {
    Md5,
    Sha256,
    Crc32,
    Crc16,
    Murmur3,
    Fnv1a,
    Postgres,
    Identity,
}

impl Hash {
    pub const NAMED: [(&str, Self); 8] = [
        ("md5", Self::Md5),
        ("sha256", Self::Sha256),
        ("crc32", Self::Crc32),
        ("crc16", Self::Crc16),
        ("murmur3", Self::Murmur3),
        ("fnv1a", Self::Fnv1a),
        ("postgres", Self::Postgres),
        ("identity", Self::Identity),
    ];

    /// `None` for NULL, and for a type that it does not [take](Self::takes).
    pub fn token(self, key: Key) -> Option<Token> {
        match (self, key) {
            (Self::Identity, Key::Integer(value)) => Some(value.into()),
            (Self::Postgres, Key::Integer(value)) => Some(partition_hash::of_integer(value).into()),
            (Self::Postgres, Key::Uuid(value)) => Some(partition_hash::of_bytes(value.as_bytes()).into()),
            _ => key.with_text(|text| self.of_text(text))?.map(Token::from),
        }
    }

    pub(super) fn of_text(self, mut text: &[u8]) -> Option<u64> {
        Some(match self {
            Self::Md5 => u32::from_be_bytes(*Md5::digest(text).first_chunk()?).into(),
            Self::Sha256 => u64::from_be_bytes(*Sha256::digest(text).first_chunk()?),
            Self::Crc32 => CRC32.checksum(text).into(),
            Self::Crc16 => CRC16.checksum(hash_tag(text).unwrap_or(text)).into(),
            Self::Murmur3 => murmur3::murmur3_32(&mut text, 0).ok()?.into(),
            // The `fnv` crate has only the 64-bit one.
            Self::Fnv1a => {
                text.iter().fold(0x811c_9dc5_u32, |sum, &byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193)).into()
            }
            Self::Postgres => partition_hash::of_bytes(text),
            Self::Identity => return None,
        })
    }

    pub fn takes(self, key_type: KeyType) -> bool {
        if self == Self::Identity { key_type == KeyType::Integer } else { key_type != KeyType::Timestamp }
    }

    pub fn tokens(self) -> std::ops::RangeInclusive<Token> {
        match self {
            Self::Crc16 => 0..=u16::MAX.into(),
            Self::Md5 | Self::Crc32 | Self::Murmur3 | Self::Fnv1a => 0..=u32::MAX.into(),
            Self::Sha256 | Self::Postgres => 0..=u64::MAX.into(),
            Self::Identity => i64::MIN.into()..=i64::MAX.into(),
        }
    }
}

/// As Redis Cluster has it: what lies between the first `{` and the next `}`, unless that is nothing.
fn hash_tag(text: &[u8]) -> Option<&[u8]> {
    let inside = &text[text.iter().position(|&byte| byte == b'{')? + 1..];
    Some(&inside[..inside.iter().position(|&byte| byte == b'}')?]).filter(|tag| !tag.is_empty())
}

/// Lamping and Veach's jump consistent hash: a bucket below `buckets`.
pub(super) fn jump(mut token: u64, buckets: usize) -> usize {
    let mut bucket = 0;
    loop {
        token = token.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        let next = ((bucket + 1) as f64 * ((1_u64 << 31) as f64 / ((token >> 33) + 1) as f64)) as usize;
        if next >= buckets {
            return bucket;
        }
        bucket = next;
    }
}
