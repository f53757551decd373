//! A physical standby of one of the test's servers.

use super::{SETTINGS, World};
use reshard::demo::server::Server;

pub struct Standby(pub Server);

impl Standby {
    pub fn of(primary: &Server) -> Self {
        let source = format!("{}&application_name=standby", primary.url("postgres"));
        let backup = |data: &std::path::Path| {
            let mut backup = primary.as_its_user(&primary.programs().join("pg_basebackup"));
            backup
                .args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname", &source, "--pgdata"])
                .arg(data);
            backup
        };
        Self(primary.start_copy(SETTINGS, backup).unwrap())
    }

    /// From here on it lags.
    pub fn stop(&self) {
        self.0.control(&["stop", "-m", "fast"]).unwrap();
    }

    /// Kills a server of the world, and promotes this one in its place.
    pub fn replace(self, world: &mut World, index: usize, shard: &str) {
        world.servers[index].control(&["stop", "-m", "immediate"]).unwrap();
        self.0.control(&["start"]).unwrap();
        self.0.control(&["promote"]).unwrap();
        world.shards.insert(shard.to_owned(), self.0.url(shard));
        world.servers[index] = self.0;
    }
}
