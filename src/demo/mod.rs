//! `reshard demo`: a whole move on throwaway servers under live writes, by the real commands.

pub mod server;
pub mod writers;

use crate::Router;
use crate::error::{Error, Result};
use crate::fleet::each;
use crate::placement::{Key, KeyType, Side};
use crate::plan::Plan;
use serde::Serialize;
use serde_json::Value;
use server::{Server, connect};
use std::io::Write;
use std::process::Stdio;
use tokio::process::Command;
use writers::{Audit, Shards, Writers};

const PLAN: &str = include_str!("../../plans/add-a-shard.toml");
const PLAN_FILE: &str = "add-a-shard.toml";
const TENANTS: i64 = 1000;
const WRITES_BETWEEN_STEPS: u64 = 1500;

#[derive(Serialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub audit: Audit,
    pub share_moved: f64,
    pub longest_pause_ms: f64,
}

fn say(line: &str) {
    drop(writeln!(std::io::stderr(), "{line}"));
}

pub async fn run() -> Result<Outcome> {
    say("Starting three throwaway PostgreSQL servers on 127.0.0.1.");
    let servers = each(0..3, |_| Server::start("")).await?;
    let shards: Shards =
        servers.iter().enumerate().map(|(i, server)| (format!("s{i}"), server.url("postgres"))).collect();
    let variables: Vec<_> =
        shards.iter().map(|(name, url)| (format!("{}_URL", name.to_uppercase()), url.clone())).collect();
    let topology = Plan::parse(PLAN, PLAN_FILE, &|name| {
        variables.iter().find(|(known, _)| known == name).map(|(_, url)| url.clone())
    })?
    .topology;
    let owner = |side: Side, tenant: &str| {
        let homes = Key::from_text(KeyType::Integer, Some(tenant.as_bytes())).and_then(|key| topology.homes(key));
        topology.name(homes.expect("an integer has an owner").on(side)).to_owned()
    };

    for (index, name) in ["s0", "s1"].into_iter().enumerate() {
        let tenants: Vec<_> = (0..TENANTS).filter(|tenant| owner(Side::From, &tenant.to_string()) == name).collect();
        let values = [("first_id", (index + 1).to_string()), ("tenants", format!("{tenants:?}"))];
        let schema = crate::pg::sql::fill(
            include_str!("schema.sql"),
            &values.each_ref().map(|(name, value)| (*name, value.as_str())),
        );
        connect(&shards[name]).await?.batch_execute(&schema).await?;
    }
    say(&format!(
        "s0 and s1 hold {TENANTS} tenants on a ring; s2 is empty. Writers insert, update and delete through reshard::Router from here to the end."
    ));
    let router = shards.iter().fold(Router::builder(), |router, (name, url)| router.shard(name, url));
    let router = router.without_map(topology.placement(Side::From).spec().clone()).connect().await;
    let router = router.map_err(|error| Error::failed(error.to_string()))?;
    let mut writers = Writers::start(&shards, &["s0", "s1"], rand::random(), async |_| Ok(router.clone())).await?;

    let (folder, program) = (servers[0].write(PLAN_FILE, PLAN)?.with_file_name(""), std::env::current_exe()?);
    let reshard = |arguments: &str| {
        let mut command = Command::new(&program);
        command.args(arguments.split(' ')).args([PLAN_FILE, "--json"]).current_dir(&folder).envs(variables.clone());
        command.env("RESHARD_LOG", "error").stdin(Stdio::null()).kill_on_drop(true);
        command
    };
    let mut driver = None;
    let mut longest_pause_ms = 0.0_f64;
    for step in [
        "check",
        "run --until verified",
        "switch reads",
        "switch writes",
        "rollback",
        "switch writes",
        "complete --yes",
    ] {
        writers.wait_for(WRITES_BETWEEN_STEPS).await?;
        say(&format!("\n$ reshard {step} {PLAN_FILE}"));
        let output = reshard(step).output().await?;
        if !output.status.success() {
            return Err(Error::failed(format!("`reshard {step}`: {}", String::from_utf8_lossy(&output.stderr).trim())));
        }
        let answer: Value = serde_json::from_slice(&output.stdout)?;
        let pause = answer["pause_ms"].as_f64().unwrap_or(0.0);
        longest_pause_ms = longest_pause_ms.max(pause);
        say(&match answer["phase"].as_str() {
            None => "  no problems".to_owned(),
            Some(phase) if pause > 0.0 => format!("  {phase}, after a pause of {pause:.1} ms"),
            Some(phase) => format!("  {phase}"),
        });
        if driver.is_none() && answer["phase"] == "verified" {
            say(&format!("\n$ reshard run {PLAN_FILE} &"));
            driver = Some(reshard("run").stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        }
    }
    writers.wait_for(WRITES_BETWEEN_STEPS).await?;
    say("");

    let record = writers.stop().await?;
    let audit = record.audit(&shards, |tenant| owner(Side::To, tenant)).await?;
    let moved = record.tenants().filter(|tenant| owner(Side::From, tenant) != owner(Side::To, tenant)).count();
    Ok(Outcome { audit, share_moved: moved as f64 / record.tenants().count() as f64, longest_pause_ms })
}
