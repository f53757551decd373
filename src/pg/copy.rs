//! COPY's framing. Rows pass through as bytes; only their boundaries are read.

use super::Session;
use crate::error::{Context, Error, Result};
use bytes::{Buf, Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use std::borrow::Cow;
use std::pin::Pin;
use tokio_postgres::{CopyInSink, CopyOutStream};

const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const TRAILER: &[u8] = b"\xff\xff";
const SEND_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Binary,
    Text,
}

fn garbled() -> Error {
    Error::failed("the server sent a COPY row that cannot be read")
}

impl Format {
    fn option(self) -> &'static str {
        match self {
            Self::Binary => "(FORMAT binary)",
            Self::Text => "(FORMAT text)",
        }
    }

    /// The fields of a row, without the framing around them all.
    pub fn fields(self, row: &[u8]) -> Result<&[u8]> {
        match self {
            Self::Binary => row.get(2..),
            Self::Text => row.strip_suffix(b"\n"),
        }
        .ok_or_else(garbled)
    }

    /// Splits [`Self::fields`] into the first `count`, still framed, and the rest.
    pub fn split(self, fields: &[u8], count: usize) -> Result<(&[u8], &[u8])> {
        match self {
            Self::Binary => {
                let mut rest = fields;
                for _ in 0..count {
                    let len = rest.try_get_i32().map_err(|_| garbled())?;
                    rest = rest.get(len.max(0) as usize..).ok_or_else(garbled)?;
                }
                Ok(fields.split_at(fields.len() - rest.len()))
            }
            Self::Text if count == 0 => Ok((&[], fields)),
            Self::Text => {
                let tab = fields.iter().enumerate().filter(|&(_, &byte)| byte == b'\t').nth(count - 1);
                Ok(tab.map_or((fields, &[]), |(at, _)| (&fields[..at], &fields[at + 1..])))
            }
        }
    }

    /// A row without its first `count` fields.
    pub fn without_first(self, row: &[u8], count: usize) -> Result<Vec<u8>> {
        let (_, rest) = self.split(self.fields(row)?, count)?;
        Ok(match self {
            Self::Binary => {
                [&u16::from_be_bytes([row[0], row[1]]).wrapping_sub(count as u16).to_be_bytes(), rest].concat()
            }
            Self::Text => [rest, b"\n"].concat(),
        })
    }

    /// The value of one of [`Self::fields`]; `None` is NULL.
    pub fn value(self, fields: &[u8], index: usize) -> Result<Option<Cow<'_, [u8]>>> {
        let (field, _) = self.split(self.split(fields, index)?.1, 1)?;
        Ok(match self {
            Self::Binary => (field != (-1i32).to_be_bytes()).then(|| Cow::Borrowed(&field[4..])),
            Self::Text if field == b"\\N" => None,
            Self::Text if field.contains(&b'\\') => Some(Cow::Owned(unescape(field))),
            Self::Text => Some(Cow::Borrowed(field)),
        })
    }
}

/// Undoes the escapes that `COPY TO` writes, which are fewer than `COPY FROM` accepts.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut bytes = field.iter().copied();
    let mut value = Vec::with_capacity(field.len());
    while let Some(byte) = bytes.next() {
        value.push(if byte != b'\\' {
            byte
        } else {
            match bytes.next().unwrap_or(byte) {
                b'b' => 8,
                b't' => 9,
                b'n' => 10,
                b'v' => 11,
                b'f' => 12,
                b'r' => 13,
                other => other,
            }
        });
    }
    value
}

/// The rows of a query. The server sends each in a message of its own.
pub struct Reader<'a> {
    session: &'a Session,
    stream: Pin<Box<CopyOutStream>>,
    format: Format,
    header_due: bool,
}

impl<'a> Reader<'a> {
    pub async fn open(session: &'a Session, query: &str, format: Format) -> Result<Self> {
        let sql = format!("COPY ({query}) TO STDOUT {}", format.option());
        let stream = Box::pin(session.client().copy_out(sql.as_str()).await.context(session.place())?);
        Ok(Self { session, stream, format, header_due: format == Format::Binary })
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        while let Some(message) = self.stream.next().await {
            let mut row = message.context(self.session.place())?;
            if std::mem::take(&mut self.header_due) {
                if !row.starts_with(HEADER) {
                    return Err(garbled());
                }
                row.advance(HEADER.len());
            }
            if self.format == Format::Text || row != TRAILER {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }
}

/// Loads rows that a [`Reader`] of the same format gave.
pub struct Writer<'a> {
    session: &'a Session,
    sink: Pin<Box<CopyInSink<Bytes>>>,
    format: Format,
    buffer: BytesMut,
}

impl<'a> Writer<'a> {
    /// `into` is a table with its list of columns.
    pub async fn open(session: &'a Session, into: &str, format: Format) -> Result<Self> {
        let sql = format!("COPY {into} FROM STDIN {}", format.option());
        let sink = Box::pin(session.client().copy_in(sql.as_str()).await.context(session.place())?);
        let buffer = BytesMut::from(if format == Format::Binary { HEADER } else { &[] });
        Ok(Self { session, sink, format, buffer })
    }

    /// Buffers a row, and says whether it is time to [`Self::send`].
    pub fn push(&mut self, row: &[u8]) -> bool {
        self.buffer.extend_from_slice(row);
        self.buffer.len() >= SEND_BYTES
    }

    pub fn buffered(&self) -> u64 {
        self.buffer.len() as u64
    }

    pub async fn send(&mut self) -> Result<()> {
        let full = std::mem::replace(&mut self.buffer, BytesMut::with_capacity(SEND_BYTES + 4096));
        self.sink.send(full.freeze()).await.context(self.session.place())
    }

    /// Returns the number of rows loaded.
    pub async fn finish(mut self) -> Result<u64> {
        if self.format == Format::Binary {
            self.push(TRAILER);
        }
        self.send().await?;
        self.sink.as_mut().finish().await.context(self.session.place())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn the_first_field_is_read_in_both_formats() {
        let first =
            |format: Format, row: &[u8]| format.value(format.fields(row).unwrap(), 0).unwrap().map(Cow::into_owned);
        assert_eq!(first(Format::Text, b"a\\tb\\\\N\tc\n"), Some(b"a\tb\\N".to_vec()));
        assert_eq!(first(Format::Text, b"\\N\tc\n"), None);
        assert_eq!(first(Format::Text, b"\n"), Some(Vec::new()));
        assert_eq!(first(Format::Binary, b"\0\x02\0\0\0\x01a\0\0\0\0"), Some(b"a".to_vec()));
        assert_eq!(first(Format::Binary, b"\0\x01\xff\xff\xff\xff"), None);
    }

    proptest! {
        #[test]
        fn garbled_rows_never_panic(row in prop::collection::vec(prop::sample::select(&b"\0\x01\x02\xff\t\n\\N"[..]), 0..24), index in 0..4usize) {
            for format in [Format::Binary, Format::Text] {
                let _ = format.without_first(&row, index);
                let value = format.fields(&row).and_then(|fields| format.value(fields, index));
                prop_assert!(value.ok().flatten().is_none_or(|value| value.len() < row.len()));
            }
        }

        #[test]
        fn a_cut_binary_row_is_an_error(values: Vec<Vec<u8>>, cut: prop::sample::Index) {
            prop_assume!(!values.is_empty());
            let fields: Vec<u8> = values.iter().flat_map(|v| [&(v.len() as i32).to_be_bytes()[..], v].concat()).collect();
            prop_assert_eq!(Format::Binary.split(&fields, values.len()).unwrap(), (&fields[..], &[][..]));
            prop_assert!(Format::Binary.split(&fields[..cut.index(fields.len())], values.len()).is_err());
        }
    }
}
