//! One Tickspool process: its members, its admin commands and the threads that drive them.
//!
//! A [`Node`] is a state machine. It starts, rebuilds and stops the members, dials the other nodes, submits this node's
//! files to the catalog and carries out admin commands. It is told the time, and all that it does to the outside goes
//! through a [`System`], so the same code runs in production and under the simulator.
//!
//! [`runtime`] is the production side, and the only part of the crate that touches the system. [`text`] parses
//! BlazingMQ's admin commands, and prints answers as tables and JSON.
//!
//! This crate is a part of the `tickspool` program, and its API may change in any release.

mod access;
mod commands;
mod config;
mod domain_files;
mod error;
mod metrics;
mod node;
pub mod runtime;
pub mod text;

pub use access::{Access, AccessUser};
pub use config::{BrokerConfig, ClusterConfig, IpcConfig, NodeConfig, TlsConfig};
pub use domain_files::DomainFolder;
pub use error::BrokerError;
pub use node::{Caller, DialFailure, DirectoryState, MemberSetup, Node, PasswordCheck, SessionId, System};
