//! A consumer's windows.

use tickspool_tests::{Broker, Domain, Draft, Endpoint, QUEUE, Want};

/// A consumer of a backlog of thirty two-byte messages, numbered from 10.
fn behind_a_backlog(want: Want) -> (Broker, Endpoint) {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(10..40);
    let consumer = broker.subscriber(QUEUE, &[want]);
    (broker, consumer)
}

#[test]
fn each_subscription_has_its_own_window() {
    let broker = Broker::with(Domain::priority());
    let mut consumer =
        broker.subscriber(QUEUE, &[Want::matching("n == 0").window(1), Want::matching("n == 1").window(3)]);
    broker.producer(QUEUE).post_all((0..10).map(|number| Draft::with(number.to_string(), "n", number % 2)));
    let deliveries = consumer.expect([0, 1, 3, 5]);
    assert_eq!(Vec::from_iter(deliveries.iter().map(|delivery| delivery.subscription)), [0, 1, 1, 1]);
}

#[test]
fn outstanding_messages_still_count_after_a_reconfigure() {
    let (_broker, mut consumer) = behind_a_backlog(Want::all().window(2));
    let held = consumer.expect(10..12);
    consumer.configure(&[Want::all().window(3)]);
    consumer.expect([12]);
    consumer.confirm(&held);
    consumer.expect(13..15);
}

#[test]
fn the_last_message_may_overshoot_the_byte_window() {
    for (bytes, count) in [(1, 1), (4, 2), (5, 3)] {
        let (_broker, mut consumer) = behind_a_backlog(Want::all().window_bytes(bytes));
        consumer.expect(10..10 + count);
    }
}

#[test]
fn a_full_window_resumes_at_four_fifths() {
    for want in [Want::all().window(10), Want::all().window_bytes(20)] {
        let (_broker, mut consumer) = behind_a_backlog(want);
        let held = consumer.expect(10..20);
        consumer.confirm(&held[..1]);
        consumer.expect_nothing();
        consumer.confirm(&held[1..2]);
        consumer.expect(20..22);
    }
}

#[test]
fn a_window_of_one_gives_one_message_at_a_time() {
    let (_broker, mut consumer) = behind_a_backlog(Want::all().window(1));
    (10..15).for_each(|number| consumer.consume([number]));
}

#[test]
fn zero_in_either_limit_pauses_and_shrinking_recalls_nothing() {
    let (broker, mut consumer) = behind_a_backlog(Want::all().window(0));
    consumer.expect_nothing();
    consumer.configure(&[Want::all().window_bytes(0)]);
    consumer.expect_nothing();
    consumer.configure(&[Want::all().window(5)]);
    consumer.expect(10..15);
    consumer.configure(&[Want::all().window(1)]);
    broker.consumer(QUEUE).expect(15..40);
}

tickspool_tests::repeat_over_ipc!(
    each_subscription_has_its_own_window,
    outstanding_messages_still_count_after_a_reconfigure,
    the_last_message_may_overshoot_the_byte_window,
    a_full_window_resumes_at_four_fifths,
    a_window_of_one_gives_one_message_at_a_time,
    zero_in_either_limit_pauses_and_shrinking_recalls_nothing,
);
