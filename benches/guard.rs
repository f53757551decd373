//! What the guard costs the application. `docs/performance.md` has the method.

mod support;

use reshard::catalog::{Layout, Legacy};
use reshard::demo::server::{Server, connect};
use reshard::error::Result;
use reshard::fleet::{Fleet, shard_schema};
use reshard::placement::{Key, ShardId};
use reshard::plan::Plan;
use reshard::schema::guard;
use std::time::Instant;
use support::{SHOP_SQL, median, output, rate};
use tokio::process::Command;

const SCALE: u32 = 100_000;
const PAIRS: usize = 41;
const TABLES: [&str; 3] = ["accounts", "orders", "events"];
const SHARDS: [&str; 4] = ["main", "s1", "s2", "s3"];
/// Past the keys that the guard has a table for.
const LARGE: u32 = 1_000_000;

#[tokio::main]
async fn main() -> Result<()> {
    if !support::wanted("guard") {
        return Ok(());
    }
    let server = Server::start("shared_buffers = 512MB\nmax_wal_size = 8GB\nautovacuum = off").await?;
    let admin = connect(&server.url("postgres")).await?;
    println!("{}", admin.query_one_scalar::<String, _>("SELECT version()", &[]).await?);
    println!("\n| the shard | `[to]` | tenants from 0 | tenants from {LARGE} |\n|---|---|---|---|");
    let schemes = ["modulo", "slots", "ring", "rendezvous", "jump", "range", "directory"].map(|scheme| (true, scheme));
    for (stays, scheme) in schemes.into_iter().chain([(false, "ring")]) {
        let mut costs = Vec::new();
        for first in [0, LARGE] {
            for (shard, action) in
                SHARDS.iter().flat_map(|shard| [(shard, "DROP DATABASE IF EXISTS"), (shard, "CREATE DATABASE")])
            {
                admin.batch_execute(&format!("{action} {shard}")).await?;
            }
            costs.push(format!("{:.1}%", 100.0 * cost(&server, &placements(stays, scheme, first), first).await?));
        }
        println!("| {} | `{scheme}` | {} |", if stays { "stays" } else { "retires" }, costs.join(" | "));
    }
    large_placements(&server).await
}

fn placements(stays: bool, scheme: &str, first: u32) -> String {
    let shards = &SHARDS[usize::from(!stays)..];
    let moving: Vec<_> = (first..first + 750).collect();
    match scheme {
        "directory" => format!("from.pins.main = {moving:?}\nto.pins.s1 = {moving:?}"),
        "range" => format!(
            "from.shards = ['main']\nto = {{ scheme = 'range', shards = {shards:?}, splits = {:?} }}",
            [250, 500, 750].map(|n| first + n)
        ),
        _ => format!("from.shards = ['main']\nto = {{ scheme = '{scheme}', shards = {shards:?} }}"),
    }
}

/// The share of its throughput that `shop.pgbench` loses, with its tenants numbered from `first`.
async fn cost(server: &Server, placements: &str, first: u32) -> Result<f64> {
    let (url, program) = (server.url("main"), |name| Command::new(server.programs().join(name)));
    let shop = std::fs::read_to_string(SHOP_SQL)?.replace("SELECT n % 1000,", &format!("SELECT {first} + n % 1000,"));
    output(
        program("psql")
            .args(["-Xq", "-v", &format!("scale={SCALE}"), &url, "-f"])
            .arg(server.write("shop.sql", &shop)?),
    )
    .await?;
    let script = include_str!("shop.pgbench").replace("BEGIN;", &format!("\\set tenant :tenant + {first}\nBEGIN;"));
    let script = server.write("shop.pgbench", &script)?;
    let urls: String = SHARDS.iter().map(|shard| format!("{shard} = '{}'\n", server.url(shard))).collect();
    let plan = format!(
        "name = 'guard'\nscatter_queries = 'filtered'\ntables.'*' = 'tenant_id'\n{placements}\n[shards]\n{urls}"
    );
    let plan = server.write("plan.toml", &plan)?;
    let reshard = async |arguments: [&str; 2]| {
        output(Command::new(env!("CARGO_BIN_EXE_reshard")).args(arguments).arg(&plan)).await
    };
    reshard(["run", "--until=caught-up"]).await?;

    let client = connect(&url).await?;
    let guards = "SELECT string_agg(format('ALTER TABLE %s %%1$s TRIGGER %I', tgrelid::regclass, tgname), ';') FROM pg_trigger WHERE NOT tgisinternal";
    let guards: String = client.query_one_scalar(guards, &[]).await?;
    client.batch_execute(&format!("VACUUM ANALYZE {}", TABLES.join(", "))).await?;
    let mut ratios = Vec::new();
    for pair in 0..PAIRS {
        let mut rates = [0.0; 2];
        for guarded in [pair % 2, 1 - pair % 2] {
            client.batch_execute(&guards.replace("%1$s", ["DISABLE", "ENABLE ALWAYS"][guarded])).await?;
            let mut pgbench = program("pgbench");
            pgbench
                .args(["-n", "-M", "prepared", "-c", "4", "-t", "500", "-D", &format!("rows={SCALE}"), "-f"])
                .arg(&script)
                .arg(&url);
            rates[guarded] = rate(&mut pgbench).await?;
        }
        ratios.push(rates[1] / rates[0]);
    }
    reshard(["abort", "--yes"]).await?;
    Ok(1.0 - median(ratios))
}

/// Times the guard's own function on one shard of a thousand, for keys that it owns.
async fn large_placements(server: &Server) -> Result<()> {
    println!("\n| placement | first row of a connection | each further row |\n|---|---|---|");
    let names: Vec<_> = (0..=1000).map(|n| format!("s{n}")).collect();
    let shards: String = names.iter().map(|name| format!("{name} = 'host=unused'\n")).collect();
    let pins = |shards: u32| -> String {
        (0..shards)
            .map(|n| {
                format!("pins.s{n} = {:?}\n", Vec::from_iter((LARGE + n..LARGE + 100_000).step_by(shards as usize)))
            })
            .collect()
    };
    let thousand = ["modulo", "slots", "ring", "jump", "rendezvous"].map(|scheme| (scheme, 1000, 0));
    for (scheme, count, pinned) in thousand.into_iter().chain([("ring", 1000, 1000), ("ring", 4, 4)]) {
        let [from, to] = [count, count + 1]
            .map(|count| format!("scheme = '{scheme}'\nshards = {:?}\n{}", &names[..count], pins(pinned)));
        let plan = format!("name = 'large'\ntables.'*' = 'k'\n[shards]\n{shards}[from]\n{from}[to]\n{to}");
        let fleet = Fleet::new(Plan::parse(&plan, "plan", &|_| None)?)?;
        let layout = Layout { legacy: vec![Legacy::default(); count + 1], ..Layout::default() };
        let functions = guard::functions(&fleet, &layout, ShardId(0), None);
        let install = format!(
            "DROP SCHEMA IF EXISTS reshard CASCADE; {} {functions}; SELECT setval('reshard.gate', 9)",
            shard_schema()
        );
        connect(&server.url("s1")).await?.batch_execute(&install).await?;
        let owned =
            |&key: &i64| fleet.topology().homes(Key::Integer(key)).is_some_and(|homes| homes.from == ShardId(0));
        let keys: Vec<_> = (i64::from(LARGE)..).filter(owned).take(100).collect();
        let client = connect(&server.url("s1")).await?;
        let time = async |keys: &[i64], rounds: i32| {
            let (began, query) = (
                Instant::now(),
                "SELECT count(reshard.guard(k, k + 0 * n)) FROM unnest($1::bigint[]) k, generate_series(1, $2) n",
            );
            client
                .execute(query, &[&keys, &rounds])
                .await
                .map(|_| began.elapsed() / (keys.len() as u32 * rounds as u32))
        };
        let label = format!("`{scheme}`, {count} shards{}", if pinned > 0 { ", 100,000 pins" } else { "" });
        println!("| {label} | {:.0?} | {:.1?} |", time(&keys[..1], 1).await?, time(&keys, 20).await?);
    }
    Ok(())
}
