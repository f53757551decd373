//! The `[tables]` section, and names as SQL writes them.

use super::{Fault, Text, settings};
use crate::placement::{Homes, Side, Topology};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use toml::{Spanned, Value};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

impl TableName {
    /// As SQL writes it; without a schema it is in `public`.
    pub fn parse(written: &str) -> Option<Self> {
        match &identifiers(written)?[..] {
            [name] => Some(Self { schema: "public".into(), name: name.clone() }),
            [schema, name] => Some(Self { schema: schema.clone(), name: name.clone() }),
            _ => None,
        }
    }
}

/// As a person would write it in a plan.
impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.schema != "public" {
            write!(f, "{}.", identifier(&self.schema))?;
        }
        f.write_str(&identifier(&self.name))
    }
}

/// In quotes where it needs them.
pub fn identifier(name: &str) -> String {
    match identifiers(name) {
        Some(parts) if parts == [name] => name.to_owned(),
        _ => format!("\"{}\"", name.replace('"', "\"\"")),
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TableRule {
    /// Sharded by these columns under each placement.
    Key {
        from: Vec<String>,
        to: Vec<String>,
    },
    /// Whole on one shard under each.
    Home {
        from: String,
        to: String,
    },
    Reference,
    Ignore,
}

/// In JSON, an object with the keys that `[tables]` has.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tables {
    /// The rule of `"*"`.
    #[serde(rename = "*", default, skip_serializing_if = "Option::is_none")]
    pub others: Option<TableRule>,
    #[serde(flatten, serialize_with = "by_written_name", deserialize_with = "from_written_names")]
    pub named: BTreeMap<TableName, TableRule>,
}

fn by_written_name<S: serde::Serializer>(named: &BTreeMap<TableName, TableRule>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(named.iter().map(|(name, rule)| (name.to_string(), rule)))
}

fn from_written_names<'de, D: serde::Deserializer<'de>>(from: D) -> Result<BTreeMap<TableName, TableRule>, D::Error> {
    let read = |(written, rule): (String, _)| match TableName::parse(&written) {
        Some(name) => Ok((name, rule)),
        None => Err(serde::de::Error::custom(format!("`{written}` is not a table's name"))),
    };
    BTreeMap::deserialize(from)?.into_iter().map(read).collect()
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
            let name = TableName::parse(written.get_ref()).ok_or_else(|| {
                Fault::at(
                    written,
                    "expected a table's name as in SQL: orders, \"billing.invoices\" or '\"Order Items\"'",
                )
            })?;
            if tables.named.insert(name.clone(), rule).is_some() {
                return Err(Fault::at(written, format!("table {name} is listed twice")));
            }
        }
        Ok(tables)
    }

    pub fn rule(&self, table: &TableName) -> Option<&TableRule> {
        self.named.get(table).or(self.others.as_ref())
    }

    pub fn changes_a_key(&self) -> bool {
        self.named.values().chain(&self.others).any(|rule| matches!(rule, TableRule::Key { from, to } if from != to))
    }
}

/// Gives the topology the flow of a `home` table.
pub(super) fn add_flow(rule: &Spanned<Value>, topology: &mut Topology) -> Result<(), Fault> {
    let TableRule::Home { from, to } = read_rule(rule)? else { return Ok(()) };
    let shard = |side: Side, name: &str| {
        let found = topology.id(name).filter(|&shard| topology.serves(side, shard));
        found.ok_or_else(|| Fault::at(rule, format!("this table's home `{name}` is not a shard of `[{side}]`")))
    };
    topology.add_flow(Homes { from: shard(Side::From, &from)?, to: shard(Side::To, &to)? });
    Ok(())
}

fn read_rule(rule: &Spanned<Value>) -> Result<TableRule, Fault> {
    let expected =
        "expected a shard key, { from = …, to = … }, { home = … }, { reference = true } or { ignore = true }";
    let key = |value: &Value| {
        let parts = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let column = |part: &Value| {
            identifiers(part.as_str()?).and_then(|parts| <[String; 1]>::try_from(parts).ok()).map(|[column]| column)
        };
        let columns =
            parts.iter().map(column).collect::<Option<Vec<_>>>().filter(|columns| (1..=32).contains(&columns.len()));
        columns.ok_or_else(|| {
            Fault::at(rule, "expected a column's name as in SQL, \"tenant_id\" or '\"Tenant Id\"', or a list of them")
        })
    };
    // What stands for `from` and for `to`: one value for both, or one each.
    fn sides(value: &Value) -> Option<[&Value; 2]> {
        let Some(pair) = value.as_table() else { return Some([value; 2]) };
        pair.get("from").zip(pair.get("to")).filter(|_| pair.len() == 2).map(<[_; 2]>::from)
    }
    if let Some([from, to]) = sides(rule.get_ref()) {
        return Ok(TableRule::Key { from: key(from)?, to: key(to)? });
    }
    let settings: Vec<_> =
        rule.get_ref().as_table().into_iter().flatten().map(|(name, value)| (name.as_str(), value)).collect();
    let known = ["reference", "ignore", "home", "from", "to"];
    match settings[..] {
        [("reference", Value::Boolean(true))] => Ok(TableRule::Reference),
        [("ignore", Value::Boolean(true))] => Ok(TableRule::Ignore),
        [("home", home)] => match sides(home) {
            Some([Value::String(from), Value::String(to)]) => {
                Ok(TableRule::Home { from: from.clone(), to: to.clone() })
            }
            _ => Err(Fault::at(rule, "expected home = \"s0\", or home = { from = \"s0\", to = \"s1\" }")),
        },
        _ => Err(Fault::at(
            rule,
            match settings.iter().find(|(name, _)| !known.contains(name)) {
                Some((name, _)) => match settings::suggestion(name, known) {
                    Some(suggestion) => format!("unknown setting `{name}`{suggestion}"),
                    None => format!(
                        "unknown setting `{name}`; a table's name with its schema goes in quotes: \"billing.invoices\""
                    ),
                },
                None => expected.to_owned(),
            },
        )),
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
