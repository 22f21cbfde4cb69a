//! Posts two fills and appends them to a file, once each however often it runs.

use std::time::Duration;

use tickspool_client::modes::{ExactlyOnce, OutputFile};
use tickspool_client::{Client, Config, Error, Post, QueueOptions};

fn main() -> Result<(), Error> {
    let uri = "bmq://local.priority/fills";
    let mut producer = Client::connect(Config::from_env())?;
    let queue = producer.open(uri, QueueOptions::writer())?;
    for (id, fill) in [("F-1", "VOD.L 300\n"), ("F-2", "BP.L 5000\n")] {
        producer.send(queue, Post::new(fill).key(id))?;
    }
    producer.close()?;

    let mut consumer = ExactlyOnce::open(Config::from_env(), uri, OutputFile::open("fills.txt")?)?;
    while let Some(mut batch) = consumer.receive(1000, Duration::from_secs(1))? {
        batch.messages.iter().for_each(|message| batch.transaction.append(message.payload()));
        batch.acknowledge()?;
    }
    println!("{} fills in all", consumer.total());
    consumer.close()
}
