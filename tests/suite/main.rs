//! The real binary on real servers. One test program, so that it links once.

mod support;

mod analyze;
mod applications;
mod chaos;
mod commands;
mod connections;
mod copy;
mod directory;
mod generated;
mod guard;
mod hard_data;
mod hooks;
mod interruptions;
mod keys;
mod matrix;
mod newcomer;
mod operator;
mod page;
mod pagila;
mod placement;
mod planner;
mod plans;
mod preflight;
mod production;
mod recipes;
mod records;
mod recovery;
mod route;
mod schema_changes;
mod schemes;
mod shapes;
mod succession;
mod textbook;
mod verify;
mod versions;
