//! What commands print on stdout.

use crate::demo::Outcome;
use crate::error::{Error, Result};
use crate::monitor::next_command;
use crate::plan::Plan;
use crate::state::{Answer, Wish};
use crate::text::{count, size};
use crate::verify::Report;
use comfy_table::{CellAlignment, Table, presets};
use indicatif::HumanCount;
use serde_json::{Value, json};

/// One result, for people and for programs.
pub struct Output {
    pub text: String,
    /// An object.
    pub fields: Value,
}

impl Output {
    pub fn of_error(error: &Error) -> Self {
        let mut fields = error.report.clone().unwrap_or_default();
        fields["error"] = json!(error.message);
        fields["exit_code"] = json!(error.kind as u8);
        Self { text: error.message.clone(), fields }
    }

    pub fn json(mut self, ok: bool) -> Value {
        self.fields["ok"] = json!(ok);
        self.fields
    }
}

pub fn flows(report: &Report) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["flow", "rows", "size", "checksum", "target"]);
    for flow in &report.flows {
        let target = match &flow.target_checksum {
            None => "not compared",
            Some(checksum) if *checksum == flow.checksum => "equal",
            Some(_) => "being written",
        };
        table.add_row([
            &format!("{} -> {}", flow.source, flow.target),
            &HumanCount(flow.rows).to_string(),
            &size(flow.bytes),
            &flow.checksum[..16],
            target,
        ]);
    }
    table.column_iter_mut().skip(1).take(2).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    let all = report.rows_moving + report.rows_staying;
    let share = 100.0 * report.rows_moving as f64 / all.max(1) as f64;
    format!(
        "{}\n{} of {} change owner ({share:.1}%).",
        table.trim_fmt(),
        HumanCount(report.rows_moving),
        count(all, "sharded row")
    )
}

pub fn uninstalled(shards: Vec<String>) -> Output {
    let text = match shards.is_empty() {
        true => "No shard has anything of this move.".to_owned(),
        false => format!("The guards and the schema reshard are gone from {}.", shards.join(", ")),
    };
    Output { text, fields: json!({ "shards": shards }) }
}

pub fn answer(plan: &Plan, wish: Wish, answer: &Answer) -> Result<Output> {
    let (mut lines, mut fields) = (Vec::new(), answer.verification.clone().unwrap_or_default());
    if !fields.is_null() {
        lines.push(flows(&serde_json::from_value(fields.clone())?));
    }
    lines.extend(answer.pause_ms.map(|pause| format!("Writes of moving keys were paused for {pause:.1} ms.")));
    lines.extend((wish == Wish::Rehearse).then(|| "That was a rehearsal: writes are where they were.".to_owned()));
    lines.push(format!("{} is in phase {}.", plan.name, answer.phase));
    lines.extend(next_command(answer.phase, &plan.path).map(|command| format!("Next: {command}")));
    fields["phase"] = json!(answer.phase);
    fields["epoch"] = json!(answer.epoch);
    fields["pause_ms"] = json!(answer.pause_ms.unwrap_or(0.0));
    Ok(Output { text: lines.join("\n"), fields })
}

/// Fails if the audit found any fault.
pub fn demo(outcome: Outcome) -> Result<Output> {
    let Outcome { audit, share_moved, longest_pause_ms } = &outcome;
    let text = [
        "Audit, from the writers' own record".to_owned(),
        format!("  writes acknowledged   {}", HumanCount(audit.acknowledged)),
        format!("  writes lost           {}", audit.lost),
        format!("  rows out of place     {}", audit.unexpected + audit.leftovers),
        format!("  ids issued twice      {}", audit.repeated_ids),
        format!("  share of rows moved   {:.1}%", 100.0 * share_moved),
        format!(
            "  longest pause         {longest_pause_ms:.0} ms; the slowest write of all took {:.0} ms",
            audit.slowest_ms
        ),
    ];
    if audit.lost + audit.unexpected + audit.leftovers + audit.repeated_ids > 0 {
        return Err(Error::new(crate::error::Kind::Differs, text.join("\n")).with_report(&outcome));
    }
    Ok(Output { text: text.join("\n"), fields: json!(outcome) })
}
