//! The start of a connection between two nodes. Each proves that it knows the secret, without sending it.
//!
//! ```text
//! dialler  ─► hello     | "TSPLPEER" | version u16 | from u16 | to u16 | partitions u16 | partition u16 | lane u16 |
//! listener ─► hello     | cluster id u128, or 0 | nonce u128 |                                    (little-endian)
//! dialler  ─► proof     HMAC-SHA256 of "dial", and both hellos
//! listener ─► proof     HMAC-SHA256 of "take", and both hellos
//! ```

use std::io::{self, Read, Write};
use std::sync::OnceLock;

use hmac::{Hmac, Mac};
use sha2::Sha256;
use tickspool_core::PartitionId;
use zerocopy::little_endian::{U16, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use tickspool_shard::Channel;
use tickspool_shard::{Lane, NodeId, PEER_PROTOCOL_VERSION};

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
    nonce: U128,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it does not speak the peer protocol; --peer gives a port of its own, not the clients'")]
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

/// What a node shows of itself.
pub(super) struct Credentials {
    pub(super) node: NodeId,
    pub(super) secret: Vec<u8>,
    /// The id of the cluster that each partition belongs to, once it is known.
    pub(super) clusters: Vec<OnceLock<u128>>,
}

impl Credentials {
    pub(super) fn dial(&self, mut socket: impl Read + Write, channel: Channel, nonce: u128) -> Result<(), Refusal> {
        let ours = self.hello(channel.node.0, channel.partition.0, channel.lane as u16, nonce);
        socket.write_all(ours.as_bytes())?;
        let theirs = read_hello(&mut socket).map_err(explain_silence)?;
        socket.write_all(&self.proof(b"dial", &ours, &theirs).finalize().into_bytes())?;
        read_proof(&mut socket, self.proof(b"take", &ours, &theirs))?;
        compare(&ours, &theirs, (&ours, &theirs))
    }

    pub(super) fn take(&self, mut socket: impl Read + Write, nonce: u128) -> Result<Channel, Refusal> {
        let theirs = read_hello(&mut socket).inspect_err(|refusal| {
            if matches!(refusal, Refusal::Version(_)) {
                // The dialler gets our hello first, so that it can name the cause of a refusal too.
                let _ = socket.write_all(self.hello(0, 0, 0, nonce).as_bytes());
            }
        })?;
        let ours = self.hello(theirs.from.get(), theirs.partition.get(), theirs.lane.get(), nonce);
        socket.write_all(ours.as_bytes())?;
        let verdict = read_proof(&mut socket, self.proof(b"dial", &theirs, &ours));
        // A stranger gets nothing that it could test guesses against.
        let proof = if verdict.is_ok() {
            self.proof(b"take", &theirs, &ours).finalize().into_bytes()
        } else {
            Default::default()
        };
        let sent = socket.write_all(&proof);
        verdict?;
        sent?;
        compare(&ours, &theirs, (&theirs, &ours))?;
        let lane = Lane::ALL.get(usize::from(theirs.lane.get())).filter(|_| theirs.partition < ours.partition_count);
        Ok(Channel {
            partition: PartitionId(theirs.partition.get()),
            node: NodeId(theirs.from.get()),
            lane: *lane.ok_or(Refusal::NotAPeer)?,
        })
    }

    fn hello(&self, to: u16, partition: u16, lane: u16, nonce: u128) -> Hello {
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
            nonce: nonce.into(),
        }
    }

    fn proof(&self, role: &[u8; 4], dialler: &Hello, listener: &Hello) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(&self.secret).expect("HMAC takes a key of any length");
        Mac::chain_update(mac, [role, dialler.as_bytes(), listener.as_bytes()].concat())
    }
}

fn read_hello(socket: &mut impl Read) -> Result<Hello, Refusal> {
    let mut hello = Hello::new_zeroed();
    socket.read_exact(&mut hello.as_mut_bytes()[..PREFIX_BYTES])?;
    if hello.magic != MAGIC {
        return Err(Refusal::NotAPeer);
    }
    if hello.version != PEER_PROTOCOL_VERSION {
        return Err(Refusal::Version(hello.version.get()));
    }
    socket.read_exact(&mut hello.as_mut_bytes()[PREFIX_BYTES..])?;
    Ok(hello)
}

/// The system's own words for these would tell an operator nothing.
fn explain_silence(refusal: Refusal) -> Refusal {
    let cause = match &refusal {
        Refusal::Io(error) if error.kind() == io::ErrorKind::WouldBlock => "it has not answered",
        Refusal::Io(_) => "it hung up; either it is stopping, or --peer gives the clients' port in place of the peers'",
        _ => return refusal,
    };
    io::Error::other(cause).into()
}

fn read_proof(socket: &mut impl Read, expected: Hmac<Sha256>) -> Result<(), Refusal> {
    let mut proof = [0; 32];
    socket.read_exact(&mut proof)?;
    expected.verify_slice(&proof).map_err(|_| Refusal::Secret)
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
