//! Reading rows from a source and loading each into its target.

use crate::catalog::{Column, RowLocator, Table};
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
    pub from: &'a mut Reader,
    pub table: &'a Table,
}

/// What is read of a table, and where it is written.
pub struct Columns<'a> {
    table: &'a Table,
    /// A generated shard key is read to route the row, and cut off before it is written.
    cut: &'a [Column],
    written: Vec<&'a Column>,
    into: String,
}

impl<'a> Columns<'a> {
    /// The rows go into the table itself, or into a `stage` that has all its travelling columns.
    pub fn of(table: &'a Table, stage: Option<&str>) -> Self {
        let generated = stage.is_none() && table.routing().iter().any(|column| column.generated);
        let written: Vec<_> = table.columns.iter().filter(|column| stage.is_some() || !column.generated).collect();
        let into = format!("{} ({})", stage.unwrap_or(&table.sql()), Column::list(written.iter().copied()));
        Self { table, cut: if generated { table.routing() } else { &[] }, written, into }
    }

    pub fn query(&self, condition: &str) -> String {
        let columns = Column::list(self.cut.iter().chain(self.written.iter().copied()));
        format!("SELECT {columns} FROM ONLY {} t WHERE {condition}", self.table.sql())
    }

    pub async fn writer<'s>(&self, session: &'s Session) -> Result<Writer<'s>> {
        Writer::open(session, &self.into, self.table.format()).await
    }
}

impl Pump<'_> {
    /// Copies the rows, called `t`, that meet a condition. Rows for other shards than `targets` are dropped.
    pub async fn run(self, condition: &str, targets: &[(ShardId, &Session)]) -> Result<()> {
        let columns = Columns::of(self.table, None);
        let query = columns.query(condition);
        let writers = each(targets, |(_, session)| columns.writer(session));
        let ((), writers) = tokio::try_join!(self.from.open(&query, self.table.format()), writers)?;
        self.pour(&columns, writers, targets).await.map(drop)
    }

    /// Once the reader and the writers are open. Gives the bytes that it has read.
    pub async fn pour(
        self,
        columns: &Columns<'_>,
        mut writers: Vec<Writer<'_>>,
        targets: &[(ShardId, &Session)],
    ) -> Result<u64> {
        let Self { mv, side, source, from, table } = self;
        let (format, cut, mut shortened, mut bytes) = (table.format(), columns.cut.len(), Vec::new(), 0);
        let (mut locator, mut meter) = (RowLocator::new(mv.topology(), table, format), mv.meter(source));
        let account = async |target, (rows, bytes)| {
            mv.progress.deliver(source, target, rows);
            mv.throttle.write(target, bytes).await
        };
        while let Some(mut row) = from.next().await? {
            let mut receivers = 0..writers.len();
            if !table.is_reference() {
                let target = locator.of(format.fields(row)?)?.and_then(|homes| homes.target(side, source));
                receivers = targets.iter().position(|(shard, _)| Some(*shard) == target).map_or(0..0, |at| at..at + 1);
            }
            if cut > 0 {
                shortened.clear();
                shortened.extend(format.without_first(row, cut)?);
                row = &shortened;
            }
            for index in receivers {
                let writer = &mut writers[index];
                if writer.push(row) {
                    account(targets[index].0, writer.buffered()).await?;
                    writer.send().await?;
                }
            }
            bytes += row.len() as u64;
            if meter.count(row) {
                meter.pay().await?;
            }
        }
        meter.pay().await?;
        let finish = async |(writer, &(target, _)): (Writer, &(ShardId, _))| {
            account(target, writer.buffered()).await?;
            writer.finish().await
        };
        each(writers.into_iter().zip(targets), finish).await.map(|_| bytes)
    }
}
