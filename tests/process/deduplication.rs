//! A GUID that is posted twice is stored once.

use std::time::Duration;

use tickspool_tests::{Broker, Domain, Draft, QUEUE, Setup, let_pass};
use tickspool_wire::{AckStatus, Guid};

/// A GUID as an SDK lays it out, and one of a user's own making.
fn guids() -> [Guid; 2] {
    [Guid::from_parts(1, 1000, *b"client"), Guid(*b"\xffan order id 123")]
}

fn named(guid: Guid, payload: &str) -> Draft {
    Draft::from(payload).guid(guid)
}

// DUP-1, DUP-2
#[test]
fn a_repeated_guid_succeeds_and_is_not_stored_again_even_once_confirmed() {
    for domain in [Domain::priority(), Domain::priority().in_memory()] {
        let broker = Broker::with(domain);
        let (mut producer, mut consumer) = (broker.producer(QUEUE), broker.consumer(QUEUE));
        for guid in guids() {
            producer.post_all([named(guid, "original"), named(guid, "in the same event")]);
            broker.producer(QUEUE).post(named(guid, "from another connection"));
            consumer.consume(["original"]);
            producer.post(named(guid, "after the confirm"));
            consumer.expect_nothing();
        }
    }
}

// DUP-1
#[test]
fn guids_that_are_posted_out_of_order_are_all_new() {
    let broker = Broker::with(Domain::priority());
    let ticks = [50, 10, 40, 20, 30];
    let drafts = ticks.map(|tick| Draft::from(tick).guid(Guid::from_parts(tick, tick.into(), *b"client")));
    let mut producer = broker.producer(QUEUE);
    for draft in drafts.iter().chain(&drafts) {
        producer.post(draft.clone());
    }
    broker.consumer(QUEUE).expect(ticks);
}

// DUP-1
#[test]
fn each_queue_has_its_own_history() {
    let broker = Broker::with(Domain::priority());
    for uri in ["bmq://test/a", "bmq://test/b", "bmq://test/c"] {
        broker.producer(uri).post_all(guids().map(|guid| named(guid, "hello")));
        broker.consumer(uri).expect(["hello"; 2]);
    }
}

// DUP-1
#[test]
fn a_guid_is_forgotten_after_the_deduplication_time_even_if_still_stored() {
    let broker = Broker::with(Domain::priority().set("deduplicationTimeMs", 100));
    let mut producer = broker.producer(QUEUE);
    producer.post_all(guids().map(|guid| named(guid, "first")));
    let_pass(Duration::from_millis(200));
    producer.post_all(guids().map(|guid| named(guid, "second")));
    let mut consumer = broker.consumer(QUEUE);
    consumer.consume(["first", "first", "second", "second"]);
    consumer.close();
    broker.consumer(QUEUE).expect_nothing();
}

// DUP-2, DUP-3
#[test]
fn a_duplicate_passes_a_full_queue_and_a_refused_guid_is_not_remembered() {
    let broker = Broker::with(Domain::priority().queue_messages(1));
    let ([stored, refused], mut producer) = (guids(), broker.producer(QUEUE));
    producer.post(named(stored, "stored"));
    assert_eq!(producer.offer(named(refused, "refused")), AckStatus::LimitMessages);
    assert_eq!(producer.offer(named(stored, "stored")), AckStatus::Success);
    let mut consumer = broker.consumer(QUEUE);
    consumer.consume(["stored"]);
    producer.post(named(refused, "retried"));
    consumer.expect(["retried"]);
}

// DUP-4
#[test]
fn the_history_survives_a_kill_and_a_clean_stop_after_its_messages_are_gone() {
    let mut broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(guids().map(|guid| named(guid, "original")));
    broker.consumer(QUEUE).consume(["original"; 2]);
    for end in [Broker::kill, Broker::stop, Broker::kill] {
        end(&mut broker);
        broker.start();
        let mut producer = broker.producer(QUEUE);
        producer.post_all(guids().map(|guid| named(guid, "again")));
        producer.post("marker");
        broker.consumer(QUEUE).consume(["marker"]);
    }
}

// DUP-4
#[test]
fn the_ack_of_a_duplicate_vouches_for_the_original() {
    let mut broker = Broker::with(Domain::priority());
    for guid in guids() {
        // Only the duplicate asks for an ACK, and the original is large enough to be in flight for a while.
        let original = "x".repeat(1 << 20);
        let mut producer = broker.producer(QUEUE);
        producer.session.post(&producer.handle, named(guid, &original).without_ack());
        producer.post(named(guid, "duplicate"));
        broker.crash_and_restart();
        broker.producer(QUEUE).post("marker");
        let mut consumer = broker.consumer(QUEUE);
        let deliveries = [consumer.receive(), consumer.receive()];
        assert!(tickspool_tests::texts(&deliveries) == [&original, "marker"]);
        consumer.confirm(&deliveries);
    }
}

// DUP-4
#[test]
fn guids_that_the_cap_pushes_out_early_are_counted_in_a_warning() {
    let broker = Setup::with(Domain::priority()).small_journal("24MiB").start();
    // A 64th of this journal holds 24,576 GUIDs.
    broker.producer(QUEUE).post_all(0..30_000);
    crate::assert_mentions(&broker.wait_for_log("DEDUPLICATION_FULL"), &["GUIDs", "--deduplication-bytes"]);
}
