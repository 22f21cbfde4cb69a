//! Each driver of the Rust client, and both ways in which a shard waits. The drivers' tests are repeated over TLS.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use tickspool_client::{AsyncClient, Client, Error, Message, PollClient, QueueOptions};
use tickspool_tests::{Broker, Domain, PATIENCE, QUEUE, let_pass, wait_until};
use tickspool_wire::DATA_BYTES_MAX;

use super::{setup, with_each_wait};

const ROUND_MESSAGES: u8 = 24;
/// What happens to the broker before each round of messages.
const UPSETS: [fn(&mut Broker); 3] = [|_| {}, Broker::crash_and_restart, stop_and_start];

fn stop_and_start(broker: &mut Broker) {
    broker.stop();
    broker.start();
}

/// Every fourth is several times the ring, so its writer waits for room with no ACK to wake it.
fn payload(number: u8) -> Vec<u8> {
    vec![number; if number.is_multiple_of(4) { 1_500_001 } else { 1001 }]
}

/// With this heartbeat, no timer makes up for a wake-up that was missed.
fn quiet_broker() -> Broker {
    setup(Domain::priority()).flag("--heartbeat-interval", "1h").start()
}

/// Counts the messages that have come in order. One whose confirm was lost with the broker comes again.
#[derive(Default)]
struct Received(u8);

impl Received {
    #[track_caller]
    fn take(&mut self, message: &Message) {
        let number = message.payload()[0];
        assert!(number <= self.0 && message.payload() == payload(number), "{number} came in place of {}", self.0);
        self.0 = self.0.max(number + 1);
    }
}

/// `wait` is called whenever a poll has moved nothing.
fn poll_through_restarts(wait: fn(&PollClient, Instant)) {
    let mut broker = quiet_broker();
    let mut client = PollClient::connect(broker.config().post_bytes_max(4 << 20)).unwrap();
    let queue = client.open(QUEUE, QueueOptions::read_write()).unwrap();
    let (mut posted, mut received, mut was_full) = (0, Received::default(), false);
    for upset in UPSETS {
        upset(&mut broker);
        let (end, deadline) = (posted + ROUND_MESSAGES, Instant::now() + PATIENCE);
        let mut has_moved = true;
        while received.0 < end || client.unacked() > 0 {
            assert!(Instant::now() < deadline, "gave up after {posted} posts and {} messages", received.0);
            while posted < end {
                match client.post(queue, &payload(posted)) {
                    Ok(_) => posted += 1,
                    Err(error) => {
                        assert_eq!(error, Error::Full);
                        was_full = true;
                        break;
                    }
                }
            }
            if !has_moved {
                wait(&client, deadline);
            }
            has_moved = client.poll().unwrap();
            std::iter::from_fn(|| client.next_ack()).for_each(|ack| assert!(ack.is_success(), "{ack:?}"));
            while let Some(message) = client.next_message().transpose().unwrap() {
                received.take(&message);
                client.confirm(&message).unwrap();
            }
        }
    }
    assert!(was_full);
    client.close().unwrap();
}

#[test]
fn a_client_that_spins_rides_out_back_pressure_a_kill_and_a_stop() {
    poll_through_restarts(|_, _| std::thread::yield_now());
}

#[test]
fn a_client_that_waits_on_its_descriptor_rides_out_back_pressure_a_kill_and_a_stop() {
    poll_through_restarts(|client, deadline| {
        let flags = if client.wants_write() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let mut descriptors = Vec::from_iter(client.descriptor().map(|it| PollFd::from_borrowed_fd(it, flags)));
        let timeout = client.timeout().min(deadline.saturating_duration_since(Instant::now()));
        let timeout = Timespec::try_from(timeout).unwrap();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut descriptors, Some(&timeout))).unwrap();
    });
}

#[test]
fn the_blocking_client_rides_out_a_kill_and_a_stop() {
    let mut broker = quiet_broker();
    let mut client = Client::connect(broker.config()).unwrap();
    let (queue, mut received) = (client.open(QUEUE, QueueOptions::read_write()).unwrap(), Received::default());
    for upset in UPSETS {
        upset(&mut broker);
        let end = received.0 + ROUND_MESSAGES;
        for number in received.0..end {
            client.post(queue, &payload(number)).unwrap();
        }
        client.wait_for_acks().unwrap();
        while received.0 < end {
            let message = client.receive_timeout(PATIENCE).unwrap().expect("a message");
            received.take(&message);
            client.confirm(&message).unwrap();
        }
    }
    client.close().unwrap();
}

fn block_on(story: impl Future<Output = Result<(), Error>>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, story).await }).unwrap().unwrap();
}

#[test]
fn the_async_client_rides_out_a_kill_and_a_stop() {
    let mut broker = quiet_broker();
    block_on(async {
        let mut client = AsyncClient::connect(broker.config()).await?;
        let (queue, mut received) = (client.open(QUEUE, QueueOptions::read_write()).await?, Received::default());
        for upset in UPSETS {
            upset(&mut broker);
            let end = received.0 + ROUND_MESSAGES;
            for number in received.0..end {
                client.post(queue, &payload(number)).await?;
            }
            client.wait_for_acks().await?;
            while received.0 < end {
                let message = client.receive().await?;
                received.take(&message);
                client.confirm(&message)?;
            }
        }
        client.close().await
    });
}

/// Thaws the broker, and receives one round of messages while their producer makes no call.
fn expect_round(broker: &Broker) {
    broker.thaw();
    let (mut consumer, mut received) = (broker.client(), Received::default());
    consumer.open(QUEUE, QueueOptions::reader()).unwrap();
    while received.0 < ROUND_MESSAGES {
        received.take(&consumer.receive_timeout(PATIENCE).unwrap().expect("the flusher should have sent it"));
    }
}

#[test]
fn the_flusher_gets_many_rings_of_posts_through_while_the_application_is_busy() {
    let broker = quiet_broker();
    let mut client = broker.client();
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    // While the broker is frozen, the calls themselves can write no more than one ring.
    broker.freeze();
    for number in 0..ROUND_MESSAGES {
        client.post(queue, &payload(number)).unwrap();
    }
    expect_round(&broker);

    let broker = quiet_broker();
    block_on(async {
        let mut client = AsyncClient::connect(broker.config()).await?;
        let queue = client.open(QUEUE, QueueOptions::writer()).await?;
        broker.freeze();
        for number in 0..ROUND_MESSAGES {
            client.post(queue, &payload(number)).await?;
        }
        expect_round(&broker);
        client.close().await
    });
}

#[test]
fn the_flusher_and_an_application_that_is_reading_share_the_connection() {
    /// Long enough for the flusher to take over between two calls.
    const WORK: Duration = Duration::from_millis(3);
    let broker = quiet_broker();
    let mut client = broker.client();
    let (queue, mut received) = (client.open(QUEUE, QueueOptions::read_write()).unwrap(), Received::default());
    broker.freeze();
    for number in 0..ROUND_MESSAGES {
        client.post(queue, &payload(number)).unwrap();
    }
    broker.thaw();
    wait_until("every message", || {
        let_pass(WORK);
        if let Some(message) = client.receive_timeout(WORK).unwrap() {
            received.take(&message);
            client.confirm(&message).unwrap();
        }
        received.0 == ROUND_MESSAGES
    });
    client.close().unwrap();
}

#[test]
fn the_largest_message_goes_in_and_comes_out() {
    let broker = setup(Domain::priority()).flag("--journal-bytes", "2GiB").start();
    let mut payload = Vec::from_iter(0..=250).repeat(DATA_BYTES_MAX / 250);
    payload.truncate(DATA_BYTES_MAX);
    let mut client = broker.client();
    let queue = client.open(QUEUE, QueueOptions::read_write()).unwrap();
    client.send(queue, &payload).unwrap();
    assert!(client.receive_timeout(PATIENCE).unwrap().expect("a message").payload() == payload);
}

#[test]
fn clients_that_have_fallen_idle_are_heard_again_among_more_than_a_shard_keeps_polling() {
    const CLIENTS: usize = 20;
    /// A shard stops polling a client that has been idle for 5 ms.
    const IDLE: Duration = Duration::from_millis(12);
    with_each_wait(
        || setup(Domain::priority().in_memory()).flag("--heartbeat-interval", "1h"),
        |broker| {
            let mut clients = Vec::from_iter((0..CLIENTS).map(|number| {
                let mut client = broker.client();
                (client.open(format!("bmq://test/q{number}"), QueueOptions::read_write()).unwrap(), client)
            }));
            let mut rng = fastrand::Rng::with_seed(1);
            for round in 0..20 {
                rng.shuffle(&mut clients);
                for (queue, client) in clients.iter_mut().take(rng.usize(1..=CLIENTS)) {
                    let payload = vec![round; if rng.u8(..20) == 0 { 600_000 } else { 100 }];
                    client.send(*queue, &payload).unwrap();
                    let message = client.receive_timeout(PATIENCE).unwrap().expect("a message");
                    assert!(message.payload() == payload);
                    client.confirm(&message).unwrap();
                }
                let_pass(IDLE);
            }
            clients.into_iter().for_each(|(_, client)| client.close().unwrap());
        },
    );
}

tickspool_tests::repeat_over_tls!(
    a_client_that_spins_rides_out_back_pressure_a_kill_and_a_stop,
    a_client_that_waits_on_its_descriptor_rides_out_back_pressure_a_kill_and_a_stop,
    the_blocking_client_rides_out_a_kill_and_a_stop,
    the_async_client_rides_out_a_kill_and_a_stop,
    the_flusher_gets_many_rings_of_posts_through_while_the_application_is_busy,
    the_flusher_and_an_application_that_is_reading_share_the_connection,
    the_largest_message_goes_in_and_comes_out,
);
