//! Messages that come back from a consumer, and the count of their failures.

use std::time::{Duration, Instant};

use tickspool_tests::{Broker, Delivery, Domain, Endpoint, QUEUE, Want, texts};

fn attempts(deliveries: &[Delivery]) -> Vec<u8> {
    deliveries.iter().map(|delivery| delivery.stamp.unwrap().attempts).collect()
}

/// Posts two messages and has each fail once.
fn two_suspects(attempts_max: u8) -> Broker {
    let broker = Broker::with(Domain::priority().set("maxDeliveryAttempts", attempts_max));
    broker.producer(QUEUE).post_all(0..2);
    let mut consumer = broker.consumer(QUEUE);
    consumer.expect(0..2);
    consumer.crash();
    broker
}

#[test]
fn what_a_departed_consumer_held_goes_out_in_order_with_its_guids_before_new_messages() {
    let departures: [fn(Endpoint); 3] = [|it| drop(it.close()), |it| it.session.disconnect(), Endpoint::crash];
    let broker = Broker::with(Domain::priority());
    let mut producer = broker.producer(QUEUE);
    for depart in departures {
        let mut consumers = [(); 2].map(|()| broker.subscriber(QUEUE, &[Want::all().window(3)]));
        let guids: Vec<_> = (0..8).map(|number| producer.post(number)).collect();
        assert_eq!(consumers.each_mut().map(|consumer| consumer.arrived().len()), [3, 3]);
        consumers.into_iter().for_each(depart);

        let mut heir = broker.consumer(QUEUE);
        let deliveries = heir.expect(0..8);
        assert_eq!(Vec::from_iter(deliveries.iter().map(|delivery| delivery.guid)), guids);
        heir.confirm(&deliveries);
        heir.close();
    }
}

#[test]
fn with_no_delay_a_rejected_message_returns_at_once_and_counts_an_attempt() {
    let broker = Broker::with(Domain::priority().set("redeliveryDelayMs", 0));
    broker.producer(QUEUE).post_all(0..2);
    let mut consumer = broker.native_consumer(QUEUE);
    let held = consumer.expect(0..2);
    for count in 1..=3 {
        consumer.reject(&held[1]);
        assert_eq!(attempts(&consumer.expect([1])), [count]);
    }
}

#[test]
fn by_default_a_rejected_message_returns_after_a_second_and_later_ones_pass_it() {
    let broker = Broker::with(Domain::priority().set("maxDeliveryAttempts", 3));
    let (mut producer, mut consumer) = (broker.producer(QUEUE), broker.native_consumer(QUEUE));
    producer.post("rejected");
    let (held, start) = (consumer.receive(), Instant::now());
    consumer.reject(&held);
    producer.post("later");
    let deliveries = [consumer.receive(), consumer.receive()];
    assert!(start.elapsed() >= Duration::from_millis(990));
    assert_eq!(
        (texts(&deliveries), attempts(&deliveries)),
        (vec!["later".to_owned(), "rejected".to_owned()], vec![0, 1])
    );
}

#[test]
fn a_reject_from_a_client_that_did_not_negotiate_it_is_ignored() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post("hello");
    let mut consumer = broker.consumer(QUEUE);
    let held = consumer.receive();
    consumer.reject(&held);
    consumer.expect_nothing();
}

#[test]
fn a_message_held_past_the_confirm_timeout_is_taken_back_and_counts_an_attempt() {
    let broker = Broker::with(Domain::priority().set("confirmTimeoutMs", 200));
    let mut consumer = broker.native_consumer(QUEUE);
    let start = Instant::now();
    broker.producer(QUEUE).post("slow");
    let deliveries = [consumer.receive(), consumer.receive()];
    assert!(start.elapsed() >= Duration::from_millis(200));
    assert_eq!((deliveries[0].guid, attempts(&deliveries)), (deliveries[1].guid, vec![0, 1]));
}

#[test]
fn a_crash_counts_against_every_message_held_and_only_for_that_app() {
    let broker = Broker::with(Domain::fanout(&["a", "b"]).set("maxDeliveryAttempts", 20));
    broker.producer(QUEUE).post_all(0..3);
    for _ in 0..2 {
        let mut consumer = broker.subscriber("bmq://test/q?id=a", &[Want::all().window(2)]);
        consumer.expect(0..2);
        consumer.crash();
    }
    assert_eq!(attempts(&broker.native_consumer("bmq://test/q?id=a").expect(0..3)), [2, 2, 0]);
    assert_eq!(attempts(&broker.native_consumer("bmq://test/q?id=b").expect(0..3)), [0, 0, 0]);
}

#[test]
fn a_clean_departure_or_the_brokers_own_end_counts_no_attempt() {
    let mut broker = Broker::with(Domain::priority().set("maxDeliveryAttempts", 1));
    broker.producer(QUEUE).post("innocent");
    let hold = |broker: &Broker| {
        let mut consumer = broker.native_consumer(QUEUE);
        assert_eq!(attempts(&consumer.expect(["innocent"])), [0]);
        consumer
    };
    hold(&broker).close();
    hold(&broker).session.disconnect();
    for end in [Broker::kill, Broker::stop] {
        let _holder = hold(&broker);
        end(&mut broker);
        broker.start();
    }
    hold(&broker);
}

#[test]
fn suspects_with_few_attempts_left_are_spaced_out_and_later_messages_wait() {
    let broker = two_suspects(5);
    broker.producer(QUEUE).post(2);
    let start = Instant::now();
    let mut consumer = broker.consumer(QUEUE);
    let suspects = [consumer.receive(), consumer.receive()];
    assert!(start.elapsed() >= Duration::from_secs(1));
    assert_eq!(texts(&suspects), ["0", "1"]);
    consumer.expect([2]);
}

#[test]
fn confirming_the_previous_message_ends_a_suspects_wait() {
    let broker = two_suspects(3);
    let mut consumer = broker.consumer(QUEUE);
    let first = consumer.receive();
    consumer.confirm(&[first]);
    assert_eq!(texts(&consumer.arrived()), ["1"]);
}

#[test]
fn suspects_with_more_than_four_attempts_left_go_at_once() {
    let broker = two_suspects(6);
    let mut consumer = broker.consumer(QUEUE);
    consumer.receive();
    assert_eq!(texts(&consumer.arrived()), ["1"]);
}

#[test]
fn attempt_counts_survive_a_kill_and_a_clean_stop() {
    let mut broker = Broker::with(Domain::priority().set("maxDeliveryAttempts", 20));
    broker.producer(QUEUE).post("suspect");
    for (count, end) in (0..).zip([Broker::kill, Broker::stop, Broker::kill]) {
        let mut consumer = broker.native_consumer(QUEUE);
        let held = consumer.expect(["suspect"]);
        assert_eq!(attempts(&held), [count]);
        consumer.reject(&held[0]);
        consumer.close();
        end(&mut broker);
        broker.start();
    }
}

tickspool_tests::repeat_over_ipc!(
    what_a_departed_consumer_held_goes_out_in_order_with_its_guids_before_new_messages,
    with_no_delay_a_rejected_message_returns_at_once_and_counts_an_attempt,
    a_reject_from_a_client_that_did_not_negotiate_it_is_ignored,
    a_message_held_past_the_confirm_timeout_is_taken_back_and_counts_an_attempt,
    a_crash_counts_against_every_message_held_and_only_for_that_app,
    a_clean_departure_or_the_brokers_own_end_counts_no_attempt,
    confirming_the_previous_message_ends_a_suspects_wait,
    suspects_with_more_than_four_attempts_left_go_at_once,
    attempt_counts_survive_a_kill_and_a_clean_stop,
);
