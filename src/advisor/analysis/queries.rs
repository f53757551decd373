//! The share of an application's statements that name a key, from `pg_stat_statements`.

use crate::advisor::carriers::Carriers;
use crate::advisor::shards::{Shard, Shards};
use crate::advisor::share;
use crate::error::{Error, Result};
use crate::pg::sql;
use std::collections::BTreeSet;

/// Of each shard, the most called.
const MOST_STATEMENTS: usize = 2000;
const MOST_CHARACTERS: usize = 20_000;

/// A statement on the application's tables. It is read as a list of words, and not parsed.
#[derive(Debug, Default, PartialEq)]
pub struct Statement {
    calls: f64,
    tables: BTreeSet<String>,
    /// The words of its `WHERE` clauses, or the columns that it inserts.
    conditions: BTreeSet<String>,
    /// An `INSERT` with no list of columns gives them all.
    inserts_all: bool,
}

/// Fails with the reason if there are none.
pub async fn statements(shards: &Shards) -> Result<Vec<Statement>> {
    let tables: BTreeSet<_> = shards.leaves.keys().map(|table| &table.name).collect();
    let mut statements = Vec::new();
    for shard in &shards.all {
        let read = texts(shard).await?.into_iter().map(|(text, calls)| Statement { calls, ..Statement::read(&text) });
        statements.extend(read.filter(|statement| statement.tables.iter().any(|table| tables.contains(table))));
    }
    if statements.is_empty() {
        return Err(Error::failed(
            "pg_stat_statements shows no statement on these tables; those of other roles need pg_read_all_stats",
        ));
    }
    Ok(statements)
}

async fn texts(shard: &Shard) -> Result<Vec<(String, f64)>> {
    let place = "SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'pg_stat_statements'";
    let Some(schema) = shard.session.texts(place).await?.pop().flatten() else {
        return Err(Error::failed(format!("{} lacks the extension pg_stat_statements", shard.session.place())));
    };
    let limits = [MOST_CHARACTERS, MOST_STATEMENTS].map(|limit| limit.to_string());
    let values = [("schema", &*schema), ("characters", &limits[0]), ("statements", &limits[1])];
    shard.session.json(&sql::fill(include_str!("statements.sql"), &values)).await
}

/// By calls.
pub fn share_naming(statements: &[Statement], carriers: &Carriers) -> f64 {
    let columns: BTreeSet<_> = carriers.iter().map(|(table, carrier)| (&table.name, carrier.column)).collect();
    let names = |statement: &&Statement| {
        let of_table = |table| columns.range((table, const { &String::new() })..).take_while(move |it| it.0 == table);
        let mut carried = statement.tables.iter().flat_map(of_table);
        carried.any(|(_, column)| statement.inserts_all || statement.conditions.contains(*column))
    };
    share(statements.iter().filter(names).map(|it| it.calls).sum(), statements.iter().map(|it| it.calls).sum())
}

impl Statement {
    fn read(text: &str) -> Self {
        let (words, mut statement) = (words(text), Self::default());
        let word = |at: usize| words.get(at).map_or("", String::as_str);
        if !["select", "insert", "update", "delete", "merge", "with", "("].contains(&word(0)) {
            return statement;
        }
        // The clause that each open bracket is in.
        let mut clauses = vec![""];
        for at in 0..words.len() {
            let clause = clauses.last_mut().expect("the outermost stays");
            match (word(at), *clause) {
                ("(", outer) => clauses.push(if outer == "into" { "where" } else { outer }),
                (")", _) => clauses.truncate((clauses.len() - 1).max(1)),
                ("from", _) if word(at - 1) == "distinct" => {}
                ("from" | "join" | "update" | "using", _) => *clause = "from",
                (keyword @ ("values" | "select"), "into") => {
                    statement.inserts_all = word(at - 1) != ")";
                    *clause = keyword;
                }
                (keyword @ ("into" | "where" | "select" | "on" | "set" | "group" | "order" | "returning"), _) => {
                    *clause = keyword
                }
                (name, "from" | "into") if word(at + 1) != "." => drop(statement.tables.insert(name.to_owned())),
                (name, "where") if word(at + 1) != "." => drop(statement.conditions.insert(name.to_owned())),
                _ => {}
            }
        }
        statement
    }
}

/// Names as SQL folds them, and brackets and dots. Comments, strings and all else are dropped.
fn words(mut rest: &str) -> Vec<String> {
    let (mut words, bare) = (Vec::new(), |c: char| c.is_alphanumeric() || c == '_' || c == '$');
    while let Some(first) = rest.chars().next() {
        let until = |skip: usize, end: &str| rest[skip..].split_once(end).unwrap_or((&rest[skip..], ""));
        let (word, after) = match first {
            '/' if rest.starts_with("/*") => (None, until(2, "*/").1),
            '-' if rest.starts_with("--") => (None, until(2, "\n").1),
            '\'' => (None, until(1, "'").1),
            '"' => (Some(until(1, "\"").0.to_owned()), until(1, "\"").1),
            '(' | ')' | '.' => (Some(first.to_string()), &rest[1..]),
            _ if bare(first) => {
                let (word, after) = rest.split_at(rest.find(|c| !bare(c)).unwrap_or(rest.len()));
                (Some(word.to_ascii_lowercase()), after)
            }
            _ => (None, &rest[first.len_utf8()..]),
        };
        words.extend(word);
        rest = after;
    }
    words
}

#[cfg(test)]
mod tests {
    use super::Statement;

    #[test]
    fn only_a_condition_or_an_insert_names_a_column() {
        for (text, named) in [
            ("SELECT tenant FROM orders WHERE id = $1 ORDER BY tenant", false),
            ("/* where tenant */ SELECT * FROM orders o JOIN users u ON o.tenant = u.tenant", false),
            ("SELECT * FROM public.orders WHERE id IN (SELECT 1 FROM t) AND \"orders\".\"tenant\" = $1", true),
            ("UPDATE orders SET tenant = $1 WHERE id = $2 RETURNING tenant", false),
            ("INSERT INTO orders (id, Tenant) VALUES ($1, $2)", true),
            ("INSERT INTO orders (id) SELECT tenant FROM users", false),
            ("DELETE FROM orders WHERE a IS DISTINCT FROM b AND tenant = $1", true),
            ("insert into orders values ($1, $2)", true),
        ] {
            let statement = Statement::read(text);
            assert!(statement.tables.contains("orders"), "{text}");
            assert_eq!(statement.inserts_all || statement.conditions.contains("tenant"), named, "{text}");
        }
    }
}
