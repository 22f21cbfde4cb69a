//! The byte streams between a Tickspool broker and its clients. Each carries the same protocol.
//!
//! [`ipc`] is a stream through shared memory, and [`tls`] encrypts a TCP socket.
//! [`BlockingStream`] connects to any [`Address`], for code that may wait.
//!
//! This crate is a part of `tickspool` and its client, and its API may change in any release.

mod address;
mod blocking;
pub mod ipc;
mod security;
#[cfg_attr(not(feature = "tls"), path = "tls/absent.rs")]
pub mod tls;

pub use address::{Address, BadAddress};
pub use blocking::BlockingStream;
pub use security::Security;
