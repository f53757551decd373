//! The bulk copy and the stream, at their limits.

use crate::support::World;
use std::time::Instant;

const SPLIT: &str =
    "tables.'*' = 't'\nfrom.shards = ['old']\nto = { scheme = 'range', splits = [100], shards = ['a', 'b'] }";
const EV: &str = "CREATE TABLE ev (t int, id int, v text, PRIMARY KEY (t, id))";

async fn split(schema: &str, settings: &str) -> World {
    let world = World::together(&["old", "a", "b"]).await;
    world.sql("old", schema).await;
    world.plan("test", &format!("{SPLIT}\n{settings}"));
    world
}

fn filled(rows: u32, width: u32) -> String {
    format!("{EV}; INSERT INTO ev SELECT i % 200, i, repeat('x', {width}) FROM generate_series(1, {rows}) i")
}

async fn assert_split(world: &World) {
    let sum = "SELECT count(*), sum(hashtextextended(ev::text, 0)) FROM ev";
    for (shard, share) in [("a", "t < 100"), ("b", "t >= 100")] {
        assert_eq!(world.sql(shard, sum).await, world.sql("old", &format!("{sum} WHERE {share}")).await, "on {shard}");
    }
}

/// The servers tell how many bytes there are, and when the first and the last range were committed.
#[tokio::test]
async fn the_copy_keeps_to_its_throttle() {
    let world = split(&filled(20_000, 978), "throttle.copy = '2MB/s'").await;
    let bytes: f64 = world.sql("old", "SELECT sum(2 + 8 + 8 + 4 + octet_length(v)) FROM ev").await[0].parse().unwrap();
    let run = world.spawn("run --until caught-up");
    world.until("a", "SELECT EXISTS (SELECT FROM pg_stat_progress_copy)").await;
    let began = Instant::now();
    world.until("a", "SELECT NOT EXISTS (SELECT FROM reshard.unsettled WHERE stage = 'copying')").await;
    let rate = bytes / began.elapsed().as_secs_f64();
    assert!((1.8e6..=2.2e6).contains(&rate), "{rate} bytes a second");
    crate::support::finish(run).await.exits(0).says(&["copying", "rows", "MB/s", "left", "lag"]);
}

#[tokio::test]
async fn a_killed_copy_keeps_its_finished_ranges() {
    let world = split(&filled(20_000, 100), "throttle.copy = '200kB/s'").await;
    let mut run = world.spawn("run");
    world.until("a", "SELECT count(*) > 2000 FROM ev").await;
    run.kill().await.unwrap();
    let versions = "SELECT id, xmin, ctid FROM ev";
    let before = world.sql("a", versions).await;
    assert!(before.len() < 9000, "the copy was not cut short");
    world.plan("test", SPLIT);
    world.ok("run --until verified").await;
    let after: std::collections::BTreeSet<_> = world.sql("a", versions).await.into_iter().collect();
    assert!(before.iter().all(|row| after.contains(row)));
    assert_split(&world).await;
}

/// Rows move into pages that are copied and pages that are not, on new tables and on indexed ones.
#[tokio::test]
async fn interrupted_copy() {
    for (made_by_user, rewrite) in [(false, false), (true, false), (true, true)] {
        let holes = "DELETE FROM ev WHERE id <= 1000 OR id BETWEEN 15000 AND 18000";
        let world = split(&format!("{}; {holes}", filled(20_000, 100)), "throttle.copy = '300kB/s'").await;
        if made_by_user {
            world.sql("a", EV).await;
        }
        let mut run = world.spawn("run");
        world.until("a", "SELECT count(*) > 1000 FROM ev").await;
        run.kill().await.unwrap();
        world.sql("old", "VACUUM ev").await;
        world
            .sql("old", "UPDATE ev SET v = v || 'y' WHERE id > 19500; UPDATE ev SET v = v || 'z' WHERE id <= 4000")
            .await;
        if rewrite {
            world.sql("old", "VACUUM FULL ev").await;
        }
        world.plan("test", SPLIT);
        world.ok("run --until caught-up").await;
        assert_split(&world).await;
    }
}

#[tokio::test]
async fn many_dirty_keys_are_mended_in_rounds() {
    let world = split(&filled(230_000, 1), "throttle.copy = '100kB/s'").await;
    let mut run = world.spawn("run");
    world.until("a", "SELECT count(*) > 0 FROM ev").await;
    run.kill().await.unwrap();
    world.sql("old", "UPDATE ev SET v = 'y'").await;
    world.plan("test", SPLIT);
    world.ok("run --until caught-up").await;
    assert_split(&world).await;
}

#[tokio::test]
async fn huge_transaction() {
    let world = split(EV, "").await;
    world.ok("run --until caught-up").await;
    let statements = "INSERT INTO ev SELECT i % 200, i, 'x' FROM generate_series(1, 300000) i;
                      SAVEPOINT s; DELETE FROM ev WHERE id > 290000; ROLLBACK TO s; DELETE FROM ev WHERE id <= 50000";
    world.sql("old", &format!("BEGIN; {statements}; COMMIT")).await;
    let (run, watcher) = (world.spawn("run --until caught-up"), world.client("a").await);
    crate::support::until("the rows arrive", async || {
        let count = crate::support::rows(&watcher, "SELECT count(*) FROM ev").await.unwrap();
        assert!(count == ["0"] || count == ["125000"], "{count:?} rows are a part of the transaction");
        count != ["0"]
    })
    .await;
    crate::support::finish(run).await.exits(0);
    assert_split(&world).await;
}

#[tokio::test]
async fn commit_order() {
    let world = split(EV, "").await;
    world.ok("run --until caught-up").await;
    let first = world.client("old").await;
    first.batch_execute("BEGIN; INSERT INTO ev VALUES (1, 1)").await.unwrap();
    let second = world.sql("old", "INSERT INTO ev VALUES (1, 2) RETURNING pg_current_wal_insert_lsn()").await.remove(0);
    let mut driver = world.spawn("run --until verified");
    world.until("old", &format!("SELECT bool_or(confirmed_flush_lsn > '{second}') FROM pg_replication_slots")).await;
    driver.kill().await.unwrap();
    first.batch_execute("COMMIT").await.unwrap();
    world.ok("run --until caught-up").await;
    assert_eq!(world.sql("a", "SELECT id FROM ev ORDER BY id").await, ["1", "2"]);
}

#[tokio::test]
async fn idle_source() {
    let world = split(EV, "").await;
    let _driver = world.driver().await;
    world.ok("run --until verified").await;
    let end = world
        .sql("b", "CREATE TABLE noise AS SELECT generate_series(1, 100000); SELECT pg_current_wal_insert_lsn()")
        .await
        .remove(0);
    world.until("old", &format!("SELECT confirmed_flush_lsn > '{end}' FROM pg_replication_slots")).await;
}

#[tokio::test]
async fn blocked_target() {
    let world = split(EV, "").await;
    world.sql("old", "ALTER DATABASE old SET wal_sender_timeout = '2s'").await;
    let mut driver = world.driver().await;
    world.ok("run --until verified").await;
    let blocker = world.client("a").await;
    blocker.batch_execute("BEGIN; LOCK ev").await.unwrap();
    world.sql("old", "INSERT INTO ev SELECT 1, i, repeat('x', 1000) FROM generate_series(1, 40000) i").await;
    crate::support::until("status shows the lag", async || {
        world.ok("status").await["lag_seconds"].as_f64().unwrap() > 5.0
    })
    .await;
    drop(blocker);
    world.ok("run --until caught-up").await;
    assert!(driver.try_wait().unwrap().is_none());
    assert_split(&world).await;
}
