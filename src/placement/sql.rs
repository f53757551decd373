//! The SQL twin of [`Placement::owner`]. A test holds the two equal on a real server.

use super::{Hash, Placement, Rule, Token};

impl Placement {
    /// An expression for the owner's [`super::ShardId`], over a key's text; NULL where there is
    /// no owner. It holds no user text, so it may stand inside any quotes.
    pub fn owner_sql(&self, key: &str) -> String {
        let owners = list(self.owners.iter().map(|shard| shard.0));
        let pick = |index: String| format!("('{{{owners}}}'::int[])[1 + {index}]");
        let owner = match &self.rule {
            Rule::Constant => self.owners[0].0.to_string(),
            Rule::Remainder(hash) => {
                let n = self.owners.len() as Token;
                pick(format!("({} % {n} + {}) % {n}", token(*hash, key), n + offset(*hash) % n))
            }
            Rule::TokenBounds(hash, bounds) => {
                let bounds = list(bounds.iter().map(|bound| bound - offset(*hash)));
                pick(format!("width_bucket({}, '{{{bounds}}}'::bigint[])", token(*hash, key)))
            }
            Rule::TextBounds(bounds) => {
                let hex = |text: &String| text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
                let bounds = list(bounds.iter().map(|bound| format!("decode('{}', 'hex')", hex(bound))));
                pick(format!("width_bucket(convert_to({key}, 'UTF8'), ARRAY[{bounds}]::bytea[])"))
            }
        };
        let null_owner = self.null_owner.map_or("NULL".to_owned(), |shard| shard.0.to_string());
        format!("(CASE WHEN {key} IS NULL THEN {null_owner} ELSE {owner} END)")
    }
}

/// The token less its [`offset`].
fn token(hash: Hash, key: &str) -> String {
    let text = format!("convert_to({key}, 'UTF8')");
    match hash {
        Hash::Identity => format!("{key}::bigint"),
        Hash::Md5 => format!("('x' || left(md5({text}), 8))::bit(32)::bigint"),
        Hash::Sha256 => {
            format!("(('x' || left(encode(sha256({text}), 'hex'), 16))::bit(64)::bigint # '{}'::bigint)", i64::MIN)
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
