//! A rule for each table, with the reason for it.

use super::carriers::{Carriers, Link, Schema};
use super::shards::{Leaf, Shards};
use crate::catalog::{Relation, RelationKind};
use crate::pg::sql;
use crate::plan::{Note, TableName, TableRule};
use crate::text::size;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// On disk. A larger table is not put on every shard without a word.
const SMALL_BYTES: u64 = 16_000_000;
/// So many updates and deletes for each page are not those of a table that is mostly read.
const BUSY_REWRITES_A_PAGE: u64 = 1000;
/// Where common tools record which migrations a database has had.
const MIGRATION_TABLES: [&str; 12] = [
    "__EFMigrationsHistory",
    "_prisma_migrations",
    "_sqlx_migrations",
    "__diesel_schema_migrations",
    "alembic_version",
    "ar_internal_metadata",
    "databasechangelog",
    "django_migrations",
    "flyway_schema_history",
    "goose_db_version",
    "knex_migrations",
    "schema_migrations",
];

/// By table, one that a foreign key ties it to.
type Reached<'a> = BTreeMap<&'a TableName, &'a TableName>;

struct Classifier<'a> {
    shards: &'a Shards,
    key: &'a [String],
    /// For each part of the key.
    carriers: Vec<Carriers<'a>>,
    links: &'a BTreeSet<Link<'a>>,
    /// Lack the key, and refer to a sharded table.
    dependents: Reached<'a>,
    /// Lack the key, and are needed on every shard.
    needed: Reached<'a>,
}

/// A table with a home is left where it is.
pub fn classify(schema: &Schema, key: &[String]) -> BTreeMap<TableName, (TableRule, Note)> {
    let (shards, links) = (schema.shards, &schema.links);
    let carriers = key.iter().map(|column| schema.carriers(column)).collect();
    let mut it = Classifier { shards, key, carriers, links, dependents: Reached::new(), needed: Reached::new() };
    let mut everywhere: BTreeSet<_> = shards.leaves.keys().filter(|table| it.columns(table).is_some()).collect();
    it.dependents = reach(&mut everywhere, links.iter().map(|link| (link.parent, link.child)));
    let upward = || links.iter().map(|link| (link.child, link.parent));
    it.needed = reach(&mut everywhere, upward());
    // Those that are sure to be reference tables go first, and settle those that they refer to.
    for guessed in [false, true] {
        let is_reference = |(rule, note): (_, Note)| rule == TableRule::Reference && note.open == guessed;
        everywhere.extend(shards.tables().filter(|table| is_reference(it.alone(table))).map(|table| &table.name));
        it.needed.extend(reach(&mut everywhere, upward()));
    }
    shards.tables().map(|table| (table.name.clone(), it.rule(table))).collect()
}

/// Adds to `known` all that the edges lead to from it, and gives those.
fn reach<'a>(
    known: &mut BTreeSet<&'a TableName>,
    edges: impl Iterator<Item = (&'a TableName, &'a TableName)>,
) -> Reached<'a> {
    let mut onward = BTreeMap::<_, Vec<_>>::new();
    edges.for_each(|(from, to)| onward.entry(from).or_default().push(to));
    let (mut open, mut reached) = (VecDeque::from_iter(known.iter().copied()), Reached::new());
    while let Some(from) = open.pop_front() {
        for &to in onward.get(from).into_iter().flatten().filter(|to| known.insert(to)) {
            reached.insert(to, from);
            open.push_back(to);
        }
    }
    reached
}

impl Classifier<'_> {
    fn columns(&self, table: &TableName) -> Option<Vec<String>> {
        self.carriers.iter().map(|part| Some(part.get(table)?.column.clone())).collect()
    }

    fn rule(&self, table: &Relation) -> (TableRule, Note) {
        let (name, key) = (&table.name, sql::list(self.key));
        let by = |columns: Vec<String>| TableRule::Key { from: columns.clone(), to: columns };
        if let Some(why) = self.obstacle(table) {
            return (TableRule::Ignore, Note::decide(format!("{why}, so its rows cannot move and are left behind")));
        }
        if let Some(columns) = self.columns(name) {
            return (by(columns), self.carried(table));
        }
        if let Some(parent) = self.dependents.get(name) {
            let why = format!(
                "refers to {parent} but has no {key}. Add that column, or drop the foreign key; `reshard check` gives \
                 the statements. The forecast leaves this table out"
            );
            return (by(self.key.to_vec()), Note::decide(why));
        }
        let Some(child) = self.needed.get(name) else { return self.alone(table) };
        let why = format!("{child} refers to it, so every shard needs it");
        let note = match self.burden(name) {
            None => Note::plain(why),
            Some(burden) => Note::decide(format!("{why}, but it {burden}, and each write must go to every shard")),
        };
        (TableRule::Reference, note)
    }

    fn obstacle(&self, table: &Relation) -> Option<&'static str> {
        let relations = &self.shards.catalog.relations;
        let foreign = |part: &Relation| part.kind == RelationKind::Foreign && *part.root() == table.name;
        let mut leaves = self.shards.leaves[&table.name].iter().filter_map(|leaf| relations.get(&leaf.name));
        if table.kind == RelationKind::Partitioned && relations.values().any(foreign) {
            return Some("has a foreign table as a partition");
        }
        leaves.find_map(|leaf| match leaf {
            Relation { logged: false, .. } => Some("is unlogged"),
            Relation { heap: false, .. } => Some("is not stored as a heap"),
            _ if leaf.columns.is_empty() => Some("has no columns"),
            _ => None,
        })
    }

    fn carried(&self, table: &Relation) -> Note {
        let mut parts = self.carriers.iter().map(|part| &part[&table.name]);
        let Some((carrier, (other, theirs))) = parts.find_map(|part| Some((part, part.through?))) else {
            return Note::plain("has the key");
        };
        let ours = carrier.column;
        if !carrier.refers {
            return Note::plain(format!("{other}.{theirs} refers to its {ours}"));
        }
        let why = format!("its {ours} refers to {other}.{theirs}");
        let siblings = self.links.iter().filter(|link| (link.child, link.parent) == (&table.name, other));
        let mut pairs = siblings.flat_map(|link| &link.columns);
        match pairs.find(|&&(column, parent)| parent == theirs && column != ours) {
            Some((rival, _)) => Note::decide(format!("{why}, but so does {rival}, and a row can follow only one")),
            None if table.column(ours).is_some_and(|column| !column.not_null) => {
                Note::decide(format!("{why}, but may be NULL; if its rows are shared, make it a reference table"))
            }
            None => Note::plain(why),
        }
    }

    /// What speaks against a copy on every shard.
    fn burden(&self, table: &TableName) -> Option<String> {
        let most = |of: fn(&Leaf) -> u64| self.shards.sum(table, of) / self.holders(table).len().max(1) as u64;
        let (bytes, rewrites) = (most(|leaf| leaf.disk_bytes), most(|leaf| leaf.rewrites));
        if bytes > SMALL_BYTES {
            return Some(format!("takes {}", size(bytes)));
        }
        (rewrites > BUSY_REWRITES_A_PAGE * most(|leaf| leaf.pages).max(1)).then(|| "is often updated".to_owned())
    }

    fn holders(&self, table: &TableName) -> Vec<usize> {
        let filled = self.shards.leaves[table].iter().filter(|leaf| leaf.pages > 0);
        Vec::from_iter(BTreeSet::from_iter(filled.map(|leaf| leaf.shard)))
    }

    /// For a table that lacks the key, and that no foreign key forces anywhere.
    fn alone(&self, table: &Relation) -> (TableRule, Note) {
        let home = |shard: usize, why: String| {
            let shard = self.shards.name(shard).to_owned();
            let note = Note::decide(format!("has no key and {why}, so it is kept whole on one shard"));
            (TableRule::Home { from: shard.clone(), to: shard }, note)
        };
        let parent = self.links.iter().find(|link| *link.child == table.name && self.needed.contains_key(link.parent));
        let note = match (&self.holders(&table.name)[..], self.burden(&table.name), parent) {
            _ if MIGRATION_TABLES.contains(&table.name.name.as_str()) => Note::plain("records the schema's migrations"),
            (&[only], ..) if self.shards.all.len() > 1 => return home(only, "has rows in one place".into()),
            (&[only], Some(burden), _) => return home(only, burden),
            (_, None, Some(link)) => Note::plain(format!("is small, and belongs with {}", link.parent)),
            _ => Note::decide("has no key. If the application cannot write it on every shard, give it a home"),
        };
        (TableRule::Reference, note)
    }
}
