//! Running the plan's shell commands around a switch.

use crate::error::{Error, Result};
use crate::fleet::Move;
use crate::plan::{Hooks, Plan};
use crate::schema::gate;
use crate::state::State;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// Runs `$1` beside a process that kills their whole group if the input closes with no line on it.
/// So a hook never outlives its time or its driver, and cannot pause after a successor has resumed.
const LEASH: &str = r#"exec 3<&0 </dev/null; { read -r _ <&3 || kill -s KILL 0; } & exec sh -c "$1" 3<&-"#;
/// Linux takes no longer variable.
const MAX_VARIABLE_BYTES: usize = 128_000;
const SHOWN_BYTES: u64 = 2000;

#[derive(Clone, Copy, PartialEq)]
pub enum Hook {
    Pause,
    Switch,
    Resume,
}

/// As the plan's file has them now, since they may be edited while a driver runs.
pub fn current(plan: &Plan) -> Hooks {
    let text = Path::new(&plan.path).is_file().then(|| std::fs::read_to_string(&plan.path).ok()).flatten();
    text.and_then(|text| Hooks::of_plan(&text, &plan.name)).unwrap_or_else(|| plan.hooks.clone())
}

impl Hook {
    /// Runs it once, if there is one. `state` is the one in which the application is to go on.
    pub async fn run(self, mv: &Move, hooks: &Hooks, state: &State, limit: Duration) -> Result<()> {
        let (name, Some(command)) = (match self {
            Self::Pause => ("pause", &hooks.pause),
            Self::Switch => ("switch", &hooks.switch),
            Self::Resume => ("resume", &hooks.resume),
        }) else {
            return Ok(());
        };
        let map = serde_json::to_string(&gate::map(mv, state))?;
        let (map_file, mut log) = (tempfile::NamedTempFile::new()?, tempfile::tempfile()?);
        std::fs::write(&map_file, &map)?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", LEASH, name, command]).process_group(0);
        shell.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log.try_clone()?);
        shell.env("RESHARD_SIDE", state.writes().to_string()).env("RESHARD_EPOCH", state.epoch.to_string());
        shell.env("RESHARD_MAP_FILE", map_file.path()).env_remove("RESHARD_MAP");
        shell.envs((map.len() < MAX_VARIABLE_BYTES).then_some(("RESHARD_MAP", map)));
        if let Some(folder) = Path::new(&mv.plan.path).parent().filter(|folder| folder.is_dir()) {
            shell.current_dir(folder);
        }
        let mut child = shell.spawn()?;
        let mut leash = child.stdin.take().expect("it is piped");
        let ended = match tokio::time::timeout(limit, child.wait()).await {
            Ok(status) => {
                drop(leash.write_all(b"\n").await);
                Some(status?)
            }
            Err(_) => {
                drop(leash);
                child.wait().await?;
                None
            }
        };
        let mut output = Vec::new();
        log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(SHOWN_BYTES)))?;
        log.take(SHOWN_BYTES).read_to_end(&mut output)?;
        let output: String = String::from_utf8_lossy(&output).lines().map(|line| format!("\n    {line}")).collect();
        match ended {
            Some(status) if status.success() => {
                tracing::debug!("the hook `{name}` has run{output}");
                Ok(())
            }
            Some(status) => Err(Error::failed(format!("the hook `{name}` failed ({status}){output}"))),
            None => Err(Error::failed(format!("the hook `{name}` did not end within {limit:.0?}{output}"))),
        }
    }

    /// Runs it until it succeeds, for at most `patience`. Each time it is read from the plan again.
    pub async fn insist(self, mv: &Move, state: &State, patience: Duration, wanted: &dyn Fn() -> bool) -> Result<()> {
        let (began, mut pause) = (Instant::now(), Duration::from_millis(50));
        loop {
            let hooks = current(&mv.plan);
            // A driver that was frozen must not point the application back. To resume does no harm.
            if self == Self::Switch && hooks.switch.is_some() {
                mv.check_term().await?;
            }
            match self.run(mv, &hooks, state, hooks.timeout).await {
                Err(error) if began.elapsed() < patience && wanted() => tracing::warn!("{error}\ntrying again"),
                Err(error) => {
                    let remedy = "The application may be paused. Mend the hook, and run the command again.";
                    return Err(Error::failed(format!("{error}\n{remedy}")));
                }
                Ok(()) => return Ok(()),
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(2));
        }
    }
}
