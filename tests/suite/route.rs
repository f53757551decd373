//! `reshard route`, with no server and no variable set.

use crate::support::Spread::*;
use std::io::Write;
use std::process::{Command, Stdio};

/// The exit code, and stdout or else stderr.
fn route(from: &str, to: &str, arguments: &[&str], input: &[u8]) -> (i32, String) {
    let mut plan = tempfile::NamedTempFile::new().unwrap();
    let shards = "shards = { a = '${UNSET}', b = '${UNSET}', c = '${UNSET}' }";
    write!(plan, "name = 'p'\ntables.'*' = 'k'\n{shards}\nfrom = {from}\nto = {to}").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_reshard"));
    command.arg("route").arg(plan.path()).args(arguments);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(child.stdin.take().unwrap().write_all(input));
    let output = child.wait_with_output().unwrap();
    let text = if output.status.success() { output.stdout } else { output.stderr };
    (output.status.code().unwrap(), String::from_utf8(text).unwrap())
}

#[test]
fn keys_come_from_arguments_or_from_any_kind_of_text_file() {
    let (from, to) = (Ring("md5", &["a", "b"]), Jump("crc32", &["a", "b", "c"]));
    let keys = ["42", "-7", "acme corp", "Zoë"];
    let lines = keys.map(|key| format!("{key}\t{}\t{}\n", from.owner(key), to.owner(key))).concat();
    assert_eq!(route(&from.toml(), &to.toml(), &keys, b""), (0, lines.clone()));
    for input in [keys.join("\n"), format!("\u{feff}{}\r\n\r\n", keys.join("\r\n"))] {
        assert_eq!(route(&from.toml(), &to.toml(), &[], input.as_bytes()), (0, lines.clone()));
    }
    let (code, error) = route(&from.toml(), &to.toml(), &[], b"1\nZo\xeb\n");
    assert!(code == 2 && error.contains("line 2 of stdin") && error.contains("UTF-8"), "{error}");
    let document: serde_json::Value =
        serde_json::from_str(&route(&from.toml(), &to.toml(), &["1", "2", "--json"], b"").1).unwrap();
    assert_eq!(document["routes"][1], serde_json::json!({ "key": "2", "from": from.owner("2"), "to": to.owner("2") }));
}

#[test]
fn a_key_is_what_it_reads_as_unless_a_type_is_given() {
    let uuid = "3f2b8c1e-7a4d-4e9b-b1c6-5d0e8f7a2c94";
    let (from, to) =
        ("{ shards = ['a'] }", format!("{{ shards = ['a'], pins = {{ b = [7, '{uuid}'] }}, null_key = 'c' }}"));
    let owners = |arguments: &[&str]| {
        route(from, &to, arguments, b"").1.lines().map(|line| line[line.len() - 1..].to_owned()).collect::<String>()
    };
    assert_eq!(owners(&["007", &uuid.to_uppercase(), "\\N"]), "bbc");
    assert_eq!(owners(&["007", &uuid.to_uppercase(), "7", "--type", "text"]), "aab");
    assert_eq!(
        route(from, &to, &["x", "--type", "bigint"], b""),
        (2, "error: \"x\" is not of the type bigint\n".into())
    );
    let dates = "{ scheme = 'range', splits = [2024-01-01], shards = ['a', 'b'] }";
    assert_eq!(route(from, dates, &["2024-01-01 01:00+02"], b"").1, "2024-01-01 01:00+02\ta\ta\n");
    assert_eq!(route("{ pins.a = [1] }", "{ pins.b = [1] }", &["1", "2"], b"").1, "1\ta\tb\n2\t-\t-\n");
}

/// Each further replica is the owner on the ring that is left without those before it.
#[test]
fn replicas_follow_the_ring() {
    let ring = Ring("md5", &["a", "b", "c"]);
    for key in ["1", "2", "3", "4", "5", "6"] {
        let rest = [("a", &["b", "c"]), ("b", &["a", "c"]), ("c", &["a", "b"])]
            .into_iter()
            .find(|(gone, _)| *gone == ring.owner(key));
        let line = format!("{key}\ta\t{},{}\n", ring.owner(key), Ring("md5", rest.unwrap().1).owner(key));
        assert_eq!(route("{ shards = ['a'] }", &ring.toml(), &[key, "--replicas", "2"], b""), (0, line));
    }
    assert_eq!(route("{ shards = ['a'] }", "{ shards = ['b'] }", &["1", "--replicas", "2"], b"").0, 2);
}
