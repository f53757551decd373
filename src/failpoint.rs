//! Named places between durable steps, at which tests stop the process, and rules that tests can
//! break to show that they notice. A release build has neither.

/// With `RESHARD_FAILPOINTS` set to a file: unless the file lists `name`, adds it and stops the
/// process until it gets SIGCONT.
#[cfg(debug_assertions)]
pub fn reach(name: impl std::fmt::Display) {
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let Some(path) = std::env::var_os("RESHARD_FAILPOINTS") else { return };
    let (_turn, name) = (ONE_AT_A_TIME.lock(), name.to_string());
    let passed = std::fs::read_to_string(&path).unwrap_or_default();
    if !passed.lines().any(|line| line == name) {
        std::fs::write(path, format!("{passed}{name}\n")).expect("the file of failpoints can be written");
        nix::sys::signal::raise(nix::sys::signal::SIGSTOP).expect("a process can stop itself");
    }
}

#[cfg(not(debug_assertions))]
pub fn reach(_: impl std::fmt::Display) {}

/// Whether `RESHARD_BREAK` names this rule.
pub fn broken(rule: &str) -> bool {
    cfg!(debug_assertions) && std::env::var("RESHARD_BREAK").is_ok_and(|named| named == rule)
}
