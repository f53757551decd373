//! The `[hooks]` section.

use super::{Fault, Text, settings};
use schemars::JsonSchema;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use std::time::Duration;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Hooks")]
pub struct Section {
    /// Runs before the fence. A failure cancels the attempt.
    #[schemars(with = "Option<String>")]
    pause: Option<Text>,
    /// Runs after the point of no return, until it succeeds.
    #[schemars(with = "Option<String>")]
    switch: Option<Text>,
    /// Runs last, also after an undo or a recovery.
    #[schemars(with = "Option<String>")]
    resume: Option<Text>,
    /// For one run of one hook.
    #[schemars(with = "Option<String>", extend("default" = "10s"))]
    timeout: Option<Text>,
}

/// Shell commands, as they were written.
#[derive(Clone, Debug, PartialEq)]
pub struct Hooks {
    pub pause: Option<String>,
    pub switch: Option<String>,
    pub resume: Option<String>,
    /// For one run of one hook.
    pub timeout: Duration,
}

impl Hooks {
    pub(super) fn read(section: &Section) -> Result<Self, Fault> {
        if let (Some(pause), None) = (&section.pause, &section.resume) {
            return Err(Fault::at(pause, "`pause` needs a `resume`, or nothing would end the pause"));
        }
        let command = |hook: &Option<Text>| match hook {
            Some(hook) if hook.get_ref().trim().is_empty() || hook.get_ref().contains('\0') => {
                Err(Fault::at(hook, "expected a shell command"))
            }
            // A command of several lines means the same however the file ends them.
            _ => Ok(hook.as_ref().map(|hook| hook.get_ref().replace("\r\n", "\n"))),
        };
        Ok(Self {
            pause: command(&section.pause)?,
            switch: command(&section.switch)?,
            resume: command(&section.resume)?,
            timeout: settings::duration(&section.timeout, Duration::from_secs(10))?,
        })
    }

    /// From the text of a plan file, unless that is broken or describes another move.
    pub fn of_plan(text: &str, name: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct File {
            name: String,
            #[serde(default)]
            hooks: Section,
        }
        Self::read(&toml::from_str::<File>(text).ok().filter(|file| file.name == name)?.hooks).ok()
    }

    /// Tells whether two plans have the same commands, without giving away a secret in one.
    pub fn digest(&self) -> u32 {
        let digest = Sha256::digest(serde_json::json!([self.pause, self.switch, self.resume]).to_string());
        u32::from_be_bytes(digest.as_chunks().0[0])
    }
}
