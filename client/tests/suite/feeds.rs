//! Readers of feeds: what they ask for, where they resume, and how the broker is kept from outrunning the application.

use std::iter::from_fn;
use std::time::{Duration, SystemTime};

use tickspool_client::{
    Error, Event, FeedEvent, Position, Post, Queue, QueueOptions, Start, StatusCategory, Until, Update,
};
use tickspool_wire::control::{Body, FeedOpened, Status};
use tickspool_wire::{
    self as wire, ConfirmIter, EventType, Features, FeedFlags, FeedRequest, Format, Mark, MarkKind, Stamp,
};

use crate::mock::Session;
use crate::pair::{BROADCAST, Pair, URI, config, guid, session};

const FEED: &str = "bmq://local.feed/q";
const SNAPSHOT: FeedFlags = FeedFlags { is_snapshot: true, is_conflated: false, has_left: false };
const CONFLATED: FeedFlags = FeedFlags { is_snapshot: false, is_conflated: true, has_left: false };

/// An update, cut down to what can be compared.
#[derive(Debug, PartialEq)]
enum Seen {
    Message(u64),
    Event(FeedEvent),
}

fn at(sequence: u64) -> Position {
    Position { epoch: 7, sequence }
}

fn opened_after(sequence: u64, end: u64) -> Session {
    session(|broker| broker.feed = FeedOpened { after: Some(at(sequence).into()), end })
}

fn from(start: Start) -> QueueOptions {
    QueueOptions::reader().start(start)
}

impl Pair {
    fn push_flagged(&mut self, sequence: u64, feed: FeedFlags, payload: &[u8]) {
        self.broker.push(0, guid(1), Format::PLAIN, payload, Stamp { epoch: 7, sequence, feed, ..Stamp::default() });
    }

    fn push_next(&mut self, sequence: u64) {
        self.push_flagged(sequence, FeedFlags::default(), b"x");
    }

    fn mark(&mut self, kind: MarkKind, sequence: u64) {
        self.broker.output.mark(&Mark { queue_id: 0, sub_id: 0, kind, position: at(sequence) });
    }

    fn updates(&mut self) -> Vec<Seen> {
        self.run();
        let seen = |update| match update {
            Update::Message(message) => Seen::Message(message.position().unwrap().sequence),
            Update::Event(_, event) => Seen::Event(event),
        };
        from_fn(|| self.client.next_update()).map(Result::unwrap).map(seen).collect()
    }

    /// What the open on the present connection asked of the feed.
    fn asked(&self) -> Option<FeedRequest> {
        let Body::OpenQueue(open) = &self.broker.requests[0] else { panic!("the first request is no open") };
        open.handle_parameters.feed.as_ref().map(Into::into)
    }

    /// Moves to a new connection, and returns the position that the client resumes after.
    fn resume(&mut self) -> Option<Position> {
        self.run();
        self.cut();
        self.restart(opened_after(999, 999));
        self.asked()?.resumes_after
    }

    /// The window of each configure request on the present connection.
    fn windows(&mut self) -> Vec<i64> {
        self.run();
        let window = |request: &Body| {
            let Body::ConfigureStream(configure) = request else { return None };
            Some(configure.stream_parameters.subscriptions[0].consumers[0].max_unconfirmed_messages)
        };
        self.broker.requests.iter().filter_map(window).collect()
    }

    fn echoes(&mut self) -> Vec<u64> {
        let confirms = self.bodies(EventType::Confirm).into_iter().flat_map(|body| ConfirmIter::new(body).unwrap());
        confirms.map(|confirm| confirm.position.unwrap().sequence).collect()
    }
}

#[test]
fn events_come_in_order_with_the_messages_and_catching_up_is_told_once() {
    let mut pair = Pair::new();
    pair.open(FEED, from(Start::LastValues));
    pair.mark(MarkKind::SnapshotBegin, 0);
    pair.push_flagged(3, SNAPSHOT, b"x");
    pair.mark(MarkKind::SnapshotEnd, 5);
    pair.mark(MarkKind::CaughtUp, 5);
    pair.push_next(6);
    pair.mark(MarkKind::Progress, 8);
    pair.mark(MarkKind::CaughtUp, 8);
    pair.mark(MarkKind::Rewound, 4);
    let expected = [
        Seen::Event(FeedEvent::SnapshotBegin),
        Seen::Message(3),
        Seen::Event(FeedEvent::SnapshotEnd(at(5))),
        Seen::Event(FeedEvent::CaughtUp),
        Seen::Message(6),
        Seen::Event(FeedEvent::Rewound(at(4))),
    ];
    assert_eq!(pair.updates(), expected);
}

#[test]
fn a_reader_resumes_after_the_last_thing_that_was_in_sequence_and_keeps_what_it_had_not_taken() {
    let mut pair = Pair::with(config(), opened_after(10, 50));
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(2);
    pair.open(URI, from(Start::Time(time)).until(Until::Now));
    let request = FeedRequest { start: wire::Start::Time(2_000_000_000), ..FeedRequest::default() };
    assert_eq!(pair.asked(), Some(FeedRequest { until: Some(wire::Until::Now), ..request }));

    assert_eq!(pair.resume(), Some(at(10)));
    let until = Some(wire::Until::Sequence(50));
    assert_eq!(pair.asked(), Some(FeedRequest { until, resumes_after: Some(at(10)), ..request }));
    assert_eq!(pair.resume(), Some(at(10)), "only a message or a mark moves a reader that has resumed");

    pair.push_next(11);
    pair.push_flagged(30, CONFLATED, b"x");
    pair.mark(MarkKind::Echo, 77);
    assert_eq!((pair.resume(), pair.asked().unwrap().newest_conflated), (Some(at(11)), Some(at(30))));
    pair.mark(MarkKind::Progress, 31);
    assert_eq!((pair.resume(), pair.asked().unwrap().newest_conflated), (Some(at(31)), None));
    assert_eq!(pair.updates(), [Seen::Message(11), Seen::Message(30)]);
    assert!(pair.echoes().is_empty(), "an echo belongs to its connection");
}

#[test]
fn a_snapshot_that_is_cut_off_is_asked_for_again() {
    let mut pair = Pair::new();
    pair.open(FEED, from(Start::LastValues));
    pair.mark(MarkKind::SnapshotBegin, 0);
    pair.mark(MarkKind::SnapshotEnd, 5);
    assert_eq!(pair.resume(), Some(at(5)));
    pair.mark(MarkKind::SnapshotBegin, 5);
    pair.push_flagged(3, SNAPSHOT, b"x");
    assert_eq!(pair.resume(), None);
    assert_eq!(pair.asked().unwrap().start, wire::Start::LastValues);
}

#[test]
fn a_plain_listener_resumes_only_in_a_stored_queue() {
    for (uri, expected) in [(FEED, Some(at(11))), (BROADCAST, None)] {
        let mut pair = Pair::with(config(), opened_after(10, 10));
        pair.open(uri, QueueOptions::reader());
        assert_eq!(pair.asked(), None);
        pair.push_next(11);
        assert_eq!(pair.resume(), expected);
    }
}

#[test]
fn a_program_that_takes_only_messages_still_hears_of_a_loss_and_of_the_end() {
    let mut pair = Pair::new();
    let queue = pair.open(URI, from(Start::Oldest).until(Until::Sequence(10)));
    pair.mark(MarkKind::Lost { first: 3 }, 9);
    pair.push_next(10);
    pair.mark(MarkKind::End, 10);
    pair.push_next(11);
    pair.mark(MarkKind::End, 11);
    let [message] = &pair.messages()[..] else { panic!("something came after the end") };
    assert_eq!((message.lost(), pair.client.stats(queue).unwrap().total.lost), (7, 7));
    assert_eq!(pair.events(), [Event::Gap { queue, lost: 7 }, Event::Feed(queue, FeedEvent::End)]);

    assert_eq!((pair.client.confirm(message), pair.client.reject(message)), (Ok(()), Ok(())));
    assert!(pair.bodies(EventType::Confirm).is_empty() && pair.bodies(EventType::Reject).is_empty());
}

#[test]
fn an_echo_is_sent_once_the_application_has_taken_all_before_it() {
    let mut pair = Pair::new();
    pair.open(BROADCAST, QueueOptions::reader().conflate());
    pair.mark(MarkKind::Echo, 100);
    for (sequence, token) in [(1, 200), (2, 300)] {
        pair.push_next(sequence);
        pair.mark(MarkKind::Echo, token);
    }
    assert_eq!(pair.echoes(), [100]);
    pair.client.next_message().unwrap().unwrap();
    assert_eq!(pair.echoes(), [100, 200]);
    pair.client.next_update().unwrap().unwrap();
    assert_eq!(pair.echoes(), [100, 200, 300]);
}

/// A replaying reader with three messages waiting, which is more than it may have.
fn overfull() -> (Pair, Queue) {
    let mut pair = Pair::with(config().broadcast_bytes_max(10_000), Session::default());
    let queue = pair.open(FEED, from(Start::Oldest));
    (1..=3).for_each(|sequence| pair.push_flagged(sequence, FeedFlags::default(), &[0; 4000]));
    assert_eq!(pair.windows(), [1000, 0]);
    (pair, queue)
}

#[test]
fn a_feed_is_paused_until_half_of_what_waits_is_taken_and_nothing_is_dropped() {
    let (mut pair, _) = overfull();
    pair.client.next_message().unwrap().unwrap();
    assert_eq!(pair.windows(), [1000, 0]);
    assert_eq!((pair.resume(), pair.windows()), (Some(at(3)), vec![0]));
    assert_eq!(pair.updates(), [Seen::Message(2), Seen::Message(3)]);
    assert_eq!(pair.windows(), [0, 1000]);
}

#[test]
fn closing_the_queue_whose_messages_wait_lets_other_feeds_go_on() {
    let (mut pair, queue) = overfull();
    pair.open("bmq://local.feed/other", from(Start::Oldest));
    assert_eq!(pair.windows(), [1000, 0, 0]);
    pair.client.close_queue(pair.now, queue).unwrap();
    pair.run();
    let is_resumed = |request: &Body| {
        matches!(request, Body::ConfigureStream(it) if it.queue_id == 1
            && it.stream_parameters.subscriptions[0].consumers[0].max_unconfirmed_messages > 0)
    };
    assert!(pair.broker.requests.iter().any(is_resumed));
}

#[test]
fn a_conflating_listener_that_would_miss_messages_in_a_pause_is_not_paused() {
    let (mut pair, _) = overfull();
    pair.open(BROADCAST, QueueOptions::reader().conflate());
    assert_eq!(pair.windows(), [1000, 0, 1000]);
}

#[test]
fn a_feed_that_does_not_pause_is_cut_off_and_resumed_with_no_gap() {
    let (mut pair, _) = overfull();
    let payload = vec![0; 1 << 20];
    for sequence in 4..100 {
        pair.push_flagged(sequence, FeedFlags::default(), &payload);
    }
    pair.client.handle_input(pair.now, &pair.broker.output.take());
    assert!(!pair.client.is_connected());
    pair.restart(Session::default());
    let last = pair.asked().unwrap().resumes_after.unwrap().sequence;
    assert_eq!((last, pair.updates()), (67, (1..=last).map(Seen::Message).collect()));
}

#[test]
fn a_start_that_cannot_be_served_is_a_typed_error() {
    let refusal = |code| {
        let status = Status::new(StatusCategory::Refused, code, "the oldest is 5");
        let mut pair = Pair::with(config(), session(|broker| broker.refusal = Some(status)));
        pair.client.open(pair.now, FEED, from(Start::After(at(1)))).unwrap();
        pair.completion().unwrap_err()
    };
    assert!(matches!(refusal(Status::NOT_KEPT), Error::NotKept { message, .. } if message == "the oldest is 5"));
    assert!(matches!(refusal(Status::UNKNOWN_POSITION), Error::UnknownPosition { .. }));

    let mut pair = Pair::with(config(), session(|it| it.features = Some(Features { feed: false, ..Features::ALL })));
    pair.client.open(pair.now, FEED, QueueOptions::reader().conflate()).unwrap();
    assert_eq!(pair.completion(), Err(Error::Unsupported("FEED")));
    for options in [QueueOptions::writer().conflate(), from(Start::Oldest).exclusive(), from(Start::Sequence(0))] {
        assert!(matches!(pair.client.open(pair.now, FEED, options), Err(Error::Invalid(_))));
    }
}

#[test]
fn a_post_to_a_stored_broadcast_queue_may_have_a_key_and_is_sent_again() {
    let mut pair = Pair::with(config(), session(|broker| broker.holds_acks = true));
    let queue = pair.open(FEED, QueueOptions::writer());
    pair.client.post(queue, Post::new("x").key("trade 1")).unwrap();
    pair.resume();
    assert_eq!(pair.puts().len(), 1);
    assert!(pair.acks()[0].is_success());
}

#[test]
fn a_delete_is_an_ordinary_message_with_one_more_property() {
    let mut pair = Pair::new();
    let queue = pair.open(FEED, QueueOptions::read_write());
    let symbol = [("sym", "BP.L".into())];
    for post in [Post::new("x").properties(&symbol), Post::new("x").properties(&symbol).delete()] {
        pair.client.post(queue, post).unwrap();
    }
    let seen: Vec<_> = pair.messages().iter().map(|it| (it.is_delete(), it.properties().iter().count())).collect();
    assert_eq!(seen, [(false, 1), (true, 2)]);
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn the_async_client_gives_events_in_order_and_then_says_that_the_feed_has_ended() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        Session::default().serve(listener.accept().unwrap().0, |broker| {
            if broker.events.drain(..).any(|(event_type, _)| event_type == EventType::Put) {
                broker.output.mark(&Mark { queue_id: 0, sub_id: 0, kind: MarkKind::End, position: at(1) });
            }
            true
        });
    });
    let mut client = tickspool_client::AsyncClient::connect(address).await.unwrap();
    let queue = client.open(FEED, QueueOptions::read_write().until(Until::Sequence(1))).await.unwrap();
    client.send(queue, "x").await.unwrap();
    assert!(matches!(client.receive_update().await, Ok(Update::Message(_))));
    assert!(matches!(client.receive_update().await, Ok(Update::Event(_, FeedEvent::End))));
    assert_eq!(client.receive_update().await.unwrap_err(), Error::Ended);
}
