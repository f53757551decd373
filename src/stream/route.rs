//! The stream's one rule: send each write of the application from the row's owner to its other
//! home. No I/O.
//!
//! A switch drains every stream before the owners change, so a write is always read while the side
//! that took it still owns writes. Any other write got past a guard, and must not reach the owner.
//!
//! The tool's transactions and the guards leave notes in the log, each ahead of the changes that it
//! speaks of, except `carry`:
//!
//! - `own`: the tool wrote this transaction, so it is not sent back.
//! - `marker`: someone is waiting for this position.
//! - `lead from`, `lead to`: this shard led the reference tables when it took these writes.
//! - `carry`: the whole of the row whose shard key the last change altered. The log leaves out large
//!   values that did not change, and the row's new home has no copy to take them from.

use super::fold::{self, Fold, Row};
use crate::catalog::{Locator, Table};
use crate::error::{Error, Result};
use crate::fleet::Move;
use crate::pg::Lsn;
use crate::pg::copy::Format;
use crate::pg::pgoutput::{self, Cell, Message, Old};
use crate::placement::{ShardId, Side};
use foldhash::HashMap;
use std::sync::Arc;

/// The changes on their way to one target.
pub struct Outbox {
    pub target: ShardId,
    /// The target has every transaction that committed before this.
    pub start: Lsn,
    /// The copy is not mended yet, so only keys are kept.
    pub tracking: bool,
    pub fold: Fold,
}

struct Relation {
    index: usize,
    table: Arc<Table>,
    /// For each of the table's columns, its place in the log's tuples. An error waits here for the
    /// first change that is the application's.
    places: Result<Vec<usize>>,
}

#[derive(Default)]
struct Transaction {
    commit: Lsn,
    own: bool,
    leads: Option<Side>,
}

pub struct Router {
    mv: Arc<Move>,
    source: ShardId,
    /// The side that owns writes.
    pub writes: Side,
    pub outboxes: Vec<Outbox>,
    /// Whether a marker has come since this was last cleared.
    pub marked: bool,
    relations: HashMap<u32, Arc<Relation>>,
    locator: Locator,
    transaction: Transaction,
    /// The outbox and the table of a row that waits for its `carry` note.
    arriving: Option<(usize, Arc<Relation>)>,
}

impl Router {
    pub fn new(mv: Arc<Move>, source: ShardId, writes: Side, outboxes: Vec<Outbox>) -> Self {
        let (relations, locator, transaction) = Default::default();
        Self { mv, source, writes, outboxes, marked: false, relations, locator, transaction, arriving: None }
    }

    pub fn feed(&mut self, message: Message) -> Result<()> {
        if let Some((outbox, relation)) = self.arriving.take() {
            let row = carried(&message, &relation).ok_or_else(|| {
                self.lost_track(&relation.table, "had a shard key changed without its guard recording the row")
            })?;
            self.outboxes[outbox].fold.change(relation.index, &relation.table, None, Some(row));
            return Ok(());
        }
        match message {
            Message::Begin { commit } => self.transaction = Transaction { commit, ..Transaction::default() },
            Message::Relation { id, schema, name, columns } => self.describe(id, schema, name, &columns)?,
            Message::Note { prefix: b"reshard", content } => match content {
                b"own" => self.transaction.own = true,
                b"marker" => self.marked = true,
                b"lead from" => self.transaction.leads = Some(Side::From),
                b"lead to" => self.transaction.leads = Some(Side::To),
                _ => {}
            },
            _ if self.transaction.own => {}
            Message::Insert { relation, new } => self.change(relation, None, Some(new), false)?,
            Message::Update { relation, old, new } => self.change(relation, old, Some(new), true)?,
            Message::Delete { relation, old } => self.change(relation, Some(old), None, true)?,
            Message::Truncate => {
                let shard = self.mv.name(self.source);
                return Err(Error::blocked(format!(
                    "shard {shard}: a table was truncated past its guard; abort the move"
                )));
            }
            Message::Commit { .. } | Message::Note { .. } | Message::Other => {}
        }
        Ok(())
    }

    fn describe(&mut self, id: u32, schema: &str, name: &str, columns: &[pgoutput::Column]) -> Result<()> {
        let tables = &self.mv.layout.tables;
        let Some(index) = tables.iter().position(|table| table.name.schema == schema && table.name.name == name) else {
            let shard = self.mv.name(self.source);
            return Err(Error::blocked(format!(
                "shard {shard}: a table was renamed to {schema}.{name} during the move; abort the move"
            )));
        };
        let table = tables[index].clone();
        let places: Option<Vec<_>> =
            table.columns.iter().map(|ours| columns.iter().position(|theirs| theirs.name == ours.name)).collect();
        let identifying = if table.key.is_empty() { table.columns.len() } else { table.key.len() };
        let places = match places.filter(|places| places.len() == columns.len()) {
            None => Err(self.lost_track(&table, "has had its columns changed")),
            Some(places) if places[..identifying].iter().all(|&place| columns[place].in_identity) => Ok(places),
            Some(_) => Err(self.lost_track(&table, "has had its replica identity changed")),
        };
        self.relations.insert(id, Arc::new(Relation { index, table, places }));
        Ok(())
    }

    fn change(&mut self, relation: u32, old: Option<Old>, new: Option<Vec<Cell>>, existed: bool) -> Result<()> {
        let relation =
            self.relations.get(&relation).cloned().ok_or_else(|| Error::failed("a change came before its table"))?;
        let (table, places) = (&*relation.table, relation.places.as_ref().map_err(Error::clone)?);
        if old.iter().map(|old| &old.cells).chain(&new).any(|cells| cells.len() != places.len()) {
            return Err(Error::failed(format!("a change does not fit table {}", table.name)));
        }
        let after = |column: usize, new: &[Cell<'_>]| -> bool {
            // The old tuple fills a gap if it is whole, or if the column is part of the key.
            new[places[column]] == Cell::Unchanged
                && old.as_ref().is_some_and(|old| old.full || column < table.key.len())
        };
        let new = new.as_ref().map(|new| {
            let old = old.as_ref().map_or(new, |old| &old.cells);
            (0..places.len()).map(move |column| if after(column, new) { old } else { new }[places[column]])
        });
        let old = old.as_ref().map(|old| places.iter().map(|&place| old.cells[place]));

        if table.reference {
            let Some(side) = self.transaction.leads else { return Ok(()) };
            let (old, new) = (old.map(fold::encode), new.map(fold::encode));
            let old = old.as_ref().or(new.as_ref()).filter(|_| existed);
            for follower in self.mv.topology().followers(side) {
                if let Some(outbox) = self.outbox(follower) {
                    self.send(outbox, &relation, old.map(|old| fold::key(table, old)), new.clone());
                }
            }
            return Ok(());
        }

        let arrives = new.clone().and_then(|mut new| self.other_home(table, new.next()?));
        let leaves = match old.clone() {
            Some(mut old) => old.next().and_then(|key| self.other_home(table, key)),
            None => arrives.filter(|_| existed),
        };
        let new = new.filter(|_| arrives.is_some()).map(fold::encode);
        let old = leaves.and_then(|_| old.map(fold::encode).or_else(|| Some(fold::key(table, new.as_ref()?).to_vec())));
        let old = old.as_ref().map(|old| fold::key(table, old));
        if let Some(outbox) = leaves.filter(|_| leaves == arrives) {
            self.send(outbox, &relation, old, new);
            return Ok(());
        }
        if let Some(outbox) = leaves {
            self.send(outbox, &relation, old, None);
        }
        match arrives {
            Some(outbox) if !self.outboxes[outbox].tracking && new.as_deref().is_some_and(fold::has_gaps) => {
                self.arriving = Some((outbox, relation.clone()));
            }
            Some(outbox) => self.send(outbox, &relation, None, new),
            None => {}
        }
        Ok(())
    }

    /// The outbox for a row with this first column, if the row moves and its target lacks this change.
    fn other_home(&mut self, table: &Table, key: Cell) -> Option<usize> {
        let key = if let Cell::Text(text) = key { Some(text) } else { None };
        let homes = self.locator.of_key(self.mv.topology(), table, Format::Text, key)?;
        self.outbox(homes.target(self.writes, self.source)?)
    }

    fn outbox(&self, target: ShardId) -> Option<usize> {
        self.outboxes.iter().position(|outbox| outbox.target == target && outbox.start <= self.transaction.commit)
    }

    fn send(&mut self, outbox: usize, relation: &Relation, old: Option<&[u8]>, new: Option<Row>) {
        let (outbox, table) = (&mut self.outboxes[outbox], &relation.table);
        if !outbox.tracking {
            outbox.fold.change(relation.index, table, old, new);
        } else if table.fuzzy {
            for key in old.into_iter().chain(new.as_deref().map(|new| fold::key(table, new))) {
                outbox.fold.touch(relation.index, key);
            }
        }
    }

    fn lost_track(&self, table: &Table, what: &str) -> Error {
        let shard = self.mv.name(self.source);
        Error::blocked(format!(
            "shard {shard}: table {} {what} during the move, which the stream cannot follow; abort the move",
            table.name
        ))
    }
}

/// A `carry` note is `y` or `n` for whether the log has each column, and then the row as text.
fn carried(message: &Message, relation: &Relation) -> Option<Row> {
    let Message::Note { prefix: b"reshard", content } = message else { return None };
    let content = content.strip_prefix(b"carry ")?;
    let (logged, record) = content.split_at(content.iter().position(|&byte| byte == b'(')?);
    let fields = pgoutput::record_fields(record)?;
    let fields: Vec<_> = fields.iter().zip(logged).filter(|&(_, &flag)| flag == b'y').map(|(field, _)| field).collect();
    let places = relation.places.as_ref().ok().filter(|places| places.len() == fields.len())?;
    Some(fold::encode(places.iter().map(|&place| fields[place].as_deref().map_or(Cell::Null, Cell::Text))))
}
