//! Whether each foreign key's two rows end on the same shard. Where the key includes the shard key
//! they must; where it does not, the data decides.

use super::{Shard, Survey, tables};
use crate::catalog::{ForeignKey, Layout, RelationKind, Route, Table};
use crate::error::{Error, Result};
use crate::fleet::each;
use crate::pg::copy::Format;
use crate::pg::{Access, sql};
use crate::placement::Side;
use crate::plan::{TableName, TableRule};
use std::collections::BTreeMap;

/// The most rows that are named for one foreign key.
const MOST_NAMED: usize = 5;

pub async fn check(survey: &Survey<'_>, layout: &Layout) -> Result<()> {
    let on_shard = async |shard: &Shard| {
        for (key, child, parent) in left_to_the_data(survey, shard, layout) {
            rows_together(survey, shard, key, child, parent).await?;
        }
        Ok(())
    };
    each(survey.serving(), on_shard).await.map(drop)
}

/// Like [`check`], and reads no rows.
pub fn check_rules(survey: &Survey, layout: &Layout) {
    left_to_the_data(survey, survey.leader(), layout);
}

/// Refuses the foreign keys that cannot work, and gives those that may.
fn left_to_the_data<'a>(
    survey: &Survey,
    shard: &'a Shard,
    layout: &'a Layout,
) -> Vec<(&'a ForeignKey, &'a Table, &'a Table)> {
    // A partitioned table has the same rule and shard key as any of its leaves.
    let leaves = layout
        .tables
        .iter()
        .flat_map(|table| table.ancestors.iter().chain([&table.name]).map(move |name| (name, &**table)));
    let (leaves, topology, mut open): (BTreeMap<_, _>, _, _) = (leaves.collect(), survey.fleet.topology(), Vec::new());
    let ignored = |name| {
        shard
            .catalog
            .relations
            .get(name)
            .is_some_and(|relation| tables::rule(survey, relation) == Some(TableRule::Ignore))
    };
    let in_place = topology.in_place();
    for key in &shard.catalog.foreign_keys {
        let about = format!("foreign key {} of table {} refers to {}", key.name, key.child, key.parent);
        let refuse = |why: &str, remedy: &str| survey.findings.problem(format!("{about}, {why}"), remedy);
        match (leaves.get(&key.child).copied(), leaves.get(&key.parent).copied()) {
            (Some(_), None) if ignored(&key.parent) => {
                refuse("whose rows stay behind", "Move both tables, or drop the foreign key.")
            }
            (None, Some(parent))
                if ignored(&key.child)
                    && !parent.is_reference()
                    && !matches!(parent.route, Route::Home(homes) if homes.from == homes.to) =>
            {
                let remedy = key_from_parent(survey, &key.child, None).unwrap_or("Give it a shard key.".into());
                refuse("whose rows would leave it behind, so it cannot be ignored", &remedy);
            }
            (Some(child), Some(parent))
                if parent.is_reference() && key.cascades && !child.is_reference() && in_place =>
            {
                survey.findings.warning(
                        format!("table {} cascades from the reference table {}, and a shard that stays holds rows that it does not own", child.root(), parent.root()),
                        "Until the move is complete, a change there that cascades into such a row fails with RS001.",
                    );
            }
            (Some(child), Some(parent)) if !parent.is_reference() && topology.placement(Side::To).needs_key() => {
                let names = |table: &'a Table| table.key_columns(Side::To).map(|column| &column.name);
                let paired = |pair| key.columns.iter().any(|(ours, theirs, _)| (ours, theirs) == pair);
                let together = match (&child.route, &parent.route) {
                    (Route::Home(ours), Route::Home(theirs)) => ours.to == theirs.to,
                    _ => names(child).count() == names(parent).count() && names(child).zip(names(parent)).all(paired),
                };
                if child.is_reference() {
                    refuse(
                        "so every shard would need all of that table",
                        "Make both reference tables, or drop the foreign key.",
                    );
                } else if !together {
                    survey.findings.warning(
                        format!("table {} refers to {} without the shard key", child.root(), parent.root()),
                        "The rows are checked now and before the switch. After it, a row cannot refer to one on another shard.",
                    );
                    open.push((key, child, parent));
                }
            }
            _ => {}
        }
    }
    open
}

async fn rows_together(
    survey: &Survey<'_>,
    shard: &Shard,
    key: &ForeignKey,
    child: &Table,
    parent: &Table,
) -> Result<()> {
    let only = |name| if shard.catalog.relations[name].kind == RelationKind::Leaf { "ONLY" } else { "" };
    let (child_key, parent_key) = (child.key_text(Side::To, "t"), parent.key_text(Side::To, "p"));
    let query = format!(
        "SELECT {child_key}, {parent_key}, {}, {} FROM {} {} t JOIN {} {} p ON {} WHERE ({child_key} <> {parent_key}) IS NOT FALSE",
        child.key_text(Side::From, "t"),
        child.key_json(),
        only(&key.child),
        sql::table(&key.child),
        only(&key.parent),
        sql::table(&key.parent),
        joined(key),
    );
    let (fleet, topology, format, mut named) = (survey.fleet, survey.fleet.topology(), Format::Text, 0);
    fleet.throttle.clear().await;
    let (mut reader, mut meter) = (fleet.scanner(shard.id, "check", Access::Read).await?, fleet.meter(shard.id));
    reader.open(&query, format).await?;
    while let Some(row) = reader.next().await? {
        if meter.count(row) {
            meter.pay().await?;
        }
        let value = |index| format.value(format.fields(row)?, index);
        let owner = |table: &Table, side, index| {
            Ok::<_, Error>(table.owner_from(topology, side, value(index)?.as_deref(), shard.id))
        };
        let owners = owner(child, Side::To, 0)?.zip(owner(parent, Side::To, 1)?);
        let original = owner(child, Side::From, 2)? == Some(shard.id);
        let Some((ours, theirs)) = owners.filter(|(ours, theirs)| ours != theirs && original) else { continue };
        named += 1;
        if named <= MOST_NAMED {
            let row = child.label_of(&value(3)?.unwrap_or_default())?;
            let with = value(1)?
                .map(|key| format!(" with {}", parent.key_label(Side::To, Some(&String::from_utf8_lossy(&key)))))
                .unwrap_or_default();
            survey.findings.problem(
                format!(
                    "foreign key {} would span shards: row {row} of table {} goes to {}, and its row of {}{with} goes to {}",
                    key.name, key.child, fleet.name(ours), key.parent, fleet.name(theirs)
                ),
                "Correct one of the rows, or drop the foreign key.",
            );
        }
    }
    if named > MOST_NAMED {
        survey.findings.problem(
            format!("foreign key {} would span shards in {} more rows", key.name, named - MOST_NAMED),
            "Choose a shard key that keeps them together.",
        );
    }
    Ok(())
}

/// The condition that row `t` refers to row `p`.
fn joined(key: &ForeignKey) -> String {
    let pair = |(ours, theirs, equals): &(String, String, String)| {
        format!("p.{} {} t.{}", sql::ident(theirs), equals.replace("OPERATOR(pg_catalog.=)", "="), sql::ident(ours))
    };
    sql::join(key.columns.iter().map(pair), " AND ")
}

/// The remedy for a table that lacks a shard key, if it refers to one that has it. `column` is the name to give it.
pub fn key_from_parent(survey: &Survey, child: &TableName, column: Option<&String>) -> Option<String> {
    let catalog = &survey.leader().catalog;
    catalog.foreign_keys.iter().filter(|key| key.child == *child).find_map(|key| {
        let parent = catalog.relations.get(&key.parent)?;
        let TableRule::Key { to, .. } = tables::rule(survey, parent)? else { return None };
        let [theirs] = &to[..] else { return None };
        let (theirs, name) = (parent.column(theirs)?, column.unwrap_or(theirs));
        let (table, ours) = (sql::table(child), sql::ident(name));
        catalog.relations.get(child)?.column(name).is_none().then(|| {
            format!(
                "Have the application write the column {name}, make it the table's key in `[tables]`, and fill it from {}:\n      \
                 ALTER TABLE {table} ADD COLUMN {ours} {};\n      UPDATE {table} t SET {ours} = p.{} FROM {} p WHERE {};",
                key.parent, theirs.declared, sql::ident(&theirs.name), sql::table(&key.parent), joined(key)
            )
        })
    })
}
