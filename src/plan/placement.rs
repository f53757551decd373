//! The `[from]` and `[to]` sections.

use super::schema::{self, Scalar};
use super::{Fault, Text, pins, schemes, settings};
use crate::placement::{Hash, Scheme, Spec};
use schemars::JsonSchema;
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use toml::{Spanned, Value};

const MAX_SHARDS: usize = 4096;

/// By shard, a list of keys or of slots.
pub type Lists = Spanned<BTreeMap<Text, Vec<Spanned<Value>>>>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Placement")]
pub struct Section {
    /// How keys map to shards. One shard alone needs none.
    #[schemars(with = "Option<String>", extend("enum" = schema::words(&KINDS)))]
    scheme: Option<Text>,
    /// Names from `[shards]`. Their order matters, except on a ring or under rendezvous.
    #[schemars(with = "Option<Vec<String>>")]
    shards: Option<Spanned<Vec<Text>>>,
    /// What turns a key into a token. Each scheme has its default.
    #[schemars(with = "Option<String>", extend("enum" = schema::words(&Hash::NAMED)))]
    hash: Option<Text>,
    /// For a ring: the points of each shard.
    #[schemars(with = "Option<u32>", range(min = 1), extend("default" = 128))]
    pub(super) vnodes: Option<Spanned<u32>>,
    /// For a ring: by shard, a multiple of its points.
    #[schemars(with = "Option<BTreeMap<String, u32>>")]
    pub(super) weights: Option<Spanned<BTreeMap<Text, Spanned<u32>>>>,
    /// For a range: the first key of each shard but the first.
    #[schemars(with = "Option<Vec<Scalar>>")]
    pub(super) splits: Option<Spanned<Vec<Spanned<Value>>>>,
    /// For slots: how many there are.
    #[schemars(with = "Option<u32>", range(min = 1), extend("default" = 16384))]
    pub(super) count: Option<Spanned<u32>>,
    /// For slots: by shard, those that it holds, such as "0-99".
    #[schemars(with = "Option<BTreeMap<String, Vec<Scalar>>>")]
    pub(super) slots: Option<Lists>,
    /// By shard, keys that it owns whatever the scheme says.
    #[schemars(with = "Option<BTreeMap<String, Vec<Scalar>>>")]
    pub(super) pins: Option<Lists>,
    /// The owner of rows whose key is NULL.
    #[schemars(with = "Option<String>")]
    null_key: Option<Text>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Single,
    Modulo,
    Slots,
    Ring,
    Rendezvous,
    Jump,
    Range,
    Directory,
}

const KINDS: [(&str, Kind); 7] = [
    ("modulo", Kind::Modulo),
    ("slots", Kind::Slots),
    ("ring", Kind::Ring),
    ("rendezvous", Kind::Rendezvous),
    ("jump", Kind::Jump),
    ("range", Kind::Range),
    ("directory", Kind::Directory),
];

pub fn read_both(
    from: &Spanned<Section>,
    to: &Spanned<Section>,
    known: &BTreeMap<Text, Text>,
    changes_a_key: bool,
) -> Result<[Spec; 2], Fault> {
    let specs = [read(from, known)?, read(to, known)?];
    if changes_a_key && specs.iter().any(|spec| spec.scheme == Scheme::Directory) {
        return Err(Fault::at(to, "a directory lists the values of one shard key, so no table can change its key"));
    }
    pins::complete_directories(specs, [from, to])
}

pub fn read(place: &Spanned<Section>, known: &BTreeMap<Text, Text>) -> Result<Spec, Fault> {
    let section = place.get_ref();
    let kind = match (&section.scheme, &section.shards, &section.pins) {
        (Some(word), ..) => settings::word(word, &KINDS)?,
        (None, None, Some(_)) => Kind::Directory,
        (None, ..) => Kind::Single,
    };
    only_for(&section.vnodes, kind == Kind::Ring, "`vnodes` belongs to the scheme `ring`")?;
    only_for(&section.weights, kind == Kind::Ring, "`weights` belongs to the scheme `ring`")?;
    only_for(&section.splits, kind == Kind::Range, "`splits` belongs to the scheme `range`")?;
    only_for(&section.count, kind == Kind::Slots, "`count` belongs to the scheme `slots`")?;
    only_for(&section.slots, kind == Kind::Slots, "`slots` belongs to the scheme `slots`")?;
    only_for(&section.hash, !matches!(kind, Kind::Single | Kind::Directory), "`hash` needs a `scheme` that hashes")?;

    let shards = shards(place, kind, known)?;
    let hash = section.hash.as_ref().map(|word| settings::word(word, &Hash::NAMED)).transpose()?;
    let of_text = hash != Some(Hash::Identity) || !matches!(kind, Kind::Ring | Kind::Rendezvous);
    only_for(&section.hash, of_text, "this scheme hashes the names of shards, which `identity` cannot")?;
    let scheme = match kind {
        Kind::Single => Scheme::Single,
        Kind::Directory => Scheme::Directory,
        Kind::Modulo => Scheme::Modulo { hash: hash.unwrap_or(Hash::Postgres) },
        Kind::Rendezvous => Scheme::Rendezvous { hash: hash.unwrap_or(Hash::Sha256) },
        Kind::Jump => Scheme::Jump { hash: hash.unwrap_or(Hash::Sha256) },
        Kind::Slots => schemes::slots(place, &shards, hash.unwrap_or(Hash::Crc16))?,
        Kind::Ring => schemes::ring(place, &shards, hash.unwrap_or(Hash::Md5))?,
        Kind::Range => schemes::range(place, &shards, hash)?,
    };
    let null_key = section.null_key.as_ref().map(|shard| shard.get_ref().clone());
    Ok(Spec { shards, scheme, pins: pins::read(section)?, null_key })
}

/// The shards of the scheme. Checks every name in the section.
fn shards(place: &Spanned<Section>, kind: Kind, known: &BTreeMap<Text, Text>) -> Result<Vec<String>, Fault> {
    let section = place.get_ref();
    let [holders, pinned] =
        [&section.slots, &section.pins].map(|lists| lists.iter().flat_map(|lists| lists.get_ref().keys()));
    let listed = section.shards.iter().flat_map(Spanned::get_ref);
    let named = listed.clone().chain(holders.clone()).chain(pinned.clone()).chain(&section.null_key);
    for shard in named.clone() {
        settings::name(shard)?;
        if !known.contains_key(shard.get_ref().as_str()) {
            let help = settings::suggestion(shard.get_ref(), known.keys().map(|name| name.get_ref().as_str()));
            return Err(Fault::at(shard, format!("shard `{shard}` is not in `[shards]`{}", help.unwrap_or_default())));
        }
    }
    let shards: Vec<_> = match &section.shards {
        _ if kind == Kind::Directory => listed.chain(pinned).collect::<BTreeSet<_>>().into_iter().collect(),
        Some(_) => listed.collect(),
        None if section.slots.is_some() => holders.collect(),
        None => return Err(Fault::at(place, "missing setting `shards`")),
    };
    let at_list =
        |message: String| section.shards.as_ref().map_or(Fault::at(place, &message), |list| Fault::at(list, &message));
    if kind == Kind::Directory && section.pins.iter().flat_map(|pins| pins.get_ref().values()).all(Vec::is_empty) {
        return Err(Fault::at(place, "the scheme `directory` needs `pins`, such as pins = { s0 = [42] }"));
    }
    if shards.is_empty() || shards.len().max(named.collect::<BTreeSet<_>>().len()) > MAX_SHARDS {
        return Err(at_list(format!("a placement has 1 to {MAX_SHARDS} shards")));
    }
    if kind == Kind::Single && shards.len() > 1 {
        return Err(at_list(format!("several shards need a `scheme`: {}", KINDS.map(|(name, _)| name).join(", "))));
    }
    let mut seen = BTreeSet::new();
    match shards.iter().find(|shard| !seen.insert(**shard)) {
        Some(again) if matches!(kind, Kind::Ring | Kind::Rendezvous) => {
            Err(Fault::at(again, format!("`{again}` is listed twice; a ring's `weights` give a shard more")))
        }
        _ => Ok(shards.into_iter().map(|shard| shard.get_ref().clone()).collect()),
    }
}

fn only_for<T>(setting: &Option<Spanned<T>>, allowed: bool, message: &str) -> Result<(), Fault> {
    match setting {
        Some(setting) if !allowed => Err(Fault::at(setting, message)),
        _ => Ok(()),
    }
}
