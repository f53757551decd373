//! The one place where names and values become SQL text.

use crate::plan::TableName;
pub use postgres_protocol::escape::{escape_identifier as ident, escape_literal as literal};

pub fn table(name: &TableName) -> String {
    qualified(&name.schema, &name.name)
}

pub fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", ident(schema), ident(name))
}

pub fn join(items: impl IntoIterator<Item = impl AsRef<str>>, separator: &str) -> String {
    let items: Vec<_> = items.into_iter().collect();
    items.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(separator)
}

pub fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    join(items, ", ")
}

/// Fills each `{{name}}` of a template. The values are SQL already, and are not searched again.
pub fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let mut pieces = template.split("{{");
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, after) = piece.split_once("}}").expect("a closed placeholder");
        let (_, value) = values.iter().find(|(known, _)| *known == name).expect("a value for each placeholder");
        filled.extend([*value, after]);
    }
    filled
}
