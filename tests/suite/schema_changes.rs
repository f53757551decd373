//! Deploys during a move.

use crate::support::Spread::*;
use crate::support::{Case, Notes, World, contents, finish, until};

async fn blocked_by(world: &World, phrase: &str) {
    until(phrase, async || {
        world.ok("status").await["blocked_reason"].as_str().is_some_and(|reason| reason.contains(phrase))
    })
    .await;
}

async fn unblocked(world: &World) {
    until("the move goes on by itself", async || {
        let status = world.ok("status").await;
        status["blocked_reason"].is_null() && status["verified_at"].is_string()
    })
    .await;
}

/// A rewrite needs no one's help. A new column, index or table waits for the other shards.
#[tokio::test]
async fn ddl_during_move() {
    let setup = "CREATE TABLE w(t int PRIMARY KEY, n int); INSERT INTO w VALUES (1,1), (200,2); CREATE TABLE calm(t int PRIMARY KEY); INSERT INTO calm VALUES (200)";
    Case { setup, live: &["ALTER TABLE w ALTER n TYPE int USING n*100"], ..Case::default() }.everywhere().await;

    let mut world = World::together(&["probe"]).await;
    for (owner, other, phase, switch) in
        [("a", "b", "verified", "switch writes"), ("b", "a", "writes-switched", "rollback")]
    {
        world.renew(&["a", "b"]).await;
        world.sql("a", setup).await;
        world.plan("test", "from.shards = ['a']\nto.shards = ['b']");
        let _driver = world.driver().await;
        world.ok(&format!("run --until {phase}")).await;
        let untouched = world.sql(other, "SELECT xmin, ctid FROM calm").await;
        for (change, then, remedy) in [
            ("ALTER TABLE w ADD z float8 DEFAULT random()", "", "table w on shard {} is not as on"),
            (
                "CREATE TABLE late(t serial PRIMARY KEY)",
                "INSERT INTO late DEFAULT VALUES",
                "table late on shard {} is not as on",
            ),
            ("CREATE UNIQUE INDEX fresh ON w (n)", "", "it lacks the index fresh"),
            ("ALTER TABLE w RENAME n TO m", "UPDATE w SET m = m + 1", "it lacks the column m"),
            ("ALTER TABLE w ALTER m TYPE text", "UPDATE w SET m = m || 'x'", "column m is integer, not text"),
            (
                "ALTER TABLE late RENAME TO later",
                "INSERT INTO later DEFAULT VALUES",
                "table late is on shard {} and not on",
            ),
            ("DROP TABLE later", "", "table later is on shard {} and not on"),
        ] {
            world.sql(owner, &format!("{change}; {then}")).await;
            blocked_by(&world, &remedy.replace("{}", other)).await;
            assert_eq!(world.ok("status").await["rollback_available"], false);
            world.run(switch).await.exits(5);
            world.sql(other, change).await;
            unblocked(&world).await;
            assert_eq!(contents(&world, other, "true").await, contents(&world, owner, "true").await, "{change}");
        }
        assert_eq!(world.sql(other, "SELECT xmin, ctid FROM calm").await, untouched);
        world.ok(switch).await;
        assert!(world.error(owner, "UPDATE w SET z = 1").await.starts_with("RS001"));
    }
}

/// The migration reaches the shards one at a time, in either order, in every phase.
#[tokio::test(flavor = "multi_thread")]
async fn deploys_under_live_writes_lose_nothing() {
    let notes = Notes::new(Modulo("identity", &["a", "b"]), Modulo("identity", &["a", "b", "c"]));
    let world = World::together(&notes.shards()).await;
    notes.set_up(&world, "throttle.copy = '1MB/s'").await;
    let mut writers = notes.writers(&world).await;
    let driver = world.driver().await;
    world
        .until("c", "SELECT EXISTS (SELECT FROM pg_stat_progress_copy WHERE type = 'PIPE' AND command = 'COPY FROM')")
        .await;
    for (change, shards, then) in [
        ("ADD extra int NOT NULL DEFAULT 7", ["a", "b", "c"], "run --until verified"),
        ("ALTER extra TYPE bigint", ["c", "b", "a"], "switch writes"),
        ("DROP extra", ["b", "c", "a"], "rollback"),
    ] {
        for shard in shards {
            world.sql(shard, &format!("ALTER TABLE notes {change}")).await;
            writers.wait_for(100).await.unwrap();
        }
        let record = writers.stop().await.unwrap();
        world.ok(then).await;
        notes.audit(&world, &record, if then == "switch writes" { notes.to } else { notes.from }).await;
        writers.resume();
    }
    drop(driver);
}

#[tokio::test]
async fn a_vacuum_full_costs_no_copy_and_a_new_table_can_get_its_line() {
    let world = World::together(&["a", "b"]).await;
    world.sql("a", "CREATE TABLE ev (t int PRIMARY KEY); INSERT INTO ev VALUES (200)").await;
    let plan = "scatter_queries = 'filtered'\nfrom.shards = ['a']\nto = { scheme = 'range', splits = [100], shards = ['a', 'b'] }\ntables.ev = 't'";
    world.plan("test", plan);
    world.ok("run --until verified").await;
    let untouched = world.sql("b", "SELECT xmin FROM ev").await;
    world.sql("a", "VACUUM FULL ev").await;
    for shard in ["a", "b"] {
        world
            .sql(shard, "CREATE TABLE color (c text PRIMARY KEY); INSERT INTO color VALUES (current_database())")
            .await;
    }
    world.run("switch writes").await.exits(5).says(&["table color is not in `[tables]`"]);
    world.plan("test", &format!("{plan}\ntables.color.reference = true"));
    finish(world.spawn("switch writes")).await.exits(0);
    assert_eq!(world.sql("b", "TABLE color").await, ["a"]);
    assert_eq!(world.sql("b", "SELECT xmin FROM ev").await, untouched);
    world.plan("test", &format!("{plan}\ntables.color.ignore = true"));
    world.run("status").await.exits(3).says(&["`tables` has changed"]);
}

#[tokio::test]
async fn a_move_can_complete_without_its_reverse_stream() {
    let world = World::together(&["a", "b"]).await;
    world.sql("a", "CREATE TABLE ev (id int PRIMARY KEY); CREATE TABLE gone (id int)").await;
    world.plan("test", "from.shards = ['a']\nto.shards = ['b']");
    world.ok("run --until writes-switched").await;
    world.sql("b", "DROP TABLE gone; ALTER TABLE ev ADD v int; INSERT INTO ev VALUES (1, 1)").await;
    world.run("complete --yes").await.exits(5).says(&["it lacks the column v", "complete --force"]);
    world.ok("complete --yes --force").await;
    world.assert_no_streams().await;
}
