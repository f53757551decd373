//! A forecast, as `plan` and the dry run print it.

use super::draw::{paragraph, percent, table};
use crate::advisor::Forecast;
use crate::text::size;
use indicatif::{HumanCount, HumanDuration};
use std::time::Duration;

/// Of the largest.
const MOST_FLOWS: usize = 40;

/// The dry run has a table of its own, with checksums.
pub fn flows(forecast: &Forecast) -> String {
    let mut flows: Vec<_> = forecast.flows.iter().collect();
    if flows.len() > MOST_FLOWS {
        flows.sort_by_key(|flow| std::cmp::Reverse(flow.bytes));
    }
    let rows = flows.iter().take(MOST_FLOWS).map(|flow| {
        vec![format!("{} -> {}", flow.source, flow.target), HumanCount(flow.rows).to_string(), size(flow.bytes)]
    });
    let more = (flows.len() > MOST_FLOWS).then(|| format!("\n and {} smaller flows", flows.len() - MOST_FLOWS));
    let heading = if forecast.sampled { "Forecast, from a sample of pages" } else { "Forecast, from every row" };
    format!("{heading}\n{}{}", table(&["flow", "rows", "size"], rows), more.unwrap_or_default())
}

pub fn outlook(forecast: &Forecast) -> String {
    let rows = forecast.shards.iter().map(|it| {
        let after = if it.retired { "retired".to_owned() } else { size(it.after_bytes) };
        let [before, peak, disk, peak_disk] =
            [it.before_bytes, it.peak_bytes, it.disk_bytes, it.peak_disk_bytes].map(size);
        vec![it.shard.clone(), before, peak, after, disk, peak_disk]
    });
    let moved = format!(
        "{} moves, which is {} of the data; the least that gives these sizes is {}.",
        size(forecast.bytes_moving),
        percent(forecast.share_moved),
        percent(forecast.least_share)
    );
    let time = |seconds: Option<f64>| match seconds.unwrap_or(0.0) {
        ..1.0 => "under a second".to_owned(),
        seconds => HumanDuration(Duration::from_secs_f64(seconds)).to_string(),
    };
    let pace = forecast.throttle_bytes_per_second.map_or(
        "The throttle is off, so the servers set the pace.".to_owned(),
        |rate| {
            format!(
                "At the throttle of {}/s the copy takes {}, and each verification {}. Building indexes comes on top.",
                size(rate),
                time(forecast.copy_seconds),
                time(forecast.verify_seconds)
            )
        },
    );
    let sizes = table(&["shard", "before", "peak", "after", "disk now", "disk at peak"], rows);
    format!("{sizes}\n\n{}\n{}", paragraph("", &moved), paragraph("", &pace))
}
