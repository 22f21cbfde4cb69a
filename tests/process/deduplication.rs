//! A GUID that is posted twice is stored once.

use std::time::Duration;

use tickspool_tests::{Broker, Dialect, Domain, Draft, Endpoint, Handle, QUEUE, Role, Session, Setup, let_pass};
use tickspool_wire::control::Body;
use tickspool_wire::{AckCause, AckStatus, Guid, Progress, Step};

use crate::assert_mentions;

/// A GUID as an SDK lays it out, and one of a user's own making.
fn guids() -> [Guid; 2] {
    [Guid::from_parts(1, 1000, *b"client"), Guid(*b"\xffan order id 123")]
}

fn named(guid: Guid, payload: &str) -> Draft {
    Draft::from(payload).guid(guid)
}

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

#[test]
fn each_queue_has_its_own_history() {
    let broker = Broker::with(Domain::priority());
    for uri in ["bmq://test/a", "bmq://test/b", "bmq://test/c"] {
        broker.producer(uri).post_all(guids().map(|guid| named(guid, "hello")));
        broker.consumer(uri).expect(["hello"; 2]);
    }
}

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

fn key(number: u32) -> Draft {
    Draft::from(number).guid(Guid((u128::from(number + 1) * 0x9e37_79b9_7f4a_7c15_f39c_c061).to_le_bytes()))
}

#[test]
fn a_flood_of_keys_in_one_domain_costs_another_none_of_its_own() {
    let setup = Setup::with(Domain::priority()).domain("other", Domain::priority());
    let broker = setup.flag("--partitions", 1).cores(1).flag("--journal-bytes", "256MiB").start();
    let mut orders = broker.producer(QUEUE);
    orders.post_all((0..100).map(key));
    let mut flood = broker.producer("bmq://other/q");
    (0..70).for_each(|round| flood.post_all((1000 * round..1000 * (round + 1)).map(key)));
    orders.post_all((0..100).map(key));
    broker.consumer(QUEUE).expect(0..100);
}

#[test]
fn many_producers_of_many_queues_push_out_nobodys_history() {
    let setup = Setup::with(Domain::priority().in_memory()).domain("other", Domain::priority());
    let broker = setup.flag("--partitions", 1).cores(1).flag("--journal-bytes", "256MiB").start();
    let batch =
        || (1..=100).map(|tick| Draft::from(tick).guid(Guid::from_parts(tick, 1000 * u64::from(tick), *b"client")));
    let mut producer = Session::connect_as(broker.address(), Dialect::Cpp, *b"client").into_producer("bmq://other/q");
    producer.post_all(batch());
    for _ in 0..32 {
        let mut session = broker.session(Dialect::Cpp);
        let handles =
            Vec::from_iter((0..600).map(|queue| session.handle(&format!("bmq://test/{queue}"), Role::Writer)));
        let opens = Vec::from_iter(handles.iter().map(|handle| session.start_open(handle)));
        opens.into_iter().for_each(|open| drop(session.outcome(open).unwrap()));
        handles.iter().for_each(|handle| _ = session.post(handle, "one"));
        handles.iter().for_each(|_| assert_eq!(session.ack().status, AckStatus::Success));
    }
    producer.post_all(batch());
    broker.consumer("bmq://other/q").expect(1..=100);
}

#[test]
fn a_domain_whose_room_is_full_raises_the_alarms_and_refuses_new_keys_and_producers() {
    // That is room for 100 keys and 18 producers.
    let setup = Setup::with(Domain::priority()).domain("other", Domain::priority());
    let mut broker = setup.flag("--deduplication-bytes", "4800").flag("--partitions", 1).cores(1).start();
    broker.producer(QUEUE).post_all((0..80).map(key));
    assert_mentions(&broker.wait_for_log("DEDUPLICATION_HIGH_WATERMARK"), &["domain test", "80 of 100 keys"]);
    broker.producer(QUEUE).post_all((80..100).map(key));
    (0..18).for_each(|_| _ = broker.producer(QUEUE).post("from a new producer"));
    for end in [Broker::kill, Broker::stop] {
        end(&mut broker);
        broker.start();
        let mut producer = broker.session(Dialect::Native).into_producer(QUEUE);
        assert_eq!(producer.cause_of(key(100)), Some(AckCause::KeysFull(100)));
        assert_eq!(producer.cause_of(key(0)), Some(AckCause::Duplicate));
        assert_eq!(producer.cause_of("from one more"), Some(AckCause::ProducersFull(18)));
        assert_mentions(&broker.wait_for_log("DEDUPLICATION_FULL"), &["--deduplication-bytes"]);
    }
    broker.producer("bmq://other/q").post(key(100));
}

#[test]
fn an_old_guid_of_a_producer_that_has_been_trimmed_is_unknown_and_not_stored() {
    let broker = Setup::with(Domain::priority()).flag("--deduplication-bytes", "4800").start();
    let mut producer = Session::connect_as(broker.address(), Dialect::Native, *b"client").into_producer(QUEUE);
    let scattered = |tick: u32| Draft::from(tick).guid(Guid::from_parts(tick, 1000 * u64::from(tick), *b"client"));
    (1..=200).for_each(|tick| _ = producer.post(scattered(tick)));
    assert_eq!(producer.cause_of(scattered(1)), Some(AckCause::Forgotten));
    assert_eq!(producer.cause_of(scattered(200)), Some(AckCause::Duplicate));
    assert_eq!(broker.producer(QUEUE).offer(scattered(2)), AckStatus::Unknown);
    broker.consumer(QUEUE).expect(1..=200);
}

#[test]
fn an_idle_queue_is_not_collected_until_its_guids_have_passed_their_time() {
    let setup = Setup::with(Domain::priority()).domain("brief", Domain::priority().set("deduplicationTimeMs", 1));
    let broker = setup.flag("--queue-keepalive", "0s").start();
    for uri in [QUEUE, "bmq://brief/q"] {
        broker.producer(uri).post(key(1));
        broker.consumer(uri).consume([1]);
    }
    assert_mentions(&broker.wait_for_log("QUEUE_COLLECTED"), &["bmq://brief/q"]);
    broker.producer(QUEUE).post(key(1));
    broker.consumer(QUEUE).expect_nothing();
}

/// Opens the queue as the named producer 7.
fn resume(broker: &Broker) -> (Endpoint, Progress) {
    let mut session = broker.session(Dialect::Native);
    let handle = Handle { producer: Some(7), ..session.handle(QUEUE, Role::Writer) };
    let id = session.start_open(&handle);
    let Ok(Body::OpenQueueResponse(response)) = session.outcome(id) else { panic!("it did not open") };
    (Endpoint { session, handle }, response.progress.unwrap())
}

#[test]
fn a_conditional_post_is_stored_only_behind_its_predecessor_and_progress_outlasts_everything() {
    let domain = Domain::priority().set("deduplicationTimeMs", 1).queue_bytes(10);
    let mut broker = Setup::with(domain).flag("--queue-keepalive", "0s").start();
    let step = |number: u64, payload: &str| {
        let step = Step { producer: 7, after: (number - 1) * 11, reaches: Progress { number, digest: number * 11 } };
        Draft { step: Some(step), ..payload.into() }
    };
    let (mut producer, progress) = resume(&broker);
    assert_eq!(progress, Progress::default());
    producer.post_all([step(1, "a"), step(2, "b")]);
    assert_eq!(producer.cause_of(step(3, "over the quota")), Some(AckCause::QueueBytes(10)));
    assert_eq!(producer.cause_of(step(4, "d")), Some(AckCause::OutOfStep));
    assert_eq!(producer.cause_of(step(1, "a")), Some(AckCause::OutOfStep));
    broker.consumer(QUEUE).consume(["a", "b"]);
    for end in [Broker::kill, Broker::stop] {
        end(&mut broker);
        broker.start();
        broker.producer("bmq://test/witness").close();
        broker.wait_for_log("QUEUE_COLLECTED");
        assert_eq!(resume(&broker).1, Progress { number: 2, digest: 22 });
    }
    resume(&broker).0.post(step(3, "c"));
    broker.consumer(QUEUE).expect(["c"]);
}
