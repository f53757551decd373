//! The stream's one rule: send each write of the application from the row's owner to its other
//! home. No I/O.
//!
//! A switch drains every stream before the owners change, so a write is always read while the side
//! that took it still owns writes. Any other write got past a guard, and must not reach the owner.
//!
//! The tool's transactions and the guards leave notes in the log. These come ahead of the changes:
//!
//! - `own`: the tool wrote this transaction, so it is not sent back.
//! - `marker`: someone is waiting for this position.
//! - `lead from`, `lead to`: this shard led the reference tables when it took these writes.
//!
//! And these right behind one:
//!
//! - `keys`: its old and new shard keys, where the log lacks them. `COPY` logs a batch of rows, and
//!   then their notes.
//! - `carry`: the whole of a row whose shard key it altered. The log leaves out large values that did
//!   not change, and the row's new home has no copy to take them from.
//!
//! A change that cannot be followed makes its table *stale*: it is streamed no more, and copied again.

use super::change::{Change, Logged};
use super::fold::Fold;
use crate::catalog::Locator;
use crate::error::Result;
use crate::fleet::Move;
use crate::pg::Lsn;
use crate::pg::copy::Format;
use crate::pg::pgoutput::{self, Cell, Message};
use crate::placement::{ShardId, Side};
use bytes::Bytes;
use foldhash::HashMap;
use std::borrow::Cow;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

/// The changes on their way to one target.
pub struct Outbox {
    pub target: ShardId,
    /// The target has every transaction that committed before this.
    pub start: Lsn,
    /// The tables whose copy is not mended yet, for which only keys are kept.
    pub tracking: Arc<BTreeSet<usize>>,
    pub fold: Fold,
}

#[derive(Default)]
struct Transaction {
    commit: Lsn,
    own: bool,
    leads: Option<Side>,
}

pub struct Sorter {
    mv: Arc<Move>,
    source: ShardId,
    format: Format,
    /// The side that owns writes.
    pub writes: Side,
    pub outboxes: Vec<Outbox>,
    /// Whether a marker has come since this was last cleared.
    pub marked: bool,
    /// Indexes in the layout, by OID, which outlasts a table's name.
    tables: HashMap<u32, usize>,
    relations: HashMap<u32, Arc<Logged>>,
    locator: Locator,
    transaction: Transaction,
    /// Changes of one table that wait for their `keys` notes.
    unkeyed: VecDeque<(Arc<Logged>, Bytes)>,
    /// The outbox and the table of a row that waits for its `carry` note.
    arriving: Option<(usize, Arc<Logged>)>,
}

impl Sorter {
    pub fn new(
        mv: Arc<Move>,
        source: ShardId,
        writes: Side,
        tables: HashMap<u32, usize>,
        outboxes: Vec<Outbox>,
    ) -> Self {
        let ((relations, transaction, unkeyed), format) = (Default::default(), mv.layout.stream_format());
        let locator = Locator::new(format);
        Self {
            mv,
            source,
            format,
            writes,
            outboxes,
            marked: false,
            tables,
            relations,
            locator,
            transaction,
            unkeyed,
            arriving: None,
        }
    }

    /// `message` is what `bytes` say.
    pub fn take(&mut self, message: Message, bytes: &Bytes) -> Result<()> {
        let note = if let Message::Note { prefix: b"reshard", content } = message { content } else { &[] };
        if let Some((outbox, relation)) = self.arriving.take() {
            match note.strip_prefix(b"carry ").and_then(|row| relation.carried(self.format, row)) {
                Some(row) => {
                    let cells: Vec<_> =
                        row.iter().map(|value| value.as_deref().map_or(Cell::Null, Cell::Value)).collect();
                    self.send(outbox, &relation, None, Some(&cells));
                }
                None => self.lose(relation.index),
            }
        }
        if let Some(keys) = note.strip_prefix(b"keys ") {
            let Some((relation, bytes)) = self.unkeyed.pop_front() else { return Ok(()) };
            return self.change(&relation, &pgoutput::parse(&bytes)?, Some(keys));
        }
        if let Some((waiting, _)) = self.unkeyed.front()
            && !matches!(message, Message::Insert { relation, .. } if self.tables.get(&relation) == Some(&waiting.index))
        {
            self.lose(waiting.index);
            self.unkeyed.clear();
        }
        match message {
            Message::Begin { commit, .. } => self.transaction = Transaction { commit, ..Transaction::default() },
            Message::Relation { id, columns } => {
                let known = self
                    .tables
                    .get(&id)
                    .map(|&index| Logged::new(index, self.mv.layout.tables[index].clone(), &columns));
                self.relations.extend(known.map(|relation| (id, Arc::new(relation))));
            }
            Message::Note { .. } => match note {
                b"own" => self.transaction.own = true,
                b"marker" => self.marked = true,
                b"lead from" => self.transaction.leads = Some(Side::From),
                b"lead to" => self.transaction.leads = Some(Side::To),
                _ => {}
            },
            _ if self.transaction.own => {}
            Message::Insert { relation, .. } | Message::Update { relation, .. } | Message::Delete { relation, .. } => {
                match self.relations.get(&relation).cloned() {
                    Some(relation) if relation.awaits_keys(&message) => {
                        self.unkeyed.push_back((relation, bytes.clone()))
                    }
                    Some(relation) => self.change(&relation, &message, None)?,
                    // It has left the layout, or not joined it yet.
                    None => {}
                }
            }
            Message::Truncate { relations } => {
                let indexes: Vec<_> = relations.iter().filter_map(|id| self.tables.get(id).copied()).collect();
                indexes.into_iter().for_each(|index| self.lose(index));
            }
            Message::Commit { .. } | Message::Other => {}
        }
        Ok(())
    }

    fn change(&mut self, relation: &Arc<Logged>, message: &Message, keys: Option<&[u8]>) -> Result<()> {
        let table = &*relation.table;
        let keys = keys.and_then(|keys| relation.noted_keys(self.format, keys));
        let Some(Change { old, new }) = relation.change(message, keys.as_deref()) else {
            self.lose(relation.index);
            return Ok(());
        };
        let (old, new) = (old.as_deref(), new.as_deref());
        if table.is_reference() {
            for follower in self.transaction.leads.map(|side| self.mv.topology().followers(side)).unwrap_or_default() {
                self.outbox(follower).into_iter().for_each(|outbox| self.send(outbox, relation, old, new));
            }
            return Ok(());
        }
        let (leaves, arrives) = (self.other_home(relation, old)?, self.other_home(relation, new)?);
        if let Some(outbox) = leaves {
            self.send(outbox, relation, old, new.filter(|_| leaves == arrives));
        }
        if let Some(outbox) = arrives.filter(|_| leaves != arrives) {
            if new.is_some_and(|new| new.contains(&Cell::Unchanged))
                && !self.outboxes[outbox].tracking.contains(&relation.index)
            {
                self.arriving = Some((outbox, relation.clone()));
            } else {
                self.send(outbox, relation, None, new);
            }
        }
        Ok(())
    }

    /// The outbox for a row, if the row moves and its target lacks this change.
    fn other_home(&mut self, relation: &Logged, cells: Option<&[Cell]>) -> Result<Option<usize>> {
        let Some(cells) = cells else { return Ok(None) };
        let value =
            |place: usize| Ok(if let Cell::Value(value) = cells[place] { Some(Cow::Borrowed(value)) } else { None });
        let homes = self.locator.of(self.mv.topology(), &relation.table, value)?;
        Ok(homes.and_then(|homes| self.outbox(homes.target(self.writes, self.source)?)))
    }

    fn outbox(&self, target: ShardId) -> Option<usize> {
        self.outboxes.iter().position(|outbox| outbox.target == target && outbox.start <= self.transaction.commit)
    }

    fn send(&mut self, outbox: usize, relation: &Logged, old: Option<&[Cell]>, new: Option<&[Cell]>) {
        let (outbox, table) = (&mut self.outboxes[outbox], &relation.table);
        if !outbox.tracking.contains(&relation.index) {
            outbox.fold.change(relation.index, table, old, new);
        } else if table.fuzzy {
            for row in old.iter().chain(&new) {
                outbox.fold.touch(relation.index, &row[..table.key.len()]);
            }
        }
    }

    fn lose(&mut self, index: usize) {
        for target in self.mv.layout.tables[index].targets(self.mv.topology(), self.writes, self.source) {
            self.outbox(target).into_iter().for_each(|outbox| self.outboxes[outbox].fold.lose(index));
        }
    }
}
