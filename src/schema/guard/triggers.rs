//! Which triggers each table of a shard has, and putting them there.

use crate::catalog::{Catalog, Column, Layout, Relation, RelationKind, Route, Table};
use crate::error::Result;
use crate::fleet::{Fleet, Move};
use crate::pg::sql;
use crate::placement::{KeyType, ShardId, Side};
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// What the guards of a shard are to do.
#[derive(Clone, Copy)]
pub enum Duty<'a> {
    /// On a new shard during the copy: refuse every statement, at no cost for each row.
    Closed,
    Moving(&'a Catalog),
    /// After the move: this side owns every key for good.
    Settled(Side),
    None,
}

pub struct Trigger {
    name: &'static str,
    /// All but the argument of its function, which is a digest of this, so that it can be told from another.
    definition: String,
}

impl Trigger {
    fn new(name: &'static str, firing: &str, function: &str) -> Self {
        Self { name, definition: format!("{firing} EXECUTE FUNCTION reshard.{function}") }
    }

    fn digest(&self) -> String {
        hex::encode(&Sha256::digest(&self.definition)[..6])
    }

    pub fn create(&self, table: &str) -> String {
        let Self { name, definition } = self;
        format!(
            "CREATE OR REPLACE TRIGGER {name} {definition}('{}');\nALTER TABLE ONLY {table} ENABLE ALWAYS TRIGGER {name}",
            self.digest()
        )
    }
}

/// By the names of their tables in SQL.
pub fn triggers(fleet: &Fleet, layout: &Layout, shard: ShardId, duty: Duty) -> BTreeMap<String, Vec<Trigger>> {
    let (topology, mut all) = (fleet.topology(), BTreeMap::new());
    let (statements, truncate, rows) = match duty {
        Duty::None => return all,
        Duty::Closed => (true, true, false),
        // Even a new shard of a directory may have keys that it does not list.
        Duty::Moving(_) => (!topology.stays(shard) && !topology.is_directory(), true, true),
        Duty::Settled(_) if topology.is_directory() => (false, false, true),
        Duty::Settled(side) => (!topology.serves(side, shard), !topology.serves(side, shard), true),
    };
    // It fires after the row guards, which can name the right shard for a row.
    let statement = |table: &str| {
        Trigger::new(
            "reshard_guard_statement",
            &format!("AFTER INSERT OR UPDATE OR DELETE ON {table}"),
            "guard_statement",
        )
    };
    for table in &layout.tables {
        let name = table.sql();
        let mut triggers = if rows { row_triggers(fleet, shard, table, duty) } else { Vec::new() };
        triggers.extend(
            truncate.then(|| {
                Trigger::new("reshard_guard_truncate", &format!("BEFORE TRUNCATE ON {name}"), "guard_truncate")
            }),
        );
        if statements {
            triggers.push(statement(&name));
            // A statement fires the triggers of the table that it names, not those of its partitions.
            all.extend(table.ancestors.iter().map(sql::table).map(|parent| (parent.clone(), vec![statement(&parent)])));
        }
        all.insert(name, triggers);
    }
    all
}

fn row_triggers(fleet: &Fleet, shard: ShardId, table: &Table, duty: Duty) -> Vec<Trigger> {
    let (topology, name) = (fleet.topology(), table.sql());
    let (settled, relation) = match duty {
        Duty::Settled(side) => (Some(side), None),
        Duty::Moving(catalog) => (None, catalog.relations.get(&table.name)),
        Duty::Closed | Duty::None => (None, None),
    };
    let sides = Side::BOTH.map(|side| settled.unwrap_or(side));
    let in_service = sides.iter().all(|&side| topology.serves(side, shard));
    let when = |trigger, event: &str, condition: &str| {
        Trigger::new(trigger, &format!("AFTER {event} ON {name} FOR EACH ROW WHEN ({condition})"), "unreachable")
    };
    match table.route {
        Route::Reference => {
            let leads = settled.is_none()
                && sides.iter().any(|&side| topology.leader(side) == shard && !topology.followers(side).is_empty());
            let firing = format!("BEFORE INSERT OR UPDATE OR DELETE ON {name} FOR EACH ROW");
            (leads || !in_service)
                .then(|| Trigger::new("reshard_guard_reference", &firing, "guard_reference"))
                .into_iter()
                .collect()
        }
        Route::Home(homes) => {
            let condition = format!(
                "reshard.guard_home({})",
                sql::list(sides.map(|side| sql::literal(topology.name(homes.on(side)))))
            );
            let stays_here = sides.iter().all(|&side| homes.on(side) == shard);
            (!stays_here)
                .then(|| when("reshard_guard_home", "INSERT OR UPDATE OR DELETE", &condition))
                .into_iter()
                .collect()
        }
        Route::Keyed { .. } if in_service && settled.is_some_and(|side| !topology.placement(side).needs_key()) => {
            Vec::new()
        }
        Route::Keyed { .. } => {
            let guard = |rows: &[&str]| {
                let old_and_new = |side| sql::list([rows[0], rows[rows.len() - 1]].map(|row| table.key_sql(side, row)));
                let mut keys = sides.map(old_and_new).to_vec();
                keys.dedup();
                let mut condition = format!("reshard.guard({})", sql::list(keys));
                let generated = table.routing().iter().any(|column| column.generated);
                if relation.is_some_and(|relation| !relation.logs_shard_keys(table)) && (rows != ["NEW"] || generated) {
                    let keys = format!("ROW({})", sql::list(rows.iter().map(|row| routing(table, row))));
                    condition += &match Side::BOTH.map(|side| table.key_type(side)).contains(&KeyType::Timestamp) {
                        true => format!(" OR reshard.note(reshard.iso({keys}))"),
                        false => format!(" OR reshard.note({keys}::text)"),
                    };
                }
                condition
            };
            let mut triggers = vec![
                when("reshard_guard_insert", "INSERT", &guard(&["NEW"])),
                when("reshard_guard_update", "UPDATE", &guard(&["OLD", "NEW"])),
                when("reshard_guard_delete", "DELETE", &guard(&["OLD"])),
            ];
            if let Some(event) = relation.and_then(|relation| rekeying(table, relation)) {
                let condition = format!(
                    "CASE WHEN ROW({}) IS DISTINCT FROM ROW({}) THEN reshard.carry(NEW) END",
                    routing(table, "OLD"),
                    routing(table, "NEW")
                );
                triggers.push(when("reshard_guard_update_carry", &event, &condition));
            }
            triggers
        }
    }
}

fn routing(table: &Table, row: &str) -> String {
    sql::list(table.routing().iter().map(|column| format!("{row}.{}", sql::ident(&column.name))))
}

/// The updates that can send a row to another shard without its large values, if any can.
fn rekeying(table: &Table, relation: &Relation) -> Option<String> {
    let may_lack_values =
        !table.key.is_empty() && table.columns[table.key.len()..].iter().any(|column| column.toastable);
    // Naming the columns spares all other updates the test, but misses a key that is set indirectly.
    let indirect = relation.rewrites_updates || table.routing().iter().any(|column| column.generated);
    may_lack_values
        .then(|| if indirect { "UPDATE".to_owned() } else { format!("UPDATE OF {}", Column::list(table.routing())) })
}

/// Gives each table exactly the triggers of a duty, one table at a time. Those that are right already
/// are left alone.
pub async fn set_triggers(mv: &Move, shard: ShardId, duty: Duty<'_>) -> Result<()> {
    reconcile(mv, shard, &mv.layout, duty, true).await
}

/// Guards tables that are new to the move, where the shard has them with their shard keys.
pub async fn add_triggers(mv: &Move, shard: ShardId, tables: Vec<Arc<Table>>, catalog: &Catalog) -> Result<()> {
    let mut layout = Layout { tables, ..Layout::default() };
    layout.tables.retain(|table| {
        let here = catalog
            .relations
            .get(&table.name)
            .filter(|relation| relation.kind == RelationKind::Leaf && relation.ancestors == table.ancestors);
        here.is_some_and(|relation| table.routing().iter().all(|column| relation.column(&column.name).is_some()))
    });
    if layout.tables.is_empty() {
        return Ok(());
    }
    // Their keys may be of a type that has no functions yet.
    let all = Layout { tables: [&*mv.layout.tables, &layout.tables].concat(), ..mv.layout.clone() };
    mv.run(shard, &super::functions(mv, &all, shard, None)).await?;
    reconcile(mv, shard, &layout, Duty::Moving(catalog), false).await
}

async fn reconcile(mv: &Move, shard: ShardId, layout: &Layout, duty: Duty<'_>, everywhere: bool) -> Result<()> {
    let wanted = triggers(mv, layout, shard, duty);
    let mut present: BTreeMap<String, BTreeMap<String, String>> = BTreeMap::new();
    for row in mv.session(shard).query(include_str!("triggers.sql"), &[]).await? {
        present.entry(sql::qualified(row.get(0), row.get(1))).or_default().insert(row.get(2), row.get(3));
    }
    let mut changes = Vec::new();
    for table in wanted.keys().chain(present.keys().filter(|_| everywhere)).collect::<BTreeSet<_>>() {
        let (wanted, present) =
            (wanted.get(table).map_or(&[][..], Vec::as_slice), present.get(table).cloned().unwrap_or_default());
        let surplus = present.keys().filter(|name| wanted.iter().all(|trigger| trigger.name != *name));
        let missing = wanted.iter().filter(|trigger| present.get(trigger.name) != Some(&trigger.digest()));
        let statements = surplus
            .map(|name| format!("DROP TRIGGER IF EXISTS {} ON {table}", sql::ident(name)))
            .chain(missing.map(|trigger| trigger.create(table)));
        let statements = sql::join(statements, ";");
        changes.extend((!statements.is_empty()).then(|| (table.clone(), statements)));
    }
    match mv.alter_all(shard, &changes).await {
        // A table that was dropped or changed must not keep the move from ending.
        Err(error) if matches!(duty, Duty::Settled(_)) && error.is_undefined() => {}
        altered => return altered,
    }
    for (table, statements) in &changes {
        match mv.alter(shard, table, statements).await {
            Err(error) if error.is_undefined() => tracing::warn!("{error}; {table} keeps the guards that it has"),
            altered => altered?,
        }
    }
    Ok(())
}
