//! Checksums: the dry run, `verify` and its repair.

use crate::support::World;

const SCHEMA: &str =
    "CREATE TABLE chk (t int, id int, a text, b text, PRIMARY KEY (t, id)); CREATE TABLE bag (t int, n numeric)";
const ROWS: &str = "INSERT INTO chk VALUES (1, 1, 'ab', 'c'), (1, 2, NULL, ''), (1, 3, 'p', 'q'), (1, 4, 'r', 's'); INSERT INTO bag VALUES (1, 1.0)";

async fn world() -> World {
    let world = World::together(&["old", "a", "b"]).await;
    world
        .sql(
            "old",
            &format!("{SCHEMA}; {ROWS}; INSERT INTO chk SELECT 200, i, md5(i::text) FROM generate_series(1, 5000) i"),
        )
        .await;
    world.plan(
        "test",
        "tables.'*' = 't'\nfrom.shards = ['old']\nto = { scheme = 'range', splits = [100], shards = ['a', 'b'] }",
    );
    world
}

/// Runs a command, and shows that no transaction on the server was given an id, as any write would be.
async fn changing_nothing(world: &World, command: &str) -> crate::support::Ran {
    world.sql("old", "ALTER SYSTEM SET autovacuum = off").await;
    let next_id =
        "SELECT pg_reload_conf(), pg_snapshot_xmax(pg_current_snapshot()), count(*) FROM pg_replication_slots";
    let before = world.sql("old", next_id).await;
    let ran = world.run(command).await;
    assert_eq!(world.sql("old", next_id).await, before);
    ran
}

#[tokio::test]
async fn a_dry_run_changes_nothing_and_finds_one_altered_byte() {
    let world = world().await;
    changing_nothing(&world, "check").await.exits(0);
    let flows = changing_nothing(&world, "run --dry-run").await.exits(0).json["flows"].clone();
    let flow = |index: usize, field: &str| flows[index][field].clone();
    assert_eq!(
        [flow(0, "target"), flow(0, "rows"), flow(1, "rows"), flow(1, "bytes")],
        [serde_json::json!("a"), 5.into(), 5000.into(), (5000 * 56).into()]
    );
    assert!(flow(1, "target_checksum").is_null());
    assert_eq!(world.ok("status").await["phase"], "new");

    world.ok("run --until verified").await;
    world.until("old", "SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name ~ '^reshard')").await;
    assert_eq!(
        changing_nothing(&world, "run --dry-run").await.exits(0).json["flows"][1]["target_checksum"],
        flow(1, "checksum")
    );
    world.damage("b", "UPDATE chk SET a = overlay(a PLACING 'x' FROM 9) WHERE id = 1234").await;
    changing_nothing(&world, "run --dry-run").await.exits(4);
    let named = world.run("verify").await.exits(4).json["differences"].clone();
    assert_eq!(
        named,
        serde_json::json!([{ "table": "chk", "row": "(t, id)=(200, 1234)", "fault": "changed", "shard": "b", "source": "old" }])
    );
    world.run("switch writes").await.exits(3);
}

#[tokio::test]
async fn a_dry_run_compares_targets_that_were_loaded_some_other_way() {
    let world = world().await;
    world.sql("a", &format!("{SCHEMA}; {ROWS}")).await;
    world.ok("run --dry-run").await;
    world.sql("a", "UPDATE chk SET b = 'd' WHERE id = 1").await;
    world.run("run --dry-run").await.exits(4).says(&["(t, id)=(1, 1)"]);
    world.run("run").await.exits(3).says(&["table chk on the new shard a already holds rows"]);
}

#[tokio::test]
async fn verify_finds_damage() {
    let world = world().await;
    let _driver = world.driver().await;
    world.ok("run --until verified").await;
    for (shard, damage, named) in [
        ("a", "UPDATE chk SET a = 'a', b = 'bc' WHERE id = 1", &["(1, 1): differs"][..]),
        ("a", "UPDATE chk SET a = '' WHERE id = 2", &["(1, 2): differs"]),
        ("a", "UPDATE chk SET a = 'NULL' WHERE id = 2", &["(1, 2): differs"]),
        (
            "a",
            "UPDATE chk SET a = CASE id WHEN 3 THEN 'r' ELSE 'p' END WHERE id > 2",
            &["(1, 3): differs", "(1, 4): differs"],
        ),
        ("a", "DELETE FROM chk WHERE id = 4", &["(1, 4): is on old and missing on a"]),
        ("a", "INSERT INTO chk VALUES (1, 9)", &["(1, 9): is on a and not on old"]),
        ("a", "INSERT INTO bag VALUES (1, 2), (1, 2)", &["table bag, row (t)=(1): is on a and not on old"]),
        ("a", "UPDATE bag SET n = 1.00", &["table bag, row (t)=(1): differs"]),
        ("b", "DELETE FROM chk", &["missing on b", "and more"]),
    ] {
        world.damage(shard, damage).await;
        world.run("verify").await.exits(4).says(named);
        assert_eq!(world.ok("status").await["phase"], "verifying");
        assert_eq!(world.ok("verify --repair").await["phase"], "verified");
    }
    let all = "SELECT * FROM chk FULL JOIN bag USING (t) WHERE t = 1 ORDER BY id";
    assert_eq!(world.sql("a", all).await, world.sql("old", all).await);
    world.damage("b", "INSERT INTO chk VALUES (1, 1, 'ab', 'c')").await;
    world.run("verify").await.exits(4).says(&["(1, 1): is on b, where neither placement puts it"]);
}

#[tokio::test]
async fn damage_to_the_old_side_bars_a_rollback_until_it_is_repaired() {
    let world = world().await;
    world.ok("run --until writes-switched").await;
    world.damage("old", "DELETE FROM chk WHERE (t, id) = (1, 1)").await;
    world.sql("a", "UPDATE chk SET b = 'new' WHERE id = 1").await;
    world.run("rollback").await.exits(4).says(&["(1, 1): is on a and missing on old"]);
    assert_eq!(world.ok("status").await["rollback_available"], false);
    world.run("complete --yes").await.exits(4);
    world.ok("verify --repair").await;
    world.ok("rollback").await;
    assert_eq!(world.sql("old", "SELECT b FROM chk WHERE (t, id) = (1, 1)").await, ["new"]);
}
