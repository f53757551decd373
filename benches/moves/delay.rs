//! The same work over TLS, and with a 5 ms round trip between the tool and every server.

use crate::rig::{CHECKOUT, Move, Rig};
use crate::support::output;
use crate::tool::{CATCH_UP, Tool};
use crate::{medians, table};
use reshard::error::Result;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

const ROUND_TRIP: Duration = Duration::from_millis(5);
const READ_BYTES: usize = 256 << 10;

/// Gives the port of a proxy in front of one of the rig's servers. It uses threads, whose sleeps are exact.
fn proxy(port: u16, round_trip: Duration) -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let near_port = listener.local_addr()?.port();
    thread::spawn(move || {
        for near in listener.incoming() {
            let (near, far) = (near?, TcpStream::connect(("127.0.0.1", port))?);
            // TCP's own handshake takes a round trip too.
            carry(near.try_clone()?, far.try_clone()?, round_trip / 2, round_trip)?;
            carry(far, near, round_trip / 2, Duration::ZERO)?;
        }
        std::io::Result::Ok(())
    });
    Ok(near_port)
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration, mut first: Duration) -> std::io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, receiver) = sync_channel::<(Instant, Vec<u8>)>(64);
    thread::spawn(move || {
        let (mut buffer, mut last) = (vec![0; READ_BYTES], Instant::now());
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let arrival = Instant::now();
            if sender.send((arrival + delay + std::mem::take(&mut first), buffer[..count].to_vec())).is_err() {
                break;
            }
            // Waking for each small message of a stream would take a core from the servers.
            if count < READ_BYTES / 2 && arrival - std::mem::replace(&mut last, arrival) < Duration::from_micros(600) {
                thread::sleep(Duration::from_micros(400));
            }
        }
    });
    thread::spawn(move || {
        for (due, bytes) in receiver {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Both)
    });
    Ok(())
}

async fn delayed(rig: &Rig, mv: &Move, round_trip: Duration) -> Result<Tool> {
    let ports: Vec<_> = rig.servers.iter().map(|server| proxy(server.port, round_trip)).collect::<Result<_>>()?;
    Tool::through(rig, mv, |shard| {
        shard.url.replace(&format!(":{}/", rig.servers[shard.server].port), &format!(":{}/", ports[shard.server]))
    })
}

async fn copy_and_catch_up(rig: &Rig, mv: &Move, tool: Tool) -> Result<[f64; 2]> {
    rig.reset(mv).await?;
    let copy = tool.seconds(CATCH_UP).await?;
    rig.fall_behind(&mv.from.shards[0], CHECKOUT, rig.scale / 10).await?;
    let catch_up = tool.seconds(CATCH_UP).await?;
    mv.check().await.map(|()| [copy, catch_up])
}

pub async fn over_tls(rig: &Rig) -> Result<()> {
    let request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bench", "-keyout", "-"];
    let pem = output(tokio::process::Command::new("openssl").args(request)).await?;
    for (index, server) in rig.servers.iter().enumerate() {
        for file in ["data/server.crt", "data/server.key"] {
            server.write(file, &String::from_utf8_lossy(&pem))?;
        }
        for statement in ["ALTER SYSTEM SET ssl = on", "SELECT pg_reload_conf()"] {
            rig.database(index, "postgres").run(statement).await?;
        }
    }
    let mv = rig.split("shop", "new");
    let tool = || Tool::through(rig, &mv, |shard| shard.url.replace("sslmode=disable", "sslmode=require"));
    let [copy, catch_up] = medians(async || copy_and_catch_up(rig, &mv, tool()?).await).await?;
    println!("Over TLS the copy takes {copy:.2} s, and the catch-up {catch_up:.2} s.");
    Ok(())
}

pub async fn run(rig: &Rig) -> Result<()> {
    let mv = rig.split("shop", "new");
    let times = async |round_trip| copy_and_catch_up(rig, &mv, delayed(rig, &mv, round_trip).await?).await;
    let [near_copy, near_catch_up, far_copy, far_catch_up] = medians(async || {
        let (near, far) = (times(Duration::ZERO).await?, times(ROUND_TRIP).await?);
        Ok([near[0], near[1], far[0], far[1]])
    })
    .await?;
    table(&["through the proxy", "no delay", "5 ms", "loss"]);
    for (phase, near, far) in [("copy", near_copy, far_copy), ("catch-up", near_catch_up, far_catch_up)] {
        println!("| {phase} | {near:.2} s | {far:.2} s | {:.0}% |", 100.0 * (far / near - 1.0));
    }

    println!();
    table(&["the pause, with no writers", "no delay", "5 ms", "round trips"]);
    for (data, tables, shards) in [("few", 3, 2), ("more", 200, 2), ("few", 3, 8)] {
        if shards == 2 {
            rig.load(data, &crate::wide::script("tables"), 500 * tables).await?;
        }
        let mv = Move { data, from: rig.modulo("old", 1), to: rig.modulo("new", shards) };
        rig.reset(&mv).await?;
        Tool::new(rig, &mv)?.run("run --until verified").await?;
        let near = delayed(rig, &mv, Duration::ZERO).await?.idle_pause_ms().await?;
        Tool::new(rig, &mv)?.run("rollback").await?;
        let far = delayed(rig, &mv, ROUND_TRIP).await?.idle_pause_ms().await?;
        mv.check().await?;
        let trips = (far - near) / (ROUND_TRIP.as_secs_f64() * 1000.0);
        println!("| {tables} tables and sequences, to {shards} shards | {near:.0} ms | {far:.0} ms | {trips:.1} |");
    }
    Ok(())
}
