//! A connection string, read once and handed to each kind of client.

use crate::error::{Error, Result};
use percent_encoding::percent_decode_str;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// The settings that are understood, each with libpq's environment variable for it.
const SETTINGS: [(&str, &str); 13] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("dbname", "PGDATABASE"),
    ("password", "PGPASSWORD"),
    ("options", "PGOPTIONS"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("application_name", "PGAPPNAME"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// Not `Debug`, since it holds a password.
#[derive(Clone)]
pub struct Endpoint {
    /// A name, an address, or the folder of a unix socket.
    pub host: String,
    pub port: u16,
    pub user: String,
    pub dbname: String,
    pub(super) sslmode: SslMode,
    pub(super) connect_timeout: Duration,
    settings: BTreeMap<String, String>,
}

impl Endpoint {
    /// Reads a URL or a `key=value` string; what it leaves out comes from the `PG*` variables.
    pub fn parse(conninfo: &str) -> Result<Self> {
        let conninfo = conninfo.trim();
        let url = conninfo.strip_prefix("postgres://").or_else(|| conninfo.strip_prefix("postgresql://"));
        let pairs = url.map_or_else(|| key_values(conninfo), url_values);
        let pairs = pairs.ok_or_else(|| Error::usage("expected a postgres:// URL or key=value pairs"))?;
        let mut settings: BTreeMap<_, _> = pairs.into_iter().filter(|(_, value)| !value.is_empty()).collect();
        if let Some(name) = settings.keys().find(|name| !SETTINGS.iter().any(|(known, _)| known == name)) {
            return Err(Error::usage(format!("the connection setting `{name}` is not supported")));
        }
        for (name, variable) in SETTINGS {
            if let Some(value) = std::env::var(variable).ok().filter(|value| !value.is_empty()) {
                settings.entry(name.to_owned()).or_insert(value);
            }
        }

        let get = |name: &str| settings.get(name).map(String::as_str);
        // The value is left out: in a mistyped URL it may be a piece of the password.
        let bad = |name: &str, expected: &str| Error::usage(format!("the connection's `{name}` must be {expected}"));
        // sqlx knows libpq's defaults for the user and for the folder of the socket.
        let defaults = PgConnectOptions::new_without_pgpass();
        let host = get("host").unwrap_or(defaults.get_host()).to_owned();
        if host.contains(',') {
            return Err(bad("host", "one server"));
        }
        let sslmode = match get("sslmode").unwrap_or("prefer") {
            _ if host.starts_with('/') => SslMode::Disable,
            "disable" => SslMode::Disable,
            "allow" | "prefer" => SslMode::Prefer,
            "require" if get("sslrootcert").is_none() => SslMode::Require,
            "require" | "verify-ca" => SslMode::VerifyCa,
            "verify-full" => SslMode::VerifyFull,
            _ => return Err(bad("sslmode", "disable, allow, prefer, require, verify-ca or verify-full")),
        };
        if !matches!(get("channel_binding"), None | Some("prefer" | "disable")) {
            return Err(bad("channel_binding", "prefer or disable; `require` is not supported yet"));
        }
        let user = get("user").unwrap_or(defaults.get_username()).to_owned();
        let seconds: u32 =
            get("connect_timeout").unwrap_or("0").parse().map_err(|_| bad("connect_timeout", "whole seconds"))?;
        Ok(Self {
            host,
            port: get("port").unwrap_or("5432").parse().map_err(|_| bad("port", "one number"))?,
            dbname: get("dbname").unwrap_or(&user).to_owned(),
            user,
            sslmode,
            connect_timeout: Duration::from_secs(if seconds == 0 { 15 } else { seconds.into() }),
            settings,
        })
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str)
    }

    /// A file of certificates; `None` stands for the system's own.
    pub(super) fn root_certificates(&self) -> Option<PathBuf> {
        self.get("sslrootcert").filter(|&path| path != "system").map(PathBuf::from)
    }

    /// The environment that points one of PostgreSQL's programs here, with no secret in its arguments.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let given = SETTINGS.iter().filter_map(|(name, variable)| Some((*variable, self.get(name)?.to_owned())));
        given
            .chain([("PGHOST", self.host.clone()), ("PGUSER", self.user.clone()), ("PGDATABASE", self.dbname.clone())])
            .collect()
    }

    pub fn sqlx_options(&self) -> PgConnectOptions {
        let mut options = PgConnectOptions::new_without_pgpass()
            .host(&self.host)
            .port(self.port)
            .username(&self.user)
            .database(&self.dbname)
            .ssl_mode(match self.sslmode {
                SslMode::Disable => PgSslMode::Disable,
                SslMode::Prefer => PgSslMode::Prefer,
                SslMode::Require => PgSslMode::Require,
                SslMode::VerifyCa => PgSslMode::VerifyCa,
                SslMode::VerifyFull => PgSslMode::VerifyFull,
            });
        if let Some(password) = self.get("password") {
            options = options.password(password);
        }
        if let Some(path) = self.root_certificates() {
            options = options.ssl_root_cert(path);
        }
        if let Some((certificate, key)) = self.get("sslcert").zip(self.get("sslkey")) {
            options = options.ssl_client_cert(certificate).ssl_client_key(key);
        }
        options
    }
}

/// `[user[:password]@][host][:port][/dbname][?name=value&…]`
fn url_values(url: &str) -> Option<Vec<(String, String)>> {
    let (credentials, rest) = match url.split('/').next()?.rfind('@') {
        Some(at) => (&url[..at], &url[at + 1..]),
        None => ("", url),
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (address, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (host, port) = match address.strip_prefix('[') {
        Some(ipv6) => ipv6.split_once(']').map(|(host, port)| (host, port.trim_start_matches(':')))?,
        None => address.rsplit_once(':').unwrap_or((address, "")),
    };
    let mut pairs = vec![("user", user), ("password", password), ("host", host), ("port", port), ("dbname", dbname)];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(pair.split_once('=')?);
    }
    let decode = |text: &str| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    pairs.into_iter().map(|(name, value)| Some((decode(name)?, decode(value)?))).collect()
}

/// `name = value name='a \'quoted\' value'`
fn key_values(mut rest: &str) -> Option<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !rest.is_empty() {
        let (name, after) = rest.split_once('=')?;
        let (name, after) = (name.trim_end(), after.trim_start());
        if !name.chars().all(|c| c.is_ascii_lowercase() || c == '_') {
            return None;
        }
        let quoted = after.starts_with('\'');
        let mut chars = after[usize::from(quoted)..].chars();
        let mut value = String::new();
        loop {
            match chars.next() {
                None if quoted => return None,
                None => break,
                Some('\'') if quoted => break,
                Some(c) if c.is_whitespace() && !quoted => break,
                Some('\\') => value.push(chars.next()?),
                Some(c) => value.push(c),
            }
        }
        pairs.push((name.to_owned(), value));
        rest = chars.as_str().trim_start();
    }
    Some(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_give_the_same_settings() {
        for conninfo in [
            "postgres://mo%20ver:p%40ss'w@[::1]:6000/shop?sslmode=require",
            "postgresql://mo ver:p@ss'w@/shop?host=::1&port=6000&sslmode=require",
            r"host=::1 port = 6000 user='mo ver' password='p@ss\'w'  dbname=shop sslmode=require",
        ] {
            let e = Endpoint::parse(conninfo).unwrap();
            let found = (e.host.as_str(), e.port, e.user.as_str(), e.get("password"), e.dbname.as_str(), e.sslmode);
            assert_eq!(found, ("::1", 6000, "mo ver", Some("p@ss'w"), "shop", SslMode::Require));
        }
    }

    #[test]
    fn errors_never_quote_the_password() {
        for conninfo in [
            "postgres://u:hunter2/x@db/shop",
            "mysql://u:hunter2@db/x?a=b",
            "password='hunter2",
            "postgres://u:hunter2@a,b/x",
        ] {
            let error = Endpoint::parse(conninfo).err().expect(conninfo);
            assert!(!error.message.contains("hunter2"), "{error}");
        }
    }
}
