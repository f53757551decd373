//! A move of the table that the demo's writers use.

use super::plain::Plain;
use super::{Spread, World, seed};
use reshard::demo::writers::{Audit, Record, Writers};
use reshard::pg::sql::literal;
use std::collections::{BTreeMap, BTreeSet};

pub struct Notes {
    pub from: Spread,
    pub to: Spread,
    pub key_type: &'static str,
    /// What follows the columns in `CREATE TABLE`.
    pub constraints: &'static str,
    pub rows_per_tenant: u32,
}

impl Notes {
    pub fn new(from: Spread, to: Spread) -> Self {
        Self { from, to, key_type: "bigint", constraints: ", PRIMARY KEY (tenant_id, id)", rows_per_tenant: 50 }
    }

    pub fn shards(&self) -> Vec<&'static str> {
        self.from.shards().into_iter().chain(self.to.shards()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn tenants(&self) -> Vec<String> {
        let tenant = |n: i64| match self.key_type {
            "uuid" => {
                uuid::Uuid::from_u128((n as u128).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)).to_string()
            }
            "text" | "varchar" => format!("{}{n}", ["acme", "Zoë's\t", "a\\b", "ü"][n.rem_euclid(4) as usize]),
            _ => n.to_string(),
        };
        (-20..180).map(tenant).collect()
    }

    /// Fills the shards of `from`, which count in disjoint ids, and writes a plan.
    pub async fn set_up(&self, world: &World, settings: &str) {
        let (owners, tenants) = (self.from.shards(), self.tenants());
        for (index, owner) in owners.iter().enumerate() {
            let tenants: Vec<_> = tenants
                .iter()
                .filter(|tenant| self.from.owner(tenant) == *owner)
                .map(|tenant| literal(tenant))
                .collect();
            let Self { key_type, constraints, rows_per_tenant, .. } = self;
            let schema = format!(
                "CREATE TABLE notes (tenant_id {key_type} NOT NULL, id bigserial, version int NOT NULL, body text NOT NULL {constraints});
                 ALTER SEQUENCE notes_id_seq RESTART {} INCREMENT {};
                 INSERT INTO notes (tenant_id, version, body)
                 SELECT t::{key_type}, 0, md5(t || n) FROM generate_series(1, {rows_per_tenant}) n, unnest(ARRAY[{}]::text[]) t",
                index + 1,
                owners.len(),
                tenants.join(", ")
            );
            world.sql(owner, &schema).await;
        }
        self.plan(world, "test", settings);
    }

    pub fn plan(&self, world: &World, name: &str, settings: &str) {
        let (from, to) = (self.from.toml(), self.to.toml());
        world.plan(
            name,
            &format!("scatter_queries = 'filtered'\ntables.'*' = 'tenant_id'\nfrom = {from}\nto = {to}\n{settings}"),
        );
    }

    pub async fn writers(&self, world: &World) -> Writers {
        let courier = async |homes| Ok(Plain::connect(&world.shards, self.key_type, homes).await);
        Writers::start(&world.shards, &self.from.shards(), seed(), courier).await.unwrap()
    }

    /// The shards of `spread` own exactly what the writers were told was committed.
    pub async fn audit(&self, world: &World, record: &Record, spread: Spread) -> Audit {
        let mut shards = world.shards.clone();
        shards.retain(|name, _| spread.shards().contains(&name.as_str()));
        let owners: BTreeMap<_, _> =
            self.tenants().into_iter().map(|tenant| (tenant.clone(), spread.owner(&tenant))).collect();
        let audit = record.audit(&shards, |tenant| owners[tenant].to_owned()).await.unwrap();
        assert_eq!((audit.lost, audit.unexpected, audit.repeated_ids), (0, 0, 0), "{audit:?}");
        audit
    }
}
