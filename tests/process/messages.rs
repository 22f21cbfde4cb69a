//! What a message is, and the order in which messages go.

use std::time::{Duration, SystemTime};

use tickspool_tests::{Broker, Domain, Draft, Load, QUEUE, Setup, Want, drain};
use tickspool_wire::{AckStatus, DATA_BYTES_MAX, Format, PropertyStyle, Value};

#[test]
fn payloads_of_every_padding_keep_their_bytes_and_their_guid() {
    let broker = Broker::with(Domain::priority());
    let (mut producer, mut consumer) = (broker.producer(QUEUE), broker.consumer(QUEUE));
    for length in (1..=9).chain([4095, 4096, 4097, 65_537, (1 << 20) + 1]) {
        // These bytes look like padding.
        let payload: Vec<_> = (0..length).map(|index| (index % 4 + 1) as u8).collect();
        let guid = producer.post(Draft::new(&payload, &[]));
        let delivery = consumer.receive();
        assert!(delivery.guid == guid && delivery.data == payload, "a payload of {length} bytes changed");
    }
}

#[test]
fn the_largest_message_survives_a_restart_and_one_byte_more_is_refused() {
    let setup = Setup::with(Domain::priority()).flag("--journal-bytes", "2GiB");
    let mut broker = setup.flag("--partitions", 1).cores(1).start();
    let mut payload = Vec::from_iter(0..=250).repeat(DATA_BYTES_MAX / 250);
    payload.truncate(DATA_BYTES_MAX + 1);
    let mut producer = broker.producer(QUEUE);
    assert_eq!(producer.offer(Draft::raw(Format::PLAIN, &*payload)), AckStatus::StorageFailure);
    payload.pop();
    producer.post(Draft::raw(Format::PLAIN, &*payload));
    producer.post("small");
    broker.crash_and_restart();
    assert!(drain(&broker, QUEUE) == [payload, b"small".to_vec()]);
}

#[test]
fn up_to_255_properties_keep_their_names_types_and_values() {
    let values = [
        Value::Bool(true),
        Value::Char(-1),
        Value::Short(i16::MIN),
        Value::Int32(i32::MAX),
        Value::Int64(i64::MIN),
        Value::String("£ é".as_bytes()),
        Value::String(b""),
        Value::Binary(&[0, 255, 4]),
    ];
    let mut names: Vec<_> = (0..252).map(|index| format!("p{index}")).collect();
    names.extend(["case".to_owned(), "CASE".to_owned(), "n".repeat(4095)]);
    let properties: Vec<_> = names.iter().map(String::as_str).zip(values.into_iter().cycle()).collect();

    let mut broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post(Draft::new("hello", &properties));
    broker.crash_and_restart();
    let delivery = broker.consumer(QUEUE).expect(["hello"]).remove(0);
    assert!(delivery.properties().iter().eq(properties.iter().map(|&(name, value)| (name.as_bytes(), value))));
}

#[test]
fn a_bad_message_is_nacked_and_takes_no_neighbour_with_it() {
    let broker = Broker::with(Domain::priority());
    let (mut producer, mut consumer) = (broker.producer(QUEUE), broker.consumer(QUEUE));
    let mut duplicate_names = Draft::new("x", &[("a", Value::Bool(true)), ("b", Value::Bool(true))]);
    *duplicate_names.data.iter_mut().find(|byte| **byte == b'b').unwrap() = b'a';
    let mut unknown_type = Draft::with("x", "n", 1);
    unknown_type.data[6] = 0x7c;
    for bad in [
        Draft { crc: Some(1), .."wrong CRC".into() },
        Draft::from(""),
        Draft::raw(Format { style: PropertyStyle::New, ..Format::PLAIN }, "no properties here"),
        duplicate_names,
        unknown_type,
    ] {
        let statuses = producer.offer_all(["before".into(), bad.clone(), "after".into()]);
        assert_eq!(statuses, [AckStatus::Success, AckStatus::Unknown, AckStatus::Success], "{bad:?}");
        consumer.expect(["before", "after"]);
    }
}

#[test]
fn an_unknown_compression_type_or_a_stray_schema_id_is_nacked() {
    let broker = Broker::with(Domain::priority());
    let mut producer = broker.producer(QUEUE);
    for (offset, bits) in [(8 + 7, 3 << 5), (8 + 33, 1)] {
        let bad = producer.session.post(&producer.handle, "bad");
        producer.session.post(&producer.handle, "good");
        let mut bytes = producer.session.take_output();
        bytes[offset] |= bits;
        producer.session.send(&bytes);
        for ack in [producer.session.ack(), producer.session.ack()] {
            assert_eq!(ack.status, if ack.guid == bad { AckStatus::Unknown } else { AckStatus::Success });
        }
    }
    broker.consumer(QUEUE).expect(["good", "good"]);
}

#[test]
fn all_apps_see_one_order_which_keeps_each_producers() {
    let broker = Broker::with(Domain::fanout(&["a", "b"]));
    let loads = [0, 1, 2].map(|producer| Load::start(broker.config().reconnect(false), QUEUE, producer));
    loads.iter().for_each(|load| load.advance(1000));
    let ledgers = loads.map(Load::finish);
    let payloads = drain(&broker, "bmq://test/q?id=a");
    ledgers.iter().for_each(|ledger| assert_eq!(ledger.count_in_order(&payloads), ledger.posted));
    assert!(drain(&broker, "bmq://test/q?id=b") == payloads);
}

#[test]
fn a_refused_put_does_not_hold_back_later_ones() {
    let broker = Broker::with(Domain::priority().queue_bytes(10));
    let statuses = broker.producer(QUEUE).offer_all(["one", "far too long", "two"]);
    assert_eq!(statuses, [AckStatus::Success, AckStatus::LimitBytes, AckStatus::Success]);
    broker.consumer(QUEUE).expect(["one", "two"]);
}

#[test]
fn only_redelivered_and_set_aside_messages_come_out_of_order() {
    let broker = Broker::with(Domain::priority());
    let mut consumer = broker.subscriber(QUEUE, &[Want::matching("n == 1")]);
    let mut producer = broker.producer(QUEUE);
    producer.post_all([Draft::with("set aside", "n", 0), Draft::with("redelivered", "n", 1)]);
    assert!(!consumer.expect(["redelivered"])[0].is_out_of_order);
    consumer.close();
    producer.post("fresh");
    let deliveries = broker.consumer(QUEUE).expect(["set aside", "redelivered", "fresh"]);
    assert_eq!(Vec::from_iter(deliveries.iter().map(|delivery| delivery.is_out_of_order)), [true, true, false]);
}

#[test]
fn each_message_has_the_next_sequence_number_and_its_arrival_time_also_as_properties() {
    for domain in [Domain::priority(), Domain::priority().in_memory(), Domain::broadcast()] {
        let broker = Broker::with(domain.set("exposeSequence", true));
        let (mut producer, mut consumer) = (broker.producer(QUEUE), broker.native_consumer(QUEUE));
        producer.post_all(["0", "1"]);
        producer.post(Draft::with("2", "tickspool.sequence", -5));
        producer.post(Draft::with("3", "own", 7));
        let deliveries = consumer.expect(0..4);
        let first = deliveries[0].stamp.unwrap();
        for (sequence, delivery) in (first.sequence..).zip(&deliveries) {
            let stamp = delivery.stamp.unwrap();
            assert_eq!((stamp.epoch, stamp.sequence), (first.epoch, sequence));
            let arrival = SystemTime::UNIX_EPOCH + Duration::from_nanos(stamp.arrival_ns);
            let distance = arrival.elapsed().unwrap_or_else(|ahead| ahead.duration());
            assert!(stamp.arrival_ns >= first.arrival_ns && distance < Duration::from_secs(60));
            for (name, value) in [("epoch", stamp.epoch), ("sequence", sequence), ("arrival", stamp.arrival_ns)] {
                assert_eq!(delivery.property(&format!("tickspool.{name}")), Value::Int64(value as i64));
            }
        }
        assert_eq!(deliveries[3].property("own"), Value::Int64(7));
    }
}
