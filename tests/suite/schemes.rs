//! A live move under each scheme and hash. `shapes.rs` has more of rings, modulo and key ranges.

use crate::support::Spread::{self, *};
use crate::support::{Notes, World};

const TWO: &[&str] = &["a", "b"];
const THREE: &[&str] = &["a", "b", "c"];

async fn live(key_type: &'static str, from: Spread, to: Spread) {
    let notes = Notes { key_type, rows_per_tenant: 10, ..Notes::new(from, to) };
    let world = World::together(&notes.shards()).await;
    notes.set_up(&world, "").await;
    let mut writers = notes.writers(&world).await;
    world.ok("run --until writes-switched").await;
    writers.wait_for(400).await.unwrap();
    world.ok("complete --yes").await;
    writers.wait_for(100).await.unwrap();
    let audit = notes.audit(&world, &writers.stop().await.unwrap(), to).await;
    assert!(audit.leftovers == 0 && audit.redirected > 0, "{audit:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn slots() {
    live("text", Slots("crc16", TWO), Slots("crc16", THREE)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn rendezvous() {
    live("uuid", Rendezvous("sha256", THREE), Rendezvous("sha256", TWO)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn jump() {
    live("integer", Jump("murmur3", TWO), Jump("murmur3", THREE)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn from_modulo_to_hash_ranges() {
    live("bigint", Modulo("fnv1a", TWO), HashRange("crc32", &[1 << 30, 1 << 31], THREE)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn pins() {
    const RING: Spread = Ring("md5", TWO);
    live(
        "bigint",
        Pinned(&RING, &["1", "2", "3", "-4"], "b"),
        Pinned(&RING, &["3", "-4", "5", "6", "7", "8", "9", "10"], "c"),
    )
    .await;
}

/// The oracle is a hash-partitioned table. The writers ask `reshard.route`, and send their keys as text.
#[tokio::test(flavor = "multi_thread")]
async fn postgres() {
    let notes = Notes { rows_per_tenant: 10, ..Notes::new(One("a"), One("c")) };
    let world = World::together(THREE).await;
    notes.set_up(&world, "").await;
    world.plan("test", "tables.notes = 'tenant_id'\ntables.oracle.ignore = true\nfrom.shards = ['a']\nto = { scheme = 'modulo', shards = ['b', 'c'] }");
    let oracle = "CREATE TABLE oracle (k bigint) PARTITION BY HASH (k); CREATE TABLE b PARTITION OF oracle FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE c PARTITION OF oracle FOR VALUES WITH (MODULUS 2, REMAINDER 1); INSERT INTO oracle SELECT DISTINCT tenant_id FROM notes;
        SELECT k, tableoid::regclass FROM oracle";
    let owners = world.sql("a", oracle).await;
    let owners: std::collections::BTreeMap<_, _> = owners.iter().map(|row| row.split_once('|').unwrap()).collect();
    let mut writers = notes.writers(&world).await;
    world.ok("run --until completed").await;
    writers.wait_for(300).await.unwrap();
    let mut shards = world.shards.clone();
    shards.remove("a");
    let audit = writers.stop().await.unwrap().audit(&shards, |tenant| owners[tenant].to_owned()).await.unwrap();
    assert_eq!((audit.lost, audit.unexpected, audit.leftovers), (0, 0, 0));
    let as_text =
        "SELECT count(*) FROM oracle, reshard.route(k::text) WHERE write_shard <> oracle.tableoid::regclass::text";
    assert_eq!(world.sql("a", as_text).await, ["0"]);
}

/// The application's sessions print dates their own way. The primary key lacks the shard key, so the guard logs it.
#[tokio::test]
async fn dates_and_timestamps() {
    let world = World::together(&["old", "a", "b"]).await;
    let values = "'-infinity', '0044-03-15 BC', '2023-12-31 23:59:59.999999+00', '2024-01-01 00:00+00', '12000-01-01', 'infinity', NULL";
    let tables = ["date", "timestamp", "timestamptz"].map(|column| (format!("t_{column}"), column));
    for (table, column) in &tables {
        let fill =
            format!("INSERT INTO {table} SELECT n, k FROM unnest(ARRAY[{values}]::{column}[]) WITH ORDINALITY u(k, n)");
        world.sql("old", &format!("CREATE TABLE {table} (id int PRIMARY KEY, k {column}); {fill}")).await;
    }
    let to = "{ scheme = 'range', splits = [2024-01-01T02:00:00+02:00], shards = ['a', 'b'], null_key = 'a' }";
    world.plan("test", &format!("tables.'*' = 'k'\nfrom.shards = ['old']\nto = {to}"));
    world.ok("run --until caught-up").await;
    let own_way = "SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Kolkata';";
    for (table, _) in &tables {
        let changes = format!(
            "UPDATE {table} SET id = id + 10; UPDATE {table} SET k = '2025-02-03' WHERE id = 12; DELETE FROM {table} WHERE id = 15"
        );
        world.sql("old", &format!("{own_way} {changes}")).await;
    }
    assert!(!world.run("run --until completed").await.exits(0).stderr.contains("again"));
    for (table, _) in &tables {
        let ids = format!("SELECT id FROM {table} ORDER BY id");
        assert_eq!([world.sql("a", &ids).await, world.sql("b", &ids).await], [["11", "13", "17"], ["12", "14", "16"]]);
    }
    let late = format!("{own_way} INSERT INTO t_timestamptz VALUES (1, '2024-01-01 05:29')");
    assert_eq!(world.error("b", &late).await, "RS001 MOVED a 3");
    let routes = "SELECT (reshard.route(timestamptz '2024-01-01 05:30')).write_shard, (reshard.route(date '2023-12-31')).write_shard";
    assert_eq!(world.sql("a", &format!("{own_way} {routes}")).await, ["b|a"]);
    let as_text = "SELECT bool_and(reshard.owns(k::text)) FROM t_timestamptz";
    assert_eq!(world.sql("a", &format!("SET TimeZone = 'Asia/Kolkata'; {as_text}")).await, ["t"]);
    let router = reshard::Router::connect(&world.shards["old"]).await.unwrap();
    let (midnight, ids): (jiff::Timestamp, _) =
        ("2024-01-01T00:00Z".parse().unwrap(), "SELECT min(id) FROM t_timestamptz");
    assert_eq!(
        router
            .transaction(midnight, |client| async move { Ok(crate::support::rows(&client, ids).await?) })
            .await
            .unwrap(),
        ["12"]
    );
}

#[tokio::test]
async fn a_placement_that_cannot_mean_what_it_says_is_refused() {
    let world = World::together(&["old", "a", "b"]).await;
    world.sql("old", "CREATE TABLE t (id uuid PRIMARY KEY, day date)").await;
    for (key, settings, phrase) in [
        ("id", "pins.a = ['3F2B8C1E-7A4D-4E9B-B1C6-5D0E8F7A2C94']", "must be written \"3f2b8c1e-7a4d"),
        ("id", "pins.a = [42]", "pins \"42\", which is no value"),
        ("day", "vnodes = 1", "needs the scheme `range`"),
    ] {
        world.plan(
            "test",
            &format!(
                "tables.t = '{key}'\nfrom.shards = ['old']\nto = {{ scheme = 'ring', shards = ['a', 'b'], {settings} }}"
            ),
        );
        world.run("check").await.exits(3).says(&[phrase]);
    }
}
