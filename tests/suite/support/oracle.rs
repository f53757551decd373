//! Placements worked out from their definitions, with none of the product's code.

use md5::Md5;
use sha2::{Digest, Sha256};

#[derive(Clone, Copy)]
pub enum Spread {
    One(&'static str),
    /// With its hash.
    Ring(&'static str, &'static [&'static str]),
    Modulo(&'static str, &'static [&'static str]),
    Range(&'static [i64], &'static [&'static str]),
    TextRange(&'static [&'static str], &'static [&'static str]),
}

fn token(hash: &str, text: &str) -> i128 {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number * 256 + i128::from(byte));
    match hash {
        "md5" => number(&Md5::digest(text)[..4]),
        "sha256" => number(&Sha256::digest(text)[..8]),
        _ => text.parse().unwrap(),
    }
}

impl Spread {
    pub fn shards(self) -> Vec<&'static str> {
        match self {
            Self::One(shard) => vec![shard],
            Self::Ring(_, shards) | Self::Modulo(_, shards) | Self::Range(_, shards) | Self::TextRange(_, shards) => {
                shards.to_vec()
            }
        }
    }

    pub fn toml(self) -> String {
        let scheme = match self {
            Self::One(_) => String::new(),
            Self::Ring(hash, _) => format!("scheme = 'ring', hash = '{hash}', vnodes = 16,"),
            Self::Modulo(hash, _) => format!("scheme = 'modulo', hash = '{hash}',"),
            Self::Range(splits, _) => format!("scheme = 'range', splits = {splits:?},"),
            Self::TextRange(splits, _) => format!("scheme = 'range', splits = {splits:?},"),
        };
        format!("{{ {scheme} shards = {:?} }}", self.shards())
    }

    pub fn owner(self, key: &str) -> &'static str {
        match self {
            Self::One(shard) => shard,
            Self::Ring(hash, shards) => {
                let points = shards
                    .iter()
                    .flat_map(|&shard| (0..16).map(move |v| (token(hash, &format!("{shard}#{v}")), shard)));
                let at = token(hash, key);
                points.min_by_key(|&(point, shard)| (point < at, point, shard)).unwrap().1
            }
            Self::Modulo(hash, shards) => shards[token(hash, key).rem_euclid(shards.len() as i128) as usize],
            Self::Range(splits, shards) => {
                shards[splits.iter().filter(|&&split| split <= key.parse().unwrap()).count()]
            }
            Self::TextRange(splits, shards) => shards[splits.iter().filter(|&&split| split <= key).count()],
        }
    }
}
