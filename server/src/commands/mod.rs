//! The commands that are clients of a broker.

pub(crate) mod bench;
mod connection;
pub(crate) mod consume;
pub(crate) mod post;
mod property;
mod subscription;

use tickspool_client::Compression;

/// The values of `--compression`.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Algorithm {
    None,
    /// Every BlazingMQ SDK reads it
    Zlib,
    /// Faster; it needs a Tickspool broker, which expands it for consumers that lack it
    Lz4,
}

impl From<Algorithm> for Compression {
    fn from(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::None => Self::None,
            Algorithm::Zlib => Self::Zlib,
            Algorithm::Lz4 => Self::Lz4,
        }
    }
}
