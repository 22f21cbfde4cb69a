//! Sends a feed through a broadcast queue and listens to it, in a busy loop with no other thread.
//!
//! `cargo run --release -p tickspool-client --example busy_poll -- 127.0.0.1:30114`

use tickspool_client::{Config, Error, PollClient, Post, QueueOptions};

const TICKS: u64 = 100_000;
const IN_FLIGHT: u64 = 1000;

fn main() -> Result<(), Error> {
    let config = std::env::args().nth(1).map_or_else(Config::from_env, Config::new);
    let mut client = PollClient::connect(config.reconnect(false))?;
    let queue = client.open("bmq://local.broadcast/ticks", QueueOptions::read_write())?;

    let (mut posted, mut received, mut lost) = (0, 0, 0);
    while received + lost < TICKS {
        while posted < TICKS.min(received + lost + IN_FLIGHT) {
            match client.post(queue, Post::new(&posted.to_be_bytes()).without_ack()) {
                Ok(_) => posted += 1,
                Err(Error::Full) => break,
                Err(error) => return Err(error),
            }
        }
        client.poll()?;
        while let Some(message) = client.next_message() {
            lost += message?.lost();
            received += 1;
        }
    }
    println!("received {received} ticks, lost {lost}");
    client.close()
}
