//! Lost slots, promoted standbys and dead servers.

use crate::copy::{assert_split, filled, split};
use crate::support::{Standby, World, finish, until};

const RECREATE: &str =
    "SELECT pg_drop_replication_slot(slot_name), pg_create_logical_replication_slot(slot_name, 'pgoutput')
    FROM pg_replication_slots WHERE database = current_database()";
const CHANGES: &str = "INSERT INTO ev VALUES (1, -1, 'new'); UPDATE ev SET v = 'changed' WHERE id = 5; UPDATE ev SET t = 150 WHERE id = 6;
    DELETE FROM ev WHERE id = 7";
pub const MOVE: &str = "from.shards = ['old']\nto.shards = ['new']";

#[tokio::test]
async fn lost_slot() {
    let world = split(&format!("{}; CREATE TABLE keyless AS SELECT 1 AS t", filled(2000, 10)), "").await;
    world.ok("run --until reads-switched").await;
    let untouched = "SELECT xmin, ctid FROM ev WHERE id = 10";
    let before = world.sql("a", untouched).await;
    world.sql("old", &format!("{CHANGES}; INSERT INTO keyless VALUES (1)")).await;
    world.until("old", "SELECT NOT bool_or(active) FROM pg_replication_slots").await;
    world.sql("old", RECREATE).await;
    // Streamed over the gap, the first would meet its deleted twin, and the second no row.
    world.sql("old", "INSERT INTO ev VALUES (7, 7, 'again'); UPDATE ev SET v = 'newer' WHERE id = -1").await;
    world
        .run("switch writes")
        .await
        .exits(0)
        .says(&["is past changes that a target never got", "5 rows and 0 whole tables differ"]);
    assert_split(&world).await;
    assert_eq!(world.sql("a", &format!("{untouched}; SELECT count(*) FROM keyless")).await, [&before[0], "2"]);
}

#[tokio::test]
async fn a_slot_that_the_server_drops_during_the_copy() {
    let world = split(&filled(20_000, 100), "throttle.copy = '200kB/s'").await;
    let mut run = world.spawn("run");
    world.until("a", "SELECT count(*) > 1000 FROM ev").await;
    run.kill().await.unwrap();
    // The rows move to pages that are not copied yet, so they arrive twice.
    world.sql("old", &format!("{CHANGES}; UPDATE ev SET v = v || 'x' WHERE id < 300")).await;
    for statement in ["ALTER SYSTEM SET max_slot_wal_keep_size = 0", "SELECT pg_reload_conf()"] {
        world.sql("old", statement).await;
    }
    until("the server drops it", async || {
        world.sql("old", "SELECT pg_switch_wal(), pg_logical_emit_message(true, '', ''); CHECKPOINT").await;
        world.sql("old", "SELECT wal_status FROM pg_replication_slots").await == ["lost"]
    })
    .await;
    for statement in ["ALTER SYSTEM RESET max_slot_wal_keep_size", "SELECT pg_reload_conf()"] {
        world.sql("old", statement).await;
    }
    assert!(world.ok("status").await["blocked_reason"].as_str().unwrap().contains("the slot on shard old is lost"));
    world.ok("throttle plan.toml off").await;
    world.run("run --until verified").await.exits(0).says(&["has lost the log that it needs", "closing a gap"]);
    assert_split(&world).await;
}

#[tokio::test]
async fn a_gap_too_wide_to_name_has_its_table_copied_again() {
    let world = split(&filled(110_000, 1), "").await;
    world.ok("run --until caught-up").await;
    world.drop_slots("old").await;
    world.sql("old", "UPDATE ev SET v = 'y' WHERE id % 7 = 0").await;
    world.run("run --until verified").await.exits(0).says(&["1 whole tables differ", "anew"]);
    assert_split(&world).await;
}

#[tokio::test]
async fn a_lost_reverse_slot_bars_the_rollback_until_it_is_repaired() {
    let world = split(&filled(200, 1), "").await;
    world.ok("run --until writes-switched").await;
    world.drop_slots("a").await;
    world.sql("a", "UPDATE ev SET v = 'after the switch'").await;
    assert_eq!(world.ok("status").await["rollback_available"], false);
    for command in ["rollback", "run", "complete --yes"] {
        world.run(command).await.exits(5).says(&["there is no rollback", "verify --repair"]);
    }
    let status = world.ok("status").await;
    assert!(
        status["rollback_available"] == false && status["next"].as_str().unwrap().contains("verify --repair"),
        "{status}"
    );
    assert_eq!(world.sql("b", "SELECT count(*) FROM pg_replication_slots").await, ["0"]);
    world.sql("b", "DELETE FROM ev WHERE id = 150").await;
    world.ok("verify --repair").await;
    assert_eq!(world.ok("status").await["rollback_available"], true);
    world.ok("rollback").await;
    assert_split(&world).await;
    assert_eq!(world.sql("old", "SELECT count(*) FILTER (WHERE v <> 'x'), count(*) FROM ev").await, ["100|199"]);
}

pub async fn two_servers() -> World {
    let world = World::apart(&["old", "new"]).await;
    world.sql("old", "CREATE TABLE ev (id int PRIMARY KEY); INSERT INTO ev VALUES (1)").await;
    world.plan("test", MOVE);
    world.ok("run --until verified").await;
    world
}

/// The standby lacks a row that the stream has already carried.
#[tokio::test]
async fn a_lagging_standby_is_promoted() {
    for (index, shard, expected) in [(0, "old", &["1", "3"][..]), (1, "new", &["1", "2", "3"])] {
        let mut world = two_servers().await;
        let standby = Standby::of(&world.servers[index]);
        standby.stop();
        world.sql("old", "INSERT INTO ev VALUES (2)").await;
        let mut driver = world.driver().await;
        let end = world.sql("old", "SELECT pg_current_wal_lsn()").await.remove(0);
        world.until("old", &format!("SELECT bool_or(confirmed_flush_lsn >= '{end}') FROM pg_replication_slots")).await;
        driver.kill().await.unwrap();
        standby.replace(&mut world, index, shard);
        world.plan("test", MOVE);
        world.sql("old", "INSERT INTO ev VALUES (3)").await;
        world
            .run("switch writes")
            .await
            .exits(0)
            .says(&[["a standby has since replaced", "a target never got"][index]]);
        assert_eq!(world.sql("new", "TABLE ev ORDER BY id").await, expected);
    }
}

#[tokio::test]
async fn a_driver_rides_out_a_server_that_is_down() {
    let world = two_servers().await;
    let mut driver = world.driver().await;
    for (index, row) in [(0, 2), (1, 3)] {
        world.servers[index].control(&["stop", "-m", "fast"]).unwrap();
        if index == 0 {
            until("status tells of it", async || {
                world.ok("status").await["blocked_reason"].as_str().is_some_and(|why| why.contains("cannot connect"))
            })
            .await;
        }
        world.servers[index].control(&["start"]).unwrap();
        world.sql("old", &format!("INSERT INTO ev VALUES ({row})")).await;
        world.until("new", &format!("SELECT count(*) = {row} FROM ev")).await;
        until("status is clear again", async || world.ok("status").await["blocked_reason"].is_null()).await;
    }
    assert!(driver.try_wait().unwrap().is_none());
}

#[tokio::test]
async fn abort_goes_on_without_a_dead_target() {
    for holds_the_state in [false, true] {
        let world = World::apart(&["old", "new"]).await;
        world.sql("old", "CREATE TABLE ev (id serial); INSERT INTO ev DEFAULT VALUES").await;
        let control = if holds_the_state { &world.shards["new"] } else { &world.servers[0].url("postgres") };
        world.plan("test", &format!("control = '{control}'\nsequences = 'interleave'\ncutover.timeout = '1s'\n{MOVE}"));
        let before = world.dump("old", &["--schema-only"]).await;
        world.ok("run --until writes-switched").await;
        world.servers[1].control(&["stop", "-m", "immediate"]).unwrap();
        world.run("abort --yes --force").await.exits(3).says(&["`[to]` owns writes"]);
        world.servers[1].control(&["start"]).unwrap();
        world.ok("rollback").await;
        if holds_the_state {
            world.servers[0].control(&["stop", "-m", "immediate"]).unwrap();
            world.run("abort --yes --force").await.exits(3).says(&["the copies may be all that is left"]);
            world.servers[0].control(&["start"]).unwrap();
        }

        let driver = world.driver().await;
        world.servers[1].control(&["stop", "-m", "immediate"]).unwrap();
        world.run("abort --yes").await.exits(1);
        assert_eq!(world.ok("abort --yes --force").await["phase"], "aborted");
        assert_eq!(world.dump("old", &["--schema-only"]).await, before);
        assert_eq!(
            world.sql("old", "SELECT count(*) FROM pg_replication_slots; SELECT count(*) FROM ev").await,
            ["0", "1"]
        );

        world.servers[1].control(&["start"]).unwrap();
        finish(driver).await.exits(if holds_the_state { 5 } else { 0 });
        assert!(world.error("new", "INSERT INTO ev DEFAULT VALUES").await.starts_with("RS001 MOVED old"));
        world.ok("abort --yes --force").await;
        assert_eq!(world.sql("new", "SELECT to_regclass('ev'), to_regclass('reshard.shard')").await, ["NULL|NULL"]);
        world.assert_no_streams().await;
    }
}

#[tokio::test]
async fn complete_goes_on_without_a_dead_retired_shard() {
    let world = two_servers().await;
    world.ok("switch writes").await;
    world.servers[0].control(&["stop", "-m", "immediate"]).unwrap();
    world.run("complete --yes --force").await.exits(0).says(&["shard old keeps all that it has"]);
    assert_eq!(world.sql("new", "TRUNCATE ev; SELECT count(*) FROM pg_replication_slots").await, ["0"]);
    world.servers[0].control(&["start"]).unwrap();
    assert_eq!(world.ok("status").await["next"], "reshard complete plan.toml");
    world.ok("complete --yes").await;
    world.assert_no_streams().await;
}

#[tokio::test]
async fn retries_end_at_the_timeout_though_the_shards_answer() {
    let world = two_servers().await;
    world.plan("test", &format!("{MOVE}\ncutover.timeout = '1s'"));
    world.sql("old", "ALTER SYSTEM SET max_wal_senders = 1").await;
    world.servers[0].control(&["restart"]).unwrap();
    world.run("verify").await.exits(1).says(&["trying again", "max_wal_senders"]);
}
