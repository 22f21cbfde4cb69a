//! Compressed payloads, which pass through as sent, and those that will not expand.

use std::io::Write;

use tickspool_client::{Error, Post, QueueOptions};
use tickspool_tests::{Broker, Dialect, Domain, Draft, PATIENCE, QUEUE, Setup, Want, host};
use tickspool_wire::{AckCause, AckStatus, Compression, DATA_BYTES_MAX, Format, PropertyStyle, Value};

fn text() -> String {
    "VOD.L 300 @ 101.25; ".repeat(200)
}

fn compressed(style: PropertyStyle, compression: Compression) -> Draft {
    Draft::encoded(text(), &[("n", Value::Int32(1))], style, compression)
}

fn corrupt(style: PropertyStyle, compression: Compression) -> Draft {
    let mut draft = compressed(style, compression);
    draft.data.truncate(draft.data.len() - 9);
    draft
}

/// A small zlib stream of eight times the zeroes that a message may hold.
fn zlib_bomb(style: PropertyStyle) -> Draft {
    // After a full flush, the blocks stand alone and can be repeated. No reader should get as far as the checksum.
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::best());
    let mut ends = [0; 2];
    for end in &mut ends {
        encoder.write_all(&[0; 1 << 20]).and_then(|()| encoder.flush()).unwrap();
        *end = encoder.get_ref().len();
    }
    let stream = encoder.get_ref();
    let data = [&stream[..ends[0]], &stream[ends[0]..].repeat(8 * (DATA_BYTES_MAX >> 20))].concat();
    Draft::raw(Format { style, compression: Compression::Zlib }, data)
}

/// A small LZ4 block that announces 4 GiB.
fn lz4_bomb() -> Draft {
    let mut draft = Draft::encoded(text(), &[], PropertyStyle::None, Compression::Lz4);
    draft.data[..4].fill(0xff);
    draft
}

#[test]
fn a_compressed_payload_is_stored_and_forwarded_as_sent_and_its_properties_can_be_matched() {
    let mut broker = Broker::with(Domain::priority());
    let drafts = [Compression::Zlib, Compression::Lz4].map(|compression| compressed(PropertyStyle::New, compression));
    broker.session(Dialect::Native).into_producer(QUEUE).post_all(drafts.clone());
    broker.crash_and_restart();
    let mut consumer = broker.session(Dialect::Native).into_consumer(QUEUE, &[Want::matching("n == 1")]);
    for (delivery, draft) in consumer.expect([text(), text()]).into_iter().zip(drafts) {
        assert_eq!((delivery.format, delivery.data), (draft.format, draft.data));
    }
}

#[test]
fn lz4_is_expanded_for_a_consumer_that_lacks_it() {
    for domain in [Domain::priority(), Domain::broadcast()] {
        let broker = Broker::with(domain);
        let mut consumer = broker.consumer(QUEUE);
        broker.session(Dialect::Native).into_producer(QUEUE).post(compressed(PropertyStyle::New, Compression::Lz4));
        assert_eq!(consumer.expect([text()])[0].property("n"), Value::Int32(1));
    }
}

#[test]
fn data_that_is_corrupt_or_expands_too_far_is_refused_with_its_cause_in_bounded_memory() {
    let broker = Broker::with(Domain::priority());
    let (mut producer, mut consumer) = (broker.session(Dialect::Native).into_producer(QUEUE), broker.consumer(QUEUE));
    let (before, too_far) = (host::memory_mib(broker.pid(), "VmHWM"), AckCause::ExpandsTooFar(DATA_BYTES_MAX as u64));
    for (bad, cause) in [
        (corrupt(PropertyStyle::Old, Compression::Zlib), AckCause::CorruptCompression),
        (corrupt(PropertyStyle::New, Compression::Zlib), AckCause::CorruptCompression),
        (corrupt(PropertyStyle::New, Compression::Lz4), AckCause::CorruptCompression),
        (zlib_bomb(PropertyStyle::Old), too_far),
        (zlib_bomb(PropertyStyle::None), too_far),
        (lz4_bomb(), too_far),
    ] {
        let statuses = producer.offer_all(["before".into(), bad.clone(), "after".into()]);
        assert_eq!(statuses, [AckStatus::Success, cause.status(), AckStatus::Success]);
        consumer.expect(["before", "after"]);
        assert_eq!(producer.cause_of(bad), Some(cause));
    }
    let growth = host::memory_mib(broker.pid(), "VmHWM") - before;
    assert!(growth < 200, "512 MiB of zeroes grew the broker by {growth} MiB");
}

#[test]
fn one_small_event_of_messages_that_each_expand_a_thousandfold_is_taken_in_bounded_memory() {
    let broker = Broker::with(Domain::broadcast());
    let mut producer = broker.producer(QUEUE);
    let zeroes = Draft::encoded(vec![0; 4 << 20], &[("n", Value::Int32(1))], PropertyStyle::Old, Compression::Zlib);
    let before = host::memory_mib(broker.pid(), "VmHWM");
    producer.post_all(vec![zeroes; 100]);
    let growth = host::memory_mib(broker.pid(), "VmHWM") - before;
    assert!(growth < 200, "400 MiB of zeroes grew the broker by {growth} MiB");
}

#[test]
fn other_clients_are_served_between_the_messages_of_such_an_event() {
    let broker = Setup::with(Domain::priority()).flag("--partitions", 1).cores(1).start();
    let (mut flood, mut other, mut consumer) = (broker.producer(QUEUE), broker.producer(QUEUE), broker.consumer(QUEUE));
    let zeroes = Draft::encoded(vec![0; 4 << 20], &[], PropertyStyle::None, Compression::Zlib);
    // All of the event is in the broker's socket, and all but its end has been read, before the broker sees either.
    (0..40).for_each(|_| _ = flood.session.post(&flood.handle, zeroes.clone()));
    let event = flood.session.take_output();
    flood.session.send(&event[..event.len() - 1]);
    (0..20).for_each(|_| consumer.expect_nothing());
    broker.freeze();
    flood.session.send(&event[event.len() - 1..]);
    other.session.post(&other.handle, "between");
    other.session.flush();
    broker.thaw();
    let place = (0..=40).position(|_| consumer.receive().data == b"between");
    assert!(place < Some(40), "it came at {place:?}");
}

#[test]
fn the_rust_clients_compression_is_what_the_quota_and_its_statistics_count() {
    let broker = Broker::with(Domain::priority().queue_bytes(1000));
    let mut client = broker.client();
    let (queue, text) = (client.open(QUEUE, QueueOptions::read_write()).unwrap(), text());
    for compression in [Compression::Zlib, Compression::Lz4] {
        client.send(queue, Post::new(&text).compression(compression)).unwrap();
        assert_eq!(client.receive_timeout(PATIENCE).unwrap().unwrap().payload(), text.as_bytes());
    }
    assert!(client.stats(queue).unwrap().total.compression_ratio().unwrap() > 10.0);
    assert!(matches!(client.send(queue, &text), Err(Error::PostFailed(ack)) if ack.status == AckStatus::LimitBytes));
}
