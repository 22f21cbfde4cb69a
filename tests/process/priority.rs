//! Priority mode: each message goes to one consumer of the highest priority.

use tickspool_tests::{Broker, Dialect, Domain, QUEUE, Role, Setup, Want, texts};

use crate::assert_mentions;

#[test]
fn equal_consumers_take_turns_and_each_message_goes_to_one() {
    let broker = Broker::with(Domain::priority());
    let mut consumers = [(); 3].map(|()| broker.consumer(QUEUE));
    broker.producer(QUEUE).post_all(0..30);
    let mut firsts = consumers.each_mut().map(|consumer| {
        let first = consumer.receive();
        let number: u32 = first.text().parse().unwrap();
        let rest = consumer.expect((number + 3..30).step_by(3));
        consumer.confirm(&[vec![first], rest].concat());
        number
    });
    firsts.sort_unstable();
    assert_eq!(firsts, [0, 1, 2]);

    consumers.into_iter().for_each(|consumer| consumer.close().disconnect());
    broker.consumer(QUEUE).expect_nothing();
}

#[test]
fn only_the_highest_priority_is_served_and_the_next_takes_over() {
    let broker = Broker::with(Domain::priority());
    let priorities = [-(1 << 30), 0, (1 << 30) - 1];
    let mut consumers = Vec::from(priorities.map(|it| broker.subscriber(QUEUE, &[Want::all().priority(it)])));
    let mut producer = broker.producer(QUEUE);
    while let Some(mut top) = consumers.pop() {
        producer.post_all(0..3);
        top.consume(0..3);
        consumers.iter_mut().for_each(|lower| lower.expect_nothing());
        top.close();
    }
}

#[test]
fn a_full_consumer_is_skipped() {
    let broker = Broker::with(Domain::priority());
    let (mut narrow, mut wide) = (broker.subscriber(QUEUE, &[Want::all().window(2)]), broker.consumer(QUEUE));
    broker.producer(QUEUE).post_all(0..10);
    assert_eq!((narrow.arrived().len(), wide.arrived().len()), (2, 8));
}

#[test]
fn messages_wait_for_a_full_or_paused_top_priority() {
    let broker = Broker::with(Domain::priority());
    let mut standby = broker.consumer(QUEUE);
    let mut top = broker.subscriber(QUEUE, &[Want::all().priority(1).window(0)]);
    broker.producer(QUEUE).post_all(0..3);
    standby.expect_nothing();
    top.configure(&[Want::all().priority(1).window(1)]);
    top.expect([0]);
    standby.expect_nothing();
}

#[test]
fn a_change_of_priority_governs_the_next_push_and_moves_nothing_outstanding() {
    let broker = Broker::with(Domain::priority());
    let (mut first, mut second) = (broker.subscriber(QUEUE, &[Want::all().priority(1)]), broker.consumer(QUEUE));
    let mut producer = broker.producer(QUEUE);
    producer.post("before");
    let held = first.expect(["before"]);
    first.configure(&[Want::all().priority(-1)]);
    producer.post("after");
    second.expect(["after"]);
    first.confirm(&held);
    assert!(first.close().take_deliveries().is_empty());
    second.expect_nothing();
}

#[test]
fn a_reader_gets_nothing_until_it_configures_and_then_the_backlog_ahead_of_its_next_answer() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(["one", "two"]);
    let mut session = broker.session(Dialect::Cpp);
    let reader = session.open(QUEUE, Role::Reader);
    session.barrier(&reader);
    assert!(session.take_deliveries().is_empty());

    session.configure(&reader, &[Want::all()]);
    session.configure(&reader, &[]);
    assert_eq!(texts(&session.take_deliveries()), ["one", "two"]);
}

#[test]
fn only_a_fanout_queue_takes_an_app_id() {
    let broker = Setup::with(Domain::priority()).domain("feed", Domain::broadcast()).start();
    for uri in ["bmq://test/q?id=a", "bmq://feed/q?id=a"] {
        assert_mentions(&broker.refusal(uri, Role::Reader).message, &["not a fanout queue"]);
    }
}

tickspool_tests::repeat_over_ipc!(
    equal_consumers_take_turns_and_each_message_goes_to_one,
    only_the_highest_priority_is_served_and_the_next_takes_over,
    a_reader_gets_nothing_until_it_configures_and_then_the_backlog_ahead_of_its_next_answer,
);
