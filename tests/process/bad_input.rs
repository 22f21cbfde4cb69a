//! Malformed events and requests: each is refused or skipped, and nobody else notices.

use tickspool_tests::{Broker, Connection, Dialect, Domain, Draft, Handle, QUEUE, Role, Want, host};
use tickspool_wire::control::{ClientType, Negotiation, StatusCategory};
use tickspool_wire::{AckStatus, DATA_EVENT_BYTES_MAX, Encoding, EventWriter};

use crate::assert_mentions;

const CONTROL: u8 = 1;
const PUT: u8 = 2;
const CONFIRM: u8 = 3;

fn header(kind: u8, length: usize) -> Vec<u8> {
    [(length as u32).to_be_bytes(), [0x40 + kind, 2, 0, 0]].concat()
}

fn event(kind: u8, body: &[u8]) -> Vec<u8> {
    [&header(kind, 8 + body.len()), body].concat()
}

/// Runs `offend` on each case beside a producer and a consumer, whose messages must keep flowing.
fn beside_healthy_clients<Case>(
    cases: impl IntoIterator<Item = Case>,
    mut offend: impl FnMut(&Broker, Case),
) -> Broker {
    let broker = Broker::with(Domain::priority());
    let (mut producer, mut consumer) = (broker.producer(QUEUE), broker.consumer(QUEUE));
    for (number, case) in (0u32..).zip(cases) {
        offend(&broker, case);
        producer.post(number);
        assert_eq!(consumer.receive().text(), number.to_string());
    }
    broker
}

#[test]
fn a_peer_that_does_not_begin_with_an_identity_is_dropped() {
    let mut nameless = EventWriter::new();
    let mut identity = Dialect::Cpp.identity([1; 6]);
    identity.client_type = ClientType::Unknown;
    nameless.control(&Negotiation::ClientIdentity(identity), Encoding::Ber);
    let openings = [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
        vec![0; 64],
        vec![0xff; 64],
        event(CONTROL, &[0x30, 0x80, 0xff, 0x01]),
        event(PUT, &[0; 40]),
        nameless.take().to_vec(),
    ];
    beside_healthy_clients(openings, |broker, bytes| {
        let mut connection = Connection::open(broker.address());
        connection.send(&bytes);
        connection.wait_for_close();
    });
}

#[test]
fn an_event_with_an_impossible_length_ends_that_connection_and_is_logged() {
    let headers = [
        header(PUT, 0),
        header(PUT, 4),
        header(PUT, DATA_EVENT_BYTES_MAX + 4),
        header(PUT, 0x7fff_fffc),
        header(CONTROL, 64 << 20),
        vec![0, 0, 0, 8, 0x42, 200, 0, 0],
    ];
    let broker = beside_healthy_clients(headers, |broker, bytes| {
        let mut connection = broker.producer(QUEUE).session.into_connection();
        connection.send(&bytes);
        connection.wait_for_close();
    });
    broker.wait_for_log("does the other end speak the BlazingMQ protocol?");
}

#[test]
fn a_well_framed_event_of_nonsense_harms_nobody_else() {
    let deep_ber = [0x30, 0x80].into_iter().chain([0xa1, 0x80].repeat(100_001)).collect::<Vec<_>>();
    let mut deep_json = event(CONTROL, format!("{{\"x\":{}\x01", "[".repeat(200_002)).as_bytes());
    deep_json[6] = 0x20;
    let mut events = vec![event(CONTROL, &deep_ber), deep_json];
    for kind in 0..20 {
        events.extend([event(kind, &[]), event(kind, &[0; 40]), event(kind, &[0xff; 40])]);
    }
    events.push(event(CONFIRM, &[0x16, 0, 0, 0, 1, 2, 3, 4]));
    beside_healthy_clients(events, |broker, bytes| {
        let mut connection = broker.producer(QUEUE).session.into_connection();
        connection.send(&bytes);
        connection.cut();
    });
}

#[test]
fn a_conversation_with_any_one_byte_spoilt_harms_nobody_else() {
    let broker = Broker::with(Domain::priority().in_memory());
    let (mut producer, mut consumer) = (broker.producer(QUEUE), broker.consumer(QUEUE));
    for offset in 0.. {
        let mut session = broker.session(Dialect::Native);
        let handle = session.open("bmq://test/target", Role::Both);
        session.configure(&handle, &[Want::all()]);
        session.post(&handle, "held");
        let held = session.receive().record();
        session.post(&handle, Draft::with("payload", "n", 1));
        session.reject(&held);
        session.confirm(&held);
        session.start_configure(&handle, &[Want::matching("n > 0")]);
        session.start_close(&handle, true);
        let mut bytes = session.take_output();
        let Some(byte) = bytes.get_mut(offset) else { break };
        *byte ^= [0xff, 0x01, 0x80][offset % 3];
        session.send(&bytes);
        session.into_connection().cut();

        producer.post(offset as u32);
        assert_eq!(consumer.receive().text(), offset.to_string());
    }
}

#[test]
fn a_length_that_is_only_announced_costs_no_memory() {
    const LIARS: usize = 64;
    let broker = Broker::with(Domain::priority());
    let mut liars: Vec<_> = (0..LIARS).map(|_| broker.producer(QUEUE)).collect();
    let before = ["VmHWM", "VmData"].map(|figure| host::memory_mib(broker.pid(), figure));
    for liar in &mut liars {
        // The ACK of the whole event in front shows that the broker has read the announcement behind it.
        liar.session.post(&liar.handle, "whole");
        let bytes = [liar.session.take_output(), header(PUT, 64 << 20), vec![0x10, 0xff, 0xff, 0xf0]].concat();
        liar.session.send(&bytes);
        assert_eq!(liar.session.ack().status, AckStatus::Success);
        liar.session.send(&[0; 1024]);
    }
    broker.consumer(QUEUE).expect(["whole"; LIARS]);
    let after = ["VmHWM", "VmData"].map(|figure| host::memory_mib(broker.pid(), figure));
    assert!(after.iter().zip(before).all(|(&after, before)| after < before + 64), "MiB: {before:?} to {after:?}");
}

#[test]
fn an_event_cut_short_by_a_dying_producer_stores_no_part_of_a_message() {
    let broker = Broker::with(Domain::priority());
    let mut producer = broker.producer(QUEUE);
    producer.session.post(&producer.handle, "x".repeat(1000));
    let bytes = producer.session.take_output();
    producer.session.send(&bytes[..500]);
    producer.crash();
    broker.producer(QUEUE).post("marker");
    broker.consumer(QUEUE).expect(["marker"]);
}

#[test]
fn an_unknown_domain_is_refused_by_name_and_the_session_goes_on() {
    let broker = Broker::with(Domain::priority());
    let mut session = broker.session(Dialect::Cpp);
    let status = session.try_open("bmq://no.such.domain/q", Role::Writer).unwrap_err();
    assert_eq!((status.category, status.code), (StatusCategory::Unknown, -1));
    assert_mentions(&status.message, &["no.such.domain.json"]);
    session.into_producer(QUEUE).post("hello");
}

#[test]
fn a_bad_uri_is_refused_with_its_fault_and_the_session_goes_on() {
    let broker = Broker::with(Domain::priority());
    let mut session = broker.session(Dialect::Cpp);
    let (long_queue, long_domain) = (format!("bmq://test/{}", "q".repeat(65)), format!("bmq://{}/q", "d".repeat(5000)));
    for (uri, fault) in [
        ("", "bmq://"),
        ("BMQ://test/q", "bmq://"),
        ("bmq://test", "queue"),
        ("bmq:///q", "domain"),
        ("bmq://test/a/b", "'/'"),
        ("bmq://test/a\nb", "'\\n'"),
        ("bmq://test/q?x=1", "?id="),
        (&long_queue, "64"),
        (&long_domain, "longer"),
    ] {
        let status = session.try_open(uri, Role::Writer).unwrap_err();
        assert_eq!(status.category, StatusCategory::Refused, "{uri:?}");
        assert_mentions(&status.message, &[fault]);
    }
    session.into_producer(QUEUE).post("hello");
}

#[test]
fn an_open_that_contradicts_itself_is_refused() {
    let broker = Broker::with(Domain::priority());
    let mut producer = broker.producer(QUEUE);
    let good = producer.session.handle("bmq://test/other", Role::Writer);
    for handle in [
        Handle { flags: 0, write_count: 0, ..good.clone() },
        Handle { flags: Handle::READ, ..good.clone() },
        Handle { write_count: -1, ..good.clone() },
        Handle { admin_count: 1, ..good.clone() },
        Handle { flags: Handle::WRITE | Handle::ADMIN, ..good.clone() },
        Handle { queue_id: u32::MAX, ..good.clone() },
        Handle { queue_id: producer.handle.queue_id, ..good.clone() },
    ] {
        let id = producer.session.start_open(&handle);
        let status = producer.session.outcome(id).expect_err(&format!("{handle:?}"));
        assert_eq!(status.category, StatusCategory::InvalidArgument, "{handle:?}");
    }
    producer.post("hello");
    broker.consumer(QUEUE).expect(["hello"]);
}

#[test]
fn a_configure_or_close_of_what_is_not_open_is_refused() {
    let broker = Broker::with(Domain::priority());
    let mut session = broker.session(Dialect::Cpp);
    let closed = session.open(QUEUE, Role::Reader);
    session.close(&closed, true);
    let never_opened = session.handle("bmq://test/other", Role::Reader);
    for handle in [closed, never_opened] {
        assert_eq!(session.try_configure(&handle, &[Want::all()]).unwrap_err().category, StatusCategory::Unknown);
        let id = session.start_close(&handle, true);
        assert_eq!(session.outcome(id).unwrap_err().category, StatusCategory::Unknown);
    }
    let writer = session.open(QUEUE, Role::Writer);
    session.try_configure(&writer, &[Want::all()]).unwrap_err();
}

#[test]
fn the_largest_ids_that_a_client_may_choose_work() {
    let broker = Broker::with(Domain::fanout(&["a"]));
    broker.producer(QUEUE).post("hello");
    let mut session = broker.session(Dialect::Cpp);
    let mut handle = Handle { queue_id: u32::MAX - 10, ..session.handle("bmq://test/q?id=a", Role::Reader) };
    handle.sub_id_info.as_mut().unwrap().sub_id = u32::MAX - 10;
    let id = session.start_open(&handle);
    session.outcome(id).unwrap();
    session.configure(&handle, &[Want::all().window(i64::MAX).window_bytes(i64::MAX)]);
    assert_eq!(session.receive().text(), "hello");
}

#[test]
fn an_unknown_admin_command_is_answered_in_words() {
    let broker = Broker::with(Domain::priority());
    assert_mentions(&broker.admin("help"), &["DOMAINS RECONFIGURE"]);
    assert_mentions(&broker.admin("MAKE TEA"), &["HELP"]);
    assert_mentions(&broker.admin("DOMAINS RECONFIGURE nowhere"), &["nowhere"]);
}

#[test]
fn a_domain_name_cannot_lead_out_of_the_domains_folder() {
    let broker = Broker::with(Domain::priority());
    broker.write_domain("../outside", Domain::priority());
    assert_ne!(broker.admin("DOMAINS RECONFIGURE ../outside").trim(), "SUCCESS");
    broker.write_domain("alias", r#"{"redirect": "../outside"}"#);
    broker.refusal("bmq://alias/q", Role::Writer);
    broker.refusal("bmq://../outside", Role::Writer);
}
