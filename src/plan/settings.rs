//! Single values of a plan: names, words, durations and variables.

use super::{Fault, Text};
use std::time::Duration;

/// The name of a move or a shard.
pub fn name(text: &Text) -> Result<(), Fault> {
    let name = text.get_ref();
    let plain = name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-' || c == b'_');
    if plain && (1..=100).contains(&name.len()) {
        return Ok(());
    }
    Err(Fault::at(text, "a name is 1 to 100 letters, digits, - and _, all in ASCII"))
}

/// One of `known`, in any letter case.
pub fn word<T: Copy>(text: &Text, known: &[(&str, T)]) -> Result<T, Fault> {
    let word = text.get_ref().trim().to_lowercase();
    if let Some(&(_, value)) = known.iter().find(|(name, _)| *name == word) {
        return Ok(value);
    }
    let names: Vec<_> = known.iter().map(|(name, _)| format!("`{name}`")).collect();
    let help = suggestion(&word, known.iter().map(|(name, _)| *name))
        .unwrap_or_else(|| format!(", expected {}", names.join(" or ")));
    Err(Fault::at(text, format!("unknown value `{word}`{help}")))
}

/// The end of a message that names the nearest of `known`, if one is near.
pub fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let typed = typed.to_lowercase();
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(&typed, &name.to_lowercase()), name));
    let (_, nearest) = scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(format!("; did you mean `{nearest}`?"))
}

pub fn duration(text: &Option<Text>, default: Duration) -> Result<Duration, Fault> {
    let Some(text) = text else { return Ok(default) };
    let parsed = text.get_ref().trim().to_lowercase().parse::<jiff::SignedDuration>().ok();
    parsed
        .and_then(|signed| Duration::try_from(signed).ok())
        .filter(|duration| (Duration::from_millis(1)..=Duration::from_hours(24)).contains(duration))
        .ok_or_else(|| Fault::at(text, "expected a duration from 1ms to 24h, such as \"500ms\" or \"60s\""))
}

/// Replaces each `${NAME}` with its value. Values are not searched again.
pub fn expand(text: &Text, env: &dyn Fn(&str) -> Option<String>) -> Result<String, Fault> {
    let (mut done, mut rest) = (String::new(), text.get_ref().as_str());
    while let Some((before, after)) = rest.split_once("${") {
        let (name, after) = after.split_once('}').ok_or_else(|| Fault::at(text, "`${` has no closing `}`"))?;
        let value = env(name).ok_or_else(|| Fault::at(text, format!("the environment variable {name} is not set")))?;
        done.extend([before, &value]);
        rest = after;
    }
    done.push_str(rest);
    if done.trim().is_empty() {
        return Err(Fault::at(text, "this connection string is empty"));
    }
    Ok(done)
}
