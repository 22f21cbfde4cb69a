//! Opening, configuring and closing queues, and stopping.

use tickspool_client::*;
use tickspool_wire::control::{Body, Status};
use tickspool_wire::{Features, Format, Stamp};

use crate::pair::{Pair, URI, config, guid, seconds, session};

fn refusal() -> Option<Status> {
    Some(Status::new(StatusCategory::InvalidArgument, -1, "at byte 3"))
}

#[test]
fn a_senseless_open_is_refused_locally() {
    let mut pair = Pair::new();
    pair.open(URI, QueueOptions::reader());
    let mut open = |uri: &str, options| pair.client.open(pair.now, uri, options).unwrap_err();
    assert!(matches!(open("bmq://d", QueueOptions::reader()), Error::BadUri(_)));
    assert!(matches!(open(URI, QueueOptions::read_write()), Error::AlreadyOpen(_)));
    for (uri, options) in [
        ("bmq://d/q?id=a", QueueOptions::writer()),
        ("bmq://d/q", QueueOptions::writer().subscribe(Subscription::all())),
        ("bmq://d/q", QueueOptions::reader().subscribe(Subscription::all().priority(1 << 30))),
        ("bmq://d/q", QueueOptions::reader().subscribe(Subscription::matching(" "))),
    ] {
        assert!(matches!(open(uri, options), Error::Invalid(_)));
    }
}

#[test]
fn an_open_whose_subscription_is_refused_is_undone() {
    let mut pair = Pair::new();
    let queue =
        pair.client.open(pair.now, URI, QueueOptions::reader().subscribe(Subscription::matching("a ="))).unwrap();
    pair.broker.handle(&pair.client.poll_output(pair.now).unwrap());
    pair.broker.refusal = refusal();
    assert!(pair.completion().unwrap_err().to_string().contains("at byte 3"));
    assert!(matches!(pair.broker.requests.last(), Some(Body::CloseQueue(close)) if close.is_final));
    assert_eq!((pair.events(), pair.client.uri(queue)), (vec![], None));
}

#[test]
fn the_configure_response_is_the_switch_over_point() {
    let mut pair = Pair::new();
    let queue = pair.open(URI, QueueOptions::reader());
    let two = || [Subscription::matching("n == 1"), Subscription::matching("n == 2")];
    // The mock pushes under the last subscription in force.
    let push = |pair: &mut Pair| pair.broker.push(0, guid(1), Format::PLAIN, b"x", Stamp::default());

    pair.broker.refusal = refusal();
    pair.client.configure(pair.now, queue, two()).unwrap();
    assert_eq!(pair.client.close_queue(pair.now, queue), Err(Error::Busy));
    assert!(matches!(pair.completion(), Err(Error::Refused { .. })));

    pair.broker.refusal = None;
    pair.client.configure(pair.now, queue, two()).unwrap();
    push(&mut pair);
    assert_eq!(pair.completion(), Ok(()));
    push(&mut pair);
    assert_eq!(pair.messages().iter().map(Message::subscription).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn an_expression_is_never_lost_to_the_older_request() {
    let mut pair = Pair::with(config(), session(|broker| broker.features = Some(Features::default())));
    let queue = pair.open(URI, QueueOptions::reader());
    pair.client.configure(pair.now, queue, [Subscription::matching("n == 1")]).unwrap();
    pair.run();
    assert!(matches!(pair.broker.requests[1..], [Body::ConfigureQueueStream(_), Body::ConfigureStream(_)]));
}

#[test]
fn a_close_waits_for_acks_and_kills_the_handle() {
    let mut pair = Pair::with(config(), session(|broker| broker.holds_acks = true));
    let queue = pair.open(URI, QueueOptions::read_write());
    pair.client.post(queue, "x").unwrap();
    pair.run();
    pair.client.close_queue(pair.now, queue).unwrap();
    assert_eq!((pair.events(), pair.messages().len()), (vec![], 0));

    pair.broker.output.ack(&pair.broker.held[0]);
    assert_eq!(pair.completion(), Ok(()));
    assert!(pair.acks()[0].is_success());

    let successor = pair.open(URI, QueueOptions::writer());
    assert_eq!((successor.index(), pair.client.post(queue, "x")), (queue.index(), Err(Error::NotOpen)));
}

#[test]
fn an_unanswered_request_times_out_and_drops_the_connection() {
    let mut pair = Pair::with(config().request_timeout(seconds(5)), Default::default());
    pair.mute = true;
    pair.client.open(pair.now, URI, QueueOptions::writer()).unwrap();
    pair.pass(seconds(4));
    assert_eq!(pair.events(), []);
    pair.pass(seconds(2));
    assert_eq!(pair.completion(), Err(Error::Timeout));
    assert!(matches!(pair.events()[..], [Event::ConnectionLost { .. }]));
}

#[test]
fn a_stop_waits_for_acks_but_not_for_ever() {
    for answers in [true, false] {
        let mut pair = Pair::with(config(), session(|broker| broker.holds_acks = true));
        let queue = pair.open(URI, QueueOptions::writer());
        pair.client.post(queue, "x").unwrap();
        pair.client.stop(pair.now);
        pair.pass(seconds(29));
        assert_eq!((pair.client.outcome(), pair.broker.requests.len()), (None, 1));
        assert_eq!(pair.client.post(queue, "x"), Err(Error::Stopped));
        if answers {
            pair.broker.output.ack(&pair.broker.held[0]);
        }
        pair.pass(seconds(2));
        let expected = if answers { (Ok(()), AckStatus::Success) } else { (Err(Error::Timeout), AckStatus::Unknown) };
        assert_eq!((pair.client.outcome().cloned().unwrap(), pair.acks()[0].status), expected);
    }
}
