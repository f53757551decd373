//! The time of one `Placement::owner`, under each scheme with its default hash.

mod support;

use reshard::placement::{Key, Side};
use reshard::plan::Plan;
use std::hint::black_box;
use std::time::Instant;

const KEYS: usize = 100_000;

fn main() {
    if !support::wanted("lookup") {
        return;
    }
    let integers: Vec<_> = (0..KEYS).map(|_| Key::Integer(rand::random_range(0..1_000_000_000))).collect();
    let uuids: Vec<_> = (0..KEYS).map(|_| Key::Uuid(uuid::Uuid::from_u128(rand::random()))).collect();
    let pins: Vec<_> = integers.iter().filter_map(|key| key.text()).collect();
    println!(
        "| ns a lookup | 8 shards | 8 shards, uuid keys | 1,000 shards | one of 100,000 pins |\n|---|---|---|---|---|"
    );
    for scheme in ["modulo", "slots", "range", "ring", "jump", "rendezvous"] {
        let cases = [(8, &integers, &[][..]), (8, &uuids, &[]), (1000, &integers, &[]), (1000, &integers, &pins)];
        let times = cases.map(|(count, keys, pins)| {
            let names: Vec<_> = (0..count).map(|n| format!("s{n}")).collect();
            let splits = match (scheme, keys[0]) {
                ("range", Key::Uuid(_)) => {
                    format!("splits = {:?}", Vec::from_iter((1..count).map(|n| format!("{:x}", 2 * n))))
                }
                ("range", _) => {
                    format!("splits = {:?}", Vec::from_iter((1..count).map(|n| n * (1_000_000_000 / count))))
                }
                _ => String::new(),
            };
            let shards: String = names.iter().map(|name| format!("{name} = 'unused'\n")).collect();
            let to = format!("scheme = '{scheme}'\nshards = {names:?}\n{splits}\npins.s0 = {:?}", pins);
            let plan = format!("name = 'p'\ntables.'*' = 'k'\nfrom.shards = ['s0']\n[shards]\n{shards}[to]\n{to}");
            let topology = Plan::parse(&plan, "plan", &|_| None).expect("a valid plan").topology;
            let keys = &keys[..if scheme == "rendezvous" { KEYS / count } else { KEYS }];
            let mut runs = [(); 9].map(|()| {
                let began = Instant::now();
                keys.iter().for_each(|&key| {
                    _ = black_box(topology.placement(Side::To).owner(black_box(key)).expect("an owner"))
                });
                began.elapsed().as_nanos() / keys.len() as u128
            });
            runs.sort();
            runs[4].to_string()
        });
        println!("| `{scheme}` | {} |", times.join(" | "));
    }
}
