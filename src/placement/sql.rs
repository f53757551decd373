//! The SQL twin of [`Placement::owner`]. A test holds the two equal on a real server.
//!
//! Keys appear only in hexadecimal, so all that is written here may stand inside dollar quotes.

use super::{Hash, Key, KeyType, Placement, Rule, ShardId, Token, partition_hash};
use crc::{CRC_16_XMODEM, CRC_32_ISO_HDLC, Crc};

/// What an expression gives for an owner, or for none.
type Label<'a> = &'a dyn Fn(Option<ShardId>) -> Option<usize>;

impl Placement {
    /// Creates the functions, in schema `reshard`, that its expressions call.
    pub fn helpers_sql(&self) -> String {
        let crc32 = array(Crc::<u32>::new(&CRC_32_ISO_HDLC).table()[0]);
        let crc16 = array(Crc::<u16>::new(&CRC_16_XMODEM).table()[0]);
        let mut text = include_str!("hashes.sql").replace("{{crc32_table}}", &crc32).replace("{{crc16_table}}", &crc16);
        if let Rule::Highest(hash, _) = self.rule {
            let token = token(hash, "(name || '#' || key)", KeyType::Text);
            text += &include_str!("rendezvous.sql").replace("{{function}}", &draw(hash)).replace("{{token}}", &token);
        }
        text
    }

    /// An expression for the owner's [`ShardId`], over a `key` of type [`KeyType::sql`]; NULL where there is none.
    pub fn owner_sql(&self, key: &str, key_type: KeyType) -> String {
        self.labelled(key, key_type, None, &|owner| owner.map(|shard| shard.0))
    }

    /// An expression that is 1 if the key may be written on `shard`, and 0 if not. It leaves out all
    /// that only tells other shards apart. `token` stands for [`Self::token_sql`].
    pub fn holds_sql(&self, shard: ShardId, key: &str, key_type: KeyType, token: Option<&str>) -> String {
        let unlisted = self.rule == Rule::Nothing;
        self.labelled(key, key_type, token, &|owner| Some(owner.map_or(unlisted, |owner| owner == shard).into()))
    }

    /// The token that the scheme works from, if it has one.
    pub fn token_sql(&self, key: &str, key_type: KeyType) -> Option<String> {
        match self.rule {
            Rule::Remainder(hash, _) | Rule::TokenBounds(hash, _) | Rule::Jump(hash, _) => {
                hash.takes(key_type).then(|| token(hash, key, key_type))
            }
            _ => None,
        }
    }

    fn labelled(&self, key: &str, key_type: KeyType, token: Option<&str>, label: Label) -> String {
        let token = token.map(str::to_owned).or_else(|| self.token_sql(key, key_type)).unwrap_or_default();
        let mut keyed =
            if self.takes(key_type) { self.scheme_sql(key, key_type, &token, label) } else { number(label(None)) };
        let pins = self.pinned_keys(key_type).filter_map(|(text, key)| {
            let pinned = label(self.pinned(key));
            (pinned != label(self.unpinned(key))).then(|| Some(format!("\"{}\":{}", hex::encode(text), pinned?)))?
        });
        let pins = array(pins.collect::<std::collections::BTreeSet<_>>());
        if pins != "{}" {
            keyed = format!("coalesce(('{pins}'::jsonb ->> encode({}, 'hex'))::int, {keyed})", bytes(key));
        }
        match number(label(self.owner(Key::Null))) {
            null if null == keyed => keyed,
            null => format!("(CASE WHEN {key} IS NULL THEN {null} ELSE {keyed} END)"),
        }
    }

    fn scheme_sql(&self, key: &str, key_type: KeyType, token: &str, label: Label) -> String {
        let labels: Vec<_> =
            self.owners.iter().map(|&owner| label(Some(owner)).expect("a shard has a label")).collect();
        // The indexes at which the label changes.
        let turns: Vec<_> = (1..labels.len()).filter(|&index| labels[index] != labels[index - 1]).collect();
        let pick = |index: String| format!("('{}'::int[])[1 + {index}]", array(&labels));
        let search = |value: String, bounds: String| {
            let runs = [0].iter().chain(&turns).map(|&index| labels[index]);
            format!("('{}'::int[])[1 + width_bucket({value}, {bounds})]", array(runs))
        };
        match &self.rule {
            Rule::Nothing => number(label(None)),
            _ if turns.is_empty() => labels[0].to_string(),
            Rule::Constant => unreachable!("it has one owner"),
            &Rule::Remainder(hash, count) => {
                let remainder = match hash.tokens().into_inner() {
                    (0, _) if offset(hash) == 0 => format!("{token} % {count}"),
                    _ => format!("({token} % {count} + {}) % {count}", count as Token + offset(hash) % count as Token),
                };
                match turns.len() < count / 8 {
                    true => search(remainder, format!("'{}'::bigint[]", array(&turns))),
                    false => pick(remainder),
                }
            }
            Rule::TokenBounds(hash, bounds) => {
                // A ring whose last point is the highest token has an owner that no bound leads to.
                let bounds = turns.iter().filter_map(|index| Some(bounds.get(index - 1)? - offset(*hash)));
                search(token.to_owned(), format!("'{}'::bigint[]", array(bounds)))
            }
            Rule::TextBounds(_, Some(times)) if key_type == KeyType::Timestamp => {
                let time = |index: &usize| times[index - 1].civil().expect("checked with the rule");
                search(key.to_owned(), format!("'{}'::timestamp[]", array(turns.iter().map(time))))
            }
            Rule::TextBounds(bounds, _) => {
                let bound = |index: &usize| format!("decode('{}', 'hex')", hex::encode(&bounds[index - 1]));
                search(bytes(key), format!("ARRAY[{}]", turns.iter().map(bound).collect::<Vec<_>>().join(",")))
            }
            Rule::Highest(hash, names) => {
                let names = array(names.iter().map(|name| format!("\"{name}\"")));
                pick(format!("reshard.{}({key}::text, '{names}')", draw(*hash)))
            }
            Rule::Jump(hash, count) => {
                pick(format!("reshard.jump({token} # '{}'::bigint, {count})", offset(*hash) as i64))
            }
        }
    }
}

/// The token less its [`offset`].
fn token(hash: Hash, key: &str, key_type: KeyType) -> String {
    let bytes = bytes(key);
    match hash {
        Hash::Identity => key.to_owned(),
        Hash::Md5 => format!("('x' || left(md5({bytes}), 8))::bit(32)::bigint"),
        Hash::Sha256 => {
            format!("(('x' || left(encode(sha256({bytes}), 'hex'), 16))::bit(64)::bigint # '{}'::bigint)", i64::MIN)
        }
        Hash::Postgres => {
            let (function, collation) = match key_type {
                KeyType::Integer => ("hashint8extended", ""),
                KeyType::Uuid => ("uuid_hash_extended", ""),
                _ => ("hashtextextended", " COLLATE \"C\""),
            };
            let (seed, wrap) = (partition_hash::SQL_SEED, 1_u128 << 64);
            let added = wrap + u128::from(partition_hash::COMBINED);
            format!("(({function}({key}{collation}, {seed}) + {added}) % {wrap} - {})::bigint", offset(hash))
        }
        Hash::Crc32 | Hash::Crc16 | Hash::Murmur3 | Hash::Fnv1a => format!("reshard.{}({bytes})", name(hash)),
    }
}

/// SQL has no unsigned 64-bit type, so such tokens are shifted down, which keeps their order.
fn offset(hash: Hash) -> Token {
    if *hash.tokens().end() > i64::MAX.into() { 1 << 63 } else { 0 }
}

fn bytes(key: &str) -> String {
    format!("convert_to({key}::text, 'UTF8')")
}

fn name(hash: Hash) -> String {
    format!("{hash:?}").to_lowercase()
}

fn draw(hash: Hash) -> String {
    format!("rendezvous_{}", name(hash))
}

fn number(label: Option<usize>) -> String {
    label.map_or("NULL::int".to_owned(), |label| label.to_string())
}

fn array(items: impl IntoIterator<Item = impl ToString>) -> String {
    format!("{{{}}}", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(","))
}
