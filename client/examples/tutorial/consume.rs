//! Prints and confirms messages until none comes for a second.

use std::time::Duration;

use tickspool_client::{Client, Config, Error, QueueOptions};

fn main() -> Result<(), Error> {
    let mut client = Client::connect(Config::from_env())?;
    client.open("bmq://local.priority/trades", QueueOptions::reader())?;
    while let Some(message) = client.receive_timeout(Duration::from_secs(1))? {
        println!("received {}", String::from_utf8_lossy(message.payload()));
        client.confirm(&message)?;
    }
    client.close()
}
