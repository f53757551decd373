//! Unique values that are on two shards now, in rows that would meet on one.

use super::{Shard, Survey};
use crate::catalog::{Layout, Route, Table, Unique};
use crate::error::Result;
use crate::fleet::each;
use crate::pg::copy::Format;
use crate::pg::{Access, sql};
use crate::placement::{ShardId, Side};

const FORMAT: Format = Format::Binary;

pub async fn check(survey: &Survey<'_>, layout: &Layout) -> Result<()> {
    let (topology, sources): (_, Vec<_>) = (survey.fleet.topology(), survey.serving().collect());
    // Where no shard gets rows from two, counting its own, there is nothing to meet.
    let senders = |target| {
        sources
            .iter()
            .filter(|source| source.id == target || topology.targets(Side::From, source.id).contains(&target))
            .count()
    };
    if topology.all().all(|target| senders(target) < 2) {
        return Ok(());
    }
    for table in layout.tables.iter().filter(|table| matches!(table.route, Route::Keyed { .. })) {
        let from_key =
            |unique: &Unique| table.key_places(Side::From).iter().all(|&place| unique.has(&table.columns[place].name));
        for unique in survey.leader().catalog.relations[&table.name]
            .uniques
            .iter()
            .filter(|unique| unique.plain && !from_key(unique))
        {
            merge(survey, &sources, table, unique).await?;
        }
    }
    Ok(())
}

/// Each source sorts its values, so that merging them takes no memory.
async fn merge(survey: &Survey<'_>, sources: &[&Shard], table: &Table, unique: &Unique) -> Result<()> {
    let fleet = survey.fleet;
    let values = sql::list(unique.columns.iter().map(|column| format!("t.{}", sql::ident(&column.name))));
    let (to_key, name) = (table.key_text(Side::To, "t"), table.sql());
    let query = format!(
        "SELECT convert_to(ROW({values})::text, 'UTF8'), {to_key} FROM ONLY {name} t WHERE num_nulls({values}) = 0 ORDER BY 1"
    );
    fleet.throttle.clear().await;
    let mut readers = each(sources, |shard| fleet.scanner(shard.id, "check", Access::Read)).await?;
    each(&mut readers, |reader| reader.open(&query, FORMAT)).await?;
    let mut meters: Vec<_> = sources.iter().map(|shard| fleet.meter(shard.id)).collect();
    // The next value of each source, with the shard that its row goes to.
    let mut heads: Vec<Option<(Vec<u8>, Option<ShardId>)>> = vec![None; sources.len()];
    let (mut due, mut count, mut first): (Vec<_>, _, _) = ((0..sources.len()).collect(), 0u64, None);
    while !due.is_empty() {
        for &index in &due {
            heads[index] = None;
            let Some(row) = readers[index].next().await? else { continue };
            let fields = FORMAT.fields(row)?;
            let owner = table.owner(fleet.topology(), Side::To, FORMAT.value(fields, 1)?.as_deref());
            heads[index] = Some((FORMAT.value(fields, 0)?.unwrap_or_default().into_owned(), owner));
            if meters[index].count(row) {
                meters[index].pay().await?;
            }
        }
        let least = heads.iter().flatten().map(|(value, _)| value).min();
        due = (0..sources.len())
            .filter(|&index| least.is_some() && heads[index].as_ref().map(|(value, _)| value) == least)
            .collect();
        // During the move a row is on both its homes.
        let homes = |index: usize| [Some(sources[index].id), heads[index].as_ref().and_then(|(_, to)| *to)];
        let mut pairs = due.iter().enumerate().flat_map(|(i, &a)| due[..i].iter().map(move |&b| (b, a)));
        if let Some((a, b, meeting)) =
            pairs.find_map(|(a, b)| Some((a, b, homes(a).into_iter().find(|home| homes(b).contains(home))??)))
        {
            count += 1;
            let value: String =
                String::from_utf8_lossy(least.map_or(&[][..], Vec::as_slice)).escape_debug().take(200).collect();
            first.get_or_insert_with(|| {
                format!(
                    "{value} is on both {} and {}, and would meet on {}",
                    survey.name(sources[a]),
                    survey.name(sources[b]),
                    fleet.name(meeting)
                )
            });
        }
    }
    if let Some(first) = first {
        let columns = sql::list(unique.columns.iter().map(|column| &column.name));
        survey.findings.problem(
            format!(
                "table {}: {count} values of {} collide across shards; ({columns})={first}",
                table.name, unique.name
            ),
            "Renumber the rows of one shard, or add the shard key to the index.",
        );
    }
    Ok(())
}
