//! Slots, ranges and pins as cells that can change hands, and back.

use super::Weights;
use super::level::Cell;
use crate::placement::{Key, KeyType, Micros, Placement, Scheme, Spec, Splits, Token};
use std::collections::BTreeMap;

/// A line is cut into about this many cells at the most.
const FINEST: f64 = 16_384.0;
/// The most keys that are weighed for a pin of their own, under a scheme that is no directory.
const MOST_PINNED: usize = 1000;

/// A place on the line that slots or ranges divide.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Point {
    Start,
    Number(Token),
    Time(jiff::civil::DateTime),
    Text(String),
}

/// A placement in pieces.
pub struct Cuts<'a> {
    spec: &'a Spec,
    /// Those that `holder` counts in.
    shards: &'a [String],
    /// Where each cell begins, or the key that it is.
    starts: Vec<Point>,
    pub cells: Vec<Cell>,
    /// What each shard holds beside its cells.
    pub fixed: Vec<f64>,
    on_a_line: bool,
    key_types: Vec<KeyType>,
}

impl<'a> Cuts<'a> {
    /// Runs of slots or ranges of keys where the scheme has them, and the heaviest keys where it does not.
    /// `shards` has all of the scheme's.
    pub fn new(spec: &'a Spec, shards: &'a [String], weights: &Weights) -> Self {
        let on_a_line = matches!(spec.scheme, Scheme::Slots { .. } | Scheme::Range { .. });
        let loads = weights.loads(spec);
        let fixed = shards.iter().map(|shard| loads.get(shard).copied().unwrap_or(0.0)).collect();
        let mut cuts = Self {
            spec,
            shards,
            starts: Vec::new(),
            cells: Vec::new(),
            fixed,
            on_a_line,
            key_types: weights.key_types(),
        };
        if on_a_line {
            cuts.cut_line(weights);
        } else {
            cuts.pick_keys(weights);
        }
        cuts
    }

    fn holder(&self, name: &String) -> Option<usize> {
        self.shards.iter().position(|shard| shard == name)
    }

    fn cut_line(&mut self, weights: &Weights) {
        let (spec, timed) = (self.spec, self.key_types.contains(&KeyType::Timestamp));
        let bounds = bounds(spec, timed).into_iter();
        let bounds: Vec<_> = bounds.map(|(at, name)| (at, self.holder(name).expect("a shard of the scheme"))).collect();
        let unpinned = |key: Key| spec.pins.is_empty() || key.text().is_none_or(|text| !spec.pins.contains_key(&text));
        let points = weights.keys.iter().filter(|(key, _)| unpinned(*key));
        let mut points: Vec<_> = points.filter_map(|&(key, bytes)| Some((point(&spec.scheme, key)?, bytes))).collect();
        points.sort_by(|a, b| a.0.cmp(&b.0));
        let distinct = points.chunk_by(|a, b| a.0 == b.0).take(self.shards.len()).count();
        if let Some(even) = even_points(&spec.scheme).filter(|_| distinct < self.shards.len()) {
            // Too few keys say nothing of those to come.
            points = even;
            self.fixed.fill(0.0);
        }
        let finest = points.iter().map(|point| point.1).sum::<f64>() / FINEST * 0.999;
        let mut points = points.chunk_by(|a, b| a.0 == b.0).peekable();
        for (index, (start, holder)) in bounds.iter().enumerate() {
            let within = |same: &&[(Point, f64)]| bounds.get(index + 1).is_none_or(|(end, _)| same[0].0 < *end);
            let (mut start, mut bytes) = (start.clone(), 0.0);
            while let Some(same) = points.next_if(within) {
                let more: f64 = same.iter().map(|point| point.1).sum();
                if bytes > 0.0 && bytes + more > finest {
                    self.push(std::mem::replace(&mut start, same[0].0.clone()), *holder, std::mem::take(&mut bytes));
                }
                bytes += more;
            }
            self.push(start, *holder, bytes);
        }
    }

    fn push(&mut self, start: Point, holder: usize, bytes: f64) {
        self.starts.push(start);
        self.cells.push(Cell { holder, bytes });
        self.fixed[holder] = (self.fixed[holder] - bytes).max(0.0);
    }

    /// The heaviest come last, where they are the first to be given, so that few pins are needed.
    fn pick_keys(&mut self, weights: &Weights) {
        let (names, placement) = placed(self.spec);
        let pinned = self.spec.pins.iter().map(|(text, shard)| (text.clone(), (shard, 0.0)));
        let mut keys: BTreeMap<_, _> = pinned.collect();
        for &(key, bytes) in weights.keys.iter().filter(|(key, _)| !matches!(key, Key::Timestamp(_))) {
            if let Some((text, owner)) = key.text().zip(placement.owner(key)) {
                keys.entry(text).or_insert((&names[owner.0], 0.0)).1 += bytes;
            }
        }
        let keys = keys.into_iter().filter_map(|(text, (shard, bytes))| Some((text, self.holder(shard)?, bytes)));
        let mut keys: Vec<_> = keys.collect();
        keys.sort_by(|a, b| a.2.total_cmp(&b.2));
        let most = if self.spec.scheme == Scheme::Directory { keys.len() } else { MOST_PINNED.min(keys.len()) };
        for (text, holder, bytes) in keys.split_off(keys.len() - most) {
            self.push(Point::Text(text), holder, bytes);
        }
    }

    /// The placement with each cell at its holder. `serving` are the scheme's shards from now on.
    pub fn join(self, serving: &[String]) -> Spec {
        let mut spec = self.spec.clone();
        let mut runs: Vec<_> =
            self.starts.into_iter().zip(self.cells.iter().map(|it| &self.shards[it.holder])).collect();
        if !self.on_a_line {
            return with_pins(spec, runs, serving, &self.key_types);
        }
        runs.dedup_by_key(|run| run.1);
        if let Scheme::Slots { hash, count, .. } = spec.scheme {
            let holder =
                |slot: u32| runs[runs.partition_point(|run| run.0 <= Point::Number(slot.into())) - 1].1.as_str();
            return Spec { scheme: Scheme::slots(hash, (0..count).map(holder)), shards: serving.to_vec(), ..spec };
        }
        spec.shards = runs.iter().map(|run| run.1.clone()).collect();
        if runs.len() == 1 {
            return Spec { scheme: Scheme::Single, ..spec };
        }
        let (mut tokens, mut texts) = (Vec::new(), Vec::new());
        for (start, _) in runs {
            match start {
                Point::Start => {}
                Point::Number(token) => tokens.push(token),
                Point::Time(time) => texts.push(time.to_string().trim_end_matches("T00:00:00").to_owned()),
                Point::Text(text) => texts.push(text),
            }
        }
        let splits = if texts.is_empty() { Splits::of_tokens(&tokens) } else { Splits::Text(texts) };
        Spec { scheme: Scheme::Range { hash: spec.scheme.hash(), splits }, ..spec }
    }
}

/// The sorted names, and the placement that counts in them.
pub fn placed(spec: &Spec) -> (Vec<String>, Placement) {
    let mut names: Vec<_> = spec.names().into_iter().cloned().collect();
    names.sort();
    let placement = Placement::new(spec.clone(), &names);
    (names, placement)
}

/// A key gets no pin where the scheme has it on its holder anyway.
fn with_pins(mut spec: Spec, holders: Vec<(Point, &String)>, serving: &[String], types: &[KeyType]) -> Spec {
    if spec.scheme == Scheme::Directory {
        spec.shards = serving.to_vec();
    }
    let (names, bare) = placed(&Spec { pins: BTreeMap::new(), ..spec.clone() });
    for (start, holder) in holders {
        let Point::Text(text) = start else { continue };
        let owner = Key::guess(&text, types).and_then(|key| bare.owner(key));
        if owner.is_some_and(|owner| names[owner.0] == *holder) {
            spec.pins.remove(&text);
        } else {
            spec.pins.insert(text, holder.clone());
        }
    }
    spec
}

/// Where each shard's runs begin, ascending.
fn bounds(spec: &Spec, timed: bool) -> Vec<(Point, &String)> {
    let splits: Vec<_> = match &spec.scheme {
        Scheme::Slots { slots, .. } => {
            let runs =
                slots.iter().flat_map(|(name, runs)| runs.iter().map(move |run| (Point::Number(run.0.into()), name)));
            return Vec::from_iter(BTreeMap::from_iter(runs));
        }
        Scheme::Range { splits: Splits::Signed(at), .. } => at.iter().map(|&at| Point::Number(at.into())).collect(),
        Scheme::Range { splits: Splits::Unsigned(at), .. } => at.iter().map(|&at| Point::Number(at.into())).collect(),
        Scheme::Range { splits: Splits::Text(at), .. } => {
            let time = |text: &String| Micros::parse(text).filter(|_| timed)?.civil().map(Point::Time);
            at.iter().map(|text| time(text).unwrap_or_else(|| Point::Text(text.clone()))).collect()
        }
        _ => Vec::new(),
    };
    [Point::Start].into_iter().chain(splits).zip(&spec.shards).collect()
}

/// `None` for a key at which no split could be written.
fn point(scheme: &Scheme, key: Key) -> Option<Point> {
    Some(match (scheme, scheme.hash(), key) {
        (Scheme::Slots { count, .. }, Some(hash), _) => Point::Number(hash.token(key)?.rem_euclid((*count).into())),
        (_, Some(hash), _) => Point::Number(hash.token(key)?),
        (_, None, Key::Integer(number)) => Point::Number(number.into()),
        (_, None, Key::Timestamp(time)) => Point::Time(time.civil().filter(|time| time.year() > 0)?),
        (_, None, _) => Point::Text(key.text()?),
    })
}

/// Stand-ins for keys, where a hash spreads them evenly whatever they are.
fn even_points(scheme: &Scheme) -> Option<Vec<(Point, f64)>> {
    let end = match scheme {
        Scheme::Slots { count, .. } => Token::from(*count),
        _ => scheme.hash().map(|hash| hash.tokens()).filter(|tokens| *tokens.start() == 0)?.end() + 1,
    };
    let count = end.min(FINEST as Token);
    Some((0..count).map(|step| (Point::Number(step * end / count), 1.0)).collect())
}
