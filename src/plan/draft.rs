//! Writing a plan for a person to review, with a comment on each choice.

use super::tables::identifier;
use super::{Outset, TableName, TableRule};
use crate::placement::{Scheme, Spec, Splits};
use crate::text::printable;
use std::collections::BTreeMap;
use toml_writer::{ToTomlKey, ToTomlValue};

const WIDTH: usize = 100;
/// Comments on tables begin here, unless a line is longer.
const COMMENT_COLUMN: usize = 42;
const FILTERED: &str = "scatter_queries = \"filtered\"";

#[derive(Clone)]
pub struct Note {
    pub text: String,
    /// A person must look at it.
    pub open: bool,
}

pub struct Draft {
    pub name: String,
    pub heading: String,
    /// The shards as they are, with every address and rule of the new plan.
    pub outset: Outset,
    pub to: Spec,
    pub table_notes: BTreeMap<TableName, Note>,
    /// Each is written above `[to]`.
    pub notes: Vec<Note>,
    /// Why the plan needs `scatter_queries`, if it does and does not have it.
    pub scatter: Option<Note>,
}

impl Note {
    pub fn plain(text: impl Into<String>) -> Self {
        Self { text: text.into(), open: false }
    }

    pub fn decide(text: impl Into<String>) -> Self {
        Self { text: text.into(), open: true }
    }

    fn lines(&self) -> String {
        let text = format!("{}{}", if self.open { "DECIDE: " } else { "" }, printable(&self.text));
        let options = textwrap::Options::new(WIDTH).initial_indent("# ").subsequent_indent("# ").break_words(false);
        textwrap::fill(&text, options.word_splitter(textwrap::WordSplitter::NoHyphenation))
    }
}

impl Draft {
    pub fn text(&self) -> String {
        let Outset { addresses, settings, spec, .. } = &self.outset;
        let (sections, values): (Vec<_>, Vec<_>) = settings.iter().partition(|(_, value)| value.is_table());
        let mut lines = vec![Note::plain(&self.heading).lines(), setting("name", &self.name)];
        lines.extend(values.into_iter().map(|(name, value)| format!("{name} = {value}")));
        lines.extend(self.scatter.iter().map(|why| format!("\n{}\n# {FILTERED}", why.lines())));
        lines.push("\n[shards]".to_owned());
        lines.extend(addresses.iter().map(|(name, address)| setting(name, address)));
        lines.extend(self.tables());
        lines.push("\n[from]".to_owned());
        lines.extend(placement(spec));
        lines.push(String::new());
        lines.extend(self.notes.iter().map(Note::lines));
        lines.push("[to]".to_owned());
        lines.extend(placement(&self.to));
        lines.extend(sections.into_iter().map(|(name, section)| {
            let settings = section.as_table().into_iter().flatten().map(|(name, value)| format!("\n{name} = {value}"));
            format!("\n[{name}]{}", settings.collect::<String>())
        }));
        lines.join("\n")
    }

    /// In groups by their kind of rule.
    fn tables(&self) -> Vec<String> {
        let tables = &self.outset.tables;
        let mut named: Vec<_> = tables.named.iter().collect();
        named.sort_by_key(|(_, rule)| match rule {
            TableRule::Key { .. } => 0,
            TableRule::Reference => 1,
            TableRule::Home { .. } => 2,
            TableRule::Ignore => 3,
        });
        let line = |(name, it): (&TableName, &TableRule)| {
            let line = format!("{} = {}", name.to_string().to_toml_key(), rule(it));
            match self.table_notes.get(name) {
                Some(note) if note.open => format!("{}\n{line}", note.lines()),
                Some(note) => format!("{line:COMMENT_COLUMN$} # {}", printable(&note.text)),
                None => line,
            }
        };
        let others = tables.others.iter().map(|it| format!("\"*\" = {}", rule(it)));
        let lines: Vec<_> = others.chain(named.into_iter().map(line)).collect();
        if lines.is_empty() { lines } else { [vec!["\n[tables]".to_owned()], lines].concat() }
    }
}

fn setting(name: &str, value: impl ToTomlValue) -> String {
    format!("{} = {}", name.to_toml_key(), value.to_toml_value())
}

fn rule(rule: &TableRule) -> String {
    let key = |columns: &[String]| match columns {
        [only] => identifier(only).to_toml_value(),
        _ => Vec::from_iter(columns.iter().map(|column| identifier(column))).to_toml_value(),
    };
    let sides = |from: String, to: String| if from == to { from } else { format!("{{ from = {from}, to = {to} }}") };
    match rule {
        TableRule::Key { from, to } => sides(key(from), key(to)),
        TableRule::Home { from, to } => format!("{{ home = {} }}", sides(from.to_toml_value(), to.to_toml_value())),
        TableRule::Reference => "{ reference = true }".to_owned(),
        TableRule::Ignore => "{ ignore = true }".to_owned(),
    }
}

/// Defaults are written out, since the application must place keys the same way.
fn placement(spec: &Spec) -> Vec<String> {
    let mut lines = Vec::new();
    let words = serde_json::json!(spec.scheme);
    for name in ["scheme", "hash"] {
        lines.extend(words[name].as_str().filter(|&word| word != "single").map(|word| setting(name, word)));
    }
    lines.push(list("shards", spec.shards.iter().map(ToTomlValue::to_toml_value)));
    lines.extend(spec.null_key.iter().map(|shard| setting("null_key", shard)));
    let of = |name: &str, shard: &str| format!("{name}.{}", shard.to_toml_key());
    match &spec.scheme {
        Scheme::Slots { hash, count, slots } => {
            lines.push(setting("count", count));
            let range = |&(first, last): &(u32, u32)| match first == last {
                true => format!("\"{first}\""),
                false => format!("\"{first}-{last}\""),
            };
            if spec.scheme != Scheme::even_slots(*hash, *count, &spec.shards) {
                lines.extend(slots.iter().map(|(shard, ranges)| list(&of("slots", shard), ranges.iter().map(range))));
            }
        }
        Scheme::Ring { vnodes, weights, .. } => {
            lines.push(setting("vnodes", vnodes));
            lines.extend(weights.iter().map(|(shard, weight)| format!("{} = {weight}", of("weights", shard))));
        }
        Scheme::Range { splits, .. } => lines.push(match splits {
            Splits::Signed(at) => list("splits", at.iter().map(i64::to_string)),
            Splits::Unsigned(at) => list("splits", at.iter().map(|token| format!("\"{token}\""))),
            Splits::Text(at) => list("splits", at.iter().map(ToTomlValue::to_toml_value)),
        }),
        _ => {}
    }
    let mut pins = BTreeMap::<_, Vec<_>>::new();
    for (key, shard) in &spec.pins {
        let is_integer = key.parse().is_ok_and(|number: i64| number.to_string() == *key);
        pins.entry(shard).or_default().push(if is_integer { key.clone() } else { key.to_toml_value() });
    }
    lines.extend(pins.into_iter().map(|(shard, keys)| list(&of("pins", shard), keys.into_iter())));
    lines
}

/// On one line if it fits, and else on as few as will do.
fn list(name: &str, values: impl Iterator<Item = String>) -> String {
    let mut lines: Vec<String> = Vec::new();
    for value in values {
        match lines.last_mut().filter(|line| name.len() + line.len() + value.len() + 7 <= WIDTH) {
            Some(line) => line.extend([", ", &value]),
            None => lines.push(value),
        }
    }
    match lines.len() {
        0 | 1 => format!("{name} = [{}]", lines.concat()),
        _ => format!("{name} = [\n    {},\n]", lines.join(",\n    ")),
    }
}
