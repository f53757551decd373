//! The few computations that all schemes come to. Each gives an index into a table of owners.

use super::{Hash, Key, KeyType, Micros, Scheme, ShardId, Spec, Splits, Token, hash};

#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    Constant,
    /// A directory's.
    Nothing,
    /// Modulo and slots.
    Remainder(Hash, usize),
    /// The number of bounds at or below the token. Rings and numeric ranges.
    TokenBounds(Hash, Vec<Token>),
    /// With the same bounds as timestamps, if that is what they are.
    TextBounds(Vec<String>, Option<Vec<Micros>>),
    /// The names are sorted.
    Highest(Hash, Vec<String>),
    Jump(Hash, usize),
}

impl Rule {
    /// With its table of owners.
    pub fn new(spec: &Spec, id: impl Fn(&String) -> ShardId) -> (Self, Vec<ShardId>) {
        let mut owners: Vec<_> = spec.shards.iter().map(&id).collect();
        let rule = match &spec.scheme {
            Scheme::Single => Self::Constant,
            Scheme::Directory => Self::Nothing,
            Scheme::Modulo { hash } => Self::Remainder(*hash, owners.len()),
            Scheme::Jump { hash } => Self::Jump(*hash, owners.len()),
            Scheme::Slots { hash, count, slots } => {
                owners.resize(*count as usize, owners[0]);
                for (name, ranges) in slots {
                    ranges.iter().for_each(|&(first, last)| owners[first as usize..=last as usize].fill(id(name)));
                }
                Self::Remainder(*hash, owners.len())
            }
            Scheme::Rendezvous { hash } => {
                let mut names = spec.shards.clone();
                names.sort();
                owners = names.iter().map(id).collect();
                Self::Highest(*hash, names)
            }
            Scheme::Range { .. } if owners.len() == 1 => Self::Constant,
            Scheme::Range { hash, splits } => {
                let hash = hash.unwrap_or(Hash::Identity);
                match splits {
                    Splits::Signed(at) => Self::TokenBounds(hash, at.iter().map(|&n| n.into()).collect()),
                    Splits::Unsigned(at) => Self::TokenBounds(hash, at.iter().map(|&n| n.into()).collect()),
                    Splits::Text(at) => {
                        let time = |text: &String| Micros::parse(text).filter(|time| time.civil().is_some());
                        let times: Option<Vec<_>> = at.iter().map(time).collect();
                        Self::TextBounds(at.clone(), times.filter(|times| times.is_sorted()))
                    }
                }
            }
            Scheme::Ring { hash, vnodes, weights } => {
                let mut points = Vec::new();
                for name in &spec.shards {
                    let point = |v| hash.of_text(format!("{name}#{v}").as_bytes()).expect("a ring hashes text");
                    let owner = id(name);
                    points.extend((0..vnodes * weights.get(name).unwrap_or(&1)).map(|v| (point(v), owner)));
                }
                points.sort_unstable();
                points.dedup_by_key(|point| point.0);
                // A point owns the tokens up to itself; those past the last wrap to the first.
                owners = points.iter().chain(points.first()).map(|point| point.1).collect();
                let bounds = points.iter().map(|point| Token::from(point.0) + 1);
                Self::TokenBounds(*hash, bounds.filter(|bound| hash.tokens().contains(bound)).collect())
            }
        };
        (rule, owners)
    }

    /// `None` for a key that it does not [take](Self::takes).
    pub fn index(&self, key: Key) -> Option<usize> {
        Some(match (self, key) {
            (Self::Constant, _) => 0,
            (Self::Nothing, _) | (Self::TextBounds(..), Key::Integer(_)) => return None,
            (Self::Remainder(Hash::Identity, count), Key::Integer(key)) => key.rem_euclid(*count as i64) as usize,
            (Self::Remainder(hash, count), _) => (hash.token(key)? as u64 % *count as u64) as usize,
            (Self::Jump(hash, count), _) => hash::jump(hash.token(key)? as u64, *count),
            (Self::TokenBounds(hash, bounds), _) => {
                let token = hash.token(key)?;
                bounds.partition_point(|&bound| bound <= token)
            }
            (Self::TextBounds(_, times), Key::Timestamp(time)) => {
                times.as_ref()?.partition_point(|&bound| bound <= time)
            }
            (Self::TextBounds(bounds, _), _) => {
                key.with_text(|text| bounds.partition_point(|bound| bound.as_bytes() <= text))?
            }
            (Self::Highest(hash, names), _) => key.with_text(|text| {
                let mut drawn = Vec::with_capacity(text.len() + 32);
                let token = |&index: &usize| {
                    drawn.clear();
                    [names[index].as_bytes(), b"#", text].iter().for_each(|part| drawn.extend_from_slice(part));
                    hash.of_text(&drawn)
                };
                // Of equal tokens this takes the last that it meets.
                (0..names.len()).rev().max_by_key(token)
            })??,
        })
    }

    pub fn takes(&self, key_type: KeyType) -> bool {
        match self {
            Self::Constant => true,
            Self::Nothing => key_type != KeyType::Timestamp,
            Self::TextBounds(_, times) if key_type == KeyType::Timestamp => times.is_some(),
            Self::TextBounds(..) => key_type != KeyType::Integer,
            Self::Remainder(hash, _) | Self::TokenBounds(hash, _) | Self::Highest(hash, _) | Self::Jump(hash, _) => {
                hash.takes(key_type)
            }
        }
    }
}
