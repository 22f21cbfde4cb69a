//! The transports from a shard's partitions to their other replicas: rings within a process, and sockets between nodes.
//!
//! Nothing above this module knows which. Either gives messages in order and without gaps until it reports a loss.

mod frame;
pub(crate) mod message;
mod stream;

use std::collections::{BTreeMap, VecDeque};
use std::io;

use tickspool_core::PartitionId;

use self::message::{Lane, NodeId, PeerMessage};
pub use self::stream::echo_peer_messages;
use self::stream::{Stream, StreamError, StreamEvent};
use crate::link::Link;
use crate::network::Network;

/// Streams are checked for silence this often.
const CHECK_NANOS: u64 = 500_000_000;
/// Beyond these, a peer that is not keeping up misses Raft's messages. Clients' are bounded by their credits.
const UNSENT_BYTES_MAX: usize = 16 << 20;
const OVERFLOW_MAX: usize = 1024;

/// One end of a ring between two replicas in one process.
pub(crate) type PeerRing = Link<PeerMessage, PeerMessage>;

/// Identifies one of a member's connections to its peers.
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
    Message(PartitionId, NodeId, Incoming),
    /// What was on its way may be lost. The reason is `None` if there is no connection for the node to make again.
    Closed(Channel, Option<io::Error>),
}

/// What a partition hears from one peer, or about its connections to that peer.
pub(crate) enum Incoming {
    Message(PeerMessage),
    /// A large message is still arriving on this lane. Its sender is alive, though its heartbeats wait behind it.
    Arriving(Lane),
    /// A frame failed its checksum and was dropped unread. The end of its connection is reported next.
    BadFrame,
    /// A connection has ended for this reason and has to be made again, but no open lane has lost anything.
    Disconnected(Lane, String),
}

pub(crate) struct Peers<Socket> {
    rings: BTreeMap<(PartitionId, NodeId), PeerRing>,
    streams: BTreeMap<Channel, Stream<Socket>>,
    events: VecDeque<PeerEvent>,
    check_due: u64,
    /// The lanes for clients have said goodbye, and close after their next write.
    is_leaving: bool,
}

impl<Socket> Peers<Socket> {
    pub(crate) fn new(rings: BTreeMap<(PartitionId, NodeId), PeerRing>) -> Self {
        let channels =
            rings.keys().flat_map(|&(partition, node)| Lane::ALL.map(|lane| Channel { partition, node, lane }));
        let events = channels.map(PeerEvent::Opened).collect();
        Self { events, rings, streams: BTreeMap::new(), check_due: 0, is_leaving: false }
    }

    pub(crate) fn add(&mut self, channel: Channel, token: u64, socket: Socket) {
        // Raft repeats whatever it loses, so its lane need not keep what it has sent.
        let is_resumable = channel.lane != Lane::Raft;
        self.streams.entry(channel).or_insert_with(|| Stream::new(is_resumable)).connect(token, socket);
    }

    pub(crate) fn close_client_lanes(&mut self) {
        if !std::mem::replace(&mut self.is_leaving, true) {
            let lanes = self.streams.iter_mut().filter(|(channel, _)| channel.lane == Lane::Clients);
            lanes.for_each(|(_, stream)| stream.say_goodbye());
        }
    }

    pub(crate) fn socket_ready(&mut self, token: u64, is_readable: bool, is_writable: bool, has_hung_up: bool) {
        self.streams.values_mut().for_each(|stream| stream.socket_ready(token, is_readable, is_writable, has_hung_up));
    }

    /// Whether there is no link, and no news of one. A lone broker's turn then spends nothing here.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.rings.is_empty() && self.streams.is_empty() && self.events.is_empty()
    }

    /// Takes in what has arrived, a bounded amount from each peer.
    pub(crate) fn receive(&mut self, network: &mut impl Network<Socket = Socket>, now: u64) {
        for (&(partition, node), ring) in &mut self.rings {
            let arrived = (0..ring.inbound_len()).map_while(|_| ring.receive());
            self.events.extend(arrived.map(|message| PeerEvent::Message(partition, node, Incoming::Message(message))));
        }
        let is_check = now >= self.check_due;
        if is_check {
            self.check_due = now + CHECK_NANOS;
        }
        self.each_stream(|channel, stream, events| {
            stream.read(network, |event| match event {
                StreamEvent::Began { replaces_open } => {
                    events.extend(replaces_open.then_some(PeerEvent::Closed(channel, None)));
                    events.push_back(PeerEvent::Opened(channel));
                }
                StreamEvent::Message(message) => events.push_back(channel.event(Incoming::Message(message))),
                StreamEvent::Arriving => events.push_back(channel.event(Incoming::Arriving(channel.lane))),
            })?;
            if is_check { stream.check() } else { Ok(()) }
        });
    }

    pub(crate) fn poll_event(&mut self) -> Option<PeerEvent> {
        self.events.pop_front()
    }

    /// Without a connection to the peer, the message is dropped. The partition has been told of the loss, or is about to be.
    pub(crate) fn send(&mut self, partition: PartitionId, node: NodeId, message: PeerMessage) {
        if let Some(ring) = self.rings.get_mut(&(partition, node)) {
            if !(message.may_be_dropped() && ring.overflow_len() >= OVERFLOW_MAX) {
                ring.send(message);
            }
        } else if let Some(stream) = self.streams.get_mut(&Channel { partition, node, lane: message.lane() })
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
        if self.is_leaving {
            self.streams.retain(|channel, _| channel.lane != Lane::Clients);
        }
    }

    pub(crate) fn deadline(&self) -> Option<u64> {
        if !self.events.is_empty() || self.streams.values().any(Stream::has_work) {
            return Some(0);
        }
        (!self.streams.is_empty()).then_some(self.check_due)
    }

    pub(crate) fn has_mail(&self) -> bool {
        !self.rings.is_empty() && self.rings.values().any(|ring| ring.inbound_len() > 0)
    }

    pub(crate) fn has_overflow(&self) -> bool {
        self.rings.values().any(|ring| ring.overflow_len() > 0)
    }

    /// Closes each connection for which `work` fails, and with it each stream that cannot be resumed.
    fn each_stream(
        &mut self,
        mut work: impl FnMut(Channel, &mut Stream<Socket>, &mut VecDeque<PeerEvent>) -> Result<(), StreamError>,
    ) {
        let (events, mut has_lost_any) = (&mut self.events, false);
        self.streams.retain(|&channel, stream| {
            let Err(error) = work(channel, stream, events) else { return true };
            has_lost_any = true;
            events.extend(matches!(error, StreamError::Altered).then(|| channel.event(Incoming::BadFrame)));
            let (was_connected, survives) = (stream.is_connected(), stream.survives(&error));
            events.push_back(if stream.is_open() && !survives {
                PeerEvent::Closed(channel, was_connected.then(|| io::Error::other(error)))
            } else {
                channel.event(Incoming::Disconnected(channel.lane, error.to_string()))
            });
            survives
        });
        if has_lost_any {
            self.give_up_on_the_gone();
        }
    }

    /// A node that has lost every connection at once has most likely died, and its consumers' messages should move on
    /// without waiting for it to resume.
    fn give_up_on_the_gone(&mut self) {
        let is_gone = |channel: &Channel| {
            let mut lanes = Lane::ALL.iter().filter_map(|&lane| self.streams.get(&Channel { lane, ..*channel }));
            !lanes.any(Stream::is_connected)
        };
        for channel in Vec::from_iter(self.streams.keys().copied().filter(is_gone)) {
            self.streams.remove(&channel);
            self.events.push_back(PeerEvent::Closed(channel, None));
        }
    }
}

impl Channel {
    fn event(self, incoming: Incoming) -> PeerEvent {
        PeerEvent::Message(self.partition, self.node, incoming)
    }
}
