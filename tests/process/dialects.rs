//! The official SDKs' ways of speaking, and the races that would crash them. Each session checks all that it hears.

use std::collections::HashSet;

use tickspool_tests::{
    Broker, Connection, Dialect, Domain, Draft, Endpoint, Handle, Load, QUEUE, Role, Session, Setup, Want, wait_for,
};
use tickspool_wire::control::{Body, ClientIdentity, ClientType, Control, Negotiation, OpenQueue, SubQueueIdInfo};
use tickspool_wire::{
    AckStatus, Compression, Encoding, EventType, EventWriter, Format, Guid, PropertyStyle, Put, Value,
};

const PROPERTIES: [(&str, Value<'_>); 3] =
    [("sym", Value::String(b"VOD.L")), ("qty", Value::Int32(300)), ("note", Value::String(b""))];

#[test]
fn a_stock_sdk_is_offered_the_standard_features_and_no_extension() {
    let broker = Broker::with(Domain::priority());
    for dialect in [Dialect::Cpp, Dialect::Java] {
        let greeting = broker.session(dialect).greeting();
        let standard = "PROTOCOL_ENCODING:BER,JSON;MPS:MESSAGE_PROPERTIES_EX;SUBSCRIPTIONS:CONFIGURE_STREAM";
        assert_eq!(greeting.broker_identity.features, standard);
        assert_eq!((greeting.broker_identity.client_type, greeting.is_deprecated_sdk), (ClientType::Broker, false));
    }
}

#[test]
fn an_open_tells_the_routing_mode_and_the_deduplication_time() {
    let broker = Setup::with(Domain::priority().set("deduplicationTimeMs", 1234))
        .domain("fanout", Domain::fanout(&["a"]))
        .domain("broadcast", Domain::broadcast())
        .start();
    let mut session = broker.session(Dialect::Cpp);
    for (domain, flags, time) in [("test", 2, 1234), ("fanout", 10, 300_000), ("broadcast", 7, 300_000)] {
        let handle = session.handle(&format!("bmq://{domain}/q"), Role::Writer);
        let id = session.start_open(&handle);
        let Ok(Body::OpenQueueResponse(response)) = session.outcome(id) else { panic!("{domain} did not open") };
        assert_eq!((response.routing_configuration.flags, response.deduplication_time_ms), (flags, time));
    }
}

#[test]
fn a_java_client_gets_its_correlation_ids_back_with_guids_from_the_broker() {
    let mut broker = Broker::with(Domain::priority());
    let mut guids = Vec::new();
    // Each producer counts from 1, so only the broker can keep their messages apart, also across a restart.
    for round in 0..3 {
        let mut producer = broker.session(Dialect::Java).into_producer(QUEUE);
        for number in 0..3 {
            producer.session.post(&producer.handle, round * 3 + number);
        }
        for correlation_id in 1..=3 {
            let ack = producer.session.ack();
            assert_eq!((ack.status, ack.correlation_id), (AckStatus::Success, correlation_id));
            guids.push(ack.guid);
        }
        if round == 1 {
            broker.crash_and_restart();
        }
    }
    assert_eq!(guids.iter().filter(|guid| !guid.is_zero()).collect::<HashSet<_>>().len(), 9);
    let mut consumer = broker.session(Dialect::Java).into_consumer(QUEUE, &[Want::all()]);
    let deliveries = consumer.expect(0..9);
    assert_eq!(Vec::from_iter(deliveries.iter().map(|delivery| delivery.guid)), guids);
    consumer.confirm(&deliveries[..8]);
    consumer.close();
    broker.consumer(QUEUE).expect([8]);
}

#[test]
fn a_java_client_gets_no_ack_without_a_correlation_id_and_gets_the_id_with_a_nack() {
    let broker = Broker::with(Domain::priority().queue_messages(2));
    let mut producer = broker.session(Dialect::Java).into_producer(QUEUE);
    producer.session.post(&producer.handle, Draft::from("quiet").without_ack());
    producer.session.post(&producer.handle, Draft::from("also quiet").without_ack());
    for (draft, status, correlation_id) in [("over", AckStatus::LimitMessages, 3), ("", AckStatus::Unknown, 4)] {
        producer.session.post(&producer.handle, draft);
        let ack = producer.session.ack();
        assert_eq!((ack.status, ack.correlation_id), (status, correlation_id));
    }
    assert_eq!(producer.close().take_acks(), []);
    broker.consumer(QUEUE).expect(["quiet", "also quiet"]);
}

#[test]
fn the_older_configure_request_serves_each_app_under_its_sub_id() {
    let broker = Broker::with(Domain::fanout(&["a", "b"]));
    let mut session = broker.session(Dialect::OldJava);
    let readers = ["a", "b"].map(|app| session.open(&format!("{QUEUE}?id={app}"), Role::Reader));
    readers.iter().for_each(|reader| session.configure(reader, &[Want::all()]));
    let mut producer = broker.producer(QUEUE);
    producer.post("both");
    let sub_ids = HashSet::from([session.receive().sub_id, session.receive().sub_id]);
    assert_eq!(sub_ids, HashSet::from([1, 2]));

    session.configure(&readers[0], &[]);
    producer.post("only b");
    assert_eq!(session.receive().sub_id, 2);
    session.barrier(&readers[1]);
    assert!(session.take_deliveries().is_empty());
}

#[test]
fn properties_of_either_style_reach_consumers_of_either_style() {
    let broker = Broker::with(Domain::fanout(&["old", "new", "choosy"]));
    let payload = "tick ".repeat(400);
    let mut producer = broker.producer(QUEUE);
    for style in [PropertyStyle::Old, PropertyStyle::New] {
        for compression in [Compression::None, Compression::Zlib] {
            producer.post(Draft::encoded(&payload, &PROPERTIES, style, compression));
        }
    }
    for (app, dialect, want) in [
        ("old", Dialect::OldJava, Want::all()),
        ("new", Dialect::Java, Want::all()),
        ("choosy", Dialect::Cpp, Want::matching("sym == \"VOD.L\" && qty == 300")),
    ] {
        let mut consumer = broker.session(dialect).into_consumer(&format!("{QUEUE}?id={app}"), &[want]);
        for delivery in consumer.expect([&payload; 4]) {
            assert_eq!(Vec::from_iter(delivery.properties()), PROPERTIES.map(|(name, value)| (name.as_bytes(), value)));
        }
    }
}

#[test]
fn a_producers_schema_ids_are_neither_trusted_nor_passed_on() {
    let broker = Broker::with(Domain::priority());
    let mut consumer = broker.subscriber(QUEUE, &[Want::matching("exists(x_y)")]);
    let mut producer = broker.producer(QUEUE);
    // The Python SDK gives these two sets of names one id: 3 defines schema 1, and 2 refers to it.
    let pair = Draft::new("pair", &[("x", Value::Int32(1)), ("y", Value::Int32(2))]);
    for (draft, wire_id) in [(pair, 3), (Draft::with("single", "x_y", 1), 2)] {
        producer.session.post(&producer.handle, draft);
        let mut bytes = producer.session.take_output();
        bytes[8 + 33] = wire_id;
        producer.session.send(&bytes);
        assert_eq!(producer.session.ack().status, AckStatus::Success);
    }
    consumer.expect(["single"]);
}

#[test]
fn under_load_no_push_strays_across_the_answer_to_a_configure_close_or_disconnect() {
    for domain in [Domain::priority(), Domain::broadcast()] {
        let broker = Broker::with(domain);
        let load = Load::start(broker.config().reconnect(false), QUEUE, 0);
        for round in 0..8 {
            let mut session = broker.session(if round < 4 { Dialect::Cpp } else { Dialect::Java });
            if round % 2 == 1 {
                // This takes the connection to the other shard.
                session.open("bmq://test/elsewhere", Role::Writer);
            }
            for is_last in [false, true] {
                let reader = session.open(QUEUE, Role::Reader);
                for _ in 0..3 {
                    let pipelined = [(); 2].map(|()| session.start_configure(&reader, &[Want::all().window(200)]));
                    pipelined.into_iter().for_each(|id| drop(session.outcome(id).unwrap()));
                    let first = session.receive();
                    for delivery in session.take_deliveries().iter().chain([&first]) {
                        session.confirm(&delivery.record());
                    }
                }
                if !is_last {
                    session.close(&reader, true);
                    session.take_deliveries();
                }
            }
            session.disconnect();
        }
        assert!(load.finish().acked > 0);
    }
}

#[test]
fn a_heartbeat_request_is_answered() {
    let broker = Broker::with(Domain::priority());
    let mut connection = broker.session(Dialect::Cpp).into_connection();
    let mut writer = EventWriter::new();
    writer.heartbeat_request();
    connection.send(&writer.take());
    assert_eq!(connection.receive().unwrap().header.event_type, EventType::HeartbeatResponse);
}

#[test]
fn a_silent_consumer_is_probed_and_dropped_but_an_idle_java_client_is_left_alone() {
    let broker = Setup::with(Domain::priority()).flag("--heartbeat-interval", "150ms").start();
    let mut java = broker.session(Dialect::Java).into_producer(QUEUE);
    java.post("held");
    let mut frozen = broker.consumer(QUEUE);
    frozen.receive();
    let mut frozen = frozen.session.into_connection();
    assert_eq!(frozen.receive().unwrap().header.event_type, EventType::HeartbeatRequest);
    frozen.wait_for_close();

    java.post("later");
    assert_eq!(broker.native_consumer(QUEUE).expect(["held", "later"])[0].stamp.unwrap().attempts, 1);
}

#[test]
fn a_java_client_that_posts_while_it_negotiates_hears_nothing_more_until_its_first_request() {
    let broker = Broker::with(Domain::priority());
    let mut session = Session::start_connect(broker.address(), Dialect::Java);
    let handle = session.handle(QUEUE, Role::Writer);
    session.post(&handle, "too early");
    session.greeting();
    broker.wait_for_log("PUT_REFUSED");
    // The SDK never asks this. It is answered in order, so it shows what has been sent before it.
    let mut connection = session.into_connection();
    let mut writer = EventWriter::new();
    writer.heartbeat_request();
    connection.send(&writer.take());
    assert_eq!(connection.receive().unwrap().header.event_type, EventType::HeartbeatResponse);

    writer.control(&Control::new(1, Body::OpenQueue(OpenQueue { handle_parameters: handle })), Encoding::Json);
    connection.send(&writer.take());
    let events = [(); 2].map(|()| connection.receive().unwrap().header.event_type);
    assert_eq!(events, [EventType::Ack, EventType::Control]);
}

#[test]
fn a_java_client_is_closed_and_never_refused_where_it_should_try_again() {
    let broker = Setup::with(Domain::priority()).flag("--max-connections", 1).start();
    let mut writer = EventWriter::new();
    writer.put(&Put::new(0, Guid::ZERO, Format::PLAIN, b"ahead of the identity"));
    let mut early = Connection::open(broker.address());
    early.send(&writer.take());
    assert!(early.receive().is_none());

    let _holder = wait_for("the one place", || tickspool_client::Client::connect(broker.config()).ok());
    assert!(Session::start_connect(broker.address(), Dialect::Java).into_connection().receive().is_none());
}

#[test]
fn a_writer_may_spell_out_the_default_app() {
    let broker = Broker::with(Domain::priority());
    let mut session = broker.session(Dialect::Java);
    let handle = Handle { sub_id_info: Some(SubQueueIdInfo::default()), ..session.handle(QUEUE, Role::Writer) };
    let id = session.start_open(&handle);
    session.outcome(id).unwrap();
    let mut producer = Endpoint { session, handle };
    producer.post("hello");
    producer.close();
    broker.consumer(QUEUE).expect(["hello"]);
}

#[test]
fn of_a_clients_command_line_only_the_programs_name_is_shown() {
    let broker = Broker::with(Domain::priority());
    let process_name = "/srv/desk/gateway.jar --password hunter2".into();
    let mut writer = EventWriter::new();
    let identity = ClientIdentity { process_name, ..Dialect::Java.identity([0; 6]) };
    writer.control(&Negotiation::ClientIdentity(identity), Encoding::Json);
    writer.put(&Put::new(0, Guid::ZERO, Format::PLAIN, b"to have its name logged"));
    let mut connection = Connection::open(broker.address());
    connection.send(&writer.take());
    for shown in [broker.wait_for_log("PUT_REFUSED"), broker.get("/metrics").1] {
        assert!(shown.contains("\"gateway.jar") && !shown.contains("hunter2"), "{shown}");
    }
}
