//! First contact: the help, the files for shells and editors, and the usual mistakes.

use crate::copy::{EV, SPLIT, split};
use crate::support::finish;
use serde_json::Value;
use std::process::{Command, Stdio};

fn stdout(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_reshard")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_command_has_examples_a_man_page_and_a_line_in_the_docs() {
    let (help, folder) = (stdout(&["--help"]), tempfile::tempdir().unwrap());
    stdout(&["man", folder.path().to_str().unwrap()]);
    let listed =
        help.split_once("Commands:\n").unwrap().1.lines().map_while(|line| line.strip_prefix("  ")?.split(' ').next());
    let commands =
        listed.filter(|name| !["", "help", "switch"].contains(name)).chain(["switch reads", "switch writes"]);
    for command in commands {
        let words: Vec<_> = command.split(' ').collect();
        let help = stdout(&[&words[..], &["--help"]].concat());
        let examples: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("  reshard ")).collect();
        assert!(!examples.is_empty(), "{command}");
        for example in examples {
            // The parser rejects a wrong argument before it comes to `--help`.
            let arguments = example.split(' ').take_while(|word| !["<", ">", "|"].contains(word));
            stdout(&arguments.chain(["--help"]).collect::<Vec<_>>());
        }
        let page = std::fs::read_to_string(folder.path().join(format!("reshard-{}.1", words.join("-")))).unwrap();
        assert!(
            page.contains("Example") && include_str!("../../docs/commands.md").contains(&format!("`{command}")),
            "{command}"
        );
    }
}

#[test]
fn bash_completes_commands_and_phases() {
    let complete = |words: &str| {
        let script = format!(
            "{}\nCOMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _reshard reshard \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[@]}}\"",
            stdout(&["completions", "bash"])
        );
        String::from_utf8(Command::new("bash").args(["-c", &script]).output().unwrap().stdout).unwrap()
    };
    assert_eq!([complete("reshard rol"), complete("reshard run --until ver")], ["rollback\n", "verified\n"]);
}

#[test]
fn the_schema_takes_the_examples_and_refuses_mistakes() {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("plan.json", serde_json::from_str(&stdout(&["schema"])).unwrap()).unwrap();
    let schema = compiler.compile("plan.json", &mut schemas).unwrap();
    let valid = |text: &str| {
        schemas.validate(&toml::from_str::<Value>(text).unwrap(), schema).map_err(|error| format!("{error:#}"))
    };
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/plans")).unwrap();
    for path in folder.map(|entry| entry.unwrap().path()).filter(|path| path.extension().unwrap() == "toml") {
        assert_eq!(valid(&std::fs::read_to_string(&path).unwrap()), Ok(()), "{}", path.display());
    }
    for (old, new) in [
        ("max_pause", "max_puase"),
        ("\"ring\"", "\"rign\""),
        ("reference = true", "reference = 1"),
        ("[from]\nshards = [\"main\"]", ""),
        ("first-split", "a b"),
    ] {
        assert!(valid(&include_str!("../../plans/first-split.toml").replace(old, new)).is_err(), "{new}");
    }
}

#[tokio::test]
async fn each_mistake_gets_its_cause_its_place_and_a_remedy() {
    let mut world = split(EV, "").await;
    let (good, port) = (world.shards.clone(), format!(":{}/", world.servers[0].port));
    let closed = format!(":{}/", std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
    // The first shard of `[to]` is also the control database.
    for (shard, place, commands) in [
        ("old", "shard old", &["check", "run"][..]),
        ("a", "a as postgres", &["check", "status", "history", "verify", "pause"]),
    ] {
        for (old, new, cause, remedy) in [
            ("//postgres:", "//postgres:wrong", "password authentication failed", "Correct the role or its password"),
            ("?", "x?", "does not exist", "Create the database"),
            (&*port, &*closed, "refused", "See that the server is up"),
        ] {
            world.shards = good.clone();
            world.shards.insert(shard.to_owned(), good[shard].replacen(old, new, 1));
            world.plan("test", SPLIT);
            for command in commands {
                let ran = world.run(command).await.says(&[cause, remedy, if new == "x?" { shard } else { place }]);
                assert!(ran.code != Some(0) && !ran.stderr.contains("wrong"), "{}", ran.stderr);
            }
        }
    }
    world.shards = good;
    world.plan("test", SPLIT);
    world.run("check missing.toml").await.exits(2).says(&["missing.toml", "no such file", "reshard plan"]);
    world.programs = Some(world.folder.path().to_owned());
    world.run("run").await.exits(3).says(&["no pg_dump of version", "RESHARD_PG_BIN"]);
    world.programs = None;

    // Nobody reads, and the work is done all the same.
    let mut unread = world.command("run --until verified").spawn().unwrap();
    drop((unread.stdout.take(), unread.stderr.take()));
    assert!(unread.wait().await.unwrap().success());
    assert_eq!(finish(world.spawn("status")).await.json["phase"], "verified");
    let full = std::fs::File::create("/dev/full").unwrap();
    let output =
        world.command("status").stdout(full).stderr(Stdio::piped()).spawn().unwrap().wait_with_output().await.unwrap();
    assert!(
        output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains("cannot write its output")
    );
}
