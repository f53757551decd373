//! Counting writes by key, from a moment of the change log.
//!
//! The slot is temporary, so the server drops it however the connection ends, and `test_decoding` needs
//! no publication.

use crate::advisor::shards::Database;
use crate::error::{Context, Error, Result};
use crate::pg::sql;
use crate::plan::TableName;
use futures_util::TryStreamExt;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, sleep_until};
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;

const POLL: Duration = Duration::from_millis(250);
/// On a busier shard the watch ends early.
const MOST_CHANGES: u64 = 1_000_000;
/// Of each change. A key that comes after so much of other values is not found.
const MOST_CHARACTERS: usize = 65_536;

#[derive(Default)]
pub struct Watched {
    pub seconds: f64,
    /// `None` is NULL.
    pub by_key: foldhash::HashMap<Option<String>, u64>,
    /// Of tables that lack the key, and deletes whose record does.
    pub keyless: u64,
    pub changes: u64,
}

/// `columns` has the key of each leaf that carries it. Fails with the reason where it is not allowed.
pub async fn watch(source: &Database, columns: &BTreeMap<&TableName, &String>, length: Duration) -> Result<Watched> {
    let session = source.connect().await?;
    let refused = |why: &str| Error::failed(format!("{}: {why}", session.place()));
    if let Some(why) = session.texts(include_str!("may_watch.sql")).await?.pop().flatten() {
        return Err(refused(&why));
    }
    let slot = sql::literal(&format!("reshard_sample_{:016x}", rand::random::<u64>()));
    let create = format!("SELECT pg_create_logical_replication_slot({slot}, 'test_decoding', true)");
    session.batch("SET statement_timeout = '3s'").await?;
    match session.batch(&create).await {
        Err(error) if error.is_contention() || error.is(&SqlState::QUERY_CANCELED) => {
            return Err(refused("an open transaction holds up the creation of a replication slot"));
        }
        created => created?,
    }
    session.batch("SET statement_timeout = '30s'").await?;
    let changes = format!(
        "SELECT left(data, {MOST_CHARACTERS}) FROM pg_logical_slot_get_changes({slot}, NULL, {MOST_CHANGES}) \
         WHERE data LIKE 'table %'"
    );
    let (began, mut watched) = (Instant::now(), Watched::default());
    while watched.seconds < length.as_secs_f64() && watched.changes < MOST_CHANGES {
        sleep_until((Instant::now() + POLL).min(began + length)).await;
        watched.seconds = began.elapsed().as_secs_f64();
        let mut lines = std::pin::pin!(session.client().simple_query_raw(&changes).await.context(session.place())?);
        while let Some(line) = lines.try_next().await.context(session.place())? {
            if let SimpleQueryMessage::Row(line) = line {
                watched.count(line.get(0).unwrap_or_default(), columns);
            }
        }
    }
    session.batch(&format!("SELECT pg_drop_replication_slot({slot})")).await?;
    Ok(watched)
}

impl Watched {
    /// A line is like `table public.orders: UPDATE: id[integer]:7 note[text]:'it''s'`.
    fn count(&mut self, line: &str, columns: &BTreeMap<&TableName, &String>) {
        let read = || {
            let (schema, rest) = token(line.strip_prefix("table ")?, '"', '.');
            let (name, rest) = token(rest.strip_prefix('.')?, '"', ':');
            Some((TableName { schema, name }, rest.strip_prefix(": ")?.split_once(": ")?.1))
        };
        let Some((table, values)) = read().filter(|(table, _)| table.schema != "reshard") else { return };
        self.changes += 1;
        match columns.get(&table).and_then(|column| last_value(values, column)) {
            Some(key) => *self.by_key.entry(key).or_default() += 1,
            None => self.keyless += 1,
        }
    }
}

/// An update may have the old key, and then the new row. The inner `None` is NULL.
fn last_value(mut rest: &str, column: &str) -> Option<Option<String>> {
    let mut found = None;
    loop {
        let (name, after) = token(rest.trim_start_matches("old-key: ").trim_start_matches("new-tuple: "), '"', '[');
        let Some((_, written)) = after.split_once("]:") else { return found };
        let (value, after) = token(written, '\'', ' ');
        if name == column && (written.starts_with('\'') || value != "unchanged-toast-datum") {
            found = Some(Some(value).filter(|value| written.starts_with('\'') || value != "null"));
        }
        rest = after.trim_start();
    }
}

/// What is in quotes, where two stand for one, or else what comes before `end`; and the rest.
fn token(mut text: &str, quote: char, end: char) -> (String, &str) {
    if !text.starts_with(quote) {
        let (bare, rest) = text.split_at(text.find(end).unwrap_or(text.len()));
        return (bare.to_owned(), rest);
    }
    let mut pieces = Vec::new();
    while let Some(inside) = text.strip_prefix(quote) {
        let (piece, after) = inside.split_once(quote).unwrap_or((inside, ""));
        pieces.push(piece);
        text = after;
    }
    (pieces.join(&quote.to_string()), text)
}
