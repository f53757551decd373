//! What one move leaves for the next.

use crate::directory::{plan, two_shards};
use crate::support::World;

#[tokio::test]
async fn a_key_that_a_directory_took_away_never_gets_a_second_owner() {
    let (world, _) = two_shards(&["a", "b", "c"]).await;
    plan(&world, "first", "a = [42]", "b = [42]");
    world.ok("run --until writes-switched").await;
    world.ok("complete --yes --keep-rows").await;
    world.run("uninstall").await.exits(3).says(&["still has rows that it does not own"]);
    plan(&world, "second", "a = [43]", "b = [43]");
    world.run("check").await.exits(3).says(&["still has the rows that the move first kept"]);
    plan(&world, "first", "a = [42]", "b = [42]");
    world.ok("complete --yes").await;
    let proposal = world.advise("plan plan.toml --isolate 44 --onto b").await.exits(0).json;
    assert_eq!(proposal["forecast"]["flows"][0]["source"], "a");

    let directories = "from.pins.a = [43]\nto.pins.b = [43]";
    for (settings, phrase) in [
        ("from.shards = ['a']\nto.shards = ['c']", "it pins the key \"42\" to b"),
        (
            &format!("scatter_queries = 'filtered'\ntables.notes = 'id'\n{directories}"),
            "table notes has another shard key",
        ),
    ] {
        world.plan("second", settings);
        world.run("check").await.exits(3).says(&[phrase]);
    }
}

/// Each move sees two of the shards, and all must go on issuing different ids.
#[tokio::test]
async fn ids_stay_apart_through_a_chain_of_directory_moves() {
    let (world, _) = two_shards(&["a", "b", "c"]).await;
    for (name, from, to) in
        [("one", "a = [1]", "c = [1]"), ("two", "a = [2]", "b = [2]"), ("three", "b = [2]", "c = [2]")]
    {
        plan(&world, name, from, to);
        world.ok("run --until completed").await;
    }
    let mut ids = std::collections::BTreeSet::new();
    for shard in ["a", "b", "c"] {
        ids.extend(world.sql(shard, "SELECT nextval('notes_id_seq') FROM generate_series(1, 1000)").await);
    }
    assert_eq!(ids.len(), 3000);
}

#[tokio::test]
async fn no_function_outlives_its_move_to_give_old_answers() {
    let world = World::together(&["a", "b", "c"]).await;
    let stand_in =
        "CREATE SCHEMA reshard; CREATE FUNCTION reshard.owns(key int) RETURNS boolean LANGUAGE sql AS 'SELECT true'";
    let view = "CREATE VIEW own AS SELECT FROM m WHERE reshard.owns(u)";
    world
        .sql(
            "a",
            &format!("CREATE TABLE m AS SELECT n AS t, 10 - n AS u FROM generate_series(1, 9) n; {stand_in}; {view}"),
        )
        .await;
    let halves = "{ scheme = 'range', splits = [5], shards = ['a', 'b'] }";
    world.plan(
        "one",
        &format!(
            "scatter_queries = 'filtered'\ntables.m = {{ from = 't', to = 'u' }}\nfrom.shards = ['a']\nto = {halves}"
        ),
    );
    world.run("check").await.exits(3).says(&["view public.own calls reshard.owns(integer)"]);
    world.sql("a", "DROP VIEW own").await;
    world.ok("run --until writes-switched").await;
    assert_eq!(world.sql("a", "SELECT count(*) FROM m WHERE reshard.owns(u) AND reshard.owns(t, u)").await, ["4"]);
    world.ok("complete --yes").await;

    world.plan(
        "two",
        &format!(
            "scatter_queries = 'filtered'\ntables.m = 'u'\nfrom = {halves}\nto = {}",
            halves.replace("'b'", "'c'")
        ),
    );
    world.run("run --until verified").await.exits(0).says(&["will take only one key"]);
    assert!(world.error("a", "SELECT reshard.owns(1, 2)").await.starts_with("42883"));
    let router = reshard::Router::connect(&world.shards["a"]).await.unwrap();
    assert!(router.shard(reshard::router::Keys { from: 1.into(), to: 9.into() }).is_err());
}

#[tokio::test]
async fn null_keys_stay_where_a_directory_put_them() {
    let world = World::together(&["a", "b"]).await;
    world.sql("a", "CREATE TABLE ev (t int); INSERT INTO ev VALUES (1), (2), (NULL)").await;
    let plan = |name, from, to| {
        world
            .plan(name, &format!("scatter_queries = 'filtered'\ntables.ev = 't'\nfrom = {{ {from} }}\nto = {{ {to} }}"))
    };
    plan("one", "pins.a = [1], null_key = 'a'", "pins.b = [1], null_key = 'b'");
    world.ok("run --until completed").await;
    plan("two", "pins.a = [2]", "pins.b = [2]");
    world.run("check").await.exits(3).says(&["its null_key is b"]);
    plan("two", "pins.a = [2], null_key = 'b'", "pins.b = [2], null_key = 'b'");
    world.ok("run --until completed").await;
    assert!(world.error("a", "INSERT INTO ev VALUES (NULL)").await.starts_with("RS001"));
    assert_eq!(world.sql("b", "TABLE ev ORDER BY t").await, ["1", "2", "NULL"]);
}
