//! `reshard analyze`, on data whose skew is known.

use crate::support::{SETTINGS, World};
use reshard::demo::server::Server;
use serde_json::{Value, json};

/// Tenant 7 has a quarter of the orders. No table is ever analyzed.
const SHOP: &str = r#"
    CREATE TABLE tenants (id serial PRIMARY KEY, name text) WITH (autovacuum_enabled = off);
    CREATE TABLE orders (id bigserial PRIMARY KEY, tenant_id int NOT NULL REFERENCES tenants, status text, coupon int,
        seller int NOT NULL DEFAULT 999, made timestamptz) WITH (autovacuum_enabled = off);
    CREATE INDEX ON orders (tenant_id);
    CREATE TABLE "Ev ents" (tenant_id int REFERENCES tenants, day int, body text) PARTITION BY RANGE (day);
    CREATE TABLE early PARTITION OF "Ev ents" FOR VALUES FROM (0) TO (5);
    CREATE TABLE late PARTITION OF "Ev ents" DEFAULT;
    CREATE TABLE countries (code text PRIMARY KEY);
    INSERT INTO tenants (name) SELECT 't' || n FROM generate_series(1, 300) n;
    INSERT INTO orders (tenant_id, status, coupon, seller, made)
    SELECT CASE WHEN n % 4 = 0 THEN 7 ELSE 1 + abs(hashint4(n)) % 300 END, (ARRAY['new', 'paid', 'gone'])[1 + n % 3],
           CASE WHEN n % 10 = 0 THEN abs(hashint4(n)) END, CASE WHEN n % 5 < 2 THEN 999 ELSE abs(hashint4(n)) % 500 END,
           timestamptz '2026-01-01Z' + n * interval '1 min' FROM generate_series(1, 8000) n;
    INSERT INTO "Ev ents" SELECT 1 + n % 300, n % 10, 'x' FROM generate_series(1, 900) n"#;

fn candidate<'a>(found: &'a Value, column: &str) -> &'a Value {
    found["candidates"].as_array().unwrap().iter().find(|it| it["column"] == column).expect(column)
}

fn traps(found: &Value, column: &str) -> Vec<String> {
    let kinds = candidate(found, column)["traps"].as_array().unwrap().iter();
    kinds.map(|trap| trap["kind"].as_str().unwrap().to_owned()).collect()
}

#[track_caller]
pub fn assert_near(found: &Value, expected: f64, tolerance: f64) {
    assert!((found.as_f64().unwrap() - expected).abs() <= tolerance * expected, "{found} is not near {expected}");
}

#[tokio::test]
async fn it_ranks_keys_names_their_traps_and_counts_queries() {
    let server = Server::start(&format!("{SETTINGS}\nshared_preload_libraries = pg_stat_statements")).await.unwrap();
    let world = World::on(vec![server], &["a"]).await;
    world.sql("a", SHOP).await;
    let found = world.advise("analyze @a --watch-writes off").await.exits(0).json;
    assert!(found["notes"][0].as_str().unwrap().contains("lacks the extension pg_stat_statements"));
    assert_eq!(candidate(&found, "tenant_id")["query_share"], Value::Null);

    world.sql("a", "CREATE EXTENSION pg_stat_statements; SELECT pg_stat_statements_reset()").await;
    let by_tenant = "SELECT id FROM orders WHERE tenant_id = 1; SELECT name FROM tenants WHERE id = 1;".repeat(3);
    world.sql("a", &format!("{by_tenant}{}", "SELECT tenant_id FROM orders WHERE coupon = 1;".repeat(2))).await;
    let found = world.advise("analyze shop=@a --watch-writes off --top 20").await.exits(0).json;
    let best = &found["candidates"][0];
    assert_eq!(best["carriers"], json!({ "tenants": "id", "orders": "tenant_id", "\"Ev ents\"": "tenant_id" }));
    for (field, expected) in
        [("distinct", 300.0), ("table_share", 0.75), ("foreign_keys_kept", 2.0), ("query_share", 0.75)]
    {
        assert_eq!(best[field].as_f64(), Some(expected), "{field}");
    }
    assert_eq!(candidate(&found, "coupon")["query_share"], 0.25);
    assert_eq!(traps(&found, "tenant_id"), ["hot-value", "grows"]);
    for (column, trap) in [("status", "few-values"), ("coupon", "null"), ("seller", "default"), ("made", "grows")] {
        assert_eq!(traps(&found, column), [trap], "{column}");
    }
    assert!(traps(&found, "id").contains(&"unrelated".to_owned()));

    let of_seven = r#"SELECT 1 + count(*) FROM (SELECT tenant_id FROM orders UNION ALL SELECT tenant_id FROM "Ev ents") t WHERE tenant_id = 7"#;
    assert_eq!(found["largest_keys"][0]["key"], "7");
    assert_eq!(found["largest_keys"][0]["rows"].to_string(), world.sql("a", of_seven).await[0]);
    assert_eq!((&found["sampled"], &found["shards"][0]["shard"]), (&json!(false), &json!("shop")));
    assert_eq!(found["shards"][0]["rows"], 300 + 8000 + 900);

    world.advise("analyze @a --key tenantid").await.exits(2).says(&["did you mean `tenant_id`"]);
    world.advise("analyze @a @a").await.exits(2).says(&["the same database"]);
}

#[tokio::test]
async fn a_sample_of_pages_counts_clustered_keys_as_well_as_scattered_ones() {
    let world = World::together(&["a"]).await;
    let setup = "CREATE TABLE t WITH (autovacuum_enabled = off) AS
        SELECT n AS each_row, n / 10 AS short_runs, n / 300 AS long_runs, abs(hashint4(n)) % 2000 AS scattered, repeat('x', 100)::bytea
        FROM generate_series(0, 149999) n";
    world.sql("a", setup).await;
    let found = world.advise("analyze @a --sample 2MB --watch-writes off").await.exits(0).json;
    assert_eq!(found["sampled"], true);
    assert_near(&found["shards"][0]["rows"], 150_000.0, 0.2);
    for (column, distinct) in
        [("each_row", 150_000.0), ("short_runs", 15_000.0), ("long_runs", 500.0), ("scattered", 2000.0)]
    {
        assert_near(&candidate(&found, column)["distinct"], distinct, 0.35);
    }
}

#[tokio::test]
async fn writes_are_counted_by_key_and_nothing_is_left_behind() {
    let world = World::together(&["a", "b"]).await;
    let setup = r#"CREATE TABLE "it's" (id serial PRIMARY KEY, "no te" text, "K[1]" text) PARTITION BY HASH (id);
        CREATE TABLE "p.0" PARTITION OF "it's" FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        INSERT INTO "it's" ("K[1]") VALUES (E'\x1b[2J\n' || repeat('long', 30))"#;
    world.sql("a", setup).await;
    world.sql("b", setup).await;
    let writes = async {
        let ready = "SELECT count(confirmed_flush_lsn) = 2 FROM pg_replication_slots";
        world.until("a", ready).await;
        let insert = r#"INSERT INTO "it's" ("no te", "K[1]") SELECT ' "K[1]"[text]:''decoy'' ', "#;
        world.sql("a", &format!("{insert} 'o''k' FROM generate_series(1, 5); {insert} NULL")).await;
        world.sql("b", &format!(r#"{insert} 'o''k'; {insert} 'null'; UPDATE "it's" SET id = 9 WHERE id = 3; DELETE FROM "it's" WHERE id = 1"#)).await;
    };
    let (ran, ()) = tokio::join!(world.advise("analyze @a @b --key K[1] --watch-writes 4s"), writes);
    let writes = &ran.exits(0).json["writes"];
    let counts: Vec<_> =
        writes["keys"].as_array().unwrap().iter().map(|it| json!([it["key"], it["changes"]])).collect();
    assert_eq!(json!(counts), json!([["o'k", 6], ["null", 2], [null, 1]]));
    assert_eq!((&writes["changes_without_key"], &writes["by_shard"]), (&json!(1), &json!({ "s0": 6, "s1": 4 })));
    world.assert_no_streams().await;

    let open = world.client("a").await;
    open.batch_execute("BEGIN; SELECT txid_current()").await.unwrap();
    let shown = world.reshard(["analyze", &world.shards["a"], "--key", "K[1]"]).output().await.unwrap();
    let text = String::from_utf8(shown.stdout).unwrap();
    assert!(shown.status.success() && text.replace('\n', " ").contains("an open transaction holds up"), "{text}");
    assert!(text.contains(r"\u{1b}[2J\nlong") && text.contains("####"), "{text}");
    assert!(text.lines().all(|line| line.chars().count() <= 80 && !line.contains('\x1b')), "{text}");
    world.assert_no_streams().await;
}

#[tokio::test]
async fn a_plain_reader_gets_what_it_may_see_and_waits_for_no_lock() {
    let world = World::together(&["a"]).await;
    let setup = "CREATE TABLE open AS SELECT generate_series(1, 100) k; CREATE TABLE closed AS TABLE open;
        CREATE ROLE reader LOGIN PASSWORD 'pw'; GRANT SELECT ON open TO reader";
    world.sql("a", setup).await;
    let reader = format!("analyze postgres://reader:pw@127.0.0.1:{}/a", world.servers[0].port);
    let found = world.advise(&reader).await.exits(0).json;
    assert_eq!((&found["shards"][0]["rows"], &found["writes"]), (&json!(100), &Value::Null));
    let notes = found["notes"].to_string();
    assert!(notes.contains("lacks SELECT on table closed") && notes.contains("replication"), "{notes}");

    let locker = world.client("a").await;
    locker.batch_execute("BEGIN; LOCK closed").await.unwrap();
    world.advise(&reader).await.exits(1).says(&["table public.closed is locked by process"]);
}
