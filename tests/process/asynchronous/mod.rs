//! The Tokio handles and the async delivery modes.

mod cancellation;
mod handles;
mod modes;

use std::ops::Range;

use tickspool_client::{Message, QueueOptions};
use tickspool_tests::{Broker, PATIENCE, QUEUE, drain};

/// Runs a story on a runtime with several threads. It is spawned, which also shows that its futures are `Send`.
fn play<T: Send + 'static>(story: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(2 * PATIENCE, tokio::spawn(story)).await }).unwrap().unwrap()
}

fn post_numbers(broker: &Broker, numbers: Range<u32>) {
    let mut client = broker.client();
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    for number in numbers {
        client.post(queue, &number.to_string()).unwrap();
    }
    client.close().unwrap();
}

fn number_of(message: &Message) -> u32 {
    str::from_utf8(message.payload()).unwrap().parse().unwrap()
}

fn numbers_left(broker: &Broker) -> Vec<u32> {
    drain(broker, QUEUE).iter().map(|payload| str::from_utf8(payload).unwrap().parse().unwrap()).collect()
}
