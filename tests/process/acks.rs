//! Which PUTs are acknowledged, and with what.

use std::collections::HashSet;

use tickspool_tests::{Broker, Dialect, Domain, Draft, QUEUE, Role, drain};
use tickspool_wire::{AckStatus, Guid};

#[test]
fn each_put_that_asks_gets_exactly_one_ack_and_the_others_none() {
    for domain in [Domain::priority(), Domain::priority().in_memory(), Domain::broadcast()] {
        let broker = Broker::with(domain);
        let mut producer = broker.producer(QUEUE);
        let mut asked = HashSet::new();
        for number in 0..3000 {
            let wants_ack = number % 3 != 0;
            let guid = producer.session.post(&producer.handle, Draft { wants_ack, ..number.into() });
            asked.extend(wants_ack.then_some(guid));
        }
        let acks = producer.close().take_acks();
        assert!(acks.iter().all(|ack| ack.status == AckStatus::Success && asked.remove(&ack.guid)));
        assert!(asked.is_empty());
    }
}

#[test]
fn a_failed_put_is_nacked_unasked_and_the_queue_stays_open() {
    let broker = Broker::with(Domain::priority().queue_bytes(10));
    let mut producer = broker.producer(QUEUE);
    assert_eq!(producer.offer(Draft::from("far too long").without_ack()), AckStatus::LimitBytes);
    assert_eq!(producer.offer(Draft::from("").without_ack()), AckStatus::Unknown);
    producer.post("fits");
}

#[test]
fn a_put_without_an_open_writer_or_a_guid_is_answered_unknown_and_not_stored() {
    let broker = Broker::with(Domain::priority());
    let mut session = broker.session(Dialect::Cpp);
    let never_opened = session.handle("bmq://test/never", Role::Writer);
    let read_only = session.open("bmq://test/read", Role::Reader);
    let closed = session.open("bmq://test/closed", Role::Writer);
    session.close(&closed, true);
    let open = session.open(QUEUE, Role::Writer);
    let nameless = Draft::from("lost").guid(Guid::ZERO);
    for (handle, draft) in
        [(never_opened, "lost".into()), (read_only, "lost".into()), (closed, "lost".into()), (open, nameless)]
    {
        session.post(&handle, draft);
        assert_eq!(session.ack().status, AckStatus::Unknown, "{}", handle.uri);
        broker.producer(&handle.uri).post("marker");
        broker.consumer(&handle.uri).expect(["marker"]);
    }
}

#[test]
fn a_message_too_large_for_a_small_journal_is_refused_alone_and_the_log_gives_the_remedy() {
    let broker = Broker::with(Domain::priority());
    let statuses = broker.producer(QUEUE).offer_all(["before", &"x".repeat(8 << 20), "after"]);
    assert_eq!(statuses, [AckStatus::Success, AckStatus::StorageFailure, AckStatus::Success]);
    crate::assert_mentions(&broker.wait_for_log("MESSAGE_TOO_LARGE"), &["--journal-bytes"]);
    broker.consumer(QUEUE).expect(["before", "after"]);
}

#[test]
fn one_event_may_hold_more_than_a_journal_segment() {
    const COUNT: usize = 2000;
    let broker = Broker::with(Domain::priority());
    let mut producer = broker.producer(QUEUE);
    // An SDK packs up to 66 MiB into an event, where our writer would begin another.
    let mut messages = Vec::new();
    for number in 0..COUNT {
        producer.session.post(&producer.handle, format!("{number:4000}"));
        messages.extend(&producer.session.take_output()[8..]);
    }
    producer.session.send(&[&(8 + messages.len() as u32).to_be_bytes(), &[0x42, 2, 0, 0], &messages[..]].concat());
    assert!((0..COUNT).all(|_| producer.session.ack().status == AckStatus::Success));
    assert!(drain(&broker, QUEUE).into_iter().eq((0..COUNT).map(|number| format!("{number:4000}").into_bytes())));
}
