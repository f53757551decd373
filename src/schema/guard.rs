//! The guard: triggers that let a shard take only the writes that it owns.

use crate::catalog::{Catalog, Table};
use crate::error::Result;
use crate::fleet::{GATE_LOCK, LOCK_CLASS, Move};
use crate::pg::{VALUE_SETTINGS, sql};
use crate::placement::{KeyType, ShardId, Side};
use std::collections::{BTreeMap, BTreeSet};

/// What the guards of a shard are to do.
#[derive(Clone, Copy)]
pub enum Duty<'a> {
    /// On a new shard during the copy: refuse every statement, at no cost for each row.
    Closed,
    Moving(&'a Catalog),
    /// Like `Moving`, and leaves alone the tables whose guards are all there and enabled.
    StillMoving(&'a Catalog),
    /// After the move: this side owns every key for good.
    Settled(Side),
    None,
}

/// Creates or replaces the functions. With `settled`, that side stands for both.
pub fn functions(mv: &Move, shard: ShardId, settled: Option<Side>) -> String {
    let topology = mv.topology();
    let [from, to] = Side::BOTH.map(|side| settled.unwrap_or(side));
    let me = shard.0.to_string();
    let names = format!("ARRAY[{}]", sql::list(topology.names().iter().map(|name| sql::literal(name))));
    // Without a key, the most that can be said is whether this shard is in service, and who is.
    let stand_in = |side| if topology.serves(side, shard) { shard } else { topology.leader(side) }.0.to_string();
    let leads = Side::BOTH.into_iter().filter(|&side| settled.is_none() && topology.leader(side) == shard);
    let value_settings = sql::join(VALUE_SETTINGS.map(|(name, value)| format!("SET {name} = '{value}'")), " ");
    let mut text = sql::fill(
        include_str!("guard.sql"),
        &[
            ("me", &me),
            ("names", &names),
            ("move", &sql::literal(&mv.plan.name)),
            ("gate_lock", &format!("{LOCK_CLASS}, {GATE_LOCK}")),
            ("from_stand_in", &stand_in(from)),
            ("to_stand_in", &stand_in(to)),
            ("leads", &format!("'{{{}}}'::text[]", sql::list(leads.map(|side| side.to_string())))),
            ("value_settings", &value_settings),
        ],
    );
    for key_type in KeyType::ALL {
        text += &sql::fill(
            include_str!("guard_key.sql"),
            &[
                ("me", &me),
                ("name", &mv.literal(shard)),
                ("names", &names),
                ("type", key_type.sql()),
                ("from_owner", &topology.placement(from).owner_sql(key_type)),
                ("to_owner", &topology.placement(to).owner_sql(key_type)),
            ],
        );
    }
    text
}

/// A trigger's name and definition.
type Trigger = (&'static str, String);

fn triggers(mv: &Move, shard: ShardId, table: &Table, duty: Duty) -> Vec<Trigger> {
    let (topology, name) = (mv.topology(), table.sql());
    let (all_statements, truncate, rows) = match duty {
        Duty::None => (false, false, false),
        Duty::Closed => (true, true, false),
        Duty::Moving(_) | Duty::StillMoving(_) => (!topology.stays(shard), true, true),
        Duty::Settled(side) if topology.serves(side, shard) => {
            (false, false, !table.reference && topology.placement(side).needs_key())
        }
        Duty::Settled(_) => (true, true, true),
    };
    let mut triggers = Vec::new();
    if all_statements {
        triggers.push(statement_trigger(&name));
    }
    if truncate {
        triggers.push((
            "reshard_guard_truncate",
            format!("BEFORE TRUNCATE ON {name} EXECUTE FUNCTION reshard.guard_truncate()"),
        ));
    }
    if !rows {
        return triggers;
    }
    if table.reference {
        let leads =
            Side::BOTH.into_iter().any(|side| topology.leader(side) == shard && !topology.followers(side).is_empty());
        let definition = format!(
            "BEFORE INSERT OR UPDATE OR DELETE ON {name} FOR EACH ROW EXECUTE FUNCTION reshard.guard_reference()"
        );
        triggers.extend((leads || !topology.stays(shard)).then_some(("reshard_guard_reference", definition)));
        return triggers;
    }
    let when = |event: &str, condition: String| {
        format!("AFTER {event} ON {name} FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION reshard.unreachable()")
    };
    let (old, new) = (table.shard_key("OLD"), table.shard_key("NEW"));
    let changed = format!("{old} IS DISTINCT FROM {new}");
    triggers.extend([
        ("reshard_guard_insert", when("INSERT", format!("reshard.guard({new})"))),
        ("reshard_guard_update", when("UPDATE", format!("reshard.guard({old}, {new})"))),
        ("reshard_guard_delete", when("DELETE", format!("reshard.guard({old})"))),
    ]);
    if let Duty::Moving(catalog) | Duty::StillMoving(catalog) = duty
        && table.key_type.is_some()
        && !table.key.is_empty()
        && table.columns[table.key.len()..].iter().any(|column| column.toastable)
    {
        // Naming the column spares all other updates the test, but misses a key that a trigger sets.
        let any_update = catalog.relations.get(&table.name).is_some_and(|relation| relation.rewrites_updates);
        let event =
            if any_update { "UPDATE".to_owned() } else { format!("UPDATE OF {}", sql::ident(&table.columns[0].name)) };
        triggers.push((
            "reshard_guard_update_carry",
            when(&event, format!("CASE WHEN {changed} THEN reshard.carry(NEW) END")),
        ));
    }
    triggers
}

/// It fires after the row guards, which can name the right shard for a row.
fn statement_trigger(table: &str) -> Trigger {
    (
        "reshard_guard_statement",
        format!("AFTER INSERT OR UPDATE OR DELETE ON {table} EXECUTE FUNCTION reshard.guard_statement()"),
    )
}

/// Gives each table exactly the triggers of a duty, one table at a time.
pub async fn set_triggers(mv: &Move, shard: ShardId, duty: Duty<'_>) -> Result<()> {
    let mut wanted: BTreeMap<String, Vec<Trigger>> = BTreeMap::new();
    for table in &mv.layout.tables {
        let triggers = triggers(mv, shard, table, duty);
        // A statement fires the triggers of the table that it names, not those of its partitions.
        if triggers.iter().any(|(name, _)| *name == "reshard_guard_statement") {
            wanted.extend(
                table.ancestors.iter().map(sql::table).map(|parent| (parent.clone(), vec![statement_trigger(&parent)])),
            );
        }
        wanted.insert(table.sql(), triggers);
    }
    let mut present: BTreeMap<String, (Vec<String>, bool)> = BTreeMap::new();
    for row in mv.session(shard).query(include_str!("guard_triggers.sql"), &[]).await? {
        present.insert(format!("{}.{}", sql::ident(row.get(0)), sql::ident(row.get(1))), (row.get(2), row.get(3)));
    }
    let tables: BTreeSet<_> = wanted.keys().chain(present.keys()).collect();
    for table in tables {
        let wanted = wanted.get(table).map_or(&[][..], Vec::as_slice);
        let (present, enabled) = present.get(table).cloned().unwrap_or_default();
        if matches!(duty, Duty::StillMoving(_))
            && enabled
            && wanted.iter().all(|(name, _)| present.iter().any(|there| there == name))
        {
            continue;
        }
        let surplus = present.iter().filter(|name| wanted.iter().all(|(wanted, _)| wanted != name));
        let mut statements: Vec<_> =
            surplus.map(|name| format!("DROP TRIGGER {} ON {table}", sql::ident(name))).collect();
        // A table that was dropped or renamed during the move must not keep it from ending.
        if !(matches!(duty, Duty::Settled(_)) && present.is_empty()) {
            for (name, definition) in wanted {
                statements.push(format!("CREATE OR REPLACE TRIGGER {name} {definition}; ALTER TABLE ONLY {table} ENABLE ALWAYS TRIGGER {name}"));
            }
        }
        if !statements.is_empty() {
            mv.alter(shard, table, &statements.join(";")).await?;
        }
    }
    Ok(())
}
