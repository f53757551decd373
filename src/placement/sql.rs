//! The SQL twin of [`Placement::owner`]. A test holds the two equal on a real server.

use super::{Hash, KeyType, Placement, Rule, Token};

impl Placement {
    /// An expression for the owner's [`super::ShardId`], over a variable `key`; NULL where there is
    /// no owner. It holds no user text, so it may stand inside any quotes.
    pub fn owner_sql(&self, key_type: KeyType) -> String {
        let owners = list(self.owners.iter().map(|shard| shard.0));
        let pick = |index: String| format!("('{{{owners}}}'::int[])[1 + {index}]");
        let owner = match &self.rule {
            _ if self.objection(key_type).is_some() => "NULL::int".to_owned(),
            Rule::Constant => self.owners[0].0.to_string(),
            Rule::Remainder(hash) => {
                let n = self.owners.len() as Token;
                pick(format!("({} % {n} + {}) % {n}", token(*hash), n + offset(*hash) % n))
            }
            Rule::TokenBounds(hash, bounds) => {
                let bounds = list(bounds.iter().map(|bound| bound - offset(*hash)));
                pick(format!("width_bucket({}, '{{{bounds}}}'::bigint[])", token(*hash)))
            }
            Rule::TextBounds(bounds) => {
                let hex = |text: &String| text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
                let bounds = list(bounds.iter().map(|bound| format!("decode('{}', 'hex')", hex(bound))));
                pick(format!("width_bucket({TEXT}, ARRAY[{bounds}]::bytea[])"))
            }
        };
        let null_owner = self.null_owner.map_or("NULL".to_owned(), |shard| shard.0.to_string());
        format!("(CASE WHEN key IS NULL THEN {null_owner} ELSE {owner} END)")
    }
}

const TEXT: &str = "convert_to(key::text, 'UTF8')";

/// The token less its [`offset`].
fn token(hash: Hash) -> String {
    match hash {
        Hash::Identity => "key".to_owned(),
        Hash::Md5 => format!("('x' || left(md5({TEXT}), 8))::bit(32)::bigint"),
        Hash::Sha256 => {
            format!("(('x' || left(encode(sha256({TEXT}), 'hex'), 16))::bit(64)::bigint # '{}'::bigint)", i64::MIN)
        }
    }
}

/// SQL has no unsigned 64-bit type, so such tokens are shifted down, which keeps their order.
fn offset(hash: Hash) -> Token {
    if hash == Hash::Sha256 { 1 << 63 } else { 0 }
}

fn list(items: impl Iterator<Item = impl ToString>) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}
