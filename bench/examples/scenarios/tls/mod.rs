//! TLS: what it costs beside plain TCP, and what a flood of handshakes does to a live queue.

mod comparison;
mod flood;
mod handshakes;

pub(crate) use self::comparison::compare;
pub(crate) use self::handshakes::beside_handshakes;
