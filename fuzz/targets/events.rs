//! A stream of events in either direction. Each record that reads must be written and read again as the same.
//!
//! A PUT's CRC is set right before it is checked, and an event that runs past the input is read as far as it goes.

#![no_main]

use bytes::Bytes;
use tickspool_wire::{
    AckIter, Compression, ConfirmIter, EventHeader, EventType, EventWriter, Features, Format, Properties, PushHeader,
    PushIter, Put, PutIter, ReceiptIter, Transcoder, Value, crc32c, frame,
};

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let mut rest = stream;
    while let Ok(Some(header)) = EventHeader::peek(rest) {
        assert_eq!(frame(rest), Ok((header.length <= rest.len()).then_some(header)));
        let event = rest.split_off(..header.length.min(rest.len())).unwrap();
        let body = event.get(header.header_length..).unwrap_or_default();
        match header.event_type {
            EventType::Put => PutIter::new(body).flatten().for_each(check_put),
            EventType::Push => check_pushes(body),
            _ => check_records(header.event_type, body),
        }
    }
});

fn written(write: impl FnOnce(&mut EventWriter)) -> Bytes {
    let mut writer = EventWriter::new();
    write(&mut writer);
    let event = writer.take();
    let header = frame(&event).unwrap().unwrap();
    assert_eq!(header.length, event.len());
    event.slice(header.header_length..)
}

fn check_put(mut put: Put<'_>) {
    assert!(put.validate().is_err() || put.crc == crc32c(put.data));
    put.crc = crc32c(put.data);
    if put.validate().is_ok() {
        let body = written(|writer| writer.put(&put));
        let again = PutIter::new(&body).next().unwrap().unwrap();
        assert_eq!(again.validate(), Ok(()));
        let fields = |put: &Put<'_>| (put.queue_id, put.guid, put.ack_requested, put.format, put.data.to_vec());
        assert_eq!(fields(&again), fields(&put));
        check_data(put.format, put.data);
    }
}

fn check_pushes(body: &[u8]) {
    for push in PushIter::new(body).flatten().filter(|push| push.validate().is_ok()) {
        let header = PushHeader {
            queue_id: push.queue_id,
            subscription_id: push.subscription_ids.clone().last().expect("a PUSH is for some subscription"),
            guid: push.guid,
            format: push.format,
            out_of_order: push.out_of_order,
            stamp: push.stamp,
            crc: push.crc,
        };
        let body = written(|writer| writer.push(&header, push.data));
        let again = PushIter::new(&body).next().unwrap().unwrap();
        assert_eq!((again.queue_id, again.guid, again.format), (push.queue_id, push.guid, push.format));
        assert_eq!((again.out_of_order, again.stamp, again.data), (push.out_of_order, push.stamp, push.data));
        assert!(again.subscription_ids.eq([header.subscription_id]));
        check_data(push.format, push.data);
    }
}

fn check_records(event_type: EventType, body: &[u8]) {
    macro_rules! round_trip {
        ($iterator:ident, $write:ident) => {
            for record in $iterator::new(body).into_iter().flatten() {
                assert!($iterator::new(&written(|writer| writer.$write(&record))).unwrap().eq([record]));
            }
        };
    }
    match event_type {
        EventType::Ack => round_trip!(AckIter, ack),
        EventType::Confirm => round_trip!(ConfirmIter, confirm),
        EventType::Reject => round_trip!(ConfirmIter, reject),
        EventType::Receipt => round_trip!(ReceiptIter, receipt),
        _ => {}
    }
}

/// Data that expands must keep its properties and payload when it is rewritten for any reader.
fn check_data(format: Format, data: &[u8]) {
    let (mut expander, mut rewriter, mut checker) = <(Transcoder, Transcoder, Transcoder)>::default();
    let expanded = expander.expand(format, data).map(contents);
    assert!(expanded.is_ok() || format.compression != Compression::None);
    for reader in [Features::default(), Features::ALL.standard(), Features::ALL] {
        let rewritten = rewriter.rewrite(format, data, &reader, &[]);
        if let Ok(expanded) = &expanded {
            let (format, data) = rewritten.unwrap();
            assert!(format.is_readable_by(&reader));
            assert_eq!(checker.expand(format, data).map(contents).as_ref(), Ok(expanded));
        }
    }
}

fn contents((format, data): (Format, &[u8])) -> (Vec<(&[u8], Value<'_>)>, &[u8]) {
    let properties = Properties::parse(data, format.style).unwrap();
    (properties.iter().collect(), &data[properties.area_len()..])
}
