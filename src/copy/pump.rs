//! Reading rows from a source and loading each into its target.

use crate::catalog::{Locator, Table};
use crate::error::Result;
use crate::fleet::{Move, each};
use crate::pg::Session;
use crate::pg::copy::{Reader, Writer};
use crate::placement::{ShardId, Side};

pub struct Pump<'a> {
    pub mv: &'a Move,
    /// The side that owns writes.
    pub side: Side,
    pub source: ShardId,
    pub from: &'a Session,
    pub table: &'a Table,
}

impl Pump<'_> {
    /// Copies the rows that meet a condition into `into` on their targets. Rows for other shards are dropped.
    pub async fn run(&self, condition: &str, into: &str, targets: &[(ShardId, &Session)]) -> Result<()> {
        let Self { mv, side, source, from, table } = *self;
        let format = table.format();
        let select = table.select(condition);
        let writers = each(targets, |(_, session)| Writer::open(session, into, format));
        let (mut reader, mut writers) = tokio::try_join!(Reader::open(from, &select, format), writers)?;
        let (mut locator, mut meter) = (Locator::default(), mv.meter(source));
        while let Some(row) = reader.next().await? {
            let mut receivers = 0..writers.len();
            if !table.reference {
                let homes = locator.of_row(mv.topology(), table, format, format.fields(&row)?)?;
                let target = homes.and_then(|homes| homes.target(side, source));
                receivers = targets.iter().position(|(shard, _)| Some(*shard) == target).map_or(0..0, |at| at..at + 1);
            }
            for writer in &mut writers[receivers] {
                if writer.push(&row) {
                    writer.send().await?;
                }
            }
            if meter.count(&row) {
                meter.pay().await;
            }
        }
        meter.pay().await;
        each(writers, Writer::finish).await.map(drop)
    }
}
