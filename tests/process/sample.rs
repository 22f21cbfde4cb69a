//! A small data directory with some of everything in it: two partitions, each with a checkpoint, cold data and a log.
//!
//! `tests/golden/` holds one that this made, so a change to what it posts needs a new copy there.

use std::ops::Range;

use serde_json::Value as Json;
use tickspool_tests::{Broker, Data, Dialect, Domain, Draft, Setup, Want};
use tickspool_wire::{Compression, Guid, PropertyStyle, Value};

pub(crate) const ORDERS: &str = "bmq://orders/q";
pub(crate) const FEED: &str = "bmq://feed/q";
/// Each queue has had the messages with these sequences.
pub(crate) const SEQUENCES: Range<u64> = 1..301;
/// The first of [`READERS`] has rejected this message once.
pub(crate) const REJECTED: u64 = 1;
pub(crate) const READERS: [Reader; 3] = [
    Reader { queue: ORDERS, app: "__default", confirms_every: 3 },
    Reader { queue: FEED, app: "a", confirms_every: 2 },
    Reader { queue: FEED, app: "b", confirms_every: 5 },
];
const BATCH: u64 = 5;
/// The messages from here on come after the last checkpoint.
const FIRST_RECENT: u64 = 251;

/// One app of one queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reader {
    pub(crate) queue: &'static str,
    pub(crate) app: &'static str,
    confirms_every: u64,
}

impl Reader {
    pub(crate) fn uri(self) -> String {
        if self.queue == FEED { format!("{FEED}?id={}", self.app) } else { self.queue.to_owned() }
    }

    /// What it has not confirmed.
    pub(crate) fn pending(self) -> Vec<u64> {
        SEQUENCES.filter(|sequence| sequence % self.confirms_every != 0).collect()
    }

    /// `last` is the newest message of the queue.
    fn confirm_its_share(self, broker: &Broker, last: u64) {
        let mut consumer = broker.native_consumer(&self.uri());
        let mut deliveries = vec![consumer.receive()];
        while deliveries.last().unwrap().stamp.unwrap().sequence != last {
            deliveries.push(consumer.receive());
        }
        deliveries.retain(|delivery| delivery.stamp.unwrap().sequence % self.confirms_every == 0);
        consumer.confirm(&deliveries);
        consumer.close();
    }
}

/// The flags and domain files that the directory is served with. Nothing expires for a century.
pub(crate) fn setup() -> Setup {
    let lasting = |domain: Domain| domain.set("messageTtl", 100 * 365 * 86_400u64);
    let setup = Setup::default().flag("--journal-bytes", "48MiB");
    setup.domain("orders", lasting(Domain::priority())).domain("feed", lasting(Domain::fanout(&["a", "b"])))
}

pub(crate) fn guid(queue: &str, sequence: u64) -> Guid {
    Guid((0x5a << 120 | (queue.len() as u128) << 64 | u128::from(sequence)).to_be_bytes())
}

pub(crate) fn payload(queue: &str, sequence: u64) -> String {
    format!("<{queue} #{sequence}>{}", ".".repeat(100 + sequence as usize))
}

pub(crate) fn compression(sequence: u64) -> Compression {
    match sequence % 10 {
        3 => Compression::Zlib,
        7 => Compression::Lz4,
        _ => Compression::None,
    }
}

/// Makes the directory, and returns its broker, stopped.
pub(crate) fn make() -> Broker {
    let mut broker = setup().start();
    let mut producers = [ORDERS, FEED].map(|queue| broker.producer(queue));
    let mut churn =
        ["bmq://orders/churn-0", "bmq://orders/churn-1"].map(|uri| (broker.producer(uri), broker.consumer(uri)));
    // More passes through each journal than it holds, and every segment is left with a few messages that wait.
    for first in (SEQUENCES.start..FIRST_RECENT).step_by(BATCH as usize) {
        for (producer, queue) in producers.iter_mut().zip([ORDERS, FEED]) {
            producer.post_all((first..first + BATCH).map(|sequence| draft(queue, sequence)));
        }
        for (producer, consumer) in &mut churn {
            producer.post_all(["\0".repeat(240 << 10), "\0".repeat(240 << 10)]);
            let deliveries = [consumer.receive(), consumer.receive()];
            consumer.confirm(&deliveries);
        }
        if first == 1 + 20 * BATCH {
            READERS.iter().for_each(|reader| reader.confirm_its_share(&broker, first + BATCH - 1));
        }
    }
    broker.stop();
    broker.start();
    for queue in [ORDERS, FEED] {
        let mut producer = broker.producer(queue);
        for first in (FIRST_RECENT..SEQUENCES.end).step_by(BATCH as usize) {
            producer.post_all((first..first + BATCH).map(|sequence| draft(queue, sequence)));
        }
    }
    READERS.iter().for_each(|reader| reader.confirm_its_share(&broker, SEQUENCES.end - 1));
    let mut consumer = broker.session(Dialect::Native).into_consumer(ORDERS, &[Want::all().window(1)]);
    let first = consumer.receive();
    consumer.reject(&first);
    consumer.close();
    broker.stop();
    assert_has_every_kind_of_segment(&broker.data());
    broker
}

#[track_caller]
pub(crate) fn assert_has_every_kind_of_segment(data: &Data) {
    let inspection = data.inspect(&["--json"]).json();
    assert_eq!(inspection["damage"], Json::Array(Vec::new()));
    for partition in inspection["partitions"].as_array().unwrap() {
        for kind in ["log_segments", "cold_segments", "checkpoint_segments"] {
            assert!(partition[kind].as_u64().unwrap() > 0, "no {kind} in {partition:#}");
        }
    }
}

fn draft(queue: &str, sequence: u64) -> Draft {
    let properties = [("sequence", Value::Int64(sequence as i64))];
    let draft = Draft::encoded(payload(queue, sequence), &properties, PropertyStyle::New, compression(sequence));
    draft.guid(guid(queue, sequence))
}
