//! What one move leaves for the next to start from.

use super::fault::hide_password;
use super::{Fault, Map, Plan, TableRule, Tables, placement, settings};
use crate::error::{Error, Result};
use crate::placement::{Scheme, Side, Spec};
use std::collections::{BTreeMap, BTreeSet};
use toml::{Spanned, Value};

/// The settings that say nothing of one move in particular.
const LASTING: [&str; 6] = ["control", "scatter_queries", "sequences", "throttle", "cutover", "hooks"];

/// Not `Debug`, since it may hold passwords.
#[derive(Clone)]
pub struct Outset {
    /// `None` before the first.
    pub last_move: Option<String>,
    pub spec: Spec,
    /// Each rule has the same `from` and `to`.
    pub tables: Tables,
    /// As they are written, variables and all.
    pub addresses: BTreeMap<String, String>,
    pub settings: toml::Table,
}

impl Outset {
    pub fn new(spec: Spec) -> Self {
        let (tables, addresses, settings) = Default::default();
        Self { last_move: None, spec, tables, addresses, settings }
    }

    /// Once the plan in this file is complete. It needs no variable to be set.
    pub fn after(text: &str, path: &str) -> Result<Self> {
        let plan = Plan::unexpanded(text, path)?;
        let mut settings: toml::Table = toml::from_str(text).map_err(|error| Fault::from(error).render(text, path))?;
        let shards = settings.get("shards").and_then(Value::as_table).into_iter().flatten();
        let addresses = shards.filter_map(|(name, it)| Some((name.clone(), it.as_str()?.to_owned()))).collect();
        settings.retain(|name, _| LASTING.contains(&name));
        let [from, to] = Side::BOTH.map(|side| plan.topology.placement(side).spec());
        let spec = in_force(to, from);
        Ok(Self { last_move: Some(plan.name), spec, tables: settled(plan.tables, Side::To), addresses, settings })
    }

    /// It has no addresses.
    pub fn of_map(map: &Map) -> Self {
        let tables = settled(map.tables.clone(), map.writes);
        Self {
            last_move: Some(map.name.clone()),
            tables,
            ..Self::new(in_force(map.spec(map.writes), map.spec(map.writes.other())))
        }
    }

    /// Gives a shard a variable for its address, one that no other address uses.
    pub fn use_variable(&mut self, shard: &str) -> String {
        let name = self.free_variable(shard);
        self.addresses.insert(shard.to_owned(), format!("${{{name}}}"));
        name
    }

    fn free_variable(&self, owner: &str) -> String {
        let stem = owner.to_uppercase().replace('-', "_");
        let stem = if stem.starts_with(|c: char| c.is_ascii_digit()) { format!("SHARD_{stem}") } else { stem };
        let mut names =
            (1..).map(|count| if count == 1 { format!("{stem}_URL") } else { format!("{stem}_{count}_URL") });
        let taken = |name: &String| self.addresses.values().any(|address| address.contains(&format!("${{{name}}}")));
        names.find(|name| !taken(name)).expect("endless names")
    }

    /// Puts a variable for each address that has a password, and gives them by what they stand for.
    pub fn hide_addresses(&mut self) -> BTreeMap<String, String> {
        let secret = self.addresses.iter().filter(|(_, address)| has_password(address));
        let secret: Vec<_> = secret.map(|(shard, _)| shard.clone()).collect();
        let mut variables: BTreeMap<_, _> = secret.into_iter().map(|it| (it.clone(), self.use_variable(&it))).collect();
        if self.settings.get("control").and_then(Value::as_str).is_some_and(has_password) {
            let name = self.free_variable("control");
            self.settings.insert("control".into(), format!("${{{name}}}").into());
            variables.insert("the control database".into(), name);
        }
        variables
    }

    /// Takes out all hooks if one has a password, since they work only together. Says whether it did.
    pub fn hide_hooks(&mut self) -> bool {
        let hooks = self.settings.get("hooks").and_then(Value::as_table).into_iter().flatten();
        hooks.filter_map(|(_, hook)| hook.as_str()).any(has_password) && self.settings.remove("hooks").is_some()
    }
}

impl Plan {
    /// Like [`Self::parse`], and leaves the variables as they are written.
    pub fn unexpanded(text: &str, path: &str) -> Result<Self> {
        Self::parse(text, path, &|name| Some(format!("${{{name}}}")))
    }
}

/// One that is spelt out, and not left to a variable. When in doubt, it has one.
fn has_password(text: &str) -> bool {
    let mut rest = &*text.to_ascii_lowercase();
    while let Some(before) = Some(hide_password(rest)).filter(|hidden| hidden != rest) {
        let password = rest[before.len() - "***".len()..].trim_start_matches([' ', '\'', '"']);
        match password.strip_prefix("${").and_then(|variable| variable.split_once('}')) {
            Some((_, after)) => rest = after,
            None => return true,
        }
    }
    false
}

/// A shard that a directory has taken its last listed key from still serves others.
fn in_force(spec: &Spec, other: &Spec) -> Spec {
    let mut spec = spec.clone();
    if spec.scheme == Scheme::Directory {
        spec.shards = spec.shards.iter().chain(&other.shards).cloned().collect::<BTreeSet<_>>().into_iter().collect();
    }
    spec
}

fn settled(mut tables: Tables, side: Side) -> Tables {
    fn settle<T: Clone>(from: &mut T, to: &mut T, side: Side) {
        if side == Side::To { from.clone_from(to) } else { to.clone_from(from) }
    }
    for rule in tables.named.values_mut().chain(&mut tables.others) {
        match rule {
            TableRule::Key { from, to } => settle(from, to, side),
            TableRule::Home { from, to } => settle(from, to, side),
            TableRule::Reference | TableRule::Ignore => {}
        }
    }
    tables
}

/// What a plan that gave only these settings would mean. A range has just its first shard, and no splits.
pub fn default_spec(scheme: &str, hash: Option<&str>, shards: &[String]) -> Result<Spec> {
    let is_range = scheme.eq_ignore_ascii_case("range");
    let mut section = toml::Table::new();
    section.insert("scheme".into(), scheme.into());
    section.insert("shards".into(), shards[..if is_range { 1 } else { shards.len() }].to_vec().into());
    section.extend(hash.map(|hash| ("hash".into(), hash.into())));
    section.extend(is_range.then(|| ("splits".into(), Value::Array(Vec::new()))));
    let text = |name: &String| Spanned::new(0..0, name.clone());
    let known = shards.iter().map(|name| (text(name), text(name))).collect();
    let read = toml::from_str(&section.to_string()).map_err(Fault::from).and_then(|it| placement::read(&it, &known));
    read.map_err(|fault| Error::usage(fault.message))
}

/// An address with its variables filled in.
pub fn expand(address: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<String> {
    settings::expand(&Spanned::new(0..0, address.to_owned()), env).map_err(|fault| Error::usage(fault.message))
}

/// The name of a move or a shard, which may be anything that was typed, and so is not repeated.
pub fn check_name(name: &str) -> Result<()> {
    settings::name(&Spanned::new(0..0, name.to_owned())).map_err(|fault| Error::usage(fault.message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changed_keys_and_homes_take_their_new_values() {
        let changing = "name = 'a'\nshards = { a = '${A}', b = '${B}' }\nfrom.shards = ['a']\nto.shards = ['b']
            [tables]\n'*' = { from = 'x', to = ['y', 'z'] }\nlog.home = { from = 'a', to = 'b' }";
        let outset = Outset::after(changing, "plan").unwrap();
        let key = vec!["y".to_owned(), "z".to_owned()];
        assert_eq!(outset.tables.others, Some(TableRule::Key { from: key.clone(), to: key }));
        assert_eq!(
            Vec::from_iter(outset.tables.named.into_values()),
            [TableRule::Home { from: "b".into(), to: "b".into() }]
        );
        assert_eq!(outset.addresses["b"], "${B}");
    }

    #[test]
    fn only_a_password_that_is_spelt_out_counts() {
        for open in ["${S0_URL}", "postgres://u@db:5432/x", "postgres://u:${PW}@db/x", "host=db password='${PW}'"] {
            assert!(!has_password(open), "{open}");
        }
        for secret in [
            "postgres://u:p@db/x",
            "password = p",
            "${BASE}?password=p",
            "postgres://u:${A}@db?password=p",
            "PGPASSWORD=p psql",
        ] {
            assert!(has_password(secret), "{secret}");
        }
    }
}
