//! One connection with queues on several shards, and its move to the shard of its first queue.

use tickspool_tests::{Broker, Dialect, Domain, Draft, Role, Session, Setup, Want, host, texts, wait_until};
use tickspool_wire::AckStatus;

/// A broker whose two queues lie on different shards. A new connection has to move for at least one of them.
fn two_queues() -> (Broker, [&'static str; 2]) {
    let (broker, uris) = (Broker::with(Domain::priority()), ["bmq://test/first", "bmq://test/second"]);
    for uri in uris {
        broker.producer(uri).close();
    }
    (broker, uris)
}

#[test]
fn queues_are_spread_over_the_partitions() {
    let (broker, uris) = two_queues();
    let payloads = ["a payload for the first queue", "a payload for the second queue"];
    for (uri, payload) in uris.into_iter().zip(payloads) {
        broker.producer(uri).post(payload);
    }
    let holders = payloads.map(|payload| {
        [0, 1].map(|partition| {
            let files = std::fs::read_dir(broker.path(&format!("data/partition-{partition}"))).unwrap();
            let mut contents = files.filter_map(|file| std::fs::read(file.unwrap().path()).ok());
            contents.any(|bytes| bytes.windows(payload.len()).any(|window| window == payload.as_bytes()))
        })
    });
    assert_eq!(holders, [[true, false], [false, true]]);
}

#[test]
fn one_connection_keeps_the_order_of_each_of_many_queues_on_every_shard() {
    let broker = Setup::with(Domain::priority()).flag("--partitions", 4).flag("--journal-bytes", "256MiB").start();
    let mut session = broker.session(Dialect::Cpp);
    let handles: Vec<_> = (0..12).map(|queue| session.open(&format!("bmq://test/q{queue}"), Role::Both)).collect();
    // The small window makes progress depend on confirms that cross shards too.
    handles.iter().for_each(|handle| session.configure(handle, &[Want::all().window(10)]));
    for number in 0..200 {
        for handle in &handles {
            session.post(handle, format!("{} {number}", handle.uri));
        }
    }
    let mut received = [0; 12];
    for _ in 0..12 * 200 {
        assert_eq!(session.ack().status, AckStatus::Success);
        let delivery = session.receive();
        let queue = delivery.queue_id as usize;
        assert_eq!(delivery.text(), format!("{} {}", handles[queue].uri, received[queue]));
        received[queue] += 1;
        session.confirm(&delivery.record());
    }
    session.disconnect();
    handles.iter().for_each(|handle| broker.consumer(&handle.uri).expect_nothing());
}

#[test]
fn requests_sent_behind_the_first_open_move_with_the_connection() {
    let (broker, [first, second]) = two_queues();
    for uris in [[first, second], [second, first]].repeat(4) {
        let mut session = Session::start_connect(broker.client_address(), Dialect::Cpp);
        let handles = uris.map(|uri| session.handle(uri, Role::Both));
        let opens = handles.each_ref().map(|handle| session.start_open(handle));
        for (handle, open) in handles.iter().zip(opens) {
            session.outcome(open).unwrap();
            session.configure(handle, &[Want::all()]);
            session.post(handle, handle.uri.as_str());
            let delivery = session.receive();
            assert_eq!(delivery.text(), handle.uri);
            session.confirm(&delivery.record());
        }
        session.disconnect();
    }
}

#[test]
fn half_an_event_behind_the_first_open_moves_with_the_connection() {
    let (broker, uris) = two_queues();
    for uri in uris {
        let mut consumer = broker.consumer(uri);
        for cut in [1, 7, 8, 9, 44, 5000] {
            let mut session = broker.session(Dialect::Cpp);
            let handle = session.handle(uri, Role::Writer);
            let open = session.start_open(&handle);
            let mut bytes = session.take_output();
            let payload = format!("{cut:6000}");
            session.post(&handle, payload.clone());
            let put = session.take_output();
            bytes.extend(&put[..cut]);

            session.send(&bytes);
            session.outcome(open).unwrap();
            session.send(&put[cut..]);
            assert_eq!(session.ack().status, AckStatus::Success);
            consumer.consume([payload]);
        }
    }
}

#[test]
fn events_that_arrive_a_byte_at_a_time_are_put_together() {
    let (broker, [_, uri]) = two_queues();
    let trickle = |session: &mut Session| session.take_output().chunks(1).for_each(|byte| session.send(byte));
    let mut session = Session::start_connect(broker.client_address(), Dialect::Cpp);
    let handle = session.handle(uri, Role::Writer);
    let open = session.start_open(&handle);
    trickle(&mut session);
    session.outcome(open).unwrap();
    session.post(&handle, Draft::with("one", "n", 1));
    session.post(&handle, "two");
    trickle(&mut session);
    broker.consumer(uri).expect(["one", "two"]);
}

#[test]
fn a_consumer_that_does_not_read_delays_nobody_and_then_gets_everything() {
    let (broker, [first, second]) = two_queues();
    // Its connection lives on the first queue's shard, so its PUSHes of the second queue cross shards.
    let mut session = broker.session(Dialect::Cpp);
    session.open(first, Role::Writer);
    let mut stalled = session.into_consumer(second, &[Want::all().window_bytes(1 << 30)]);
    let payloads = || (0..96).map(|number| format!("{number}{}", ".".repeat(256 << 10)));
    let mut producer = broker.producer(second);
    payloads().for_each(|payload| producer.post_all([payload]));

    broker.producer(first).post("hello");
    assert_eq!(texts(&[broker.consumer(first).receive()]), ["hello"]);
    assert!(payloads().all(|payload| stalled.receive().text() == payload));
}

#[test]
fn connections_that_come_and_go_leave_no_descriptor_behind() {
    let (broker, uris) = two_queues();
    let sockets = || {
        let descriptors = host::descriptors(broker.pid());
        descriptors.values().filter(|(path, _)| path.to_string_lossy().starts_with("socket:")).count()
    };
    let baseline = sockets();
    for round in 0..200 {
        let mut session = Session::start_connect(broker.client_address(), Dialect::Cpp);
        let handle = session.handle(uris[round % 2], Role::Both);
        let open = session.start_open(&handle);
        session.flush();
        // A third vanish in mid-move, a third with the queue open, and a third take their leave.
        if round % 3 > 0 {
            session.outcome(open).unwrap();
        }
        if round % 3 > 1 {
            session.disconnect();
        }
    }
    wait_until("the sockets to close", || sockets() <= baseline);
}

tickspool_tests::repeat_over_ipc!(
    one_connection_keeps_the_order_of_each_of_many_queues_on_every_shard,
    requests_sent_behind_the_first_open_move_with_the_connection,
    half_an_event_behind_the_first_open_moves_with_the_connection,
    events_that_arrive_a_byte_at_a_time_are_put_together,
    a_consumer_that_does_not_read_delays_nobody_and_then_gets_everything,
    connections_that_come_and_go_leave_no_descriptor_behind,
);

tickspool_tests::repeat_over_tls!(
    requests_sent_behind_the_first_open_move_with_the_connection,
    half_an_event_behind_the_first_open_moves_with_the_connection,
    events_that_arrive_a_byte_at_a_time_are_put_together,
    a_consumer_that_does_not_read_delays_nobody_and_then_gets_everything,
);
