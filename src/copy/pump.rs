//! Reading rows from a source and loading each into its target.

use crate::catalog::{Column, Locator, Table};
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
    /// Copies the rows, called `t`, that meet a condition. Rows for other shards than `targets` are
    /// dropped. They go into the table itself, or into a `stage` that has all its travelling columns.
    pub async fn run(&self, condition: &str, stage: Option<&str>, targets: &[(ShardId, &Session)]) -> Result<()> {
        let Self { mv, side, source, from, table } = *self;
        let format = table.format();
        // A generated shard key is read to route the row, and cut off before it is written.
        let cut = if stage.is_none() && table.routing().iter().any(|column| column.generated) {
            table.routing()
        } else {
            &[]
        };
        let written = table.columns.iter().filter(|column| stage.is_some() || !column.generated);
        let select = format!(
            "SELECT {} FROM ONLY {} t WHERE {condition}",
            Column::list(cut.iter().chain(written.clone())),
            table.sql()
        );
        let into = format!("{} ({})", stage.unwrap_or(&table.sql()), Column::list(written));
        let writers = each(targets, |(_, session)| Writer::open(session, &into, format));
        let (mut reader, mut writers) = tokio::try_join!(Reader::open(from, &select, format), writers)?;
        let (mut locator, mut meter) = (Locator::new(format), mv.meter(source));
        while let Some(mut row) = reader.next().await? {
            let mut receivers = 0..writers.len();
            if !table.is_reference() {
                let target = locator
                    .of_row(mv.topology(), table, format.fields(&row)?)?
                    .and_then(|homes| homes.target(side, source));
                receivers = targets.iter().position(|(shard, _)| Some(*shard) == target).map_or(0..0, |at| at..at + 1);
            }
            if !cut.is_empty() {
                row = format.without_first(&row, cut.len())?.into();
            }
            for index in receivers {
                let writer = &mut writers[index];
                if writer.push(&row) {
                    mv.throttle.write(targets[index].0, writer.buffered()).await?;
                    writer.send().await?;
                }
            }
            if meter.count(&row) {
                meter.pay().await?;
            }
        }
        meter.pay().await?;
        let finish = async |(writer, &(target, _)): (Writer, &(ShardId, _))| {
            mv.throttle.write(target, writer.buffered()).await?;
            writer.finish().await
        };
        each(writers.into_iter().zip(targets), finish).await.map(drop)
    }
}
