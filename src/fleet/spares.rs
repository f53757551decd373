//! Connections that wait for their next job. A new one takes four round trips, and its server process
//! then has to read the catalog.

use super::{Fleet, each};
use crate::error::Result;
use crate::pg::{Access, Session};
use crate::placement::ShardId;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

/// Of one kind, for each shard.
const MOST_SPARES: usize = 3;
const JOB: &str = "spare";

type Sessions = BTreeMap<(ShardId, Access), Vec<Session>>;

#[derive(Default)]
pub(super) struct Spares(Mutex<Sessions>);

impl Fleet {
    fn spares(&self) -> MutexGuard<'_, Sessions> {
        self.spares.0.lock().expect("no panic under this lock")
    }

    pub(super) fn take_spare(&self, shard: ShardId, job: &str, access: Access) -> Option<Session> {
        let mut spares = self.spares();
        let spares = spares.get_mut(&(shard, access))?;
        let session = std::iter::from_fn(|| spares.pop()).find(|session| !session.client().is_closed())?;
        session.rename(&format!("{} {job}", self.application));
        Some(session)
    }

    /// The session must be in no transaction, and have the settings that it came with.
    pub fn put_back(&self, shard: ShardId, access: Access, session: Session) {
        let mut spares = self.spares();
        let spares = spares.entry((shard, access)).or_default();
        if spares.len() < MOST_SPARES {
            session.rename(&format!("{} {JOB}", self.application));
            spares.push(session);
        }
    }

    /// Opens connections that will soon be needed.
    pub async fn open_spares(&self, wanted: impl IntoIterator<Item = (ShardId, Access)>) -> Result<()> {
        let open = async |(shard, access)| {
            self.put_back(shard, access, self.new_session(shard, JOB, access).await?);
            Ok(())
        };
        each(wanted, open).await.map(drop)
    }

    /// Takes over those of `earlier` that lead to the same servers, and closes its others.
    pub(super) fn inherit_spares(&self, earlier: &Self) {
        let mut spares = std::mem::take(&mut *earlier.spares());
        spares.retain(|&(shard, access), _| access == Access::Read && self.instance(shard) == earlier.instance(shard));
        self.spares().extend(spares);
    }

    pub fn close_spares(&self) {
        self.spares().clear();
    }
}
