//! Servers, roles and earlier moves. A rollback streams from every shard, so each must be fit to.

use super::{Shard, Survey};
use crate::error::Result;
use crate::fleet::each;
use crate::pg::{Access, Session, programs, sql};
use crate::placement::Side;
use crate::schema::dump;
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeSet;

#[derive(Deserialize)]
pub struct Server {
    pub major: u32,
    /// Tells servers apart, even those that were cloned from one.
    instance: String,
    database: String,
    pub role: String,
    encoding: String,
    standby: bool,
    wal_level: String,
    free_slots: i64,
    free_senders: i64,
    may_create: bool,
    pub bypasses_row_security: bool,
    pub large_objects: bool,
    roles: BTreeSet<String>,
    /// Those that own an object or hold a grant.
    roles_in_use: Vec<String>,
    extensions: Vec<String>,
    has_moved: bool,
    #[serde(skip)]
    pub earlier: Option<Earlier>,
}

/// What the last move to use a shard left there.
#[derive(Deserialize)]
pub struct Earlier {
    pub epoch: i64,
    move_name: String,
    name: String,
    active: bool,
    map: Value,
}

impl Server {
    pub async fn read(session: &Session) -> Result<Self> {
        let mut server: Self = session.json(include_str!("server.sql")).await?;
        if server.has_moved {
            let row = "SELECT to_jsonb(s) || jsonb_build_object('epoch', coalesce(epoch, 0)) FROM reshard.shard s";
            server.earlier = Some(session.json(row).await?);
        }
        Ok(server)
    }
}

pub async fn check(survey: &Survey<'_>) -> Result<()> {
    let (plan, topology) = (&survey.fleet.plan, survey.fleet.topology());
    let staying: Vec<_> =
        topology.all().filter(|&shard| topology.stays(shard)).map(|shard| topology.name(shard)).collect();
    if !staying.is_empty() && !plan.scatter_queries_filtered {
        survey.findings.problem(
            format!(
                "{} will hold rows of other shards during the move, which a query that names no key would count twice",
                sql::list(staying)
            ),
            "Move to fresh shards, or add reshard.owns(key) to such queries and state scatter_queries = \"filtered\".",
        );
    }
    for shard in &survey.shards {
        settings(survey, shard);
        earlier_move(survey, shard);
    }
    tokio::try_join!(each(&survey.shards, |shard| privileges(survey, shard)), schema_can_be_created(survey))?;
    Ok(())
}

fn settings(survey: &Survey, shard: &Shard) {
    let (server, name, leader) = (&shard.server, survey.name(shard), survey.leader(Side::From));
    let require = |met: bool, what: String, remedy: &str| {
        if !met {
            survey.findings.problem(format!("shard {name} {what}"), remedy);
        }
    };
    require((14..=18).contains(&server.major), format!("runs PostgreSQL {}", server.major), "Use version 14 to 18.");
    require(!server.standby, "is a standby".into(), "Give the primary's address.");
    require(
        server.wal_level == "logical",
        format!("has wal_level = {}", server.wal_level),
        "Run ALTER SYSTEM SET wal_level = logical, and restart the server.",
    );
    let encoding =
        format!("has the encoding {}, and {} has {}", server.encoding, survey.name(leader), leader.server.encoding);
    require(server.encoding == leader.server.encoding, encoding, "Create its database with the same encoding.");
    let grant =
        format!("Run GRANT CREATE ON DATABASE {} TO {}.", sql::ident(&server.database), sql::ident(&server.role));
    require(server.may_create, "does not let this role create a schema or a publication".into(), &grant);

    let together = survey.shards.iter().filter(|other| other.server.instance == server.instance);
    if let Some(twin) = together.clone().find(|other| other.id < shard.id && other.server.database == server.database) {
        require(
            false,
            format!("is the same database as {}", survey.name(twin)),
            "Give each shard a database of its own.",
        );
    }
    // One for the stream, and one that exports snapshots.
    let needed = 2 * together.count() as i64;
    for (free, setting) in [(server.free_slots, "max_replication_slots"), (server.free_senders, "max_wal_senders")] {
        require(
            free >= needed,
            format!("has {free} of {setting} free, and the move needs {needed}"),
            &format!("Raise {setting}, and restart the server."),
        );
    }
}

fn earlier_move(survey: &Survey, shard: &Shard) {
    let Some(earlier) = &shard.server.earlier else { return };
    let (name, topology) = (survey.name(shard), survey.fleet.topology());
    let published = &earlier.map[earlier.map["writes"].as_str().unwrap_or_default()];
    if earlier.active {
        survey.findings.problem(
            format!("shard {name} is in use by the move {}", earlier.move_name),
            "Complete or abort that move first.",
        );
    } else if topology.serves(Side::From, shard.id)
        && (earlier.name != name || *published != serde_json::json!(topology.placement(Side::From).spec()))
    {
        survey.findings.problem(
            format!(
                "`[from]` contradicts the map that the move {} left on shard {name}, which it called {}: {published}",
                earlier.move_name, earlier.name
            ),
            "Make `[from]` that placement.",
        );
    }
}

/// Managed services grant these in their own ways, so they are tried and not looked up.
async fn privileges(survey: &Survey<'_>, shard: &Shard) -> Result<()> {
    let role = sql::ident(&shard.server.role);
    let (writing, replicating) = tokio::join!(
        survey.fleet.connect(shard.id, "check", Access::Write),
        survey.fleet.replication(shard.id, "check")
    );
    if let Err(error) = writing {
        let remedy = match shard.server.major {
            ..=14 => "On version 14, use a superuser.".to_owned(),
            _ => format!("Run GRANT SET ON PARAMETER session_replication_role TO {role}."),
        };
        survey.findings.problem(error.message, remedy);
    }
    if let Err(error) = replicating {
        survey.findings.problem(
            error.message,
            format!("Run ALTER ROLE {role} REPLICATION, and connect to the server itself, not to a pooler."),
        );
    }
    Ok(())
}

async fn schema_can_be_created(survey: &Survey<'_>) -> Result<()> {
    let leader = survey.leader(Side::From);
    let lacking: Vec<_> = survey
        .new_shards()
        .filter(|shard| leader.catalog.relations.keys().any(|table| !shard.catalog.relations.contains_key(table)))
        .collect();
    if lacking.is_empty() {
        return Ok(());
    }
    if let Err(error) = dump::program(leader.server.major).await {
        let remedy = format!(
            "Install it, set {} to its folder, or create the tables on the new shards yourself.",
            programs::BIN_VARIABLE
        );
        survey.findings.problem(format!("{error}, to create the schema on the new shards"), remedy);
    }
    for shard in lacking {
        let name = survey.name(shard);
        for role in leader.server.roles_in_use.iter().filter(|&role| !shard.server.roles.contains(role)) {
            survey.findings.problem(
                format!("shard {name} lacks the role {role}, which owns objects or holds grants"),
                format!("Run CREATE ROLE {} there.", sql::ident(role)),
            );
        }
        if leader.server.extensions.is_empty() {
            continue;
        }
        let missing = "SELECT ARRAY(SELECT unnest($1::text[]) EXCEPT SELECT name::text FROM pg_available_extensions)";
        for extension in shard.session.value::<Vec<String>>(missing, &[&leader.server.extensions]).await? {
            survey
                .findings
                .problem(format!("shard {name} does not have the extension {extension}"), "Install it on that server.");
        }
    }
    Ok(())
}
