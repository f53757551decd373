//! Reshards live PostgreSQL. `docs/architecture.md` has the map; each module uses only those below it.

pub mod cli;

pub mod demo;

pub mod advisor;
pub mod driver;
pub mod monitor;

pub mod cutover;
pub mod preflight;

pub mod verify;

pub mod copy;

pub mod schema;
pub mod stream;

pub mod router;
pub mod state;

pub use router::Router;

pub mod fleet;

pub mod catalog;

pub mod pg;

pub mod plan;

pub mod placement;

pub mod error;
pub mod failpoint;
pub mod text;
