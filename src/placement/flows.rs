//! Which pairs of owners one row can have under two placements. A pair that is missed would have no
//! stream, so wherever the answer is not exact it has too many.

use super::{Homes, Key, KeyType, Placement, Rule, ShardId};
use std::collections::BTreeSet;

#[derive(Clone, Debug)]
pub struct Flows {
    shards: usize,
    /// A square, by the owner under `[from]` and then under `[to]`.
    possible: Vec<bool>,
}

impl Flows {
    /// `same_key` is false if any table changes its shard key.
    pub fn new(from: &Placement, to: &Placement, shards: usize, same_key: bool) -> Self {
        let mut flows = Self { shards, possible: vec![false; shards * shards] };
        if !same_key {
            flows.cross(&from.shards, &to.shards, |_, _| true);
            return flows;
        }
        flows.of_schemes(from, to);
        let pinned = [from, to].into_iter().flat_map(|placement| {
            KeyType::ALL.into_iter().flat_map(move |key_type| placement.pinned_keys(key_type).map(|(_, key)| key))
        });
        for key in pinned.chain([Key::Null]) {
            if let Some((from, to)) = from.owner(key).zip(to.owner(key)) {
                flows.add(Homes { from, to });
            }
        }
        flows
    }

    fn of_schemes(&mut self, from: &Placement, to: &Placement) {
        let distinct =
            |owners: &mut dyn Iterator<Item = &ShardId>| Vec::from_iter(BTreeSet::from_iter(owners.copied()));
        let indexes = match (&from.rule, &to.rule) {
            (Rule::TokenBounds(a, ours), Rule::TokenBounds(b, theirs)) if a == b => overlaps(ours, theirs),
            (Rule::TextBounds(ours, our_times), Rule::TextBounds(theirs, their_times)) => {
                let times = our_times.iter().zip(their_times).flat_map(|(ours, theirs)| overlaps(ours, theirs));
                overlaps(ours, theirs).into_iter().chain(times).collect()
            }
            // A key jumps only to a bucket that is new.
            (&Rule::Jump(a, n), &Rule::Jump(b, m)) if a == b => {
                let pairs = (0..n).flat_map(|i| (0..m).map(move |j| (i, j)));
                pairs.filter(|&(i, j)| i == j || i >= m || j >= n).collect()
            }
            // Two remainders of one token agree modulo any common divisor.
            (&Rule::Remainder(a, n), &Rule::Remainder(b, m)) if a == b => {
                let divisor = (1..=n.min(m)).rfind(|divisor| n % divisor == 0 && m % divisor == 0).unwrap_or(1);
                for residue in 0..divisor {
                    let [ours, theirs] =
                        [from, to].map(|side| distinct(&mut side.owners[residue..].iter().step_by(divisor)));
                    self.cross(&ours, &theirs, |_, _| true);
                }
                return;
            }
            (ours, theirs) => {
                let ranked = matches!((ours, theirs), (Rule::Highest(a, _), Rule::Highest(b, _)) if a == b);
                let [ours, theirs] = [from, to].map(|side| distinct(&mut side.owners.iter()));
                // Two shards that are in both draws rank the same way in each.
                let in_both = |a, b| theirs.binary_search(&a).is_ok() && ours.binary_search(&b).is_ok();
                return self.cross(&ours, &theirs, |a, b| !(ranked && in_both(a, b)));
            }
        };
        indexes.into_iter().for_each(|(i, j)| self.add(Homes { from: from.owners[i], to: to.owners[j] }));
    }

    fn cross(&mut self, sources: &[ShardId], targets: &[ShardId], possible: impl Fn(ShardId, ShardId) -> bool) {
        for &from in sources {
            targets.iter().filter(|&&to| possible(from, to)).for_each(|&to| self.add(Homes { from, to }));
        }
    }

    pub fn add(&mut self, Homes { from, to }: Homes) {
        self.possible[from.0 * self.shards + to.0] |= from != to;
    }

    pub fn has(&self, Homes { from, to }: Homes) -> bool {
        self.possible[from.0 * self.shards + to.0]
    }

    pub fn is_empty(&self) -> bool {
        !self.possible.contains(&true)
    }
}

/// The pairs of ranges that share a value, given two lists of bounds.
fn overlaps<T: Ord>(ours: &[T], theirs: &[T]) -> Vec<(usize, usize)> {
    let index = |bounds: &[T], at: &T| bounds.partition_point(|bound| bound <= at);
    ours.iter().chain(theirs).map(|at| (index(ours, at), index(theirs, at))).chain([(0, 0)]).collect()
}
