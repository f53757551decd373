//! The known figures of each scheme, on 100,000 keys.

use crate::placement::{alone, topology};
use reshard::placement::{Homes, Key, Side, Topology};
use serde_json::{Value, json};

const KEYS: i64 = 100_000;

fn shards(count: usize) -> Vec<String> {
    (0..count).map(|n| format!("s{n}")).collect()
}

fn moving(topology: &Topology) -> Vec<Homes> {
    (0..KEYS).map(|key| topology.homes(Key::Integer(key)).unwrap()).filter(|homes| homes.from != homes.to).collect()
}

#[test]
fn a_fifth_shard_takes_a_fifth_of_the_keys_but_modulo_moves_four() {
    for (scheme, expected) in [("modulo", 0.8), ("ring", 0.2), ("rendezvous", 0.2), ("jump", 0.2)] {
        let [from, to] = [4, 5].map(|count| json!({ "scheme": scheme, "shards": shards(count) }));
        let share = moving(&topology(&from, &to)).len() as f64 / KEYS as f64;
        assert!((share - expected).abs() < 0.03, "{scheme} moves {share}");
    }
}

#[test]
fn removing_a_shard_from_a_ring_moves_only_its_keys() {
    let ring = |shards: Value| json!({ "scheme": "ring", "shards": shards });
    let topology = topology(&ring(json!(shards(5))), &ring(json!(["s0", "s1", "s3", "s4"])));
    let moved = moving(&topology);
    assert!(moved.len() > 15_000 && moved.iter().all(|homes| topology.name(homes.from) == "s2"));
}

#[test]
fn virtual_nodes_even_a_ring_out() {
    let [one, many] = [1, 200].map(|vnodes| {
        let (topology, mut sizes) =
            (alone(&json!({ "scheme": "ring", "vnodes": vnodes, "shards": shards(5) })), [0; 6]);
        (0..KEYS).for_each(|key| sizes[topology.placement(Side::From).owner(Key::Integer(key)).unwrap().0] += 1);
        let sizes = topology.placement(Side::From).shards().iter().map(|shard| sizes[shard.0]);
        f64::from(sizes.clone().max().unwrap()) / f64::from(sizes.min().unwrap())
    });
    assert!(one > 3.0 && many < 1.3, "largest over smallest: {one} with 1, {many} with 200");
}
