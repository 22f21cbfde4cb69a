//! The ways from a shard's partitions to their other replicas: rings within a process, and sockets between nodes.
//!
//! Nothing above this module knows which. Either gives messages in order and without gaps until it reports a loss.

pub(crate) mod message;
mod stream;

use std::collections::{BTreeMap, VecDeque};
use std::io;

use tickspool_core::PartitionId;

use self::message::{Lane, NodeId, PeerMessage};
use self::stream::Stream;
pub use self::stream::echo_peer_messages;
use crate::connection::Network;
use crate::link::Link;

/// Connections are checked this often, and closed after this many checks without a byte.
const CHECK_NANOS: u64 = 500_000_000;
const SILENT_CHECKS_MAX: u8 = 6;
/// Beyond these, a peer that is not keeping up misses Raft's messages. Clients' are bounded by their credits.
const UNSENT_BYTES_MAX: usize = 16 << 20;
const OVERFLOW_MAX: usize = 1024;

/// One end of a ring between two replicas in one process.
pub(crate) type PeerRing = Link<PeerMessage, PeerMessage>;

/// One connection's place among a member's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Channel {
    /// The partition that it serves.
    pub partition: PartitionId,
    /// The node at its other end.
    pub node: NodeId,
    /// What it carries.
    pub lane: Lane,
}

pub(crate) enum PeerEvent {
    Opened(Channel),
    Message(PartitionId, NodeId, PeerMessage),
    /// What was on its way may be lost. The reason is `None` if a new connection has taken its place.
    Closed(Channel, Option<io::Error>),
}

pub(crate) struct Peers<Socket> {
    rings: BTreeMap<(PartitionId, NodeId), PeerRing>,
    /// Each with its socket's token.
    streams: BTreeMap<Channel, (u64, Stream<Socket>)>,
    events: VecDeque<PeerEvent>,
    check_due: u64,
}

impl<Socket> Peers<Socket> {
    pub(crate) fn new(rings: BTreeMap<(PartitionId, NodeId), PeerRing>) -> Self {
        let channels =
            rings.keys().flat_map(|&(partition, node)| Lane::ALL.map(|lane| Channel { partition, node, lane }));
        Self { events: channels.map(PeerEvent::Opened).collect(), rings, streams: BTreeMap::new(), check_due: 0 }
    }

    pub(crate) fn add(&mut self, channel: Channel, token: u64, socket: Socket) {
        if self.streams.insert(channel, (token, Stream::new(socket))).is_some() {
            self.events.push_back(PeerEvent::Closed(channel, None));
        }
        self.events.push_back(PeerEvent::Opened(channel));
    }

    pub(crate) fn close_client_lanes(&mut self) {
        self.streams.retain(|channel, _| channel.lane != Lane::Clients);
    }

    pub(crate) fn socket_ready(&mut self, token: u64, is_readable: bool, is_writable: bool, has_hung_up: bool) {
        if let Some((_, stream)) = self.streams.values_mut().find(|(known, _)| *known == token) {
            stream.is_readable |= is_readable || has_hung_up;
            stream.is_writable |= is_writable || has_hung_up;
            stream.has_hung_up |= has_hung_up;
        }
    }

    /// Takes in what has arrived, a bounded amount from each peer.
    pub(crate) fn receive(&mut self, network: &mut impl Network<Socket = Socket>, now: u64) {
        for (&(partition, node), ring) in &mut self.rings {
            let arrived = (0..ring.inbound_len()).map_while(|_| ring.receive());
            self.events.extend(arrived.map(|message| PeerEvent::Message(partition, node, message)));
        }
        let is_check = now >= self.check_due;
        if is_check {
            self.check_due = now + CHECK_NANOS;
        }
        self.each_stream(|channel, stream, events| {
            if stream.is_readable {
                stream.read(network, |message| {
                    events.push_back(PeerEvent::Message(channel.partition, channel.node, message))
                })?;
            }
            if is_check {
                // Checks are counted rather than timed, so that a pause of our own is not held against the peer.
                stream.silent_checks += 1;
                if stream.silent_checks > SILENT_CHECKS_MAX {
                    return Err(io::Error::other("nothing has come over it for 3 s"));
                }
                stream.send(&PeerMessage::Ping);
            }
            Ok(())
        });
    }

    pub(crate) fn poll_event(&mut self) -> Option<PeerEvent> {
        self.events.pop_front()
    }

    /// Without a way to the peer, the message is dropped. Its sender has heard of that, or is about to.
    pub(crate) fn send(&mut self, partition: PartitionId, node: NodeId, message: PeerMessage) {
        if let Some(ring) = self.rings.get_mut(&(partition, node)) {
            if !(message.may_be_dropped() && ring.overflow_len() >= OVERFLOW_MAX) {
                ring.send(message);
            }
        } else if let Some((_, stream)) = self.streams.get_mut(&Channel { partition, node, lane: message.lane() })
            && !(message.may_be_dropped() && stream.unsent_bytes() >= UNSENT_BYTES_MAX)
        {
            stream.send(&message);
        }
    }

    /// Writes what it can, and calls `wake` for each replica whose ring has been sent something.
    pub(crate) fn flush(
        &mut self,
        network: &mut impl Network<Socket = Socket>,
        mut wake: impl FnMut(NodeId, PartitionId),
    ) {
        for (&(partition, node), ring) in &mut self.rings {
            if ring.flush() {
                wake(node, partition);
            }
        }
        self.each_stream(|_, stream, _| stream.write(network));
    }

    pub(crate) fn deadline(&self) -> Option<u64> {
        let can_go_on =
            |stream: &Stream<Socket>| stream.is_readable || (stream.is_writable && stream.unsent_bytes() > 0);
        if !self.events.is_empty() || self.streams.values().any(|(_, stream)| can_go_on(stream)) {
            return Some(0);
        }
        (!self.streams.is_empty()).then_some(self.check_due)
    }

    pub(crate) fn has_mail(&self) -> bool {
        self.rings.values().any(|ring| ring.inbound_len() > 0)
    }

    pub(crate) fn has_overflow(&self) -> bool {
        self.rings.values().any(|ring| ring.overflow_len() > 0)
    }

    /// Closes each stream for which `work` fails.
    fn each_stream(
        &mut self,
        mut work: impl FnMut(Channel, &mut Stream<Socket>, &mut VecDeque<PeerEvent>) -> io::Result<()>,
    ) {
        self.streams.retain(|&channel, (_, stream)| {
            let outcome = work(channel, stream, &mut self.events);
            outcome.map_err(|cause| self.events.push_back(PeerEvent::Closed(channel, Some(cause)))).is_ok()
        });
    }
}
