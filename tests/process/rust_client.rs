//! The Rust client against a real broker that dies, stalls and comes back.

use tickspool_client::{AsyncClient, Client, Error, Event, PollClient, QueueOptions, Subscription};
use tickspool_tests::{
    Broker, Dialect, Domain, Draft, Load, PATIENCE, Proxy, QUEUE, Setup, drain, run, tickspool, wait_for, wait_until,
};
use tickspool_wire::{Format, PropertyStyle, Value, write_properties};

#[track_caller]
fn next_event(client: &mut Client) -> Event {
    wait_for("an event", || {
        client.next_event().or_else(|| {
            assert!(client.wait(PATIENCE).unwrap(), "gave up waiting for an event");
            client.next_event()
        })
    })
}

#[track_caller]
fn next_text(client: &mut Client) -> String {
    let message = client.receive_timeout(PATIENCE).unwrap().expect("a message");
    client.confirm(&message).unwrap();
    String::from_utf8(message.payload().to_vec()).unwrap()
}

#[test]
fn it_reopens_its_queues_as_they_were_and_sends_what_was_posted_while_down() {
    let mut broker = Broker::with(Domain::priority());
    let mut client = Client::connect(broker.config()).unwrap();
    let writer = client.open("bmq://test/out", QueueOptions::writer()).unwrap();
    let reader = client.open(QUEUE, QueueOptions::reader().subscribe(Subscription::matching("n == 1"))).unwrap();
    broker.producer(QUEUE).post_all([Draft::with("unwanted", "n", 0), Draft::with("held", "n", 1)]);
    let held = client.receive_timeout(PATIENCE).unwrap().unwrap();

    broker.kill();
    assert!(matches!(next_event(&mut client), Event::ConnectionLost { .. }));
    assert_eq!(client.confirm(&held), Err(Error::NotConnected));
    for payload in ["one", "two"] {
        client.post(writer, payload).unwrap();
    }
    broker.start();
    let events = [(); 4].map(|()| next_event(&mut client));
    assert_eq!((&events[0], &events[3]), (&Event::Reconnected, &Event::StateRestored));
    assert!([writer, reader].iter().all(|&queue| events.contains(&Event::QueueReopened(queue))), "{events:?}");

    assert_eq!(next_text(&mut client), "held");
    client.close().unwrap();
    broker.consumer("bmq://test/out").expect(["one", "two"]);
    broker.consumer(QUEUE).expect(["unwanted"]);
}

#[test]
fn producers_ride_out_kills_and_clean_stops_with_no_loss_and_no_duplicate() {
    let mut broker = Broker::with(Domain::priority());
    let uris = ["bmq://test/first", "bmq://test/second"];
    let loads = uris.map(|uri| Load::start(broker.config(), uri, 0));
    for end in [Broker::kill, Broker::stop, Broker::kill] {
        loads.iter().for_each(|load| load.advance(2000));
        end(&mut broker);
        broker.start();
    }
    loads.iter().for_each(|load| load.advance(2000));
    for (uri, ledger) in uris.into_iter().zip(loads.map(Load::finish)) {
        assert_eq!((ledger.acked, ledger.count_in_order(&drain(&broker, uri))), (ledger.posted, ledger.posted));
    }
}

#[test]
fn a_stalled_broker_is_back_pressure_and_nothing_is_lost() {
    let broker = Broker::with(Domain::priority());
    let mut client = PollClient::connect(broker.config().post_bytes_max(1 << 20)).unwrap();
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    let payload = |number| format!("{number:4000}");
    broker.freeze();
    let mut posted = 0;
    while client.poll().and_then(|_| client.post(queue, &payload(posted))) != Err(Error::Full) {
        posted += 1;
        assert!(posted < 1000, "the buffer has no bound");
    }
    broker.thaw();
    wait_until("every ACK", || client.poll().is_ok() && client.unacked() == 0);
    client.close().unwrap();
    broker.consumer(QUEUE).expect((0..posted).map(payload));
}

#[test]
fn a_consumer_that_is_busy_in_its_handler_outlasts_a_silent_peer() {
    let broker = Setup::with(Domain::priority()).flag("--heartbeat-interval", "200ms").start();
    let mut client = broker.client();
    let queue = client.open(QUEUE, QueueOptions::read_write()).unwrap();
    client.send(queue, "slow work").unwrap();
    let message = client.receive_timeout(PATIENCE).unwrap().unwrap();

    broker.session(Dialect::Cpp).into_connection().wait_for_close();
    client.confirm(&message).unwrap();
    client.send(queue, "next").unwrap();
    assert_eq!(next_text(&mut client), "next");
}

#[test]
fn the_async_client_rides_out_a_kill() {
    let mut broker = Broker::with(Domain::priority());
    let story = async {
        let mut client = AsyncClient::connect(broker.config()).await?;
        let queue = client.open(QUEUE, QueueOptions::read_write()).await?;
        client.send(queue, "before").await?;
        let first = client.receive().await?;
        broker.crash_and_restart();
        client.send(queue, "after").await?;
        let [again, second] = [client.receive().await?, client.receive().await?];
        assert_eq!((again.guid(), second.payload()), (first.guid(), &b"after"[..]));
        client.close().await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, story).await }).unwrap().unwrap();
}

#[test]
fn the_environment_names_the_broker_unless_an_address_is_given() {
    let [named, given] = [(); 2].map(|()| Broker::with(Domain::priority()));
    let post = |line: &str, options: &[&str]| {
        let mut command = tickspool();
        command.env("BMQ_BROKER_URI", format!("tcp://{}", named.address())).args(["post", QUEUE]).args(options);
        assert!(run(&mut command, line.as_bytes()).status.success());
    };
    post("by name\n", &[]);
    post("by address\n", &["--broker", &given.address().to_string()]);
    named.consumer(QUEUE).expect(["by name"]);
    given.consumer(QUEUE).expect(["by address"]);
}

#[test]
fn a_message_that_is_altered_on_its_way_from_or_to_the_broker_arrives_intact() {
    const PAYLOAD: &str = "PRICE=101.25";
    let broker = Broker::with(Domain::priority());
    let link = Proxy::to(broker.address());
    let mut client = Client::connect(link.address()).unwrap();
    let writer = client.open(QUEUE, QueueOptions::writer()).unwrap();
    link.flip_once(PAYLOAD, 6, 8);
    client.send(writer, PAYLOAD).unwrap();
    assert!(link.has_flipped());

    link.flip_once(PAYLOAD, 6, 8);
    let reader = client.open(QUEUE, QueueOptions::reader()).unwrap();
    let message = client.receive_timeout(PATIENCE).unwrap().unwrap();
    assert_eq!((message.payload(), message.failed_attempts()), (PAYLOAD.as_bytes(), Some(0)));
    assert_eq!(client.stats(reader).unwrap().total.corrupt, 1);
}

#[test]
fn consume_prints_every_property_as_json_even_if_its_name_is_not_text() {
    let (broker, mut data) = (Broker::with(Domain::priority()), Vec::new());
    let properties = [(b"a\xfe", Value::Int64(1)), (b"a\xff", Value::Int64(2))];
    let style = write_properties(&mut data, PropertyStyle::New, properties).unwrap();
    data.push(b'x');
    broker.producer(QUEUE).post(Draft::raw(Format { style, ..Format::PLAIN }, data));
    let arguments = ["consume", QUEUE, "--json", "--count", "1", "--broker", &broker.client_address()];
    let line: serde_json::Value = serde_json::from_slice(&run(tickspool().args(arguments), b"").stdout).unwrap();
    assert_eq!(line["base64_properties"], serde_json::json!({"Yf4=": 1, "Yf8=": 2}));
}

tickspool_tests::repeat_over_ipc!(
    it_reopens_its_queues_as_they_were_and_sends_what_was_posted_while_down,
    producers_ride_out_kills_and_clean_stops_with_no_loss_and_no_duplicate,
    a_stalled_broker_is_back_pressure_and_nothing_is_lost,
    a_consumer_that_is_busy_in_its_handler_outlasts_a_silent_peer,
    the_async_client_rides_out_a_kill,
);

tickspool_tests::repeat_over_tls!(a_stalled_broker_is_back_pressure_and_nothing_is_lost);
