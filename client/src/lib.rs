//! The Rust client for Tickspool and BlazingMQ brokers.
//!
//! ```
//! # mod mock { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/mock.rs")); }
//! # let broker = mock::Broker::start();
//! # let address = broker.address();
//! use tickspool_client::{Client, QueueOptions};
//!
//! let mut client = Client::connect(address)?; // such as "127.0.0.1:30114"
//! let queue = client.open("bmq://local.priority/trades", QueueOptions::read_write())?;
//!
//! client.send(queue, "VOD.L 300 @ 101.25")?; // returns once the broker has stored it
//!
//! let message = client.receive()?;
//! assert_eq!(message.payload(), b"VOD.L 300 @ 101.25");
//! client.confirm(&message)?;
//! client.close()?;
//! # Ok::<(), tickspool_client::Error>(())
//! ```
//!
//! | Driver | For | Threads |
//! |---|---|---|
//! | [`Client`] | ordinary blocking code | one that writes while your code is busy |
//! | [`PollClient`] | busy loops, and many connections on one thread | none |
//! | `AsyncClient` | Tokio, with the `tokio` feature. It splits into a `Producer` to share and a `Reader` stream | one that writes while your code is busy |
//! | [`protocol::Protocol`] | your own I/O, or a simulator | none, and no socket or clock either |
//!
//! All four share one state machine. It batches posts and confirms, resolves each post to one [`Ack`], and survives a
//! broker's restart: it reconnects, reopens its queues and resends what was not acknowledged.
//!
//! With these, confirming is up to you. The consumers in [`modes`] do it for you: at most once, at least once or
//! exactly once. [`Post::key`] and [`Post::number`] make posting safe to repeat, and [`QueueOptions::resumable`] lets a
//! producer go on where an earlier run ended.
//!
//! To read a feed from a position, a time or its last values, see [`QueueOptions::start`].

pub mod admin;
mod config;
mod driver;
mod error;
mod event;
mod feed;
mod message;
pub mod modes;
mod post;
pub mod protocol;
mod queue;
mod stats;

pub use config::Config;
#[cfg(feature = "tokio")]
pub use driver::{AsyncClient, Confirmer, PendingAck, Producer, Reader, Received, ReceivedUpdate};
pub use driver::{Client, PollClient};
pub use error::Error;
pub use event::Event;
pub use feed::{FeedEvent, Start, Until};
pub use message::{Delivery, Message, Update};
pub use post::{Ack, Post, Token};
pub use queue::{Extent, Queue, QueueOptions, Subscription};
pub use stats::{Counters, QueueStats};
pub use tickspool_wire::control::StatusCategory;
pub use tickspool_wire::{
    AckCause, AckStatus, Compression, Decimal, Guid, MessageError, Position, Progress, Properties, PropertyError, Uri,
    UriError, Value,
};
