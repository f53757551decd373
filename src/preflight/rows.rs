//! Checks that read rows.

use super::{Shard, Survey};
use crate::catalog::{self, Layout, Table};
use crate::error::Result;
use crate::fleet::each;
use crate::pg::sql;
use crate::placement::{Key, Side};
use crate::verify::Comparison;

/// A wrong `[from]` would have the guards turn away good writes, and leave rows behind.
pub async fn placed_by_from(survey: &Survey<'_>, layout: &Layout) -> Result<()> {
    let tables: Vec<_> = layout.tables.iter().filter(|table| table.key_type.is_some()).collect();
    let on_shard = async |shard: &Shard| {
        let files = catalog::files(&shard.session, tables.iter().map(|table| &table.name)).await?;
        for (table, file) in tables.iter().zip(files) {
            keys_in(survey, shard, table, file).await?;
        }
        Ok(())
    };
    each(survey.serving(Side::From), on_shard).await.map(drop)
}

async fn keys_in(survey: &Survey<'_>, shard: &Shard, table: &Table, file: catalog::File) -> Result<()> {
    let (fleet, column) = (survey.fleet, &table.columns[0].name);
    let (topology, key) = (fleet.topology(), sql::ident(column));
    let nullable = shard.catalog.relations[&table.name].column(column).is_some_and(|column| !column.not_null);
    let only = match topology.placement(Side::From).needs_key() {
        true => "true".to_owned(),
        false if nullable && topology.homes(Key::Null).is_none() => format!("{key} IS NULL"),
        false => return Ok(()),
    };
    let (place, throttle) = (format!("table {} on shard {}", table.name, survey.name(shard)), fleet.throttle(shard.id));
    fleet.progress.update(|reading| reading.total += u64::from(file.pages) * u64::from(file.page_bytes));
    for pages in throttle.ranges(file, 0..file.pages) {
        let bytes = pages.len() as u64 * u64::from(file.page_bytes);
        let query = format!(
            "SELECT {key}::text FROM ONLY {} WHERE {} AND {only} GROUP BY {key}",
            table.sql(),
            catalog::in_pages(&pages)
        );
        let (values, ()) = tokio::join!(shard.session.texts(&query), throttle.take(bytes));
        fleet.progress.update(|reading| reading.done += bytes);
        for value in values? {
            let key = table.key_type.and_then(|key_type| Key::from_text(key_type, value.as_deref().map(str::as_bytes)));
            match key.and_then(|key| topology.homes(key)) {
                Some(homes) if homes.from == shard.id => continue,
                Some(homes) => survey.findings.problem(
                    format!("{place} has rows with {}, which `[from]` puts on {}", table.label(&[value]), fleet.name(homes.from)),
                    "Make `[from]` describe the sharding in use: its scheme, hash and order of shards. If it does, move or delete those rows.",
                ),
                None => survey.findings.problem(format!("{place} has rows whose {column} is NULL"), "Fill it in, or name their shard with null_key in `[from]` and `[to]`."),
            }
            return Ok(());
        }
    }
    Ok(())
}

pub async fn references_agree(survey: &Survey<'_>, layout: &Layout) -> Result<()> {
    let report = Comparison::peers(survey.fleet, Side::From, &layout.tables).await?.report(survey.fleet.topology());
    if !report.lines().is_empty() {
        let lines = sql::join(report.lines().iter().take(10), "\n      ");
        survey.findings.problem(
            format!("the reference tables are not the same on every shard:\n      {lines}"),
            "Make them the same.",
        );
    }
    Ok(())
}

pub async fn targets_empty(survey: &Survey<'_>, layout: &Layout) -> Result<()> {
    let on_shard = async |shard: &Shard| {
        for table in occupied(shard, layout).await? {
            let message = format!("table {} on the new shard {} already holds rows", table.name, survey.name(shard));
            survey.findings.problem(message, "Empty it, or give the shard an empty database.");
        }
        Ok(())
    };
    each(survey.new_shards(), on_shard).await.map(drop)
}

pub async fn occupied<'a>(shard: &Shard, layout: &'a Layout) -> Result<Vec<&'a Table>> {
    layout.occupied(&shard.session, |table| shard.catalog.relations.contains_key(&table.name)).await
}
