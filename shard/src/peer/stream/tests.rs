//! Seeded properties of the stream: messages survive any cutting up, and no bytes can do worse than end it.

use bytes::Bytes;
use fastrand::Rng;
use tickspool_core::{ClientId, ClientRequest, Expression, PutBatch, Reply, Request, Subscription, Ticket, Usage};
use tickspool_wire::Uri;

use super::*;
use crate::peer::message::{LogEntry, NodeId, RaftKind, RaftMessage, ReplicaId, SnapshotPart, Status};

/// Gives its bytes in pieces of random length, and then ends.
struct Trickle<'a>(&'a [u8], &'a mut Rng);

impl Network for Trickle<'_> {
    type Socket = ();

    fn watch(&mut self, (): &(), _: u64) -> io::Result<()> {
        Ok(())
    }

    fn unwatch(&mut self, (): &()) {}

    fn read(&mut self, (): &(), buffer: &mut BytesMut, _: usize) -> io::Result<usize> {
        let piece = self.0.split_off(..self.1.usize(1..100).min(self.0.len())).unwrap();
        buffer.extend_from_slice(piece);
        Ok(piece.len())
    }

    fn write(&mut self, (): &(), _: &[IoSlice<'_>]) -> io::Result<usize> {
        unreachable!("it is only read")
    }
}

fn any_message(random: &mut Rng) -> PeerMessage {
    let data = Bytes::from_iter((0..random.usize(..40)).map(|_| random.u8(..)));
    let number = random.u64(..) >> random.u32(..64);
    let request = |request| PeerMessage::Request(Ticket(number), Request::Client(ClientId::default(), request));
    match random.u8(..9) {
        0 => PeerMessage::Ping,
        1 => PeerMessage::Status(Status { replica: None, is_retiring: random.bool() }),
        2 => PeerMessage::Change { node: NodeId(number as u16), is_member: random.bool() },
        3 => PeerMessage::Snapshot(Ticket(number), SnapshotPart::Slice(data)),
        4 => PeerMessage::Reply(ClientId::default(), Reply::Acked { batch: number, events: data }),
        5 => request(ClientRequest::Put(PutBatch {
            handle: 1,
            number,
            messages: data,
            first_tick: Some(number),
            producer: [7; 6],
            tells_causes: true,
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

fn encode(messages: &[PeerMessage]) -> Vec<u8> {
    let mut stream = Stream::new(());
    messages.iter().for_each(|message| stream.send(message));
    stream.output.into()
}

/// The messages before the stream ended, and why it did.
fn decode(bytes: &[u8], random: &mut Rng) -> (Vec<PeerMessage>, String) {
    let (mut stream, mut network, mut messages) = (Stream::new(()), Trickle(bytes, random), Vec::new());
    loop {
        if let Err(cause) = stream.read(&mut network, |message| messages.push(message)) {
            assert!(stream.input.capacity() <= 4 * READ_BYTES, "a length alone should reserve no memory");
            return (messages, cause.to_string());
        }
    }
}

#[test]
fn messages_arrive_whole_and_in_order_however_their_bytes_are_cut() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let bytes = encode(&Vec::from_iter((0..10).map(|_| any_message(random))));
        let (messages, cause) = decode(&bytes, random);
        assert_eq!((encode(&messages), cause.as_str()), (bytes, "the other end closed it"), "seed {seed}");
    }
}

#[test]
fn garbage_ends_the_stream_at_worst_and_spoils_no_earlier_message() {
    let mut refusals = 0;
    for seed in 0..20_000 {
        let random = &mut Rng::with_seed(seed);
        let sound = encode(&[any_message(random)]);
        let mut spoilt = encode(&[any_message(random), any_message(random)]);
        for _ in 0..random.usize(1..5) {
            let at = random.usize(..spoilt.len());
            match random.u8(..4) {
                0 => spoilt[at] ^= 1 << random.u8(..8),
                1 => spoilt[at] = random.u8(..16),
                2 => spoilt[at..].fill_with(|| random.u8(..)),
                // Where this falls on the count of a list, it claims the greatest.
                _ => drop(spoilt.splice(at..=at, [0xff; 9].into_iter().chain([1]))),
            }
        }
        let (messages, cause) = decode(&[&sound[..], &spoilt].concat(), random);
        assert_eq!(encode(&messages[..1]), sound, "seed {seed}");
        refusals += usize::from(cause.starts_with("a bad message"));
    }
    assert!(refusals > 2000, "only {refusals} seeds reached the decoder with something that it refused");
}

#[test]
fn a_length_over_the_limit_is_refused_before_its_bytes_come() {
    let (_, cause) = decode(&(MESSAGE_BYTES_MAX as u32 + 1).to_le_bytes(), &mut Rng::with_seed(0));
    assert!(cause.contains("over the limit"), "{cause}");
}
