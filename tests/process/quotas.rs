//! Quotas in messages and bytes, and their alarms.

use tickspool_tests::{Broker, Domain, Draft, QUEUE, Setup, wait_until};
use tickspool_wire::AckStatus::{LimitBytes, LimitMessages, Success};
use tickspool_wire::{Compression, PropertyStyle, Value};

#[test]
fn a_message_costs_its_properties_and_its_payload_as_sent() {
    let draft = Draft::encoded([b'x'; 5000], &[("n", Value::Int32(1))], PropertyStyle::New, Compression::Zlib);
    let broker = Broker::with(Domain::priority().queue_bytes(draft.data.len() as u64 + 1));
    assert_eq!(broker.producer(QUEUE).offer_all([draft, "12".into(), "1".into()]), [Success, LimitBytes, Success]);
}

#[test]
fn a_message_costs_once_however_many_apps_there_are() {
    let broker = Broker::with(Domain::fanout(&["a", "b", "c"]).queue_messages(2).queue_bytes(2));
    assert_eq!(broker.producer(QUEUE).offer_all(0..3), [Success, Success, LimitMessages]);
}

#[test]
fn broadcast_has_no_quota() {
    let broker = Broker::with(Domain::broadcast().queue_messages(1).queue_bytes(1));
    let mut listener = broker.consumer(QUEUE);
    broker.producer(QUEUE).post_all(0..20);
    listener.expect(0..20);
}

#[test]
fn a_limit_of_n_admits_exactly_n_evicts_nothing_and_lifts_with_a_confirm() {
    for domain in [Domain::priority(), Domain::priority().in_memory()] {
        let broker = Broker::with(domain.queue_messages(3));
        let mut producer = broker.producer(QUEUE);
        assert_eq!(producer.offer_all(0..5), [Success, Success, Success, LimitMessages, LimitMessages]);
        let mut consumer = broker.consumer(QUEUE);
        let deliveries = consumer.expect(0..3);
        assert_eq!(producer.offer("delivered is not deleted"), LimitMessages);
        consumer.confirm(&deliveries[1..2]);
        assert_eq!(producer.offer_all(5..7), [Success, LimitMessages]);
    }
}

#[test]
fn a_limit_of_zero_admits_nothing() {
    let broker =
        Setup::with(Domain::priority().queue_messages(0)).domain("b", Domain::priority().queue_bytes(0)).start();
    assert_eq!(broker.producer(QUEUE).offer("x"), LimitMessages);
    assert_eq!(broker.producer("bmq://b/q").offer("x"), LimitBytes);
}

#[test]
fn usage_is_the_same_after_a_restart() {
    let mut broker = Broker::with(Domain::priority().queue_bytes(10));
    broker.producer(QUEUE).post_all(["1234", "123456"]);
    let mut consumer = broker.consumer(QUEUE);
    let deliveries = consumer.expect(["1234", "123456"]);
    consumer.confirm(&deliveries[..1]);
    broker.crash_and_restart();
    assert_eq!(broker.producer(QUEUE).offer_all(["12345", "1234", "1"]), [LimitBytes, Success, LimitBytes]);
}

#[test]
fn limits_are_tested_queue_first_and_messages_before_bytes() {
    let keys = ["queueLimits.messages", "queueLimits.bytes", "domainLimits.messages", "domainLimits.bytes"];
    let broker = Broker::with(Domain::priority());
    let mut producer = broker.producer(QUEUE);
    producer.post("x");
    for (first, status) in [LimitMessages, LimitBytes, LimitMessages, LimitBytes, Success].into_iter().enumerate() {
        let reached = keys[first..].iter().map(|key| format!("storage.{key}"));
        broker.reconfigure(reached.fold(Domain::priority(), |domain, key| domain.set(&key, 1)));
        assert_eq!(producer.offer("y"), status);
    }
}

#[test]
fn a_domains_quota_spans_its_queues_on_every_shard() {
    let broker = Broker::with(Domain::priority().set("storage.domainLimits.bytes", 1000));
    let (mut first, mut second) = (broker.producer("bmq://test/first"), broker.producer("bmq://test/second"));
    // Shards hear of each other's usage a moment late. The alarm comes from the first, once it has heard.
    let large = "x".repeat(900);
    second.post(large.clone());
    broker.wait_for_log("DOMAIN_QUOTA_HIGH_WATERMARK");
    assert_eq!(first.offer("x".repeat(101)), LimitBytes);
    first.post("x".repeat(100));
    broker.wait_for_log("DOMAIN_QUOTA_FULL");

    broker.consumer("bmq://test/second").consume([&large]);
    broker.wait_for_log("DOMAIN_QUOTA_NORMAL");
    first.post(large);
    wait_until("the second shard to hear", || second.offer("x") == LimitBytes);
}

#[test]
fn each_watermark_alarms_once_until_usage_falls_to_half_the_high_one() {
    let domain = Domain::priority().queue_messages(10).set("storage.queueLimits.messagesWatermarkRatio", 0.6);
    let broker = Broker::with(domain);
    let (mut producer, mut consumer) = (broker.producer(QUEUE), broker.consumer(QUEUE));
    for number in 0..10 {
        producer.post(number);
    }
    assert_eq!(producer.offer_all(10..12), [LimitMessages; 2]);
    for delivery in consumer.expect(0..10) {
        consumer.confirm(&[delivery]);
    }
    broker.wait_for_log("QUEUE_QUOTA_NORMAL");
    let log = broker.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("QUEUE_QUOTA")).collect();
    assert_eq!(lines.len(), 3);
    for (line, parts) in lines.iter().zip([["HIGH_WATERMARK", "6 of 10"], ["FULL", "10 of 10"], ["NORMAL", "3 of 10"]])
    {
        crate::assert_mentions(line, &parts);
    }
}

#[test]
fn lowering_a_quota_evicts_nothing() {
    let broker = Broker::with(Domain::priority());
    let mut producer = broker.producer(QUEUE);
    producer.post_all(0..5);
    broker.reconfigure(Domain::priority().queue_messages(2));
    assert_eq!(producer.offer(5), LimitMessages);
    broker.consumer(QUEUE).consume(0..5);
    producer.post(6);
}
