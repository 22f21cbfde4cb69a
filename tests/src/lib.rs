//! The harness for tests that run Tickspool as a whole.
//!
//! - A [`Broker`] is a real `tickspool serve`, with a loopback address, a data directory and [`Domain`] files of its own.
//! - A [`Session`] speaks the client protocol one request at a time, and an [`Endpoint`] is a session with one queue.
//!   Both fail the test if the broker sends anything that would harm an official SDK. A [`Connection`] sends any bytes.
//! - [`repeat_over_ipc`] runs a test again with its clients on shared memory, and [`repeat_over_tls`] with them on TLS.
//!   An [`Authority`] makes certificates.
//! - A [`Cluster`] is several brokers that are each other's peers, and a [`Proxy`] is a link between two that can be cut.
//! - [`Data`] is a stopped broker's directory, to damage and to run the offline tools on.
//! - A [`Load`] posts numbered messages with the Rust client, and its [`Ledger`] audits what comes back.
//!   [`Traffic`] is several of them and a consumer, for a cluster to carry through its faults.
//!
//! Nothing here returns an error that a test did not ask for: it panics, and the broker's log is printed. Every wait
//! is for a condition and ends after [`PATIENCE`]. To show that nothing arrives, use a barrier such as
//! [`Endpoint::expect`] rather than a pause.

mod broker;
mod certificates;
mod cluster;
mod connection;
mod data;
mod domain;
mod endpoint;
pub mod host;
mod http;
mod ledger;
mod loopback;
mod message;
mod programs;
mod proxy;
mod session;
mod traffic;
mod transport;
mod traps;
mod wait;

pub use broker::{Broker, QUEUE, Setup};
pub use certificates::{Authority, Identity};
pub use cluster::{Cluster, ClusterStatus};
pub use connection::{Connection, Event};
pub use data::{Data, Report};
pub use domain::Domain;
pub use endpoint::Endpoint;
pub use http::Metrics;
pub use ledger::{Ledger, Load, drain};
pub use message::{Delivery, Draft, texts};
pub use programs::{examples, run, tickspool, tickspool_path};
pub use proxy::Proxy;
pub use session::{Dialect, Handle, Role, Session, Want};
pub use traffic::Traffic;
pub use transport::Transport;
pub use wait::{PATIENCE, let_pass, wait_for, wait_until};
