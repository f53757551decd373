//! Splits `shop.sql` in four, with `reshard` and with PostgreSQL's own logical replication under row
//! filters, on the same throwaway servers. `docs/performance.md` has the method.

mod support;

use reshard::demo::server::{Server, connect};
use reshard::error::{Error, Result};
use reshard::fleet::each;
use serde_json::Value;
use std::process::Stdio;
use std::time::{Duration, Instant};
use support::{SHOP_SQL, median, output};
use tokio::process::Command;
use tokio_postgres::Client;

const RUNS: usize = 3;
const SWITCHES: usize = 20;
const SHARDS: usize = 4;
const TABLES: [&str; 3] = ["accounts", "orders", "events"];
/// Logical replication starts a worker only this often, which would count against it.
const SETTINGS: &str = "shared_buffers = 512MB\nmax_wal_size = 8GB\nwal_retrieve_retry_interval = 10ms\nmax_replication_slots = 30\nmax_wal_senders = 30";

struct Bench {
    /// The source, then the targets.
    servers: Vec<Server>,
    scale: u64,
    folder: tempfile::TempDir,
}

/// Seconds to copy, and to catch up.
type Times = [f64; 2];

#[tokio::main]
async fn main() -> Result<()> {
    let scale = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1_000_000);
    let bench =
        Bench { servers: each(0..=SHARDS, |_| Server::start(SETTINGS)).await?, scale, folder: tempfile::tempdir()? };
    let admin = connect(&bench.servers[0].url("postgres")).await?;
    admin.batch_execute("CREATE DATABASE pristine").await?;
    let load = ["-Xq", "-v", &format!("scale={scale}"), "-f", SHOP_SQL];
    output(bench.program("psql").args(load).arg(bench.servers[0].url("pristine"))).await?;
    println!(
        "{}, {} rows, {} transactions behind",
        value(&admin, "SELECT version()").await?,
        scale * 21 / 10,
        scale / 10
    );

    let (mut ours, mut theirs, mut pauses, mut peak_kb) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for run in 1..=RUNS {
        bench.reset().await?;
        theirs.push(bench.subscriptions().await?);
        bench.reset().await?;
        ours.push(bench.reshard(&mut peak_kb).await?);
        println!("run {run}: reshard {:.2?} s, subscriptions {:.2?} s", ours[run - 1], theirs[run - 1]);
        if run == RUNS {
            pauses = bench.switches(&mut peak_kb).await?;
        } else {
            bench.command("abort --yes", &mut peak_kb).await?;
        }
    }
    println!("\n| phase | reshard | subscriptions | ratio |\n|---|---|---|---|");
    for (index, phase) in ["copy", "catch-up"].into_iter().enumerate() {
        let [ours, theirs] = [&ours, &theirs].map(|runs| median(runs.iter().map(|times| times[index]).collect()));
        println!("| {phase} | {ours:.2} s | {theirs:.2} s | {:.1}× |", theirs / ours);
    }
    let worst = pauses.iter().copied().fold(0.0, f64::max);
    println!("\nwrite pause under load, {SWITCHES} switches: median {:.0} ms, worst {worst:.0} ms", median(pauses));
    println!("peak memory of any reshard process: {} MB", peak_kb / 1000);
    Ok(())
}

async fn value(client: &Client, query: &str) -> Result<String> {
    Ok(client.query_one_scalar(query, &[]).await?)
}

async fn until(clients: &[Client], condition: &str) -> Result<()> {
    for client in clients {
        while !client.query_one_scalar::<bool, _>(condition, &[]).await? {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    Ok(())
}

/// Follows a process's peak resident memory, in kB, for as long as `work` runs. Linux only.
async fn watch_memory<T>(pid: Option<u32>, peak_kb: &mut u64, work: impl Future<Output = T>) -> T {
    let watching = async {
        loop {
            let status =
                std::fs::read_to_string(format!("/proc/{}/status", pid.unwrap_or_default())).unwrap_or_default();
            let peak =
                status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse().ok());
            *peak_kb = peak.unwrap_or(0).max(*peak_kb);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        done = work => done,
        never = watching => never,
    }
}

impl Bench {
    fn program(&self, name: &str) -> Command {
        let mut command = Command::new(self.servers[0].programs().join(name));
        command.kill_on_drop(true);
        command
    }

    async fn clients(&self) -> Result<(Client, Vec<Client>)> {
        let mut clients = each(&self.servers, async |server| connect(&server.url("shop")).await).await?;
        Ok((clients.remove(0), clients))
    }

    async fn reset(&self) -> Result<()> {
        for (index, server) in self.servers.iter().enumerate() {
            let admin = connect(&server.url("postgres")).await?;
            let create = if index == 0 {
                "CREATE DATABASE shop TEMPLATE pristine STRATEGY file_copy"
            } else {
                "CREATE DATABASE shop"
            };
            for statement in ["DROP DATABASE IF EXISTS shop WITH (FORCE)", create, "CHECKPOINT"] {
                admin.batch_execute(statement).await?;
            }
        }
        Ok(())
    }

    fn pgbench(&self, server: usize, script: &str) -> Command {
        let mut command = self.program("pgbench");
        command.args(["-n", "-M", "prepared", "-c", "4", "-D", &format!("rows={}", self.scale), "-f", script]);
        command.arg(self.servers[server].url("shop"));
        command
    }

    async fn fall_behind(&self) -> Result<()> {
        let mut pgbench = self.pgbench(0, concat!(env!("CARGO_MANIFEST_DIR"), "/benches/shop.pgbench"));
        output(pgbench.args(["-t", &(self.scale / 40).to_string()]).env("PGOPTIONS", "-c synchronous_commit=off"))
            .await
            .map(drop)
    }

    /// Asks the servers themselves whether each target holds exactly its rows.
    async fn check(&self) -> Result<()> {
        let (source, targets) = self.clients().await?;
        for (table, (shard, target)) in
            TABLES.iter().flat_map(|table| targets.iter().enumerate().map(move |target| (table, target)))
        {
            let sum = format!("SELECT count(*) || ' ' || sum(hashtextextended(t::text, 0)) FROM {table} t");
            let share = format!("{sum} WHERE tenant_id % {SHARDS} = {shard}");
            let (wanted, found) = tokio::try_join!(value(&source, &share), value(target, &sum))?;
            if wanted != found {
                return Err(Error::failed(format!("table {table} is wrong on s{shard}")));
            }
        }
        Ok(())
    }

    async fn subscriptions(&self) -> Result<Times> {
        let (source, targets) = self.clients().await?;
        let url = self.servers[0].url("shop");
        let began = Instant::now();
        let schema =
            String::from_utf8_lossy(&output(self.program("pg_dump").args(["--schema-only", &url])).await?).into_owned();
        let schema: Vec<_> = schema.lines().filter(|line| !line.starts_with('\\')).collect();
        each(targets.iter().enumerate(), async |(shard, target)| {
            let filtered = TABLES.map(|table| format!("{table} WHERE (tenant_id % {SHARDS} = {shard})")).join(", ");
            source.batch_execute(&format!("CREATE PUBLICATION s{shard} FOR TABLE {filtered}")).await?;
            target.batch_execute(&format!("{}; RESET search_path", schema.join("\n"))).await?;
            Ok(target
                .batch_execute(&format!(
                    "CREATE SUBSCRIPTION s{shard} CONNECTION '{url}' PUBLICATION s{shard} WITH (binary)"
                ))
                .await?)
        })
        .await?;
        // A table is marked ready only when more log comes, which an idle source would be slow to give.
        until(&targets, "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel").await?;
        let copy = began.elapsed();
        source.batch_execute("SELECT pg_logical_emit_message(true, 'nudge', '')").await?;
        until(&targets, "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel").await?;

        let alter = async |action: &str| {
            each(targets.iter().enumerate(), async |(shard, target)| {
                Ok(target.batch_execute(&action.replace("{}", &format!("s{shard}"))).await?)
            })
            .await
        };
        alter("ALTER SUBSCRIPTION {} DISABLE").await?;
        until(std::slice::from_ref(&source), "SELECT NOT bool_or(active) FROM pg_replication_slots").await?;
        self.fall_behind().await?;
        // The last transaction leaves a row on every target that is quick to look for.
        source.batch_execute(&format!("UPDATE accounts SET balance = -1 WHERE (tenant_id, id) IN (SELECT n, n FROM generate_series(1, {SHARDS}) n)")).await?;
        let began = Instant::now();
        alter("ALTER SUBSCRIPTION {} ENABLE").await?;
        until(&targets, "SELECT EXISTS (SELECT FROM accounts WHERE tenant_id IN (1, 2, 3, 4) AND id IN (1, 2, 3, 4) AND balance = -1)").await?;
        let catch_up = began.elapsed();
        self.check().await?;
        alter("DROP SUBSCRIPTION {}").await?;
        Ok([copy, catch_up].map(|time| time.as_secs_f64()))
    }

    fn spawn(&self, arguments: &str) -> Result<tokio::process::Child> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_reshard"));
        command
            .args(arguments.split(' '))
            .args(["plan.toml", "--json"])
            .current_dir(&self.folder)
            .env("RESHARD_LOG", "error");
        Ok(command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?)
    }

    async fn command(&self, arguments: &str, peak_kb: &mut u64) -> Result<Value> {
        let child = self.spawn(arguments)?;
        let output = watch_memory(child.id(), peak_kb, child.wait_with_output()).await?;
        if output.status.success() {
            Ok(serde_json::from_slice(&output.stdout)?)
        } else {
            Err(Error::failed(format!("reshard {arguments} failed")))
        }
    }

    async fn reshard(&self, peak_kb: &mut u64) -> Result<Times> {
        let names: Vec<_> = (0..SHARDS).map(|shard| format!("s{shard}")).collect();
        let urls: String = names
            .iter()
            .zip(&self.servers[1..])
            .map(|(name, server)| format!("{name} = '{}'\n", server.url("shop")))
            .collect();
        let plan = format!(
            "name = 'split'\nthrottle.copy = 'off'\ntables.'*' = 'tenant_id'\nfrom.shards = ['main']\n\
             to = {{ scheme = 'modulo', hash = 'identity', shards = {names:?} }}\n[shards]\nmain = '{}'\n{urls}",
            self.servers[0].url("shop")
        );
        std::fs::write(self.folder.path().join("plan.toml"), plan)?;
        let began = Instant::now();
        self.command("run --until caught-up", peak_kb).await?;
        let copy = began.elapsed();
        self.fall_behind().await?;
        let began = Instant::now();
        self.command("run --until caught-up", peak_kb).await?;
        let catch_up = began.elapsed();
        self.check().await?;
        Ok([copy, catch_up].map(|time| time.as_secs_f64()))
    }

    /// Switches back and forth, each time while pgbench writes as fast as it can to a shard that owns
    /// writes, until that turns it away.
    async fn switches(&self, peak_kb: &mut u64) -> Result<Vec<f64>> {
        let script = include_str!("shop.pgbench")
            .replace("random(1, :rows / 10)", &format!("{SHARDS} * random(1, :rows / 10 / {SHARDS})"));
        let first_shard = self.folder.path().join("s0.pgbench");
        std::fs::write(&first_shard, script)?;
        self.command("run --until reads-switched", peak_kb).await?;
        let driver = self.spawn("run")?;
        let switching = async {
            let mut pauses = Vec::new();
            for (owner, step) in [(0, "switch writes"), (1, "rollback")].into_iter().cycle().take(SWITCHES) {
                let mut pgbench = self.pgbench(owner, &first_shard.to_string_lossy());
                let mut load = pgbench.args(["-T", "120"]).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
                tokio::time::sleep(Duration::from_secs(1)).await;
                if load.try_wait()?.is_some() {
                    return Err(Error::failed("pgbench ended before the switch"));
                }
                pauses.extend(self.command(step, &mut 0).await?["pause_ms"].as_f64());
                load.wait().await?;
            }
            Ok(pauses)
        };
        let pauses = watch_memory(driver.id(), peak_kb, switching).await?;
        self.check().await?;
        Ok(pauses)
    }
}
