//! The databases that advice is about, and their tables. A partitioned table is one table.

use crate::catalog::{Catalog, Relation, RelationKind};
use crate::error::{Context, Error, Result};
use crate::fleet::each;
use crate::pg::{Access, Endpoint, Session};
use crate::plan::{TableName, expand};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};

/// By default, for 2 to 8 shards. It is 8,000 pages, which tell a shard's size to about 1%.
const SAMPLE_BYTES_A_SHARD: u64 = 64_000_000;
const TIMEOUTS: &str = "SET lock_timeout = '2s'; SET statement_timeout = '2min'";

/// A shard's name and connection string. Not `Debug`, since it may hold a password.
#[derive(Clone)]
pub struct Database {
    pub name: String,
    /// As a plan would have it, variables and all.
    pub conninfo: String,
}

pub struct Shard {
    pub source: Database,
    pub session: Session,
}

/// A table that holds rows itself, on one shard.
#[derive(Deserialize)]
pub struct Leaf {
    pub name: TableName,
    root: TableName,
    #[serde(skip)]
    pub shard: usize,
    pub pages: u64,
    pub disk_bytes: u64,
    /// Updates and deletes since the statistics were reset.
    pub rewrites: u64,
    pub readable: bool,
    /// By column. That of an identity column begins like that of a serial one.
    pub defaults: BTreeMap<String, String>,
    /// The columns that an index begins with.
    pub indexed: BTreeSet<String>,
}

pub struct Shards {
    pub all: Vec<Shard>,
    /// That of the first shard that has tables.
    pub catalog: Catalog,
    /// By the table that a plan names.
    pub leaves: BTreeMap<TableName, Vec<Leaf>>,
    /// About how much of the tables one sample reads, over all shards.
    pub sample_bytes: u64,
}

/// Names those that have no name: one alone is `main`, and of several each gets the number of its place.
pub fn name_all(sources: &[Database]) -> Vec<Database> {
    let name = |place: usize| {
        let usual = if sources.len() == 1 { "main".to_owned() } else { format!("s{place}") };
        if sources.iter().any(|other| other.name == usual) { format!("{usual}-{place}") } else { usual }
    };
    let named = |(place, source): (usize, &Database)| match source.name.is_empty() {
        true => Database { name: name(place), conninfo: source.conninfo.clone() },
        false => source.clone(),
    };
    sources.iter().enumerate().map(named).collect()
}

impl Database {
    pub(super) fn expanded(&self) -> Result<String> {
        expand(&self.conninfo, &|name| std::env::var(name).ok()).context(format_args!("shard {}", self.name))
    }

    /// A connection that cannot write, and waits long for nothing.
    pub(super) async fn connect(&self) -> Result<Session> {
        let place = format!("shard {}", self.name);
        let endpoint = Endpoint::parse(&self.expanded()?).context(&place)?;
        let login = endpoint.log_in("reshard sample", Access::Read).await.context(&place)?;
        let session = Session::new(login, place).await?;
        session.batch(TIMEOUTS).await?;
        Ok(session)
    }
}

impl Shards {
    pub async fn open(sources: Vec<Database>, sample_bytes: Option<u64>) -> Result<Self> {
        let sample_bytes = sample_bytes.unwrap_or(SAMPLE_BYTES_A_SHARD * sources.len().clamp(2, 8) as u64);
        let visit = async |source: Database| {
            let session = source.connect().await?;
            let identity = "SELECT concat_ws(' ', pg_postmaster_start_time(), inet_server_port(), current_database())";
            let (identity, leaves) = (session.text(identity).await?, leaves(&session).await?);
            Ok((Shard { source, session }, identity, leaves))
        };
        let (mut all, mut found, mut seen) = (Vec::new(), Vec::new(), BTreeMap::new());
        for (shard, identity, leaves) in each(sources, visit).await? {
            if let Some(twin) = seen.insert(identity, shard.source.name.clone()) {
                return Err(Error::usage(format!("{twin} and {} are the same database", shard.source.name)));
            }
            found.extend(leaves.into_iter().map(|leaf| Leaf { shard: all.len(), ..leaf }));
            all.push(shard);
        }
        let first = &all[found.first().map_or(0, |leaf| leaf.shard)];
        let catalog = naming_locks(&first.session, Catalog::read(&first.session).await).await?;
        let roots = catalog.relations.values().filter(|it| it.ancestors.is_empty() && it.kind != RelationKind::Foreign);
        let mut leaves: BTreeMap<_, _> = roots.map(|root| (root.name.clone(), Vec::new())).collect();
        if leaves.is_empty() {
            let name = &first.source.name;
            return Err(Error::refused(format!("shard {name} has no tables; check the name of its database")));
        }
        for leaf in found {
            if let Some(siblings) = leaves.get_mut(&leaf.root) {
                siblings.push(leaf);
            }
        }
        Ok(Self { all, catalog, leaves, sample_bytes })
    }

    pub fn name(&self, shard: usize) -> &str {
        &self.all[shard].source.name
    }

    pub fn tables(&self) -> impl Iterator<Item = &Relation> + Clone {
        self.leaves.keys().map(|name| &self.catalog.relations[name])
    }

    pub fn sum(&self, table: &TableName, of: impl Fn(&Leaf) -> u64) -> u64 {
        self.leaves[table].iter().map(of).sum()
    }

    pub fn readable(&self, table: &TableName) -> bool {
        self.leaves[table].iter().all(|leaf| leaf.readable)
    }

    /// Of all its tables, with their indexes.
    pub fn disk_bytes(&self, shard: usize) -> u64 {
        self.leaves.values().flatten().filter(|leaf| leaf.shard == shard).map(|leaf| leaf.disk_bytes).sum()
    }
}

pub async fn leaves(session: &Session) -> Result<Vec<Leaf>> {
    naming_locks(session, session.json(include_str!("storage.sql")).await).await
}

/// The server does not say which lock it gave up on.
async fn naming_locks<T>(session: &Session, result: Result<T>) -> Result<T> {
    match result {
        Err(error) if error.is_contention() => {
            let lock = session.text(include_str!("locked.sql")).await.map_err(|_| error)?;
            Err(Error::failed(format!("{}: {lock}; try again once that has ended", session.place())))
        }
        result => result,
    }
}
