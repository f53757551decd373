//! Every shape of move, under concurrent inserts, updates and deletes, against the writers' record.

use crate::support::Spread::*;
use crate::support::{Notes, World, finish};

/// Switches, rolls back, audits `[from]`; switches again, completes, audits `[to]`.
async fn there_and_back(notes: Notes) {
    let world = World::apart(&notes.shards()).await;
    // Slow enough that many writes fall into the copy.
    notes.set_up(&world, "throttle.copy = '600kB/s'").await;
    let mut writers = notes.writers(&world).await;
    world.ok("run --until caught-up").await;
    notes.plan(&world, "test", "");
    let driver = world.driver().await;
    for (command, phase) in
        [("run --until verified", "verified"), ("switch writes", "writes-switched"), ("rollback", "verified")]
    {
        assert_eq!(world.ok(command).await["phase"], phase);
        writers.wait_for(300).await.unwrap();
    }
    let audit = notes.audit(&world, &writers.stop().await.unwrap(), notes.from).await;
    assert!(audit.redirected > 0, "no writer met a switch");

    writers.resume();
    for (command, phase) in
        [("switch reads", "reads-switched"), ("switch writes", "writes-switched"), ("complete --yes", "completed")]
    {
        writers.wait_for(300).await.unwrap();
        assert_eq!(world.ok(command).await["phase"], phase);
    }
    writers.wait_for(100).await.unwrap();
    assert_eq!(notes.audit(&world, &writers.stop().await.unwrap(), notes.to).await.leftovers, 0);
    assert_eq!(finish(driver).await.exits(0).json["phase"], "completed");
    world.assert_no_streams().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_to_many() {
    there_and_back(Notes::new(One("a"), Ring("md5", &["b", "c", "d"]))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn many_to_many_by_uuid() {
    let notes = Notes::new(Modulo("md5", &["a", "b"]), Ring("sha256", &["c", "d", "e"]));
    there_and_back(Notes { key_type: "uuid", ..notes }).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn many_to_one_by_text() {
    there_and_back(Notes { key_type: "varchar", ..Notes::new(TextRange(&["a", "b"], &["a", "b", "c"]), One("d")) })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_to_one() {
    there_and_back(Notes::new(One("a"), One("b"))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn add_a_shard_in_place() {
    there_and_back(Notes { key_type: "text", ..Notes::new(Ring("md5", &["a", "b"]), Ring("md5", &["a", "b", "c"])) })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn drain_a_shard_in_place() {
    there_and_back(Notes {
        key_type: "smallint",
        ..Notes::new(Range(&[0, 100], &["a", "b", "c"]), Range(&[50], &["a", "c"]))
    })
    .await;
}

/// The primary key also lacks the shard key, so the replica identity must be widened.
#[tokio::test(flavor = "multi_thread")]
async fn shards_that_send_and_receive_at_once() {
    let notes = Notes::new(Modulo("identity", &["a", "b"]), Modulo("identity", &["a", "b", "c"]));
    there_and_back(Notes { key_type: "integer", constraints: ", PRIMARY KEY (id)", ..notes }).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_with_no_key() {
    there_and_back(Notes {
        constraints: "",
        rows_per_tenant: 10,
        ..Notes::new(One("a"), Modulo("sha256", &["a", "b"]))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn only_rows_that_change_owner_are_touched() {
    let notes = Notes::new(Ring("md5", &["a", "b"]), Ring("md5", &["a", "b", "c"]));
    let world = World::together(&notes.shards()).await;
    notes.set_up(&world, "").await;
    let versions = "SELECT tenant_id, id, xmin, ctid FROM notes ORDER BY id";
    let mut before = world.sql("a", versions).await;
    let done = world.ok("run --until completed").await;
    before.retain(|row| notes.to.owner(row.split('|').next().unwrap()) == "a");
    assert_eq!(world.sql("a", versions).await, before);
    let moved = notes.tenants().iter().filter(|tenant| notes.to.owner(tenant) == "c").count();
    assert_eq!(done["rows_moving"], moved * 50);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_move_follows_another() {
    let spreads = [One("a"), Ring("md5", &["a", "b"]), Ring("md5", &["a", "b", "c"])];
    let (first, second) = (Notes::new(spreads[0], spreads[1]), Notes::new(spreads[1], spreads[2]));
    let world = World::together(&second.shards()).await;
    first.set_up(&world, "").await;
    let mut writers = first.writers(&world).await;
    world.ok("run --until verified").await;
    Notes::new(spreads[0], spreads[2]).plan(&world, "overlapping", "");
    world.run("run").await.exits(3).says(&["in use by the move test"]);
    first.plan(&world, "test", "");
    let epoch = world.ok("run --until completed").await["epoch"].as_i64().unwrap();

    Notes::new(Ring("sha256", &["a", "b"]), spreads[2]).plan(&world, "wrong", "");
    world.run("run").await.exits(3).says(&["`[from]` contradicts the map"]);
    second.plan(&world, "aborted", "");
    world.ok("run --until reads-switched").await;
    world.ok("abort --yes").await;
    second.plan(&world, "second", "");
    assert!(world.ok("run --until completed").await["epoch"].as_i64().unwrap() > epoch + 3);
    writers.wait_for(100).await.unwrap();
    assert_eq!(second.audit(&world, &writers.stop().await.unwrap(), second.to).await.leftovers, 0);
}

/// The audit is the oracle of most tests here, so it must be able to fail.
#[tokio::test(flavor = "multi_thread")]
async fn the_audit_notices_each_kind_of_damage() {
    let notes = Notes::new(One("a"), One("a"));
    let world = World::together(&["a"]).await;
    notes.set_up(&world, "").await;
    let record = notes.writers(&world).await.stop().await.unwrap();
    let [first, last] = ["min", "max"].map(|end| format!("id = (SELECT {end}(id) FROM notes)"));
    let insert = "INSERT INTO notes (tenant_id, version, body) VALUES (1, 0, '')";
    world
        .sql("a", &format!("DELETE FROM notes WHERE {first}; UPDATE notes SET body = '' WHERE {last}; {insert}"))
        .await;
    let audit = record.audit(&world.shards, |_| "a".to_owned()).await.unwrap();
    assert_eq!((audit.lost, audit.unexpected), (2, 1));
}
