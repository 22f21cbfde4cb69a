//! Seeded property tests: what is written reads back, and no bytes cause a panic.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tickspool_wire::control::*;
use tickspool_wire::*;

use crate::recordings::recordings;
use crate::{GUID, body, data_with, written};

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

fn events(mut stream: &[u8]) -> Vec<(EventType, &[u8])> {
    let mut events = Vec::new();
    while let Some(header) = frame(stream).unwrap() {
        events.push((header.event_type, header.body(stream)));
        stream = &stream[header.length..];
    }
    assert!(stream.is_empty());
    events
}

/// Runs every reader over the same bytes. Whatever validates must then read in full.
fn read_every_way(body: &[u8]) {
    let read_data = |valid: bool, format: Format, data: &[u8]| {
        let mut transcoder = Transcoder::new();
        let expanded = transcoder.expand(format, data).is_ok();
        let rewritten = transcoder.rewrite(format, data, &Features::default(), &[("n", 1.into())]).is_ok();
        let read = Properties::parse(data, format.style).is_ok_and(|area| area.iter().count() == area.len());
        assert!(!valid || format.compression != Compression::None || (expanded && rewritten && read));
    };
    PutIter::new(body).flatten().for_each(|put| read_data(put.validate().is_ok(), put.format, put.data));
    for push in PushIter::new(body).flatten() {
        read_data(push.validate().is_ok(), push.format, push.data);
        assert!(push.subscription_ids.count() > 0);
    }
    (0..32).filter_map(Format::from_byte).for_each(|format| read_data(false, format, body));
    AckIter::new(body).into_iter().for_each(|acks| assert_eq!(acks.len(), acks.count()));
    ConfirmIter::new(body).into_iter().for_each(|confirms| assert_eq!(confirms.len(), confirms.count()));
    ReceiptIter::new(body).into_iter().for_each(|receipts| assert!(receipts.count() <= body.len() / 32));
    for encoding in [Encoding::Ber, Encoding::Json] {
        if let Ok(control) = Control::decode(body, encoding) {
            assert_eq!(Control::decode(&control.encode(encoding), encoding), Ok(control));
        }
        let _ = (Negotiation::decode(body, encoding), Authentication::decode(body, encoding));
    }
}

fn value(kind: u8, number: i64, bytes: &[u8]) -> Value<'_> {
    match kind % 8 {
        0 => Value::Bool(number < 0),
        1 => Value::Char(number as i8),
        2 => Value::Short(number as i16),
        3 => Value::Int32(number as i32),
        4 => Value::Int64(number),
        5 => Value::String(bytes),
        6 => Value::Decimal(Decimal::new(number, bytes.len() as u32 % 29)),
        _ => Value::Binary(bytes),
    }
}

fn pack(format: Format, properties: &[(&str, Value<'_>)], payload: &[u8]) -> Vec<u8> {
    let plain = data_with(format.style, properties, payload);
    let clear = if format.hides_properties() { 0 } else { plain.len() - payload.len() };
    let mut data = plain[..clear].to_vec();
    if Compressor::new().compress(format.compression, &plain[clear..], &mut data) { data } else { plain }
}

#[test]
fn mutated_recordings_never_panic() {
    let events: Vec<_> = recordings().into_iter().map(|recorded| recorded.event).collect();
    proptest!(config(10_000), |(which: Index, changes in vec(any::<(Index, u8)>(), 1..4), cut: Option<Index>)| {
        let mut event = which.get(&events).clone();
        for (index, byte) in changes {
            *index.get_mut(&mut event) = byte;
        }
        let _ = frame(&event);
        let body = &event[8..];
        read_every_way(&body[..cut.map_or(body.len(), |cut| cut.index(body.len() + 1))]);
    });
}

#[test]
fn records_share_an_event_up_to_the_batch_limit() {
    let stream = written(|writer| {
        for size in [400_000, 400_000, 400_000, 2_000_000, 1] {
            writer.put(&Put::new(0, GUID, Format::PLAIN, &vec![0; size]));
        }
    });
    assert_eq!(events(&stream).iter().map(|(_, body)| PutIter::new(body).count()).collect::<Vec<_>>(), [2, 1, 1, 1]);
    assert_eq!(EventWriter::new().spare(), 0);
}

proptest! {
    #![proptest_config(config(500))]

    #[test]
    fn arbitrary_input_never_panics(
        bytes in vec(prop_oneof![0..12u8, any::<u8>()], 0..200),
        text in "(bmq://)?[a/.~?id=;:,é]{0,20}",
    ) {
        let _ = frame(&bytes);
        read_every_way(&bytes);
        if let Ok(uri) = Uri::parse(&text) {
            let query = uri.app_id().map(|app| format!("?id={app}")).unwrap_or_default();
            prop_assert_eq!(&format!("bmq://{}/{}{query}", uri.domain(), uri.queue()), &text);
        }
        prop_assert_eq!(Features::parse(&text), Features::default());
    }

    #[test]
    fn a_mixed_stream_reads_back_in_order(
        items in vec((0..6u8, any::<u32>(), any::<Option<u64>>(), vec(any::<u8>(), 1..40)), 0..30),
    ) {
        let (mut writer, mut stream, mut expected) = (EventWriter::new(), Vec::new(), Vec::new());
        for (kind, queue_id, epoch, data) in &items {
            let stamp = epoch.map(|epoch| Stamp { epoch, sequence: 1, arrival_ns: !epoch, lost: 3, attempts: 4, ..Stamp::default() });
            let header = PushHeader { queue_id: *queue_id, stamp, ..PushHeader::default() };
            let confirm = Confirm { queue_id: *queue_id, guid: GUID, sub_id: 1, position: stamp.map(|s| s.position()) };
            let ack = Ack { status: AckStatus::StorageFailure, correlation_id: queue_id >> 8, guid: GUID, queue_id: 1, cause: None };
            match kind {
                0 => writer.put(&Put::new(*queue_id, GUID, Format::PLAIN, data)),
                1 => writer.push(&header, data),
                2 => {
                    let padding = writer.push_header(&header, data.len());
                    stream.extend([&writer.take()[..], data, padding].concat());
                }
                3 => writer.ack(&ack),
                4 => writer.confirm(&confirm),
                _ => writer.reject(&confirm),
            }
            expected.push(match kind {
                0 => format!("{queue_id} {data:?}"),
                1 | 2 => format!("{queue_id} {stamp:?} {data:?}"),
                3 => format!("{ack:?}"),
                4 => format!("Confirm {confirm:?}"),
                _ => format!("Reject {confirm:?}"),
            });
        }
        stream.extend(writer.finished());

        let mut read = Vec::new();
        for (event_type, body) in events(&stream) {
            let put = |put: Put<'_>| format!("{} {:?}", put.queue_id, put.data);
            let push = |push: Push<'_>| format!("{} {:?} {:?}", push.queue_id, push.stamp, push.data);
            match event_type {
                EventType::Put => read.extend(PutIter::new(body).flatten().map(put)),
                EventType::Push => read.extend(PushIter::new(body).flatten().map(push)),
                EventType::Ack => read.extend(AckIter::new(body).unwrap().map(|ack| format!("{ack:?}"))),
                _ => read.extend(ConfirmIter::new(body).unwrap().map(|record| format!("{event_type:?} {record:?}"))),
            }
        }
        prop_assert_eq!(read, expected);
    }

    #[test]
    fn rewriting_keeps_properties_and_payload_for_every_reader(
        seeds in btree_map("[a-d]{1,2}", (any::<u8>(), any::<i64>(), vec(any::<u8>(), 0..9)), 1..12),
        format in select(&[0u8, 1, 2, 4, 5, 6, 28, 30][..]).prop_map(|byte| Format::from_byte(byte).unwrap()),
        (new_properties, lz4, adds) in any::<(bool, bool, bool)>(),
        payload in vec(any::<u8>(), 1..9).prop_map(|word| word.repeat(500)),
    ) {
        let seeds = seeds.iter().rev().filter(|_| format.style != PropertyStyle::None);
        let mut properties: Vec<_> =
            seeds.map(|(name, (kind, n, bytes))| (&name[..], value(*kind, *n, bytes))).collect();
        let data = pack(format, &properties, &payload);
        prop_assert_eq!(Put::new(0, GUID, format, &data).validate(), Ok(()));

        let extra = if adds { &[("a", Value::Int64(5))][..] } else { &[] };
        properties.retain(|(name, _)| !(adds && *name == "a"));
        properties.extend(extra);
        let reader = Features { new_properties, lz4, ..Features::ALL };
        let (mut first, mut second) = (Transcoder::new(), Transcoder::new());
        let (result, data) = first.rewrite(format, &data, &reader, extra).unwrap();
        prop_assert!(result.is_readable_by(&reader) && !result.hides_properties());
        if reader == Features::ALL && !format.hides_properties() {
            prop_assert_eq!(result.compression, format.compression);
        }
        let (result, data) = second.expand(result, data).unwrap();
        prop_assert_eq!(data, data_with(result.style, &properties, &payload));
        let area = Properties::parse(data, result.style).unwrap();
        prop_assert!(properties.iter().all(|&(name, value)| area.get(name) == Some(value)));
    }

    #[test]
    fn control_messages_read_back_in_both_encodings(
        (id, flags, limit) in any::<(i32, u64, i64)>(),
        shift in 0..64u32,
        text in "\\PC{0,200}",
    ) {
        let handle_parameters = QueueHandleParameters { uri: text.clone(), flags: flags >> shift, ..Default::default() };
        let consumers = vec![ConsumerInfo { max_unconfirmed_bytes: limit >> shift, ..Default::default() }; 2];
        let expression = Expression { version: ExpressionVersion::Version1, text: text[..].into() };
        let subscriptions = vec![Subscription { id: id as u32, expression, consumers }];
        let stream_parameters = StreamParameters { app_id: text, subscriptions };
        for request in [
            Body::CloseQueue(CloseQueue { handle_parameters, is_final: id < 0 }),
            Body::ConfigureStream(ConfigureStream { queue_id: flags as u32, stream_parameters }),
        ] {
            let control = Control::new(id, request);
            for encoding in [Encoding::Ber, Encoding::Json] {
                let event = written(|writer| writer.control(&control, encoding));
                prop_assert_eq!(frame(&event).unwrap().unwrap().encoding, encoding);
                prop_assert_eq!(&Control::decode(body(&event), encoding).unwrap(), &control);
            }
        }
    }
}
