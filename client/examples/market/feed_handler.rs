//! Publishes a trading session of synthetic orders in 500 symbols, and prints the time at which it opens.
//!
//! ```sh
//! tickspool domain apply market client/examples/market/market.json
//! cargo run --release -p tickspool-client --example feed_handler -- 10    # seconds, at 100,000 changes each
//! ```

mod feed;

use std::time::{Duration, Instant};

use tickspool_client::{Client, Config, Decimal, Post, Queue, QueueOptions, Start, Until, Value};

use crate::feed::{CLOSE, Change, Error, QUEUE, Side};

const SYMBOLS: usize = 500;
const CHANGES_PER_MILLISECOND: u32 = 100;
/// The books fill until about this many orders rest.
const RESTING_ORDERS: usize = 20_000;

#[derive(Debug, Clone, Copy)]
struct Order {
    number: i64,
    symbol: usize,
    price: Decimal,
    change: Change,
}

/// Stands in for an exchange.
struct Exchange {
    random: fastrand::Rng,
    resting: Vec<Order>,
    last_number: i64,
}

impl Exchange {
    /// Adds, trades or cancels an order, and returns its new state.
    fn next_change(&mut self) -> Order {
        if self.random.usize(..2 * RESTING_ORDERS) >= self.resting.len() {
            return self.add();
        }
        let index = self.random.usize(..self.resting.len());
        let change = &mut self.resting[index].change;
        (change.shares, change.traded) = match self.random.u32(0..=change.shares / 100) * 100 {
            0 => (0, 0),
            traded => (change.shares - traded, traded),
        };
        if change.shares == 0 { self.resting.swap_remove(index) } else { self.resting[index] }
    }

    fn add(&mut self) -> Order {
        let (symbol, ticks) = (self.random.usize(..SYMBOLS), self.random.i64(1..=20));
        let (side, from_middle) = if self.random.bool() { (Side::Buy, -ticks) } else { (Side::Sell, ticks) };
        let price = Decimal::new(10_000 + 25 * symbol as i64 + from_middle, 2);
        self.last_number += 1;
        let change = Change { side, shares: 100 * self.random.u32(1..=10), traded: 0 };
        let order = Order { number: self.last_number, symbol, price, change };
        self.resting.push(order);
        order
    }
}

/// Deletes whatever the last session left, so that this one opens with empty books.
fn clear_books(client: &mut Client, queue: Queue) -> Result<(), Error> {
    let leftovers = client.open(QUEUE, QueueOptions::reader().start(Start::LastValues).until(Until::Now))?;
    loop {
        let message = match client.receive() {
            Err(tickspool_client::Error::Ended) => break,
            received => received?,
        };
        let properties = ["order", "sym", "px"].map(|name| Some((name, message.properties().get(name)?)));
        let properties = Vec::from_iter(properties.into_iter().flatten());
        // The close has no side, and its payload is never read.
        let side = serde_json::from_slice(message.payload()).map_or(Side::Buy, |change: Change| change.side);
        let cancel = serde_json::to_vec(&Change { side, shares: 0, traded: 0 })?;
        client.post(queue, Post::new(&cancel).properties(&properties).delete())?;
        check_acks(client)?;
    }
    client.close_queue(leftovers)?;
    Ok(client.wait_for_acks()?)
}

/// Takes the ACKs that have come, and does not wait for the others.
fn check_acks(client: &mut Client) -> Result<(), Error> {
    while let Some(ack) = client.next_ack() {
        ack.result()?;
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    let length = Duration::try_from_secs_f64(std::env::args().nth(1).map_or(Ok(10.0), |text| text.parse())?)?;
    let mut client = Client::connect(Config::from_env())?;
    let queue = client.open(QUEUE, QueueOptions::writer())?;
    clear_books(&mut client, queue)?;
    println!("{}", jiff::Timestamp::now());

    let symbols = Vec::from_iter((0..SYMBOLS).map(|index| format!("S{index:03}")));
    let mut exchange = Exchange { random: fastrand::Rng::with_seed(1), resting: Vec::new(), last_number: CLOSE };
    let (opened, mut payload) = (Instant::now(), Vec::new());
    for millisecond in 1..=length.as_millis() as u64 {
        for _ in 0..CHANGES_PER_MILLISECOND {
            let Order { number, symbol, price, change } = exchange.next_change();
            let properties = [("order", number.into()), ("px", price.into()), ("sym", symbols[symbol].as_str().into())];
            payload.clear();
            serde_json::to_writer(&mut payload, &change)?;
            let post = Post::new(&payload).properties(&properties);
            client.post(queue, if change.shares == 0 { post.delete() } else { post })?;
        }
        check_acks(&mut client)?;
        std::thread::sleep(Duration::from_millis(millisecond).saturating_sub(opened.elapsed()));
    }
    client.post(queue, Post::new("closed").properties(&[("order", Value::Int64(CLOSE))]))?;
    client.wait_for_acks()?;
    Ok(client.close()?)
}
