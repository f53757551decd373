//! Whether each foreign key's two rows end on the same shard. Where the key includes the shard key
//! they must; where it does not, the data decides.

use super::{Shard, Survey, tables};
use crate::catalog::{Layout, Locator, RelationKind, Table};
use crate::error::Result;
use crate::fleet::each;
use crate::pg::copy::{Format, Reader};
use crate::pg::sql;
use crate::placement::Side;
use crate::plan::TableName;
use serde::Deserialize;
use std::collections::BTreeMap;

/// The most rows that are named for one foreign key.
const MOST_NAMED: usize = 5;

#[derive(Deserialize)]
struct ForeignKey {
    name: String,
    child: TableName,
    parent: TableName,
    /// The child's column, the parent's, and the operator that takes the parent's first.
    columns: Vec<(String, String, String)>,
}

pub async fn check(survey: &Survey<'_>, layout: &Layout) -> Result<()> {
    // A partitioned table has the same rule and shard key as any of its leaves.
    let leaves = layout
        .tables
        .iter()
        .flat_map(|table| table.ancestors.iter().chain([&table.name]).map(move |name| (name, &**table)));
    let leaves: BTreeMap<_, _> = leaves.collect();
    let on_shard = async |shard: &Shard| {
        for key in shard.session.json::<Vec<ForeignKey>>(include_str!("foreign_keys.sql")).await? {
            one(survey, shard, &key, leaves.get(&key.child).copied(), leaves.get(&key.parent).copied()).await?;
        }
        Ok(())
    };
    each(survey.serving(Side::From), on_shard).await.map(drop)
}

async fn one(
    survey: &Survey<'_>,
    shard: &Shard,
    key: &ForeignKey,
    child: Option<&Table>,
    parent: Option<&Table>,
) -> Result<()> {
    let ignored = |name| shard.catalog.relations.get(name).is_some_and(|relation| !tables::counts(survey, relation));
    let about = format!("foreign key {} of table {} refers to {}", key.name, key.child, key.parent);
    let refuse = |why: &str, remedy: &str| survey.findings.problem(format!("{about}, {why}"), remedy);
    match (child, parent) {
        (Some(_), None) if ignored(&key.parent) => {
            refuse("whose rows stay behind", "Move both tables, or drop the foreign key.")
        }
        (None, Some(parent)) if ignored(&key.child) && !parent.reference => {
            refuse(
                "whose rows would leave it behind",
                "Give it a shard key in place of { ignore = true }, or drop the foreign key.",
            );
        }
        (Some(child), Some(parent)) if !parent.reference && survey.fleet.topology().placement(Side::To).needs_key() => {
            let keys = (&child.columns[0].name, &parent.columns[0].name);
            if child.reference {
                refuse(
                    "so every shard would need all of that table",
                    "Make both reference tables, or drop the foreign key.",
                );
            } else if !key.columns.iter().any(|(ours, theirs, _)| (ours, theirs) == keys) {
                let root = |table: &Table| table.ancestors.last().unwrap_or(&table.name).clone();
                survey.findings.warning(
                    format!("table {} refers to {} without the shard key", root(child), root(parent)),
                    "The rows are checked now and before the switch. After it, a row cannot refer to one on another shard.",
                );
                rows_together(survey, shard, key, child, parent).await?;
            }
        }
        _ => {}
    }
    Ok(())
}

async fn rows_together(
    survey: &Survey<'_>,
    shard: &Shard,
    key: &ForeignKey,
    child: &Table,
    parent: &Table,
) -> Result<()> {
    let only = |name| if shard.catalog.relations[name].kind == RelationKind::Leaf { "ONLY" } else { "" };
    let on = key
        .columns
        .iter()
        .map(|(ours, theirs, equals)| format!("p.{} {equals} t.{}", sql::ident(theirs), sql::ident(ours)));
    let (child_key, parent_key) =
        (format!("{}::text", child.shard_key("t")), format!("{}::text", parent.shard_key("p")));
    let query = format!(
        "SELECT {child_key}, {parent_key}, {} FROM {} {} t JOIN {} {} p ON {} WHERE {child_key} COLLATE \"C\" IS DISTINCT FROM {parent_key}",
        child.key_json(child.key.len().max(1)),
        only(&key.child),
        sql::table(&key.child),
        only(&key.parent),
        sql::table(&key.parent),
        sql::join(on, " AND "),
    );
    let (fleet, format) = (survey.fleet, Format::Text);
    let (mut locator, mut named) = (Locator::default(), 0);
    let mut reader = Reader::open(&shard.session, &query, format).await?;
    while let Some(row) = reader.next().await? {
        let fields = format.fields(&row)?;
        let (parent_key, label) = (format.split(fields, 1)?.1, format.split(fields, 2)?.1);
        let homes = locator.of_row(fleet.topology(), child, format, fields)?.zip(locator.of_row(
            fleet.topology(),
            parent,
            format,
            parent_key,
        )?);
        let Some((ours, theirs)) = homes.filter(|(ours, theirs)| ours.to != theirs.to && ours.from == shard.id) else {
            continue;
        };
        named += 1;
        if named <= MOST_NAMED {
            let row = child.label(&serde_json::from_slice::<Vec<_>>(&format.first(label)?.unwrap_or_default())?);
            let parent_key =
                parent.label(&[format.first(parent_key)?.map(|key| String::from_utf8_lossy(&key).into_owned())]);
            survey.findings.problem(
                format!(
                    "foreign key {} would span shards: row {row} of table {} goes to {}, and its row of {} with {parent_key} goes to {}",
                    key.name, key.child, fleet.name(ours.to), key.parent, fleet.name(theirs.to)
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
