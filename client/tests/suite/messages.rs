//! Posting, acknowledging, receiving and confirming.

use std::time::{Duration, SystemTime};

use tickspool_client::*;
use tickspool_wire::{ConfirmIter, EventType, ExpandError, Features, Format, PropertyStyle, Stamp};

use crate::pair::{BROADCAST, Pair, URI, config, guid, seconds, session};

fn stamp(sequence: u64, lost: u32) -> Stamp {
    Stamp { epoch: 1, sequence, lost, ..Stamp::default() }
}

#[test]
fn a_message_arrives_with_every_property_type_and_its_stamp() {
    let mut pair = Pair::new();
    let queue = pair.open(URI, QueueOptions::read_write());
    let values = [true.into(), (-1i8).into(), 2i16.into(), 3.into(), 4i64.into(), "é".into(), Value::Binary(&[0])];
    let properties: Vec<_> = ["g", "f", "e", "d", "c", "b", "a"].into_iter().zip(values).collect();
    pair.client.post(queue, Post::new("hello").properties(&properties)).unwrap();

    let message = pair.messages().remove(0);
    assert_eq!((message.queue(), message.guid()), (queue, pair.acks()[0].guid));
    assert_eq!(message.properties().iter().map(|(_, value)| value).collect::<Vec<_>>(), values);
    assert_eq!(message.position(), Some(Position { epoch: 1, sequence: 1 }));
    assert_eq!((message.arrival(), message.failed_attempts()), (Some(SystemTime::UNIX_EPOCH + seconds(1)), Some(0)));

    pair.client.confirm(&message).unwrap();
    pair.client.reject(&message).unwrap();
    for event_type in [EventType::Confirm, EventType::Reject] {
        let record = ConfirmIter::new(pair.bodies(event_type)[0]).unwrap().next().unwrap();
        assert_eq!((record.guid, record.position), (message.guid(), message.position()));
    }
    assert_eq!(message.into_payload(), "hello");
}

#[test]
fn posts_share_an_event_and_their_ticks_rise_under_a_frozen_clock() {
    let mut pair = Pair::new();
    let queue = pair.open(URI, QueueOptions::writer());
    for index in 0..100 {
        assert_eq!(pair.client.post(queue, "x").unwrap().index(), index);
    }
    assert_eq!(pair.bodies(EventType::Put).len(), 1);
    assert!(pair.puts().is_sorted_by(|a, b| a.guid.tick() < b.guid.tick()));
}

#[test]
fn acks_in_any_order_resolve_their_own_posts_once() {
    let mut pair = Pair::with(config(), session(|broker| broker.holds_acks = true));
    let queues = [pair.open(URI, QueueOptions::writer()), pair.open("bmq://d/other", QueueOptions::writer())];
    let mut random = fastrand::Rng::with_seed(1);
    let mut tokens = Vec::new();
    for round in 0..20 {
        for number in 1..=10 {
            // The same supplied GUID goes to both queues.
            let supplied = Post::new("x").guid(guid(round * 10 + number));
            for queue in queues {
                let post = if random.bool() { supplied } else { Post::new("x") };
                tokens.push((pair.client.post(queue, post).unwrap(), queue));
            }
        }
        pair.run();
        random.shuffle(&mut pair.broker.held);
        let kept = if round == 19 { 0 } else { pair.broker.held.len() / 2 };
        for ack in pair.broker.held.split_off(kept) {
            pair.broker.output.ack(&ack);
            pair.broker.output.ack(&ack);
        }
    }
    let mut acks = pair.acks();
    acks.sort_by_key(|ack| ack.token);
    assert_eq!(acks.iter().map(|ack| (ack.token, ack.queue)).collect::<Vec<_>>(), tokens);
    assert!(acks.iter().map(|ack| ack.guid).eq(pair.puts().iter().map(|put| put.guid)));
    assert_eq!(pair.client.unacked(), 0);
}

#[test]
fn a_full_buffer_pushes_back_until_acks_are_taken() {
    let mut pair = Pair::with(config().post_bytes_max(1000).posts_max(3), session(|broker| broker.holds_acks = true));
    let queue = pair.open(URI, QueueOptions::writer());
    pair.client.post(queue, &[0; 5000]).unwrap();
    pair.run();
    assert_eq!(pair.client.post(queue, "x"), Err(Error::Full));

    pair.broker.holds_acks = false;
    pair.broker.output.ack(&tickspool_wire::Ack { status: AckStatus::LimitBytes, ..pair.broker.held[0] });
    pair.run();
    pair.client.post(queue, "x").unwrap();
    pair.client.post(queue, "x").unwrap();
    assert_eq!(pair.client.post(queue, "x"), Err(Error::Full));
    pair.run();
    assert_eq!(pair.client.post(queue, "x"), Err(Error::AcksNotTaken));
    assert!(pair.acks()[0].result().unwrap_err().to_string().contains("byte quota"));
    pair.client.post(queue, "x").unwrap();
}

#[test]
fn a_post_without_an_ack_frees_its_room_once_sent_and_fails_as_an_event() {
    let mut pair = Pair::with(config().posts_max(1), Default::default());
    let queue = pair.open(URI, QueueOptions::writer());
    for _ in 0..3 {
        pair.client.post(queue, Post::new("x").guid(guid(1)).without_ack()).unwrap();
        assert_eq!(pair.acks(), []);
    }
    let status = AckStatus::LimitMessages;
    pair.broker.output.ack(&tickspool_wire::Ack { status, correlation_id: 0, guid: guid(1), queue_id: 0, cause: None });
    assert_eq!(pair.events(), [Event::PostDropped { guid: guid(1), status }]);
}

#[test]
fn a_bad_post_is_refused_locally() {
    let mut pair = Pair::new();
    let (writer, reader) = (pair.open(URI, QueueOptions::writer()), pair.open(URI, QueueOptions::reader()));
    let huge = vec![0; (64 << 20) + 1];
    let too_large = Err(MessageError::TooLarge(huge.len()).into());
    let twice = [("a", 1.into()), ("a", 2.into())];
    let mut post = |queue, post: Post<'_>| pair.client.post(queue, post);
    assert_eq!(post(writer, Post::new("")), Err(MessageError::Empty.into()));
    assert_eq!(post(writer, Post::new(&huge)), too_large);
    assert_eq!(post(writer, Post::new(&huge).compression(Compression::Lz4)), too_large);
    assert_eq!(post(writer, Post::new("x").properties(&twice)), Err(Error::BadPost(PropertyError::Duplicate.into())));
    assert!(matches!(post(writer, Post::new("x").properties(&[("_a", 1.into())])), Err(Error::Invalid(_))));
    assert!(matches!(post(writer, Post::new("x").guid(Guid::ZERO)), Err(Error::Invalid(_))));
    assert!(matches!(post(reader, Post::new("x")), Err(Error::Invalid(_))));
    assert!(pair.puts().is_empty());
}

#[test]
fn compression_is_a_hint_and_consumers_get_the_original() {
    let mut noise = vec![0; 2000];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    for hint in [Compression::Zlib, Compression::Lz4] {
        let mut pair = Pair::new();
        let queue = pair.open(URI, QueueOptions::read_write());
        let payloads = [vec![7; 1023], vec![7; 1024], noise.clone(), vec![7; 300_000]];
        for payload in &payloads {
            pair.client.post(queue, Post::new(payload).properties(&[("n", 1.into())]).compression(hint)).unwrap();
        }
        let sent: Vec<_> = pair.puts().iter().map(|put| put.format.compression).collect();
        assert_eq!(sent, [Compression::None, hint, Compression::None, hint]);
        let messages = pair.messages();
        assert!(messages.iter().map(Message::payload).eq(&payloads));
        assert!(messages.iter().all(|message| message.properties().get("n") == Some(1.into())));
    }
}

#[test]
fn a_broker_without_extensions_is_sent_none() {
    let mut pair = Pair::with(config(), session(|broker| broker.features = Some(Features::default())));
    let queue = pair.open(URI, QueueOptions::read_write());
    pair.client
        .post(queue, Post::new(&[7; 2000]).properties(&[("n", 1.into())]).compression(Compression::Lz4))
        .unwrap();
    assert_eq!(pair.puts()[0].format, Format { style: PropertyStyle::Old, compression: Compression::None });

    let message = pair.messages().remove(0);
    assert_eq!((message.properties().get("n"), message.position()), (Some(1.into()), None));
    assert_eq!(pair.client.reject(&message), Err(Error::Unsupported("REJECT")));
    pair.client.confirm(Delivery::new(queue, message.guid(), Some(stamp(1, 0).position()))).unwrap();
    assert_eq!(pair.bodies(EventType::Confirm)[0].len(), 4 + 24);
}

#[test]
fn a_message_that_cannot_be_read_takes_no_other_with_it() {
    let mut pair = Pair::new();
    pair.open(URI, QueueOptions::reader());
    let zlib = Format { compression: Compression::Zlib, ..Format::PLAIN };
    let properties = Format { style: PropertyStyle::New, ..Format::PLAIN };
    for (number, format) in [(1, zlib), (2, properties), (3, Format::PLAIN)] {
        pair.broker.push(0, guid(number), format, b"garbage", stamp(1, 0));
    }
    pair.run();
    for (number, expected) in [(1, MessageError::from(ExpandError::Corrupt)), (2, PropertyError::Area.into())] {
        let Some(Err(Error::Unreadable { delivery, cause, .. })) = pair.client.next_message() else { panic!() };
        assert_eq!((delivery.guid(), cause, pair.client.confirm(delivery)), (guid(number), expected, Ok(())));
    }
    assert_eq!(pair.messages()[0].payload(), b"garbage");
}

#[test]
fn every_kind_of_broadcast_gap_is_reported() {
    let mut pair = Pair::with(config().broadcast_bytes_max(1), Default::default());
    let queue = pair.open(BROADCAST, QueueOptions::reader());
    let lost_before = |pair: &mut Pair, stamps: &[Stamp]| {
        stamps.iter().for_each(|stamp| pair.broker.push(0, guid(1), Format::PLAIN, b"x", *stamp));
        let [message] = &pair.messages()[..] else { panic!("the buffer holds one message") };
        pair.client.confirm(message).unwrap();
        message.lost()
    };
    assert_eq!(lost_before(&mut pair, &[stamp(10, 4), stamp(11, 0), stamp(13, 1)]), 4, "dropped by the broker");
    assert_eq!(lost_before(&mut pair, &[stamp(14, 0)]), 3, "two dropped here, and one by the broker");
    assert_eq!(pair.events(), [Event::Gap { queue, lost: 4 }, Event::Gap { queue, lost: 3 }]);
    assert!(pair.bodies(EventType::Confirm).is_empty());

    pair.cut();
    pair.restart(Default::default());
    assert_eq!(lost_before(&mut pair, &[stamp(20, 0)]), 5, "posted while away");
    assert_eq!(pair.client.stats(queue).unwrap().total.lost, 12);
}

#[test]
fn a_backlog_of_untaken_messages_is_reported_once() {
    let mut pair = Pair::new();
    pair.open(URI, QueueOptions::reader());
    (0..2500).for_each(|_| pair.broker.push(0, guid(1), Format::PLAIN, b"x", stamp(1, 0)));
    assert_eq!(pair.events(), [Event::SlowConsumer]);
    assert_eq!((pair.messages().len(), pair.events()), (2500, vec![Event::CaughtUp]));
}

#[test]
fn statistics_cover_the_last_interval_and_the_whole_run() {
    let (mut log, writer) = std::io::pipe().unwrap();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(std::sync::Arc::new(writer)).finish();
    // With a single subscriber, tracing lets a test on another thread decide that nobody listens.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let guard = tracing::subscriber::set_default(subscriber);

    let mut pair = Pair::new();
    let queue = pair.open(URI, QueueOptions::read_write());
    pair.client.post(queue, Post::new(&[7; 4000]).compression(Compression::Zlib)).unwrap();
    let packed = pair.puts()[0].data.len() as u64;
    pair.pass(seconds(300));
    let QueueStats { recent, total, .. } = pair.client.stats(queue).unwrap();
    assert_eq!(recent, total);
    assert_eq!((total.bytes_out, total.bytes_in), (packed, packed));
    assert_eq!(total.compression_ratio(), Some(4000.0 / packed as f64));

    pair.client.post(queue, "x").unwrap();
    pair.pass(Duration::from_secs(60));
    let QueueStats { recent, total, .. } = pair.client.stats(queue).unwrap();
    assert_eq!((recent.messages_out, recent.compression_ratio(), total.messages_out), (1, None, 2));

    pair.client.stop(pair.now);
    pair.run();
    drop(guard);
    let log = std::io::read_to_string(&mut log).unwrap();
    let [report, summary] = log.lines().collect::<Vec<_>>()[..] else { panic!("{log}") };
    assert!(report.contains("queue statistics") && report.contains("compression ratio"), "{report}");
    assert!(summary.contains("queue summary") && summary.contains("total=out 2 messages"), "{summary}");
}
