//! The commands as processes. Those that need a broker have a real one, on a port of its own.

mod bench;
mod check;
mod consume;
mod doctor;
mod feeds;
mod formats;
mod harness;
mod post;
mod prices;
mod service;
mod top;
