//! What a client sees at a shard that does not own its key, and in the moment of a switch.

use crate::support::{World, finish, rows};

const SCHEMA: &str =
    "CREATE TABLE ev (t int, id int, v int, PRIMARY KEY (t, id)); INSERT INTO ev VALUES (1, 1, 0), (200, 1, 0)";
const SPLIT: &str =
    "tables.ev = 't'\nfrom.shards = ['old']\nto = { scheme = 'range', splits = [100], shards = ['a', 'b'] }";
const IN_PLACE: &str = "scatter_queries = 'filtered'\ntables.ev = 't'\nfrom.shards = ['a']\nto = { scheme = 'range', splits = [100], shards = ['a', 'b'] }";
const WAITING: &str =
    "SELECT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND NOT granted)";

async fn in_place(settings: &str) -> World {
    let world = World::together(&["a", "b"]).await;
    world.sql("a", SCHEMA).await;
    world.plan("test", &format!("{IN_PLACE}\n{settings}"));
    world.ok("run --until reads-switched").await;
    world
}

#[tokio::test]
async fn a_client_with_the_old_map_is_told_moved() {
    let world = World::together(&["old", "a", "b"]).await;
    world.sql("old", &format!("{SCHEMA}; CREATE ROLE app; GRANT ALL ON ev TO app")).await;
    world.plan("test", SPLIT);
    world.ok("run --until verified").await;
    assert_eq!(world.error("b", "UPDATE ev SET v = 1").await, "RS001 MOVED old 1");
    let old_snapshot = world.client("old").await;
    old_snapshot.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM ev").await.unwrap();
    world.ok("switch writes").await;

    let late = old_snapshot.batch_execute("INSERT INTO ev VALUES (1, 2, 0)").await.unwrap_err();
    assert_eq!(late.as_db_error().unwrap().message(), "MOVED a 3");
    drop(old_snapshot);
    for phase in ["writes-switched", "completed"] {
        world.ok(&format!("run --until {phase}")).await;
        for session in ["SET ROLE app", "SET session_replication_role = replica"] {
            for (write, owner) in [
                ("INSERT INTO ev VALUES (200, 2, 0)", "b"),
                ("INSERT INTO ev VALUES (200, 1, 0) ON CONFLICT (t, id) DO UPDATE SET v = 1", "b"),
                ("UPDATE ev SET v = 1 WHERE t = 1", "a"),
                ("DELETE FROM ev WHERE t = 200", "b"),
                ("UPDATE ev SET v = 1 WHERE false", "a"),
                ("SELECT reshard.enter(200)", "b"),
            ] {
                assert_eq!(
                    world.error("old", &format!("{session}; {write}")).await,
                    format!("RS001 MOVED {owner} 3"),
                    "{write}"
                );
            }
        }
        assert!(world.error("old", "TRUNCATE ev").await.contains("the move test"));
        assert_eq!(world.error("a", "UPDATE ev SET t = 200").await, "RS001 MOVED b 3");
        assert_eq!(world.sql("old", "TABLE ev ORDER BY t").await, ["1|1|0", "200|1|0"]);
    }
    assert_eq!(
        world
            .sql("a", "TRUNCATE ev; SET ROLE app; SELECT *, reshard.owns(1), reshard.owns(200) FROM reshard.route(200)")
            .await,
        ["b|b|t|f"]
    );
}

#[tokio::test]
async fn writers_at_the_switch() {
    let world = in_place("cutover.max_pause = '20s'").await;
    let (in_flight, late) = (world.client("a").await, world.client("a").await);
    in_flight.batch_execute("BEGIN; INSERT INTO ev VALUES (200, 2, 0)").await.unwrap();
    let switch = world.spawn("switch writes");
    world.until("a", WAITING).await;
    world.sql("a", "SET lock_timeout = 1; INSERT INTO ev VALUES (1, 2, 0)").await;
    let (refused, ()) = tokio::join!(rows(&late, "INSERT INTO ev VALUES (200, 3, 0)"), async {
        world.until("a", "SELECT count(*) = 2 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted").await;
        in_flight.batch_execute("COMMIT").await.unwrap();
    });
    assert_eq!(refused.unwrap_err().as_db_error().unwrap().message(), "MOVED b 3");
    assert!(finish(switch).await.exits(0).json["pause_ms"].as_f64().unwrap() > 0.0);
    assert_eq!(world.sql("b", "SELECT t, id FROM ev ORDER BY id").await, ["200|1", "200|2"]);
}

#[tokio::test]
async fn prepared_transaction() {
    let world = in_place("cutover = { max_pause = '100ms', timeout = '1s' }").await;
    world.sql("a", "BEGIN; INSERT INTO ev VALUES (200, 2, 0); PREPARE TRANSACTION 'x'").await;
    world.run("switch writes").await.exits(1).says(&["gave up the switch", "prepared transaction 'x'"]);
    assert_eq!(world.ok("status").await["phase"], "reads-switched");
    world.sql("a", "INSERT INTO ev VALUES (200, 3, 0)").await;
    world.sql("a", "COMMIT PREPARED 'x'").await;
    world.plan("test", IN_PLACE);
    world.ok("switch writes").await;
    assert_eq!(world.sql("b", "SELECT id FROM ev ORDER BY id").await, ["1", "2", "3"]);
}

#[tokio::test]
async fn asynchronous_commit() {
    let world = in_place("").await;
    world.sql("a", "ALTER SYSTEM SET wal_writer_delay = '10s'").await;
    world.sql("a", "SELECT pg_reload_conf()").await;
    for (id, command) in [(2, "run --until caught-up"), (3, "switch writes")] {
        world.sql("a", &format!("SET synchronous_commit = off; INSERT INTO ev VALUES (200, {id}, 0)")).await;
        world.ok(command).await;
        assert_eq!(world.sql("b", "SELECT count(*) FROM ev").await, [id.to_string()]);
    }
}

/// Each writer holds the lock and then wants the hot row, or holds the hot row and then wants the lock.
#[tokio::test(flavor = "multi_thread")]
async fn a_hot_row_does_not_starve_the_switch() {
    let world = in_place("cutover.max_pause = '2s'").await;
    let writer = async |id: i32| {
        let (client, mut acknowledged) = (world.client("a").await, 0);
        let own_row = if id % 2 == 0 { "SELECT reshard.enter(200);" } else { "" };
        loop {
            match client
                .batch_execute(&format!("{own_row} UPDATE ev SET v = v + 1 WHERE t = 200; SELECT pg_sleep(0.002)"))
                .await
            {
                Ok(()) => acknowledged += 1,
                Err(error) if error.code().unwrap().code() == "RS001" => return acknowledged,
                Err(error) => assert_eq!(error.code().unwrap().code(), "40001"),
            }
        }
    };
    let switch = async {
        world.until("a", "SELECT v > 20 FROM ev WHERE t = 200").await;
        world.ok("switch writes").await
    };
    let (counts, _) = tokio::join!(futures_util::future::join_all((0..8).map(writer)), switch);
    assert_eq!(world.sql("b", "SELECT v FROM ev").await, [counts.iter().sum::<i32>().to_string()]);
}

#[tokio::test]
async fn a_guard_that_was_disabled_voids_the_verification() {
    let world = in_place("").await;
    world.sql("b", "ALTER TABLE ev DISABLE TRIGGER ALL; UPDATE ev SET v = 7").await;
    world.run("switch writes").await.exits(4).says(&["(t, id)=(200, 1)"]);
    assert_eq!(world.error("b", "UPDATE ev SET v = 8").await, "RS001 MOVED a 3");
    assert_eq!(world.sql("a", "SELECT * FROM reshard.route(200)").await, ["a|a"]);
    assert_eq!(world.sql("a", "SELECT v FROM ev WHERE t = 200").await, ["0"], "damage to a copy reached its owner");
}

#[tokio::test]
async fn reference_table_and_echo() {
    let world = World::together(&["a", "b", "c", "d"]).await;
    for shard in ["a", "b"] {
        world.sql(shard, "CREATE TABLE ev (t int PRIMARY KEY); CREATE TABLE country (c text PRIMARY KEY); INSERT INTO country VALUES ('fr')").await;
    }
    let range = |shards| format!("{{ scheme = 'range', splits = [100], shards = {shards} }}");
    world.plan(
        "test",
        &format!(
            "tables = {{ ev = 't', country.reference = true }}\nfrom = {}\nto = {}",
            range("['a', 'b']"),
            range("['c', 'd']")
        ),
    );
    world.ok("run --until verified").await;
    let mut countries = vec!["fr"];
    // The application writes each shard in turn, and a switch may fall between them.
    for (country, written, command) in [
        ("de", &["a", "b"][..], "switch writes"),
        ("es", &["c"], "rollback"),
        ("it", &["a"], "switch writes"),
        ("nl", &["d", "c"], "run --until caught-up"),
    ] {
        for shard in written {
            world.sql(shard, &format!("INSERT INTO country VALUES ('{country}')")).await;
        }
        world.ok(command).await;
        countries.push(country);
        countries.sort();
        for shard in ["a", "b", "c", "d"] {
            assert_eq!(world.sql(shard, "TABLE country ORDER BY c").await, countries, "on {shard} after {command}");
        }
    }
    assert!(world.error("b", "INSERT INTO country VALUES ('pt')").await.starts_with("RS001 MOVED c"));
}

/// The ids are drawn by a writer that the switch waits for, so after all that it does ahead of the pause.
#[tokio::test]
async fn ids_drawn_at_the_last_moment_are_not_issued_again() {
    let world = World::together(&["a", "b"]).await;
    world.sql("a", "CREATE TABLE ev (id serial PRIMARY KEY)").await;
    world.plan("test", "from.shards = ['a']\nto.shards = ['b']\ncutover.max_pause = '20s'");
    world.ok("run --until reads-switched").await;
    let in_flight = world.client("a").await;
    in_flight.batch_execute("BEGIN; INSERT INTO ev DEFAULT VALUES").await.unwrap();
    let switch = world.spawn("switch writes");
    world.until("a", WAITING).await;
    in_flight.batch_execute("INSERT INTO ev SELECT FROM generate_series(1, 9); COMMIT").await.unwrap();
    finish(switch).await.exits(0);
    assert_eq!(world.sql("b", "INSERT INTO ev DEFAULT VALUES RETURNING id").await, ["11"]);
}

/// Each attempt holds moving writers up, so there must not be one after another.
#[tokio::test]
async fn a_long_transaction_is_named_and_waited_out_with_no_further_pause() {
    let world = in_place("cutover = { max_pause = '200ms', timeout = '3s' }").await;
    let (long, staying) = (world.client("a").await, world.client("a").await);
    long.batch_execute("SET application_name = 'report'; BEGIN; INSERT INTO ev VALUES (200, 2, 0)").await.unwrap();
    staying.batch_execute("SET lock_timeout = 1; BEGIN; INSERT INTO ev VALUES (1, 2, 0)").await.unwrap();
    let mut switch = world.spawn("switch writes");
    while switch.try_wait().unwrap().is_none() {
        staying
            .batch_execute(
                "SELECT reshard.enter(1); UPDATE ev SET v = v + 1 WHERE t = 1 AND id = 1; SELECT pg_sleep(0.005)",
            )
            .await
            .unwrap();
    }
    let ran = finish(switch).await.exits(1).says(&["gave up the switch", "application \"report\""]);
    assert_eq!(ran.stderr.matches("the attempt was undone").count(), 1, "{}", ran.stderr);
    long.batch_execute("COMMIT").await.unwrap();
    world.plan("test", IN_PLACE);
    world.ok("switch writes").await;
    staying.batch_execute("COMMIT").await.unwrap();
}

#[tokio::test]
async fn autovacuum_holds_up_neither_the_guards_nor_the_switch() {
    let world = World::together(&["a", "b"]).await;
    let crawl = "autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1, autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0";
    world
        .sql(
            "a",
            &format!("{SCHEMA}; ALTER TABLE ev SET ({crawl}); INSERT INTO ev SELECT 1, generate_series(2, 50000), 0"),
        )
        .await;
    world.sql("a", "ALTER SYSTEM SET autovacuum_naptime = 1").await;
    world.sql("a", "SELECT pg_reload_conf()").await;
    world.plan("test", IN_PLACE);
    for command in ["run --until verified", "switch writes"] {
        world.until("a", "SELECT EXISTS (SELECT FROM pg_stat_progress_vacuum WHERE relid = 'ev'::regclass)").await;
        let mut running = world.spawn(command);
        while running.try_wait().unwrap().is_none() {
            world
                .sql(
                    "a",
                    "SET lock_timeout = '400ms'; UPDATE ev SET v = 1 WHERE t = 1 AND id = 1; SELECT pg_sleep(0.02)",
                )
                .await;
        }
        assert!(finish(running).await.exits(0).json["pause_ms"].as_f64().unwrap() < 500.0);
    }
}

#[tokio::test]
async fn a_rehearsal_pauses_writers_and_changes_nothing() {
    let world = in_place("cutover.max_pause = '20s'").await;
    let (in_flight, late) = (world.client("a").await, world.client("a").await);
    in_flight.batch_execute("BEGIN; INSERT INTO ev VALUES (200, 2, 0)").await.unwrap();
    let rehearsal = world.spawn("switch writes --rehearse");
    world.until("a", WAITING).await;
    let (accepted, ()) = tokio::join!(rows(&late, "INSERT INTO ev VALUES (200, 3, 0)"), async {
        world.until("a", "SELECT count(*) = 2 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted").await;
        in_flight.batch_execute("SELECT pg_sleep(0.2); COMMIT").await.unwrap();
    });
    accepted.unwrap();
    let answer = finish(rehearsal).await.exits(0).json;
    assert!(
        answer["pause_ms"].as_f64().unwrap() > 200.0 && answer["epoch"] == 2 && answer["phase"] == "reads-switched",
        "{answer}"
    );
    assert_eq!(world.error("b", "INSERT INTO ev VALUES (200, 4, 0)").await, "RS001 MOVED a 2");
    world.ok("switch writes").await;
    world.run("switch writes --rehearse").await.exits(3);
}

#[tokio::test]
async fn a_switch_needs_a_way_back() {
    let mut world = World::together(&["a", "b"]).await;
    world.sql("a", "CREATE ROLE mover LOGIN SUPERUSER REPLICATION PASSWORD 'p'; ALTER ROLE mover SET session_replication_role = replica").await;
    world.sql("a", &format!("ALTER DATABASE a OWNER TO mover; GRANT CREATE ON SCHEMA public TO mover; SET ROLE mover; {SCHEMA}; RESET ROLE; ALTER ROLE mover NOSUPERUSER")).await;
    let own =
        world.shards.insert("a".into(), format!("postgres://mover:p@127.0.0.1:{}/a", world.servers[0].port)).unwrap();
    world.plan("test", IN_PLACE);
    world.shards.insert("a".into(), own);
    world.ok("run --until verified").await;
    world.sql("a", "REVOKE DELETE ON ev FROM mover").await;
    world.run("switch writes").await.exits(5).says(&["the way back does not work for table ev", "permission denied"]);
    world.sql("a", "INSERT INTO ev VALUES (200, 2, 0); GRANT DELETE ON ev TO mover").await;
    world.ok("switch writes").await;
}
