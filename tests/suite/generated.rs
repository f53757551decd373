//! Random schemas and workloads. `RESHARD_CASES` sets how many; each prints its seed.

use crate::support::{Case, Moment, seed};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

/// Each with an expression of `n`. The first [`KEY_TYPES`] give each `n` its own value, and can be in a key.
const TYPES: [(&str, &str); 26] = [
    ("int", "n"),
    ("bigint", "n * 1000000007::bigint"),
    ("text", r"E'k\t\\' || n"),
    ("uuid", "md5(n::text)::uuid"),
    ("numeric", "n / 8.0"),
    ("timestamptz", "timestamptz '2020-01-01Z' + n * interval '1.5 s'"),
    ("char(12)", "n::text"),
    ("bytea", "int8send(n)"),
    ("inet", "'10.0.0.0'::inet + n"),
    ("int[]", "ARRAY[n, NULL]"),
    ("positive", "n + 1"),
    ("bool", "n % 2 = 0"),
    ("float4", "n / 3.0"),
    ("interval", "n * interval '-1 month 1 s'"),
    ("jsonb", "jsonb_build_object('n', n, 'é', ARRAY[n])"),
    ("json", r#"('{ "n" : ' || n || '}')::json"#),
    ("point", "point(n, 1 / 3.0)"),
    ("bit varying(40)", "n::bit(20)"),
    ("tsvector", "to_tsvector('simple', 'a b ' || n)"),
    ("int4range", "int4range(n, n + 3)"),
    ("money", "n"),
    ("mood", "(ARRAY['lo', 'hi'])[1 + n % 2]::mood"),
    ("text", "(SELECT string_agg(md5(n || ' ' || i), '') FROM generate_series(1, 150) i)"),
    ("text[]", "(SELECT array_agg(md5(n || ' ' || i)) FROM generate_series(1, 150) i)"),
    ("mood[]", "ARRAY['lo', NULL]::mood[]"),
    ("pair", "ROW('hi', n::text)::pair"),
];
const KEY_TYPES: usize = 11;

struct Table {
    name: String,
    /// The first is the key's.
    columns: Vec<(&'static str, &'static str)>,
}

impl Table {
    fn generate(index: usize, types: &[(&'static str, &'static str)], random: &mut SmallRng) -> (Self, String) {
        let mut columns = vec![TYPES[random.random_range(0..KEY_TYPES)]];
        columns.extend((0..random.random_range(1..5)).map(|_| *types.choose(random).unwrap()));
        let name = format!("g{index}");
        let declared: Vec<_> = columns
            .iter()
            .enumerate()
            .map(|(i, (kind, _))| format!("c{i} {kind}{}", if i == 0 { " NOT NULL" } else { "" }))
            .collect();
        let key = *[
            "PRIMARY KEY (t, c0)",
            "PRIMARY KEY (c0)",
            "UNIQUE (c0, t)",
            "PRIMARY KEY (c0) DEFERRABLE",
            "CHECK (true)",
        ]
        .choose(random)
        .unwrap();
        let t = ["smallint", "int", "bigint"].choose(random).unwrap();
        let twice = if random.random_ratio(1, 4) { ", twice int GENERATED ALWAYS AS (n * 2) STORED" } else { "" };
        let mut sql =
            format!("CREATE TABLE {name} (n int NOT NULL, {}, t {t} NOT NULL {twice}, {key})", declared.join(", "));
        if random.random_ratio(1, 3) {
            let part =
                |r| format!("CREATE TABLE {name}_{r} PARTITION OF {name} FOR VALUES WITH (MODULUS 2, REMAINDER {r})");
            sql += &format!(" PARTITION BY HASH (c0); {}; {}", part(0), part(1));
        } else {
            sql += [
                "; CREATE UNIQUE INDEX ON {} (t, n)",
                "; ALTER TABLE {} REPLICA IDENTITY FULL",
                "; CREATE INDEX ON {} (n) WHERE n > 5",
                "",
            ]
            .choose(random)
            .unwrap();
        }
        let table = Self { name, columns };
        let sql = format!("{}; {};", sql.replace("{}", &table.name), table.insert(1));
        (table, sql)
    }

    fn insert(&self, first: u32) -> String {
        let values: Vec<_> = self
            .columns
            .iter()
            .enumerate()
            .map(|(i, (kind, value))| match i {
                0 => format!("({value})::{kind}"),
                _ => format!("CASE WHEN n % 7 <> {i} THEN ({value})::{kind} END"),
            })
            .collect();
        format!(
            "INSERT INTO {} SELECT n, {}, n * 37 % 200 FROM generate_series({first}, {first} + 19) n",
            self.name,
            values.join(", ")
        )
    }

    /// `fresh` is above every `n` so far.
    fn write(&self, fresh: u32, random: &mut SmallRng) -> String {
        let (name, some) =
            (&self.name, format!("WHERE n % {} = {}", random.random_range(2..6), random.random_range(0..2)));
        let set = |i: usize, n: &str| {
            format!("c{i} = (SELECT ({})::{} FROM (SELECT {n}) v(n))", self.columns[i].1, self.columns[i].0)
        };
        match random.random_range(0..7) {
            0 => self.insert(fresh),
            1 => format!("DELETE FROM {name} {some} AND t % 3 = 0"),
            2 => format!("UPDATE {name} SET t = (t + {}) % 200 {some}", random.random_range(1..200)),
            3 => format!("UPDATE {name} SET n = n + {fresh}, {} {some} AND n < 100", set(0, &format!("n + {fresh}"))),
            4 => format!("SAVEPOINT s; DELETE FROM {name} {some}; ROLLBACK TO s"),
            _ => format!(
                "UPDATE {name} SET {} {some}",
                set(random.random_range(1..self.columns.len()), &format!("n + {fresh}"))
            ),
        }
    }
}

#[tokio::test]
async fn random_schemas_move_exactly() {
    let first = seed();
    for seed in (0..std::env::var("RESHARD_CASES").map_or(3, |cases| cases.parse().unwrap()))
        .map(|case| first.wrapping_add(case))
    {
        println!("SEED={seed}");
        let random = &mut SmallRng::seed_from_u64(seed);
        // The last types make the stream travel as text.
        let types = &TYPES[..TYPES.len() - if seed % 2 == 0 { 2 } else { 0 }];
        let (tables, creates): (Vec<_>, String) = (0..8).map(|index| Table::generate(index, types, random)).unzip();
        let setup = format!(
            "CREATE TYPE mood AS ENUM ('lo', 'hi'); CREATE TYPE pair AS (m mood, s text); CREATE DOMAIN positive AS int CHECK (VALUE > 0); {creates}"
        );
        let mut writes = (1..).map(|step| tables.choose(random).unwrap().write(step * 100, random));
        let live: Vec<_> = (0..30)
            .map(|size| format!("BEGIN; {}; COMMIT", writes.by_ref().take(1 + size % 5).collect::<Vec<_>>().join("; ")))
            .collect();
        let live: Vec<_> = live.iter().map(String::as_str).collect();
        Case { setup: &setup, live: &live, ..Case::default() }
            .at(&[[Moment::Copy, Moment::Stream, Moment::Reverse][(seed % 3) as usize]])
            .await;
    }
}
