//! The graceful stop.

use std::net::TcpStream;

use tickspool_tests::{Domain, QUEUE, Role, Setup, Want, wait_until};

use crate::assert_mentions;

#[test]
fn a_stop_pushes_nothing_more_and_waits_for_what_is_held_to_be_confirmed() {
    let mut broker = Setup::with(Domain::priority()).flag("--shutdown-timeout", "1m").start();
    let mut producer = broker.producer(QUEUE);
    producer.post_all(0..5);
    let mut consumer = broker.subscriber(QUEUE, &[Want::all().window(2)]);
    let held = consumer.expect(0..2);

    broker.begin_stop();
    wait_until("opens to be refused", || {
        consumer.session.try_open("bmq://test/other", Role::Writer).is_err_and(|it| it.message.contains("stopping"))
    });
    wait_until("the listener to close", || TcpStream::connect(broker.address()).is_err());
    producer.post(5);
    consumer.session.confirm(&held[0].record());
    consumer.session.try_open("bmq://test/other", Role::Writer).unwrap_err();
    assert!(consumer.session.take_deliveries().is_empty());
    consumer.session.confirm(&held[1].record());
    consumer.session.flush();
    assert!(broker.wait_for_end().success());

    broker.start();
    broker.consumer(QUEUE).expect(2..6);
}

#[test]
fn a_stop_does_not_wait_for_ever_and_counts_no_attempt() {
    let mut broker =
        Setup::with(Domain::priority().set("maxDeliveryAttempts", 1)).flag("--shutdown-timeout", "200ms").start();
    broker.producer(QUEUE).post("held");
    let mut consumer = broker.consumer(QUEUE);
    consumer.receive();
    broker.stop();
    assert_mentions(&broker.log(), &["up to 200ms"]);
    broker.start();
    assert_eq!(broker.native_consumer(QUEUE).expect(["held"])[0].stamp.unwrap().attempts, 0);
}

#[test]
fn a_hang_up_and_the_user_signals_are_logged_and_change_nothing() {
    let mut broker = Setup::with(Domain::priority()).start();
    let (mut producer, mut consumer) = (broker.producer(QUEUE), broker.consumer(QUEUE));
    for (signal, name) in [(libc::SIGHUP, "SIGHUP"), (libc::SIGUSR1, "SIGUSR1"), (libc::SIGUSR2, "SIGUSR2")] {
        broker.signal(signal);
        assert_mentions(&broker.wait_for_log(name), &["SIGNAL_IGNORED"]);
        producer.post(name);
        consumer.consume([name]);
    }
    assert!(broker.end(libc::SIGQUIT).success());
}

#[test]
fn a_broker_whose_output_and_log_have_no_reader_serves_and_stops_in_good_order() {
    let mut broker = Setup::with(Domain::priority()).start();
    broker.stop();
    let closed_pipe = || std::io::pipe().unwrap().1;
    broker.begin_start_with(|command| _ = command.stdout(closed_pipe()).stderr(closed_pipe()));
    wait_until("it to listen", || TcpStream::connect(broker.address()).is_ok());
    broker.producer(QUEUE).post("before");
    broker.signal(libc::SIGHUP);
    broker.consumer(QUEUE).consume(["before"]);
    broker.stop();

    broker.set_flags("--journal-bytes", ["1MiB"]);
    broker.begin_start_with(|command| _ = command.stderr(closed_pipe()));
    assert_eq!(broker.wait_for_end().code(), Some(1));
}

tickspool_tests::repeat_over_ipc!(a_stop_does_not_wait_for_ever_and_counts_no_attempt,);
