//! Seeded properties of the stream: messages survive any cutting up and any altered bytes, and garbage only ends it.

use bytes::Bytes;
use fastrand::Rng;
use tickspool_core::{
    ClientId, ClientRequest, Expression, Generation, PutBatch, Refusals, Reply, Request, Subscription, Usage,
};
use tickspool_wire::{AckCause, Uri};

use super::*;
use crate::peer::message::{LogEntry, NodeId, RaftKind, RaftMessage, ReplicaId, SnapshotPart};

/// Two sockets, 0 and 1, that are joined. Bytes are read and written in pieces of random length.
struct Wire {
    /// What each socket has yet to read.
    unread: [Vec<u8>; 2],
    random: Rng,
}

impl Network for Wire {
    type Socket = usize;

    fn watch(&mut self, _: &mut usize, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn unwatch(&mut self, _: &usize) {}

    fn read(&mut self, &mut socket: &mut usize, buffer: &mut BytesMut, _: usize) -> io::Result<usize> {
        let count = self.random.usize(1..100).min(self.unread[socket].len());
        buffer.extend(self.unread[socket].drain(..count));
        if count == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(count) }
    }

    fn write(&mut self, &mut socket: &mut usize, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let (count, before) = (self.random.usize(1..200), self.unread[1 - socket].len());
        self.unread[1 - socket].extend(slices.iter().flat_map(|slice| slice.iter()).take(count));
        Ok(self.unread[1 - socket].len() - before)
    }
}

/// Both ends of a resumable stream, and what each has received.
struct Pair {
    wire: Wire,
    ends: [Stream<usize>; 2],
    received: [Vec<String>; 2],
    beginnings: usize,
}

impl Pair {
    fn new(seed: u64) -> Self {
        let wire = Wire { unread: Default::default(), random: Rng::with_seed(seed) };
        let ends = [Stream::new(true), Stream::new(true)];
        let mut pair = Self { wire, ends, received: Default::default(), beginnings: 0 };
        pair.reconnect();
        pair.settle().unwrap();
        pair
    }

    fn reconnect(&mut self) {
        self.wire.unread = Default::default();
        self.ends.iter_mut().enumerate().for_each(|(socket, end)| end.connect(0, socket));
    }

    fn step(&mut self, side: usize) -> Result<(), StreamError> {
        let end = &mut self.ends[side];
        end.socket_ready(0, true, true, false);
        end.write(&mut self.wire)?;
        end.read(&mut self.wire, |event| match event {
            StreamEvent::Message(message) => self.received[side].push(format!("{message:?}")),
            StreamEvent::Began { .. } => self.beginnings += 1,
            StreamEvent::Arriving => {}
        })
    }

    fn settle(&mut self) -> Result<(), StreamError> {
        let is_busy = |end: &Stream<usize>| end.unsent_bytes() > 0 || end.connection.as_ref().unwrap().awaits_greeting;
        while self.ends.iter().any(is_busy) || self.wire.unread.iter().any(|bytes| !bytes.is_empty()) {
            self.step(0).and_then(|()| self.step(1))?;
        }
        Ok(())
    }
}

fn any_message(random: &mut Rng) -> PeerMessage {
    let data = Bytes::from_iter((0..random.usize(..40)).map(|_| random.u8(..)));
    let number = random.u64(..) >> random.u32(..64);
    let request = |request| PeerMessage::Request(Generation(number), Request::Client(ClientId::default(), request));
    match random.u8(..9) {
        0 => PeerMessage::Keepalive { silent_ticks: number },
        1 => PeerMessage::Receiving { term: number },
        2 => PeerMessage::Change { node: NodeId(number as u16), is_member: random.bool() },
        3 => PeerMessage::Snapshot(Generation(number), SnapshotPart::Slice(data)),
        4 => PeerMessage::Reply(
            ClientId::default(),
            Reply::Acked { batch: number, refusals: Refusals::all(AckCause::QueueBytes(number)) },
        ),
        5 => request(ClientRequest::Put(PutBatch {
            handle: 1,
            number,
            messages: data,
            first_tick: Some(number),
            producer: [7; 6],
        })),
        6 => request(ClientRequest::Resolve { handle: 1, uri: Uri::parse("bmq://domain/queue?id=a").unwrap().into() }),
        7 => {
            let expression = Expression::compile("qty >= 1000 && (sym == \"VOD.L\" || !urgent)").unwrap();
            let subscriptions = vec![Subscription { id: 1, expression, priority: -1, window: Usage::default() }];
            request(ClientRequest::Configure { handle: 1, sub_id: 2, subscriptions })
        }
        _ => PeerMessage::Raft(RaftMessage {
            kind: RaftKind::Append,
            from: ReplicaId(number),
            to: ReplicaId(!number),
            term: 3,
            log_term: 2,
            log_checksum: Some(number as u32),
            index: number,
            commit: number / 2,
            commit_term: 2,
            reject: false,
            reject_hint: 0,
            context: Bytes::new(),
            entries: vec![LogEntry { term: 3, kind: 0, version: 1, time: number, data }; random.usize(..3)],
        }),
    }
}

#[test]
fn every_message_arrives_once_and_in_order_however_its_bytes_are_cut_altered_or_lost() {
    let mut breaks = 0;
    for seed in 0..300 {
        let (mut pair, random) = (Pair::new(seed), &mut Rng::with_seed(!seed));
        let mut sent: [Vec<String>; 2] = Default::default();
        for _ in 0..200 {
            let side = random.usize(..2);
            let unread = &mut pair.wire.unread[side];
            match (random.u8(..40), random.usize(..unread.len().max(1))) {
                (0, at) if at < unread.len() => unread[at] ^= 1 << random.u8(..8),
                (1, at) if at < unread.len() => drop(unread.remove(at)),
                (2, _) => pair.ends[side].report_received(),
                (3..12, _) => {
                    let message = any_message(random);
                    pair.ends[side].send(&message);
                    sent[1 - side].push(format!("{message:?}"));
                }
                _ => {}
            }
            if let Err(error) = pair.step(side) {
                assert!(pair.ends[side].survives(&error), "seed {seed}: {error}");
                pair.reconnect();
                breaks += 1;
            }
        }
        pair.reconnect();
        pair.settle().unwrap();
        assert_eq!((pair.received, pair.beginnings), (sent, 2), "seed {seed}");
    }
    assert!(breaks > 300, "only {breaks} connections broke");
}

#[test]
fn any_flipped_bit_is_noticed_without_waiting_for_more_bytes() {
    let mut frame = BytesMut::new();
    frame::write(&Frame::Message(any_message(&mut Rng::with_seed(1))), 0, &mut frame);
    for bit in 0..frame.len() * 8 {
        let mut flipped = frame.to_vec();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(matches!(frame::parse(&flipped, 0), Parsed::Altered), "bit {bit}");
    }
}

#[test]
fn an_end_that_has_started_afresh_makes_the_other_begin_a_new_stream() {
    let mut pair = Pair::new(0);
    pair.ends[0].send(&PeerMessage::BeginGeneration(Generation(1)));
    pair.ends[1] = Stream::new(true);
    pair.reconnect();
    pair.settle().unwrap();
    assert_eq!((pair.beginnings, pair.received[1].len()), (4, 0));
}

#[test]
fn what_the_other_end_has_received_is_not_kept() {
    let mut pair = Pair::new(0);
    for _ in 0..300 {
        pair.ends[0].send(&PeerMessage::Snapshot(Generation(1), SnapshotPart::Slice(vec![0; 1000].into())));
        pair.settle().unwrap();
        assert!(pair.ends[0].output.len() as u64 <= UNREPORTED_BYTES_MAX);
    }
}

#[test]
fn garbage_with_sound_checksums_ends_the_stream_at_worst() {
    let mut refusals = 0;
    for seed in 0..20_000 {
        let (mut pair, random) = (Pair::new(seed), &mut Rng::with_seed(!seed));
        let mut body = postcard::to_stdvec(&Frame::Message(any_message(random))).unwrap();
        for _ in 0..random.usize(1..5) {
            let at = random.usize(..body.len());
            match random.u8(..4) {
                0 => body[at] ^= 1 << random.u8(..8),
                1 => body[at] = random.u8(..16),
                2 => body[at..].fill_with(|| random.u8(..)),
                // Where this falls on the count of a list, it claims the greatest.
                _ => drop(body.splice(at..=at, [0xff; 9].into_iter().chain([1]))),
            }
        }
        pair.wire.unread[0] = [&frame::header_for(&body, pair.ends[0].received)[..], &body].concat();
        if let Err(error) = pair.settle() {
            assert!(!pair.ends[0].survives(&error), "seed {seed}: sending it again would not help: {error}");
            refusals += 1;
        }
    }
    assert!(refusals > 2000, "only {refusals} seeds reached the decoder with something that it refused");
}
