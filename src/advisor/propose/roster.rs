//! Which shards a request adds and drains, and what each new one is for.

use super::Request;
use crate::advisor::reshape::members;
use crate::error::{Error, Result};
use crate::pg::sql;
use crate::placement::Scheme;
use crate::plan::{Outset, suggestion};
use crate::text::printable;
use std::collections::{BTreeSet, VecDeque};

/// Of a first plan that names no number.
const FIRST_SHARDS: usize = 2;

pub struct Roster {
    /// New shards that take their share of all keys.
    pub add: Vec<String>,
    pub drain: Vec<String>,
    /// Each shard, with the new one that takes half of it.
    pub split: Vec<(String, String)>,
    /// Each key as it was typed, with its shard.
    pub isolate: Vec<(String, String)>,
    /// The scheme's shards after `add` and `drain`.
    pub serving: Vec<String>,
    /// As a sentence.
    pub purpose: String,
    /// As the start of a name.
    label: String,
}

impl Roster {
    pub fn new(outset: &Outset, request: &Request) -> Result<Self> {
        let Request { split, isolate, onto, .. } = request;
        let (old, mut named) = (outset.spec.names(), VecDeque::from_iter(request.add.iter().map(|it| it.name.clone())));
        check(&old, request)?;
        let taken: BTreeSet<_> = outset.addresses.keys().chain(old.iter().copied()).chain(&named).cloned().collect();
        let mut fresh = (0..).map(|number| format!("s{number}")).filter(|name| !taken.contains(name));
        let only = (named.len() == 1 && split.is_empty() && isolate.len() > 1).then(|| named[0].clone());
        let mut next = || named.pop_front().or_else(|| only.clone()).or_else(|| fresh.next()).expect("endless names");
        let split: Vec<_> = split.iter().map(|shard| (shard.clone(), next())).collect();
        let isolate: Vec<_> = isolate.iter().map(|key| (key.clone(), onto.clone().unwrap_or_else(&mut next))).collect();
        let mut add = Vec::from_iter(named.into_iter().filter(|name| Some(name) != onto.as_ref()));

        let is_first = outset.last_move.is_none() && outset.spec.scheme == Scheme::Single && isolate.is_empty();
        let wanted = request.shards.or((is_first && add.is_empty() && split.is_empty()).then_some(FIRST_SHARDS));
        let mut drain = request.drain.clone();
        // To move all keys to one new shard would be no first sharding.
        if is_first && !request.in_place && drain.is_empty() && (wanted.is_some() || add.len() > 1) {
            drain.extend(old.iter().copied().cloned());
        }
        let mut serving = members(&outset.spec);
        serving.retain(|shard| !drain.contains(shard));
        if let Some(wanted) = wanted {
            let dedicated = split.iter().chain(&isolate).map(|(_, shard)| shard);
            let others = old.iter().copied().chain(dedicated).chain(&add).filter(|shard| !drain.contains(shard));
            let count = others.collect::<BTreeSet<_>>().len();
            let missing = wanted.checked_sub(count).ok_or_else(|| {
                Error::usage(format!(
                    "--shards {wanted} is fewer than the {count} that would serve; name some with --drain"
                ))
            })?;
            add.extend(fresh.take(missing));
        }
        serving.extend(add.iter().cloned());
        if serving.is_empty() {
            return Err(Error::usage("no shard would be left to take the keys; name a new one with --add"));
        }
        let mut roster = Self { add, drain, split, isolate, serving, purpose: String::new(), label: String::new() };
        roster.describe(request, is_first)?;
        Ok(roster)
    }

    fn describe(&mut self, request: &Request, is_first: bool) -> Result<()> {
        let few = |names: &[String]| if names.len() > 6 { format!("{} shards", names.len()) } else { sql::list(names) };
        let mut steps = Vec::new();
        let mut step = |label: &str, names: &[String], words: String| {
            steps.push((sql::join([label].into_iter().chain(names.iter().take(2).map(String::as_str)), "-"), words));
        };
        if is_first {
            step("first-split", &[], format!("shards one database across {}", few(&self.serving)));
        }
        for (verb, names) in [("add", &self.add), ("drain", &self.drain)] {
            if !is_first && !names.is_empty() {
                step(verb, names, format!("{verb}s {}", few(names)));
            }
        }
        for (shard, new) in &self.split {
            step("split", std::slice::from_ref(shard), format!("splits {shard} at the median of its data, with {new}"));
        }
        for (key, shard) in &self.isolate {
            step("isolate", &[], format!("moves the key {key} to {shard}"));
        }
        if let Some(scheme) = request.scheme.as_ref().filter(|_| !is_first) {
            step("change-scheme", &[], format!("places keys by {scheme}"));
        }
        if request.rebalance {
            step("rebalance", &[], "evens out the shards' bytes".to_owned());
        }
        let nothing = "say what is to change: --add, --drain, --rebalance, --isolate, --split, --shards or --scheme";
        self.label = steps.first().ok_or_else(|| Error::usage(nothing))?.0.chars().take(60).collect();
        self.purpose = format!("This plan {}.", sql::join(steps.iter().map(|step| &step.1), ", and "));
        Ok(())
    }

    /// Each move needs a name that none before it had, and only the last is known, so it has the time in it.
    pub fn move_name(&self, last: Option<&str>) -> String {
        let name = format!("{}-{}", self.label, jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"));
        if last == Some(&name) { format!("{name}-2") } else { name }
    }
}

fn check(old: &[&String], request: &Request) -> Result<()> {
    let added = || request.add.iter().map(|new| &new.name);
    if let Some(name) = added().find(|name| old.contains(name)) {
        return Err(Error::usage(format!("{name} is in service already; --onto moves isolated keys to such a shard")));
    }
    let onto = request.onto.iter().filter(|&onto| !added().any(|name| name == onto));
    if let Some(name) = request.drain.iter().chain(&request.split).chain(onto).find(|name| !old.contains(name)) {
        let near = suggestion(name, old.iter().map(|shard| shard.as_str())).filter(|_| old.len() > 10);
        let help = near.unwrap_or_else(|| format!(": {}", sql::list(old.iter().take(10))));
        return Err(Error::usage(format!("{} is not among the shards in service{help}", printable(name))));
    }
    if let Some(name) = request.onto.iter().find(|onto| request.drain.contains(onto)) {
        return Err(Error::usage(format!("{name} cannot both be drained and take keys")));
    }
    let shards = added().chain(&request.drain).chain(&request.split);
    for names in [shards.collect::<Vec<_>>(), request.isolate.iter().collect()] {
        let mut seen = BTreeSet::new();
        if let Some(name) = names.into_iter().find(|&name| !seen.insert(name)) {
            return Err(Error::usage(format!("{} is named twice", printable(name))));
        }
    }
    Ok(())
}
