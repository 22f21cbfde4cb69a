//! A byte stream between two processes on one machine, through shared memory.
//!
//! A client connects to the broker's Unix socket, and is passed a sealed memfd that holds one ring each way. From then
//! on the socket carries only wake-ups, a byte each, and its close is the news that the other side has gone.
//!
//! The other side can write anything to the memory at any time. So each side keeps its own positions in private, bounds
//! every length and position that it reads, and copies bytes out before anything looks at them.

mod greeting;
mod listener;
mod region;
mod ring;
mod stream;

pub use self::listener::{CLIENTS_MAX, IpcListener};
pub use self::region::REGION_BYTES;
pub use self::stream::IpcStream;
