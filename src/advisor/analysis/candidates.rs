//! Scoring columns as shard keys, and naming what is wrong with each.

use super::profile::Profile;
use super::queries::{self, Statement};
use crate::advisor::carriers::{Carrier, Carriers, Schema};
use crate::advisor::{share, whole};
use crate::catalog::Relation;
use crate::error::Result;
use crate::pg::sql;
use crate::placement::KeyType;
use crate::plan::TableName;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The most columns that are sampled: those that the most data carries.
const MOST_CANDIDATES: usize = 40;
/// Values are told apart by so many characters.
const MOST_CHARACTERS: usize = 200;
/// With fewer values, shards cannot be evened out.
const FEW_VALUES: f64 = 50.0;
/// More values than this are no better.
const ENOUGH_VALUES: f64 = 200.0;
/// Of the data, that NULL or a default may have unremarked; and that any other value may.
const COLLECTS: f64 = 0.05;
const DOMINATES: f64 = 0.2;
/// What applications put for "none".
const STAND_INS: [&str; 4] = ["", "0", "-1", "00000000-0000-0000-0000-000000000000"];

#[derive(Serialize)]
pub struct Candidate {
    pub column: String,
    /// From 0 to 100.
    pub score: f64,
    pub distinct: u64,
    /// These two are of the bytes of the tables that carry it. NULL is a value too.
    pub largest_share: f64,
    pub null_share: f64,
    /// The heaviest value over the mean.
    pub skew: f64,
    /// By table, the column that carries it.
    pub carriers: BTreeMap<String, String>,
    pub table_share: f64,
    pub data_share: f64,
    pub foreign_keys_kept: usize,
    /// Of the foreign keys to the tables that carry it, those that could span shards.
    pub foreign_keys_at_risk: usize,
    pub query_share: Option<f64>,
    pub traps: Vec<Trap>,
}

#[derive(Serialize)]
pub struct Trap {
    pub kind: TrapKind,
    /// The value or the figure that shows it.
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrapKind {
    FewValues,
    Null,
    Default,
    HotValue,
    Grows,
    Unrelated,
}

/// A column with the profiles of its carriers.
struct Evidence<'a> {
    column: &'a String,
    carriers: Carriers<'a>,
    profiles: Vec<&'a Profile>,
}

/// The best first. `chosen` is among them, however poor.
pub async fn rank(schema: &Schema<'_>, chosen: Option<&String>, statements: &[Statement]) -> Result<Vec<Candidate>> {
    let (shards, shortlist) = (schema.shards, shortlist(schema, chosen));
    let mut columns = BTreeMap::<_, BTreeSet<_>>::new();
    for (&table, carrier) in shortlist.iter().flat_map(|(_, carriers)| carriers) {
        columns.entry(table).or_default().insert(carrier.column);
    }
    columns.retain(|table, _| shards.readable(table));
    let text = |name: &&String| format!("left({}::text, {MOST_CHARACTERS})", sql::ident(name));
    let wanted =
        columns.iter().map(|(&table, names)| (&shards.catalog.relations[table], names.iter().map(text).collect()));
    let (wanted, mut profiles): (Vec<(&Relation, _)>, _) = (wanted.collect(), BTreeMap::new());
    let profile = |index: usize, batches: &[_]| {
        let table = wanted[index].0;
        for (place, &name) in columns[&table.name].iter().enumerate() {
            let key_type = table.column(name).and_then(|column| KeyType::of(&column.base)).unwrap_or(KeyType::Text);
            profiles.insert((&table.name, name), Profile::of(batches, place, key_type)?);
        }
        Ok(())
    };
    shards.sample(&wanted, profile).await?;
    let mut candidates = Vec::new();
    for (column, carriers) in shortlist {
        let sampled = carriers.iter().filter_map(|(&table, it)| profiles.get(&(table, it.column))).collect();
        candidates.push(Evidence { column, carriers, profiles: sampled }.weigh(schema, statements));
    }
    candidates.sort_by(|a, b| b.score.total_cmp(&a.score));
    Ok(candidates)
}

/// Of names that foreign keys make one key, it has the one that most tables use.
fn shortlist<'a>(schema: &Schema<'a>, chosen: Option<&String>) -> Vec<(&'a String, Carriers<'a>)> {
    let mut names: Vec<_> = schema.named.iter().collect();
    names.sort_by_key(|(name, tables)| (Some(**name) != chosen, std::cmp::Reverse((tables.len(), name.len()))));
    let (mut seen, mut found) = (BTreeSet::new(), Vec::new());

    for (&name, tables) in names {
        if tables.iter().any(|&table| !seen.contains(&(table, name))) {
            let carriers = schema.carriers(name);
            // A name that several tables have for their own ids is not thereby one key.
            if !is_generic(schema, name) {
                seen.extend(carriers.iter().map(|(&table, carrier)| (table, carrier.column)));
            }
            found.push((schema.coverage(&carriers), name, carriers));
        }
    }
    let worth = |it: &((f64, f64), &String, _)| if Some(it.1) == chosen { f64::MAX } else { it.0.0 + it.0.1 };
    found.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
    found.into_iter().take(MOST_CANDIDATES).map(|(_, name, carriers)| (name, carriers)).collect()
}

/// Whether several tables have it for the id of their own rows.
fn is_generic(schema: &Schema, name: &String) -> bool {
    let is_own = |table: &&&TableName| {
        let relation = &schema.shards.catalog.relations[**table];
        let last_of_key =
            relation.keys().next().is_some_and(|key| key.columns.last().is_some_and(|it| it.name == *name));
        last_of_key && !schema.refers((table, name))
    };
    schema.named[name].iter().filter(is_own).count() > 1
}

impl Evidence<'_> {
    fn weigh(&self, schema: &Schema, statements: &[Statement]) -> Candidate {
        let sum = |of: &dyn Fn(&Profile) -> f64| self.profiles.iter().copied().map(of).sum::<f64>();
        let (bytes, mut values) = (sum(&|it| it.bytes), BTreeMap::<&str, f64>::new());
        for (value, bytes) in self.profiles.iter().flat_map(|it| &it.heaviest) {
            *values.entry(value).or_default() += bytes;
        }
        values.values_mut().for_each(|value| *value = share(*value, bytes));
        let distinct = self.profiles.iter().map(|it| it.distinct).fold(values.len() as f64, f64::max);
        let null_share = share(sum(&|it| it.null_bytes), bytes);
        let largest_share = values.values().copied().fold(null_share, f64::max);
        let traps = self.traps(schema, distinct, null_share, &values);

        let (table_share, data_share) = schema.coverage(&self.carriers);
        let to_carriers = schema.links.iter().filter(|link| self.carriers.contains_key(link.parent));
        let (kept, at_risk): (Vec<_>, Vec<_>) = to_carriers.partition(|link| link.is_kept_by(&self.carriers));
        let query_share = (!statements.is_empty()).then(|| queries::share_naming(statements, &self.carriers));
        let leads = |(table, it): &(&&TableName, &Carrier)| {
            schema.shards.leaves[**table].iter().any(|leaf| leaf.indexed.contains(it.column))
        };
        let touching =
            schema.links.iter().filter(|it| [it.child, it.parent].iter().any(|end| self.carriers.contains_key(end)));
        let signs = [
            Some(share(self.carriers.iter().filter(leads).count() as f64, self.carriers.len() as f64)),
            (!schema.links.is_empty()).then(|| share(kept.len() as f64, touching.count() as f64)),
            query_share,
        ];
        let fit = share(signs.iter().flatten().sum(), signs.iter().flatten().count() as f64);
        // Tables with no rows yet are judged by their schema alone.
        let spread =
            if bytes > 0.0 { distinct.max(1.0).log(ENOUGH_VALUES).min(1.0) * (1.0 - largest_share) } else { 1.0 };
        let is_time = self.carriers.iter().any(|(&table, it)| {
            let column = schema.shards.catalog.relations[table].column(it.column);
            column.is_some_and(|column| KeyType::of(&column.base) == Some(KeyType::Timestamp))
        });
        let doubts = [is_time, traps.iter().any(|trap| trap.kind == TrapKind::Unrelated)];
        let trust: f64 = doubts.map(|doubt| if doubt { 0.3 } else { 1.0 }).iter().product();
        Candidate {
            column: self.column.clone(),
            score: 100.0 * (table_share + 2.0 * data_share) / 3.0 * spread * (0.3 + 0.7 * fit) * trust,
            distinct: whole(distinct),
            largest_share,
            null_share,
            skew: largest_share * (distinct + f64::from(null_share > 0.0)),
            carriers: self.carriers.iter().map(|(table, it)| (table.to_string(), it.column.clone())).collect(),
            table_share,
            data_share,
            foreign_keys_kept: kept.len(),
            foreign_keys_at_risk: at_risk.len(),
            query_share,
            traps,
        }
    }

    /// `values` has the share of each heavy value.
    fn traps(&self, schema: &Schema, distinct: f64, null_share: f64, values: &BTreeMap<&str, f64>) -> Vec<Trap> {
        let defaults = self.carriers.iter().flat_map(|(&table, it)| {
            schema.shards.leaves[table].iter().filter_map(|leaf| leaf.defaults.get(it.column))
        });
        let defaults: BTreeSet<_> = defaults.map(|expression| constant(expression)).collect();
        let mut traps = Vec::new();
        let mut trap = |kind, detail: String| traps.push(Trap { kind, detail });
        if !self.profiles.is_empty() && distinct < FEW_VALUES {
            trap(TrapKind::FewValues, whole(distinct).to_string());
        }
        if null_share >= COLLECTS {
            trap(TrapKind::Null, format!("{:.0}%", 100.0 * null_share));
        }
        // Among few values each has a large share.
        let outsized = |part: f64| part > 3.0 / distinct || part > 0.5;
        for (&value, &part) in values.iter().filter(|&(_, &part)| part >= COLLECTS && outsized(part)) {
            let detail = format!("'{value}' has {:.0}%", 100.0 * part);
            if defaults.contains(value) || STAND_INS.contains(&value) {
                trap(TrapKind::Default, detail);
            } else if part >= DOMINATES && distinct >= FEW_VALUES {
                trap(TrapKind::HotValue, detail);
            }
        }
        let bytes = |rises: bool| self.profiles.iter().filter(|it| it.rises == rises).map(|it| it.bytes).sum::<f64>();
        if bytes(true) > bytes(false) {
            trap(TrapKind::Grows, "rises with the order of rows".to_owned());
        } else if defaults.iter().any(|default| default.starts_with("nextval(")) {
            trap(TrapKind::Grows, "from a sequence".to_owned());
        }
        if is_generic(schema, self.column) {
            trap(TrapKind::Unrelated, format!("in {} tables", schema.named[self.column].len()));
        }
        traps
    }
}

/// The value of a default such as `'-1'::integer`. Any other stays as it is.
fn constant(expression: &str) -> String {
    let quoted = expression.strip_prefix('\'').and_then(|rest| rest.rsplit_once("'::"));
    quoted.map_or(expression.to_owned(), |(text, _)| text.replace("''", "'"))
}
