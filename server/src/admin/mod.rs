//! The commands that ask a running broker. Each sends a typed command through the client, and prints its answer.

pub(crate) mod client;
pub(crate) mod cluster;
pub(crate) mod domain;
mod flags;
pub(crate) mod password;
mod peek;
pub(crate) mod queue;
pub(crate) mod raw;
pub(crate) mod top;
pub(crate) mod user;
