//! A real PgBouncer, in transaction mode.

use super::{program, skip, until};
use reshard::demo::server::Server;
use tokio::process::{Child, Command};

pub struct PgBouncer {
    port: u16,
    user: &'static str,
    _process: Child,
}

impl PgBouncer {
    /// It runs as the server's user, and lets in `user` with the password `p`. `None` if it is not installed.
    pub async fn start(server: &Server, user: &'static str, databases: &str, settings: &str) -> Option<Self> {
        let Some(pgbouncer) = program("pgbouncer") else {
            skip("pgbouncer is not installed");
            return None;
        };
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let users = server.write("users", &format!("\"{user}\" \"p\"")).unwrap();
        let settings = format!(
            "[databases]\n{databases}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = md5\nauth_file = {}\npool_mode = transaction\n{settings}\n",
            users.display()
        );
        let mut command = Command::from(server.as_its_user(&pgbouncer));
        let process = command
            .arg("-q")
            .arg(server.write("pgbouncer.ini", &settings).unwrap())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        until("the pooler listens", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        Some(Self { port, user, _process: process })
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://{}:p@127.0.0.1:{}/{database}", self.user, self.port)
    }
}
