//! Broadcast mode: whoever is listening gets the message, and nobody waits for anybody.

use tickspool_client::{Event, QueueOptions};
use tickspool_tests::{Broker, Domain, Draft, PATIENCE, QUEUE, Want, host};

#[test]
fn a_message_goes_once_to_each_listener_present_and_is_forgotten() {
    let broker = Broker::with(Domain::broadcast());
    let mut producer = broker.producer(QUEUE);
    producer.post("unheard");
    let (mut first, mut second) = (broker.consumer(QUEUE), broker.consumer(QUEUE));
    producer.post_all(0..3);
    first.expect(0..3);
    first.crash();
    let mut late = broker.consumer(QUEUE);
    producer.post(3);
    second.expect(0..4);
    late.expect([3]);
}

#[test]
fn only_the_highest_priority_of_each_expression_is_served() {
    let broker = Broker::with(Domain::broadcast());
    let [mut top, mut standby, mut other] = [("n > 0", 2), ("n > 0", 1), ("n > 1", 0)]
        .map(|(text, priority)| broker.subscriber(QUEUE, &[Want::matching(text).priority(priority)]));
    let mut producer = broker.producer(QUEUE);
    producer.post_all((0..3).map(|n| Draft::with(n.to_string(), "n", n)));
    top.expect([1, 2]);
    other.expect([2]);
    standby.expect_nothing();
    top.close();
    producer.post(Draft::with("1", "n", 1));
    standby.expect([1]);
}

#[test]
fn a_window_never_fills_confirms_are_ignored_and_a_paused_listener_misses_messages() {
    let broker = Broker::with(Domain::broadcast());
    let mut listener = broker.subscriber(QUEUE, &[Want::all().window(1).window_bytes(1)]);
    let mut producer = broker.producer(QUEUE);
    producer.post_all(0..10);
    listener.consume(0..10);
    listener.configure(&[Want::all().window(0)]);
    producer.post("missed");
    listener.configure(&[Want::all()]);
    producer.post("heard");
    listener.expect(["heard"]);
}

#[test]
fn listeners_that_share_a_batchs_bytes_get_the_same_as_those_that_cannot() {
    let broker = Broker::with(Domain::broadcast());
    let all = || broker.consumer(QUEUE);
    // The last two have another subscription id, or want only a part.
    let second_choice = broker.subscriber(QUEUE, &[Want::matching("n < 0").priority(-9), Want::all()]);
    let (mut whole, mut part) =
        ([all(), all(), all(), second_choice], broker.subscriber(QUEUE, &[Want::matching("n < 9")]));
    let mut producer = broker.producer(QUEUE);
    // A payload this large is sent apart from its neighbours.
    let text = |n: i64| format!("{n:0width$}", width = if n == 700 { 40_000 } else { 100 });
    for batch in [0..300, 300..301, 301..600, 600..900] {
        producer.post_all(batch.clone().map(|n| Draft::with(text(n), "n", n)));
        whole.iter_mut().for_each(|listener| drop(listener.expect(batch.clone().map(text))));
    }
    part.expect((0..9).map(text));
    assert_eq!(broker.metrics().sum("tickspool_queue_push_messages_total"), (4 * 900 + 9) as f64);
}

#[test]
fn a_frozen_listener_costs_bounded_memory_delays_nobody_and_learns_what_it_lost() {
    const ROUNDS: u64 = 256;
    const BATCH: u64 = 64;
    let payload = |number: u64| [&number.to_be_bytes()[..], &[0; 16 << 10]].concat();
    let broker = Broker::with(Domain::broadcast());
    // The blocking client reads only within a call.
    let mut frozen = broker.client();
    let queue = frozen.open(QUEUE, QueueOptions::reader()).unwrap();
    let (mut producer, mut healthy) = (broker.producer(QUEUE), broker.consumer(QUEUE));

    let before = host::memory_mib(broker.pid(), "VmHWM");
    for batch in (0..ROUNDS).map(|round| round * BATCH..(round + 1) * BATCH) {
        producer.post_all(batch.clone().map(|number| Draft::new(payload(number), &[])));
        batch.for_each(|number| assert!(healthy.receive().data == payload(number)));
    }
    let growth = host::memory_mib(broker.pid(), "VmHWM") - before;
    assert!(growth < 96, "256 MiB of messages grew the broker by {growth} MiB");
    broker.wait_for_log("BROADCAST_LOSS");

    let (mut next, mut lost) = (0, 0);
    while next < ROUNDS * BATCH {
        let message = frozen.receive_timeout(PATIENCE).unwrap().expect("the newest messages are kept");
        assert!(message.payload() == payload(next + message.lost()), "a gap after {next} was misreported");
        (next, lost) = (next + message.lost() + 1, lost + message.lost());
    }
    let gaps = std::iter::from_fn(|| frozen.next_event());
    let reported: u64 = gaps.map(|event| if let Event::Gap { lost, .. } = event { lost } else { 0 }).sum();
    assert!(lost > 0);
    assert_eq!((reported, frozen.stats(queue).unwrap().total.lost), (lost, lost));
}

tickspool_tests::repeat_over_ipc!(
    a_message_goes_once_to_each_listener_present_and_is_forgotten,
    listeners_that_share_a_batchs_bytes_get_the_same_as_those_that_cannot,
    a_frozen_listener_costs_bounded_memory_delays_nobody_and_learns_what_it_lost,
);
