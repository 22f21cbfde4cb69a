//! Traffic recorded between BlazingMQ 0.95 and its Python SDK 1.2.2, or a hand-made client in the `raw_` scenarios.
//!
//! Each line of `recordings.jsonl` is `[scenario, connection, direction, event in hex, reading]`. The reading comes
//! from a separate decoder, and is left out for an event seen before.

use serde_json::{Value as Json, json};
use tickspool_wire::control::{Authentication, Control, Message, Negotiation};
use tickspool_wire::*;

use crate::{body, hex, written};

pub(crate) struct Recorded {
    scenario: String,
    from_broker: bool,
    pub(crate) event: Vec<u8>,
    reading: Json,
}

pub(crate) fn recordings() -> Vec<Recorded> {
    let rows = include_str!("../recordings.jsonl").lines().map(|line| serde_json::from_str::<Json>(line).unwrap());
    rows.filter(|row| !row[4].is_null())
        .map(|row| Recorded {
            scenario: row[0].as_str().unwrap().into(),
            from_broker: row[2] != "c2b",
            event: hex(row[3].as_str().unwrap()),
            reading: row[4].clone(),
        })
        .collect()
}

/// Every key that was read has the same value in ours. We add defaults, and leave out empty arrays.
fn assert_covers(ours: &Json, reading: &Json) {
    match reading {
        Json::Object(fields) => fields.iter().for_each(|(key, value)| assert_covers(&ours[key], value)),
        Json::Array(items) => {
            assert_eq!(ours.as_array().map_or(0, Vec::len), items.len(), "{ours} against {reading}");
            items.iter().enumerate().for_each(|(index, item)| assert_covers(&ours[index], item));
        }
        _ => assert_eq!(ours, reading),
    }
}

fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn check_control(recorded: &Recorded, encoding: Encoding, message: &impl Message) -> Json {
    if recorded.from_broker && encoding == Encoding::Ber {
        assert_eq!(written(|writer| writer.control(message, encoding)), recorded.event, "the official bytes");
    }
    serde_json::from_slice(&message.encode(Encoding::Json)).unwrap()
}

fn read_data(format: Format, data: &[u8], reading: &Json) -> Json {
    let style = match (reading["flags"].as_u64().unwrap() & 2, reading["schemaWireId"].as_u64().unwrap()) {
        (0, _) => PropertyStyle::None,
        (_, 0) => PropertyStyle::Old,
        _ => PropertyStyle::New,
    };
    assert_eq!(format.style, style);
    let mut transcoder = Transcoder::new();
    let (_, expanded) = transcoder.expand(format, data).unwrap();
    let properties = Properties::parse(expanded, style).unwrap();
    let payload = &expanded[properties.area_len()..];
    assert!(payload.starts_with(reading["payloadStart"].as_str().unwrap_or_default().as_bytes()));

    let mut rewritten = Vec::new();
    write_properties(&mut rewritten, style, properties).unwrap();
    assert_eq!(rewritten, expanded[..properties.area_len()], "the official bytes");

    let properties = properties.iter().map(|(name, value)| {
        let (kind, bytes) = match value {
            Value::Bool(value) => ("BOOL", vec![value.into()]),
            Value::Char(value) => ("CHAR", value.to_be_bytes().into()),
            Value::Short(value) => ("SHORT", value.to_be_bytes().into()),
            Value::Int32(value) => ("INT32", value.to_be_bytes().into()),
            Value::Int64(value) => ("INT64", value.to_be_bytes().into()),
            Value::String(bytes) => ("STRING", bytes.into()),
            Value::Binary(bytes) => ("BINARY", bytes.into()),
            Value::Decimal(value) => panic!("no stock SDK writes a decimal, such as {value}"),
        };
        json!({"name": str::from_utf8(name).unwrap(), "type": kind, "hex": to_hex(&bytes)})
    });
    let mut ours = json!({
        "compression": format.compression as u8,
        "appDataLength": data.len(),
        "payloadLength": payload.len(),
        "properties": properties.collect::<Vec<_>>(),
    });
    // These have been checked above, or are by the caller.
    for key in ["flags", "schemaWireId", "payloadStart", "options"] {
        ours[key] = reading[key].clone();
    }
    ours
}

fn read(recorded: &Recorded) -> Json {
    let (header, body) = (frame(&recorded.event).unwrap().unwrap(), body(&recorded.event));
    let (encoding, reading) = (header.encoding, &recorded.reading);
    match header.event_type {
        EventType::Control if reading.get("rId").is_some() => {
            check_control(recorded, encoding, &Control::decode(body, encoding).unwrap())
        }
        EventType::Control => check_control(recorded, encoding, &Negotiation::decode(body, encoding).unwrap()),
        EventType::Authentication => check_control(recorded, encoding, &Authentication::decode(body, encoding).unwrap()),
        EventType::Put => Json::from_iter(PutIter::new(body).enumerate().map(|(index, put)| {
            let (put, reading) = (put.unwrap(), &reading[index]);
            put.validate().unwrap();
            assert_eq!(put.ack_requested, reading["flags"].as_u64().unwrap() & 1 != 0);
            let mut ours = read_data(put.format, put.data, reading);
            (ours["queueId"], ours["guid"]) = (put.queue_id.into(), to_hex(&put.guid.0).into());
            ours["crc32c"] = put.crc.into();
            ours
        })),
        EventType::Push => Json::from_iter(PushIter::new(body).enumerate().map(|(index, push)| {
            let (push, reading) = (push.unwrap(), &reading[index]);
            push.validate().unwrap();
            assert_eq!((push.out_of_order, push.stamp), (reading["flags"].as_u64().unwrap() & 4 != 0, None));
            let mut ours = read_data(push.format, push.data, reading);
            (ours["queueId"], ours["guid"]) = (push.queue_id.into(), to_hex(&push.guid.0).into());
            ours["options"][0]["ids"] = push.subscription_ids.collect();
            ours
        })),
        EventType::Ack => Json::from_iter(AckIter::new(body).unwrap().map(|ack| {
            let Ack { status, correlation_id, guid, queue_id, .. } = ack;
            let (status, guid) = (status as u8, to_hex(&guid.0));
            json!({"status": status, "correlationId": correlation_id, "guid": guid, "queueId": queue_id})
        })),
        EventType::Confirm => Json::from_iter(ConfirmIter::new(body).unwrap().map(|confirm| {
            json!({"queueId": confirm.queue_id, "guid": to_hex(&confirm.guid.0), "subQueueId": confirm.sub_id})
        })),
        EventType::HeartbeatRequest | EventType::HeartbeatResponse => json!([]),
        other => panic!("{other:?} in {}", recorded.scenario),
    }
}

#[test]
fn every_recorded_event_decodes_to_its_reading() {
    let recordings = recordings();
    assert!(recordings.len() > 300);
    for recorded in &recordings {
        println!("{}: {}", recorded.scenario, recorded.reading);
        assert_covers(&read(recorded), &recorded.reading);
    }
}

#[test]
fn conversion_to_the_old_style_gives_the_reference_brokers_bytes() {
    let events: Vec<_> = recordings().into_iter().filter(|recorded| recorded.scenario == "raw_old_style").collect();
    let bodies = |wanted| {
        let events = events.iter().map(|recorded| &recorded.event);
        events.filter(move |event| frame(event).unwrap().unwrap().event_type == wanted).map(|event| body(event))
    };
    let puts: Vec<_> = bodies(EventType::Put).flat_map(PutIter::new).flatten().collect();
    let pushes: Vec<_> = bodies(EventType::Push).flat_map(PushIter::new).flatten().collect();
    assert_eq!((puts.len(), pushes.len()), (2, 2));
    for (put, push) in puts.iter().zip(pushes) {
        let mut transcoder = Transcoder::new();
        assert_eq!(transcoder.rewrite(put.format, put.data, &Features::default(), &[]), Ok((push.format, push.data)));
    }
}
