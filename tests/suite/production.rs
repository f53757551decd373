//! What keeps a move from hurting production: the throttle, its holds, and the bounds on WAL and memory.

use crate::copy::{EV, SPLIT, assert_split, filled, split};
use crate::support::{Standby, World, finish, until};
use reshard::demo::server::connect;
use std::time::{Duration, Instant};

const READING: &str = "FROM pg_stat_activity WHERE application_name ~ '^reshard .* copy$' AND backend_xmin IS NOT NULL";

async fn held(world: &World, why: &str) {
    until(why, async || world.ok("status").await["progress"]["held"].as_str().is_some_and(|held| held.contains(why)))
        .await;
}

#[tokio::test]
async fn pause_resume_and_throttle_steer_a_running_copy() {
    let world = split(&filled(20_000, 978), "throttle.copy = '1MB/s'").await;
    world.run("pause").await.exits(3).says(&["has not started"]);
    let run = world.spawn("run --until verified");
    world.until("a", "SELECT count(*) > 0 FROM ev").await;
    world.ok("pause").await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let size = "SELECT pg_relation_size('ev')";
    let before = world.sql("a", size).await;
    // A long pause must not keep a snapshot open, nor stop the stream.
    world.until("old", &format!("SELECT NOT EXISTS (SELECT {READING})")).await;
    world.sql("old", "UPDATE ev SET v = 'y' WHERE id = 1").await;
    world.until("a", "SELECT count(*) = 1 FROM reshard.dirty").await;
    held(&world, "paused").await;
    assert_eq!(world.sql("a", size).await, before);

    assert_eq!(world.ok("throttle plan.toml 2kB/s").await["throttle"]["copy"], 2000);
    let before = world.sql("a", "SELECT count(*) FROM ev").await.remove(0);
    world.ok("resume").await;
    world.until("a", &format!("SELECT count(*) - {before} BETWEEN 1 AND 20 FROM ev")).await;
    world.ok("throttle plan.toml off").await;
    finish(run).await.exits(0);
    assert_split(&world).await;
}

#[tokio::test]
async fn the_rate_is_capped_for_each_target_and_in_total() {
    for (setting, seconds) in [("per_target = '1MB/s'", 2.0), ("total = '1MB/s'", 4.0)] {
        let world = split(&filled(4000, 978), &format!("throttle.{setting}")).await;
        let run = world.spawn("run --until caught-up");
        world.until("a", "SELECT EXISTS (SELECT FROM reshard.unsettled)").await;
        let began = Instant::now();
        finish(run).await.exits(0);
        assert!(began.elapsed().as_secs_f64() > 0.9 * seconds, "{setting}: {:?}", began.elapsed());
    }
}

#[tokio::test]
async fn a_lagging_replica_holds_the_copy_back() {
    let world = split(&filled(5000, 100), "throttle = { copy = '100kB/s', max_replica_lag = '300ms' }").await;
    let standby = Standby::of(&world.servers[0]);
    let replica = connect(&standby.0.url("postgres")).await.unwrap();
    let run = world.spawn("run --until caught-up");
    world.until("a", "SELECT EXISTS (SELECT FROM reshard.unsettled)").await;
    replica.batch_execute("SELECT pg_wal_replay_pause()").await.unwrap();
    held(&world, "its replica \"standby\" is").await;
    world.ok("throttle plan.toml off").await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_ne!(world.sql("a", "SELECT count(*) FROM ev").await, ["2500"]);
    replica.batch_execute("SELECT pg_wal_replay_resume()").await.unwrap();
    finish(run).await.exits(0);
}

#[tokio::test]
async fn a_health_query_holds_bulk_work_back_and_never_a_rollback() {
    let world = split(&filled(200, 1), "throttle.health_query = 'SELECT count(*) FROM ev'").await;
    world.run("check").await.exits(3).says(&["health_query fails on shard old"]);
    world.plan(
        "test",
        &format!("{SPLIT}\nthrottle.health_query = \"SELECT NOT EXISTS (SELECT FROM ev WHERE v = 'ill')\""),
    );
    world.ok("run --until writes-switched").await;
    let _driver = world.driver().await;
    world.sql("a", "UPDATE ev SET v = 'ill' WHERE id = 1").await;
    held(&world, "health_query is not true").await;
    let mut waiting = ["verify", "run --dry-run"].map(|command| world.spawn(command));
    until("it is taken up", async || world.ok("status").await["progress"]["activity"] == "verifying").await;
    world.ok("rollback").await;
    assert!(waiting.iter_mut().all(|child| child.try_wait().unwrap().is_none()));
    world.sql("old", "UPDATE ev SET v = 'well' WHERE id = 1").await;
    for child in waiting {
        finish(child).await.exits(0);
    }
}

#[tokio::test]
async fn a_long_copy_piles_up_no_wal_and_holds_back_no_vacuum() {
    let world = World::apart(&["old", "new"]).await;
    world.sql("old", &format!("{}; CREATE TABLE busy AS SELECT generate_series(1, 100) id, '' AS v; ALTER TABLE busy ADD PRIMARY KEY (id)", filled(50_000, 100))).await;
    world.plan("test", "from.shards = ['old']\nto.shards = ['new']\nthrottle.copy = '20kB/s'");
    let _run = world.spawn("run");
    world.until("new", "SELECT count(*) > 0 FROM ev").await;
    for _ in 0..3 {
        let write = "UPDATE busy SET v = repeat(md5(random()::text), 50); SELECT pg_current_wal_insert_lsn(), pg_current_xact_id()";
        let written = world.sql("old", write).await.remove(0);
        let (end, transaction) = written.split_once('|').unwrap();
        let let_go = format!(
            "CHECKPOINT; SELECT restart_lsn > '{end}' AND xmin IS NULL
                 AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE backend_xmin::text::bigint <= {transaction}) FROM pg_replication_slots"
        );
        until("the log and the old rows may go", async || {
            tokio::time::sleep(Duration::from_millis(100)).await;
            world.sql("old", &let_go).await == ["t"]
        })
        .await;
    }
    assert_eq!(world.ok("status").await["phase"], "copying");
}

/// The dead target also holds the move's state.
#[tokio::test]
async fn a_slot_that_retains_too_much_is_given_up_and_made_good_later() {
    let world = World::apart(&["old", "new"]).await;
    world.sql("old", EV).await;
    world.plan("test", "from.shards = ['old']\nto.shards = ['new']\nthrottle.max_retained_wal = '20MB'");
    let advice = world.ok("check").await["warnings"].to_string();
    assert!(advice.contains("ALTER SYSTEM SET max_slot_wal_keep_size = '40MB'"), "{advice}");
    world.ok("run --until verified").await;
    let _driver = world.driver().await;
    world.until("old", "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE application_name ~ 'retention')").await;
    world.servers[1].control(&["stop", "-m", "immediate"]).unwrap();
    world.sql("old", "INSERT INTO ev VALUES (1, 1, 'x'); SELECT pg_logical_emit_message(false, '', repeat('x', 30000000)) IS NULL").await;
    world.until("old", "SELECT count(*) = 0 FROM pg_replication_slots").await;
    world.servers[1].control(&["start"]).unwrap();
    world.until("new", "SELECT count(*) = 1 FROM ev").await;
    world.ok("switch writes").await;
}

/// The most that the process has had in memory, in MB, once `done` holds on shard `a`.
async fn peak_memory(world: &World, driver: &tokio::process::Child, done: &str) -> u64 {
    while world.sql("a", done).await != ["t"] {
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", driver.id().unwrap())).unwrap();
    let kilobytes: u64 = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    println!("peak memory: {} MB", kilobytes / 1000);
    kilobytes / 1000
}

#[tokio::test]
#[ignore = "it writes 20 GB"]
async fn memory_with_a_5_gb_transaction_and_a_stalled_target() {
    let world = split(EV, "throttle.max_retained_wal = 'off'").await;
    world.ok("run --until verified").await;
    let (driver, blocker) = (world.driver().await, world.client("a").await);
    blocker.batch_execute("BEGIN; LOCK ev IN SHARE MODE").await.unwrap();
    world.sql("old", "INSERT INTO ev SELECT i % 200, i, repeat('x', 1000) FROM generate_series(1, 5000000) i").await;
    world.until("a", "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)").await;
    tokio::time::sleep(Duration::from_secs(15)).await;
    drop(blocker);
    assert!(peak_memory(&world, &driver, "SELECT EXISTS (SELECT FROM ev WHERE t = 0 AND id = 5000000)").await < 256);
    assert_split(&world).await;
}

#[tokio::test]
#[ignore = "it takes many minutes"]
async fn memory_with_10_million_dirty_keys() {
    let world = split(&filled(1000, 100), "throttle.copy = '1kB/s'").await;
    let driver = world.driver().await;
    world.until("a", "SELECT count(*) > 0 FROM reshard.copied").await;
    world.sql("old", "INSERT INTO ev SELECT i % 200, -i, 'x' FROM generate_series(1, 10000000) i").await;
    peak_memory(&world, &driver, "SELECT EXISTS (TABLE reshard.dirty)").await;
    assert_eq!(world.sql("a", "SELECT count(*) FROM reshard.dirty").await, ["5000000"]);
    world.ok("throttle plan.toml off").await;
    assert!(peak_memory(&world, &driver, "SELECT state ->> 'stage' = 'verified' FROM reshard.move").await < 256);
    assert_split(&world).await;
}

#[tokio::test]
async fn a_rollback_overrules_a_command_that_would_switch_again_and_an_abandoned_one_blocks_nothing() {
    let world = split(&filled(200, 1), "").await;
    world.ok("run --until writes-switched").await;
    world.ok("pause").await;
    let verifying =
        async || until("it verifies", async || world.ok("status").await["progress"]["activity"] == "verifying").await;
    let completing = world.spawn("run --until completed");
    verifying().await;
    world.ok("rollback").await;
    finish(completing).await.exits(3).says(&["has overruled"]);
    assert_eq!(world.ok("status").await["phase"], "verified");

    let (_driver, mut verify) = (world.driver().await, world.spawn("verify"));
    verifying().await;
    verify.kill().await.unwrap();
    world.ok("switch writes").await;
}

#[tokio::test]
async fn a_mend_that_cannot_outrun_max_retained_wal_asks_for_help() {
    let schema = "CREATE TABLE keyless AS SELECT 1 AS t, repeat('x', 1000) FROM generate_series(1, 2000)";
    outrun(split(schema, "throttle = { copy = '200kB/s', max_retained_wal = '16MB' }").await, "copy").await;
}

#[tokio::test]
async fn so_does_an_index_that_is_built_after_the_mend() {
    let schema = "CREATE FUNCTION slow(t int) RETURNS int IMMUTABLE LANGUAGE sql
            AS 'SELECT t FROM pg_sleep(CASE WHEN current_database() = ''a'' THEN 60 ELSE 0 END)';
        CREATE TABLE keyless AS SELECT 1 AS t; CREATE INDEX ON keyless (slow(t))";
    outrun(split(schema, "throttle.max_retained_wal = '16MB'").await, "create_index").await;
}

/// Fills the source's log for as long as the target is seen at some work.
async fn outrun(world: World, work: &str) {
    let mut run = world.spawn("run");
    let writes =
        "INSERT INTO keyless (t) VALUES (1); SELECT pg_logical_emit_message(true, '', repeat('x', 6000000)) IS NULL";
    let deadline = Instant::now() + crate::support::PATIENCE;
    while run.try_wait().unwrap().is_none() && Instant::now() < deadline {
        if world.sql("a", &format!("SELECT count(*) > 0 FROM pg_stat_progress_{work} WHERE datname = 'a'")).await
            == ["t"]
        {
            world.sql("old", writes).await;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    finish(run).await.exits(5).says(&["Raise max_retained_wal"]);
    assert_eq!(world.sql("a", "SELECT count(*) FROM pg_replication_slots").await, ["0"]);
}
