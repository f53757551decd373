//! What a plan starts from: the placement in use, a rule for every table, and what the shards hold.

use super::carriers::Schema;
use super::census::{Census, key_type};
use super::classify::classify;
use super::reshape::placed;
use super::shards::{Database, Shards, name_all};
use crate::error::{Error, Result};
use crate::pg::{Session, redirected, sql};
use crate::placement::{Hash, Key, KeyType, Scheme, Side, Spec};
use crate::plan::{Map, Note, Outset, TableName, TableRule, default_spec};
use std::collections::{BTreeMap, BTreeSet};

/// With fewer keys than this, many schemes would fit by chance.
const FEWEST_KEYS_TO_RECOGNIZE: usize = 24;

pub struct Origin {
    /// From the last plan, if there is one.
    pub outset: Option<Outset>,
    /// A name is empty if none was given.
    pub databases: Vec<Database>,
    /// As it was typed. Empty to go by the last move's rules.
    pub key: Vec<String>,
    pub sample_bytes: Option<u64>,
}

pub struct Start {
    pub(super) outset: Outset,
    pub(super) shards: Shards,
    /// Has only the rows that are where they belong.
    pub(super) census: Census,
    pub(super) key_types: Vec<KeyType>,
    pub(super) table_notes: BTreeMap<TableName, Note>,
    pub(super) notes: Vec<Note>,
    pub warnings: Vec<String>,
}

impl Start {
    pub async fn find(origin: Origin) -> Result<Self> {
        let mut warnings = Vec::new();
        let (mut outset, known) = match origin.outset {
            Some(outset) => (outset, true),
            None => published(&origin.databases, !origin.key.is_empty(), &mut warnings).await?,
        };
        for Database { name, conninfo } in origin.databases.iter().filter(|database| !database.name.is_empty()) {
            if !outset.spec.names().contains(&name) {
                let names = sql::list(outset.spec.names());
                return Err(Error::usage(format!("{name} is not among the shards in service: {names}")));
            }
            outset.addresses.insert(name.clone(), conninfo.clone());
        }
        let source = |name: &String| Database { name: name.clone(), conninfo: outset.addresses[name].clone() };
        let sources = outset.spec.names().into_iter().map(source).collect();
        let shards = Shards::open(sources, origin.sample_bytes).await?;
        let filled: BTreeSet<_> = shards.leaves.values().flatten().map(|leaf| leaf.shard).collect();
        if let Some(bare) = (0..shards.all.len()).find(|shard| !filled.contains(shard)) {
            let why = if known { "; plan the next move once the last one has run" } else { "" };
            return Err(Error::refused(format!("shard {} has no tables{why}", shards.name(bare))));
        }
        let is_later = |map: &Map| !map.to.matches(&outset.spec) && !map.spec(map.writes).matches(&outset.spec);
        if let Some(map) = map_of(&shards.all[0].session).await?.filter(is_later) {
            let shard = shards.name(0);
            warnings.push(format!(
                "{shard} publishes another placement, of the move {}; give its URL to start from that",
                map.name
            ));
        }
        let (census, key_types, table_notes, notes) = Default::default();
        let mut start = Self { outset, shards, census, key_types, table_notes, notes, warnings };
        start.account_for_tables(&origin.key)?;
        start.count().await?;
        if !known && start.shards.all.len() > 1 {
            start.recognize()?;
        }
        start.drop_strays();
        Ok(start)
    }

    /// Each sampled key with its bytes.
    pub fn keys(&self) -> Vec<(Key<'_>, f64)> {
        self.census.keys.iter().map(|holding| (holding.key(), holding.load.bytes)).collect()
    }

    pub fn shard_count(&self) -> usize {
        self.shards.all.len()
    }

    /// Keeps the rules that fit, and classifies the other tables by the key that most tables have.
    fn account_for_tables(&mut self, typed: &[String]) -> Result<()> {
        let (schema, tables) = (Schema::new(&self.shards), &mut self.outset.tables);
        for name in tables.named.extract_if(.., |name, _| !self.shards.catalog.relations.contains_key(name)) {
            self.warnings.push(format!("table {} is gone, and so is its line in the plan", name.0));
        }
        let mut uses = BTreeMap::<_, usize>::new();
        for table in self.shards.tables() {
            if let Some(TableRule::Key { from, .. }) = tables.rule(&table.name) {
                *uses.entry(from.clone()).or_default() += usize::from(key_type(table, from).is_some());
            }
        }
        let typed = typed.iter().map(|column| schema.column(column).cloned()).collect::<Result<Vec<_>>>()?;
        if !typed.is_empty() && !uses.is_empty() && !uses.contains_key(&typed) {
            return Err(Error::usage(format!(
                "the tables have a shard key already. To change it, \
                 write {{ from = …, to = {:?} }} in a plan's `[tables]`",
                sql::list(&typed)
            )));
        }
        let usual = || uses.into_iter().max_by_key(|(key, count)| (*count, key != &["id"])).map(|(key, _)| key);
        let Some(key) = Some(typed).filter(|key| !key.is_empty()).or_else(usual) else { return Ok(()) };
        for (name, (rule, note)) in classify(&schema, &key) {
            let fits = |rule: &TableRule| match rule {
                TableRule::Key { from, .. } => key_type(&self.shards.catalog.relations[&name], from).is_some(),
                _ => true,
            };
            if !tables.named.contains_key(&name) && !tables.others.as_ref().is_some_and(fits) {
                tables.named.insert(name.clone(), rule);
                self.table_notes.insert(name, note);
            }
        }
        let types = self.shards.tables().filter_map(|table| match tables.rule(&table.name)? {
            TableRule::Key { from, .. } => key_type(table, from),
            _ => None,
        });
        self.key_types = Vec::from_iter(BTreeSet::from_iter(types));
        match self.key_types.is_empty() {
            true => Err(Error::usage(format!("no table that can move has the key ({})", sql::list(key)))),
            false => Ok(()),
        }
    }

    async fn count(&mut self) -> Result<()> {
        // From one shard to one, a table needs no rule.
        let whole = TableRule::Home { from: String::new(), to: String::new() };
        let rule = |table: &TableName| self.outset.tables.rule(table).or(Some(&whole));
        let hidden = |table: &&TableName| rule(table) != Some(&TableRule::Ignore) && !self.shards.readable(table);
        if let Some(table) = self.shards.leaves.keys().find(hidden) {
            return Err(Error::refused(format!(
                "this role cannot read every row of table {table}. Use the role that will run the move, with BYPASSRLS \
                 where there is row security"
            )));
        }
        self.census = Census::take(&self.shards, rule).await?;
        Ok(())
    }

    /// Finds the scheme of shards that no move has made.
    fn recognize(&mut self) -> Result<()> {
        let order = &self.outset.spec.shards;
        let keys = || self.census.keys.iter().filter(|holding| holding.text.is_some());
        let fits = |spec: &Spec| {
            let (names, placement) = placed(spec);
            keys().all(|it| placement.owner(it.key()).is_some_and(|owner| names[owner.0] == order[it.shard]))
        };
        let schemes = ["modulo", "slots", "ring", "rendezvous", "jump"].into_iter();
        let mut specs = schemes.flat_map(|word| Hash::NAMED.map(|(hash, _)| default_spec(word, Some(hash), order)));
        let found =
            specs.find_map(|spec| spec.ok().filter(fits)).filter(|_| keys().count() >= FEWEST_KEYS_TO_RECOGNIZE);
        let mut spec = found.ok_or_else(|| {
            Error::refused(
                "no hash scheme with its default settings is sure to be the one that put the keys on these shards, in \
                 this order and by these names. Write a plan whose `[to]` is the sharding in use, and start from that",
            )
        })?;
        spec.null_key = self.census.keys.iter().find(|it| it.text.is_none()).map(|it| order[it.shard].clone());
        self.notes.push(Note::decide(format!(
            "[from] is inferred: it puts each of {} sampled keys where it is. Confirm it against the application.",
            keys().count()
        )));
        self.outset.spec = spec;
        Ok(())
    }

    fn drop_strays(&mut self) {
        let ((names, placement), shards) = (placed(&self.outset.spec), &self.shards);
        let is_directory = self.outset.spec.scheme == Scheme::Directory;
        let mut strays = BTreeSet::new();
        self.census.keys.retain(|holding| {
            let here = shards.name(holding.shard);
            let belongs = placement.owner(holding.key()).map_or(is_directory, |owner| names[owner.0] == here);
            strays.extend((!belongs).then_some(here));
            belongs
        });
        self.census.homes.retain(|(table, shard), load| {
            let here = shards.name(*shard);
            let away = matches!(self.outset.tables.rule(table), Some(TableRule::Home { from, .. }) if from != here);
            strays.extend((away && load.rows > 0.0).then_some(here));
            !away
        });
        if !strays.is_empty() {
            self.warnings.push(format!(
                "there are rows on {} that belong elsewhere. They are not counted, and `reshard check` will refuse \
                 them. Is the last move complete?",
                sql::list(strays)
            ));
        }
    }
}

async fn map_of(session: &Session) -> Result<Option<Map>> {
    if session.text("SELECT to_regclass('reshard.map') IS NOT NULL").await? != "t" {
        return Ok(None);
    }
    let map: serde_json::Value = session.json("SELECT coalesce((SELECT map FROM reshard.map), 'null')").await?;
    if !map.is_null() && map["version"] != Map::VERSION {
        return Err(Error::refused(format!("{}: another version of reshard published its map", session.place())));
    }
    Ok(serde_json::from_value(map)?)
}

/// From the map that the first database publishes, or else with the databases as the shards. Says
/// whether there was a map.
async fn published(databases: &[Database], has_key: bool, warnings: &mut Vec<String>) -> Result<(Outset, bool)> {
    let named = name_all(databases);
    let first = &named[0];
    let Some(map) = map_of(&first.connect().await?).await? else {
        if !has_key {
            return Err(Error::usage(
                "this database publishes no map, so name its shard key with --key; \
                 `reshard analyze` ranks the candidates",
            ));
        }
        let addresses = named.iter().map(|it| (it.name.clone(), it.conninfo.clone())).collect();
        let names = named.into_iter().map(|it| it.name).collect();
        return Ok((Outset { addresses, ..Outset::new(Spec::new(names, Scheme::Single)) }, false));
    };
    if databases.iter().skip(1).any(|database| database.name.is_empty()) {
        return Err(Error::usage("the map names the shards, so give one URL, or give the others as NAME=URL"));
    }

    if map.writes == Side::From {
        warnings.push(format!("the move {} has not switched its writes, so this starts from its `[from]`", map.name));
    }
    let mut outset = Outset::of_map(&map);
    for (name, at) in &map.shards {
        outset.addresses.insert(name.clone(), redirected(&first.expanded()?, at));
    }
    Ok((outset, true))
}
