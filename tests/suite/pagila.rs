//! The Pagila sample database, by Devrim Gündüz and contributors. It is not part of this project:
//! `PAGILA` names its gzipped dump, and the test is skipped without one.

use crate::support::World;
use std::path::PathBuf;
use tokio::process::Command;

const PLAN: &str = "from.shards = ['main']\nto = { scheme = 'ring', shards = ['s1', 's2', 's3'] }
    [tables]\n'*' = { reference = true }\ncustomer = 'customer_id'\nrental = 'customer_id'\npayment = 'customer_id'";

#[tokio::test]
async fn pagila_moves_to_three_servers_once_its_stray_payment_is_corrected() {
    let default = || PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/pagila/pagila.sql.gz"));
    let dump = std::env::var_os("PAGILA").map_or_else(default, PathBuf::from);
    if !dump.exists() {
        return crate::support::skip("set PAGILA to pagila.sql.gz");
    }
    let world = World::apart(&["main", "s1", "s2", "s3"]).await;
    let mut load = Command::new("sh");
    load.args(["-c", r#"gzip -dc "$0" | "$1" -Xq -v ON_ERROR_STOP=1 "$2" >/dev/null"#]).arg(dump);
    assert!(
        load.arg(world.servers[0].programs().join("psql")).arg(&world.shards["main"]).status().await.unwrap().success()
    );
    world.sql("main", "REFRESH MATERIALIZED VIEW rental_by_category").await;
    world.plan("pagila", PLAN);

    let stray = "FROM payment p JOIN rental r USING (rental_id) WHERE (p.customer_id, r.customer_id) = (401, 182)";
    let payment = world.sql("main", &format!("SELECT payment_id {stray}")).await.remove(0);
    for command in ["check", "run"] {
        let refused = world.run(command).await.exits(3).says(&[
            "would span shards",
            "=(401, ",
            &format!(", {payment})"),
            "(customer_id)=(182)",
        ]);
        assert_eq!(refused.json["problems"].as_array().unwrap().len(), 1);
    }
    world.sql("main", &format!("UPDATE payment SET customer_id = 182 WHERE payment_id = {payment}")).await;
    let schema = world.dump("main", &["--schema-only"]).await;

    world.ok("run --until verified").await;
    let rent = "INSERT INTO rental (rental_date, inventory_id, customer_id, staff_id) SELECT now(), 1, customer_id, 1 FROM customer";
    world.sql("main", &format!("{rent}; UPDATE film SET title = title || '!'; UPDATE payment SET payment_date = '2022-07-09' WHERE customer_id = 5")).await;
    world.ok("switch writes").await;
    for shard in ["s1", "s2", "s3"] {
        world.sql(shard, rent).await;
    }
    world.ok("complete --yes").await;

    for table in world.sql("main", "SELECT tablename FROM pg_tables WHERE schemaname = 'public'").await {
        let all = format!("SELECT t::text COLLATE \"C\" FROM {table} t ORDER BY 1");
        let (expected, mut found) = (world.sql("main", &all).await, Vec::new());
        for shard in ["s1", "s2", "s3"] {
            found.push(world.sql(shard, &all).await);
        }
        if ["customer", "rental", "payment"].iter().any(|sharded| table.starts_with(sharded)) {
            assert!(found.iter().all(|rows| !rows.is_empty()));
            found = vec![found.concat()];
            found[0].sort();
        }
        assert!(found.iter().all(|rows| *rows == expected), "table {table}");
    }
    assert_eq!(world.sql("s2", "SELECT count(*) > 0 FROM rental_by_category").await, ["t"]);
    world.sql("s2", "DROP SCHEMA reshard CASCADE").await;
    assert_eq!(world.dump("s2", &["--schema-only"]).await.replace("INCREMENT BY 4", "INCREMENT BY 1"), schema);
}
