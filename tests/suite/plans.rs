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
    let names: Vec<_> =
        folder.map(|entry| parse(&std::fs::read_to_string(entry.unwrap().path()).unwrap()).unwrap().name).collect();
    assert!(names.len() >= 5 && names.contains(&"add-s2".to_owned()), "{names:?}");
}

#[test]
fn errors_point_at_their_line_and_hide_passwords() {
    for (old, new, kind, line, phrase) in [
        ("max_pause", "max_puase", Kind::Usage, 15, "`max_puase`; did you mean `max_pause`?"),
        ("\"p\"", "\"p q\"", Kind::Usage, 1, "letters, digits"),
        ("= \"p", "=\u{a0}\"p", Kind::Usage, 1, "U+00A0"),
        ("\"p\"", "\u{201c}p\u{201d}", Kind::Usage, 1, "U+201C"),
        ("\"tenant_id\"", "{ refrence = true }", Kind::Usage, 6, "did you mean `reference`?"),
        ("\"tenant_id\"", "{ home = 'b' }", Kind::Usage, 6, "`b` is not a shard of `[from]`"),
        ("\"500ms\"", "\"500\"", Kind::Usage, 15, "expected a duration"),
        ("100MB/s", "fast", Kind::Usage, 13, "expected a rate"),
        ("[\"a\", \"b\"]", "[\"a\", \"c\"]", Kind::Usage, 11, "`c` is not in `[shards]`"),
        ("[\"a\", \"b\"]", "[\"a\", \"b\", \"a\"]", Kind::Usage, 11, "twice"),
        ("scheme = \"ring\"", "", Kind::Usage, 11, "need a `scheme`"),
        ("\"ring\"", "\"rign\"", Kind::Usage, 10, "`rign`; did you mean `ring`?"),
        ("\"ring\"", "\"ring\"\nvnodes = 4000000000", Kind::Usage, 9, "at most"),
        ("\"ring\"", "\"range\"\nsplits = [1, 2]", Kind::Usage, 11, "2 splits need 3 shards"),
        ("\"ring\"\nshards = [", "\"range\"\nsplits = [2, 1]\nshards = ['b', ", Kind::Usage, 11, "greater than"),
        ("\"ring\"", "\"ring\"\nsplits = [1]", Kind::Usage, 11, "belongs to the scheme `range`"),
        ("[\"a\", \"b\"]", "[\"a\"]", Kind::Usage, 9, "nothing would move"),
        ("\"*\"", "'Order Items'", Kind::Usage, 6, "as in SQL"),
        ("/db\"", "/db", Kind::Usage, 3, "string"),
        ("host=two", "host=${MISSING}", Kind::Usage, 4, "MISSING is not set"),
        ("\"ring\"", "\"jump\"", Kind::Refused, 10, "`jump` is not supported yet"),
        ("\"ring\"", "\"modulo\"", Kind::Refused, 9, "the hash `postgres`"),
        ("\"ring\"", "\"ring\"\npins = { a = [1] }", Kind::Refused, 11, "`pins` is not supported yet"),
        ("[throttle]", "[hooks]\npause = 'x'\n[throttle]", Kind::Refused, 13, "`[hooks]` is not supported yet"),
    ] {
        let error = parse(&PLAN.replacen(old, new, 1)).err().expect(new);
        assert_eq!(error.kind, kind, "{error}");
        assert!(error.message.contains(&format!("plan.toml:{line}:")) && error.message.contains(phrase), "{error}");
        assert!(!error.message.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_plan_means_the_same_however_it_is_saved() {
    let meaning = |plan: Plan| (plan.essence(), plan.copy_bytes_per_second, plan.cutover);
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
