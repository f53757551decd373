//! The commands of `docs/recipes.md`, as they stand there, under live writes.

use crate::support::Spread::{self, *};
use crate::support::{Notes, SETTINGS, World};
use reshard::demo::server::Server;

const RECIPES: &str = include_str!("../../docs/recipes.md");
const TWO: Spread = DefaultRing(&["s0", "s1"]);

fn script(heading: &str) -> &'static str {
    let section = RECIPES.split_once(&format!("\n## {heading}")).expect(heading).1;
    section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0
}

/// The writers' own record must match the shards of `to` at the end.
async fn follow(heading: &str, world: &World, notes: &Notes) {
    let mut writers = notes.writers(world).await;
    // The writers ask the shards' functions where to go, so they must stop before those are gone.
    let (moving, uninstalling) =
        script(heading).split_at(script(heading).find("reshard uninstall").unwrap_or(script(heading).len()));
    world.shell(&format!("{moving}\nwait $!")).await;
    let record = writers.stop().await.unwrap();
    world.shell(&format!("{}\n{uninstalling}", moving.lines().next().unwrap())).await;
    let audit = notes.audit(world, &record, notes.to).await;
    assert!(audit.acknowledged > 0 && audit.leftovers == 0, "{audit:?}");
    world.assert_no_streams().await;
}

async fn set_up(from: Spread, to: Spread) -> (World, Notes) {
    let notes = Notes::new(from, to);
    let world = World::together(&notes.shards()).await;
    notes.set_up(&world, "").await;
    (world, notes)
}

#[test]
fn each_recipe_has_a_test() {
    assert_eq!(RECIPES.matches("```sh").count(), include_str!("recipes.rs").matches(concat!("follow", "(\"")).count());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_first_split() {
    let (world, notes) = set_up(One("main"), DefaultRing(&["s0", "s1", "s2", "s3"])).await;
    let others = "CREATE TABLE tenants (id bigint PRIMARY KEY); INSERT INTO tenants SELECT DISTINCT tenant_id FROM notes;
        CREATE TABLE countries (code text PRIMARY KEY); INSERT INTO countries VALUES ('se'); CREATE TABLE job_queue (job text)";
    world.sql("main", others).await;
    follow("A first split", &world, &notes).await;
    assert_eq!(world.sql("s3", "TABLE countries").await, ["se"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn adding_a_shard() {
    let (world, notes) = set_up(TWO, DefaultRing(&["s0", "s1", "s2"])).await;
    follow("Adding a shard", &world, &notes).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn isolating_a_tenant() {
    let (world, notes) = set_up(TWO, Pinned(&TWO, &["42"], "big")).await;
    follow("Isolating a tenant", &world, &notes).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn merging() {
    let (world, notes) = set_up(Modulo("identity", &["s0", "s1"]), One("main")).await;
    follow("Merging", &world, &notes).await;
    assert_eq!(world.sql("main", "SELECT to_regnamespace('reshard')").await, ["NULL"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn changing_the_key() {
    let (world, notes) = set_up(DefaultRing(&["old0", "old1"]), DefaultRing(&["new0", "new1"])).await;
    let others = "CREATE TABLE messages (tenant_id bigint, channel_id bigint NOT NULL, PRIMARY KEY (tenant_id, channel_id));
        INSERT INTO messages SELECT DISTINCT tenant_id, 7 FROM notes;
        CREATE TABLE readings (site_id int, sensor_id int, PRIMARY KEY (site_id, sensor_id)); CREATE TABLE audit_log (line text)";
    for shard in notes.from.shards() {
        world.sql(shard, others).await;
    }
    follow("Changing the key", &world, &notes).await;
    assert_eq!(
        world.sql(notes.to.owner("7"), "SELECT count(*) FROM messages").await,
        [notes.tenants().len().to_string()]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgrade() {
    let notes = Notes::new(One("old"), One("new"));
    let versions: Vec<_> = std::env::var_os("RESHARD_TEST_VERSIONS").iter().flat_map(std::env::split_paths).collect();
    let mut world = match versions.first().zip(versions.last()) {
        None => World::together(&["old", "new"]).await,
        Some((old, new)) => {
            let (old, new) =
                tokio::try_join!(Server::start_from(old, SETTINGS), Server::start_from(new, SETTINGS)).unwrap();
            World::on(vec![old, new], &["old", "new"]).await
        }
    };
    world.programs = versions.last().cloned();
    notes.set_up(&world, "").await;
    follow("A major-version upgrade", &world, &notes).await;
}
