//! The guard: triggers that let a shard take only the writes that it owns, and the functions behind
//! them and behind what applications call.

mod functions;
mod triggers;

pub use functions::{departed, functions, outdated};
pub use triggers::{Duty, add_triggers, set_triggers, triggers};
