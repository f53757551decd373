//! Placements worked out from their definitions, with none of the product's code.

use md5::Md5;
use sha2::{Digest, Sha256};

type Names = &'static [&'static str];

#[derive(Clone, Copy)]
pub enum Spread {
    One(&'static str),
    /// With its hash.
    Ring(&'static str, Names),
    /// With the default hash and points.
    DefaultRing(Names),
    Modulo(&'static str, Names),
    /// Twelve of them, in equal runs.
    Slots(&'static str, Names),
    Rendezvous(&'static str, Names),
    Jump(&'static str, Names),
    Range(&'static [i64], Names),
    TextRange(Names, Names),
    HashRange(&'static str, &'static [i64], Names),
    /// These keys on this shard.
    Pinned(&'static Spread, Names, &'static str),
}

fn token(hash: &str, text: &str) -> i128 {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number * 256 + i128::from(byte));
    let bytes = text.bytes().map(i128::from);
    match hash {
        "md5" => number(&Md5::digest(text)[..4]),
        "sha256" => number(&Sha256::digest(text)[..8]),
        "fnv1a" => bytes.fold(2_166_136_261, |sum, byte| (sum ^ byte) * 16_777_619 % (1 << 32)),
        "crc32" => {
            let bit = |crc: i128, _| (crc >> 1) ^ (crc % 2 * 0xedb8_8320);
            bytes.fold(0xffff_ffff, |crc, byte| (0..8).fold(crc ^ byte, bit)) ^ 0xffff_ffff
        }
        "crc16" => {
            bytes.fold(0, |crc, byte| (0..8).fold(crc ^ byte << 8, |crc, _| (crc << 1) ^ ((crc >> 15) * 0x1_1021)))
        }
        "murmur3" => murmur3::murmur3_32(&mut text.as_bytes(), 0).unwrap().into(),
        _ => text.parse().unwrap(),
    }
}

fn on_ring(hash: &str, vnodes: u32, shards: Names, key: &str) -> &'static str {
    let points =
        shards.iter().flat_map(|&shard| (0..vnodes).map(move |v| (token(hash, &format!("{shard}#{v}")), shard)));
    let at = token(hash, key);
    points.min_by_key(|&(point, shard)| (point < at, point, shard)).unwrap().1
}

impl Spread {
    pub fn shards(self) -> Vec<&'static str> {
        use Spread::*;
        match self {
            One(shard) => vec![shard],
            Ring(_, shards) | Modulo(_, shards) | Slots(_, shards) | Rendezvous(_, shards) | Jump(_, shards) => {
                shards.to_vec()
            }
            DefaultRing(shards) | Range(_, shards) | TextRange(_, shards) | HashRange(_, _, shards) => shards.to_vec(),
            Pinned(spread, _, shard) => {
                spread.shards().into_iter().filter(|&other| other != shard).chain([shard]).collect()
            }
        }
    }

    pub fn toml(self) -> String {
        let scheme = match self {
            Self::One(_) => String::new(),
            Self::Ring(hash, _) => format!("scheme = 'ring', hash = '{hash}', vnodes = 16,"),
            Self::DefaultRing(_) => "scheme = 'ring',".to_owned(),
            Self::Modulo(hash, _) => format!("scheme = 'modulo', hash = '{hash}',"),
            Self::Slots(hash, _) => format!("scheme = 'slots', hash = '{hash}', count = 12,"),
            Self::Rendezvous(hash, _) => format!("scheme = 'rendezvous', hash = '{hash}',"),
            Self::Jump(hash, _) => format!("scheme = 'jump', hash = '{hash}',"),
            Self::Range(splits, _) => format!("scheme = 'range', splits = {splits:?},"),
            Self::TextRange(splits, _) => format!("scheme = 'range', splits = {splits:?},"),
            Self::HashRange(hash, splits, _) => format!("scheme = 'range', hash = '{hash}', splits = {splits:?},"),
            Self::Pinned(spread, keys, shard) => return format!("{{ pins.{shard} = {keys:?},{}", &spread.toml()[1..]),
        };
        format!("{{ {scheme} shards = {:?} }}", self.shards())
    }

    pub fn owner(self, key: &str) -> &'static str {
        let below = |splits: &[i64], value: i128| splits.iter().filter(|&&split| i128::from(split) <= value).count();
        match self {
            Self::One(shard) => shard,
            Self::Ring(hash, shards) => on_ring(hash, 16, shards, key),
            Self::DefaultRing(shards) => on_ring("md5", 128, shards, key),
            Self::Modulo(hash, shards) => shards[token(hash, key).rem_euclid(shards.len() as i128) as usize],
            Self::Slots(hash, shards) => shards[token(hash, key).rem_euclid(12) as usize * shards.len() / 12],
            Self::Rendezvous(hash, shards) => {
                shards.iter().min_by_key(|&shard| (-token(hash, &format!("{shard}#{key}")), shard)).unwrap()
            }
            Self::Jump(hash, shards) => {
                let (mut state, mut bucket, mut next) = (token(hash, key) as u64 as u128, 0, 0);
                while next < shards.len() as u128 {
                    state = (state * 2_862_933_555_777_941_757 + 1) % (1 << 64);
                    (bucket, next) = (next, ((next + 1) << 31) / ((state >> 33) + 1));
                }
                shards[bucket as usize]
            }
            Self::Range(splits, shards) => shards[below(splits, key.parse().unwrap())],
            Self::TextRange(splits, shards) => shards[splits.iter().filter(|&&split| split <= key).count()],
            Self::HashRange(hash, splits, shards) => shards[below(splits, token(hash, key))],
            Self::Pinned(_, keys, shard) if keys.contains(&key) => shard,
            Self::Pinned(spread, ..) => spread.owner(key),
        }
    }
}
