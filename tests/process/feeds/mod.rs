//! Feeds as their users meet them: through the Rust client, and through sessions that speak as the stock SDKs do.

mod conflation;
mod example;
mod last_values;
mod refusals;
mod replay;
mod resumption;
mod retention;
mod stock_listeners;

use std::ops::RangeInclusive;

use serde_json::json;
use tickspool_client::{Client, Config, FeedEvent, Message, Post, Queue, QueueOptions, Start, Until, Update};
use tickspool_tests::{Broker, Domain, PATIENCE, QUEUE, Setup};

/// `domain`, keeping as much as fits.
fn retained(domain: Domain) -> Domain {
    domain.set("retention", json!({}))
}

/// A stored broadcast domain at `quorum`, with retention and no key.
fn stream() -> Domain {
    retained(Domain::priority().set("mode", json!({ "broadcast": {} })))
}

/// `domain`, with the key `sym` and last values.
fn keyed(domain: Domain) -> Domain {
    domain.set("key", "sym").set("lastValue", true)
}

/// A broker whose journals keep more than any buffer on the way to a reader holds.
fn roomy(domain: Domain) -> Setup {
    Setup::with(domain).small_journal("512MiB")
}

fn from(start: Start) -> QueueOptions {
    QueueOptions::reader().start(start)
}

fn numbers(range: RangeInclusive<u64>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

/// A payload's text, without the dots that pad it.
fn text(message: &Message) -> String {
    let payload = message.payload();
    String::from_utf8(payload[..payload.iter().position(|&byte| byte == b'.').unwrap_or(payload.len())].into()).unwrap()
}

fn padded(text: impl ToString, bytes: usize) -> Vec<u8> {
    let mut payload = text.to_string().into_bytes();
    payload.resize(bytes.max(payload.len()), b'.');
    payload
}

/// Posts to [`QUEUE`]. Every post must succeed.
struct Writer {
    client: Client,
    queue: Queue,
}

impl Writer {
    fn new(config: Config) -> Self {
        let mut client = Client::connect(config).unwrap();
        Self { queue: client.open(QUEUE, QueueOptions::writer()).unwrap(), client }
    }

    /// Posts each number, padded to `bytes`, with itself as the property `n`, and its remainder by `keys` as `sym`.
    #[track_caller]
    fn post_padded(&mut self, range: RangeInclusive<u64>, keys: u64, bytes: usize) {
        for number in range {
            let properties = [("n", (number as i64).into()), ("sym", ((number % keys) as i64).into())];
            self.client.post(self.queue, Post::new(&padded(number, bytes)).properties(&properties)).unwrap();
        }
        self.client.wait_for_acks().unwrap();
    }

    #[track_caller]
    fn post(&mut self, range: RangeInclusive<u64>) {
        self.post_padded(range, 10, 0);
    }

    /// Posts `SYMBOL PRICE`, with both as properties too.
    #[track_caller]
    fn quote(&mut self, symbol: &str, price: i64) {
        let properties = [("px", price.into()), ("sym", symbol.into())];
        self.client.send(self.queue, Post::new(&format!("{symbol} {price}")).properties(&properties)).unwrap();
    }

    #[track_caller]
    fn delete(&mut self, symbol: &str) {
        self.client.send(self.queue, Post::new(symbol).properties(&[("sym", symbol.into())]).delete()).unwrap();
    }
}

/// Reads [`QUEUE`]. The client does its I/O only within calls, so a reader that a test leaves alone has stalled.
struct Reader {
    client: Client,
    queue: Queue,
}

impl Reader {
    #[track_caller]
    fn new(config: Config, options: QueueOptions) -> Self {
        let mut client = Client::connect(config).unwrap();
        Self { queue: client.open(QUEUE, options).unwrap(), client }
    }

    #[track_caller]
    fn next(&mut self) -> Update {
        self.client.receive_update_timeout(PATIENCE).unwrap().expect("the feed has fallen silent")
    }

    /// The next update, apart from the news of having caught up.
    #[track_caller]
    fn next_change(&mut self) -> Update {
        match self.next() {
            Update::Event(_, FeedEvent::CaughtUp) => self.next(),
            other => other,
        }
    }

    #[track_caller]
    fn message(&mut self) -> Message {
        match self.next_change() {
            Update::Message(message) => message,
            Update::Event(_, event) => panic!("{event:?} came in place of a message"),
        }
    }

    #[track_caller]
    fn event(&mut self) -> FeedEvent {
        match self.next_change() {
            Update::Message(message) => panic!("{:?} came in place of an event", text(&message)),
            Update::Event(_, event) => event,
        }
    }

    #[track_caller]
    fn expect(&mut self, range: RangeInclusive<u64>) {
        for number in range {
            assert_eq!(text(&self.message()), number.to_string());
        }
    }

    /// The messages up to `last`, which must be the next event but for the news of having caught up.
    #[track_caller]
    fn until(&mut self, last: FeedEvent) -> Vec<Message> {
        let mut messages = Vec::new();
        loop {
            match self.next() {
                Update::Message(message) => messages.push(message),
                Update::Event(_, event) if event == last => return messages,
                Update::Event(_, event) => assert_eq!(event, FeedEvent::CaughtUp),
            }
        }
    }

    /// The sorted texts of the snapshot that comes next, and the sequence number that it is as of.
    #[track_caller]
    fn snapshot(&mut self) -> (Vec<String>, u64) {
        assert_eq!(self.event(), FeedEvent::SnapshotBegin);
        let mut values = Vec::new();
        loop {
            match self.next() {
                Update::Message(message) if message.is_snapshot() => values.push(text(&message)),
                Update::Event(_, FeedEvent::SnapshotEnd(position)) => {
                    values.sort();
                    return (values, position.sequence);
                }
                other => panic!("{other:?} came within a snapshot"),
            }
        }
    }
}

#[track_caller]
fn replay(broker: &Broker, start: Start, until: Until) -> Vec<String> {
    Reader::new(broker.config(), from(start).until(until)).until(FeedEvent::End).iter().map(text).collect()
}

#[track_caller]
fn last_values(broker: &Broker) -> Vec<String> {
    Reader::new(broker.config(), from(Start::LastValues)).snapshot().0
}
