//! Setting a router up.

use super::atlas::{Atlas, Settings};
use super::view::View;
use super::{Error, Router};
use crate::pg::Endpoint;
use crate::placement::Spec;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;
use tokio_util::task::AbortOnDropHandle;

#[must_use]
pub struct Builder {
    seeds: Vec<String>,
    shards: BTreeMap<String, String>,
    placement: Option<Spec>,
    pool_size: usize,
    deadline: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        let (seeds, shards, placement) = Default::default();
        Self { seeds, shards, placement, pool_size: 10, deadline: Duration::from_secs(10) }
    }
}

impl Builder {
    /// A shard to ask for the map. Shards that have no [address](Self::shard) of their own are reached
    /// where the map says, with the first seed's role, password and TLS settings.
    pub fn seed(mut self, url: &str) -> Self {
        self.seeds.push(url.to_owned());
        self
    }

    /// Where to reach a shard, such as through its pooler. It is also asked for the map.
    pub fn shard(mut self, name: &str, url: &str) -> Self {
        self.shards.insert(name.to_owned(), url.to_owned());
        self
    }

    /// The placement to use while the shards have no map: before the first move, and after
    /// `uninstall`. Each of its shards needs an [address](Self::shard).
    pub fn without_map(self, placement: Spec) -> Self {
        Self { placement: Some(placement), ..self }
    }

    /// The most connections to each shard. The default is 10.
    pub fn pool_size(self, size: NonZeroUsize) -> Self {
        Self { pool_size: size.get(), ..self }
    }

    /// How long a call may wait for connections and try again. It does not cut a statement short. The default is 10 s.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    pub async fn connect(self) -> Result<Router, Error> {
        let seeds = self.seeds.iter().map(|url| Endpoint::parse(url)).collect::<Result<_, _>>()?;
        let named = self.shards.into_iter().map(|(name, url)| Ok((name, Endpoint::parse(&url)?)));
        let settings = Settings { seeds, named: named.collect::<Result<_, Error>>()?, pool_size: self.pool_size };
        let atlas = Arc::new(Atlas::discover(settings, self.placement.map(View::fixed)).await?);
        let following = AbortOnDropHandle::new(tokio::spawn(atlas.clone().follow()));
        Ok(Router { atlas, deadline: self.deadline, begin: "BEGIN", _following: Arc::new(following) })
    }
}
