//! Running `reshard`, and measuring the process.

use crate::rig::{Move, Placement, Rig, Shard};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use reshard::error::{Error, Result};
use serde_json::Value;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};
use tokio::process::{Child, Command};

pub const CATCH_UP: &str = "run --until caught-up";

pub struct Tool {
    plan: PathBuf,
}

pub struct Ran {
    pub seconds: f64,
    /// With that of `pg_dump`.
    pub cpu_seconds: f64,
    /// Only Linux tells.
    pub peak_mb: f64,
    pub answer: Value,
}

impl Tool {
    pub fn new(rig: &Rig, mv: &Move) -> Result<Self> {
        Self::through(rig, mv, |shard| shard.url.clone())
    }

    pub fn through(rig: &Rig, mv: &Move, url: impl Fn(&Shard) -> String) -> Result<Self> {
        let [from, to] = [&mv.from, &mv.to].map(|Placement { shards, scheme, .. }| {
            format!("{{ {scheme} shards = {:?} }}", Vec::from_iter(shards.iter().map(|shard| &shard.name)))
        });
        let urls: String = mv
            .from
            .shards
            .iter()
            .chain(&mv.fresh())
            .map(|shard| format!("{} = '{}'\n", shard.name, url(shard)))
            .collect();
        let plan = format!(
            "name = 'bench'\nscatter_queries = 'filtered'\nthrottle.copy = 'off'\ntables.'*' = 'tenant_id'\nfrom = {from}\nto = {to}\n[shards]\n{urls}"
        );
        Ok(Self { plan: rig.write("plan.toml", &plan)? })
    }

    fn spawn(&self, arguments: &str) -> Result<Child> {
        let (command, rest) = arguments.split_once(" PLAN ").unwrap_or((arguments, ""));
        let mut reshard =
            Command::new(std::env::var_os("RESHARD_BENCH_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_reshard").into()));
        reshard.args(command.split(' ')).arg(&self.plan).args(rest.split_whitespace()).args(["--json", "--yes"]);
        Ok(reshard
            .env("RESHARD_LOG", "error")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?)
    }

    /// Starts one that streams until it is dropped.
    pub async fn driver(&self) -> Result<Child> {
        let driver = self.spawn("run")?;
        while self.run("status").await?.answer["progress"]["activity"] != "streaming" {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(driver)
    }

    pub async fn run(&self, arguments: &str) -> Result<Ran> {
        let cpu = || {
            let used = getrusage(UsageWho::RUSAGE_CHILDREN).expect("a valid request");
            (used.user_time() + used.system_time()).num_microseconds() as f64 / 1e6
        };
        let (began, cpu_before, child) = (Instant::now(), cpu(), self.spawn(arguments)?);
        let (status, mut peak_mb) = (format!("/proc/{}/status", child.id().unwrap_or_default()), 0.0_f64);
        let watching = async {
            loop {
                let status = std::fs::read_to_string(&status).unwrap_or_default();
                let peak = status
                    .lines()
                    .find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse().ok());
                peak_mb = peak_mb.max(peak.unwrap_or(0.0) / 1000.0);
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        let output = tokio::select! {
            output = child.wait_with_output() => output?,
            never = watching => never,
        };
        if !output.status.success() {
            return Err(Error::failed(format!("reshard {arguments} failed")));
        }
        let (seconds, cpu_seconds) = (began.elapsed().as_secs_f64(), cpu() - cpu_before);
        Ok(Ran { seconds, cpu_seconds, peak_mb, answer: serde_json::from_slice(&output.stdout)? })
    }

    pub async fn seconds(&self, arguments: &str) -> Result<f64> {
        Ok(self.timed(arguments).await?.seconds)
    }

    pub async fn timed(&self, arguments: &str) -> Result<Ran> {
        nix::unistd::sync();
        self.run(arguments).await
    }

    /// The median pause of some switches and rollbacks, with no writers.
    pub async fn idle_pause_ms(&self) -> Result<f64> {
        let mut pauses = Vec::new();
        for step in ["switch writes", "rollback"].into_iter().cycle().take(5) {
            pauses.extend(self.run(step).await?.answer["pause_ms"].as_f64());
        }
        Ok(crate::support::median(pauses))
    }
}

impl Ran {
    /// What a verification has found in the flows, in COPY's binary format.
    pub fn gigabytes(&self) -> f64 {
        self.answer["flows"].as_array().into_iter().flatten().filter_map(|flow| flow["bytes"].as_f64()).sum::<f64>()
            / 1e9
    }
}
