//! A throwaway PostgreSQL server, for the demo, the tests and the benchmark.

use crate::error::{Context, Error, Result};
use crate::pg::programs;
use nix::unistd::{Uid, User};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use tokio::net::TcpStream;
use tokio_postgres::{Client, Config, NoTls};

/// Waits until its input closes, which happens however this process ends, `kill -9` included.
const JANITOR: &str = r#"trap '' HUP INT TERM; read -r _; "$1" stop -D "$2/data" -m immediate; rm -rf "$2""#;

/// Listens on 127.0.0.1 only, with a random password. Dropping it removes it.
pub struct Server {
    pub port: u16,
    password: String,
    programs: PathBuf,
    folder: PathBuf,
    /// Who runs it, if not we: PostgreSQL refuses to run as root.
    user: Option<User>,
    janitor: Child,
}

impl Server {
    /// `settings` are lines of `postgresql.conf`.
    pub async fn start(settings: &str) -> Result<Self> {
        let initdb = programs::find("initdb")?.canonicalize()?;
        Self::start_from(initdb.parent().unwrap_or(Path::new("/")), settings).await
    }

    pub async fn start_from(programs: &Path, settings: &str) -> Result<Self> {
        let (programs, settings) = (programs.to_owned(), settings.to_owned());
        let start = move || {
            let server = Self::prepare(programs, format!("{:032x}", rand::random::<u128>()))?;
            let options = [
                "--username=postgres",
                "--auth=scram-sha-256",
                "--encoding=UTF8",
                "--locale=C",
                "--no-sync",
                "--pwfile",
            ];
            server.run(server.program("initdb").args(options).arg(server.write("password", &server.password)?))?;
            server.launch(&settings)
        };
        tokio::task::spawn_blocking(start).await?
    }

    /// Starts another with the same password, from the data that `fill` copies into the folder that it is given.
    pub fn start_copy(&self, settings: &str, fill: impl FnOnce(&Path) -> Command) -> Result<Self> {
        let copy = Self::prepare(self.programs.clone(), self.password.clone())?;
        copy.run(&mut fill(&copy.data()))?;
        copy.launch(settings)
    }

    fn prepare(programs: PathBuf, password: String) -> Result<Self> {
        let unprivileged = || ["postgres", "nobody"].into_iter().find_map(|name| User::from_name(name).ok()?);
        let user = Uid::effective()
            .is_root()
            .then(|| {
                unprivileged().ok_or_else(|| Error::blocked("PostgreSQL cannot run as root; run this as another user"))
            })
            .transpose()?;
        let folder = tempfile::Builder::new()
            .prefix("reshard-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()?;
        chown(&folder, user.as_ref().map(|user| user.uid.as_raw()), user.as_ref().map(|user| user.gid.as_raw()))?;
        let mut janitor = command("/bin/sh".as_ref(), user.as_ref());
        janitor.args(["-c", JANITOR, "janitor"]).arg(programs.join("pg_ctl")).arg(folder.path());
        let janitor =
            janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()?;
        Ok(Self { port: 0, password, programs, folder: folder.keep(), user, janitor })
    }

    fn launch(mut self, settings: &str) -> Result<Self> {
        let base = "listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nwal_level = logical";
        // Another process may take the port between our asking for it and the server's start.
        let mut started = Ok(());
        for _ in 0..5 {
            self.port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
            self.write("data/postgresql.conf", &format!("{base}\nport = {}\n{settings}\n", self.port))?;
            started = self.control(&["start"]);
            if started.is_ok() {
                break;
            }
        }
        started.map(|()| self)
    }

    pub fn data(&self) -> PathBuf {
        self.folder.join("data")
    }

    /// Writes a file that only the server's user can read, and returns its path.
    pub fn write(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.folder.join(name);
        std::fs::write(&path, text)?;
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        chown(&path, self.user.as_ref().map(|user| user.uid.as_raw()), None)?;
        Ok(path)
    }

    /// Runs `pg_ctl`.
    pub fn control(&self, arguments: &[&str]) -> Result<()> {
        let log = self.folder.join("log");
        self.run(self.program("pg_ctl").args(arguments).arg("--log").arg(&log)).context(self.log().trim())
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }

    /// The folder of the server's programs.
    pub fn programs(&self) -> &Path {
        &self.programs
    }

    /// A command that runs as the server's user.
    pub fn as_its_user(&self, program: &Path) -> Command {
        command(program, self.user.as_ref())
    }

    fn program(&self, name: &str) -> Command {
        let mut command = self.as_its_user(&self.programs.join(name));
        command.env("PGDATA", self.data()).env("LC_ALL", "C");
        command
    }

    fn run(&self, command: &mut Command) -> Result<()> {
        let name = command.get_program().display().to_string();
        let output = command.stdin(Stdio::null()).output().context(&name)?;
        if output.status.success() {
            Ok(())
        } else {
            Err(Error::failed(format!("{name}: {}", String::from_utf8_lossy(&output.stderr).trim())))
        }
    }

    /// For the superuser.
    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres:{}@127.0.0.1:{}/{database}?sslmode=disable", self.password, self.port)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes its input first.
        drop(self.janitor.wait());
        // The janitor's user may have had no right to the folder above.
        drop(std::fs::remove_dir(&self.folder));
    }
}

fn command(program: &Path, user: Option<&User>) -> Command {
    let mut command = Command::new(program);
    command.current_dir("/");
    if let Some(user) = user {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command
}

/// A connection to a throwaway server, as an application makes one.
pub async fn connect(url: &str) -> Result<Client> {
    let config: Config = url.parse()?;
    let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, config.get_ports()[0])).await?;
    socket.set_nodelay(true)?;
    let (client, connection) = config.connect_raw(socket, NoTls).await?;
    // It ends with the client.
    tokio::spawn(connection);
    Ok(client)
}
