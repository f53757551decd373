//! The real binary on real servers. One test program, so that it links once.

mod support;

mod commands;
mod copy;
mod guard;
mod interruptions;
mod pagila;
mod placement;
mod plans;
mod preflight;
mod shapes;
mod verify;
