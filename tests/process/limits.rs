//! The limits on what clients may take, and clients that come and go.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use tickspool_client::{Client, QueueOptions};
use tickspool_tests::{
    Broker, Connection, Dialect, Domain, QUEUE, Role, Setup, Want, host, let_pass, run, tickspool, wait_until,
};

use crate::assert_mentions;

#[test]
fn a_connection_beyond_the_limit_is_told_so_and_a_close_frees_a_place() {
    let broker = Setup::with(Domain::priority()).flag("--max-connections", 2).start();
    let (mut first, second) = (broker.producer(QUEUE), broker.session(Dialect::Cpp));
    let refusal = Client::connect(broker.config()).unwrap_err().to_string();
    assert_mentions(&refusal, &["2 connections", "--max-connections"]);
    first.post("undisturbed");
    drop(second);
    wait_until("a place", || Client::connect(broker.config()).is_ok());
}

#[test]
fn a_client_that_never_says_who_it_is_is_dropped() {
    let broker = Setup::with(Domain::priority()).flag("--heartbeat-interval", "500ms").start();
    let mut connection = Connection::open(broker.client_address());
    connection.send(&[0, 0, 1]);
    assert!(connection.receive().is_none(), "the Java SDK would take a refusal as final");
    assert_mentions(&broker.wait_for_log("who it is"), &["10s"]);
}

#[test]
fn subscriptions_are_limited_for_the_whole_connection() {
    let broker = Broker::with(Domain::priority());
    let mut session = broker.session(Dialect::Cpp);
    let wants = vec![Want::matching(format!("{:4000}", "live")); 200];
    let handles = Vec::from_iter((0..6).map(|number| session.open(&format!("bmq://test/q{number}"), Role::Reader)));
    handles[..5].iter().for_each(|handle| session.configure(handle, &wants));
    assert_mentions(&session.try_configure(&handles[5], &wants).unwrap_err().message, &["4 MiB of expressions"]);
    session.close(&handles[0], true);
    session.configure(&handles[5], &wants);
}

#[test]
fn unfinished_events_are_bounded_together_and_the_oldest_goes() {
    let broker = Setup::with(Domain::priority()).cores(1).start();
    let mut producer = broker.producer(QUEUE);
    let start_huge_put = |_| {
        let mut connection = broker.session(Dialect::Cpp).into_connection();
        connection.send(&[4, 0, 0, 0, 0x42, 2, 0, 0]);
        connection.send(&vec![0; 60 << 20]);
        connection
    };
    let mut hoarders = Vec::from_iter((0..4).map(start_huge_put));
    assert_mentions(&String::from_utf8_lossy(hoarders[0].receive().unwrap().body()), &["MiB of unfinished events"]);
    hoarders[0].wait_for_close();
    producer.post(tickspool_tests::Draft::new(vec![7; 1 << 20], &[]));
}

#[test]
fn short_clients_that_leave_amid_deliveries_lose_no_message() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(0..300);
    for number in 0..200 {
        if number % 20 == 0 {
            let output =
                run(tickspool().args(["consume", QUEUE, "--count", "1", "--broker"]).arg(broker.client_address()), b"");
            assert_eq!((output.status.success(), output.stdout), (true, format!("{}\n", number / 20).into_bytes()));
        } else {
            let mut client = broker.client();
            client.open(QUEUE, QueueOptions::reader()).unwrap();
            client.receive().unwrap();
            client.close().unwrap();
        }
    }
    broker.consumer(QUEUE).expect(10..300);
}

#[test]
fn churning_clients_leave_no_descriptor_behind_and_are_named_in_the_metrics() {
    const ROUNDS: usize = 1000;
    let broker = Setup::with(Domain::priority()).domain("churn", Domain::broadcast()).start();
    let sockets = || {
        host::descriptors(broker.pid())
            .values()
            .filter(|(path, _)| path.to_string_lossy().starts_with("socket:"))
            .count()
    };
    let (mut feed, mut reader) = (broker.producer(QUEUE), broker.consumer(QUEUE));
    let before = sockets();
    for round in 0..ROUNDS {
        let mut producer = broker.producer("bmq://churn/q");
        producer.post("x");
        if round % 10 == 0 {
            feed.post(round.to_string());
            reader.consume([round.to_string()]);
        }
        if round % 2 == 0 { producer.close().disconnect() } else { producer.crash() }
    }
    wait_until("the sockets to close", || sockets() == before);
    let page = broker.metrics();
    assert_eq!(page.sum("tickspool_queue_producers{domain=\"churn\""), 0.0);
    let churners = page.0.lines().filter(|line| line.contains("client=\"tickspool-tests@127."));
    let sessions: usize = churners.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum();
    assert_eq!(sessions, ROUNDS + 2, "the feed and its reader have the same name");
}

#[test]
fn an_idle_broker_with_many_queues_writes_nothing() {
    let broker = Broker::with(Domain::priority());
    let mut session = broker.session(Dialect::Java);
    (0..200).for_each(|number| drop(session.open(&format!("bmq://test/q{number}"), Role::Writer)));
    let use_of_disk = || {
        ["journal_written_bytes_total", "journal_allocated_bytes"]
            .map(|it| broker.metrics().sum(&format!("tickspool_{it}")))
    };
    wait_until("the disk to be left alone for two rounds of the sweep", || {
        let before = use_of_disk();
        let_pass(Duration::from_millis(2200));
        use_of_disk() == before
    });
}

#[test]
fn a_client_name_stays_text_in_the_metrics() {
    use tickspool_wire::control::{ClientIdentity, Negotiation};
    let broker = Broker::with(Domain::priority());
    let identity = ClientIdentity { process_name: "a\"}{b".into(), ..Dialect::Cpp.identity([1; 6]) };
    let mut writer = tickspool_wire::EventWriter::new();
    writer.control(&Negotiation::ClientIdentity(identity), tickspool_wire::Encoding::Ber);
    let mut socket = TcpStream::connect(broker.address()).unwrap();
    socket.write_all(&writer.take()).unwrap();
    wait_until("its name", || broker.metrics().0.contains(r#"client="a\"}{b@127."#));
}

#[test]
fn a_file_system_without_fallocate_gets_files_without_holes_and_keeps_messages() {
    use std::os::unix::fs::MetadataExt;
    let mut broker = Setup::with(Domain::priority()).small_journal("24MiB").stopped();
    broker.start_with(host::deny_fallocate);
    let payloads = (0..10).map(|number| number.to_string() + &" ".repeat(400_000));
    let mut producer = broker.producer(QUEUE);
    payloads.clone().for_each(|payload| _ = producer.post(payload));
    broker.kill();
    broker.start_with(host::deny_fallocate);
    broker.consumer(QUEUE).expect(payloads);
    broker.stop();
    for name in broker.data().names() {
        let file = broker.data().path(&name).metadata().unwrap();
        assert!(!name.starts_with("partition") || file.blocks() * 512 >= file.len(), "{name} has holes");
    }
}

tickspool_tests::repeat_over_ipc!(
    a_connection_beyond_the_limit_is_told_so_and_a_close_frees_a_place,
    subscriptions_are_limited_for_the_whole_connection,
    unfinished_events_are_bounded_together_and_the_oldest_goes,
    short_clients_that_leave_amid_deliveries_lose_no_message,
);

tickspool_tests::repeat_over_tls!(a_connection_beyond_the_limit_is_told_so_and_a_close_frees_a_place);
