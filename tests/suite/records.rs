//! A record that knows less than the shards do: after a failover, or after `abort --force` did without it.

use crate::matrix::can_step;
use crate::recovery::{MOVE, two_servers};
use crate::support::{Standby, Stepped, World};
use std::collections::BTreeSet;

/// The control database has the first server to itself.
async fn world(schema: &str) -> World {
    let mut world = World::with_own_server("control", &["old", "new", "control"]).await;
    world.sql("old", schema).await;
    world.variables = vec![("CONTROL", world.shards["control"].clone())];
    world.plan("test", &format!("control = '${{CONTROL}}'\n{MOVE}"));
    world
}

fn fail_over(world: &mut World, standby: Standby) {
    standby.replace(world, 0, "control");
    world.variables = vec![("CONTROL", world.shards["control"].clone())];
}

/// The target holds the control database, and its standby has never heard of the switch.
#[tokio::test]
async fn it_cannot_undo_a_switch() {
    let mut world = two_servers().await;
    world.ok("switch reads").await;
    let standby = Standby::of(&world.servers[1]);
    standby.stop();
    world.ok("switch writes").await;
    standby.replace(&mut world, 1, "new");
    world.plan("test", MOVE);
    world.run("run --until verified").await.exits(5).says(&["there is no rollback"]);
    assert_eq!(world.ok("status").await["phase"], "writes-switched");
    world.sql("new", "INSERT INTO ev VALUES (2)").await;
    assert!(world.error("old", "INSERT INTO ev VALUES (3)").await.starts_with("RS001 MOVED new"));
}

#[tokio::test]
async fn nor_can_one_from_the_very_start() {
    if !can_step() {
        return;
    }
    let mut world = world("CREATE TABLE ev (id int PRIMARY KEY)").await;
    let mut first = Stepped::spawn(&world, "run", &BTreeSet::new()).await;
    first.run_to("prepare: published").await;
    first.kill().await;
    let standby = Standby::of(&world.servers[0]);
    standby.stop();
    world.ok("run --until writes-switched").await;
    world.sql("new", "INSERT INTO ev VALUES (1)").await;
    fail_over(&mut world, standby);
    world.run("abort --yes").await.exits(3).says(&["`[to]` owns writes"]);
    assert_eq!(world.ok("run --until verified").await["phase"], "writes-switched");
    assert_eq!(world.sql("old", "TABLE ev").await, ["1"]);
}

#[tokio::test]
async fn it_cannot_forget_a_table() {
    let mut world = world("CREATE TABLE ev (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF ev FOR VALUES FROM (0) TO (9)").await;
    world.ok("run --until verified").await;
    let standby = Standby::of(&world.servers[0]);
    standby.stop();
    world.sql("old", "CREATE TABLE high PARTITION OF ev FOR VALUES FROM (9) TO (99); INSERT INTO ev VALUES (10)").await;
    world.ok("run --until verified").await;
    fail_over(&mut world, standby);
    world.sql("old", "INSERT INTO ev VALUES (11)").await;
    world.ok("run --until completed").await;
    assert_eq!(world.sql("new", "TABLE ev ORDER BY id").await, ["10", "11"]);
}

#[tokio::test]
async fn a_decided_switch_that_an_abort_has_overruled_is_never_carried_out() {
    for interrupted in [false, true].into_iter().filter(|_| can_step()) {
        let world = world("CREATE TABLE ev (id int PRIMARY KEY); INSERT INTO ev VALUES (1)").await;
        world.ok("run --until reads-switched").await;
        let mut switch = Stepped::spawn(&world, "switch writes", &BTreeSet::new()).await;
        switch.run_to("before Publish").await;
        switch.kill().await;
        world.servers[0].control(&["stop", "-m", "immediate"]).unwrap();
        let mut abort = Stepped::spawn(&world, "abort --yes --force", &BTreeSet::new()).await;
        // Its own way to the control database takes a connection, and then closes it.
        while abort.next().await.is_some_and(|name| !(interrupted && name == "abort: copies removed")) {
            abort.wake();
        }
        abort.kill().await;
        world.sql("old", "INSERT INTO ev VALUES (2)").await;
        world.servers[0].control(&["start"]).unwrap();
        world.run("run").await.exits(if interrupted { 0 } else { 5 });
        assert_eq!(world.ok("abort --yes --force").await["phase"], "aborted");
        assert_eq!(world.sql("old", "INSERT INTO ev VALUES (3); TABLE ev").await, ["1", "2", "3"]);
        assert_eq!(world.sql("new", "SELECT to_regclass('ev')").await, ["NULL"]);
    }
}

#[tokio::test]
async fn an_abort_removes_the_copies_of_a_table_that_it_has_forgotten() {
    let mut world = World::with_own_server("control", &["a", "b", "control"]).await;
    let create = async |world: &World, table| {
        for (shard, key) in [("a", 1), ("b", 9)] {
            let create = format!("CREATE TABLE {table} (t int PRIMARY KEY); INSERT INTO {table} VALUES ({key})");
            world.sql(shard, &create).await;
        }
    };
    create(&world, "early").await;
    world.variables = vec![("CONTROL", world.shards["control"].clone())];
    world.plan(
        "test",
        "control = '${CONTROL}'\nscatter_queries = 'filtered'\ntables.'*' = 't'\n\
         from = { scheme = 'range', splits = [5], shards = ['a', 'b'] }\n\
         to = { scheme = 'range', splits = [1], shards = ['a', 'b'] }",
    );
    world.ok("run --until verified").await;
    let standby = Standby::of(&world.servers[0]);
    standby.stop();
    create(&world, "late").await;
    world.ok("run --until verified").await;
    assert_eq!(world.sql("b", "TABLE late ORDER BY t").await, ["1", "9"]);
    fail_over(&mut world, standby);
    world.ok("abort --yes").await;
    assert_eq!(world.sql("b", "TABLE early; TABLE late").await, ["9", "9"]);
}

#[tokio::test]
async fn a_source_that_has_lost_its_rows_counts_as_dead() {
    for switched in [false, true] {
        let world = world("CREATE TABLE ev (id int PRIMARY KEY); INSERT INTO ev VALUES (1)").await;
        world.ok(if switched { "run --until writes-switched" } else { "run --until verified" }).await;
        world.until("old", "SELECT NOT bool_or(active) FROM pg_replication_slots").await;
        for statement in ["DROP DATABASE {} WITH (FORCE)", "CREATE DATABASE {}"] {
            world.sql("new", &statement.replace("{}", &world.database("old"))).await;
            let refusal = if switched { "`[to]` owns writes" } else { "the copies may be all that is left" };
            world.run("abort --yes --force").await.exits(3).says(&[refusal]);
        }
        if switched {
            assert_eq!(world.ok("complete --yes --force").await["phase"], "completed");
        } else {
            world.servers[0].control(&["stop", "-m", "immediate"]).unwrap();
            world.run("abort --yes --force").await.exits(3).says(&["the copies may be all that is left"]);
        }
        assert_eq!(world.sql("new", "TABLE ev").await, ["1"]);
    }
}

#[tokio::test]
async fn it_cannot_take_a_completed_move_for_an_aborted_one() {
    let mut world = world("CREATE TABLE ev (id int PRIMARY KEY); INSERT INTO ev VALUES (1)").await;
    world.ok("run --until verified").await;
    let standby = Standby::of(&world.servers[0]);
    standby.stop();
    world.ok("run --until completed").await;
    fail_over(&mut world, standby);
    world.run("abort --yes --force").await.exits(3).says(&["`[to]` owns writes"]);
    assert_eq!(world.ok("complete --yes --force").await["phase"], "completed");
    assert_eq!(world.sql("new", "INSERT INTO ev VALUES (2); TABLE ev").await, ["1", "2"]);
    assert!(world.error("old", "INSERT INTO ev VALUES (3)").await.starts_with("RS001 MOVED new"));
}

/// The source is restored from a backup that is older than the move, while a rollback has the gates closed.
#[tokio::test]
async fn an_abort_is_not_inferred_while_the_new_shards_hold_the_only_writes() {
    if !can_step() {
        return;
    }
    let schema = "CREATE TABLE ev (id int PRIMARY KEY); INSERT INTO ev VALUES (1)";
    let world = world(schema).await;
    world.ok("run --until writes-switched").await;
    world.sql("new", "INSERT INTO ev VALUES (2)").await;
    let mut rollback = Stepped::spawn(&world, "rollback", &BTreeSet::new()).await;
    rollback.run_to("after Fence").await;
    rollback.kill().await;
    world.sql("old", &format!("DROP SCHEMA reshard CASCADE; DROP TABLE ev; {schema}")).await;
    world.run("abort --yes --force").await.exits(5).says(&["on shard new `[to]` still owns writes"]);
    assert_eq!(world.sql("new", "TABLE ev").await, ["1", "2"]);
    // The way that the message gives for an abort that did happen.
    world.sql("new", "UPDATE reshard.shard SET aborting = true").await;
    assert_eq!(world.ok("abort --yes --force").await["phase"], "aborted");
}
