//! A broker on a real machine.
//!
//! The thread that calls [`Broker::run`] is the *node thread*. It turns the [`Node`](crate::Node), accepts connections
//! and reads domain files, so that no shard ever blocks. Slower work, such as checking a password, has threads of its own.

mod broker;
mod descriptors;
mod entrance;
mod folder;
mod handle;
mod http;
mod layout;
mod listener;
mod lobby;
mod machine;
mod passwords;
mod peers;
mod system;
mod threads;
mod tls;
mod validate;
mod workers;

pub use self::broker::Broker;
pub use self::folder::Folder;
pub use self::handle::{LogSink, Stopper};
pub use self::machine::{MEMLOCK_BYTES_MIN, allowed_cores, avoid_cores, probe_io_uring};
pub use self::passwords::hash_password;
pub use self::tls::{Validity, check_certificates};
