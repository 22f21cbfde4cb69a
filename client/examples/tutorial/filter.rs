//! Posts trades with a property, and reads only the large one.

use tickspool_client::{Client, Config, Error, Post, QueueOptions, Subscription};

fn main() -> Result<(), Error> {
    let mut client = Client::connect(Config::from_env())?;
    let options = QueueOptions::read_write().subscribe(Subscription::matching("qty >= 1000"));
    let queue = client.open("bmq://local.priority/trades", options)?;
    for (symbol, qty) in [("AZN.L", 40), ("RIO.L", 2500)] {
        client.send(queue, Post::new(&format!("{symbol} {qty}")).properties(&[("qty", qty.into())]))?;
    }
    let message = client.receive()?;
    println!("large trade: {}", String::from_utf8_lossy(message.payload()));
    client.confirm(&message)?;
    client.close()
}
