//! A connection string with libpq's defaults filled in: from its service, the `PG*` variables and the
//! user's files.

use super::conninfo;
use crate::error::{Error, Result};
use crate::plan::Location;
use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Each setting, its variable, and its values; with none listed, any will do.
const SETTINGS: [(&str, &str, &[&str]); 20] = [
    ("host", "PGHOST", &[]),
    ("hostaddr", "PGHOSTADDR", &[]),
    ("port", "PGPORT", &[]),
    ("user", "PGUSER", &[]),
    ("dbname", "PGDATABASE", &[]),
    ("password", "PGPASSWORD", &[]),
    ("passfile", "PGPASSFILE", &[]),
    ("options", "PGOPTIONS", &[]),
    ("connect_timeout", "PGCONNECT_TIMEOUT", &[]),
    ("sslmode", "PGSSLMODE", &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]),
    ("sslrootcert", "PGSSLROOTCERT", &[]),
    ("sslcert", "PGSSLCERT", &[]),
    ("sslkey", "PGSSLKEY", &[]),
    ("sslcrl", "PGSSLCRL", &["none"]),
    ("require_auth", "PGREQUIREAUTH", &["any"]),
    ("channel_binding", "PGCHANNELBINDING", &["disable", "prefer", "require"]),
    ("target_session_attrs", "PGTARGETSESSIONATTRS", &["any", "read-write", "primary"]),
    ("gssencmode", "PGGSSENCMODE", &["disable", "prefer"]),
    ("sslnegotiation", "PGSSLNEGOTIATION", &["postgres"]),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS", &["disable"]),
];

/// The tool has values of its own for these.
const OVERRIDDEN: [&str; 8] = [
    "application_name",
    "fallback_application_name",
    "client_encoding",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// One of the servers to try.
#[derive(Clone)]
pub struct Host {
    /// A name, an address, or the folder of a unix socket.
    pub name: String,
    /// Where to connect, which is the name unless `hostaddr` is set.
    pub address: String,
    pub port: u16,
}

/// Not `Debug`, since it holds a password.
#[derive(Clone)]
pub struct Endpoint {
    pub hosts: Vec<Host>,
    pub user: String,
    pub dbname: String,
    pub(super) sslmode: SslMode,
    pub(super) connect_timeout: Duration,
    settings: BTreeMap<String, String>,
}

impl Endpoint {
    pub fn parse(text: &str) -> Result<Self> {
        Self::new(settings(text)?)
    }

    fn new(settings: BTreeMap<String, String>) -> Result<Self> {
        let get = |name: &str| settings.get(name).map(String::as_str);
        let [names, addresses, ports] =
            ["host", "hostaddr", "port"].map(|name| get(name).unwrap_or_default().split(',').collect::<Vec<_>>());
        let host = |index: usize| {
            let [name, address] =
                [&names, &addresses].map(|list| list.get(index).copied().filter(|item| !item.is_empty()));
            let port = ports
                .get(if ports.len() == 1 { 0 } else { index })
                .ok_or_else(|| bad("port", "one number, or one for each host"))?;
            let name = name.or(address).unwrap_or(socket_folder());
            let port = if port.is_empty() { 5432 } else { port.parse().map_err(|_| bad("port", "a number"))? };
            Ok(Host { name: name.to_owned(), address: address.unwrap_or(name).to_owned(), port })
        };
        let system_roots = get("sslrootcert") == Some("system");
        let sslmode = match get("sslmode").unwrap_or(if system_roots { "verify-full" } else { "prefer" }) {
            "verify-full" => SslMode::VerifyFull,
            _ if system_roots => return Err(bad("sslmode", "verify-full, with sslrootcert=system")),
            "verify-ca" => SslMode::VerifyCa,
            "require" => SslMode::Require,
            "prefer" => SslMode::Prefer,
            "allow" => SslMode::Allow,
            _ => SslMode::Disable,
        };
        let own_name = || Some(nix::unistd::User::from_uid(nix::unistd::Uid::effective()).ok()??.name);
        let user = get("user").map(str::to_owned).or_else(own_name).ok_or_else(|| bad("user", "set"))?;
        let seconds: u32 =
            get("connect_timeout").unwrap_or("0").parse().map_err(|_| bad("connect_timeout", "whole seconds"))?;
        Ok(Self {
            hosts: (0..names.len().max(addresses.len())).map(host).collect::<Result<_>>()?,
            dbname: get("dbname").unwrap_or(&user).to_owned(),
            user,
            sslmode,
            connect_timeout: Duration::from_secs(if seconds == 0 { 15 } else { seconds.into() }),
            settings,
        })
    }

    /// With no credentials.
    pub fn location(&self) -> Location {
        let list = |part: fn(&Host) -> String| self.hosts.iter().map(part).collect::<Vec<_>>().join(",");
        Location {
            host: list(|host| host.name.clone()),
            port: list(|host| host.port.to_string()),
            dbname: self.dbname.clone(),
        }
    }

    /// The same role, password and TLS settings, somewhere else.
    pub fn at(&self, location: &Location) -> Result<Self> {
        let mut settings = self.settings.clone();
        settings.remove("hostaddr");
        let Location { host, port, dbname } = location.clone();
        settings
            .extend([("host", host), ("port", port), ("dbname", dbname)].map(|(name, value)| (name.to_owned(), value)));
        Self::new(settings)
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str)
    }

    /// The file that a setting names, or else its default under the home folder, if it exists.
    pub(super) fn file(&self, setting: &str, default: &str) -> Option<PathBuf> {
        self.get(setting)
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(default)).filter(|path| path.exists()))
    }

    pub(super) fn password(&self, host: &Host) -> Result<String> {
        if let Some(password) = self.get("password") {
            return Ok(password.to_owned());
        }
        let missing = || {
            Error::blocked(
                "the server asks for a password, and neither the plan, PGPASSWORD nor the password file has one; put it in one of those",
            )
        };
        let path = self.file("passfile", ".pgpass").ok_or_else(missing)?;
        if path.metadata().is_ok_and(|file| file.permissions().mode() & 0o077 != 0) {
            return Err(Error::blocked(format!("others can read the password file; run chmod 600 {}", path.display())));
        }
        let name = if host.name == socket_folder() { "localhost" } else { &host.name };
        let file = std::fs::read_to_string(path).unwrap_or_default();
        conninfo::password(&file, [name, &host.port.to_string(), &self.dbname, &self.user]).ok_or_else(missing)
    }

    /// Points one of PostgreSQL's programs here, with no secret in its arguments.
    pub fn direct(&self, program: &mut tokio::process::Command) {
        let given = SETTINGS.iter().filter_map(|(name, variable, _)| Some((variable, self.get(name)?)));
        let hosts: Vec<_> = self.hosts.iter().map(|host| host.name.as_str()).collect();
        program
            .envs(given)
            .env("PGHOST", hosts.join(","))
            .env_remove("PGSERVICE")
            .env("PGAPPNAME", "reshard schema dump");
        program.env("PGOPTIONS", format!("{} -c idle_session_timeout=0", self.get("options").unwrap_or_default()));
    }
}

/// The string's own settings come first, then its service's, then the environment's.
fn settings(text: &str) -> Result<BTreeMap<String, String>> {
    let pairs = conninfo::parse(text).ok_or_else(|| Error::usage("expected a postgres:// URL or key=value pairs"))?;
    let mut settings: BTreeMap<_, _> = pairs.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let service = settings.remove("service").or_else(|| variable("PGSERVICE")).map(|name| {
        let own = variable("PGSERVICEFILE")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".pg_service.conf")));
        let shared = variable("PGSYSCONFDIR").map(|folder| Path::new(&folder).join("pg_service.conf"));
        let found = own
            .into_iter()
            .chain(shared)
            .find_map(|path| conninfo::service(&std::fs::read_to_string(path).ok()?, &name));
        found.ok_or_else(|| {
            Error::usage(format!(
                "no service file defines `{name}`; add it to ~/.pg_service.conf, or set PGSERVICEFILE"
            ))
        })
    });
    let from_environment = SETTINGS.iter().filter_map(|(name, key, _)| Some((name.to_string(), variable(key)?)));
    for (name, value) in service.transpose()?.into_iter().flatten().chain(from_environment) {
        settings.entry(name).or_insert(value);
    }
    settings.retain(|name, _| !OVERRIDDEN.contains(&name.as_str()));
    for (name, value) in &settings {
        match SETTINGS.iter().find(|(known, ..)| known == name) {
            Some((_, _, values)) if values.is_empty() || values.contains(&value.as_str()) => {}
            Some((_, _, values)) if values.len() > 1 => return Err(bad(name, &values.join(" or "))),
            _ => return Err(Error::usage(format!("the connection setting `{name}` is not supported; leave it out"))),
        }
    }
    Ok(settings)
}

/// The value is left out: in a mistyped URL it may be a piece of the password.
fn bad(name: &str, expected: &str) -> Error {
    Error::usage(format!("the connection's `{name}` must be {expected}"))
}

fn socket_folder() -> &'static str {
    if Path::new("/var/run/postgresql").is_dir() { "/var/run/postgresql" } else { "/tmp" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_never_quote_the_password() {
        for conninfo in [
            "postgres://u:hunter2/x@db/shop",
            "mysql://u:hunter2@db/x?a=b",
            "password='hunter2",
            "postgres://u:hunter2@a/x?sslmode=on",
        ] {
            let error = Endpoint::parse(conninfo).err().expect(conninfo);
            assert!(!error.message.contains("hunter2"), "{error}");
        }
    }
}
