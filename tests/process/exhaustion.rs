//! Clients that take all they can, on each of the broker's ports, and clients whose machines die.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use tickspool_client::Client;
use tickspool_tests::{
    Broker, Cluster, Dialect, Domain, Draft, Endpoint, QUEUE, Role, Setup, Want, host, let_pass, wait_until,
};

use crate::assert_mentions;

const OPEN_FILES: u64 = 480;

fn silent_connections(address: SocketAddr, count: u64) -> Vec<TcpStream> {
    host::raise_own_open_files_limit();
    (0..count).map(|_| TcpStream::connect(address).unwrap()).collect()
}

/// Posts enough that a journal needs many more segment files than it had.
fn grow_the_journal(producer: &mut Endpoint) {
    for _ in 0..40 {
        producer.post(Draft::new(vec![7; 500_000], &[]));
    }
}

#[test]
fn clients_that_take_every_place_leave_the_journal_and_an_operator_their_descriptors() {
    let mut broker = Setup::with(Domain::priority()).stopped();
    broker.start_with(|command| host::limit_open_files(command, OPEN_FILES));
    let mut producer = broker.producer(QUEUE);
    let mut idle = Vec::new();
    let refusal = loop {
        match Client::connect(broker.config()) {
            Ok(client) => idle.push(client),
            Err(refusal) => break refusal.to_string(),
        }
    };
    assert_mentions(&refusal, &[&format!("{} connections", idle.len() + 1), "open files"]);
    assert_mentions(&broker.wait_for_log("LIMIT_REACHED"), &[&format!("{OPEN_FILES} open files"), "ulimit -n"]);

    let _silent = [broker.address(), broker.http_address()].map(|address| silent_connections(address, OPEN_FILES));
    grow_the_journal(&mut producer);
    assert_mentions(&broker.admin("DOMAINS RECONFIGURE test"), &["SUCCESS"]);
    assert_eq!(broker.get("/healthz").0, 200);
    assert!(!broker.log().contains("ACCEPT_FAILED"));

    idle.truncate(1);
    wait_until("a place", || Client::connect(broker.config()).is_ok());
}

#[test]
fn strangers_on_every_port_of_a_node_keep_out_neither_a_peer_nor_a_segment() {
    let mut cluster = Cluster::stopped(3, 1, Domain::priority());
    cluster[1].start_with(|command| host::limit_open_files(command, OPEN_FILES));
    cluster.found();
    let mut producer = cluster[1].producer(QUEUE);
    cluster[2].kill();
    cluster[3].kill();
    let ports = [cluster[1].address(), cluster[1].http_address()];
    let _silent = ports.map(|address| silent_connections(address, OPEN_FILES));
    // That listener's backlog is short, and a longer burst would wait for the kernel to try again.
    let _strangers = silent_connections(cluster.peer_address(1), 120);

    cluster[2].start();
    wait_until("a leader", || cluster[1].get("/readyz").0 == 200);
    grow_the_journal(&mut producer);
    assert!(!cluster[1].log().contains("ACCEPT_FAILED"));
}

#[test]
fn a_budget_with_more_segments_than_the_limit_on_open_files_allows_is_refused_at_the_start() {
    let setup = Setup::default().flag("--journal-bytes", "100GiB");
    let refusal = setup.try_start(|command| host::limit_open_files(command, 1024)).unwrap_err();
    assert_mentions(&refusal, &["open files", "1024", "ulimit -n", "--journal-bytes"]);
}

#[test]
fn idle_and_slow_http_connections_do_not_keep_a_health_check_waiting() {
    let broker = Broker::with(Domain::priority());
    // With these, a page of metrics is more than the sockets' buffers hold.
    let mut session = broker.session(Dialect::Cpp);
    let (domain, name) = ("d".repeat(240), "q".repeat(60));
    broker.write_domain(&domain, Domain::priority());
    (0..700).for_each(|number| drop(session.open(&format!("bmq://{domain}/{name}{number}"), Role::Writer)));

    let mut others = Vec::new();
    for (request, count) in [("GET /metrics HTTP/1.1\r\n\r\n", 30), ("GET /healthz HT", 100), ("", 100)] {
        let mut sockets = silent_connections(broker.http_address(), count);
        sockets.iter_mut().for_each(|socket| socket.write_all(request.as_bytes()).unwrap());
        others.extend(sockets);
    }
    assert_eq!([broker.get("/healthz").0, broker.get("/readyz").0], [200; 2]);

    // The newest idle connection has not been given up on, so the checks did not have to wait for that.
    let (mut newest, mut answer) = (others.pop().unwrap(), String::new());
    for piece in ["GET /hea", "lthz HTTP/1.1\r\n", "\r\n"] {
        newest.write_all(piece.as_bytes()).unwrap();
    }
    newest.read_to_string(&mut answer).unwrap();
    assert_mentions(&answer, &["200 OK"]);
}

/// The Java SDK takes no heartbeats. With this interval, a machine has two seconds to answer.
fn with_java_consumer() -> (Broker, Endpoint) {
    let broker = Setup::with(Domain::priority()).flag("--heartbeat-interval", "200ms").start();
    let consumer = broker.session(Dialect::Java).into_consumer(QUEUE, &[Want::all()]);
    (broker, consumer)
}

/// Posts more than the sockets of a consumer that does not read can hold.
fn fill_its_window(broker: &Broker) {
    let mut producer = broker.producer(QUEUE);
    (0..60).for_each(|number| _ = producer.post(number.to_string() + &" ".repeat(200_000)));
    wait_until("its socket to fill", || broker.admin("DOMAINS DOMAIN test QUEUE q INTERNALS").contains("not reading"));
}

#[test]
fn a_message_on_its_way_to_a_dead_machine_moves_on() {
    let (broker, _victim) = with_java_consumer();
    host::connections_to(broker.address()).iter().for_each(host::cut_off);
    broker.producer(QUEUE).post("in flight");
    broker.wait_for_log("CLIENT_SILENT");
    broker.consumer(QUEUE).expect(["in flight"]);
}

#[test]
fn messages_move_on_from_a_machine_that_dies_with_its_window_closed() {
    let (broker, victim) = with_java_consumer();
    let sockets = host::connections_to(broker.address());
    fill_its_window(&broker);
    sockets.iter().for_each(host::cut_off);
    broker.wait_for_log("CLIENT_SILENT");
    assert_eq!(broker.consumer(QUEUE).receive().text().trim_end(), "0");
    drop(victim);
}

#[test]
fn a_live_consumer_without_heartbeats_may_leave_its_socket_unread() {
    let (broker, mut consumer) = with_java_consumer();
    fill_its_window(&broker);
    let_pass(Duration::from_secs(5));
    (0..60).for_each(|number| assert_eq!(consumer.receive().text().trim_end(), number.to_string()));
}
