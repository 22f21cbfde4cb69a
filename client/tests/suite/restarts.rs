//! Finding a broker, and riding out its loss.

use std::collections::BTreeMap;
use std::time::Duration;

use tickspool_client::protocol::Action;
use tickspool_client::*;
use tickspool_wire::control::{Body, Status};
use tickspool_wire::{EventType, Features, Format};

use crate::mock::Session;
use crate::pair::{Pair, URI, config, guid, seconds, session};

fn holding() -> Session {
    session(|broker| broker.holds_acks = true)
}

#[test]
fn brokers_are_tried_in_turn_and_the_error_names_each() {
    let config = Config::with_brokers(["one:1", "tcp://two:2"]);
    let mut pair = Pair::unconnected(config.clone(), Session::default());
    pair.reachable = false;
    pair.run();
    assert_eq!(pair.actions, [Action::Connect(0), Action::Connect(1)]);
    assert_eq!(pair.client.outcome(), Some(&Err(Error::Connect("one:1 (refused) or two:2 (refused)".into()))));

    let mut pair = Pair::unconnected(config.wait_for_broker(seconds(60)), Session::default());
    pair.reachable = false;
    pair.pass(seconds(50));
    assert!((180..240).contains(&pair.actions.len()), "a round about every 500 ms");
    pair.restart(Session::default());
    assert_eq!((pair.client.is_connected(), pair.events()), (true, vec![]));
}

#[test]
fn a_lost_broker_is_left_for_the_next_at_once_every_time() {
    let mut pair = Pair::with(Config::with_brokers(["one:1", "two:2", "three:3"]), Session::default());
    pair.open(URI, QueueOptions::writer());
    for next in [1, 2, 0, 1, 2, 0] {
        pair.client.handle_closed(pair.now, "reset");
        pair.broker = Session::default();
        pair.now += Duration::from_millis(13);
        pair.client.handle_time(pair.now);
        pair.run();
        assert_eq!((pair.actions.last(), pair.client.is_connected()), (Some(&Action::Connect(next)), true));
    }
}

#[test]
fn a_restart_reopens_queues_and_resends_open_posts_in_order() {
    let mut pair = Pair::with(config(), holding());
    let queue = pair.open(URI, QueueOptions::read_write().subscribe(Subscription::all().priority(7)));
    for post in [Post::new("first"), Post::new("acked"), Post::new("no ack").without_ack(), Post::new("third")] {
        pair.client.post(queue, post).unwrap();
    }
    let sent: Vec<_> = pair.puts().iter().map(|put| put.guid).collect();
    pair.broker.output.ack(&pair.broker.held[1]);
    pair.run();
    let message = pair.client.next_message().unwrap().unwrap();

    pair.cut();
    pair.client.post(queue, Post::new("meanwhile").without_ack()).unwrap();
    assert_eq!(pair.client.confirm(&message), Err(Error::NotConnected));
    assert!(pair.messages().is_empty(), "the broker will deliver them again");
    pair.pass(seconds(100));
    pair.restart(Session::default());

    let lost = Event::ConnectionLost { cause: "mock:1 (cut)".into() };
    assert_eq!(pair.events(), [lost, Event::Reconnected, Event::QueueReopened(queue), Event::StateRestored]);
    let Body::ConfigureStream(request) = &pair.broker.requests[1] else { panic!() };
    assert_eq!(request.stream_parameters.subscriptions[0].consumers[0].consumer_priority, 7);
    let puts = pair.puts();
    assert_eq!(puts.iter().map(|put| put.data).collect::<Vec<_>>(), [&b"first"[..], b"third", b"meanwhile"]);
    assert_eq!([puts[0].guid, puts[1].guid], [sent[0], sent[3]]);
    assert_eq!(pair.acks().iter().map(|ack| ack.token.index()).collect::<Vec<_>>(), [1, 0, 3]);
    assert_eq!(pair.client.confirm(&message), Ok(()));
}

#[test]
fn a_refusal_is_final_only_for_a_post_that_no_earlier_connection_had() {
    let mut pair = Pair::with(config(), holding());
    let queue = pair.open(URI, QueueOptions::writer());
    pair.client.post(queue, "sent twice").unwrap();
    assert_eq!(pair.puts().len(), 1);
    pair.cut();
    pair.client.post(queue, "sent once").unwrap();
    pair.restart(holding());
    pair.run();
    for mut ack in std::mem::take(&mut pair.broker.held) {
        ack.status = AckStatus::LimitMessages;
        pair.broker.output.ack(&ack);
    }
    pair.run();
    let statuses: Vec<_> = pair.acks().iter().map(|ack| ack.status).collect();
    assert_eq!(statuses, [AckStatus::Unknown, AckStatus::LimitMessages]);
}

#[test]
fn a_post_older_than_the_deduplication_time_fails_only_while_disconnected() {
    let mut pair = Pair::with(config(), holding());
    let queue = pair.open(URI, QueueOptions::writer());
    let old = pair.client.post(queue, "old").unwrap();
    pair.pass(seconds(400));
    let young = pair.client.post(queue, "young").unwrap();
    assert_eq!(pair.acks(), []);

    pair.cut();
    let failed = |pair: &mut Pair| pair.acks().iter().map(|ack| (ack.token, ack.status)).collect::<Vec<_>>();
    pair.pass(seconds(299));
    assert_eq!(failed(&mut pair), [(old, AckStatus::Unknown)]);
    pair.client.post(queue, "youngest").unwrap();
    pair.pass(seconds(2));
    assert_eq!(failed(&mut pair), [(young, AckStatus::Unknown)]);
    pair.restart(Session::default());
    assert_eq!(pair.puts().iter().map(|put| put.data).collect::<Vec<_>>(), [b"youngest"]);
}

#[test]
fn lz4_is_expanded_before_resending_to_a_broker_without_it() {
    let mut pair = Pair::with(config(), holding());
    let queue = pair.open(URI, QueueOptions::writer());
    pair.client.post(queue, Post::new(&[7; 2000]).compression(Compression::Lz4)).unwrap();
    assert_eq!(pair.puts()[0].format.compression, Compression::Lz4);
    pair.cut();
    pair.restart(session(|broker| broker.features = Some(Features { lz4: false, ..Features::ALL })));
    let put = pair.puts()[0];
    assert_eq!((put.format, put.data), (Format::PLAIN, &[7; 2000][..]));
}

#[test]
fn a_decimal_is_resent_as_a_string_to_a_broker_without_decimals() {
    let mut pair = Pair::with(config(), holding());
    let queue = pair.open(URI, QueueOptions::writer());
    let price = tickspool_client::Decimal::new(9950, 2).into();
    pair.client.post(queue, Post::new("x").properties(&[("px", price)])).unwrap();
    let has_price = |pair: &mut Pair, price| {
        let put = pair.puts()[0];
        tickspool_client::Properties::parse(put.data, put.format.style).unwrap().get("px") == Some(price)
    };
    assert!(has_price(&mut pair, price));
    pair.cut();
    pair.restart(session(|broker| broker.features = Some(Features { decimal: false, ..Features::ALL })));
    assert!(has_price(&mut pair, "99.50".into()));
}

#[test]
fn a_reopen_is_retried_if_the_broker_is_not_ready_and_reported_if_refused() {
    let mut pair = Pair::new();
    let queue = pair.open(URI, QueueOptions::writer());
    pair.cut();
    pair.client.post(queue, "x").unwrap();
    pair.restart(session(|broker| broker.refusal = Some(Status::new(StatusCategory::NotReady, 0, "starting"))));
    assert!(pair.client.uri(queue).is_some() && !pair.client.is_connected());

    pair.restart(session(|broker| broker.refusal = Some(Status::new(StatusCategory::Unknown, -1, "no domain"))));
    assert!(pair.events().iter().any(|event| matches!(event, Event::QueueLost { queue: lost, .. } if *lost == queue)));
    assert_eq!((pair.acks()[0].status, pair.puts().len()), (AckStatus::Unknown, 0));
    assert_eq!(pair.client.post(queue, "x"), Err(Error::NotOpen));
}

#[test]
fn while_disconnected_an_open_waits_and_a_close_completes() {
    let mut pair = Pair::new();
    let closed = pair.open(URI, QueueOptions::writer());
    pair.cut();
    pair.client.post(closed, "x").unwrap();
    pair.client.close_queue(pair.now, closed).unwrap();
    assert_eq!((pair.completion(), pair.acks()[0].status), (Ok(()), AckStatus::Unknown));

    pair.client.open(pair.now, URI, QueueOptions::reader()).unwrap();
    pair.restart(Session::default());
    assert_eq!((pair.completion(), pair.puts().len()), (Ok(()), 0));
}

#[test]
fn a_silent_broker_is_probed_and_then_dropped() {
    let mut pair = Pair::with(config().reconnect(false), Session::default());
    pair.pass(seconds(600));
    pair.now += seconds(600);
    pair.pass(seconds(1));
    assert!(pair.client.is_connected(), "a client that was not run does not blame the broker");

    pair.mute = true;
    pair.broker.events.clear();
    pair.pass(seconds(40));
    assert_eq!(pair.bodies(EventType::HeartbeatRequest).len(), 10);
    assert!(matches!(pair.client.outcome(), Some(Err(Error::ConnectionLost(cause))) if cause.contains("silent")));
}

#[test]
fn a_silence_timeout_leaves_a_silent_broker_in_that_time_and_keeps_one_that_answers() {
    let timeout = Duration::from_millis(600);
    let mut pair = Pair::with(config().reconnect(false).silence_timeout(timeout), Session::default());
    pair.pass(seconds(10));
    pair.mute = true;
    pair.pass(timeout / 2);
    assert!(pair.client.is_connected());
    pair.pass(timeout / 2);
    assert!(matches!(pair.client.outcome(), Some(Err(Error::ConnectionLost(cause))) if cause.contains("silent")));
}

#[test]
fn bytes_that_make_no_sense_end_the_connection_and_lose_no_post() {
    let mut pair = Pair::new();
    let queue = pair.open(URI, QueueOptions::writer());
    pair.client.post(queue, "x").unwrap();
    pair.client.handle_input(pair.now, b"HTTP/1.1 400 Bad Request");
    assert!(matches!(&pair.events()[..], [Event::ConnectionLost { cause }] if cause.contains("BlazingMQ protocol")));
    pair.restart(Session::default());
    assert!(pair.acks()[0].is_success());
}

/// Calls, cuts, refusals and half-delivered exchanges in random order.
#[test]
fn whatever_happens_each_post_and_request_resolves_exactly_once() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pair = Pair::with(config().request_timeout(seconds(20)), Session::default());
        let (mut queues, mut tokens, mut requests) = (Vec::new(), Vec::new(), BTreeMap::<Queue, i32>::new());
        for _ in 0..200 {
            let (now, queue) = (pair.now, random.choice(queues.iter().rev().take(4).copied()));
            let mut asked = None;
            match (random.u8(..16), queue) {
                (0, _) | (_, None) => {
                    let options =
                        [QueueOptions::reader, QueueOptions::writer, QueueOptions::read_write][random.usize(..3)];
                    asked = pair.client.open(now, format!("bmq://d/{}", random.u8(..5)), options()).ok();
                    queues.extend(asked);
                }
                (1, Some(queue)) => asked = pair.client.close_queue(now, queue).ok().map(|()| queue),
                (2, Some(queue)) => {
                    asked = pair.client.configure(now, queue, [Subscription::all()]).ok().map(|()| queue)
                }
                (3..=5, Some(queue)) => tokens.extend(pair.client.post(queue, "x")),
                (6, Some(queue)) => tokens.extend(pair.client.post(queue, Post::new("x").guid(guid(random.u8(1..4))))),
                (7, Some(queue)) => drop(pair.client.post(queue, Post::new("x").without_ack())),
                (8, _) if pair.reachable => {
                    pair.cut();
                    pair.broker = Session::default();
                }
                (8 | 9, _) if !pair.reachable => {
                    pair.run();
                    (pair.broker, pair.reachable) = (Session::default(), true);
                    pair.broker.holds_acks = random.bool();
                }
                (10, _) => pair.broker.refusal = (random.u8(..4) == 0).then(Status::default),
                (11, _) => pair.pass(Duration::from_millis(1 << random.u8(..16))),
                (12, _) => pair.broker.held.pop().iter().for_each(|ack| pair.broker.output.ack(ack)),
                _ => {
                    pair.now += Duration::from_millis(300);
                    pair.client.handle_time(pair.now);
                    pair.step();
                }
            }
            asked.into_iter().for_each(|queue| *requests.entry(queue).or_default() += 1);
        }
        pair.client.stop(pair.now);
        pair.pass(seconds(31));
        assert!(pair.client.outcome().is_some(), "seed {seed}");

        let mut acked: Vec<_> = pair.acks().iter().map(|ack| ack.token).collect();
        acked.sort();
        assert_eq!(acked, tokens, "seed {seed}");
        for event in pair.events() {
            if let Event::Completed { queue, .. } = event {
                *requests.entry(queue).or_default() -= 1;
            }
        }
        assert!(requests.values().all(|&open| open == 0), "seed {seed}: {requests:?}");
    }
}
