//! The tables and sequences of a move. Preflight works them out, and the control database keeps them.

use super::{Column, KeyColumn};
use crate::pg::copy::Format;
use crate::pg::sql;
use crate::placement::{Homes, Key, KeyType, ShardId, Side, Topology};
use crate::plan::TableName;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub tables: Vec<Arc<Table>>,
    pub sequences: Vec<Sequence>,
    /// Tables and sequences that only new shards had when the move began. They are none of its business.
    pub strangers: BTreeSet<TableName>,
    /// Fittings that the shards differed in when it began, and so may still.
    pub exempt: BTreeSet<(TableName, String)>,
    /// The shards of a directory that had no tables yet.
    pub new_shards: BTreeSet<ShardId>,
    /// By [`ShardId`].
    pub legacy: Vec<Legacy>,
}

/// What earlier moves left on a shard.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Legacy {
    /// The last that was published, or 0.
    pub epoch: i64,
    /// By key, the other shard that a directory has put it on. The guards go on refusing these.
    pub departed: BTreeMap<String, String>,
}

/// A leaf table whose rows move.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub name: TableName,
    pub ancestors: Vec<TableName>,
    pub route: Route,
    /// In the order they travel in: those of the shard keys, the rest of the key, and the others by
    /// name. A generated column travels only if it is in a shard key, and is never written.
    pub columns: Vec<Column>,
    /// The generated columns that do not travel.
    pub generated: Vec<String>,
    /// The columns of a key that is unique on every shard. Empty where there is none.
    pub unique: Vec<String>,
    /// The first columns, which name one row: the shard keys and that key. With the shard keys in it,
    /// a match can never touch another flow's row. Empty where `unique` is.
    pub key: Vec<KeyColumn>,
    /// Can be copied in ranges and mended by key. Other tables are copied under one snapshot.
    pub fuzzy: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    /// On every shard.
    Reference,
    /// Whole: a `home` table, or any table in a move from one shard to one.
    Home(Homes),
    /// By the columns at these places, under each placement.
    Keyed { from: Vec<usize>, to: Vec<usize> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    pub name: TableName,
    /// Before the move.
    pub increment: i64,
    /// Feeds only reference tables, so every shard must issue the same values.
    pub in_step: bool,
    /// `None` where each new owner simply continues.
    pub stride: Option<Stride>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stride {
    pub increment: i64,
    /// By [`ShardId`].
    pub residues: Vec<i64>,
    /// The old increment keeps the old shards' values apart by itself.
    pub reversible: bool,
}

impl Route {
    pub fn key_places(&self, side: Side) -> &[usize] {
        match (self, side) {
            (Self::Keyed { from: places, .. }, Side::From) | (Self::Keyed { to: places, .. }, Side::To) => places,
            _ => &[],
        }
    }
}

impl Layout {
    /// Adds the tables and sequences that only `other` has.
    pub fn absorb(&mut self, other: Layout) {
        let names = self.tables.iter().map(|table| &table.name).chain(self.sequences.iter().map(|it| &it.name));
        let names: BTreeSet<_> = names.cloned().collect();
        self.tables.extend(other.tables.into_iter().filter(|table| !names.contains(&table.name)));
        self.sequences.extend(other.sequences.into_iter().filter(|sequence| !names.contains(&sequence.name)));
    }

    /// The types of the shard keys under a placement. With no sharded table, all that it takes.
    pub fn key_types(&self, topology: &Topology, side: Side) -> Vec<KeyType> {
        let keyed = self.tables.iter().filter(|table| !table.routing().is_empty());
        let used: BTreeSet<_> = keyed.map(|table| table.key_type(side)).collect();
        let counts = |key_type: &KeyType| {
            used.contains(key_type) || used.is_empty() && topology.placement(side).takes(*key_type)
        };
        KeyType::ALL.into_iter().filter(counts).collect()
    }

    /// The tables that `source` sends to `target` while `side` owns writes.
    pub fn flowing(&self, topology: &Topology, side: Side, source: ShardId, target: ShardId) -> Vec<&Table> {
        self.tables
            .iter()
            .map(AsRef::as_ref)
            .filter(|table: &&Table| table.flows(topology, side, source, target))
            .collect()
    }

    /// A stream has one format for all its tables.
    pub fn stream_format(&self) -> Format {
        if self.tables.iter().all(|table| table.format() == Format::Binary) { Format::Binary } else { Format::Text }
    }
}

impl Table {
    pub fn sql(&self) -> String {
        sql::table(&self.name)
    }

    /// Their names as a list of literals, in the form that the tables of schema `reshard` keep.
    pub fn literals<'a>(tables: impl IntoIterator<Item = &'a Self>) -> String {
        sql::list(tables.into_iter().map(|table| sql::literal(&table.sql())))
    }

    /// The table that a plan names for it.
    pub fn root(&self) -> &TableName {
        self.ancestors.last().unwrap_or(&self.name)
    }

    pub fn is_reference(&self) -> bool {
        self.route == Route::Reference
    }

    pub fn format(&self) -> Format {
        if self.columns.iter().all(|column| column.portable) { Format::Binary } else { Format::Text }
    }

    /// The columns of both shard keys.
    pub fn routing(&self) -> &[Column] {
        let places = Side::BOTH.into_iter().flat_map(|side| self.key_places(side));
        &self.columns[..places.max().map_or(0, |last| last + 1)]
    }

    /// Where the shard key of a side is among the columns.
    pub fn key_places(&self, side: Side) -> &[usize] {
        self.route.key_places(side)
    }

    pub fn key_columns(&self, side: Side) -> impl Iterator<Item = &Column> {
        self.key_places(side).iter().map(|&place| &self.columns[place])
    }

    /// A compound key is text: its parts joined with `:`.
    pub fn key_type(&self, side: Side) -> KeyType {
        match self.key_places(side) {
            [only] => KeyType::of(&self.columns[*only].base).unwrap_or(KeyType::Text),
            _ => KeyType::Text,
        }
    }

    /// The text of the shard key of the row called `row`. It is NULL if any part is.
    pub fn key_text(&self, side: Side, row: &str) -> String {
        let parts =
            self.key_columns(side).map(|column| format!("{row}.{}::text COLLATE \"C\"", sql::ident(&column.name)));
        if self.key_places(side).is_empty() {
            "NULL::text".to_owned()
        } else {
            format!("({})", sql::join(parts, " || ':' || "))
        }
    }

    /// The shard key of the row called `row`, as the shard's functions take it.
    pub fn key_sql(&self, side: Side, row: &str) -> String {
        match self.key_columns(side).collect::<Vec<_>>()[..] {
            [only] => typed_key(&only.base, &format!("{row}.{}", sql::ident(&only.name))),
            _ => self.key_text(side, row),
        }
    }

    /// Like [`Self::owner`], for a row that is on `shard`, where a directory leaves it unless it lists its key.
    pub fn owner_from(
        &self,
        topology: &Topology,
        side: Side,
        key_text: Option<&[u8]>,
        shard: ShardId,
    ) -> Option<ShardId> {
        self.owner(topology, side, key_text).or(topology.is_directory().then_some(shard))
    }

    /// The owner of a row, given its [`Self::key_text`].
    pub fn owner(&self, topology: &Topology, side: Side, key_text: Option<&[u8]>) -> Option<ShardId> {
        match self.route {
            Route::Reference => None,
            Route::Home(homes) => Some(homes.on(side)),
            Route::Keyed { .. } => topology.placement(side).owner(Key::from_text(self.key_type(side), key_text)?),
        }
    }

    /// The columns that can be written.
    pub fn stored(&self) -> impl Iterator<Item = (usize, &Column)> + Clone {
        self.columns.iter().enumerate().filter(|(_, column)| !column.generated)
    }

    pub fn stored_list(&self) -> String {
        Column::list(self.stored().map(|(_, column)| column))
    }

    /// The condition that row `t` has the key whose parts are `part(0)`, `part(1)` and so on.
    pub fn has_key(&self, part: impl Fn(usize) -> String) -> String {
        let equal = |(i, (key, column)): (usize, (&KeyColumn, &Column))| {
            // Only a shard key can be NULL, and then the unique key beside it finds the row.
            let equals = if column.not_null { &key.equals } else { "IS NOT DISTINCT FROM" };
            format!("t.{}::{base} {equals} ({})::{base}", sql::ident(&key.name), part(i), base = column.base)
        };
        sql::join(self.key.iter().zip(&self.columns).enumerate().map(equal), " AND ")
    }

    /// What names row `t` as a JSON array of text: its key, or failing that its shard keys. Dirty keys take this form.
    pub fn key_json(&self) -> String {
        let columns = &self.columns[..self.key.len().max(self.routing().len())];
        format!(
            "to_jsonb(ARRAY[{}]::text[])",
            sql::list(columns.iter().map(|column| format!("t.{}::text COLLATE \"C\"", sql::ident(&column.name))))
        )
    }

    /// Names a row for a person, given its [`Self::key_json`].
    pub fn label(&self, values: &[Option<String>]) -> String {
        if values.is_empty() {
            return "(no key)".to_owned();
        }
        let names = self.columns.iter().take(values.len()).map(|column| &column.name);
        format!("({})=({})", sql::list(names), sql::list(values.iter().map(|value| shown(value.as_deref()))))
    }

    /// Likewise, given that as text.
    pub fn label_of(&self, key_json: &[u8]) -> crate::error::Result<String> {
        Ok(self.label(&serde_json::from_slice::<Vec<_>>(key_json)?))
    }

    /// Likewise, given its [`Self::key_text`].
    pub fn key_label(&self, side: Side, key_text: Option<&str>) -> String {
        format!("({})=({})", sql::list(self.key_columns(side).map(|column| &column.name)), shown(key_text))
    }

    pub fn flows(&self, topology: &Topology, side: Side, source: ShardId, target: ShardId) -> bool {
        self.targets(topology, side, source).contains(&target)
    }

    /// The shards that `source` sends this table's rows to while `side` owns writes.
    pub fn targets(&self, topology: &Topology, side: Side, source: ShardId) -> BTreeSet<ShardId> {
        match self.route {
            Route::Keyed { .. } => topology.targets(side, source),
            Route::Home(homes) => homes.target(side, source).into_iter().collect(),
            Route::Reference => {
                topology.followers(side).into_iter().filter(|_| source == topology.leader(side)).collect()
            }
        }
    }

    /// Whether rows that were copied as `other` are right as this.
    pub fn holds_the_same(&self, other: &Self) -> bool {
        let shape = |table: &Self| {
            table
                .columns
                .iter()
                .map(|column| (column.name.clone(), column.declared.clone(), column.generated))
                .collect::<Vec<_>>()
        };
        (&self.route, &self.key, self.fuzzy, shape(self)) == (&other.route, &other.key, other.fuzzy, shape(other))
    }
}

impl Column {
    pub fn list<'a>(columns: impl IntoIterator<Item = &'a Self>) -> String {
        sql::list(columns.into_iter().map(|column| sql::ident(&column.name)))
    }
}

/// A value of a base type, as the type that its kind of key has in SQL.
pub fn typed_key(base: &str, value: &str) -> String {
    match base {
        "timestamp with time zone" => format!("timezone('UTC', {value}::timestamptz)"),
        _ => format!("{value}::{}", KeyType::of(base).unwrap_or(KeyType::Text).sql()),
    }
}

fn shown(value: Option<&str>) -> String {
    value.map_or("NULL".to_owned(), |text| text.escape_debug().take(200).collect())
}
