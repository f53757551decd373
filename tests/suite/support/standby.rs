//! A physical standby of one of the test's servers.

use super::{SETTINGS, World};
use reshard::demo::server::Server;

pub struct Standby {
    server: Server,
    /// Of its superuser.
    pub url: String,
}

impl Standby {
    pub async fn of(primary: &Server) -> Self {
        let server = Server::start(SETTINGS).await.unwrap();
        server.control(&["stop", "-m", "immediate"]).unwrap();
        let data = server.write("marker", "").unwrap().with_file_name("data");
        let settings = std::fs::read_to_string(data.join("postgresql.conf")).unwrap();
        std::fs::remove_dir_all(&data).unwrap();
        let mut backup = server.as_its_user(&server.programs().join("pg_basebackup"));
        let source = format!("{}&application_name=standby", primary.url("postgres"));
        backup
            .args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname", &source, "--pgdata"])
            .arg(data);
        assert!(backup.status().unwrap().success());
        server.write("data/postgresql.conf", &settings).unwrap();
        server.control(&["start"]).unwrap();
        Self {
            url: primary.url("postgres").replace(&format!(":{}/", primary.port), &format!(":{}/", server.port)),
            server,
        }
    }

    /// From here on it lags.
    pub fn stop(&self) {
        self.server.control(&["stop", "-m", "fast"]).unwrap();
    }

    /// Kills a server of the world, and promotes this one in its place.
    pub async fn replace(self, world: &mut World, index: usize, shard: &str) {
        world.servers[index].control(&["stop", "-m", "immediate"]).unwrap();
        self.server.control(&["start"]).unwrap();
        self.server.control(&["promote"]).unwrap();
        world.shards.insert(shard.to_owned(), self.url.replace("/postgres?", &format!("/{shard}?")));
        world.servers[index] = self.server;
    }
}
