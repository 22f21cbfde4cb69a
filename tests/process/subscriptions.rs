//! Routing by expression, for consumers and for apps.

use tickspool_tests::{Broker, Domain, Draft, Endpoint, QUEUE, Want};
use tickspool_wire::{AckStatus, Value};

use crate::assert_mentions;

/// Posts one message for each number, which is its payload and its property `n`.
#[track_caller]
fn post(producer: &mut Endpoint, numbers: impl IntoIterator<Item = i64>) {
    producer.post_all(numbers.into_iter().map(|n| Draft::with(n.to_string(), "n", n)));
}

fn subscriber(broker: &Broker, text: &str, priority: i32, window: i64) -> Endpoint {
    broker.subscriber(QUEUE, &[Want::matching(text).priority(priority).window(window)])
}

#[test]
fn a_push_names_its_subscription_and_a_configure_replaces_the_whole_set() {
    let broker = Broker::with(Domain::priority());
    let mut consumer = broker.subscriber(QUEUE, &[Want::matching("n == 1"), Want::matching("n == 2")]);
    let mut producer = broker.producer(QUEUE);
    post(&mut producer, [2, 1]);
    assert_eq!(Vec::from_iter(consumer.expect([2, 1]).iter().map(|delivery| delivery.subscription)), [1, 0]);
    consumer.configure(&[Want::matching("n == 3")]);
    post(&mut producer, 1..=3);
    consumer.expect([3]);
}

#[test]
fn an_empty_expression_matches_everything() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post("no properties");
    subscriber(&broker, "", 0, 10).expect(["no properties"]);
}

#[test]
fn a_bad_expression_is_refused_with_its_cause_and_the_old_subscriptions_stay() {
    let broker = Broker::with(Domain::priority());
    let (mut consumer, mut producer) = (subscriber(&broker, "n == 1", 0, 100), broker.producer(QUEUE));
    for (text, cause) in [
        ("n == 1 && = 2".to_owned(), "position 1"),
        ("1 < n < 5".to_owned(), "syntax error at position"),
        ("1 < 2".to_owned(), "names no property"),
        (format!("{}n{}", "(".repeat(2000), ")".repeat(2000)), "64 levels"),
        (format!("{}n", "!".repeat(4000)), "64 levels"),
        (["n"; 200].join("+"), "256"),
        (" ".repeat(500_000) + "n", "262144"),
    ] {
        let wants = [Want::all(), Want::matching(text)];
        assert_mentions(&consumer.session.try_configure(&consumer.handle, &wants).unwrap_err().message, &[cause]);
        post(&mut producer, 0..3);
        consumer.expect([1]);
    }
}

#[test]
fn an_evaluation_error_is_no_match_for_that_message_alone() {
    let broker = Broker::with(Domain::priority());
    let mut consumer = subscriber(&broker, "!(-9223372036854775808 / n > 0) && sym >= \"V\"", 0, 100);
    let draft = |name, n| Draft::new(name, &[("n", n), ("sym", Value::String(b"VOD.L"))]);
    broker.producer(QUEUE).post_all([
        draft("char", Value::Char(2)),
        draft("zero divisor", Value::Int32(0)),
        draft("overflow", Value::Int64(-1)),
        draft("wrong type", Value::String(b"2")),
        draft("binary", Value::Binary(&[2])),
        Draft::with("missing", "n", 2),
        draft("short", Value::Short(2)),
    ]);
    consumer.expect(["char", "short"]);
}

#[test]
fn within_one_text_the_highest_priority_is_served_in_turns() {
    let broker = Broker::with(Domain::priority());
    let mut consumers = [1, 1, 0].map(|priority| subscriber(&broker, "n >= 0", priority, 100));
    post(&mut broker.producer(QUEUE), 0..10);
    assert_eq!(consumers.each_mut().map(|consumer| consumer.arrived().len()), [5, 5, 0]);
}

#[test]
fn texts_that_differ_are_separate_groups_and_the_first_with_room_is_served() {
    let broker = Broker::with(Domain::priority());
    let mut consumers = ["n >= 0", "n>=0"].map(|text| subscriber(&broker, text, 0, 3));
    let mut producer = broker.producer(QUEUE);
    post(&mut producer, 0..2);
    let counts = consumers.each_mut().map(|consumer| consumer.arrived().len());
    assert!(counts == [2, 0] || counts == [0, 2], "they took turns, as one group would");
    post(&mut producer, 2..10);
    assert_eq!(consumers.each_mut().map(|consumer| consumer.arrived().len()), counts.map(|count| 3 - count));
}

#[test]
fn a_lower_group_gets_what_no_higher_one_matches() {
    let broker = Broker::with(Domain::priority());
    let [mut low, mut high, mut middle] =
        [("n >= 0", 0), ("n >= 4", 2), ("n >= 2", 1)].map(|(text, priority)| subscriber(&broker, text, priority, 100));
    post(&mut broker.producer(QUEUE), 0..6);
    high.expect(4..6);
    middle.expect(2..4);
    low.expect(0..2);
}

#[test]
fn a_full_group_holds_back_only_its_own_messages_and_leaks_none() {
    let broker = Broker::with(Domain::priority());
    let mut full = subscriber(&broker, "n < 10", 1, 1);
    let (mut equal, mut lower) = (subscriber(&broker, "n == 10", 1, 1), subscriber(&broker, "n >= 0", 0, 100));
    post(&mut broker.producer(QUEUE), [0, 1, 20, 2, 10, 21]);
    equal.expect([10]);
    lower.expect([20, 21]);
    (0..3).for_each(|number| full.consume([number]));
    lower.expect_nothing();
}

#[test]
fn an_unmatched_message_keeps_its_quota_blocks_nothing_and_is_tried_again_oldest_first() {
    let broker = Broker::with(Domain::priority().queue_messages(4));
    let (mut consumer, mut producer) = (subscriber(&broker, "n == 3", 0, 100), broker.producer(QUEUE));
    post(&mut producer, 0..4);
    consumer.consume([3]);
    assert_eq!(producer.offer_all(["no properties", "over"]), [AckStatus::Success, AckStatus::LimitMessages]);
    consumer.configure(&[Want::matching("n != 1")]);
    consumer.expect([0, 2]);
    broker.consumer(QUEUE).expect(["1", "no properties"]);
}

#[test]
fn an_app_subscription_decides_once_on_arrival_and_durably() {
    let domain = Domain::fanout(&["a", "b"]).queue_messages(3);
    let mut broker = Broker::with(domain.clone().subscriptions(&[("a", "n == 1"), ("b", "n == 1 || n == 2")]));
    let mut producer = broker.producer(QUEUE);
    post(&mut producer, 0..20);
    producer.post("no properties");

    broker.kill();
    broker.write_domain("test", domain);
    broker.start();
    broker.producer(QUEUE).post("marker");
    broker.consumer("bmq://test/q?id=a").expect(["1", "marker"]);
    broker.consumer("bmq://test/q?id=b").expect(["1", "2", "marker"]);
}

#[test]
fn a_message_must_pass_the_apps_subscription_and_then_the_consumers() {
    for domain in [Domain::priority(), Domain::broadcast()] {
        let broker = Broker::with(domain.subscriptions(&[("not looked at", "n >= 2")]));
        let mut consumer = subscriber(&broker, "n < 4", 0, 100);
        post(&mut broker.producer(QUEUE), 0..6);
        consumer.expect(2..4);
    }
}

#[test]
fn several_entries_for_an_app_are_alternatives_and_one_for_an_unlisted_app_is_ignored() {
    let entries = [("a", "n == 1"), ("unlisted", "n == 2"), ("a", "n == 3")];
    let broker = Broker::with(Domain::fanout(&["a", "b"]).subscriptions(&entries));
    post(&mut broker.producer(QUEUE), 0..5);
    broker.consumer("bmq://test/q?id=a").expect([1, 3]);
    broker.consumer("bmq://test/q?id=b").expect(0..5);
}
