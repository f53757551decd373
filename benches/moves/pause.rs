//! What the application feels: the write pause, and the lag.

use crate::rig::{CHECKOUT, Rig};
use crate::support::{median, rate};
use crate::tool::Tool;
use crate::{medians, table};
use reshard::Router;
use reshard::demo::server::connect;
use reshard::error::{Error, Result};
use reshard::fleet::each;
use std::cell::Cell;
use std::time::{Duration, Instant};

const SWITCHES: usize = 20;
const WRITERS: usize = 4;

fn worst(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

/// Writers check out through the router as fast as they can, while writes are switched back and forth.
pub async fn under_load(rig: &Rig) -> Result<()> {
    let mv = rig.split("shop", "new");
    rig.reset(&mv).await?;
    let tool = Tool::new(rig, &mv)?;
    tool.run("run --until reads-switched").await?;
    let (_driver, failed) = (tool.driver().await?, |error: reshard::router::Error| Error::failed(error.to_string()));
    let shards = mv.from.shards.iter().chain(&mv.to.shards);
    let router = shards
        .fold(Router::builder(), |router, shard| router.shard(&shard.name, &shard.url))
        .connect()
        .await
        .map_err(failed)?;
    let (slowest_ms, checkouts, done) = (Cell::new(0.0_f64), Cell::new(0), Cell::new(false));
    let redirected_ms = Cell::new(0.0_f64);
    let write = async |_| {
        while !done.get() {
            let (account, began) = (rand::random_range(1..=rig.scale as i64 / 10), Instant::now());
            let order = account % 1000 + 1000 * rand::random_range(1..rig.scale as i64 / 1000);
            let checkout = CHECKOUT.split_once("BEGIN;").expect("a transaction").1.replace("COMMIT;", "");
            let values = [(":tenant", account % 1000), (":account", account), (":order", order)];
            let checkout = &values.iter().fold(checkout, |text, (name, value)| text.replace(name, &value.to_string()));
            let first_try = router.shard(account % 1000).map_err(failed)?;
            router
                .transaction(account % 1000, |client| async move { Ok(client.batch_execute(checkout).await?) })
                .await
                .map_err(failed)?;
            let redirected = router.shard(account % 1000).map_err(failed)? != first_try;
            for slowest in [&slowest_ms].into_iter().chain(redirected.then_some(&redirected_ms)) {
                slowest.set(slowest.get().max(began.elapsed().as_secs_f64() * 1000.0));
            }
            checkouts.set(checkouts.get() + 1);
        }
        Ok(())
    };
    let switch = async {
        let [mut calm, mut felt, mut met, mut told]: [Vec<f64>; 4] = Default::default();
        for step in ["switch writes", "rollback"].into_iter().cycle().take(SWITCHES) {
            tokio::time::sleep(Duration::from_millis(500)).await;
            calm.push(slowest_ms.take());
            told.extend(tool.run(step).await?.answer["pause_ms"].as_f64());
            tokio::time::sleep(Duration::from_millis(200)).await;
            felt.push(slowest_ms.take());
            met.push(redirected_ms.take());
        }
        done.set(true);
        Ok([
            ("the slowest write that the switch turned away, with its retry", met),
            ("the slowest of all writes while the command ran", felt),
            ("`pause_ms`", told),
            ("the slowest write between switches", calm),
        ])
    };
    let (_, figures) = tokio::try_join!(each(0..WRITERS, write), switch)?;
    tool.run(crate::tool::CATCH_UP).await?;
    mv.check().await?;
    let events: i64 =
        connect(&mv.from.shards[0].url).await?.query_one_scalar("SELECT count(*) FROM events", &[]).await?;
    if events as u64 != rig.scale + checkouts.get() {
        return Err(Error::failed("a checkout was lost or repeated"));
    }
    table(&[&format!("in {SWITCHES} switches, under {} checkouts", checkouts.get()), "median", "worst"]);
    for (name, values) in figures {
        println!("| {name} | {:.0} ms | {:.0} ms |", median(values.clone()), worst(&values));
    }
    Ok(())
}

/// How long a commit takes to show on its target, under half the load that the source can take.
pub async fn steady_lag(rig: &Rig) -> Result<()> {
    let mv = rig.split("shop", "new");
    rig.reset(&mv).await?;
    let source = &mv.from.shards[0];
    let top = rate(rig.pgbench(source, CHECKOUT)?.args(["-c", "8", "-T", "5"])).await?;
    let tool = Tool::new(rig, &mv)?;
    tool.run("run --until verified").await?;
    let _driver = tool.driver().await?;
    let (from, to) = (connect(&source.url).await?, connect(&mv.to.shards[0].url).await?);
    let [rate, middle, high, highest] = medians(async || {
        let (mut load, mut lags) = (rig.pgbench(source, CHECKOUT)?, Vec::new());
        let probing = async {
            loop {
                tokio::time::sleep(Duration::from_millis(rand::random_range(20..60))).await;
                let probe = "INSERT INTO events VALUES (0, gen_random_uuid(), 0, '', now()) RETURNING id::text";
                let id: String = from.query_one_scalar(probe, &[]).await?;
                let (committed, seen) =
                    (Instant::now(), format!("SELECT FROM events WHERE tenant_id = 0 AND id = '{id}'"));
                while to.execute_typed(&seen, &[]).await? == 0 {
                    tokio::time::sleep(Duration::from_millis(2)).await;
                }
                lags.push(committed.elapsed().as_secs_f64() * 1000.0);
            }
        };
        let rate = tokio::select! {
            rate = rate(load.args(["-c", "8", "-T", "8", "-R", &format!("{:.0}", top / 2.0)])) => rate?,
            failed = probing => return failed,
        };
        lags.sort_by(f64::total_cmp);
        Ok([rate, lags[lags.len() / 2], lags[lags.len() * 95 / 100], worst(&lags)])
    })
    .await?;
    tool.run(crate::tool::CATCH_UP).await?;
    mv.check().await?;
    println!(
        "At {rate:.0} checkouts a second, of a top rate of {top:.0}, the lag has a median of {middle:.0} ms, a 95th percentile of {high:.0} ms and a worst of {highest:.0} ms."
    );
    Ok(())
}
