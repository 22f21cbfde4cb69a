//! What a program has posted or confirmed reaches the broker while the program is busy, and makes no further call.

use std::time::Duration;

use tickspool_client::{AsyncClient, Message, Post, QueueOptions};
use tickspool_tests::{Broker, Domain, PATIENCE, QUEUE, Setup, wait_until};

const BURST: usize = 200;

/// Its heartbeats are too rare to carry anything along while a test lasts.
fn broker() -> Broker {
    Setup::with(Domain::priority()).flag("--heartbeat-interval", "10m").start()
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// Waits until exactly `count` messages are unconfirmed.
fn wait_for_backlog(broker: &Broker, count: usize) {
    wait_until("the confirms", || broker.metrics().sum("tickspool_app_backlog_messages") == count as f64);
}

#[test]
fn a_lone_post_and_a_burst_leave_while_the_program_is_busy() {
    let broker = broker();
    let (mut client, mut consumer) = (broker.client(), broker.consumer(QUEUE));
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    for _ in 0..3 {
        client.post(queue, "alone").unwrap();
        consumer.consume(["alone"]);
        for number in 0..BURST {
            client.post(queue, &number.to_string()).unwrap();
        }
        consumer.consume(0..BURST);
    }
    client.close().unwrap();
}

#[test]
fn posts_that_the_socket_had_no_room_for_leave_while_the_program_is_busy() {
    let broker = broker();
    let (mut client, mut consumer) = (broker.client(), broker.consumer(QUEUE));
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    // Small ones and large ones take different paths, and must not change places.
    let payload = |number: usize| number.to_string() + &" ".repeat([10, 60_000, 3000][number % 3]);
    broker.freeze();
    for number in 0..900 {
        let payload = payload(number);
        client
            .post(queue, if number % 2 == 0 { Post::new(&payload) } else { Post::new(&payload).without_ack() })
            .unwrap();
    }
    broker.thaw();
    consumer.consume((0..900).map(payload));
    client.close().unwrap();
}

#[test]
fn confirms_leave_while_more_messages_wait_and_the_program_is_busy() {
    let broker = broker();
    broker.producer(QUEUE).post_all((0..BURST).map(|number| number.to_string()));
    let mut client = broker.client();
    client.open(QUEUE, QueueOptions::reader()).unwrap();
    let messages: Vec<Message> = (0..10).map(|_| client.receive_timeout(PATIENCE).unwrap().unwrap()).collect();
    client.wait(Duration::ZERO).unwrap();
    messages.iter().for_each(|message| client.confirm(message).unwrap());
    wait_for_backlog(&broker, BURST - 10);
    client.close().unwrap();
}

#[test]
fn posts_and_confirms_leave_while_a_task_blocks_the_only_thread_of_its_runtime() {
    let broker = broker();
    let mut consumer = broker.consumer(QUEUE);
    block_on(async {
        let mut client = AsyncClient::connect(broker.config()).await.unwrap();
        let queue = client.open(QUEUE, QueueOptions::writer()).await.unwrap();
        for number in 0..BURST {
            client.post(queue, &number.to_string()).await.unwrap();
        }
        consumer.expect(0..BURST);
        consumer.close();

        client.open(QUEUE, QueueOptions::reader()).await.unwrap();
        for _ in 0..10 {
            let message = client.receive().await.unwrap();
            client.confirm(&message).unwrap();
        }
        wait_for_backlog(&broker, BURST - 10);
        client.close().await.unwrap();
    });
}
