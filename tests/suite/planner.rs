//! `reshard plan`: its plans are checked and run, and its forecasts held against what the shards then have.

use crate::analyze::assert_near;
use crate::support::{World, finish};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::process::Stdio;
use tokio::io::AsyncWriteExt;

/// 400 tenants, of which the first are the largest and have the widest rows.
const NOTES: &str = "CREATE TABLE notes (t int NOT NULL, n int, body text NOT NULL, PRIMARY KEY (t, n)) WITH (autovacuum_enabled = off);
    INSERT INTO notes SELECT t, n, repeat('x', 2000 / (t + 9)) FROM generate_series(1, 400) t, generate_series(1, 5 + 200 / (t + 4)) n";
/// What a binary COPY of `notes` carries, less its framing.
const BYTES: &str = "coalesce(sum(20 + length(body)), 0)";

/// Writes `plan.toml` anew, with the one before as `last.toml`.
async fn plan(world: &World, arguments: &str) -> Value {
    let path = |name| world.folder.path().join(name);
    drop(std::fs::rename(path("plan.toml"), path("last.toml")));
    world.advise(&format!("plan {arguments} --output plan.toml")).await.exits(0).json
}

fn settings(proposal: &Value) -> Value {
    toml::from_str(proposal["plan"].as_str().unwrap()).unwrap()
}

fn sizes(forecast: &Value, field: &str) -> BTreeMap<String, f64> {
    let size = |it: &Value| (it["shard"].as_str().unwrap().to_owned(), it[field].as_f64().unwrap());
    forecast["shards"].as_array().unwrap().iter().filter(|it| it["retired"] == false).map(size).collect()
}

fn skew(sizes: &BTreeMap<String, f64>) -> f64 {
    sizes.values().copied().fold(0.0, f64::max) * sizes.len() as f64 / sizes.values().sum::<f64>()
}

/// Runs the plan, and gives the shards' real sizes, which must be those of the forecast.
async fn complete(world: &World, proposal: &Value) -> BTreeMap<String, f64> {
    world.ok("run --until completed").await;
    let expected = sizes(&proposal["forecast"], "after_bytes");
    for (shard, bytes) in &expected {
        assert_eq!(world.sql(shard, &format!("SELECT {BYTES} FROM notes")).await, [bytes.to_string()], "{shard}");
    }
    expected
}

/// The owners of keys under `plan.toml`.
async fn route(world: &World, keys: &[String]) -> Vec<(String, String)> {
    let arguments = ["route", "plan.toml"].into_iter().chain(keys.iter().map(String::as_str));
    let lines = String::from_utf8(world.reshard(arguments).output().await.unwrap().stdout).unwrap();
    let owners = lines.lines().map(|line| line.split('\t').map(str::to_owned).collect::<Vec<_>>());
    owners.map(|fields| (fields[1].clone(), fields[2].clone())).collect()
}

#[tokio::test]
async fn a_chain_of_plans_runs_as_forecast() {
    let world = World::together(&["main", "s0", "s1", "s2", "big"]).await;
    world.sql("main", NOTES).await;
    let first = plan(&world, "@main --key t").await;
    let password = world.shards["main"].parse::<tokio_postgres::Config>().unwrap().get_password().unwrap().to_vec();
    assert!(!first.to_string().contains(str::from_utf8(&password).unwrap()));
    assert_eq!(first["variables"], json!({ "main": "MAIN_URL", "s0": "S0_URL", "s1": "S1_URL" }));
    assert!(skew(&complete(&world, &first).await) < 1.05);

    let text = format!("{}\n[throttle]\ncopy = '1MB/s'", first["plan"].as_str().unwrap());
    std::fs::write(world.folder.path().join("plan.toml"), text).unwrap();
    let unstated = plan(&world, "last.toml --add s2").await;
    assert!(unstated["decisions"][0].as_str().unwrap().contains("scatter_queries"));
    world.run("check").await.exits(3).says(&["scatter_queries"]);
    world.advise("plan last.toml --add s2 --output plan.toml").await.exits(2).says(&["never overwritten"]);
    std::fs::remove_file(world.folder.path().join("plan.toml")).unwrap();

    let grown = plan(&world, "last.toml --add s2 --scatter-queries-filtered").await;
    let forecast = &grown["forecast"];
    assert_eq!(settings(&grown)["throttle"]["copy"], "1MB/s");
    assert_eq!(world.ok("run --dry-run").await["forecast"], *forecast);
    assert_near(&forecast["share_moved"], 1.0 / 3.0, 0.03);
    assert_eq!(forecast["share_moved"], forecast["least_share"]);
    assert_near(
        &forecast["copy_seconds"],
        sizes(forecast, "before_bytes").into_values().fold(0.0, f64::max) / 1e6,
        1e-9,
    );
    assert!(skew(&complete(&world, &grown).await) < 1.03);
    let stale = world.advise("plan last.toml --shards 4").await.exits(0).json;
    assert!(stale["warnings"][0].as_str().unwrap().contains("publishes another placement"));

    let from_the_map = plan(&world, "@s1 --isolate 1 --add big --drain s0 --scatter-queries-filtered").await;
    let mut sizes = complete(&world, &from_the_map).await;
    assert_eq!(world.sql("big", "SELECT DISTINCT t FROM notes").await, ["1"]);
    sizes.remove("big");
    assert!(sizes.len() == 2 && skew(&sizes) < 1.03, "{sizes:?}");
    world.advise("plan plan.toml --rebalance").await.exits(3).says(&["no move would help"]);
}

/// Puts `notes` on s0, s1 and s2 as a placement has it, and makes that the `[to]` of `plan.toml`.
async fn spread(world: &World, placement: &str) {
    world.plan(
        "last",
        &format!("scatter_queries = 'filtered'\nfrom.shards = ['old']\nto = {{ {placement} }}\ntables.'*' = 't'"),
    );
    let owners = route(world, &Vec::from_iter((1..=400).map(|key| key.to_string()))).await;
    for shard in ["s0", "s1", "s2"] {
        let keys = owners.iter().zip(1..).filter(|((_, to), _)| to == shard).map(|(_, key)| key).collect::<Vec<u32>>();
        world.sql(shard, &format!("DROP TABLE IF EXISTS notes; {NOTES} WHERE t = ANY (ARRAY{keys:?}::int[])")).await;
    }
    std::fs::copy(world.folder.path().join("plan.toml"), world.folder.path().join("spread.toml")).unwrap();
}

#[tokio::test]
async fn an_eleventh_shard_takes_about_90_of_1000_slots() {
    let names: Vec<_> = (0..10).map(|n| format!("s{n}")).collect();
    let world = World::together(&Vec::from_iter(names.iter().map(String::as_str).chain(["old"]))).await;
    world.plan(
        "last",
        &format!(
            "from.shards = ['old']\nto = {{ scheme = 'slots', count = 1000, shards = {names:?} }}\ntables.'*' = 't'"
        ),
    );
    let mut shares = BTreeMap::<String, String>::new();
    for keys in Vec::from_iter((0..100_000).map(|key| key.to_string())).chunks(20_000) {
        route(&world, keys)
            .await
            .into_iter()
            .zip(keys)
            .for_each(|((_, to), key)| *shares.entry(to).or_default() += &format!(",{key}"));
    }
    for (shard, keys) in shares {
        world.sql(&shard, &format!("CREATE TABLE keys AS SELECT unnest('{{{}}}'::int[]) t", &keys[1..])).await;
    }
    let grown = plan(&world, "last.toml --add s10").await;
    let length = |range: &Value| match range.as_str().unwrap().split_once('-') {
        Some((first, last)) => last.parse::<u32>().unwrap() - first.parse::<u32>().unwrap() + 1,
        None => 1,
    };
    let taken: u32 = settings(&grown)["to"]["slots"]["s10"].as_array().unwrap().iter().map(length).sum();
    assert!((85..=96).contains(&taken), "{taken}");
    assert!(grown["forecast"]["flows"].as_array().unwrap().iter().all(|flow| flow["target"] == "s10"));
}

#[tokio::test]
async fn every_scheme_grows_shrinks_and_evens_out() {
    let world = World::together(&["old", "s0", "s1", "s2", "s3"]).await;
    world.sql("old", NOTES).await;
    let tenants = world.sql("old", &format!("SELECT t, {BYTES} FROM notes GROUP BY t")).await;
    let (keys, bytes): (Vec<_>, Vec<_>) = tenants
        .iter()
        .map(|row| row.split_once('|').unwrap())
        .map(|(t, it)| (t.to_owned(), it.parse::<f64>().unwrap()))
        .unzip();
    let all: f64 = bytes.iter().sum();
    // The sizes after a change, and the bytes of each flow, by the router and PostgreSQL's sums.
    let change = async |arguments: &str| {
        let proposal = plan(&world, &format!("spread.toml {arguments}")).await;
        let (mut after, mut flows) = (BTreeMap::<String, f64>::new(), BTreeMap::<_, f64>::new());
        for ((from, to), bytes) in route(&world, &keys).await.into_iter().zip(&bytes) {
            *after.entry(to.clone()).or_default() += bytes;
            if from != to {
                *flows.entry((from, to)).or_default() += bytes;
            }
        }
        assert_eq!(after, sizes(&proposal["forecast"], "after_bytes"), "{arguments}");
        assert_near(&proposal["forecast"]["share_moved"], flows.values().sum::<f64>() / all, 1e-9);
        (after, flows, sizes(&proposal["forecast"], "before_bytes"))
    };
    // Each starts uneven.
    for (scheme, more) in [
        ("slots", ", count = 1000, slots = { s0 = ['0-599'], s1 = ['600-799'], s2 = ['800-999'] }"),
        ("range", ", splits = [100, 200]"),
        ("range", ", hash = 'sha256', splits = [1000000000000000000, '9300000000000000000']"),
        ("ring", ", weights = { s0 = 3 }"),
        ("rendezvous", ", pins = { s0 = [1, 2, 3, 4, 5, 6, 7, 8] }"),
        ("jump", ", pins = { s0 = [1, 2, 3, 4, 5, 6, 7, 8] }"),
        ("modulo", ", pins = { s0 = [1, 2, 3, 4, 5, 6, 7, 8] }"),
    ] {
        println!("{scheme}{more}");
        spread(&world, &format!("scheme = '{scheme}', shards = ['s0', 's1', 's2']{more}")).await;
        let (after, flows, before) = change("--rebalance").await;
        let excess: f64 = before.values().map(|bytes| (bytes - all / 3.0).max(0.0)).sum();
        assert!(skew(&before) > 1.2 && skew(&after) < 1.06, "{before:?} to {after:?}");
        assert!(flows.values().sum::<f64>() < excess * if scheme == "ring" { 1.6 } else { 1.05 }, "{flows:?}");

        let (after, flows, _) = change(if scheme == "modulo" { "--add s3 --scheme slots" } else { "--add s3" }).await;
        assert!(after["s3"] > 0.1 * all && flows.keys().all(|(_, to)| to == "s3"), "{flows:?}");
        world.ok("check").await;

        let (after, flows, _) = change("--drain s2").await;
        assert!(after.len() == 2 && (scheme == "modulo" || flows.keys().all(|(from, _)| from == "s2")), "{flows:?}");

        let (after, flows, _) = change("--isolate 9 --add s3").await;
        assert_eq!((after["s3"], flows.len()), (bytes[keys.iter().position(|key| key == "9").unwrap()], 1));

        if ["ring", "rendezvous", "jump"].contains(&scheme) {
            world.advise("plan spread.toml --split s1").await.exits(2).says(&["cannot be split", "--add"]);
        } else {
            let (after, flows, before) = change("--split s1 --add s3").await;
            assert_eq!(Vec::from_iter(flows.into_keys()), [("s1".to_owned(), "s3".to_owned())]);
            assert_near(&json!(after["s3"]), before["s1"] / 2.0, if scheme == "modulo" { 0.4 } else { 0.15 });
        }
    }

    spread(&world, "scheme = 'jump', hash = 'murmur3', shards = ['s0', 's1', 's2']").await;
    let inferred = settings(&plan(&world, "@s0 @s1 @s2 --key t --add s3").await);
    assert_eq!(inferred["from"], json!({ "scheme": "jump", "hash": "murmur3", "shards": ["s0", "s1", "s2"] }));
    world.advise("plan @s1 @s0 @s2 --key t --add s3").await.exits(3).says(&["Write a plan whose `[to]`"]);

    let directory = "scatter_queries = 'filtered'\ntables.'*' = 't'\nfrom.pins.s1 = [999]
        to = { scheme = 'directory', shards = ['s0', 's1', 's2'], pins.s0 = [999] }";
    world.plan("last", directory);
    let key: i64 = world.sql("s1", "SELECT min(t) FROM notes").await[0].parse().unwrap();
    let moved = settings(&plan(&world, &format!("last.toml --isolate {key} --onto s2")).await);
    assert_eq!(
        [&moved["from"]["pins"], &moved["to"]["pins"]],
        [&json!({ "s0": [999], "s1": [key] }), &json!({ "s0": [999], "s2": [key] })]
    );
    world.ok("check").await;
    world.plan("last", directory);
    let drained = plan(&world, "last.toml --drain s1").await;
    assert_eq!(sizes(&drained["forecast"], "after_bytes")["s1"], 0.0);
    world.ok("check").await;

    for (arguments, phrase) in [
        ("--drain s9", "s9 is not among the shards in service: s0, s1, s2"),
        ("--add s1", "in service already"),
        ("--drain s0 --drain s1 --drain s2", "no shard would be left"),
        ("--isolate acme", "no value of the shard key"),
        ("--shards 2", "--drain"),
        ("--key n --rebalance", "a shard key already"),
        ("--scheme ring --hash identity", "`identity` cannot"),
        ("--name last", "say what is to change"),
    ] {
        world.advise(&format!("plan spread.toml {arguments}")).await.exits(2).says(&[phrase]);
    }
}

#[tokio::test]
async fn a_first_plan_classifies_every_table() {
    let world = World::together(&["main", "a", "b"]).await;
    let setup = r#"CREATE TABLE countries (code text PRIMARY KEY);
        CREATE TABLE tenants (id uuid PRIMARY KEY, country text REFERENCES countries);
        CREATE TABLE orders (id int PRIMARY KEY, tenant_id uuid REFERENCES tenants) PARTITION BY HASH (id);
        CREATE TABLE orders_0 PARTITION OF orders FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        CREATE SCHEMA "Bil ling";
        CREATE TABLE "Bil ling".U&"in\000A'voices"" # ""*" (n int PRIMARY KEY, "Paid By" uuid NOT NULL REFERENCES tenants);
        CREATE TABLE transfers (payer uuid NOT NULL REFERENCES tenants, payee uuid NOT NULL REFERENCES tenants);
        CREATE TABLE lines (order_id int REFERENCES orders);
        CREATE TABLE schema_migrations (version text PRIMARY KEY);
        CREATE UNLOGGED TABLE cache (tenant_id uuid);
        CREATE TABLE audit (id int PRIMARY KEY, entry text);
        ALTER TABLE audit ALTER entry SET STORAGE EXTERNAL;
        INSERT INTO audit VALUES (1, repeat('x', 17000000));
        INSERT INTO countries VALUES ('nz');
        INSERT INTO tenants SELECT md5(n::text)::uuid, 'nz' FROM generate_series(1, 50) n;
        INSERT INTO orders SELECT n, CASE WHEN n > 20 THEN md5((1 + n % 50)::text)::uuid END FROM generate_series(1, 200) n"#;
    world.sql("main", setup).await;
    let proposal = plan(&world, "@main --key TENANT_ID --add a=@a b").await;
    let expected = json!({
        "tenants": "id", "orders": "tenant_id", "transfers": "payee", "lines": "tenant_id",
        "\"Bil ling\".\"in\n'voices\"\" # \"\"*\"": "\"Paid By\"",
        "countries": { "reference": true }, "schema_migrations": { "reference": true },
        "audit": { "home": { "from": "main", "to": "a" } }, "cache": { "ignore": true },
    });
    assert_eq!((&settings(&proposal)["tables"], &settings(&proposal)["to"]["null_key"]), (&expected, &json!("a")));
    let decisions = proposal["decisions"].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
    let subjects: Vec<_> = decisions.map(|it| it.split(' ').nth(1).unwrap()).collect();
    assert_eq!(subjects, ["audit", "cache", "lines", "transfers", "of"], "{:#}", proposal["decisions"]);

    let refused =
        world.run("check").await.exits(3).says(&[r#"ALTER TABLE "public"."lines" ADD COLUMN "tenant_id" uuid"#]);
    assert_eq!(refused.json["problems"].as_array().unwrap().len(), 1);
    world.sql("main", "ALTER TABLE lines ADD tenant_id uuid").await;
    assert_eq!(world.ok("run --dry-run").await["forecast"]["flows"], proposal["forecast"]["flows"]);

    world.advise("plan @main").await.exits(2).says(&["--key"]);
    world.advise("plan @a --key id").await.exits(3).says(&["has no tables"]);
    let mistyped = world.advise("plan @main --key id --add postgres://u:hunter2@db/x?a=b").await.exits(2);
    assert!(!format!("{mistyped:?}").contains("hunter2"));
}

#[tokio::test]
async fn ranges_of_dates_and_of_text_are_cut_at_the_median_of_a_sample() {
    let world = World::together(&["main", "s0", "s1"]).await;
    let setup = r#"CREATE TABLE log AS SELECT timestamptz '2026-01-01Z' + n * interval '1 min' AS at, n AS site,
        E'"\n' || md5((n % 500)::text) AS who, repeat('x', CASE WHEN n <= 10000 THEN 600 ELSE 1 END) FROM generate_series(1, 50000) n"#;
    world.sql("main", setup).await;
    for key in ["at", "who --scheme range", "site --key who"] {
        let proposal = plan(&world, &format!("@main --sample 3MB --key {key}")).await;
        let exact = world.ok("run --dry-run").await["forecast"].clone();
        assert_eq!((&proposal["forecast"]["sampled"], &exact["sampled"]), (&json!(true), &json!(false)));
        assert!(skew(&sizes(&exact, "after_bytes")) < 1.15, "{exact:#}");
        assert_near(&proposal["forecast"]["bytes_moving"], exact["bytes_moving"].as_f64().unwrap(), 0.15);
    }
}

async fn compare(arguments: &str, keys: &str) -> crate::support::Ran {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_reshard"));
    command.args(["plan", "--compare", "--json"]).args(arguments.split(' '));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(keys.as_bytes()).await.unwrap();
    finish(child).await
}

#[tokio::test]
async fn schemes_are_compared_without_a_database() {
    let found = compare("--synthetic 10000", "").await.exits(0).json;
    assert_eq!(found["schemes"].as_array().unwrap().len(), 7);
    for row in found["schemes"].as_array().unwrap() {
        assert_near(&row["add"]["share_moved"], if row["scheme"] == "modulo" { 0.8 } else { 0.2 }, 0.15);
    }
    let weighted: String = (0..100).map(|n| format!("key{n}\r\n")).chain(["whale\t299\nwhale\n".to_owned()]).collect();
    let found = compare("--keys - --shards 2", &weighted).await.exits(0).json;
    assert_eq!((&found["keys"], &found["largest_key_share"]), (&json!(101), &json!(0.75)));
    assert_eq!((&found["schemes"][1]["scheme"], &found["schemes"][1]["skew"]), (&json!("slots"), &json!(1.5)));

    let dates: String = (1..=28).map(|day| format!("2026-02-{day:02}\n")).collect();
    assert_eq!(compare("--keys -", &dates).await.exits(0).json["schemes"].as_array().unwrap().len(), 1);
    compare("--keys -", "a\nb\tmany").await.exits(2).says(&["line 2"]);
    compare("--keys -", "").await.exits(2).says(&["no keys"]);
}
