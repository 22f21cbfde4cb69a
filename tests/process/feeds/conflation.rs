//! A conflating reader gets everything while it keeps up, and fresh values when it does not.

use tickspool_client::{QueueOptions, Start};
use tickspool_tests::{Broker, Domain};

use super::{Reader, Writer, from, keyed, stream, text};

const KEYS: u64 = 50;
const COUNT: u64 = 20_000;
const BYTES: usize = 1000;

/// Reads until each key has its newest value as of message `last`, and returns how many messages that took.
#[track_caller]
fn read_to_newest(reader: &mut Reader, last: u64) -> u64 {
    let (mut values, mut count) = ([0; KEYS as usize], 0);
    while values.iter().any(|&value| value + KEYS <= last) {
        let number: u64 = text(&reader.message()).parse().unwrap();
        let older = std::mem::replace(&mut values[(number % KEYS) as usize], number);
        assert!(older <= number, "{number} came after {older}");
        count += 1;
    }
    count
}

#[test]
fn a_reader_that_keeps_up_gets_every_message_and_one_that_stalls_wakes_to_the_newest() {
    for domain in [keyed(stream()), stream().set("key", "sym"), Domain::broadcast().set("key", "sym")] {
        let broker = Broker::with(domain);
        let (mut reader, mut writer) =
            (Reader::new(broker.config(), QueueOptions::reader().conflate()), Writer::new(broker.config()));
        for first in (1..200).step_by(10) {
            writer.post_padded(first..=first + 9, 2, BYTES);
            reader.expect(first..=first + 9);
        }
        for first in (201..COUNT).step_by(200) {
            writer.post_padded(first..=first + 199, KEYS, BYTES);
            // The pace is the application's, however eagerly its client reads the socket.
            reader.client.flush().unwrap();
        }
        let count = read_to_newest(&mut reader, COUNT);
        assert!(count <= 2 * KEYS + (64 << 10) / BYTES as u64, "it woke to {count} messages");
        writer.post_padded(COUNT + 1..=COUNT + 1, KEYS, 0);
        reader.expect(COUNT + 1..=COUNT + 1);
    }
}

#[test]
fn a_stalled_reader_of_last_values_ends_on_the_newest_of_each_key_after_a_kill() {
    let mut broker = Broker::with(keyed(stream()));
    let mut reader = Reader::new(broker.config(), from(Start::LastValues).conflate());
    assert!(reader.snapshot().0.is_empty());
    let mut writer = Writer::new(broker.config());
    writer.post_padded(1..=2000, KEYS, BYTES);
    reader.expect(1..=10);
    broker.crash_and_restart();
    writer.post_padded(2001..=2020, KEYS, BYTES);
    read_to_newest(&mut reader, 2020);
}

#[test]
fn messages_without_the_key_are_never_conflated() {
    let broker = Broker::with(stream().set("key", "isin"));
    let mut reader = Reader::new(broker.config(), QueueOptions::reader().conflate());
    Writer::new(broker.config()).post_padded(1..=1000, KEYS, BYTES);
    reader.expect(1..=1000);
    broker.wait_for_log("KEY_MISSING");
}
