//! Placements against published vectors, against PostgreSQL's own partitioning, and against their SQL twins.

use crate::support::{World, rows, seed};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use reshard::pg::sql::literal;
use reshard::placement::{Hash, Key, KeyType, Placement, Side, Topology};
use reshard::plan::Plan;
use serde_json::{Value, json};
use tokio_postgres::Client;

pub fn topology(from: &Value, to: &Value) -> Topology {
    let shards: serde_json::Map<_, _> = (0..12).map(|n| (format!("s{n}"), json!("host=h"))).collect();
    let plan = json!({ "name": "p", "shards": shards, "tables": { "*": "k" }, "from": from, "to": to });
    let parsed = Plan::parse(&toml::to_string(&plan).unwrap(), "plan.toml", &|_| None);
    parsed.unwrap_or_else(|error| panic!("{error}")).topology
}

/// With a `[to]` that it has nothing in common with.
pub fn alone(placement: &Value) -> Topology {
    topology(placement, &json!({ "shards": ["s11"] }))
}

fn key(key_type: KeyType, text: &str) -> Key<'_> {
    Key::from_text(key_type, Some(text.as_bytes())).unwrap()
}

fn random_key(random: &mut SmallRng, key_type: KeyType) -> String {
    match key_type {
        KeyType::Integer => (random.random::<i64>() >> random.random_range(0..64)).to_string(),
        KeyType::Uuid => uuid::Uuid::from_u128(random.random()).to_string(),
        KeyType::Text => {
            let length = random.random_range(0..40) >> random.random_range(0..4);
            let letter = |_| [random.random_range('\u{1}'..'\u{200}'), 'a', '{', '}', '$'][random.random_range(0..5)];
            (0..length).map(letter).collect()
        }
        KeyType::Timestamp => format!("202{}-0{}-01 00:00:00", random.random_range(0..9), random.random_range(1..9)),
    }
}

/// Of any scheme that takes the type, with pins from among `keys`.
fn random_placement(random: &mut SmallRng, key_type: KeyType, keys: &[String], hashes: &[(&str, Hash)]) -> Value {
    let mut shards: Vec<_> = (0..7).map(|n| format!("s{n}")).collect();
    if random.random() {
        shards.shuffle(random);
    }
    shards.truncate(random.random_range(1..7));
    let hashes: Vec<_> = hashes.iter().filter(|(_, hash)| hash.takes(key_type)).collect();
    let (name, hash) = hashes.choose(random).map_or(("", Hash::Identity), |&&named| named);
    let mut splits: Vec<_> = keys.sample(random, shards.len() - 1).collect();
    splits.sort();
    splits.dedup();
    let mut tokens: Vec<_> = splits.iter().filter_map(|split| hash.token(key(key_type, split))).collect();
    tokens.sort();
    tokens.dedup();
    let mut placement = match (random.random_range(0..7), hash) {
        _ if key_type == KeyType::Timestamp => json!({ "scheme": "range", "splits": splits }),
        (0, _) if key_type != KeyType::Integer => json!({ "scheme": "range", "splits": splits }),
        (0 | 1, _) => {
            json!({ "scheme": "range", "hash": name, "splits": Vec::from_iter(tokens.iter().map(i128::to_string)) })
        }
        (2, _) => json!({ "scheme": "slots", "hash": name, "count": random.random_range(1..200) }),
        (3, _) => json!({ "scheme": "jump", "hash": name }),
        (4, _) | (_, Hash::Identity) => json!({ "scheme": "modulo", "hash": name }),
        (5, _) => json!({ "scheme": "rendezvous", "hash": name }),
        _ => {
            json!({ "scheme": "ring", "hash": name, "vnodes": random.random_range(1..9), "weights": { &shards[0]: 3 } })
        }
    };
    shards.truncate(placement["splits"].as_array().map_or(7, |splits| splits.len() + 1));
    placement["shards"] = json!(shards);
    if random.random() && key_type != KeyType::Timestamp {
        placement["pins"] =
            json!({ format!("s{}", random.random_range(0..9)): keys.sample(random, 5).collect::<Vec<_>>() });
    }
    if random.random() {
        placement["null_key"] = json!("s2");
    }
    placement
}

/// Both expressions give what Rust does, for these keys and for NULL.
async fn twins_agree(client: &Client, placement: &Placement, key_type: KeyType, keys: &[String]) {
    let listed: String = keys.iter().map(|key| literal(key) + ", ").collect();
    let shard = placement.shards()[0];
    let query = format!(
        "{} SELECT {}, {} FROM unnest(ARRAY[{listed} NULL]::{}[]) key",
        placement.helpers_sql(),
        placement.owner_sql("key", key_type),
        placement.holds_sql(shard, "key", key_type, None),
        key_type.sql()
    );
    let owners = keys.iter().map(|text| key(key_type, text)).chain([Key::Null]).map(|key| placement.owner(key));
    let in_rust =
        owners.map(|owner| owner.map_or("NULL|0".into(), |owner| format!("{}|{}", owner.0, u8::from(owner == shard))));
    assert_eq!(rows(client, &query).await.unwrap(), in_rust.collect::<Vec<_>>(), "{:?} {key_type:?}", placement.spec());
}

async fn server() -> (World, Client) {
    let world = World::together(&["a"]).await;
    let client = world.client("a").await;
    client.batch_execute("CREATE SCHEMA reshard; SET jit = off").await.unwrap();
    (world, client)
}

#[tokio::test]
async fn rust_and_sql_both_give_the_owners_of_the_vectors() {
    let (_world, client) = server().await;
    let vectors: Vec<Value> = serde_json::from_str(include_str!("../data/placement-vectors.json")).unwrap();
    assert_eq!(vectors.len(), 60);
    for vector in &vectors {
        let (topology, key_type) =
            (alone(&vector["placement"]), KeyType::of(vector["type"].as_str().unwrap()).unwrap());
        let (placement, mut keys) = (topology.placement(Side::From), Vec::new());
        for pair in vector["owners"].as_array().unwrap() {
            let text = pair[0].as_str().map_or_else(|| pair[0].to_string(), str::to_owned);
            let owner = placement.owner(key(key_type, &text)).unwrap();
            assert_eq!(topology.name(owner), pair[1], "{text} under {}", vector["placement"]);
            keys.push(text);
        }
        twins_agree(&client, placement, key_type, &keys).await;
    }
}

#[tokio::test]
async fn random_placements_agree_with_their_twins() {
    let ((_world, client), mut random) = (server().await, SmallRng::seed_from_u64(seed()));
    for key_type in KeyType::ALL.into_iter().cycle().take(600) {
        let keys: Vec<_> = (0..100).map(|_| random_key(&mut random, key_type)).collect();
        let topology = alone(&random_placement(&mut random, key_type, &keys, &Hash::NAMED));
        twins_agree(&client, topology.placement(Side::From), key_type, &keys).await;
    }
}

#[tokio::test]
async fn postgres_puts_a_key_where_a_hash_partitioned_table_does() {
    let ((_world, client), mut random) = (server().await, SmallRng::seed_from_u64(seed()));
    let names: Vec<_> = (0..7).map(|n| format!("s{n}")).collect();
    let topology = alone(&json!({ "scheme": "modulo", "shards": names }));
    for (column, limit) in [
        ("smallint", 1 << 15),
        ("integer", 1 << 31),
        ("bigint", i64::MAX),
        ("uuid", 0),
        ("text", 0),
        ("character varying", 0),
    ] {
        let key_type = KeyType::of(column).unwrap();
        let narrowed =
            |text: String| text.parse::<i64>().ok().filter(|_| limit > 0).map_or(text, |n| (n % limit).to_string());
        let keys: Vec<_> = (0..2000).map(|_| literal(&narrowed(random_key(&mut random, key_type)))).collect();
        let partitions: String = (0..7)
            .map(|n| format!("CREATE TABLE s{n} PARTITION OF t FOR VALUES WITH (MODULUS 7, REMAINDER {n});"))
            .collect();
        let fill = format!("INSERT INTO t SELECT unnest(ARRAY[{}]::{column}[])", keys.join(", "));
        let create =
            format!("DROP TABLE IF EXISTS t; CREATE TABLE t (k {column}) PARTITION BY HASH (k); {partitions} {fill}");
        client.batch_execute(&create).await.unwrap();
        for row in client.query("SELECT k::text, tableoid::regclass::text FROM t", &[]).await.unwrap() {
            let owner = topology.placement(Side::From).owner(key(key_type, row.get(0))).unwrap();
            assert_eq!(topology.name(owner), row.get::<_, &str>(1), "{column} {:?}", row.get::<_, &str>(0));
        }
    }
}

/// A flow that the topology left out would have no stream, and its rows would be lost.
#[test]
fn every_key_that_moves_has_a_flow() {
    let mut random = SmallRng::seed_from_u64(seed());
    for key_type in KeyType::ALL.into_iter().cycle().take(2000) {
        let keys: Vec<_> = (0..100).map(|_| random_key(&mut random, key_type)).collect();
        // Flows are worked out most finely between placements that share a hash.
        let hashes: Vec<_> = [("fnv1a", Hash::Fnv1a), ("crc16", Hash::Crc16)][..random.random_range(1..3)].to_vec();
        let [from, mut to] = [(); 2].map(|()| random_placement(&mut random, key_type, &keys, &hashes));
        let from = Value::Object(
            from.as_object().unwrap().clone().into_iter().chain([("null_key".into(), json!("s2"))]).collect(),
        );
        to["null_key"] = json!("s9");
        let topology = topology(&from, &to);
        for key in keys.iter().map(|text| key(key_type, text)).chain([Key::Null]) {
            let homes = topology.homes(key).unwrap();
            let flows = topology.targets(Side::From, homes.from).contains(&homes.to)
                && topology.targets(Side::To, homes.to).contains(&homes.from);
            assert!(homes.from == homes.to || flows, "{key:?} from {from} to {to}");
        }
    }
}

#[test]
fn adding_a_shard_makes_flows_only_to_it() {
    for scheme in ["ring", "rendezvous", "jump"] {
        let [from, to] = [3, 4].map(|count| json!({ "scheme": scheme, "shards": (["s0", "s1", "s2", "s3"][..count]) }));
        let topology = topology(&from, &to);
        assert_eq!(topology.receivers(Side::From), topology.id("s3").into_iter().collect(), "{scheme}");
    }
}
