//! Which confirms count.

use tickspool_client::{Delivery, QueueOptions, Subscription};
use tickspool_tests::{Broker, Domain, QUEUE, Role, Want};
use tickspool_wire::{AckStatus, Confirm, Guid};

#[test]
fn confirms_may_come_in_any_order_and_are_not_cumulative() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(0..5);
    let mut consumer = broker.consumer(QUEUE);
    let held = consumer.expect(0..5);
    consumer.confirm(&[4, 1, 3].map(|index| held[index].clone()));
    consumer.close();
    broker.consumer(QUEUE).expect([0, 2]);
}

#[test]
fn an_unknown_or_repeated_confirm_frees_nothing_and_is_logged() {
    let broker = Broker::with(Domain::priority().queue_messages(3));
    let mut producer = broker.producer(QUEUE);
    producer.post_all(0..3);
    let mut consumer = broker.subscriber(QUEUE, &[Want::all().window(1)]);
    let first = consumer.expect([0]);
    consumer.confirm(&first);
    consumer.expect([1]);

    consumer.session.confirm(&Confirm { guid: Guid([7; 16]), ..first[0].record() });
    consumer.confirm(&first);
    consumer.expect_nothing();
    assert_eq!(producer.offer_all(3..5), [AckStatus::Success, AckStatus::LimitMessages]);
    broker.wait_for_log("CONFIRMS_IGNORED");
}

#[test]
fn a_consumer_that_reconnects_can_confirm_what_it_received_before() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(0..2);
    let mut before = broker.consumer(QUEUE);
    let held = before.expect(0..2);
    before.crash();
    let mut after = broker.subscriber(QUEUE, &[]);
    after.confirm(&held[..1]);
    after.configure(&[Want::all()]);
    after.expect([1]);
}

#[test]
fn a_confirm_is_honoured_from_any_reader_of_the_app() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(0..2);
    let mut holder = broker.consumer(QUEUE);
    let held = holder.expect(0..2);
    let mut other = broker.consumer(QUEUE);
    other.confirm(&held[..1]);
    holder.close();
    other.expect([1]);
}

#[test]
fn the_rust_clients_confirm_is_honoured_after_a_restart() {
    let mut broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(0..2);
    let first = broker.native_consumer(QUEUE).receive();
    broker.crash_and_restart();

    let mut client = broker.client();
    let paused = QueueOptions::reader().subscribe(Subscription::all().max_unconfirmed_messages(0));
    let queue = client.open(QUEUE, paused).unwrap();
    client.confirm(Delivery::new(queue, first.guid, first.record().position)).unwrap();
    client.close().unwrap();
    broker.consumer(QUEUE).expect([1]);
}

#[test]
fn a_confirm_from_an_earlier_epoch_does_not_take_the_message_that_has_its_number_now() {
    let mut broker = Broker::with(Domain::priority().in_memory());
    broker.producer(QUEUE).post("old");
    let old = broker.native_consumer(QUEUE).expect(["old"]);
    broker.crash_and_restart();
    broker.producer(QUEUE).post("new");
    let mut consumer = broker.native_consumer(QUEUE);
    consumer.confirm(&old);
    consumer.close();
    broker.consumer(QUEUE).expect(["new"]);
}

#[test]
fn a_confirm_without_an_open_reader_is_ignored() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post("hello");
    let mut consumer = broker.consumer(QUEUE);
    let record = consumer.receive().record();
    let mut session = consumer.close();
    session.confirm(&record);
    session.open(QUEUE, Role::Writer);
    session.confirm(&record);
    session.confirm(&Confirm { queue_id: 99, ..record });
    session.disconnect();
    broker.consumer(QUEUE).expect(["hello"]);
}

#[test]
fn a_confirm_just_before_a_close_or_disconnect_takes_effect_and_is_durable() {
    let mut broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(0..3);
    for number in 0..2 {
        let mut consumer = broker.consumer(QUEUE);
        let held = consumer.expect(number..3);
        consumer.session.confirm(&held[0].record());
        if number == 0 {
            consumer.close();
        } else {
            consumer.session.disconnect();
        }
        broker.crash_and_restart();
    }
    broker.consumer(QUEUE).expect([2]);
}
