//! Moving single tenants between shards whose other keys are the application's own business.

use crate::support::Spread::{self, *};
use crate::support::{Notes, World};

/// The application's own sharding, which no plan describes.
const OWN: Spread = Range(&[100], &["a", "b"]);

pub fn plan(world: &World, name: &str, from: &str, to: &str) {
    let placements = format!(
        "from = {{ scheme = 'directory', pins = {{ {from} }} }}\nto = {{ scheme = 'directory', pins = {{ {to} }} }}"
    );
    world.plan(name, &format!("scatter_queries = 'filtered'\ntables.'*' = 'tenant_id'\n{placements}"));
}

pub async fn two_shards(names: &[&str]) -> (World, Notes) {
    let (world, notes) = (World::together(names).await, Notes { rows_per_tenant: 10, ..Notes::new(OWN, OWN) });
    notes.set_up(&world, "").await;
    (world, notes)
}

#[tokio::test(flavor = "multi_thread")]
async fn one_tenant_moves_under_writes() {
    let (world, notes) = two_shards(&["a", "b"]).await;
    plan(&world, "test", "a = [42]", "b = [42]");
    let mut writers = notes.writers(&world).await;
    for command in ["run --until writes-switched", "rollback", "run --until completed"] {
        world.ok(command).await;
        writers.wait_for(600).await.unwrap();
    }
    assert_eq!(notes.audit(&world, &writers.stop().await.unwrap(), Pinned(&OWN, &["42"], "b")).await.leftovers, 0);
}

#[tokio::test]
async fn nothing_else_is_touched_and_earlier_tenants_stay_refused() {
    let (world, _) = two_shards(&["a", "b"]).await;
    let others = "SELECT tenant_id, id, xmin, ctid FROM notes WHERE tenant_id NOT IN (42, 43) ORDER BY id";
    let before = [world.sql("a", others).await, world.sql("b", others).await];
    plan(&world, "wrong", "b = [42]", "a = [42]");
    world.run("run").await.exits(3).says(&["on shard a has rows with (tenant_id)=(42), which `[from]` puts on b"]);
    for (name, from, to) in [("first", "a = [42]", "b = [42]"), ("second", "a = [43]", "b = [43]")] {
        plan(&world, name, from, to);
        assert_eq!(world.ok("run --until completed").await["rows_moving"], 10);
    }
    assert_eq!([world.sql("a", others).await, world.sql("b", others).await], before);
    let insert = |tenant| format!("INSERT INTO notes (tenant_id, version, body) VALUES ({tenant}, 0, '')");
    assert_eq!(world.error("a", &insert(42)).await, "RS001 MOVED b 6");
    world.sql("a", &insert(7777)).await;
    assert_eq!(
        world.sql("a", "SELECT *, reshard.owns(1), reshard.owns(42) FROM reshard.route(1)").await,
        ["NULL|NULL|t|f"]
    );

    plan(&world, "again", "a = [42]", "b = [42]");
    world.run("run").await.exits(3).says(&["it pins the key \"42\" to b"]);
    plan(&world, "back", "b = [42]", "a = [42]");
    world.ok("run --until completed").await;
    world.sql("a", &insert(42)).await;
    assert!(world.error("a", &insert(43)).await.starts_with("RS001 MOVED b"));
}

#[tokio::test]
async fn an_empty_shard_gets_the_schema_and_an_abort_keeps_what_it_took_for_others() {
    let (world, _) = two_shards(&["a", "b", "c"]).await;
    plan(&world, "test", "a = [42]", "c = [42]");
    world.ok("run --until writes-switched").await;
    assert_eq!(world.sql("c", "SELECT DISTINCT tenant_id, count(*) OVER () FROM notes").await, ["42|10"]);
    world.sql("c", "INSERT INTO notes (tenant_id, version, body) VALUES (7777, 0, '')").await;
    world.sql("a", "UPDATE notes SET version = 1 WHERE tenant_id = 1").await;
    for command in ["verify", "rollback", "abort --yes"] {
        world.ok(command).await;
        world.sql("c", "UPDATE notes SET version = 1 WHERE tenant_id = 7777").await;
    }
    assert_eq!(world.sql("c", "SELECT tenant_id FROM notes").await, ["7777"]);
    let draw = "SELECT nextval('notes_id_seq') FROM generate_series(1, 1000)";
    let ids = [world.sql("a", draw).await, world.sql("c", draw).await].concat();
    assert_eq!(std::collections::BTreeSet::from_iter(ids).len(), 2000);
}

#[tokio::test]
async fn a_hundred_thousand_pins() {
    let world = World::together(&["a", "b"]).await;
    world
        .sql("a", "CREATE TABLE t (tenant_id bigint PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 300000, 101)")
        .await;
    let pins: Vec<_> = (1..=100_000).map(|n| n * 3).collect();
    let to = format!("{{ shards = ['a'], pins.b = {pins:?} }}");
    world
        .plan("test", &format!("scatter_queries = 'filtered'\ntables.t = 'tenant_id'\nfrom.shards = ['a']\nto = {to}"));
    world.ok("run --until completed").await;
    let remainders = "SELECT DISTINCT tenant_id % 3 FROM t ORDER BY 1";
    assert_eq!([world.sql("a", remainders).await, world.sql("b", remainders).await], [vec!["1", "2"], vec!["0"]]);
    assert_eq!(world.error("a", "INSERT INTO t VALUES (299997)").await, "RS001 MOVED b 3");
}
