//! A digest of all that can change a shard's rows, or let them change, without the stream's knowing.
//! A switch goes ahead only while it is what it was when the verification began.

use crate::error::Result;
use crate::fleet::{Move, each};
use crate::pg::sql;
use crate::plan::TableRule;

pub fn query(mv: &Move) -> String {
    let tables = &mv.plan.tables;
    let others_ignored = tables.others == Some(TableRule::Ignore);
    let exceptions = tables.named.iter().filter(|(_, rule)| (**rule == TableRule::Ignore) != others_ignored);
    let exceptions = sql::list(exceptions.map(|(name, _)| format!("to_regclass({})", sql::literal(&sql::table(name)))));
    let values = [
        ("exceptions", &*exceptions),
        ("others_ignored", &others_ignored.to_string()),
        ("publication", &sql::literal(&mv.publication())),
    ];
    sql::fill(include_str!("signature.sql"), &values)
}

/// By shard.
pub async fn read(mv: &Move) -> Result<Vec<String>> {
    let query = query(mv);
    each(mv.topology().all(), |shard| mv.session(shard).text(&query)).await
}
