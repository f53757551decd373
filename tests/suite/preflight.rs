//! What `check` refuses, by name, before anything changes.

use crate::support::{SETTINGS, World};
use reshard::demo::server::Server;

const SPLIT: &str = "from.shards = ['old']\nto = { scheme = 'range', splits = [100], shards = ['a', 'b'] }";
const MERGE: &str = "from = { scheme = 'range', splits = [100], shards = ['a', 'b'] }\nto.shards = ['new']";

#[tokio::test]
async fn every_problem_of_the_tables_comes_at_once() {
    let world = World::together(&["old", "a", "b"]).await;
    let schema = "CREATE TABLE unlisted (t int); CREATE TABLE lacks (x int); CREATE TABLE floats (t float8); CREATE TABLE words (t text);
        CREATE UNLOGGED TABLE scratch (t int); CREATE TABLE att (t int, o oid); SELECT lo_from_bytea(0, 'abc');
        CREATE TABLE loud (t int); CREATE TRIGGER again BEFORE UPDATE ON loud FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
        ALTER TABLE loud ENABLE ALWAYS TRIGGER again; CREATE TABLE other (t int, n int); CREATE TABLE \"Mixed\" (t int);
        CREATE TABLE tiny (t int, id smallserial); SELECT setval('tiny_id_seq', 31000)";
    world.sql("old", schema).await;
    world.sql("a", "CREATE TABLE other (t int, n bigint)").await;
    let tables = ["lacks", "floats", "words", "scratch", "att", "loud", "other", "tiny", "mixed"]
        .map(|table| format!("tables.{table} = 't'\n"))
        .concat();
    world.plan("test", &format!("{tables}{SPLIT}"));
    for command in ["check", "run", "run --dry-run"] {
        world.run(command).await.exits(3).says(&[
            "table unlisted is not in `[tables]`",
            "table lacks: the shard key t is not one of its columns",
            "table floats: the shard key t has the type double precision",
            "table words: the shard key t does not suit `[to]`",
            "table scratch on shard old is unlogged",
            "table att on shard old may refer to large objects",
            "table loud on shard old has trigger again enabled for replicas",
            "table other on shard a is not as on old: column n is bigint, not integer",
            "Did you mean '\"Mixed\"'?",
            "sequence tiny_id_seq would soon run out",
        ]);
    }
    for shard in ["old", "a", "b"] {
        assert_eq!(world.sql(shard, "SELECT to_regnamespace('reshard')").await, ["NULL"]);
    }
}

#[tokio::test]
async fn rows_that_cannot_be_placed_are_refused() {
    let world = World::together(&["a", "b", "new"]).await;
    let schema =
        "CREATE TABLE ev (t int PRIMARY KEY); CREATE TABLE maybe (t int); CREATE TABLE country (c text PRIMARY KEY);
                  CREATE TABLE job (t int REFERENCES ev)";
    world.sql("a", &format!("{schema}; INSERT INTO ev VALUES (150); INSERT INTO maybe VALUES (NULL)")).await;
    world.sql("b", &format!("{schema}; INSERT INTO country VALUES ('fr')")).await;
    world.plan("test", &format!("tables = {{ '*' = 't', country.reference = true, job.ignore = true }}\n{MERGE}"));
    world.run("check").await.exits(3).says(&[
        "table ev on shard a has rows with (t)=(150), which `[from]` puts on b",
        "table maybe on shard a has rows whose t is NULL",
        "table country, row (c)=(fr): is on b and not on a",
        "foreign key job_t_fkey of table job refers to ev",
    ]);
}

#[tokio::test]
async fn servers_that_are_unfit_are_refused() {
    let unfit = format!("{SETTINGS}\nwal_level = replica\nmax_replication_slots = 1");
    let mut world =
        World::on(vec![Server::start(SETTINGS).await.unwrap(), Server::start(&unfit).await.unwrap()], &["old", "a"])
            .await;
    world.shards.insert("b".into(), world.shards["old"].clone());
    world.sql("old", "CREATE TABLE ev (t int PRIMARY KEY); CREATE ROLE app; GRANT SELECT ON ev TO app").await;
    world.plan(
        "test",
        &format!(
            "tables.ev = 't'\n{}",
            SPLIT.replace("['a', 'b']", "['a', 'b', 'old']").replace("[100]", "[100, 200]")
        ),
    );
    world.run("check").await.exits(3).says(&[
        "shard a has wal_level = replica",
        "shard a has 1 of max_replication_slots free",
        "shard old is the same database as b",
        "shard a lacks the role app",
        "scatter_queries = \"filtered\"",
    ]);

    world
        .shards
        .insert("b".into(), world.shards["old"].replace("postgres:", "postgres:hunter2").replacen("hunter2", "", 1));
    world.plan("test", &format!("tables.ev = 't'\n{SPLIT}"));
    let refused =
        world.run("check").await.exits(3).says(&["shard b: cannot connect", "password authentication failed"]);
    assert!(!refused.stderr.contains("hunter2"));
}
