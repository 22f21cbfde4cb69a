//! Posts two trades.

use tickspool_client::{Client, Config, Error, QueueOptions};

fn main() -> Result<(), Error> {
    let mut client = Client::connect(Config::from_env())?;
    let queue = client.open("bmq://local.priority/trades", QueueOptions::writer())?;
    for trade in ["VOD.L 300", "BP.L 5000"] {
        client.send(queue, trade)?;
        println!("stored {trade}");
    }
    client.close()
}
