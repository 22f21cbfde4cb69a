//! Bad input gets the right error, in bounded memory, and takes nothing else with it.

use tickspool_wire::control::{Control, DecodeError, Negotiation};
use tickspool_wire::*;

use crate::{GUID, data_with, hex, raw_put};

const NEW: Format = Format { style: PropertyStyle::New, compression: Compression::None };

fn patched(mut bytes: Vec<u8>, offset: usize, byte: u8) -> Vec<u8> {
    bytes[offset] = byte;
    bytes
}

#[test]
fn a_bad_event_length_is_refused_before_the_body_arrives() {
    assert_eq!(frame(&hex("00000010 420200")), Ok(None));
    assert_eq!(frame(&hex("04200000 42020000")), Ok(None));
    assert!(matches!(
        frame(&hex("04200000 41020000")),
        Err(FrameError::TooLong { limit: CONTROL_EVENT_BYTES_MAX, .. })
    ));
    assert!(matches!(frame(&hex("80000010 42020000")), Err(FrameError::TooLong { .. })));
    assert!(matches!(frame(b"GET / HTTP/1.1"), Err(FrameError::TooLong { .. })));
    assert!(matches!(frame(&hex("00000004 42020000")), Err(FrameError::BadLength { .. })));
    assert!(matches!(frame(&hex("00000008 42000000")), Err(FrameError::BadLength { .. })));
}

#[test]
fn a_bad_put_is_named_and_hides_none_of_its_neighbours() {
    let good = || raw_put(Format::PLAIN, b"hello");
    let two = || data_with(PropertyStyle::New, &[("b", 1.into()), ("a", 2.into())], b"x");
    let old_lz4 = Format { style: PropertyStyle::Old, compression: Compression::Lz4 };
    let cases = [
        (raw_put(Format::PLAIN, b""), MessageError::Empty),
        (raw_put(NEW, &two()[..two().len() - 1]), MessageError::Empty),
        (raw_put(Format::PLAIN, &vec![0; DATA_BYTES_MAX + 1]), MessageError::TooLarge(DATA_BYTES_MAX + 1)),
        (patched(good(), 36, b'j'), MessageError::Crc { stated: crc32c(b"hello"), actual: crc32c(b"jello") }),
        (patched(good(), 7, 2 << 5 | 9), MessageError::UnknownCompression(2)),
        (patched(good(), 33, 1), MessageError::SchemaWithoutProperties),
        (patched(good(), 43, 5), MessageError::Padding),
        (patched(good(), 5, 1), MessageError::Layout),
        (raw_put(old_lz4, b"hello"), MessageError::Lz4WithOldProperties),
        (raw_put(NEW, b"hello"), PropertyError::Area.into()),
        (raw_put(NEW, &patched(two(), 5, 0)), PropertyError::Count.into()),
        (raw_put(NEW, &patched(two(), 18, b'a')), PropertyError::Duplicate.into()),
        (raw_put(NEW, &patched(two(), 6, 5 << 2)), PropertyError::Value(0).into()),
        (raw_put(NEW, &patched(two(), 17, 0)), PropertyError::Name(1).into()),
        (raw_put(NEW, &patched(two(), 15, 99)), PropertyError::Bounds(0).into()),
        (raw_put(Format { style: PropertyStyle::Old, ..NEW }, &two()), PropertyError::Value(0).into()),
    ];
    for (bad, error) in cases {
        let body = [good(), bad, good()].concat();
        let results: Vec<_> =
            PutIter::new(&body).flatten().map(|put| (put.queue_id, put.guid, put.validate())).collect();
        assert_eq!(results, [(7, GUID, Ok(())), (7, GUID, Err(error)), (7, GUID, Ok(()))]);
    }
}

#[test]
fn a_bad_message_length_ends_the_iteration() {
    let good = raw_put(Format::PLAIN, b"hello");
    for words in [0, 2, 200] {
        let body = [good.clone(), patched(good.clone(), 3, words), good.clone()].concat();
        assert_eq!(PutIter::new(&body).map(|put| put.is_ok()).collect::<Vec<_>>(), [true, false]);
    }
    for body in ["", "10000000", "06000000", "16000000 00000000"] {
        assert!(AckIter::new(&hex(body)).is_err() && ConfirmIter::new(&hex(body)).is_err());
    }
}

#[test]
fn unwritable_properties_leave_the_buffer_alone() {
    let names: Vec<String> = (0..256).rev().map(|index| format!("p{index}")).collect();
    let write = |names: &[String]| {
        let mut out = vec![1];
        let result = write_properties(&mut out, PropertyStyle::New, names.iter().map(|name| (name, Value::Bool(true))));
        assert!(result.is_ok() || out == [1]);
        result
    };
    assert_eq!(write(&names[..255]), Ok(PropertyStyle::New));
    assert_eq!(write(&names), Err(PropertyError::Count));
    assert_eq!(write(&[&names[..200], &names[..1]].concat()), Err(PropertyError::Duplicate));
    assert_eq!(write(&["x".repeat(4096)]), Err(PropertyError::Name(0)));
}

#[test]
fn expansion_stops_at_the_limit() {
    let zeros = vec![0; DATA_BYTES_MAX + 1];
    for compression in [Compression::Zlib, Compression::Lz4] {
        for (size, result) in [(DATA_BYTES_MAX, Ok(())), (DATA_BYTES_MAX + 1, Err(ExpandError::TooLarge))] {
            let (mut packed, mut out) = (Vec::new(), Vec::new());
            assert!(Compressor::new().compress(compression, &zeros[..size], &mut packed));
            assert_eq!(Decompressor::new().expand(compression, &packed, &mut out), result);
            assert_eq!(out.len(), if result.is_ok() { size } else { 0 });
            assert!(out.capacity() <= DATA_BYTES_MAX + 1);
        }
    }
}

#[test]
fn corrupt_data_is_refused_without_trusting_its_announced_size() {
    let mut decompressor = Decompressor::new();
    for compression in [Compression::Zlib, Compression::Lz4] {
        let (mut packed, mut out) = (Vec::new(), Vec::new());
        assert!(Compressor::new().compress(compression, &[7; 5000], &mut packed));
        let claims_48_mib = patched(packed.clone(), 3, 3);
        for bad in [&packed[..packed.len() - 1], &[&packed[..], b"x"].concat(), &claims_48_mib, &[]] {
            assert_eq!(decompressor.expand(compression, bad, &mut out), Err(ExpandError::Corrupt));
            assert!(out.is_empty() && out.capacity() < 1 << 20);
        }
        assert_eq!((decompressor.expand(compression, &packed, &mut out), out), (Ok(()), vec![7; 5000]));
    }
}

#[test]
fn deep_nesting_and_unknown_values_are_refused() {
    let deep = [hex("3080"), hex("a980").repeat(100_000)].concat();
    assert_eq!(Control::decode(&deep, Encoding::Ber), Err(DecodeError::Ber("values are nested too deeply")));
    let deep = format!("{{\"x\":{}", "[".repeat(100_000));
    assert!(Control::decode(deep.as_bytes(), Encoding::Json).is_err());
    let unknown_language = hex("3007 a005 a003 8a0109");
    assert_eq!(
        Negotiation::decode(&unknown_language, Encoding::Ber),
        Err(DecodeError::Ber("an unknown ClientLanguage"))
    );
}

#[test]
fn a_bad_uri_names_the_position_and_the_cause() {
    let long = format!("bmq://d/{}", "q".repeat(65));
    for (text, position, kind) in [
        ("http://d/q", 0, UriErrorKind::Scheme),
        ("bmq:///q", 6, UriErrorKind::Missing("domain")),
        ("bmq://d", 7, UriErrorKind::Missing("queue name")),
        ("bmq://d.~a.b/q", 10, UriErrorKind::Character("tier", '.')),
        ("bmq://d/q/r", 9, UriErrorKind::Character("queue name", '/')),
        ("bmq://d/é", 8, UriErrorKind::Character("queue name", 'é')),
        ("bmq://d/q?app=a", 9, UriErrorKind::Query),
        ("bmq://d/q?id=", 13, UriErrorKind::Missing("app id")),
        (&long, 72, UriErrorKind::QueueTooLong),
    ] {
        let error = Uri::parse(text).unwrap_err();
        assert_eq!((error.position, error.kind), (position, kind), "{text}");
    }
}
