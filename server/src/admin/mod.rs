//! The commands that ask a running broker, over the protocol's admin session.

pub(crate) mod cluster;
mod session;
