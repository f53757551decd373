//! What the benchmarks on servers share.

use reshard::error::{Error, Result};
use tokio::process::Command;

pub const SHOP_SQL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/shop.sql");

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub async fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().await?;
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(Error::failed(String::from_utf8_lossy(&output.stderr)))
    }
}
