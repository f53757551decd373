//! Applications behind a pooler, or with a directory of their own.

use crate::support::Spread::*;
use crate::support::{Notes, PgBouncer, World, finish, rows, until};
use reshard::demo::server::connect;
use std::process::Stdio;
use tokio::process::Command;

const PLANS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/plans");

/// Puts an example plan and its hook in place of the world's own.
fn example(world: &World, plan: &str, hook: &str) {
    for (from, to) in [(plan, "plan.toml"), (hook, hook)] {
        std::fs::copy(format!("{PLANS}/{from}"), world.folder.path().join(to)).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn pgbench_is_repointed_without_one_error() {
    let mut world = World::apart(&["old", "new"]).await;
    let [from, to] = [(0, "old"), (1, "new")]
        .map(|(index, name)| format!("host=127.0.0.1 port={} dbname={name}", world.servers[index].port));
    for shard in ["old", "new"] {
        world.sql(shard, "CREATE ROLE app SUPERUSER LOGIN PASSWORD 'p'").await;
    }
    let include = world.servers[0].write("shop.ini", &format!("shop = {from}\n")).unwrap();
    let databases = format!("%include {}", include.display());
    let Some(pooler) = PgBouncer::start(&world.servers[0], "app", &databases, "admin_users = app").await else {
        return;
    };
    let pgbench = |arguments: &[&str]| {
        let mut command = Command::new(world.servers[0].programs().join("pgbench"));
        command.args(arguments).arg(pooler.url("shop")).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.kill_on_drop(true).spawn().unwrap()
    };
    let filled = pgbench(&["-i", "-I", "dtGp"]).wait_with_output().await.unwrap();
    assert!(filled.status.success(), "{filled:?}");
    let mut load = pgbench(&["-n", "-c", "4", "-R", "300", "-T", "600"]);
    example(&world, "behind-pgbouncer.toml", "pgbouncer.sh");
    world.variables = [
        ("OLD_URL", world.shards["old"].clone()),
        ("NEW_URL", world.shards["new"].clone()),
        ("PGBOUNCER_URL", pooler.url("pgbouncer")),
        ("PGBOUNCER_DATABASE", "shop".into()),
        ("PGBOUNCER_INCLUDE", include.display().to_string()),
        ("PGBOUNCER_FROM", from),
        ("PGBOUNCER_TO", to),
    ]
    .into();
    world.ok("run --until verified").await;
    let _driver = world.driver().await;

    let straggler = connect(&pooler.url("shop")).await.unwrap();
    straggler.batch_execute("BEGIN; SELECT FROM pgbench_branches").await.unwrap();
    let rehearsal = world.spawn("switch writes --rehearse");
    let console = connect(&pooler.url("pgbouncer")).await.unwrap();
    for paused in ["|1|0", "|0|0"] {
        let shown = async || {
            rows(&console, "SHOW DATABASES")
                .await
                .unwrap()
                .iter()
                .any(|row| row.starts_with("shop|") && row.ends_with(paused))
        };
        until("an attempt that waits too long for the pooler is undone", shown).await;
    }
    straggler.batch_execute("COMMIT").await.unwrap();
    finish(rehearsal).await.exits(0);

    for (command, owner) in
        [("switch writes", "new"), ("rollback", "old"), ("switch writes", "new"), ("complete --yes", "new")]
    {
        world.ok(command).await;
        assert_eq!(rows(&straggler, "SELECT current_database()").await.unwrap(), [owner]);
        let count = world.sql(owner, "SELECT count(*) FROM pgbench_history").await.remove(0);
        world.until(owner, &format!("SELECT count(*) > {count} + 100 FROM pgbench_history")).await;
    }
    assert!(load.try_wait().unwrap().is_none());
    crate::support::signal(&load, nix::sys::signal::SIGALRM);
    let output = load.wait_with_output().await.unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let processed = String::from_utf8(output.stdout)
        .unwrap()
        .split("actually processed: ")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap()
        .to_owned();
    let books = "SELECT count(*), sum(delta) = (SELECT sum(abalance) FROM pgbench_accounts) AND sum(delta) = (SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history";
    let (count, balanced) = world.sql("new", books).await[0]
        .split_once('|')
        .map(|(count, balanced)| (count.parse::<u32>().unwrap(), balanced == "t"))
        .unwrap();
    // Each client may have had one more in flight when its time was up.
    assert!(balanced && (0..=4).contains(&(count - processed.parse::<u32>().unwrap())), "{count} of {processed}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_directory_is_kept_current() {
    let spread = Range(&[100], &["s0", "s1"]);
    let mut world = World::together(&["s0", "s1", "directory"]).await;
    Notes::new(spread, spread).set_up(&world, "").await;
    world.sql("directory", "CREATE TABLE tenant_shards (tenant_id bigint PRIMARY KEY, shard text NOT NULL); INSERT INTO tenant_shards VALUES (42, 's0')").await;
    example(&world, "move-a-tenant.toml", "directory.sh");
    world.variables = [("S0_URL", "s0"), ("S1_URL", "s1"), ("DIRECTORY_URL", "directory")]
        .map(|(name, shard)| (name, world.shards[shard].clone()))
        .into();
    let (directory, clients) = (world.client("directory").await, [world.client("s0").await, world.client("s1").await]);
    let (written, done) = (std::cell::Cell::new(50), std::cell::Cell::new(false));
    let application = async {
        while !done.get() {
            let shard = rows(&directory, "SELECT right(shard, 1) FROM tenant_shards").await.unwrap()[0]
                .parse::<usize>()
                .unwrap();
            match clients[shard].batch_execute("INSERT INTO notes (tenant_id, version, body) VALUES (42, 0, '')").await
            {
                Ok(()) => written.set(written.get() + 1),
                Err(error) => assert!(["RS001", "40001"].contains(&error.code().unwrap().code())),
            }
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    };
    let operator = async {
        for (command, owner) in
            [("run --until writes-switched", "s1"), ("rollback", "s0"), ("run --until completed", "s1")]
        {
            world.ok(command).await;
            assert_eq!(world.sql("directory", "TABLE tenant_shards").await, [format!("42|{owner}")]);
            let before = written.get();
            until("the application writes", async || written.get() > before + 20).await;
        }
        done.set(true);
    };
    tokio::join!(application, operator);
    assert_eq!(world.sql("s1", "SELECT count(*) FROM notes WHERE tenant_id = 42").await, [written.get().to_string()]);
}

#[tokio::test]
async fn the_directory_hook_takes_a_tenant_back_to_a_side_that_pins_nothing() {
    let mut world = World::together(&["a", "b"]).await;
    let directory = "CREATE TABLE tenant_shards (tenant_id bigint PRIMARY KEY, shard text NOT NULL)";
    world.sql("a", &format!("CREATE TABLE ev AS SELECT 42 AS t; {directory}")).await;
    example(&world, "move-a-tenant.toml", "directory.sh");
    world.plan(
        "test",
        "scatter_queries = 'filtered'\ntables = { ev = 't', tenant_shards = { ignore = true } }\n\
         from.shards = ['a']\nto = { shards = ['a'], pins.b = [42] }\nhooks.switch = './directory.sh'",
    );
    world.variables = [("DIRECTORY_URL", world.shards["a"].clone())].into();
    for (command, owner) in [("run --until writes-switched", "42|b"), ("rollback", "42|a")] {
        world.ok(command).await;
        assert_eq!(world.sql("a", "TABLE tenant_shards").await, [owner]);
    }
}

/// Each hook notes its name, side and epoch, and then runs the file of its name, if there is one.
const NOTING: &str = r#"from.shards = ['a']
to.shards = ['b']
cutover = { max_pause = '5s', timeout = '20s' }
[hooks]
pause = 'echo pause $RESHARD_SIDE $RESHARD_EPOCH | tee -a log; [ ! -e pause ] || . ./pause'
switch = 'echo switch $RESHARD_SIDE $RESHARD_EPOCH >> log; echo "$RESHARD_MAP" > map; [ ! -e switch ] || . ./switch'
resume = 'echo resume $RESHARD_SIDE $RESHARD_EPOCH >> log'"#;

async fn noting() -> World {
    let world = World::together(&["a", "b"]).await;
    world.sql("a", "CREATE TABLE ev (id int PRIMARY KEY)").await;
    world.plan("test", "from.shards = ['a']\nto.shards = ['b']");
    world.ok("run --until reads-switched").await;
    world
}

/// The lines since it was last called.
fn noted(world: &World) -> Vec<String> {
    let path = world.folder.path().join("log");
    let log = std::fs::read_to_string(&path).unwrap_or_default();
    std::fs::write(path, "").unwrap();
    log.lines().map(str::to_owned).collect()
}

fn script(world: &World, hook: &str, text: &str) {
    std::fs::write(world.folder.path().join(hook), text).unwrap();
}

#[tokio::test]
async fn hooks_run_in_order_and_failures_are_handled() {
    let world = noting().await;
    // They are added to the plan of a driver that is running already.
    let _driver = world.driver().await;
    world.plan("test", NOTING);
    script(&world, "pause", "echo no pooler; false");
    world.run("switch writes").await.exits(1).says(&[
        "writes are where they were",
        "the hook `pause` failed",
        "no pooler",
    ]);
    assert_eq!(noted(&world), ["pause to 3", "resume from 2"].repeat(3));
    world.sql("a", "INSERT INTO ev VALUES (1)").await;

    script(&world, "pause", "");
    assert!(world.ok("switch writes --rehearse").await["pause_ms"].as_f64().unwrap() > 0.0);
    assert_eq!(noted(&world), ["pause from 2", "resume from 2"]);
    script(&world, "switch", "rm switch; false");
    world.ok("switch writes").await;
    assert_eq!(noted(&world), ["pause to 3", "switch to 3", "switch to 3", "resume to 3"]);
    let map: serde_json::Value =
        serde_json::from_slice(&std::fs::read(world.folder.path().join("map")).unwrap()).unwrap();
    assert_eq!(map, world.sql("b", "SELECT map FROM reshard.map").await[0].parse::<serde_json::Value>().unwrap());

    world.plan("test", &format!("{NOTING}\ntimeout = '200ms'"));
    script(&world, "switch", "rm switch; sleep 30; echo late >> log");
    world.ok("rollback").await;
    assert_eq!(noted(&world), ["pause from 4", "switch from 4", "switch from 4", "resume from 4"]);

    std::fs::write(
        world.folder.path().join("other.toml"),
        std::fs::read_to_string(world.folder.path().join("plan.toml")).unwrap().replace("tee -a", "tee"),
    )
    .unwrap();
    world.run("switch writes other.toml").await.exits(3).says(&["has other `[hooks]`"]);
}

#[tokio::test]
async fn a_crash_never_leaves_the_pooler_paused() {
    let world = noting().await;
    world.plan("test", NOTING);
    for (hook, expected) in [
        ("pause", &["pause to 3", "resume from 2"][..]),
        ("switch", &["pause to 3", "switch to 3", "switch to 3", "resume to 3"]),
    ] {
        let pid = world.folder.path().join("pid");
        script(&world, hook, &format!("rm {hook}; echo $$ > pid.new; mv pid.new pid; sleep 60"));
        let mut switch = world.spawn("switch writes");
        until("the hook runs", async || pid.exists()).await;
        switch.kill().await.unwrap();
        let stat = format!("/proc/{}/stat", std::fs::read_to_string(&pid).unwrap().trim());
        until("the hook is dead too", async || !std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z")))
            .await;
        std::fs::remove_file(pid).unwrap();
        until("status tells of it", async || {
            world.ok("status").await["blocked_reason"].as_str().is_some_and(|why| why.contains("interrupted"))
        })
        .await;
        world.ok("run --until verified").await;
        assert_eq!(noted(&world), expected);
    }
}

/// The target holds the move's state, so nothing can be recorded.
#[tokio::test]
async fn the_application_is_resumed_when_the_target_dies_in_the_pause() {
    let world = World::apart(&["a", "b"]).await;
    world.sql("a", "CREATE TABLE ev (id int PRIMARY KEY)").await;
    world.plan("test", &NOTING.replace("20s", "1s"));
    world.ok("run --until reads-switched").await;
    script(&world, "pause", "until [ -e dead ]; do sleep 0.02; done");
    let switch = world.spawn("switch writes");
    until("the hook runs", async || world.folder.path().join("log").exists()).await;
    world.servers[1].control(&["stop", "-m", "immediate"]).unwrap();
    script(&world, "dead", "");
    finish(switch).await.exits(1);
    assert_eq!(noted(&world), ["pause to 3", "resume from 2"]);
    world.sql("a", "INSERT INTO ev VALUES (1)").await;
    world.ok("abort --yes --force").await;
    assert_eq!(noted(&world), ["switch from 4", "resume from 4"]);
}
