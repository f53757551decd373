//! The messages of `pgoutput`, protocol version 1, with values as text.

use super::{EPOCH_MICROS, Lsn};
use crate::error::{Error, Result};
use bytes::Buf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    /// A value stored out of line that this update did not touch, and so did not log.
    Unchanged,
    Text(&'a [u8]),
}

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    /// `commit` is where the transaction's commit record starts.
    Begin {
        commit: Lsn,
    },
    Commit {
        end: Lsn,
        unix_micros: i64,
    },
    Relation {
        id: u32,
        schema: &'a str,
        name: &'a str,
        columns: Vec<Column<'a>>,
    },
    Insert {
        relation: u32,
        new: Tuple<'a>,
    },
    /// `old` comes only under a full identity, or when a column of the identity changed or is out of line.
    Update {
        relation: u32,
        old: Option<Old<'a>>,
        new: Tuple<'a>,
    },
    Delete {
        relation: u32,
        old: Old<'a>,
    },
    Truncate,
    /// From `pg_logical_emit_message`.
    Note {
        prefix: &'a [u8],
        content: &'a [u8],
    },
    /// Origins and types, which say nothing that is needed here.
    Other,
}

#[derive(Debug, PartialEq)]
pub struct Column<'a> {
    pub name: &'a str,
    pub in_identity: bool,
}

pub type Tuple<'a> = Vec<Cell<'a>>;

#[derive(Debug, PartialEq)]
pub struct Old<'a> {
    /// If not, the columns outside the identity read as NULL.
    pub full: bool,
    pub cells: Tuple<'a>,
}

pub fn parse(bytes: &[u8]) -> Result<Message<'_>> {
    Input(bytes).message().ok_or_else(|| Error::failed("the server sent a pgoutput message that cannot be read"))
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn message(&mut self) -> Option<Message<'a>> {
        Some(match self.byte()? {
            b'B' => Message::Begin { commit: Lsn(self.0.try_get_u64().ok()?) },
            b'C' => {
                self.take(9)?;
                let end = Lsn(self.0.try_get_u64().ok()?);
                Message::Commit { end, unix_micros: self.0.try_get_i64().ok()?.checked_add(EPOCH_MICROS)? }
            }
            b'R' => {
                let (id, schema, name, _identity) = (self.word()?, self.name()?, self.name()?, self.byte()?);
                let columns = (0..self.0.try_get_u16().ok()?).map(|_| {
                    let (flags, name, _type) = (self.byte()?, self.name()?, self.take(8)?);
                    Some(Column { name, in_identity: flags & 1 == 1 })
                });
                Message::Relation { id, schema, name, columns: columns.collect::<Option<_>>()? }
            }
            b'I' => Message::Insert { relation: self.word()?, new: self.new_tuple()? },
            b'U' => {
                let relation = self.word()?;
                let old = if *self.0.first()? == b'N' { None } else { Some(self.old_tuple()?) };
                Message::Update { relation, old, new: self.new_tuple()? }
            }
            b'D' => Message::Delete { relation: self.word()?, old: self.old_tuple()? },
            b'T' => Message::Truncate,
            b'M' => {
                self.take(9)?;
                Message::Note { prefix: self.terminated()?, content: self.counted()? }
            }
            b'O' | b'Y' => Message::Other,
            _ => return None,
        })
    }

    fn new_tuple(&mut self) -> Option<Tuple<'a>> {
        (self.byte()? == b'N').then(|| self.tuple())?
    }

    fn old_tuple(&mut self) -> Option<Old<'a>> {
        let full = match self.byte()? {
            b'O' => true,
            b'K' => false,
            _ => return None,
        };
        Some(Old { full, cells: self.tuple()? })
    }

    fn tuple(&mut self) -> Option<Tuple<'a>> {
        let count = self.0.try_get_u16().ok()?;
        let mut cells = Vec::with_capacity(count.into());
        for _ in 0..count {
            cells.push(match self.byte()? {
                b'n' => Cell::Null,
                b'u' => Cell::Unchanged,
                b't' => Cell::Text(self.counted()?),
                _ => return None,
            });
        }
        Some(cells)
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.try_get_u8().ok()
    }

    fn word(&mut self) -> Option<u32> {
        self.0.try_get_u32().ok()
    }

    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn counted(&mut self) -> Option<&'a [u8]> {
        let len = self.word()?;
        self.take(len as usize)
    }

    fn terminated(&mut self) -> Option<&'a [u8]> {
        let len = self.0.iter().position(|&byte| byte == 0)?;
        Some(&self.take(len + 1)?[..len])
    }

    fn name(&mut self) -> Option<&'a str> {
        str::from_utf8(self.terminated()?).ok()
    }
}

/// The fields of a row as `row::text` writes it; `None` is NULL.
pub fn record_fields(record: &[u8]) -> Option<Vec<Option<Vec<u8>>>> {
    let mut bytes = record.strip_prefix(b"(")?.strip_suffix(b")")?.iter().copied().peekable();
    let mut fields = vec![None::<Vec<u8>>];
    let mut quoted = false;
    while let Some(byte) = bytes.next() {
        if byte == b',' && !quoted {
            fields.push(None);
            continue;
        }
        let field = fields.last_mut()?.get_or_insert_default();
        match byte {
            b'"' if quoted && bytes.next_if_eq(&b'"').is_some() => field.push(b'"'),
            b'"' => quoted = !quoted,
            b'\\' => field.push(bytes.next()?),
            _ => field.push(byte),
        }
    }
    (!quoted).then_some(fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPDATE: &[u8] = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x0222u";

    #[test]
    fn an_update_keeps_its_old_key_and_its_gaps() {
        let old = Some(Old { full: false, cells: vec![Cell::Text(b"1"), Cell::Null] });
        assert_eq!(
            parse(UPDATE).unwrap(),
            Message::Update { relation: 7, old, new: vec![Cell::Text(b"22"), Cell::Unchanged] }
        );
    }

    #[test]
    fn a_cut_message_is_an_error() {
        assert!((0..UPDATE.len()).all(|len| parse(&UPDATE[..len]).is_err()));
    }

    #[test]
    fn a_record_tells_null_from_empty() {
        let fields = record_fields(br#"(1,,"","a,""b""\\",")")"#).unwrap();
        let text = |text: &str| Some(text.as_bytes().to_vec());
        assert_eq!(fields, [text("1"), None, text(""), text(r#"a,"b"\"#), text(")")]);
    }
}
