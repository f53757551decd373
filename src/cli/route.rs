//! `reshard route`: the owners of keys, from the plan alone.

use crate::error::{Context, Error, Result};
use crate::placement::{Key, KeyType, Placement, Side, Topology};
use clap::Args;
use serde::Serialize;
use std::io::{self, BufRead, BufWriter, IsTerminal, Read, Write};
use std::num::NonZeroUsize;

const MAX_KEY_BYTES: u64 = 1 << 20;
/// As `COPY` writes it.
const NULL: &str = "\\N";

#[derive(Args)]
pub struct Arguments {
    /// The keys, or else one a line on stdin. \N is NULL, and a compound key has : between its parts
    #[arg(value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<String>,
    /// The type of the keys [default: integer or uuid if a key reads as one, or else text]
    #[arg(long = "type", value_name = "TYPE", ignore_case = true)]
    key_type: Option<KeyType>,
    /// For a ring: its first N shards from the key on, the owner first
    #[arg(long, value_name = "N")]
    replicas: Option<NonZeroUsize>,
}

#[derive(Serialize)]
struct Line<'a> {
    key: &'a str,
    from: Option<&'a str>,
    to: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    from_replicas: Vec<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    to_replicas: Vec<&'a str>,
}

/// Writes each line as its key comes. With `json` they are gathered, so that a bad key leaves one whole document.
pub fn run(topology: &Topology, arguments: &Arguments, json: bool) -> Result<()> {
    let placements = Side::BOTH.map(|side| topology.placement(side));
    if arguments.replicas.is_some() && !placements.iter().any(|placement| placement.is_ring()) {
        return Err(Error::usage("--replicas is for the scheme `ring`, which this plan does not use"));
    }
    let types = placements.map(|placement| match arguments.key_type {
        Some(key_type) => vec![key_type],
        None => KeyType::ALL.into_iter().filter(|&key_type| guessable(placement, key_type)).collect(),
    });
    let (mut out, mut document) = (BufWriter::with_capacity(64 << 10, io::stdout().lock()), Vec::new());
    let written = each_key(&arguments.keys, |text, more_is_ready| {
        let mut owners = Vec::new();
        for ((side, placement), types) in Side::BOTH.into_iter().zip(placements).zip(&types) {
            let key = if text == NULL { Some(Key::Null) } else { Key::guess(text, types) };
            let key = key.ok_or_else(|| unreadable(text, side, arguments.key_type))?;
            let owner = placement.owner(key);
            if let Some(why) = key.key_type().filter(|_| owner.is_none()).and_then(|own| placement.objection(own)) {
                return Err(Error::usage(format!("`[{side}]` cannot place {text:?}: {why}")));
            }
            let round = arguments.replicas.and_then(|count| Some(placement.replicas(key)?.take(count.get())));
            let replicas = round.into_iter().flatten().map(|shard| topology.name(shard)).collect();
            owners.push((owner.map(|shard| topology.name(shard)), replicas));
        }
        let [(from, from_replicas), (to, to_replicas)] = owners.try_into().expect("two sides");
        let line = Line { key: text, from, to, from_replicas, to_replicas };
        if json {
            document.extend_from_slice(&b","[..document.len().min(1)]);
            return Ok(serde_json::to_writer(&mut document, &line).is_ok());
        }
        Ok(line.write(&mut out).and_then(|()| if more_is_ready { Ok(()) } else { out.flush() }).is_ok())
    });
    if json && written.is_ok() {
        drop([b"{\"ok\":true,\"routes\":[", &document[..], b"]}\n"].iter().try_for_each(|part| out.write_all(part)));
    }
    // A reader that has gone away has had all that it wanted.
    drop(out.flush());
    written
}

/// A key is a timestamp only where the splits are, since under any other scheme such a key is text.
fn guessable(placement: &Placement, key_type: KeyType) -> bool {
    placement.takes(key_type) && (key_type != KeyType::Timestamp || !placement.takes(KeyType::Integer))
}

fn unreadable(text: &str, side: Side, key_type: Option<KeyType>) -> Error {
    Error::usage(match key_type {
        Some(key_type) => format!("{text:?} is not of the type {}", key_type.sql()),
        None => format!("{text:?} is not an integer, which `[{side}]` needs"),
    })
}

/// `route` is told whether another key has come already, and says whether to go on.
fn each_key(given: &[String], mut route: impl FnMut(&str, bool) -> Result<bool>) -> Result<()> {
    if !given.is_empty() {
        return given.iter().try_for_each(|key| route(key, true).map(drop));
    }
    if io::stdin().is_terminal() {
        tracing::info!("reading keys, one a line; end with Ctrl-D");
    }
    let (mut input, mut line) = (io::BufReader::with_capacity(64 << 10, io::stdin().lock()), String::new());
    for number in 1.. {
        line.clear();
        let read = input.by_ref().take(MAX_KEY_BYTES + 1).read_line(&mut line);
        let read = read.map_err(|error| Error::usage(format!("line {number} of stdin: {error}")))?;
        if read as u64 > MAX_KEY_BYTES {
            return Err(Error::usage(format!("line {number} of stdin: a key is at most 1 MiB")));
        }
        let key = line.strip_prefix('\u{feff}').filter(|_| number == 1).unwrap_or(&line).trim_end_matches(['\n', '\r']);
        let more_is_ready = !input.buffer().is_empty();
        if read == 0 || !key.is_empty() && !route(key, more_is_ready).context(format_args!("line {number} of stdin"))? {
            break;
        }
    }
    Ok(())
}

impl Line<'_> {
    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        match self.key.contains(['\t', '\n']) {
            true => out.write_all(self.key.replace('\t', "\\t").replace('\n', "\\n").as_bytes())?,
            false => out.write_all(self.key.as_bytes())?,
        }
        for (owner, replicas) in [(self.from, &self.from_replicas), (self.to, &self.to_replicas)] {
            match replicas.is_empty() {
                true => write!(out, "\t{}", owner.unwrap_or("-"))?,
                false => write!(out, "\t{}", replicas.join(","))?,
            }
        }
        out.write_all(b"\n")
    }
}
