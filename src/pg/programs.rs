//! Finding PostgreSQL's own programs.

use crate::error::{Error, Result};
use std::env;
use std::path::PathBuf;

/// Names the folder to use, in place of a search.
pub const BIN_VARIABLE: &str = "RESHARD_PG_BIN";

/// Where packages put programs that they keep off the `PATH`: a folder, and how its entries begin.
const PACKAGED: [(&str, &str); 5] = [
    ("/usr/lib/postgresql", ""),
    ("/usr", "pgsql-"),
    ("/usr/libexec", "postgresql"),
    ("/opt/homebrew/opt", "postgresql@"),
    ("/usr/local/opt", "postgresql@"),
];

/// Every copy of a program: those on the `PATH`, then packaged ones, newest first.
pub fn candidates(program: &str) -> Vec<PathBuf> {
    let folders: Vec<PathBuf> = match env::var_os(BIN_VARIABLE) {
        Some(folder) => vec![folder.into()],
        None => env::split_paths(&env::var_os("PATH").unwrap_or_default()).chain(packaged()).collect(),
    };
    let mut found: Vec<_> =
        folders.into_iter().map(|folder| folder.join(program)).filter(|path| path.is_file()).collect();
    // Debian's wrapper takes longer to start than the program that it chooses takes to run.
    found.sort_by_key(|path| path.canonicalize().is_ok_and(|path| path.ends_with("pg_wrapper")));
    found
}

pub fn find(program: &str) -> Result<PathBuf> {
    candidates(program).into_iter().next().ok_or_else(|| {
        Error::blocked(format!(
            "{program} was not found; install PostgreSQL, or set {BIN_VARIABLE} to the folder of its programs"
        ))
    })
}

fn packaged() -> Vec<PathBuf> {
    let mut found = Vec::new();
    for (parent, prefix) in PACKAGED {
        for entry in std::fs::read_dir(parent).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if let Some(major) = name.to_str().and_then(|name| name.strip_prefix(prefix)?.parse::<u32>().ok()) {
                found.extend([(major, entry.path().join("bin")), (major, entry.path())]);
            }
        }
    }
    found.sort();
    found.into_iter().rev().map(|(_, folder)| folder).collect()
}
