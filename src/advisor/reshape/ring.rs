//! Weights for a ring. Its points fall where they will, so weights are tried and not worked out.

use super::cuts::placed;
use super::{Weights, mean};
use crate::placement::{Scheme, Spec};
use std::collections::BTreeMap;

const TRIES: usize = 30;
/// The most keys that each try looks up.
const MOST_KEYS: usize = 50_000;
/// What moving a byte costs, where a byte off the mean costs 1.
const MOVING: f64 = 0.25;

/// By shard, its number of points.
type Points = BTreeMap<String, u32>;

fn points(spec: &Spec) -> Points {
    let Scheme::Ring { vnodes, weights, .. } = &spec.scheme else { return Points::new() };
    spec.shards.iter().map(|shard| (shard.clone(), vnodes * weights.get(shard).unwrap_or(&1))).collect()
}

/// A shard's points are the first vnodes × weight of one series, so `vnodes = 1` allows any number of
/// them and disturbs none.
fn with_points(spec: &Spec, shards: &[String], points: &Points) -> Spec {
    let Scheme::Ring { hash, vnodes, .. } = spec.scheme else { return spec.clone() };
    let vnodes = if points.values().all(|count| count % vnodes == 0) { vnodes } else { 1 };
    let weights = points.iter().map(|(shard, count)| (shard.clone(), count / vnodes)).filter(|it| it.1 != 1).collect();
    Spec { shards: shards.to_vec(), scheme: Scheme::Ring { hash, vnodes, weights }, ..spec.clone() }
}

/// The ring of these shards. A new one gets the weight that is usual there.
pub fn of_shards(spec: &Spec, shards: &[String]) -> Spec {
    let old = points(spec);
    let mut counts: Vec<_> = old.values().copied().collect();
    counts.sort_unstable();
    let usual = counts[(counts.len() - 1) / 2];
    with_points(spec, shards, &shards.iter().map(|it| (it.clone(), *old.get(it).unwrap_or(&usual))).collect())
}

/// Changes the weights of the `free` shards until each is within `tolerance` of the mean, or else as
/// near as is worth the moving. `before` is where the keys are now.
pub fn tune(spec: &Spec, before: &Spec, free: &[String], tolerance: f64, weights: &Weights) -> Spec {
    let weights = weights.thinned(MOST_KEYS);
    let (old_names, old) = placed(before);
    let owners: Vec<_> = weights.keys.iter().map(|&(key, _)| old.owner(key).map(|it| &old_names[it.0])).collect();
    // No weight brings a shard with such a key down to the mean, so the mean is that of the others.
    let giant = weights.keys.iter().map(|key| key.1).sum::<f64>() / spec.shards.len() as f64;
    let first = points(spec);
    let mut wished: BTreeMap<_, _> = first.iter().map(|(shard, &count)| (shard, f64::from(count))).collect();
    let mut best = (f64::INFINITY, spec.clone());
    for attempt in 0..TRIES {
        let points = wished.iter().map(|(&shard, count)| (shard.clone(), count.round() as u32)).collect();
        let tried = with_points(spec, &spec.shards, &points);
        let ((names, placement), mut loads, mut moved) = (placed(&tried), weights.fixed.clone(), 0.0);
        let mut ordinary = spec.shards.clone();
        for (&(key, bytes), was) in weights.keys.iter().zip(&owners) {
            let Some(owner) = placement.owner(key).map(|owner| &names[owner.0]) else { continue };
            *loads.entry(owner.clone()).or_default() += bytes;
            if bytes > giant {
                ordinary.retain(|shard| shard != owner);
            }
            moved += if *was == Some(owner) { 0.0 } else { bytes };
        }
        let (mean, load) = (mean(&loads, &ordinary), |shard: &String| loads.get(shard).copied().unwrap_or(0.0));
        if free.iter().all(|shard| (load(shard) - mean).abs() <= tolerance * mean) {
            return tried;
        }
        let cost = spec.shards.iter().map(|shard| (load(shard) - mean).abs()).sum::<f64>() + MOVING * moved;
        if cost < best.0 {
            best = (cost, tried);
        }
        if mean == 0.0 {
            break;
        }
        // Steps shorten, or a large key would go back and forth for ever.
        let step = 0.7 * (1.0 - attempt as f64 / TRIES as f64);
        for (shard, count) in wished.iter_mut().filter(|(shard, _)| free.contains(shard)) {
            let most = 4.0 * f64::from(first[*shard].max(32));
            *count = (*count * (mean / load(shard)).clamp(0.5, 2.0).powf(step)).clamp(1.0, most);
        }
    }
    best.1
}
