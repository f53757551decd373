//! `COPY TO STDOUT`, on a connection of its own.
//!
//! The server sends each row as a message. `tokio-postgres` would hand each over through a channel, with
//! a count of references, which takes longer than routing the row does. Here rows are lent from the buffer.

use super::{Format, HEADER, TRAILER, garbled};
use crate::error::{Context, Error, Result};
use crate::pg::Login;
use crate::pg::wire::{Wire, texts_of};
use postgres_protocol::message::backend::{COPY_DATA_TAG, Message};

const READ_BYTES: usize = 256 << 10;
/// A message's tag and length.
const FRAME_BYTES: usize = 5;

/// After an error, or with rows left unread, it is of no more use.
pub struct Reader {
    wire: Wire,
    place: String,
    format: Format,
    /// A command has not ended yet.
    busy: bool,
    header_due: bool,
    /// The length of the message that was lent last.
    lent: usize,
}

impl Reader {
    pub fn new(login: Login, place: String) -> Self {
        Self { wire: login.wire, place, format: Format::Text, busy: false, header_due: false, lent: 0 }
    }

    /// Runs statements, and gives the last row that any of them gave.
    pub async fn command(&mut self, statements: &str) -> Result<Vec<String>> {
        self.start(statements).await.context(&self.place)
    }

    /// Begins to read the rows of a query.
    pub async fn open(&mut self, query: &str, format: Format) -> Result<()> {
        self.open_between("", query, format, "").await.map(drop)
    }

    /// Likewise, with statements before and after it, in the same round trip. Gives the last row of those before.
    pub async fn open_between(
        &mut self,
        before: &str,
        query: &str,
        format: Format,
        after: &str,
    ) -> Result<Vec<String>> {
        (self.format, self.header_due) = (format, format == Format::Binary);
        self.command(&format!("{before}; COPY ({query}) TO STDOUT {}; {after}", format.option())).await
    }

    async fn start(&mut self, statements: &str) -> Result<Vec<String>> {
        if std::mem::replace(&mut self.busy, true) {
            return Err(Error::failed("a connection was used again with rows left unread"));
        }
        self.wire.ask(statements).await?;
        let mut row = Vec::new();
        while self.busy {
            match self.wire.receive().await? {
                Message::DataRow(body) => row = texts_of(&body)?,
                Message::CopyOutResponse(_) => break,
                Message::ReadyForQuery(_) => self.busy = false,
                _ => {}
            }
        }
        Ok(row)
    }

    #[inline]
    pub async fn next(&mut self) -> Result<Option<&[u8]>> {
        loop {
            self.wire.consume(std::mem::take(&mut self.lent));
            let Some(end) = whole_row(self.wire.unread()) else {
                if self.advance().await.context(&self.place)? {
                    continue;
                }
                return Ok(None);
            };
            let mut start = FRAME_BYTES;
            if std::mem::take(&mut self.header_due) {
                start +=
                    self.wire.unread()[start..end].starts_with(HEADER).then_some(HEADER.len()).ok_or_else(garbled)?;
            }
            self.lent = end;
            if self.format == Format::Text || self.wire.unread()[start..end] != *TRAILER {
                return Ok(Some(&self.wire.unread()[start..end]));
            }
        }
    }

    /// Passes one message that is no row, or reads more. False once the command has ended.
    async fn advance(&mut self) -> Result<bool> {
        match self.wire.one_buffered()? {
            Some(Message::ReadyForQuery(_)) => self.busy = false,
            None if self.busy => drop(self.wire.fill(READ_BYTES).await?),
            _ => {}
        }
        Ok(self.busy)
    }
}

/// The length of the first message, if it is a row and is all there.
fn whole_row(input: &[u8]) -> Option<usize> {
    let &[COPY_DATA_TAG, a, b, c, d, ..] = input else { return None };
    Some(1 + u32::from_be_bytes([a, b, c, d]) as usize).filter(|end| (FRAME_BYTES..=input.len()).contains(end))
}
