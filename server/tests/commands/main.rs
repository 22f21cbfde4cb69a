//! `post`, `consume` and `bench` as processes, against a real broker on a port of its own.

mod bench;
mod consume;
mod harness;
mod post;
