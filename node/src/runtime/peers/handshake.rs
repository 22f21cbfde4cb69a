//! The first words between two nodes, inside TLS. The dialler sends its hello, and the listener answers with its own.
//!
//! ```text
//! | "TSPLPEER" | version u16 | from u16 | to u16 | partitions u16 | partition u16 | lane u16 | cluster id u128, or 0 |
//! ```
//!
//! Numbers are little-endian.

use std::io::{self, Read, Write};
use std::sync::OnceLock;

use rustls::{AlertDescription, CertificateError, Error};
use tickspool_core::PartitionId;
use tickspool_shard::{Channel, Lane, NodeId, PEER_PROTOCOL_VERSION};
use tickspool_transport::tls::Failure;
use zerocopy::little_endian::{U16, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"TSPLPEER";
/// The magic and the version, which every later version will begin with too.
const PREFIX_BYTES: usize = 10;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Hello {
    magic: [u8; 8],
    version: U16,
    from: U16,
    to: U16,
    partition_count: U16,
    partition: U16,
    lane: U16,
    cluster: U128,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error(transparent)]
    Io(io::Error),
    #[error(
        "it does not speak the peer protocol, which is TLS; run one release on all, and give --peer a port of its own, \
         not the clients'"
    )]
    NotAPeer,
    #[error(
        "it speaks version {0} of the peer protocol, and this node {PEER_PROTOCOL_VERSION}; run one release on all"
    )]
    Version(u16),
    #[error("the two nodes' secrets differ; give each the same --cluster-secret-file")]
    Secret,
    #[error("node {from} is looking for node {to} there and has found node {found}; check --node-id and --peer")]
    Node { from: u16, to: u16, found: u16 },
    #[error("it has {theirs} partitions and this node {ours}; make every data directory with the same --partitions")]
    Partitions { theirs: u16, ours: u16 },
    #[error("it belongs to another cluster ({theirs:032x}, not {ours:032x}); check --peer and --data-dir")]
    Cluster { theirs: u128, ours: u128 },
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match Failure::of(&error) {
            Some(
                Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure)
                | Error::AlertReceived(AlertDescription::AccessDenied),
            ) => Self::Secret,
            // Noise on the line says nothing of who is at its other end.
            None | Some(Error::DecryptError | Error::AlertReceived(AlertDescription::BadRecordMac)) => Self::Io(error),
            Some(_) => Self::NotAPeer,
        }
    }
}

impl Refusal {
    /// For the dialler, to whose operator the system's own words for these would tell nothing.
    pub(super) fn explain_silence(self) -> Self {
        let cause = match &self {
            Self::Io(error) if error.kind() == io::ErrorKind::WouldBlock => "it has not answered",
            Self::Io(error) if Failure::of(error).is_none() => {
                "it hung up; it is stopping, or runs a release without TLS"
            }
            _ => return self,
        };
        Self::Io(io::Error::other(cause))
    }
}

/// What a node says of itself.
pub(super) struct Identity {
    pub(super) node: NodeId,
    /// The id of the cluster that each partition belongs to, once it is known.
    pub(super) clusters: Vec<OnceLock<u128>>,
}

impl Identity {
    pub(super) fn dial(&self, mut stream: impl Read + Write, channel: Channel) -> Result<(), Refusal> {
        let ours = self.hello(channel.node.0, channel.partition.0, channel.lane as u16);
        // A listener that refuses our key has said so before this write could fail, so the read has the better reason.
        let sent = stream.write_all(ours.as_bytes());
        let theirs = read_hello(&mut stream)?;
        sent?;
        compare(&ours, &theirs, (&ours, &theirs))
    }

    pub(super) fn take(&self, mut stream: impl Read + Write) -> Result<Channel, Refusal> {
        let theirs = read_hello(&mut stream).inspect_err(|refusal| {
            if matches!(refusal, Refusal::Version(_)) {
                // The dialler gets our hello first, so that it can name the cause of a refusal too.
                let _ = stream.write_all(self.hello(0, 0, 0).as_bytes());
            }
        })?;
        let ours = self.hello(theirs.from.get(), theirs.partition.get(), theirs.lane.get());
        stream.write_all(ours.as_bytes())?;
        compare(&ours, &theirs, (&theirs, &ours))?;
        let lane = Lane::ALL.get(usize::from(theirs.lane.get())).filter(|_| theirs.partition < ours.partition_count);
        Ok(Channel {
            partition: PartitionId(theirs.partition.get()),
            node: NodeId(theirs.from.get()),
            lane: *lane.ok_or(Refusal::NotAPeer)?,
        })
    }

    fn hello(&self, to: u16, partition: u16, lane: u16) -> Hello {
        let cluster = self.clusters.get(usize::from(partition)).and_then(OnceLock::get);
        Hello {
            magic: MAGIC,
            version: PEER_PROTOCOL_VERSION.into(),
            from: self.node.0.into(),
            to: to.into(),
            partition_count: (self.clusters.len() as u16).into(),
            partition: partition.into(),
            lane: lane.into(),
            cluster: cluster.copied().unwrap_or(0).into(),
        }
    }
}

fn read_hello(stream: &mut impl Read) -> Result<Hello, Refusal> {
    let mut hello = Hello::new_zeroed();
    stream.read_exact(&mut hello.as_mut_bytes()[..PREFIX_BYTES])?;
    if hello.magic != MAGIC {
        return Err(Refusal::NotAPeer);
    }
    if hello.version != PEER_PROTOCOL_VERSION {
        return Err(Refusal::Version(hello.version.get()));
    }
    stream.read_exact(&mut hello.as_mut_bytes()[PREFIX_BYTES..])?;
    Ok(hello)
}

/// Both ends come to the same verdict, so each can log it.
fn compare(ours: &Hello, theirs: &Hello, (dialler, listener): (&Hello, &Hello)) -> Result<(), Refusal> {
    if dialler.to != listener.from || dialler.from <= listener.from {
        Err(Refusal::Node { from: dialler.from.get(), to: dialler.to.get(), found: listener.from.get() })
    } else if theirs.partition_count != ours.partition_count {
        Err(Refusal::Partitions { theirs: theirs.partition_count.get(), ours: ours.partition_count.get() })
    } else if theirs.cluster != ours.cluster && theirs.cluster != 0 && ours.cluster != 0 {
        Err(Refusal::Cluster { theirs: theirs.cluster.get(), ours: ours.cluster.get() })
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives these bytes to a reader, and keeps what is written.
    struct Script<'a>(&'a [u8], Vec<u8>);

    impl Read for Script<'_> {
        fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
            self.0.read(into)
        }
    }

    impl Write for Script<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn another_version_is_refused_by_both_ends_and_the_listener_names_its_own() {
        let identity = Identity { node: NodeId(1), clusters: vec![OnceLock::new()] };
        let (later, channel) =
            (b"TSPLPEER\x63\x00", Channel { partition: PartitionId(0), node: NodeId(2), lane: Lane::Raft });
        assert!(matches!(identity.dial(Script(later, Vec::new()), channel), Err(Refusal::Version(99))));

        let mut dialler = Script(later, Vec::new());
        assert!(matches!(identity.take(&mut dialler), Err(Refusal::Version(99))));
        assert_eq!(read_hello(&mut &dialler.1[..]).unwrap().version, PEER_PROTOCOL_VERSION);
    }
}
