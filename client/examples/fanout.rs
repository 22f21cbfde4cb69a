//! Posts trades to a fanout queue. One app reads them all, and another subscribes to the large ones.
//!
//! `cargo run -p tickspool-client --example fanout -- 127.0.0.1:30114`

use tickspool_client::{Client, Config, Post, QueueOptions, Subscription, Value};

fn main() -> Result<(), tickspool_client::Error> {
    let mut client = Client::connect(std::env::args().nth(1).map_or_else(Config::from_env, Config::new))?;
    let trades = client.open("bmq://local.fanout/trades", QueueOptions::writer())?;
    client.open("bmq://local.fanout/trades?id=a", QueueOptions::reader())?;
    let large = QueueOptions::reader().subscribe(Subscription::matching("qty >= 1000"));
    let risk = client.open("bmq://local.fanout/trades?id=b", large)?;

    for (symbol, qty) in [("VOD.L", 300), ("BP.L", 5000), ("AZN.L", 40)] {
        client.post(trades, Post::new(symbol).properties(&[("qty", qty.into())]))?;
    }
    client.wait_for_acks()?;

    for _ in 0..4 {
        let message = client.receive()?;
        let app = if message.queue() == risk { "risk" } else { "audit" };
        let qty = message.properties().get("qty").and_then(Value::as_i64).unwrap_or(0);
        println!("{app}: {qty} {}", String::from_utf8_lossy(message.payload()));
        client.confirm(&message)?;
    }
    client.close()
}
