//! The commands as scripts use them: phases, exit codes and JSON.

use crate::support::{World, finish, signal, until};
use serde_json::json;

const SCHEMA: &str = "CREATE SCHEMA billing; CREATE TYPE billing.mood AS ENUM ('lo', 'hi');
    CREATE TABLE tenants (t int PRIMARY KEY); INSERT INTO tenants VALUES (1), (200);
    CREATE TABLE billing.item (id serial PRIMARY KEY, t int NOT NULL REFERENCES tenants ON DELETE CASCADE, mood billing.mood);
    INSERT INTO billing.item (t) VALUES (1), (200); CREATE INDEX ON billing.item (mood);
    CREATE TABLE jobs (id int); INSERT INTO jobs VALUES (7); CREATE VIEW items AS TABLE billing.item";
const PLAN: &str = "cutover.max_lag = '1h'\nscatter_queries = 'filtered'\ntables = { '*' = 't', jobs.ignore = true }
    from.shards = ['a']\nto = { scheme = 'range', splits = [100], shards = ['a', 'b'] }";

async fn world() -> World {
    let world = World::together(&["a", "b", "control"]).await;
    world.sql("a", SCHEMA).await;
    world.plan("test", PLAN);
    world
}

#[tokio::test]
async fn each_command_in_each_phase() {
    let world = world().await;
    let refused = async |commands: &[&str]| {
        let before = world.ok("status").await["phase"].clone();
        for command in commands {
            assert_eq!(world.run(command).await.exits(3).json["exit_code"], 3);
        }
        assert_eq!(world.ok("status").await["phase"], before);
    };
    refused(&["verify", "switch reads", "switch writes", "rollback", "complete --yes", "abort --yes"]).await;
    world.run("run --until caught-up").await.exits(0).says(&["nothing streams once this exits"]);
    refused(&["switch reads", "switch writes", "rollback", "complete --yes"]).await;
    assert_eq!(world.ok("verify").await["phase"], "verified");
    world.run("abort").await.exits(2).says(&["--yes"]);
    assert_eq!(world.ok("switch reads").await["phase"], "reads-switched");
    assert_eq!(world.sql("a", "SELECT * FROM reshard.route(200)").await, ["b|a"]);
    assert_eq!(world.ok("rollback").await["phase"], "verified");
    assert_eq!(world.sql("b", "SELECT * FROM reshard.route(200)").await, ["a|a"]);

    let driver = world.driver().await;
    assert!(world.ok("switch writes").await["pause_ms"].as_f64().unwrap() > 0.0);
    refused(&["abort --yes"]).await;
    let status = world.ok("status").await;
    assert_eq!(
        [&status["phase"], &status["rollback_available"], &status["blocked_reason"]],
        [&json!("writes-switched"), &json!(true), &json!(null)]
    );
    assert!(status["lag_seconds"].is_f64() && status["retained_wal_bytes"].as_u64().unwrap() > 0, "{status}");
    assert!(status["driver_seen_at"].is_string() && status["verified_at"].is_string(), "{status}");
    signal(&driver, nix::sys::signal::SIGTERM);
    finish(driver).await.exits(0);

    world.plan("test", &PLAN.replace("100", "50"));
    world.run("run").await.exits(3).says(&["`to` has changed"]);
    world.plan("test", PLAN);
    world.ok("complete --yes").await;
    refused(&["verify", "rollback", "abort --yes"]).await;
    assert_eq!(world.ok("run").await["phase"], "completed");
    for (shard, rows) in [("a", ["1", "1"]), ("b", ["200", "0"])] {
        assert_eq!(
            world.sql(shard, "SELECT t FROM items; SELECT count(*) FROM jobs; INSERT INTO jobs VALUES (8)").await,
            rows
        );
    }
}

#[tokio::test]
async fn abort_leaves_the_shards_as_they_were() {
    for moment in ["copying", "rolled back"] {
        let world = world().await;
        world.sql("a", "INSERT INTO billing.item (t) SELECT 200 FROM generate_series(1, 3000)").await;
        let schemas = async || [world.dump("a", &["--schema-only"]).await, world.dump("b", &[]).await];
        let before = schemas().await;
        let throttle = if moment == "copying" { "2kB/s" } else { "off" };
        world.plan("test", &format!("control = '{}'\nthrottle.copy = '{throttle}'\n{PLAN}", world.shards["control"]));
        let driver = world.driver().await;
        if moment == "copying" {
            world.until("b", "SELECT EXISTS (SELECT FROM pg_stat_progress_copy)").await;
        } else {
            world.ok("run --until writes-switched").await;
            world.ok("rollback").await;
        }
        assert_eq!(world.ok("abort --yes").await["phase"], "aborted");
        finish(driver).await.exits(0);
        assert_eq!(schemas().await, before);
        assert_eq!(
            world.sql("a", "INSERT INTO billing.item (t) VALUES (200); SELECT count(*) FROM items").await,
            ["3003"]
        );
        world.assert_no_streams().await;
        world.ok("run").await;
        world.run("run --until verified").await.exits(3).says(&["new name"]);
    }
}

#[tokio::test]
async fn tables_that_the_user_made_are_used_as_they_are() {
    let world = world().await;
    let own = "CREATE SCHEMA billing; CREATE TYPE billing.mood AS ENUM ('lo', 'hi');
               CREATE TABLE billing.item (mood billing.mood, t int NOT NULL, id serial, PRIMARY KEY (t, id)) WITH (fillfactor = 70)";
    world.sql("b", own).await;
    let item = async || world.dump("b", &["--schema-only", "--table=billing.item"]).await;
    let before = item().await;
    world.ok("run --until verified").await;
    assert_eq!(world.sql("b", "SELECT id, t FROM items; TABLE tenants").await, ["2|200", "200"]);
    assert_eq!(world.sql("b", "SELECT indexname FROM pg_indexes WHERE schemaname = 'billing'").await, ["item_pkey"]);
    world.ok("abort --yes").await;
    assert_eq!(item().await, before);
    assert_eq!(world.sql("b", "SELECT count(*), to_regclass('tenants') FROM billing.item").await, ["0|NULL"]);
}

#[tokio::test]
async fn complete_can_put_the_cleanup_off_and_warns_of_who_would_see_it() {
    let world = world().await;
    world.sql("a", "CREATE PUBLICATION warehouse FOR TABLE tenants").await;
    world.run("run --until writes-switched").await.exits(0).says(&["the publication warehouse will see the rows"]);
    assert_eq!(world.ok("complete --yes --keep-rows").await["warnings"], json!([]));
    world.ok("run").await;
    assert_eq!(world.sql("a", "SELECT t, reshard.owns(t) FROM items ORDER BY t").await, ["1|t", "200|f"]);
    assert_eq!(world.error("a", "DELETE FROM items").await, "RS001 MOVED b 3");
    world.run("complete").await.exits(2).says(&["warehouse will see the cleanup of table tenants as deletes"]);
    world.ok("complete --yes").await;
    assert_eq!(world.sql("a", "SELECT t FROM items; TABLE tenants").await, ["1", "1"]);
}

#[tokio::test]
async fn uninstall_leaves_nothing() {
    let world = world().await;
    world.plan("test", &format!("sequences = 'leave'\n{PLAN}"));
    let before = world.dump("a", &["--schema-only"]).await;
    world.ok("run --until writes-switched").await;
    world.run("uninstall").await.exits(3).says(&["run `reshard complete` first"]);
    world.ok("complete --yes").await;
    world.sql("b", "CREATE VIEW own AS SELECT t FROM tenants WHERE reshard.owns(t)").await;
    world.run("uninstall").await.exits(3).says(&["on shard b, these use the schema reshard: view public.own\n"]);
    assert!(world.error("a", "INSERT INTO tenants VALUES (201)").await.starts_with("RS001"));
    world.sql("b", "DROP VIEW own").await;
    assert_eq!(world.ok("uninstall").await["shards"], json!(["a", "b"]));
    assert_eq!(world.ok("uninstall").await["shards"], json!([]));
    for shard in ["a", "b"] {
        assert_eq!(world.dump(shard, &["--schema-only"]).await, before);
    }
    world.run("run").await.exits(3).says(&["already holds rows"]);
}

#[tokio::test]
async fn the_demo_loses_nothing_and_cleans_up() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o1777)).unwrap();
    let demo = || {
        let mut demo = tokio::process::Command::new(env!("CARGO_BIN_EXE_reshard"));
        demo.args(["demo", "--json"])
            .env("TMPDIR", folder.path())
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::piped());
        demo.kill_on_drop(true).spawn().unwrap()
    };
    let servers =
        || std::fs::read_dir(&folder).unwrap().flatten().map(|entry| entry.path().join("data/postmaster.pid"));
    let audit = finish(demo()).await.exits(0).json;
    assert_eq!([&audit["lost"], &audit["unexpected"], &audit["leftovers"]], [0; 3]);
    assert!(audit["acknowledged"].as_u64().unwrap() > 10_000, "{audit}");
    assert!((0.25..0.45).contains(&audit["share_moved"].as_f64().unwrap()), "{audit}");
    assert_eq!(servers().count(), 0);

    let mut killed = demo();
    crate::support::until("its servers start", async || {
        servers().filter(|pid| pid.with_file_name("postmaster.opts").exists()).count() == 3
    })
    .await;
    killed.kill().await.unwrap();
    crate::support::until("its servers are gone", async || servers().count() == 0).await;
}

#[tokio::test]
async fn a_view_can_filter_by_owner_from_before_the_move() {
    for end in ["abort --yes", "run --until completed"] {
        let world = world().await;
        let stand_in =
            include_str!("../../docs/applications.md").split("```sql").nth(1).unwrap().split("```").next().unwrap();
        world.sql("a", &format!("{stand_in} CREATE VIEW own AS SELECT t FROM tenants WHERE reshard.owns(t)")).await;
        let owned = async || [world.sql("a", "TABLE own ORDER BY t").await, world.sql("b", "TABLE own").await].concat();
        for command in ["run --until verified", "switch writes", "rollback"] {
            world.ok(command).await;
            assert_eq!(owned().await, ["1", "200"]);
        }
        world.sql("a", "DROP VIEW own").await;
        world.ok(end).await;
        assert_eq!(world.sql("a", "SELECT min(t) FROM tenants WHERE reshard.owns(t)").await, ["1"]);
    }
}

#[tokio::test]
async fn a_terminal_that_closes_stops_the_driver_cleanly() {
    let world = World::together(&["a", "b"]).await;
    world.sql("a", "CREATE TABLE ev (id int PRIMARY KEY)").await;
    world.plan("test", "from.shards = ['a']\nto.shards = ['b']");
    let terminal = std::fs::File::open("/dev/ptmx").unwrap();
    let driver = world.command("run").stdin(terminal).spawn().unwrap();
    until("it is verified", async || world.run("status").await.json["phase"] == "verified").await;
    world.ok("verify").await;
    signal(&driver, nix::sys::signal::SIGHUP);
    finish(driver).await.exits(0);
}
