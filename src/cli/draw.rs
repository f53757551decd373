//! Tables, bars and paragraphs that fit 80 columns and need no colour.

use crate::text::printable;
use comfy_table::{CellAlignment, Table, presets};

const WIDTH: usize = 80;
const BAR: usize = 24;
/// A uuid fits.
const LABEL: usize = 36;

/// The first column is of names and the others of figures, but for a last one of bars.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    let figures = header.len() - 1 - usize::from(header.last() == Some(&""));
    table.column_iter_mut().skip(1).take(figures).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}

/// Full for the largest value, and never empty for one above nothing.
pub fn bar(value: u64, largest: u64) -> String {
    let length = (BAR as f64 * value as f64 / largest.max(1) as f64).round() as usize;
    if length == 0 && value > 0 { ".".to_owned() } else { "#".repeat(length) }
}

/// Users' text, made safe and short. `None` is NULL, which the text "NULL" is told from by its quotes.
pub fn label(text: Option<&str>, most: Option<usize>) -> String {
    let most = most.unwrap_or(LABEL);
    let text = match text {
        None => return "NULL".to_owned(),
        Some(text) if text.is_empty() || text == "NULL" || text.trim() != text => format!("'{}'", printable(text)),
        Some(text) => printable(text),
    };
    if text.chars().count() > most { text.chars().take(most - 3).chain("...".chars()).collect() } else { text }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// `lead` stands before the first line, and the others are indented as far.
pub fn paragraph(lead: &str, text: &str) -> String {
    let indent = " ".repeat(lead.len());
    let options = textwrap::Options::new(WIDTH).initial_indent(lead).subsequent_indent(&indent).break_words(false);
    textwrap::fill(&printable(text), options.word_splitter(textwrap::WordSplitter::NoHyphenation))
}
