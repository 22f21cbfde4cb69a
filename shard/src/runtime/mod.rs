//! A shard on a real machine: its thread, its sockets and its disk. This is the only part of the crate that touches the
//! system, or knows of glommio.

mod disk;
mod doorbell;
mod executor;
mod ipc_poller;
pub mod keepalive;
mod ring;
mod socket;
mod sockets;
mod system;
mod transfer_buffers;

pub use self::disk::list_files;
pub use self::doorbell::{Doorbell, Doorbells};
pub use self::executor::ShardThread;
pub use self::socket::Socket;
pub use self::sockets::Sockets;
pub use self::system::{monotonic_nanos, random, wall_nanos};
