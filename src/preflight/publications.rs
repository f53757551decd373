//! The user's own publications, whose subscribers take what a move does on a shard for the application's doing.

use super::Finding;
use crate::catalog::{Catalog, Layout};
use crate::error::Result;
use crate::fleet::{Fleet, each};
use crate::placement::{ShardId, Side};
use std::collections::BTreeMap;

/// Each publication that would see rows deleted from shards that stay, when `keeper` comes to own them for good.
pub async fn cleanup_warnings(fleet: &Fleet, layout: &Layout, keeper: Side) -> Result<Vec<Finding>> {
    let (fleet, remedy) = (
        &fleet.with_new(&layout.new_shards),
        "Take the table out of the publication first, unless its subscribers are to lose those rows too.",
    );
    let on_shard = async |shard| {
        let finding = |(publication, table)| Finding {
            message: format!(
                "on shard {}, the publication {publication} will see the cleanup of table {table} as deletes",
                fleet.name(shard)
            ),
            remedy: if keeper == Side::To {
                format!("{remedy} `complete --keep-rows` puts the cleanup off.")
            } else {
                remedy.to_owned()
            },
        };
        Ok(exposed(fleet, layout, shard, &fleet.catalog(shard).await?, keeper)
            .into_iter()
            .map(finding)
            .collect::<Vec<_>>())
    };
    Ok(each(fleet.topology().all().filter(|&shard| fleet.topology().stays(shard)), on_shard).await?.concat())
}

/// By publication, one of its tables that `side` takes rows away from on this shard.
pub(super) fn exposed(
    fleet: &Fleet,
    layout: &Layout,
    shard: ShardId,
    catalog: &Catalog,
    side: Side,
) -> BTreeMap<String, String> {
    let losing = layout
        .tables
        .iter()
        .filter(|table| !table.is_reference() && !table.targets(fleet.topology(), side.other(), shard).is_empty());
    let relations = losing.filter_map(|table| catalog.relations.get(&table.name));
    relations
        .flat_map(|relation| relation.publications.iter().map(|(name, _)| (name.clone(), relation.root().to_string())))
        .collect()
}
