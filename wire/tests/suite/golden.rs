//! Bytes and texts that must never change.

use tickspool_wire::control::*;
use tickspool_wire::*;

use crate::{GUID, body, data_with, hex, written};

const NEW: Format = Format { style: PropertyStyle::New, compression: Compression::None };
const GUID_HEX: &str = "30313233343536373839616263646566";
const DATA_HEX: &str = "1b0000070002 180000000002 100000040001 6162 7879 6e 00000007 01 68656c6c6f 030303";

fn data() -> Vec<u8> {
    data_with(PropertyStyle::New, &[("ab", "xy".into()), ("n", 7.into())], b"hello")
}

#[test]
fn standard_events_have_the_official_layout() {
    let put = format!("00000050 42020000 30000012 00000009 00000000 {GUID_HEX} ad550e94 00010000 {DATA_HEX}");
    assert_eq!(written(|writer| writer.put(&Put::new(0, GUID, NEW, &data()))), hex(&put));

    let header = PushHeader { subscription_id: 1, guid: GUID, format: NEW, ..PushHeader::default() };
    let push = format!("00000054 44020000 20000013 00000208 00000000 {GUID_HEX} 00010000 04000002 00000001 {DATA_HEX}");
    assert_eq!(written(|writer| writer.push(&header, &data())), hex(&push));

    let ack = Ack { status: AckStatus::LimitBytes, correlation_id: 0x010203, guid: GUID, queue_id: 9, cause: None };
    let expected = format!("00000024 45020000 16000000 02010203 {GUID_HEX} 00000009");
    assert_eq!(written(|writer| writer.ack(&ack)), hex(&expected));

    let confirm = Confirm { queue_id: 2, guid: GUID, sub_id: 1, position: None };
    let expected = format!("00000024 43020000 16000000 00000002 {GUID_HEX} 00000001");
    assert_eq!(written(|writer| writer.confirm(&confirm)), hex(&expected));

    assert_eq!(written(EventWriter::heartbeat_request), hex("00000008 4b020000"));
    assert_eq!(written(EventWriter::heartbeat_response), hex("00000008 4c020000"));
}

#[test]
fn extended_events_have_the_documented_layout() {
    let stamp = Stamp { epoch: 0xe, sequence: 0x5, arrival_ns: 0xa, lost: 3, attempts: 2, ..Stamp::default() };
    let format = Format { style: PropertyStyle::None, compression: Compression::Lz4 };
    let header = PushHeader {
        queue_id: 9,
        subscription_id: 1,
        guid: GUID,
        format,
        out_of_order: true,
        stamp: Some(stamp),
        crc: None,
    };
    let expected = format!(
        "00000050 44020000 40000012 000002ef 00000009 {GUID_HEX} 00000200
         000000000000000e 0000000000000005 000000000000000a 00000003 04000002 00000001 78030303"
    );
    assert_eq!(written(|writer| writer.push(&header, b"x")), hex(&expected));

    let expected = format!(
        "00000054 44020000 40000013 000002f0 00000009 {GUID_HEX} 00000200
         000000000000000e 0000000000000005 000000000000000a 00000003 c1c2c3c4 04000002 00000001 78030303"
    );
    let checked = written(|writer| writer.push(&PushHeader { crc: Some(0xc1c2_c3c4), ..header }, b"x"));
    assert_eq!(checked, hex(&expected));
    let push = PushIter::new(&checked[8..]).next().unwrap().unwrap();
    assert_eq!(push.validate(), Err(MessageError::Crc { stated: 0xc1c2_c3c4, actual: crc32c(b"x") }));

    let position = Position { epoch: 0xe, sequence: 0x5 };
    let mark = Mark { queue_id: 9, sub_id: 1, kind: MarkKind::Lost { first: 3 }, position };
    let expected =
        hex("00000030 72020000 19000000 00000009 00000001 000000000000000e 0000000000000005 0000000000000003 04000000");
    assert_eq!(written(|writer| writer.mark(&mark)), expected);
    for kind in 0..=8 {
        let mut event = expected.clone();
        event[44] = kind;
        let read = MarkIter::new(&event[8..]).unwrap().next();
        assert_eq!(read.map(|mark| written(|writer| writer.mark(&mark))[44]), (kind < 8).then_some(kind));
    }

    let cause = AckCause::TooLarge(0x123);
    let ack = Ack { status: cause.status(), correlation_id: 0, guid: GUID, queue_id: 9, cause: Some(cause) };
    let expected = format!("00000030 45020000 19000000 06000000 {GUID_HEX} 00000009 00000006 0000000000000123");
    assert_eq!(written(|writer| writer.ack(&ack)), hex(&expected));
    for code in 1..=24 {
        let mut event = hex(&expected);
        event[39] = code;
        let ack = AckIter::new(&event[8..]).unwrap().next().unwrap();
        assert_eq!(ack.cause.is_some(), code <= 23);
        assert!(ack.cause.is_none() || written(|writer| writer.ack(&ack))[39] == code);
    }

    let mut put = Put::new(9, GUID, Format::PLAIN, b"x");
    let step = Step { producer: 1, after: 2, reaches: Progress { number: 3, digest: 4 } };
    (put.crc, put.is_numbered, put.step) = (0xc1c2_c3c4, true, Some(step));
    let expected = hex(&format!(
        "00000050 42020000 10000012 00000011 00000009 {GUID_HEX} c1c2c3c4 00000003
         0000000000000001 0000000000000002 0000000000000003 0000000000000004 78030303"
    ));
    assert_eq!(written(|writer| writer.put(&put)), expected);
    let read = PutIter::new(&expected[8..]).next().unwrap().unwrap();
    assert_eq!((read.is_numbered, read.step, read.data), (true, Some(step), &b"x"[..]));
    assert_eq!(written(EventWriter::no_leader), hex("00000008 71020000"));

    let reject = Confirm { queue_id: 9, guid: GUID, sub_id: 1, position: Some(stamp.position()) };
    let expected = format!("00000034 4d020000 1a000000 00000009 {GUID_HEX} 00000001 000000000000000e 0000000000000005");
    assert_eq!(written(|writer| writer.reject(&reject)), hex(&expected));

    let expected = format!("00000034 43020000 1a010000 00000009 {GUID_HEX} 00000001 000000000000000e 0000000000000005");
    assert_eq!(written(|writer| writer.confirm_for_receipt(&reject)), hex(&expected));
    assert!(ConfirmIter::new(body(&hex(&expected))).unwrap().wants_receipt());

    let receipt =
        Receipt { queue_id: 9, sub_id: 1, first: stamp.position(), count: 3, outcome: ConfirmOutcome::Foreign };
    let expected =
        hex("0000002c 70020000 18000000 00000009 00000001 000000000000000e 0000000000000005 00000003 02000000");
    assert_eq!(written(|writer| writer.receipt(&receipt)), expected);
    assert!(ReceiptIter::new(body(&expected)).unwrap().eq([receipt]));

    let mut block = Vec::new();
    assert!(Compressor::new().compress(Compression::Lz4, &[7; 0x0403], &mut block));
    assert_eq!(block[..4], [3, 4, 0, 0]);
}

#[test]
fn format_bytes_are_stable() {
    let known: Vec<u8> =
        (0..=255).filter(|&byte| Format::from_byte(byte).is_some_and(|f| f.to_byte() == byte)).collect();
    assert_eq!(known, [0, 1, 2, 4, 5, 6, 28, 29, 30]);
    assert_eq!(Format { style: PropertyStyle::New, compression: Compression::Zlib }.to_byte(), 6);
}

#[test]
fn guids_have_the_layout_of_the_cpp_sdk() {
    let guid = Guid::from_parts(1, 0x8aabcc, [0x98, 0xd8, 0xfd, 0xc9, 0xac, 0x05]);
    assert_eq!(guid.to_string(), "400001000000008AABCC98D8FDC9AC05");
    assert_eq!((guid.version(), guid.counter(), guid.tick(), guid.client_id()[0]), (1, 1, 0x8aabcc, 0x98));
    assert_eq!(Guid::from_parts(u32::MAX, u64::MAX, [0; 6]).to_string(), "7FFFFFFFFFFFFFFFFFFF000000000000");
}

#[test]
fn extensions_are_shown_only_to_a_client_that_lists_them() {
    const STANDARD: &str = "PROTOCOL_ENCODING:BER,JSON;MPS:MESSAGE_PROPERTIES_EX;SUBSCRIPTIONS:CONFIGURE_STREAM";
    let java = Features::parse("PROTOCOL_ENCODING:JSON;MPS:MESSAGE_PROPERTIES_EX;HA:X;PROTOCOL_ENCODING:BER");
    assert_eq!((java.encoding(), java.answer().to_string()), (Encoding::Json, STANDARD.into()));
    assert_eq!(Features::parse("").encoding(), Encoding::Ber);

    let all = format!("{STANDARD};COMPRESSION:LZ4;TICKSPOOL:SEQUENCE,REJECT,RECEIPT,EXCLUSIVE");
    assert_eq!(Features::parse(&all).answer().to_string(), all);
}

#[test]
fn json_ignores_unknown_keys_and_keeps_text_as_text() {
    let java = br#"{"x":[{}],"configureQueueStream":{"qId":3,"streamParameters":{"qId":0}},"rId":7}"#;
    let request = ConfigureQueueStream { queue_id: 3, ..Default::default() };
    assert_eq!(request.stream_parameters.consumer_priority, NO_PRIORITY);
    assert_eq!(Control::decode(java, Encoding::Json), Ok(Control::new(7, Body::ConfigureQueueStream(request))));

    let status = Control::new(1, Body::Status(Status::new(StatusCategory::Refused, -1, "\"\n")));
    let expected = br#"{"rId":1,"status":{"category":"E_REFUSED","code":-1,"message":"\"\n"}}"#;
    assert_eq!(status.encode(Encoding::Json), expected);
    assert_eq!(Control::new(7, Body::Disconnect(Empty {})).encode(Encoding::Json), br#"{"rId":7,"disconnect":{}}"#);

    let basic = AuthenticationRequest { mechanism: "BASIC".into(), data: Some("a:b".into()) };
    let text = br#"{"authenticationRequest":{"mechanism":"BASIC","data":"YTpi"}}"#;
    assert_eq!(Authentication::decode(text, Encoding::Json), Ok(Authentication::Request(basic)));
}

#[test]
fn ber_takes_definite_lengths_any_order_and_unknown_tags() {
    // The choice comes first, then a nested unknown field, one with a long tag, and the id with a long-form length.
    let bytes = hex("3017 a102 a100  a980 a080 800101 0000 0000  9f810500  80810107");
    let bytes = [&[0x30, bytes.len() as u8 - 2], &bytes[2..]].concat();
    assert_eq!(Control::decode(&bytes, Encoding::Ber), Ok(Control::new(7, Body::Disconnect(Empty {}))));
}

#[test]
fn an_expression_that_is_not_utf8_is_echoed_unchanged() {
    let expression = Expression { version: ExpressionVersion::Version1, text: Text(b"a == \"\xff\"".into()) };
    let subscriptions = vec![Subscription { id: u32::MAX, expression, consumers: Vec::new() }];
    let stream_parameters = StreamParameters { subscriptions, ..Default::default() };
    let request = Control::new(1, Body::ConfigureStream(ConfigureStream { queue_id: 0, stream_parameters }));
    let event = written(|writer| writer.control(&request, Encoding::Ber));
    assert_eq!(Control::decode(body(&event), Encoding::Ber), Ok(request));
}

#[test]
fn every_form_of_push_option_gives_its_subscription_ids() {
    for (options, ids) in [
        ("", vec![0]),
        ("0e000085", vec![0]),
        ("08000002 67030303 04000003 00000005 00000006", vec![5, 6]),
        ("0c400005 00000005 80000000 00000006 80000000", vec![5, 6]),
    ] {
        let words = hex(options).len() / 4;
        let raw = hex(&format!("{:08x} {words:06x}08 00000000 {GUID_HEX} 00000000 {options} 78030303", 9 + words));
        let push = PushIter::new(&raw).next().unwrap().unwrap();
        assert_eq!((push.validate(), push.data), (Ok(()), &b"x"[..]));
        assert_eq!(push.subscription_ids.collect::<Vec<_>>(), ids);
    }
}

#[test]
fn a_uri_gives_its_parts() {
    let uri = Uri::parse("bmq://my.domain.~lcl-1/q_1.x?id=app-2").unwrap();
    assert_eq!((uri.domain(), uri.queue(), uri.app_id()), ("my.domain.~lcl-1", "q_1.x", Some("app-2")));
    assert_eq!(Uri::parse(uri.canonical()).unwrap().app_id(), None);
    assert!(is_valid_domain(uri.domain()) && !is_valid_domain("a/b"));
    assert!(is_valid_app_id("app-2") && !is_valid_app_id(""));
}
