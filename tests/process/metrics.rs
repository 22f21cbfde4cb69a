//! What the HTTP listener serves.

use std::io::{Read, Write};
use std::net::TcpStream;

use tickspool_client::{Post, QueueOptions};
use tickspool_tests::{Broker, Domain, QUEUE, Setup, Want, wait_until};
use tickspool_wire::AckStatus;

use crate::assert_mentions;

#[test]
fn counters_gauges_and_histograms_follow_the_messages() {
    let broker = Broker::with(Domain::fanout(&["a", "b"]).queue_messages(3));
    let mut producer = broker.producer(QUEUE);
    assert_eq!(producer.offer_all(["one", "two", "six", "ten"])[3], AckStatus::LimitMessages);
    let mut consumer = broker.subscriber("bmq://test/q?id=a", &[Want::all()]);
    let held = consumer.expect(["one", "two", "six"]);
    consumer.confirm(&held[..1]);
    consumer.arrived();

    let page = broker.metrics();
    let of_queue = |name: &str| page.sum(&format!("tickspool_queue_{name}{{domain=\"test\",queue=\"q\"}}"));
    let counters = ["put_messages", "put_bytes", "ack_messages", "nack_messages", "push_messages", "confirm_messages"];
    assert_eq!(counters.map(|name| of_queue(&format!("{name}_total"))), [4.0, 12.0, 3.0, 1.0, 3.0, 1.0]);
    assert_eq!(
        ["messages", "bytes", "limit_messages", "producers", "consumers"].map(of_queue),
        [3.0, 9.0, 3.0, 1.0, 1.0]
    );
    let of_app =
        |app: &str| page.sum(&format!("tickspool_app_backlog_messages{{domain=\"test\",queue=\"q\",app=\"{app}\"}}"));
    assert_eq!(["a", "b"].map(of_app), [2.0, 3.0]);

    assert_eq!(
        ["ack_time", "wait_time", "confirm_time"].map(|it| page.sum(&format!("tickspool_{it}_seconds_count"))),
        [3.0, 3.0, 1.0]
    );
    assert!(page.sum("tickspool_ack_sync_seconds_sum") > 0.0 && page.sum("tickspool_shard_longest_turn_seconds") > 0.0);
    assert_eq!(page.sum("tickspool_ack_queueing_seconds_count"), page.sum("tickspool_ack_sync_seconds_count"));
    assert!(page.sum("tickspool_journal_padding_bytes_total") < page.sum("tickspool_journal_written_bytes_total"));
    assert_eq!((page.sum("tickspool_shard_connections"), page.sum("tickspool_cluster_healthy")), (2.0, 1.0));
}

#[test]
fn only_the_neediest_queues_have_series_and_a_domains_totals_cover_all_even_once_deleted() {
    let broker = Setup::with(Domain::priority().queue_messages(4)).flag("--metrics-queues", 2).start();
    for (name, count) in [("a", 1), ("b", 3), ("c", 2), ("d", 1)] {
        broker.producer(&format!("bmq://test/{name}")).offer_all(vec!["text"; count]);
    }
    wait_until("the producers to leave", || !broker.command("client list --json").success().contains("bmq://"));
    let page = broker.metrics();
    assert_eq!(page.sum("tickspool_queue_messages"), 5.0);
    assert_eq!(page.sum("tickspool_queue_messages{domain=\"test\",queue=\"b\"}"), 3.0);
    let totals = ["queues", "queues_omitted", "messages", "bytes", "fullest_queue_ratio"];
    assert_eq!(totals.map(|name| page.sum(&format!("tickspool_domain_{name}"))), [4.0, 2.0, 7.0, 28.0, 0.75]);

    broker.command("domain purge test --yes").success();
    broker.command("queue delete bmq://test/a --yes").success();
    wait_until("the totals", || broker.metrics().sum("tickspool_domain_put_messages_total") == 7.0);
    assert_eq!(broker.metrics().sum("tickspool_domain_queues"), 3.0);
}

#[test]
fn each_domains_use_of_its_room_for_deduplication_is_shown() {
    let broker = Setup::with(Domain::priority()).small_journal("64MiB").flag("--deduplication-bytes", "48KiB").start();
    let mut client = broker.client();
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    for key in ["a", "b", "c", "a"] {
        client.send(queue, Post::new("keyed").key(key)).unwrap();
    }
    broker.producer(QUEUE).post("plain");
    let page = broker.metrics();
    let figure = |name| page.sum(&format!("tickspool_deduplication_{name}{{domain=\"test\",partition=\"0\"}}"));
    assert_eq!(["keys", "limit_keys", "producers", "limit_producers"].map(figure), [3.0, 1024.0, 1.0, 192.0]);
    assert_eq!(page.sum("tickspool_peer_bad_frames_total"), 0.0);
}

#[test]
fn the_listener_is_read_only_and_shrugs_off_nonsense() {
    let broker = Broker::with(Domain::priority());
    for path in ["/healthz", "/readyz?verbose"] {
        assert_eq!(broker.get(path), (200, "ok\n".to_owned()));
    }
    assert_eq!(broker.get("/purge").0, 404);
    let _silent = TcpStream::connect(broker.http_address()).unwrap();
    for (request, status) in [("POST /metrics HTTP/1.1\r\n\r\n", "405"), ("\0\0\0\0\r\n\r\n", "400")] {
        let (mut socket, mut answer) = (TcpStream::connect(broker.http_address()).unwrap(), String::new());
        socket.write_all(request.as_bytes()).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        assert_mentions(&answer, &[status]);
    }
    assert_eq!(broker.get("/healthz").0, 200);
}

#[test]
fn an_http_address_that_is_taken_is_refused_by_name() {
    let first = Setup::default().start();
    let refusal = Setup::default().flag("--admin-listen", first.http_address()).try_start(|_| {}).unwrap_err();
    assert_mentions(&refusal, &["--admin-listen"]);
}

#[test]
fn a_broker_that_is_stopping_is_healthy_and_not_ready() {
    let mut broker = Setup::with(Domain::priority()).flag("--shutdown-timeout", "1m").start();
    broker.producer(QUEUE).post("held");
    let mut consumer = broker.consumer(QUEUE);
    consumer.receive();
    broker.begin_stop();
    wait_until("it to be unready", || broker.get("/readyz") == (503, "it is stopping\n".to_owned()));
    assert_eq!(broker.get("/healthz").0, 200);
    // The second signal ends the wait.
    broker.stop();
}
