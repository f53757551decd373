//! COPY's framing. Rows pass through as bytes; only their boundaries are read.

mod reader;
mod writer;

pub use reader::Reader;
pub use writer::Writer;

use crate::error::{Error, Result};
use bytes::Buf;
use std::borrow::Cow;

const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const TRAILER: &[u8] = b"\xff\xff";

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
    #[inline]
    pub fn fields(self, row: &[u8]) -> Result<&[u8]> {
        match self {
            Self::Binary => row.get(2..),
            Self::Text => row.strip_suffix(b"\n"),
        }
        .ok_or_else(garbled)
    }

    /// Splits [`Self::fields`] into the first `count`, still framed, and the rest.
    #[inline]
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
    #[inline(always)]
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
