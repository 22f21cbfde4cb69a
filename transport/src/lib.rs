//! The byte streams between a Tickspool broker and its clients. Each carries the same protocol.
//!
//! [`ipc`] is a stream through shared memory. [`BlockingStream`] connects to any [`Address`], for code that may wait.
//!
//! This crate is a part of `tickspool` and its client, and its API may change in any release.

mod address;
mod blocking;
pub mod ipc;

pub use address::{Address, BadAddress};
pub use blocking::BlockingStream;
