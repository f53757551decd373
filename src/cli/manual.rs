//! What shells, `man` and editors are told of the tool.

use super::args::Cli;
use super::report::Output;
use crate::error::{Error, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;
use std::path::Path;

fn of_text(bytes: &[u8]) -> Output {
    let text = String::from_utf8_lossy(bytes).trim_end().to_owned();
    Output { fields: json!({ "text": text }), text }
}

pub fn completions(shell: Shell) -> Output {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "reshard", &mut script);
    of_text(&script)
}

pub fn man(folder: Option<&Path>) -> Result<Output> {
    let Some(folder) = folder else {
        let mut page = Vec::new();
        clap_mangen::Man::new(Cli::command().disable_help_subcommand(true)).render(&mut page)?;
        return Ok(of_text(&page));
    };
    let unwritable =
        |error| Error::usage(format!("{}: {error}\n    Name a folder that you may write to.", folder.display()));
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
        .map_err(unwritable)?;
    Ok(of_text(format!("Wrote the pages to {}.", folder.display()).as_bytes()))
}

pub fn schema() -> Output {
    let schema = crate::plan::json_schema();
    Output { text: format!("{schema:#}"), fields: json!({ "schema": schema }) }
}
