//! What an operator sees: the history, the logs, the screen, and the names of connections.

use crate::copy::{EV, filled, split};
use crate::support::{finish, until};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};

fn lines(history: &Value, kind: &str) -> Vec<String> {
    let events = history["events"].as_array().unwrap().iter().filter(|event| event["kind"] == kind);
    events.map(|event| event["text"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn the_history_has_who_asked_for_what_and_each_step() {
    let world = split(&filled(400, 10), "").await;
    world.run("history").await.exits(3).says(&["has not started"]);
    let began = jiff::Timestamp::now();
    world.ok("run --until caught-up").await;
    world.run("switch writes").await.exits(3);
    world.ok("throttle plan.toml 5MB/s").await;
    world.damage("a", "UPDATE ev SET v = 'y' WHERE id = 7").await;
    world.run("verify").await.exits(4);
    world.ok("verify --repair").await;
    let driver = world.driver().await;
    let switch = world.spawn("switch writes");
    let pids = [&switch, &driver].map(|process| format!("[{}]", process.id().unwrap()));
    finish(switch).await.exits(0);

    let history = world.ok("history").await;
    assert_eq!(
        lines(&history, "wish"),
        ["run --until caught-up", "switch writes", "verify", "verify --repair", "run", "switch writes"]
    );
    assert_eq!(
        lines(&history, "answer")[..3],
        ["run --until caught-up: done", "switch writes: refused", "verify: exit 4"]
    );
    assert_eq!(lines(&history, "steering"), ["throttle 5.0 MB/s from each shard"]);
    let verifications = lines(&history, "verification");
    assert!(
        verifications[0].contains("checksums differ") && verifications[1].contains("equal, in 400 moving rows"),
        "{verifications:?}"
    );
    let events = history["events"].as_array().unwrap();
    let of = |text: &str| events.iter().rfind(|event| event["text"].as_str().unwrap().starts_with(text)).expect(text);
    assert!(of("verify: exit 4")["detail"].as_str().unwrap().contains("(t, id)=(7, 7)"));
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap().unwrap().name;
    for (event, pid) in [of("switch writes: done"), of("close the gates and decide")].into_iter().zip(pids) {
        let who = event["who"].as_str().unwrap();
        assert!(who.contains(&format!("{user}@")) && who.ends_with(&pid) && event["role"] == "postgres", "{event}");
    }
    let times: Vec<jiff::Timestamp> =
        events.iter().map(|event| event["at"].as_str().unwrap().parse().unwrap()).collect();
    assert!(times.is_sorted() && began < times[0] && times[times.len() - 1] < jiff::Timestamp::now());
    assert_eq!(world.ok("history --last 2").await["events"].as_array().unwrap()[..], events[events.len() - 2..]);
}

#[tokio::test]
async fn a_control_database_with_only_the_first_migration_opens() {
    let world = split(&filled(400, 10), "").await;
    world.ok("run --until verified").await;
    let older = "DROP TABLE reshard.event; DELETE FROM reshard.migrations WHERE version > 1;
                 UPDATE reshard.move SET progress = progress - '{tables, tables_done, tables_total, flows}'::text[]";
    for command in ["resume", "switch writes"] {
        world.sql("a", older).await;
        assert_eq!(world.ok("status").await["phase"], "verified");
        assert_eq!(world.ok("history").await["events"], serde_json::json!([]));
        world.ok(command).await;
        assert_eq!(world.ok("history").await["events"][0]["text"], command);
    }
    crate::copy::assert_split(&world).await;
}

#[tokio::test]
async fn logs_come_as_json_and_every_connection_has_a_name() {
    let world = split(&filled(400, 10), "").await;
    world.sql("old", "ALTER SYSTEM SET log_connections = on").await;
    world.sql("old", "SELECT pg_reload_conf()").await;
    world.until("old", "SELECT current_setting('log_connections') = 'on'").await;
    let before = world.servers[0].log().len();
    let moved = world.run("run --until writes-switched --log-format json").await.exits(0);
    let refused = world.run("abort --yes --log-format json").await.exits(3);
    let logs: Vec<Value> =
        (moved.stderr + &refused.stderr).lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(logs.iter().any(|line| line["level"] == "INFO" && line["message"] == "phase verified"), "{logs:?}");
    let last = logs.last().unwrap();
    assert!(last["level"] == "ERROR" && last["exit_code"] == 3 && last["timestamp"].is_string(), "{last}");
    for command in ["status", "history", "check", "complete --yes", "uninstall"] {
        world.ok(command).await;
    }
    let log = world.servers[0].log();
    let logins: Vec<_> = log[before..].lines().filter(|line| line.contains("connection authorized")).collect();
    assert!(logins.len() > 20 && logins.iter().all(|line| line.contains("application_name=reshard ")), "{logins:#?}");
}

#[tokio::test]
async fn the_watch_shows_tables_flows_and_what_holds_the_copy() {
    let hostile = "CREATE TABLE \"\x1b[31m\" (t int PRIMARY KEY); INSERT INTO \"\x1b[31m\" VALUES (1)";
    let health = r#"throttle = { copy = "300kB/s", health_query = "SELECT to_regnamespace('ill') IS NULL" }"#;
    let world = split(&format!("{}; {hostile}", filled(4000, 978)), health).await;
    let _driver = world.driver().await;
    let mut watch = world.reshard(["status", "--watch", "plan.toml"]).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut wait_for = async |phrases: &[&str]| loop {
        let line = tokio::time::timeout(crate::support::PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap();
        assert!(line.chars().count() < 80 && !line.contains('\x1b'), "{line:?}");
        if phrases.iter().all(|phrase| line.contains(phrase)) {
            break;
        }
    };
    wait_for(&["[COPY] > catch up"]).await;
    wait_for(&["\\u{1b}[31m", "100%"]).await;
    wait_for(&["ev ", "[#", ".]", "% of"]).await;
    wait_for(&["old -> a", "█", " s "]).await;
    world.sql("b", "CREATE SCHEMA ill").await;
    wait_for(&["held", "shard b: health_query is not true"]).await;
    wait_for(&["next", "wait for phase verified"]).await;
    drop(lines);
    assert!(watch.wait().await.unwrap().success());
}

#[tokio::test]
async fn each_flow_has_its_own_rows_and_lag() {
    let world = split(EV, "").await;
    world.ok("run --until verified").await;
    let (_driver, blocker) = (world.driver().await, world.client("b").await);
    blocker.batch_execute("BEGIN; LOCK ev").await.unwrap();
    world.sql("old", "INSERT INTO ev SELECT t, t FROM generate_series(97, 101) t").await;
    let flows = async || world.ok("status").await["flows"].clone();
    until("only b lags", async || {
        let flows = flows().await;
        flows[1]["lag_seconds"].as_f64() > Some(1.0) && flows[0]["lag_seconds"].as_f64() < Some(0.25)
    })
    .await;
    drop(blocker);
    until("both have their rows", async || {
        flows().await.as_array().unwrap().iter().map(|flow| &flow["rows"]).eq([3, 2].map(Value::from).iter())
    })
    .await;
}
