//! Plan files: the examples, and errors that point at the line.

use reshard::error::{Kind, Result};
use reshard::plan::Plan;

const PLAN: &str = r#"name = "p"
[shards]
a = "postgres://u:hunter2@one/db"
b = "host=two password=hunter2"
[tables]
"*" = "tenant_id"
[from]
shards = ["a"]
[to]
scheme = "ring"
shards = ["a", "b"]
[throttle]
copy = "100MB/s"
[cutover]
max_pause = "500ms"
"#;

fn parse(text: &str) -> Result<Plan> {
    Plan::parse(text, "plan.toml", &|name| name.ends_with("_URL").then(|| "postgres://localhost".to_owned()))
}

#[test]
fn the_examples_parse() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/plans")).unwrap();
    let plans = folder.map(|entry| entry.unwrap().path()).filter(|path| path.extension().unwrap() == "toml");
    let names: Vec<_> = plans.map(|path| parse(&std::fs::read_to_string(path).unwrap()).unwrap().name).collect();
    assert!(names.len() >= 5 && names.contains(&"add-s2".to_owned()), "{names:?}");
}

#[test]
fn errors_point_at_their_line_and_hide_passwords() {
    for (old, new, line, phrase) in [
        ("max_pause", "max_puase", 15, "`max_puase`; did you mean `max_pause`?"),
        ("\"p\"", "\"p q\"", 1, "letters, digits"),
        ("= \"p", "=\u{a0}\"p", 1, "U+00A0"),
        ("\"p\"", "\u{201c}p\u{201d}", 1, "U+201C"),
        ("\"tenant_id\"", "{ refrence = true }", 6, "did you mean `reference`?"),
        ("\"tenant_id\"", "{ home = 'b' }", 6, "`b` is not a shard of `[from]`"),
        ("\"500ms\"", "\"500\"", 15, "expected a duration"),
        ("100MB/s", "fast", 13, "expected a rate"),
        ("[\"a\", \"b\"]", "[\"a\", \"c\"]", 11, "`c` is not in `[shards]`"),
        ("[\"a\", \"b\"]", "[\"a\", \"b\", \"a\"]", 11, "twice"),
        ("scheme = \"ring\"", "", 11, "need a `scheme`"),
        ("\"ring\"", "\"rign\"", 10, "`rign`; did you mean `ring`?"),
        ("\"ring\"", "\"ring\"\nvnodes = 4000000000", 9, "at most"),
        ("\"ring\"", "\"range\"\nsplits = [1, 2]", 11, "2 splits need 3 shards"),
        ("\"ring\"\nshards = [", "\"range\"\nsplits = [2, 1]\nshards = ['b', ", 11, "greater than"),
        ("\"ring\"", "\"ring\"\nsplits = [1]", 11, "belongs to the scheme `range`"),
        ("[\"a\", \"b\"]", "[\"a\"]", 9, "nothing would move"),
        ("\"*\"", "'Order Items'", 6, "as in SQL"),
        ("/db\"", "/db", 3, "string"),
        ("host=two", "host=${MISSING}", 4, "MISSING is not set"),
        ("\"ring\"", "\"rendezvous\"\nhash = 'identity'", 11, "`identity` cannot"),
        ("\"ring\"", "\"ring\"\npins = { a = [1], b = ['1'] }", 11, "pinned to both `a` and `b`"),
        ("\"ring\"", "\"ring\"\npins = { a = [1.5] }", 11, "expected a key"),
        ("\"ring\"", "\"ring\"\npins = { c = [1] }", 11, "`c` is not in `[shards]`"),
        ("\"ring\"", "\"directory\"", 9, "needs `pins`"),
        ("\"ring\"", "\"slots\"\ncount = 70000", 11, "at most 65536"),
        ("\"ring\"", "\"slots\"\ncount = 9\nslots = { a = ['0-4'], b = ['6-8'] }", 12, "holds slot 5"),
        ("\"ring\"", "\"slots\"\ncount = 9\nslots = { a = ['0-5'], b = ['5-8'] }", 12, "slot 5 is given"),
        ("\"ring\"", "\"slots\"\ncount = 9\nslots = { a = ['0-9'] }", 12, "a slot below 9"),
        ("\"ring\"", "\"range\"\nsplits = [10:00:00]", 11, "a date or a timestamp"),
        (
            "shards = [\"a\"]\n[to]\nscheme = \"ring\"",
            "pins.a = [1]\n[to]\nscheme = 'directory'\npins.b = [1, 2]",
            11,
            "`[from]` must pin this key too",
        ),
        ("[throttle]", "[hooks]\npause = 'x'\n[throttle]", 13, "needs a `resume`"),
    ] {
        let error = parse(&PLAN.replacen(old, new, 1)).err().expect(new);
        assert_eq!(error.kind, Kind::Usage, "{error}");
        assert!(error.message.contains(&format!("plan.toml:{line}:")) && error.message.contains(phrase), "{error}");
        assert!(!error.message.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_plan_means_the_same_however_it_is_saved() {
    let meaning = |plan: Plan| (plan.essence(), plan.throttle, plan.cutover);
    for text in [
        format!("\u{feff}{PLAN}"),
        PLAN.replace('\n', "\r\n"),
        PLAN.replace("\"ring\"", "\"Ring\"").replace("tenant_id", "Tenant_ID").replace("500ms", "500 MS"),
        PLAN.replace("100MB/s", "100 MB/s").replace("500ms", "0.5s"),
        PLAN.replace("100MB/s", "100mb"),
    ] {
        assert_eq!(meaning(parse(&text).unwrap()), meaning(parse(PLAN).unwrap()), "{text}");
    }
}
