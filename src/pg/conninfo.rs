//! libpq's text formats: connection strings, the service file and the password file. No I/O.

use crate::plan::Location;
use percent_encoding::percent_decode_str;

pub type Pairs = Vec<(String, String)>;

/// A URL or `key=value` pairs.
pub fn parse(conninfo: &str) -> Option<Pairs> {
    let conninfo = conninfo.trim();
    let url = conninfo.strip_prefix("postgres://").or_else(|| conninfo.strip_prefix("postgresql://"));
    url.map_or_else(|| key_values(conninfo), url_values)
}

/// The same login at another host, port and database, as `key=value` pairs.
pub fn redirected(conninfo: &str, Location { host, port, dbname }: &Location) -> String {
    let names = ["host", "port", "dbname"];
    let kept = |(name, value): &(String, String)| !value.is_empty() && name != "hostaddr" && !names.contains(&&**name);
    let login = parse(conninfo).unwrap_or_default().into_iter().filter(kept);
    let pairs = names.map(str::to_owned).into_iter().zip([host, port, dbname].map(String::clone)).chain(login).map(
        |(name, value)| match value.is_empty() || value.contains(|c: char| c.is_whitespace() || c == '\'' || c == '\\')
        {
            true => format!("{name}='{}'", value.replace('\\', r"\\").replace('\'', r"\'")),
            false => format!("{name}={value}"),
        },
    );
    pairs.collect::<Vec<_>>().join(" ")
}

/// `[user[:password]@][host][:port][,…][/dbname][?name=value&…]`
fn url_values(url: &str) -> Option<Pairs> {
    let (credentials, rest) = match url.split('/').next()?.rfind('@') {
        Some(at) => (&url[..at], &url[at + 1..]),
        None => ("", url),
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (addresses, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let addresses = addresses.split(',').map(|address| match address.strip_prefix('[') {
        Some(ipv6) => ipv6.split_once(']').map(|(host, port)| (host, port.trim_start_matches(':'))),
        None => Some(address.rsplit_once(':').unwrap_or((address, ""))),
    });
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses.collect::<Option<_>>()?;
    let (host, port) = (hosts.join(","), ports.join(","));
    let mut pairs = vec![("user", user), ("password", password), ("host", &host), ("port", &port), ("dbname", dbname)];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(if pair == "ssl=true" { ("sslmode", "require") } else { pair.split_once('=')? });
    }
    let decode = |text: &str| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    pairs.into_iter().map(|(name, value)| Some((decode(name)?, decode(value)?))).collect()
}

/// `name = value name='a \'quoted\' value'`
fn key_values(mut rest: &str) -> Option<Pairs> {
    let mut pairs = Vec::new();
    while !rest.is_empty() {
        let (name, after) = rest.split_once('=')?;
        let (name, after) = (name.trim_end(), after.trim_start());
        if !name.chars().all(|c| c.is_ascii_lowercase() || c == '_') {
            return None;
        }
        let quoted = after.starts_with('\'');
        let (value, ended, after) =
            unescape_until(&after[usize::from(quoted)..], |c| if quoted { c == '\'' } else { c.is_whitespace() });
        if quoted && !ended {
            return None;
        }
        pairs.push((name.to_owned(), value));
        rest = after.trim_start();
    }
    Some(pairs)
}

/// The text up to the first `end` that has no backslash before it, whether there was one, and what follows it.
fn unescape_until(text: &str, end: impl Fn(char) -> bool) -> (String, bool, &str) {
    let (mut chars, mut value) = (text.chars(), String::new());
    while let Some(c) = chars.next() {
        match c {
            '\\' => value.push(chars.next().unwrap_or(c)),
            _ if end(c) => return (value, true, chars.as_str()),
            _ => value.push(c),
        }
    }
    (value, false, "")
}

/// One section of a service file.
pub fn service(file: &str, name: &str) -> Option<Pairs> {
    let mut lines = file.lines().map(str::trim);
    lines.find(|line| *line == format!("[{name}]"))?;
    let settings = lines.take_while(|line| !line.starts_with('[')).filter(|line| !line.starts_with('#'));
    Some(
        settings
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect(),
    )
}

/// From the first line of a password file that matches a host, port, database and user.
pub fn password(file: &str, wanted: [&str; 4]) -> Option<String> {
    file.lines().filter(|line| !line.starts_with('#')).find_map(|mut line| {
        for wanted in wanted {
            let (field, ended, rest) = unescape_until(line, |c| c == ':');
            if !(ended && (field == wanted || line.starts_with("*:"))) {
                return None;
            }
            line = rest;
        }
        Some(unescape_until(line, |c| c == ':').0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn both_forms_give_the_same_settings() {
        let expected = [
            ("dbname", "shop"),
            ("host", "::1,b"),
            ("password", "p@ss'w"),
            ("port", "6000,"),
            ("sslmode", "require"),
            ("user", "mo ver"),
        ];
        for conninfo in [
            "postgres://mo%20ver:p%40ss'w@[::1]:6000,b/shop?sslmode=require",
            "postgresql://mo ver:p@ss'w@/shop?host=::1,b&port=6000,&ssl=true",
            r"host=::1,b port = 6000, user='mo ver' password='p@ss\'w'  dbname=shop sslmode=require",
        ] {
            let found: BTreeMap<_, _> = parse(conninfo).unwrap().into_iter().collect();
            assert_eq!(found.iter().map(|(name, value)| (&**name, &**value)).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn the_first_matching_line_has_the_password() {
        let file = "# a:1:db:u:no\r\na:1:other:u:no\r\n\\*:1:db:u:no\r\n*:1:d\\:b:*:s\\:e\\\\c\r\n*:*:*:*:later";
        assert_eq!(password(file, ["a", "1", "d:b", "u"]).unwrap(), r"s:e\c");
        assert_eq!(password(file, ["a", "1", "db", "u"]).unwrap(), "later");
    }
}
