//! Placements against published vectors, and against their SQL twins.

use crate::support::{World, rows, seed};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use reshard::error::Kind;
use reshard::pg::sql::literal;
use reshard::placement::{Key, KeyType, Side, Topology};
use reshard::plan::Plan;
use serde_json::{Value, json};

/// `None` for a placement that is refused as not supported yet.
fn topology(from: &Value, to: &Value) -> Option<Topology> {
    let shards: serde_json::Map<_, _> = (0..10).map(|n| (format!("s{n}"), json!("host=h"))).collect();
    let plan = json!({ "name": "p", "shards": shards, "tables": { "*": "k" }, "from": from, "to": to });
    match Plan::parse(&toml::to_string(&plan).unwrap(), "plan.toml", &|_| None) {
        Ok(plan) => Some(plan.topology),
        Err(error) if error.kind == Kind::Refused => None,
        Err(error) => panic!("{error}"),
    }
}

fn key(key_type: KeyType, text: &str) -> Key<'_> {
    Key::from_text(key_type, Some(text.as_bytes())).unwrap()
}

#[tokio::test]
async fn rust_and_sql_both_give_the_owners_of_the_vectors() {
    let world = World::together(&["a"]).await;
    let (client, mut random) = (world.client("a").await, SmallRng::seed_from_u64(seed()));
    let mut vectors: Vec<Value> = serde_json::from_str(include_str!("../data/placement-vectors.json")).unwrap();
    let high = json!({ "scheme": "range", "hash": "sha256", "splits": [0, "9223372036854775808", "18446744073709551615"], "shards": ["s0", "s1", "s2", "s3"] });
    vectors.push(json!({ "placement": high, "type": "bigint", "owners": [] }));
    let mut supported = 0;
    for vector in &vectors {
        let Some(topology) = topology(&vector["placement"], &json!({ "shards": ["s8"] })) else { continue };
        let (placement, key_type) =
            (topology.placement(Side::From), KeyType::of(vector["type"].as_str().unwrap()).unwrap());
        let mut keys = Vec::new();
        for pair in vector["owners"].as_array().unwrap() {
            let text = pair[0].as_str().map_or_else(|| pair[0].to_string(), str::to_owned);
            assert_eq!(
                topology.name(placement.owner(key(key_type, &text)).unwrap()),
                pair[1],
                "{text} under {}",
                vector["placement"]
            );
            keys.push(text);
        }
        keys.extend((0..500).map(|_| match key_type {
            KeyType::Integer => (random.random::<i64>() >> random.random_range(0..64)).to_string(),
            KeyType::Uuid => uuid::Uuid::from_u128(random.random()).to_string(),
            KeyType::Text => (0..random.random_range(0..4)).map(|_| random.random_range('\u{1}'..'\u{200}')).collect(),
        }));
        let listed = keys.iter().map(|key| literal(key)).collect::<Vec<_>>().join(", ");
        let query = format!(
            "SELECT {} FROM unnest(ARRAY[{listed}]::{}[]::text[]) key",
            placement.owner_sql("key"),
            key_type.sql()
        );
        let in_rust: Vec<_> =
            keys.iter().map(|text| placement.owner(key(key_type, text)).unwrap().0.to_string()).collect();
        assert_eq!(rows(&client, &query).await.unwrap(), in_rust, "{}", vector["placement"]);
        supported += 1;
    }
    assert_eq!(supported, 24);
}

/// A flow that the topology left out would have no stream, and its rows would be lost.
#[test]
fn every_key_that_moves_has_a_flow() {
    let mut random = SmallRng::seed_from_u64(seed());
    let mut placement = || {
        let first = random.random_range(0..3);
        let shards: Vec<_> = (first..first + random.random_range(2..6)).map(|n| format!("s{n}")).collect();
        let hash = ["md5", "sha256"][random.random_range(0..2)];
        let splits: Vec<_> = (1..shards.len() as i64).map(|n| n * 100 + random.random_range(0..3)).collect();
        match random.random_range(0..3) {
            0 => {
                json!({ "scheme": "ring", "hash": hash, "vnodes": random.random_range(1..4), "shards": shards, "null_key": "s0" })
            }
            1 => json!({ "scheme": "modulo", "hash": hash, "shards": shards, "null_key": "s1" }),
            _ => json!({ "scheme": "range", "splits": splits, "shards": shards, "null_key": "s2" }),
        }
    };
    for _ in 0..300 {
        let (from, mut to) = (placement(), placement());
        to["null_key"] = json!("s9");
        let topology = topology(&from, &to).unwrap();
        for homes in (0..700)
            .map(Key::Integer)
            .chain([Key::Null])
            .map(|key| topology.homes(key).unwrap())
            .filter(|homes| homes.from != homes.to)
        {
            assert!(topology.targets(Side::From, homes.from).contains(&homes.to), "{from} to {to}");
            assert!(topology.targets(Side::To, homes.to).contains(&homes.from), "{from} to {to}");
        }
    }
}

#[test]
fn adding_a_shard_to_a_ring_makes_flows_only_to_it() {
    let ring = |shards| json!({ "scheme": "ring", "shards": shards });
    let topology = topology(&ring(json!(["s0", "s1", "s2"])), &ring(json!(["s0", "s1", "s2", "s3"]))).unwrap();
    assert_eq!(topology.receivers(Side::From), topology.id("s3").into_iter().collect());
}
