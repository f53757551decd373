//! Databases on the command line. An argument may hold a password, so no error repeats one.

use crate::advisor::Database;
use crate::error::{Context, Error, Result};
use crate::pg::Endpoint;
use crate::plan::check_name;
use bytesize::ByteSize;
use clap::Args;
use std::collections::BTreeSet;

#[derive(Args)]
pub struct Sample {
    /// About how much of the tables to read, over all shards: 64kB to 2GB [default: 64MB a shard, from 128MB to 512MB]
    #[arg(long = "sample", value_name = "SIZE",  value_parser = sample_size)]
    pub bytes: Option<u64>,
}

fn sample_size(text: &str) -> Result<u64, &'static str> {
    let size = text.parse().ok().filter(|size| (ByteSize::kb(64)..=ByteSize::gib(2)).contains(size));
    size.map(|size| size.as_u64()).ok_or("expected a size from 64kB to 2GB")
}

/// Whether it is a URL or `key=value` pairs, and so not the name of a file or a shard.
pub fn is_database(argument: &str) -> bool {
    argument.contains("://") || argument.contains('=') || argument.starts_with("${")
}

/// `URL` or `NAME=URL`. The name is empty if there is none.
pub fn database(argument: &str) -> Result<Database> {
    let is_address = |rest: &str| is_database(rest.split(' ').next().unwrap_or_default());
    // The value of one of libpq's own settings may have `=` in it too.
    let named = argument.split_once('=').filter(|&(name, rest)| {
        !name.contains("://") && !["password", "options"].contains(&name.trim()) && is_address(rest)
    });
    let (name, conninfo) = named.unwrap_or(("", argument));
    if named.is_some() {
        check_name(name).context("the name before `=`")?;
    }
    if !conninfo.contains("${") {
        Endpoint::parse(conninfo).context(if name.is_empty() { "a database's address" } else { name })?;
    }
    if conninfo.trim().is_empty() {
        return Err(Error::usage("a database's address is empty; is its variable set?"));
    }
    Ok(Database { name: name.to_owned(), conninfo: conninfo.to_owned() })
}

pub fn databases<'a>(arguments: impl IntoIterator<Item = &'a String>) -> Result<Vec<Database>> {
    let sources = arguments.into_iter().map(|argument| database(argument)).collect::<Result<Vec<_>>>()?;
    let mut seen = BTreeSet::new();
    match sources.iter().find(|source| !source.name.is_empty() && !seen.insert(&source.name)) {
        Some(again) => Err(Error::usage(format!("{} is named twice", again.name))),
        None => Ok(sources),
    }
}
