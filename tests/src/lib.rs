//! The harness for tests that run Tickspool as a whole.
//!
//! - A [`Broker`] is a real `tickspool serve`, with a loopback address, a data directory and [`Domain`] files of its own.
//! - A [`Session`] speaks the client protocol one request at a time, and an [`Endpoint`] is a session with one queue.
//!   Both fail the test if the broker sends anything that would harm an official SDK. A [`Connection`] sends any bytes.
//! - [`Data`] is a stopped broker's directory, to damage and to run the offline tools on.
//! - A [`Load`] posts numbered messages with the Rust client, and its [`Ledger`] audits what comes back.
//!
//! Nothing here returns an error that a test did not ask for: it panics, and the broker's log is printed. Every wait
//! is for a condition and ends after [`PATIENCE`]. To show that nothing arrives, use a barrier such as
//! [`Endpoint::expect`] rather than a pause.

mod broker;
mod connection;
mod data;
mod domain;
mod endpoint;
pub mod host;
mod ledger;
mod message;
mod programs;
mod session;
mod traps;
mod wait;

pub use broker::{Broker, QUEUE, Setup};
pub use connection::{Connection, Event};
pub use data::{Data, Report};
pub use domain::Domain;
pub use endpoint::Endpoint;
pub use ledger::{Ledger, Load, drain};
pub use message::{Delivery, Draft, texts};
pub use programs::{examples, run, tickspool};
pub use session::{Dialect, Handle, Role, Session, Want};
pub use wait::{PATIENCE, let_pass, wait_for, wait_until};
