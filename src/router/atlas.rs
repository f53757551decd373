//! A router's copy of the map, and keeping it current.

use super::pool::{self, HAS_MAP, Pool, is_true};
use super::{Error, Keys};
use crate::pg::{Endpoint, sql};
use crate::placement::{Key, KeyType, Side, Spec, Topology};
use crate::plan::{Location, Map};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_postgres::{Client, SimpleQueryMessage};

/// A pooler passes on no `NOTIFY`, and renewing a lease sends none.
const POLL: Duration = Duration::from_secs(1);
const LEASE_POLL: Duration = Duration::from_millis(100);
const IN_TOUCH: Duration = Duration::from_secs(5);
/// A shard that takes longer to say what its map is must not keep the others from being asked.
const ASKING: Duration = Duration::from_secs(2);

pub struct Settings {
    pub seeds: Vec<Endpoint>,
    pub named: BTreeMap<String, Endpoint>,
    pub pool_size: usize,
}

/// The map at one moment.
#[derive(Clone)]
pub struct View {
    /// Empty for a placement that the application gave.
    pub move_id: String,
    epoch: i64,
    pub writes: Side,
    /// While reads are switched and writes are not: when they fall back.
    lease: Option<Instant>,
    placements: Arc<Placements>,
}

struct Placements {
    topology: Topology,
    /// By [`Side`].
    key_types: [Vec<KeyType>; 2],
    changes_key: bool,
    locations: BTreeMap<String, Location>,
}

impl View {
    pub fn fixed(spec: Spec) -> Self {
        let (key_types, locations) = Default::default();
        let placements =
            Placements { topology: Topology::new(spec.clone(), spec, true), key_types, changes_key: false, locations };
        Self { move_id: String::new(), epoch: 0, writes: Side::From, lease: None, placements: Arc::new(placements) }
    }

    /// `None` if the shard has no map. The placements are fetched only if they may not be those of `known`.
    async fn fetch(client: &Client, known: Option<&Self>) -> Result<Option<Self>, Error> {
        if !is_true(client, HAS_MAP).await? {
            return Ok(None);
        }
        let (move_id, epoch) = known.map_or(("", 0), |known| (&known.move_id, known.epoch));
        let query = format!(
            "SELECT json_build_array(epoch, extract(epoch FROM reads_until - clock_timestamp()),
                 (SELECT map FROM reshard.map WHERE (s.move_id, s.epoch) <> ({}, {epoch}))) FROM reshard.sides s",
            sql::literal(move_id)
        );
        let (asked, answer) = (Instant::now(), client.simple_query(&query).await?);
        let row = answer
            .iter()
            .find_map(|message| if let SimpleQueryMessage::Row(row) = message { row.get(0) } else { None });
        let unreadable = |error| Error::Setup(format!("the map cannot be read by this version of the router: {error}"));
        let (epoch, left, map): (i64, Option<f64>, Option<Map>) =
            serde_json::from_str(row.unwrap_or_default()).map_err(unreadable)?;
        let lease = left.map(|seconds| asked + Duration::from_secs_f64(seconds.max(0.0)));
        let Some(Map { move_id, from, to, tables, key_types, shards, writes, .. }) = map else {
            return Ok(known.map(|known| Self { lease, ..known.clone() }));
        };
        let (changes_key, key_types) = (tables.changes_a_key(), [key_types.from, key_types.to]);
        let placements =
            Placements { topology: Topology::new(from, to, !changes_key), key_types, changes_key, locations: shards };
        Ok(Some(Self { move_id, epoch, writes, lease, placements: Arc::new(placements) }))
    }

    pub fn reads(&self) -> Side {
        if self.lease.is_some_and(|until| Instant::now() < until) { Side::To } else { self.writes }
    }

    pub fn owner(&self, side: Side, keys: Keys) -> Result<&str, Error> {
        let Placements { topology, key_types, changes_key, .. } = &*self.placements;
        if !changes_key && keys.from != keys.to {
            return Err(Error::Setup("the map changes no shard key, so pass only the one that is in force".to_owned()));
        }
        let (given, types) = (keys.on(side), &key_types[side as usize]);
        // Like the shards' own functions, it reads a key of another type as one of the tables' types.
        let foreign = !types.is_empty() && given.key_type().is_some_and(|own| !types.contains(&own));
        let text = given.text().filter(|_| foreign);
        let owner = text
            .as_ref()
            .map_or(Some(given), |text| Key::guess(text, types))
            .and_then(|key| topology.placement(side).owner(key));
        owner
            .map(|shard| topology.name(shard))
            .ok_or_else(|| Error::Setup("the map gives this key no shard".to_owned()))
    }

    /// For the functions of schema `reshard`.
    pub fn arguments(&self, keys: Keys) -> Result<String, Error> {
        let argument = |key: Key| match (key.key_type(), key.text()) {
            // Text with an offset means the same to a column of any of these types, in any session.
            (Some(KeyType::Timestamp), Some(text)) => Ok(format!("'{text}Z'::text")),
            (Some(key_type), Some(text)) => Ok(format!("{}::{}", sql::literal(&text), key_type.sql())),
            (None, _) => Ok("NULL::text".to_owned()),
            (_, None) => Err(Error::Setup("a timestamp past the year 9999 cannot be routed".to_owned())),
        };
        let from = argument(keys.from)?;
        Ok(if self.placements.changes_key { format!("{from}, {}", argument(keys.to)?) } else { from })
    }

    pub fn in_service(&self) -> Result<Vec<&str>, Error> {
        match self.placements.topology.is_directory() {
            true => Err(Error::Setup("the map is a directory, which does not know every shard".to_owned())),
            false => Ok(self.owners().collect()),
        }
    }

    fn owners(&self) -> impl Iterator<Item = &str> + Clone {
        let topology = &self.placements.topology;
        topology.placement(self.writes).shards().iter().map(|&shard| topology.name(shard))
    }

    fn is_of(&self, other: &Self) -> bool {
        (&self.move_id, self.epoch) == (&other.move_id, other.epoch)
    }
}

/// By name, each with the location that it was made for.
type Pools = BTreeMap<String, (Option<Location>, Arc<Pool>)>;

pub struct Atlas {
    settings: Settings,
    view: Mutex<Arc<View>>,
    pools: Mutex<Pools>,
    /// When a shard last confirmed the view. `None` once its map has been seen to go soon after that.
    confirmed: Mutex<Option<Instant>>,
    /// When a switch turns many callers away at once, one of them asks for all.
    asking: tokio::sync::Mutex<()>,
}

impl Atlas {
    /// Takes the first map that a shard gives, or else `fallback`.
    pub async fn discover(settings: Settings, fallback: Option<View>) -> Result<Self, Error> {
        async fn ask(endpoint: &Endpoint) -> Result<Option<View>, Error> {
            let (client, _carrier) = pool::connect(endpoint, || ()).await?;
            View::fetch(&client, None).await
        }
        let mut answers: FuturesUnordered<_> = settings.seeds.iter().chain(settings.named.values()).map(ask).collect();
        let no_map = "no shard has a map; before the first move, give the router a placement with `without_map`";
        let (mut found, mut answered) = (Err(Error::Setup(no_map.to_owned())), false);
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(Some(view)) => found = Ok(view),
                Ok(None) => answered = true,
                Err(error) => found = Err(error),
            }
            if found.is_ok() {
                break;
            }
        }
        drop(answers);
        let view = found.or_else(|error| fallback.filter(|_| answered).ok_or(error))?;
        Ok(Self {
            settings,
            view: Mutex::new(Arc::new(view)),
            pools: Mutex::default(),
            confirmed: Mutex::new(Some(Instant::now())),
            asking: Default::default(),
        })
    }

    pub fn view(&self) -> Arc<View> {
        self.view.lock().expect("no panic under this lock").clone()
    }

    pub fn pool(&self, view: &View, shard: &str) -> Result<Arc<Pool>, Error> {
        let Settings { seeds, named, pool_size } = &self.settings;
        let location = view.placements.locations.get(shard).filter(|_| !named.contains_key(shard));
        let mut pools = self.pools.lock().expect("no panic under this lock");
        if let Some((_, pool)) = pools.get(shard).filter(|(made_for, _)| made_for.as_ref() == location) {
            return Ok(pool.clone());
        }
        let endpoint = match (named.get(shard), seeds.first().zip(location)) {
            (Some(endpoint), _) => endpoint.clone(),
            (None, Some((seed, location))) => seed.at(location)?,
            (None, None) => {
                return Err(Error::Setup(format!("the router has no address for shard {shard}, and no seed")));
            }
        };
        let pool = Arc::new(Pool::new(shard, endpoint, *pool_size));
        pools.insert(shard.to_owned(), (location.cloned(), pool.clone()));
        Ok(pool)
    }

    /// Asks the shards that have turned a caller away, and any other if they do not answer. Says
    /// whether the map is now another than `tried`.
    pub async fn refresh(&self, tried: &View, shards: &[&str], deadline: Instant) -> bool {
        let _turn = self.asking.lock().await;
        let others = tried.placements.topology.names().iter().map(String::as_str).filter(|name| !shards.contains(name));
        let candidates: Vec<_> = shards.iter().copied().chain(others).collect();
        let mut answered = false;
        for (index, shard) in candidates.into_iter().enumerate() {
            if !self.view().is_of(tried) || answered && index >= shards.len() {
                break;
            }
            answered |=
                tokio::time::timeout(ASKING, self.ask(tried, shard, deadline)).await.is_ok_and(|asked| asked.is_ok());
        }
        !self.view().is_of(tried)
    }

    async fn ask(&self, view: &View, shard: &str, deadline: Instant) -> Result<(), Error> {
        let transaction = self.pool(view, shard)?.begin("BEGIN", "SELECT true", deadline).await?;
        let learned = self.learn(transaction.client()).await;
        transaction.end(learned).await
    }

    /// For a shard that has no map to confirm the view with. `abort` and `uninstall` leave the keys where the
    /// last map had them, but a router that was out of touch may not have had the last.
    pub fn outlive_map(&self, view: &View) -> Result<(), Error> {
        let mut confirmed = self.confirmed.lock().expect("no panic under this lock");
        confirmed.take_if(|at| view.move_id.is_empty() || at.elapsed() < IN_TOUCH);
        confirmed.map_or(Ok(()), |_| {
            Err(Error::Setup("the map was removed while the router was out of touch; start a new router".to_owned()))
        })
    }

    /// Epochs start again after an abort, so another move's map is taken whatever its epoch.
    async fn learn(&self, client: &Client) -> Result<(), Error> {
        let known = self.view();
        let Some(new) = View::fetch(client, Some(&known)).await? else { return self.outlive_map(&known) };
        *self.confirmed.lock().expect("no panic under this lock") = Some(Instant::now());
        let mut view = self.view.lock().expect("no panic under this lock");
        let newer = if new.move_id == view.move_id { new.epoch >= view.epoch } else { view.is_of(&known) };
        if newer {
            self.pools
                .lock()
                .expect("no panic under this lock")
                .retain(|name, _| new.placements.topology.id(name).is_some());
            *view = Arc::new(new);
        }
        Ok(())
    }

    /// Listens on one shard in service at a time. Never ends.
    pub async fn follow(self: Arc<Self>) {
        for turn in 0.. {
            let view = self.view();
            let shard = view.owners().cycle().nth(turn % view.owners().count()).expect("a placement has a shard");
            if let Err(error) = self.listen(&view, shard).await {
                tracing::debug!("following the map on shard {shard}: {error}");
                tokio::time::sleep(LEASE_POLL * 5).await;
            }
        }
    }

    async fn listen(&self, view: &View, shard: &str) -> Result<(), Error> {
        let (notified, pool) = (Arc::new(Notify::new()), self.pool(view, shard)?);
        let notify = notified.clone();
        let (client, _carrier) = pool::connect(pool.endpoint(), move || notify.notify_one()).await?;
        client.batch_execute("LISTEN reshard").await?;
        loop {
            let silent = |_| Error::Unavailable("no answer".to_owned());
            tokio::time::timeout(ASKING * 5, self.learn(&client)).await.map_err(silent)??;
            let view = self.view();
            if view.owners().all(|owner| owner != shard) {
                return Ok(());
            }
            drop(tokio::time::timeout(if view.lease.is_some() { LEASE_POLL } else { POLL }, notified.notified()).await);
        }
    }
}
