//! From one placement to the next, given what each key weighs. No I/O.

mod cuts;
mod level;
mod ring;
#[cfg(test)]
mod tests;

pub use cuts::placed;

use crate::error::{Error, Result};
use crate::placement::{Key, KeyType, Scheme, Spec};
use cuts::Cuts;
use level::Role;
use std::collections::{BTreeMap, BTreeSet};

/// Of the mean shard. Rebalancing is not worth a move unless it takes this much off some shard.
const WORTHWHILE: f64 = 0.05;
/// How far from the mean a new shard of a ring may be and keep the usual weight.
const NEW_ON_A_RING: f64 = 0.15;
/// For each remainder, when modulo becomes slots.
const SLOTS_A_REMAINDER: usize = 64;

pub type Loads = BTreeMap<String, f64>;

/// In bytes.
#[derive(Clone, Default)]
pub struct Weights<'a> {
    pub keys: Vec<(Key<'a>, f64)>,
    /// What shards hold that has no key.
    pub fixed: Loads,
}

#[derive(Default)]
pub struct Change<'a> {
    pub add: &'a [String],
    /// These have no pins left, unless in a directory, and none is the `null_key`.
    pub drain: &'a [String],
    pub rebalance: bool,
}

impl Weights<'_> {
    pub fn loads(&self, spec: &Spec) -> Loads {
        let (names, placement) = placed(spec);
        let mut loads: Vec<_> = names.iter().map(|name| self.fixed.get(name).copied().unwrap_or(0.0)).collect();
        for &(key, bytes) in &self.keys {
            placement.owner(key).into_iter().for_each(|owner| loads[owner.0] += bytes);
        }
        names.into_iter().zip(loads).collect()
    }

    pub fn key_types(&self) -> Vec<KeyType> {
        KeyType::ALL.into_iter().filter(|&it| self.keys.iter().any(|key| key.0.key_type() == Some(it))).collect()
    }

    /// The heavy keys, and of the light ones so many that each stands for an equal share.
    pub fn thinned(&self, most: usize) -> Self {
        if self.keys.len() <= most {
            return self.clone();
        }
        let (step, mut gathered) = (self.keys.iter().map(|key| key.1).sum::<f64>() / most as f64, 0.0);
        let keys = self.keys.iter().filter_map(|&(key, bytes)| {
            if bytes >= step {
                return Some((key, bytes));
            }
            gathered += bytes;
            let chosen = gathered >= step;
            gathered -= if chosen { step } else { 0.0 };
            chosen.then_some((key, step))
        });
        Self { keys: keys.collect(), fixed: self.fixed.clone() }
    }
}

/// The shards of the scheme itself, each once.
pub fn members(spec: &Spec) -> Vec<String> {
    let mut seen = BTreeSet::new();
    spec.shards.iter().filter(|&shard| seen.insert(shard)).cloned().collect()
}

fn mean(loads: &Loads, shards: &[String]) -> f64 {
    shards.iter().filter_map(|shard| loads.get(shard)).sum::<f64>() / shards.len().max(1) as f64
}

/// The largest of the scheme's shards over their mean.
pub fn skew(spec: &Spec, weights: &Weights) -> f64 {
    let (loads, shards) = (weights.loads(spec), members(spec));
    super::share(shards.iter().map(|shard| loads[shard]).fold(0.0, f64::max), mean(&loads, &shards)).max(1.0)
}

/// Fits a scheme with its default settings to the data. A range has no splits yet.
pub fn lay_out(spec: Spec, shards: &[String], weights: &Weights) -> Result<Spec> {
    match spec.scheme {
        Scheme::Range { hash, .. } => {
            if hash.is_none() && !matches!(weights.key_types()[..], [] | [_] | [KeyType::Uuid, KeyType::Text]) {
                return Err(Error::usage("the tables' keys are of types that have no order in common; use a hash"));
            }
            let mut cuts = Cuts::new(&spec, shards, weights);
            let fixed: Vec<_> = cuts.fixed.iter().copied().enumerate().collect();
            level::deal(&mut Vec::from_iter(&mut cuts.cells), &fixed);
            all_serve(cuts.join(shards), shards)
        }
        Scheme::Slots { .. } | Scheme::Ring { .. } => Ok(evened(spec.clone(), &spec, false, weights)),
        _ => Ok(spec),
    }
}

/// Slots that give every key the owner that modulo does. `None` for any other scheme.
pub fn as_slots(spec: &Spec) -> Option<Spec> {
    let Scheme::Modulo { hash } = spec.scheme else { return None };
    let rounds = ((hash.tokens().end() + 1).min(1 << 20) as usize / spec.shards.len()).min(SLOTS_A_REMAINDER);
    let holders = spec.shards.iter().map(String::as_str).cycle().take(rounds * spec.shards.len());
    Some(Spec { scheme: Scheme::slots(hash, holders), shards: members(spec), ..spec.clone() })
}

/// Some shard must stay or be added.
pub fn resize(spec: &Spec, change: &Change, weights: &Weights) -> Result<Spec> {
    let old = members(spec);
    let drain: Vec<_> = change.drain.iter().filter(|shard| old.contains(shard)).cloned().collect();
    let staying = old.iter().filter(|shard| !drain.contains(shard));
    let serving: Vec<_> = staying.chain(change.add).cloned().collect();
    let resized = match spec.scheme {
        _ if drain.is_empty() && change.add.is_empty() => spec.clone(),
        Scheme::Slots { .. } | Scheme::Range { .. } | Scheme::Directory => {
            let shards = [&old, change.add].concat();
            let role = |shard: &String| match shard {
                _ if drain.contains(shard) => Role::Leaves,
                _ if change.rebalance || change.add.contains(shard) => Role::Both,
                _ if drain.len() > change.add.len() => Role::Takes,
                _ => Role::Gives,
            };
            let mut cuts = Cuts::new(spec, &shards, weights);
            if drain.len() == change.add.len() {
                for cell in &mut cuts.cells {
                    let replaced = drain.iter().position(|shard| *shard == shards[cell.holder]);
                    cell.holder = replaced.map_or(cell.holder, |at| old.len() + at);
                }
            } else {
                level::level(&mut cuts.cells, &cuts.fixed, &Vec::from_iter(shards.iter().map(role)));
            }
            all_serve(cuts.join(&serving), change.add)?
        }
        Scheme::Ring { .. } => ring::tune(&ring::of_shards(spec, &serving), spec, change.add, NEW_ON_A_RING, weights),
        Scheme::Rendezvous { .. } | Scheme::Single => Spec { shards: serving, ..spec.clone() },
        Scheme::Modulo { .. } | Scheme::Jump { .. } => {
            Spec { shards: renumbered(&spec.shards, change.add, &drain), ..spec.clone() }
        }
    };
    Ok(if change.rebalance { evened(resized, spec, true, weights) } else { resized })
}

/// Keeps as many shards in their places as it can: a place that falls vacant goes to a new shard, or
/// else to the last.
fn renumbered(shards: &[String], add: &[String], drain: &[String]) -> Vec<String> {
    let heir = |shard: &String| drain.iter().position(|it| it == shard).and_then(|at| add.get(at));
    let replaced = shards.iter().map(|shard| heir(shard).unwrap_or(shard));
    let mut shards: Vec<_> = replaced.chain(add.iter().skip(drain.len())).cloned().collect();
    while let Some(vacant) = shards.iter().rposition(|shard| drain.contains(shard)) {
        shards.swap_remove(vacant);
    }
    shards
}

/// With each lever of the scheme in turn, where that is worthwhile. `before` is where the keys are now.
fn evened(mut spec: Spec, before: &Spec, may_pin: bool, weights: &Weights) -> Spec {
    let shards = members(&spec);
    let better = |old: Spec, new: Spec| {
        let (was, now) = (weights.loads(&old), weights.loads(&new));
        let eased = |shard| now.get(shard).is_some_and(|now| was[shard] - now > WORTHWHILE * mean(&was, &shards));
        if shards.iter().any(eased) { new } else { old }
    };
    if let Scheme::Ring { .. } = spec.scheme {
        let tuned = ring::tune(&spec, before, &shards, WORTHWHILE / 2.0, weights);
        spec = better(spec, tuned);
    }
    if !may_pin && !matches!(spec.scheme, Scheme::Slots { .. }) {
        return spec;
    }
    let mut cuts = Cuts::new(&spec, &shards, weights);
    level::level(&mut cuts.cells, &cuts.fixed, &vec![Role::Both; shards.len()]);
    let levelled = cuts.join(&shards);
    better(spec, levelled)
}

/// Gives the upper half of a shard's data to a new one, and moves nothing else.
pub fn split(spec: &Spec, shard: &String, new: &String, weights: &Weights) -> Result<Spec> {
    let shards = [members(spec), vec![new.clone()]].concat();
    let Some(old) = shards.iter().position(|member| member == shard) else {
        return Err(Error::usage(format!("{shard} holds only pinned keys; move some of them with --isolate")));
    };
    match spec.scheme {
        Scheme::Slots { .. } | Scheme::Range { .. } | Scheme::Directory => {
            let mut cuts = Cuts::new(spec, &shards, weights);
            let mut cells: Vec<_> = cuts.cells.iter_mut().filter(|cell| cell.holder == old).collect();
            level::deal(&mut cells, &[(old, 0.0), (shards.len() - 1, 0.0)]);
            if cells.iter().filter(|cell| cell.bytes > 0.0).count() < 2 {
                return Err(Error::refused(format!("{shard} has too few keys to split: a key is never divided")));
            }
            Ok(cuts.join(&shards))
        }
        // Twice as many remainders halve each of the old ones.
        Scheme::Modulo { .. } => {
            let upper = spec.shards.iter().map(|member| if member == shard { new } else { member });
            Ok(Spec { shards: spec.shards.iter().chain(upper).cloned().collect(), ..spec.clone() })
        }
        _ => Err(Error::usage(format!(
            "under this scheme a new shard takes keys from every other, so {shard} cannot be split by itself. \
             Use --add, --rebalance or --isolate, or change to --scheme slots or --scheme range"
        ))),
    }
}

/// A range or a directory has no way to name a shard that gets no keys.
fn all_serve(spec: Spec, new: &[String]) -> Result<Spec> {
    let holds = |shard: &String| match spec.scheme {
        Scheme::Directory => spec.pins.values().any(|holder| holder == shard),
        _ => spec.shards.contains(shard),
    };
    match new.iter().find(|shard| !holds(shard)) {
        Some(idle) => Err(Error::refused(format!(
            "the data has too few keys to give {idle} any. Use fewer shards, another key, or --scheme slots"
        ))),
        None => Ok(spec),
    }
}
