//! From what a person asks for to a plan and its forecast.

mod finish;
mod roster;

use super::forecast::Forecast;
use super::reshape::{self, Change, Loads, Weights, placed};
use super::shards::Database;
use super::start::Start;
use crate::error::{Error, Result};
use crate::placement::{Key, KeyType, Scheme, Spec};
use crate::plan::{Draft, TableRule, default_spec};
use crate::text::printable;
use roster::Roster;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Request {
    pub name: Option<String>,
    /// How many are in service afterwards.
    pub shards: Option<usize>,
    /// A connection string is empty if none was given.
    pub add: Vec<Database>,
    pub drain: Vec<String>,
    pub rebalance: bool,
    pub isolate: Vec<String>,
    /// Where isolated keys go, if not to new shards.
    pub onto: Option<String>,
    pub split: Vec<String>,
    pub scheme: Option<String>,
    pub hash: Option<String>,
    /// In a first plan, the database stays as one of the shards.
    pub in_place: bool,
    pub scatter_queries_filtered: bool,
}

#[derive(Serialize)]
pub struct Proposal {
    pub name: String,
    pub plan: String,
    pub forecast: Forecast,
    /// What the plan marks for a person.
    pub decisions: Vec<String>,
    /// The variables that the plan brings in, by the shard whose address each is to hold.
    pub variables: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

/// A plan on its way.
struct Planner<'a> {
    start: &'a Start,
    request: &'a Request,
    roster: &'a Roster,
    weights: Weights<'a>,
    draft: Draft,
    warnings: Vec<String>,
}

pub fn propose(start: &Start, request: &Request) -> Result<Proposal> {
    let roster = &Roster::new(&start.outset, request)?;
    let draft = Draft {
        name: request.name.clone().unwrap_or_else(|| roster.move_name(start.outset.last_move.as_deref())),
        heading: format!("{} Review it, then run `reshard check` on it.", roster.purpose),
        outset: start.outset.clone(),
        to: start.outset.spec.clone(),
        table_notes: start.table_notes.clone(),
        notes: start.notes.clone(),
        scatter: None,
    };
    let weights = Weights { keys: start.keys(), fixed: Loads::new() };
    let mut planner = Planner { start, request, roster, weights, draft, warnings: start.warnings.clone() };
    planner.list_keys()?;
    let listed = planner.draft.to.pins.clone();
    planner.rehome();
    planner.isolate()?;
    planner.reshape()?;
    planner.unlist_keys(&listed);
    planner.explain();
    planner.explain_scatter();
    planner.finish()
}

impl Planner<'_> {
    /// A directory moves only the keys that it lists, so it is given all that were seen, for a while.
    fn list_keys(&mut self) -> Result<()> {
        let (spec, census) = (&mut self.draft.to, &self.start.census);
        if spec.scheme != Scheme::Directory {
            return Ok(());
        }
        for holding in &census.keys {
            let (Some(text), shard) = (holding.key().text(), self.start.shards.name(holding.shard)) else { continue };
            if !census.exact && !spec.pins.contains_key(&text) && self.roster.drain.iter().any(|it| it == shard) {
                return Err(Error::refused(format!(
                    "{shard} has keys that the directory does not list, and a sample \
                     does not find them all; raise --sample"
                )));
            }
            spec.pins.entry(text).or_insert_with(|| shard.to_owned());
        }
        Ok(())
    }

    /// Finds a shard for what has no key and must leave its own. It all goes to one, so that foreign
    /// keys among whole tables hold.
    fn rehome(&mut self) {
        let (Draft { outset, to, .. }, Roster { drain, serving, .. }) = (&mut self.draft, self.roster);
        let loads = self.weights.loads(to);
        let load = |shard: &String| loads.get(shard).copied().unwrap_or(0.0);
        let heir = serving.iter().min_by(|a, b| load(a).total_cmp(&load(b))).expect("a shard in service");
        let (tables, mut nullable) = (&mut outset.tables, false);
        for rule in tables.named.values_mut().chain(&mut tables.others) {
            match rule {
                TableRule::Home { to, .. } if drain.contains(to) => to.clone_from(heir),
                _ => {}
            }
        }
        for table in self.start.shards.tables() {
            if let Some(TableRule::Key { from, .. }) = tables.rule(&table.name) {
                nullable |= from.iter().filter_map(|name| table.column(name)).any(|column| !column.not_null);
            }
        }
        for ((table, _), load) in &self.start.census.homes {
            if let Some(TableRule::Home { to, .. }) = tables.rule(table) {
                *self.weights.fixed.entry(to.clone()).or_default() += load.bytes;
            }
        }
        let null_owner = match (&to.null_key, &to.scheme) {
            (None, Scheme::Single) if nullable && serving.len() > 1 => to.shards.first(),
            (owner, _) => owner.as_ref(),
        };
        to.null_key = null_owner.map(|owner| if drain.contains(owner) { heir } else { owner }).cloned();
        if to.scheme != Scheme::Directory {
            to.pins.retain(|_, shard| !drain.contains(shard));
        }
    }

    fn isolate(&mut self) -> Result<()> {
        let types: Vec<_> = self.start.key_types.iter().copied().filter(|&it| it != KeyType::Timestamp).collect();
        if !self.roster.isolate.is_empty() && types.len() < self.start.key_types.len() {
            return Err(Error::usage("a date or a timestamp cannot be pinned; use --split"));
        }
        let (names, placement) = placed(&self.draft.to);
        for (typed, shard) in &self.roster.isolate {
            let key = Key::guess(typed, &types).filter(|_| !typed.contains('\0'));
            let wrong = || Error::usage(format!("`{}` is no value of the shard key", printable(typed)));
            let (key, text) = key.and_then(|key| Some((key, key.text()?))).ok_or_else(wrong)?;
            let shown = printable(&text);
            if !self.start.census.keys.iter().any(|holding| holding.text.as_deref() == Some(text.as_bytes())) {
                let rows = if self.start.census.exact { "row" } else { "sampled row" };
                self.warnings.push(format!("no {rows} has the key {shown}"));
            }
            match placement.owner(key) {
                None => {
                    return Err(Error::refused(format!(
                        "the key {shown} is neither in the directory nor in the sample"
                    )));
                }
                Some(owner) if names[owner.0] == *shard => {
                    return Err(Error::refused(format!("the key {shown} is on {shard} already")));
                }
                Some(_) => self.draft.to.pins.insert(text, shard.clone()),
            };
        }
        Ok(())
    }

    fn reshape(&mut self) -> Result<()> {
        let Roster { add, drain, split, serving, .. } = self.roster;
        let mut spec = self.draft.to.clone();
        let mut change = Change { add, drain, rebalance: self.request.rebalance };
        if let Some(fresh) = self.new_scheme()? {
            spec = match reshape::as_slots(&spec).filter(|_| self.keeps_the_hash(&fresh)) {
                Some(slots) => slots,
                None => {
                    (change.add, change.drain) = (&[], &[]);
                    let fresh = Spec { pins: spec.pins, null_key: spec.null_key, ..fresh };
                    reshape::lay_out(fresh, serving, &self.weights)?
                }
            };
        }
        for (shard, new) in split {
            spec = reshape::split(&spec, shard, new, &self.weights)?;
        }
        self.draft.to = reshape::resize(&spec, &change, &self.weights)?;
        Ok(())
    }

    /// Of the keys that [`Self::list_keys`] added, those that move stay listed, on both sides.
    fn unlist_keys(&mut self, listed: &BTreeMap<String, String>) {
        let (from, to) = (&mut self.draft.outset.spec, &mut self.draft.to);
        if to.scheme == Scheme::Directory {
            let moving = listed.iter().filter(|&(key, shard)| to.pins[key] != *shard);
            from.pins.extend(moving.map(|(key, shard)| (key.clone(), shard.clone())));
            to.pins.retain(|key, _| from.pins.contains_key(key));
        }
    }

    /// The scheme to change to, with its default settings. One shard must take one up to become several.
    fn new_scheme(&self) -> Result<Option<Spec>> {
        let (Request { scheme, hash, .. }, old) = (self.request, &self.draft.to.scheme);
        let by_time = self.start.key_types.contains(&KeyType::Timestamp);
        let word = match scheme.as_deref() {
            Some(_) if *old == Scheme::Directory => {
                return Err(Error::usage(
                    "a directory does not say where its other keys are, so it cannot change scheme",
                ));
            }
            Some(word) => word,
            None if *old != Scheme::Single || self.roster.serving.len() == 1 => return Ok(None),
            None if by_time => "range",
            None => "slots",
        };
        let fresh = default_spec(word, hash.as_deref(), &self.roster.serving)?;
        let same_kind = std::mem::discriminant(old) == std::mem::discriminant(&fresh.scheme);
        if same_kind && (hash.is_none() || old.hash() == fresh.scheme.hash()) {
            return Ok(None);
        }
        let unfit = self.start.key_types.iter().find(|&&it| fresh.scheme.hash().is_some_and(|hash| !hash.takes(it)));
        match unfit.and_then(|&key_type| placed(&fresh).1.objection(key_type)) {
            Some(why) => Err(Error::usage(why)),
            None if self.start.key_types.is_empty() => Err(Error::usage("name the shard key with --key")),
            None if !self.roster.split.is_empty() && !self.keeps_the_hash(&fresh) => {
                Err(Error::usage("a new scheme deals out all keys anew, so use --add and not --split"))
            }
            None => Ok(Some(fresh)),
        }
    }

    /// Whether modulo can become these slots without moving a key.
    fn keeps_the_hash(&self, fresh: &Spec) -> bool {
        let old = &self.draft.to.scheme;
        matches!((old, &fresh.scheme), (Scheme::Modulo { .. }, Scheme::Slots { .. }))
            && (self.request.hash.is_none() || old.hash() == fresh.scheme.hash())
    }
}
