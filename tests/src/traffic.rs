//! Producers and a consumer that keep going while a test breaks things, and the audit afterwards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tickspool_client::{Client, Config, Error, QueueOptions};

use crate::{Broker, Domain, Ledger, Load, drain, wait_until};

const QUEUES: [&str; 3] = ["bmq://test/first", "bmq://test/second", "bmq://test/third"];
const PRODUCERS_PER_QUEUE: usize = 2;
const PRODUCERS: usize = QUEUES.len() * PRODUCERS_PER_QUEUE;
/// More than a producer has in flight, so that this many ACKs cannot all be from before a fault.
const STRIDE: u64 = 100;

/// Three queues with two producers each. The app `live` is consumed all along, and `late` only by the audit.
#[derive(Debug)]
pub struct Traffic {
    loads: Vec<Load>,
    seen: Arc<Seen>,
    consumer: JoinHandle<()>,
}

#[derive(Debug, Default)]
struct Seen {
    /// How many of each producer's messages.
    counts: [AtomicU64; PRODUCERS],
    should_stop: AtomicBool,
}

impl Traffic {
    /// The settings that the domain `test` must have.
    pub fn domain() -> Domain {
        Domain::fanout(&["live", "late"]).set("maxDeliveryAttempts", 0)
    }

    /// Connects the clients, with the settings for 1, 2 and 3 in turn. So a queue's producers use different ones.
    #[track_caller]
    pub fn start(config: impl Fn(u16) -> Config) -> Self {
        let start = |producer| {
            Load::gentle(config(producer as u16 % 3 + 1), QUEUES[producer / PRODUCERS_PER_QUEUE], producer as u8)
        };
        let loads = (0..PRODUCERS).map(start).collect();
        let mut client = Client::connect(config(2)).unwrap();
        for queue in QUEUES {
            client.open(format!("{queue}?id=live"), QueueOptions::reader()).unwrap();
        }
        let seen = Arc::new(Seen::default());
        let shared = Arc::clone(&seen);
        let traffic = Self { loads, seen, consumer: thread::spawn(move || consume(client, &shared)) };
        traffic.advance();
        traffic
    }

    /// Waits until every producer has had new messages ACKed.
    #[track_caller]
    pub fn advance(&self) {
        self.advance_groups(1);
    }

    /// Waits until every queue has had new messages ACKed, through one of its producers at least.
    #[track_caller]
    pub fn advance_each_queue(&self) {
        self.advance_groups(PRODUCERS_PER_QUEUE);
    }

    /// Stops posting. Every message must be ACKed, reach the consumer in order, and be stored exactly once.
    #[track_caller]
    pub fn audit(self, through: &Broker) {
        let ledgers = Vec::from_iter(self.loads.into_iter().map(Load::finish));
        let has_all = |(count, ledger): (&AtomicU64, &Ledger)| count.load(Ordering::Relaxed) == ledger.posted;
        wait_until("the consumer to have every message", || {
            self.consumer.is_finished() || self.seen.counts.iter().zip(&ledgers).all(has_all)
        });
        self.seen.should_stop.store(true, Ordering::Relaxed);
        self.consumer.join().expect("the consumer failed");
        for (queue, ledgers) in QUEUES.iter().zip(ledgers.chunks(PRODUCERS_PER_QUEUE)) {
            let payloads = drain(through, &format!("{queue}?id=late"));
            for ledger in ledgers {
                assert_eq!((ledger.acked, ledger.count_in_order(&payloads)), (ledger.posted, ledger.posted));
            }
        }
    }

    #[track_caller]
    fn advance_groups(&self, size: usize) {
        let targets = Vec::from_iter(self.loads.iter().map(|load| (load, load.acked() + STRIDE)));
        wait_until("more ACKs", || {
            targets.chunks(size).all(|group| group.iter().any(|(load, target)| load.acked() >= *target))
        });
    }
}

fn consume(mut client: Client, seen: &Seen) {
    while !seen.should_stop.load(Ordering::Relaxed) {
        let Some(message) = client.receive_timeout(Duration::from_millis(20)).unwrap() else { continue };
        let (producer, number) =
            (message.payload()[0], u64::from_be_bytes(message.payload()[1..9].try_into().unwrap()));
        assert_eq!(message.payload(), Ledger::payload(producer, number));
        let count = seen.counts[usize::from(producer)].fetch_max(number + 1, Ordering::Relaxed);
        assert!(number <= count, "message {number} of producer {producer} came before message {count}");
        assert!(matches!(client.confirm(&message), Ok(()) | Err(Error::NotConnected)));
    }
}
