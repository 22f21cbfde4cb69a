//! Posts one message, receives it and confirms it.
//!
//! `cargo run -p tickspool-client --example hello -- 127.0.0.1:30114`

use tickspool_client::{Client, Config, QueueOptions};

fn main() -> Result<(), tickspool_client::Error> {
    let mut client = Client::connect(std::env::args().nth(1).map_or_else(Config::from_env, Config::new))?;
    let queue = client.open("bmq://local.priority/hello", QueueOptions::read_write())?;

    client.send(queue, "VOD.L 300 @ 101.25")?;

    let message = client.receive()?;
    println!("received {}", String::from_utf8_lossy(message.payload()));
    client.confirm(&message)?;
    client.close()
}
