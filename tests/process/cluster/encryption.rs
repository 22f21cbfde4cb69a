//! What someone on the path between nodes, or with the wrong secret, can learn and do.

use std::fs;

use tickspool_tests::{Broker, Cluster, Dialect, Domain, Proxy, QUEUE, Session, Traffic, wait_until};

const LINKS: [(u16, u16); 3] = [(1, 2), (1, 3), (2, 3)];
const ORDER: &str = "BUY 300 VOD.L AT 101.25;";
const OTHER_SECRET: &str = "a secret that is not the first one";
/// Neither end of a handshake sends as much, and any message of these tests is more.
const HANDSHAKE_BYTES_MAX: usize = 1000;

fn order(number: u16) -> String {
    format!("{number}: {}", ORDER.repeat(100))
}

fn holds(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

fn stores(node: &Broker, text: &str) -> bool {
    node.data().names().iter().any(|name| holds(&fs::read(node.data().path(name)).unwrap_or_default(), text))
}

#[test]
fn a_tap_on_every_link_reads_nothing_in_either_direction() {
    // Each node leads a partition, so each link carries the log, PUTs and PUSHes both ways.
    let cluster = Cluster::start_with_proxies(3, 3, Domain::priority());
    let plain = Proxy::to(cluster[1].address());
    Session::connect(plain.address(), Dialect::Cpp).into_producer("bmq://test/takeover").post(order(0));
    // It is so large that heartbeats cannot make up for it in a count of bytes.
    let payload = ORDER.repeat(10_000);
    for node in cluster.ids() {
        for number in 0..3 {
            let queue = format!("bmq://test/takeover-{node}-{number}");
            cluster[node].producer(&queue).post(payload.as_str());
            cluster[node].consumer(&queue).consume([&payload]);
        }
    }
    let [control, _] = plain.tapped().remove(0);
    assert!(holds(&control, ORDER) && holds(&control, "takeover"), "the tap should read a plain connection");

    let secret = fs::read_to_string(cluster[1].path("secret")).unwrap();
    for (one, other) in LINKS {
        for sender in [0, 1] {
            let tap = || Vec::from_iter(cluster.link(one, other).tapped().into_iter().map(|sent| sent[sender].clone()));
            wait_until("messages to cross", || tap().concat().len() > 3 * payload.len());
            for text in [ORDER, "takeover", "bmq://", secret.trim(), "TSPLPEER"] {
                assert!(!holds(&tap().concat(), text), "{text:?} is readable between nodes {one} and {other}");
            }
        }
    }
}

#[test]
fn an_altered_byte_on_any_link_ends_only_that_connection_and_harms_nothing() {
    let cluster = Cluster::start_with_proxies(3, 1, Traffic::domain());
    let (traffic, terms) = (Traffic::start(|node| cluster.config(node).reconnect(false)), cluster[1].status().terms());
    for (count, (one, other)) in (1..).zip(LINKS) {
        let (link, before) = (cluster.link(one, other), cluster.link(one, other).tapped().len());
        link.flip_in_record(Proxy::RAFT, 1);
        wait_until("a new connection", || link.has_flipped() && link.tapped().len() > before);
        traffic.advance();
        wait_until("it to be counted", || cluster.running().map(|it| it.status().bad_frames()).sum::<u64>() == count);
        assert_eq!(link.tapped().len(), before + 1);
    }
    traffic.audit(&cluster[3]);
    assert_eq!(cluster[1].status().terms(), terms);
}

#[test]
fn a_node_with_a_wrong_secret_gets_nothing_whether_it_dials_or_is_dialled() {
    let mut cluster = Cluster::start_with_proxies(3, 1, Domain::priority());
    cluster[2].kill();
    let earlier = [1, 3].map(|other| (other, cluster.link(2, other).tapped().len()));
    cluster[1].producer(QUEUE).post(order(0));
    fs::write(cluster[2].path("other"), OTHER_SECRET).unwrap();
    cluster[2].set_flags("--cluster-secret-file", ["other"]);
    cluster[2].start();
    cluster.running().for_each(|node| _ = node.wait_for_log("secrets differ"));
    cluster[3].producer(QUEUE).post(order(1));

    for (other, earlier) in earlier {
        let attempts = cluster.link(2, other).tapped().split_off(earlier).concat();
        assert!(!attempts.is_empty() && attempts.iter().all(|sent| sent.len() < HANDSHAKE_BYTES_MAX));
    }
    assert_eq!(cluster[2].status().leaders(), [None]);
    assert!(!stores(&cluster[2], ORDER));

    cluster[2].kill();
    cluster[2].set_flags("--cluster-secret-file", ["secret"]);
    cluster[2].start();
    wait_until("the right secret to bring the messages", || stores(&cluster[2], ORDER));
}

#[test]
fn the_secret_is_changed_node_by_node_under_traffic_and_the_old_one_is_then_refused() {
    let mut cluster = Cluster::start(3, 1, Traffic::domain());
    cluster.running().for_each(|node| fs::write(node.path("new"), OTHER_SECRET).unwrap());
    let traffic = Traffic::start(|node| cluster.config(node));
    for files in [&["secret", "new"][..], &["new", "secret"], &["new"]] {
        for node in cluster.ids() {
            cluster[node].stop();
            assert!(!cluster[node].log().contains("secrets differ"));
            cluster[node].set_flags("--cluster-secret-file", files);
            cluster.start_all();
        }
        traffic.advance();
    }
    traffic.audit(&cluster[1]);

    cluster[3].kill();
    cluster[3].set_flags("--cluster-secret-file", ["secret"]);
    cluster[3].start();
    cluster[3].wait_for_log("secrets differ");
}
