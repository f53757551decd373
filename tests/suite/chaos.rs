//! The bank, while a move goes forward and back under random faults.
//!
//! `RESHARD_FAULTS` is the number of faults for each seed. The seed fixes their kinds and the times
//! between them; what each one meets depends on the machine too.

use crate::support::bank::{Bank, TO};
use crate::support::{Proxy, Ran, World, finish, seed};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use std::cell::{Cell, RefCell};
use std::time::Duration;
use tokio::process::Child;
use tokio::sync::Notify;

/// Until the move exists, a shard that does not answer is a refusal.
fn could_not_start(ran: &Ran) -> bool {
    ran.code == Some(3) && ran.stderr.contains("See that the server is up")
}

async fn chaos() {
    let (seed, faults) = (seed(), std::env::var("RESHARD_FAULTS").map_or(15, |count| count.parse().unwrap()));
    let mut world = World::apart(&["a", "b", "c"]).await;
    let mut bank = Bank::open(&world, seed).await;
    // The tool goes through the proxies, and the bank does not.
    let (direct, mut proxies) = (world.shards.clone(), Vec::new());
    for (url, server) in world.shards.values_mut().zip(&world.servers) {
        proxies.push(Proxy::start(server.port).await);
        *url = url.replace(&format!(":{}/", server.port), &format!(":{}/", proxies[proxies.len() - 1].port));
    }
    Bank::plan(&world, "test", "throttle.copy = '200kB/s'\ncutover.max_pause = '1s'");
    world.shards = direct;

    let (world, kill_command, calm, switches) = (&world, Notify::new(), Cell::new(false), Cell::new(0));
    let ended: RefCell<Vec<Child>> = RefCell::default();
    let mut drivers = [world.spawn("run"), world.spawn("run")];
    let nemesis = async {
        let mut random = SmallRng::seed_from_u64(seed);
        for _ in 0..faults {
            tokio::time::sleep(Duration::from_millis(random.random_range(0..1200))).await;
            let (shard, driver) = (random.random_range(0..3), random.random_range(0..2));
            match random.random_range(0..5) {
                0 => {
                    drop(drivers[driver].start_kill());
                    ended.borrow_mut().push(std::mem::replace(&mut drivers[driver], world.spawn("run")));
                    kill_command.notify_one();
                }
                1 => world.crash(shard).await,
                2 => proxies[shard].cut(),
                _ => {
                    proxies[shard].stall(true);
                    tokio::time::sleep(Duration::from_millis(random.random_range(10..1500))).await;
                    // What was held up arrives late, or never.
                    if random.random() {
                        proxies[shard].cut();
                    }
                    proxies[shard].stall(false);
                }
            }
            // A driver that starts with the control database down exits, as it would for a wrong address.
            for driver in &mut drivers {
                if driver.try_wait().unwrap().is_some() {
                    ended.borrow_mut().push(std::mem::replace(driver, world.spawn("run")));
                }
            }
            while let Some(child) = { ended.borrow_mut().pop() } {
                let ran = finish(child).await;
                let never_connected = matches!(ran.code, Some(1 | 3)) && !ran.stderr.contains("trying again");
                assert!(ran.code.is_none() || never_connected || could_not_start(&ran), "{}", ran.stderr);
                assert!(!ran.stderr.contains("the slot ") && !ran.stderr.contains("lacks a row"), "{}", ran.stderr);
            }
        }
        calm.set(true);
    };
    let get_through = async |command: &str| loop {
        let mut child = world.spawn(command);
        tokio::select! {
            _ = child.wait() => {}
            () = kill_command.notified() => child.kill().await.unwrap(),
        }
        let ran = finish(child).await;
        assert!(matches!(ran.code, None | Some(0 | 1)) || could_not_start(&ran), "{command}: {}", ran.stderr);
        if ran.code == Some(0) {
            break;
        }
    };
    let operator = async {
        get_through("run --until verified").await;
        for command in ["switch reads", "switch writes", "verify", "rollback"].into_iter().cycle() {
            get_through(command).await;
            switches.set(switches.get() + u32::from(["switch writes", "rollback"].contains(&command)));
            bank.wait_for(10).await;
            if calm.get() && command == "verify" {
                break;
            }
        }
        get_through("complete --yes").await;
    };
    tokio::join!(nemesis, operator);
    let writes = bank.audit(world, TO).await;
    world.assert_no_streams().await;
    println!("{faults} faults, {} switches and rollbacks, {writes} acknowledged transfers", switches.get());
}

#[tokio::test(flavor = "multi_thread")]
async fn first_seed() {
    chaos().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn second_seed() {
    chaos().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn third_seed() {
    chaos().await;
}
