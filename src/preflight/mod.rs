//! Read-only checks that find, in one pass, all that would stop a move or make it wrong.

mod findings;
mod foreign_keys;
mod rows;
mod sequences;
mod servers;
mod shapes;
mod tables;

pub use findings::{Finding, Findings};

use crate::catalog::{Catalog, Layout};
use crate::error::{Error, Result};
use crate::fleet::{Fleet, each};
use crate::pg::Session;
use crate::placement::{ShardId, Side};
use servers::Server;
use std::collections::BTreeSet;

/// What the checks know of a shard.
struct Shard {
    id: ShardId,
    session: Session,
    server: Server,
    catalog: Catalog,
}

/// The shards by [`ShardId`], and what has been found wrong with them.
struct Survey<'a> {
    fleet: &'a Fleet,
    shards: Vec<Shard>,
    findings: Findings,
}

impl<'a> Survey<'a> {
    /// Refuses if any shard is out of reach, and names them all.
    async fn take(fleet: &'a Fleet) -> Result<Self> {
        let visit = async |id| {
            let session = fleet.reader(id, "check").await?;
            let (server, catalog) = tokio::try_join!(Server::read(&session), Catalog::read(&session))?;
            Ok::<_, Error>(Shard { id, session, server, catalog })
        };
        let mut survey = Self { fleet, shards: Vec::new(), findings: Findings::default() };
        for visited in futures_util::future::join_all(fleet.topology().all().map(visit)).await {
            match visited {
                Ok(shard) => survey.shards.push(shard),
                Err(error) => survey.findings.problem(
                    error.message,
                    "Check the shard's address in the plan, and that it runs PostgreSQL 14 to 18.",
                ),
            }
        }
        survey.findings.verdict()?;
        Ok(survey)
    }

    fn serving(&self, side: Side) -> impl Iterator<Item = &Shard> + Clone {
        self.fleet.topology().placement(side).shards().iter().map(|shard| &self.shards[shard.0])
    }

    fn leader(&self, side: Side) -> &Shard {
        &self.shards[self.fleet.topology().leader(side).0]
    }

    fn new_shards(&self) -> impl Iterator<Item = &Shard> {
        self.fleet.topology().followers(Side::From).into_iter().map(|shard| &self.shards[shard.0])
    }

    fn name(&self, shard: &Shard) -> &str {
        self.fleet.name(shard.id)
    }
}

/// A move that may start.
pub struct Cleared {
    pub layout: Layout,
    pub epoch: i64,
    /// Only warnings.
    pub findings: Findings,
}

/// For a move that has not started. `loaded_targets_allowed` is for a dry run, which compares their rows.
pub async fn before_start(fleet: &Fleet, loaded_targets_allowed: bool) -> Result<Cleared> {
    fleet.progress.begin("checking");
    let survey = Survey::take(fleet).await?;
    let findings = &survey.findings;
    let tables = tables::resolve(&survey);
    shapes::agree(
        &survey,
        Side::From,
        &survey.shards.iter().filter(|shard| fleet.topology().serves(Side::From, shard.id)).collect::<Vec<_>>(),
    );
    let sequences = sequences::resolve(&survey).await?;
    let layout = Layout { strangers: shapes::strangers(&survey), tables, sequences };
    // Rows can be read only through tables that are what they should be.
    let readable = findings.passed();
    tokio::try_join!(servers::check(&survey), async {
        if readable {
            rows::placed_by_from(&survey, &layout).await?;
            rows::references_agree(&survey, &layout).await?;
            foreign_keys::check(&survey, &layout).await?;
            if !loaded_targets_allowed {
                rows::targets_empty(&survey, &layout).await?;
            }
        }
        Ok(())
    })?;
    findings.verdict()?;
    let epoch =
        1 + survey.shards.iter().filter_map(|shard| Some(shard.server.earlier.as_ref()?.epoch)).max().unwrap_or(0);
    Ok(Cleared { layout, epoch, findings: survey.findings })
}

/// For a move under way: whether the shards still have the tables that it began with. Gives their catalogs.
pub async fn unchanged(fleet: &Fleet, layout: &Layout, side: Side) -> Result<Vec<Catalog>> {
    let survey = Survey::take(fleet).await?;
    shapes::agree(&survey, side, &survey.shards.iter().collect::<Vec<_>>());
    shapes::match_layout(&survey, side, layout);
    survey.findings.obstacle()?;
    Ok(survey.shards.into_iter().map(|shard| shard.catalog).collect())
}

/// Before a switch: whether the application has since linked rows that `[to]` puts apart.
pub async fn links_still_local(fleet: &Fleet, layout: &Layout) -> Result<()> {
    let survey = Survey::take(fleet).await?;
    foreign_keys::check(&survey, layout).await?;
    survey.findings.obstacle()
}

/// The new shards that hold rows of the move's tables.
pub async fn loaded_targets(fleet: &Fleet, layout: &Layout) -> Result<BTreeSet<ShardId>> {
    let survey = Survey::take(fleet).await?;
    let loaded = each(survey.new_shards(), async |shard| {
        Ok((!rows::occupied(shard, layout).await?.is_empty()).then_some(shard.id))
    });
    Ok(loaded.await?.into_iter().flatten().collect())
}
