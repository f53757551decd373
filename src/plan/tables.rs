//! The `[tables]` section, and names as SQL writes them.

use super::{Fault, Text};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use toml::{Spanned, Value};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

/// As a person would write it in a plan.
impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let written = |part: &str| match identifiers(part) {
            Some(parts) if parts == [part] => part.to_owned(),
            _ => format!("\"{}\"", part.replace('"', "\"\"")),
        };
        if self.schema != "public" {
            write!(f, "{}.", written(&self.schema))?;
        }
        f.write_str(&written(&self.name))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TableRule {
    /// Sharded by this column.
    Key(String),
    Reference,
    Ignore,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Tables {
    #[serde(serialize_with = "pairs")]
    pub named: BTreeMap<TableName, TableRule>,
    /// The rule of `"*"`.
    pub others: Option<TableRule>,
}

fn pairs<S: serde::Serializer>(named: &BTreeMap<TableName, TableRule>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(named)
}

impl Tables {
    pub(super) fn read(section: &BTreeMap<Text, Spanned<Value>>) -> Result<Self, Fault> {
        let mut tables = Self::default();
        for (written, rule) in section {
            let rule = read_rule(rule)?;
            if written.get_ref() == "*" {
                tables.others = Some(rule);
                continue;
            }
            let name = match identifiers(written.get_ref()).as_deref() {
                Some([name]) => TableName { schema: "public".into(), name: name.clone() },
                Some([schema, name]) => TableName { schema: schema.clone(), name: name.clone() },
                _ => {
                    return Err(Fault::at(
                        written,
                        "expected a table's name as in SQL: orders, \"billing.invoices\" or '\"Order Items\"'",
                    ));
                }
            };
            if tables.named.insert(name.clone(), rule).is_some() {
                return Err(Fault::at(written, format!("table {name} is listed twice")));
            }
        }
        Ok(tables)
    }

    pub fn rule(&self, table: &TableName) -> Option<&TableRule> {
        self.named.get(table).or(self.others.as_ref())
    }

    pub(super) fn has_reference(&self) -> bool {
        self.named.values().chain(&self.others).any(|rule| *rule == TableRule::Reference)
    }
}

fn read_rule(rule: &Spanned<Value>) -> Result<TableRule, Fault> {
    let column = |written: &str| match identifiers(written).as_deref() {
        Some([column]) => Ok(TableRule::Key(column.clone())),
        _ => Err(Fault::at(rule, "expected a column's name as in SQL: \"tenant_id\" or '\"Tenant Id\"'")),
    };
    let expected = "expected a column's name, { reference = true } or { ignore = true }";
    match rule.get_ref() {
        Value::String(name) => column(name),
        Value::Array(parts) => match parts.as_slice() {
            [Value::String(name)] => column(name),
            [_, _, ..] => Err(Fault::unsupported(rule, "a compound key")),
            _ => Err(Fault::at(rule, expected)),
        },
        Value::Table(settings) => {
            let settings: Vec<_> = settings.iter().map(|(name, value)| (name.as_str(), value.as_bool())).collect();
            match settings.as_slice() {
                [("reference", Some(true))] => Ok(TableRule::Reference),
                [("ignore", Some(true))] => Ok(TableRule::Ignore),
                [("home", _)] => Err(Fault::unsupported(rule, "a `home` table")),
                [("from", _), ("to", _)] | [("to", _), ("from", _)] => {
                    Err(Fault::unsupported(rule, "changing the shard key"))
                }
                [(name, _)] if !["reference", "ignore"].contains(name) => Err(Fault::at(
                    rule,
                    format!(
                        "unknown setting `{name}`, {expected}; a name with a schema goes in quotes: \"billing.invoices\""
                    ),
                )),
                _ => Err(Fault::at(rule, expected)),
            }
        }
        _ => Err(Fault::at(rule, expected)),
    }
}

/// The parts of a dotted SQL name: bare ones folded to lower case, quoted ones as they are.
fn identifiers(written: &str) -> Option<Vec<String>> {
    let mut parts = Vec::new();
    let mut rest = written.trim();
    loop {
        let mut part = String::new();
        if rest.starts_with('"') {
            while let Some(inside) = rest.strip_prefix('"') {
                let (piece, after) = inside.split_once('"')?;
                part.extend([piece, if after.starts_with('"') { "\"" } else { "" }]);
                rest = after;
            }
        } else {
            let bare =
                |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '$' || !(c.is_ascii() || c.is_whitespace());
            let (word, after) = rest.split_at(rest.find(|c| !bare(c)).unwrap_or(rest.len()));
            (part, rest) = (word.to_ascii_lowercase(), after);
        }
        if part.is_empty() {
            return None;
        }
        parts.push(part);
        match rest.trim_start() {
            "" => return Some(parts),
            more => rest = more.strip_prefix('.')?.trim_start(),
        }
    }
}
