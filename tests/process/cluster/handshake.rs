//! Who is let in at a node's port for peers.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use tickspool_tests::{Cluster, Domain, Load, PATIENCE, QUEUE, drain};
use tickspool_transport::tls::HANDSHAKE_BYTE;

use super::{expect_hundred, three_with_messages};

/// How the release without TLS begins a connection.
const PLAIN_HELLO: &[u8] = b"TSPLPEER\x01\x00";
/// A TLS record starts with its type, a version, and the length of the rest.
const RECORD_HEADER_BYTES: usize = 5;

/// Starts node 3, which both ends must refuse with this complaint. The others go on.
#[track_caller]
fn assert_refused(cluster: &mut Cluster, complaint: &str) {
    cluster[3].start();
    cluster[3].wait_for_log(complaint);
    cluster[1].wait_for_log(complaint);
    assert_eq!(cluster[3].status().leaders()[0], None);
    expect_hundred(&cluster[2]);
}

#[test]
fn another_secret_is_refused_and_another_line_ending_is_not() {
    let mut cluster = three_with_messages();
    cluster[3].kill();
    let (path, secret) = (cluster[3].path("secret"), std::fs::read_to_string(cluster[3].path("secret")).unwrap());
    std::fs::write(&path, secret.to_uppercase()).unwrap();
    assert_refused(&mut cluster, "secrets differ");
    assert!(cluster.running().all(|node| !node.log().to_lowercase().contains(secret.trim())));

    cluster[3].kill();
    std::fs::write(&path, format!("{}\r\n", secret.trim())).unwrap();
    cluster.start_all();
}

#[test]
fn a_node_of_another_cluster_is_refused() {
    let (mut cluster, mut other) = (three_with_messages(), Cluster::start(3, 1, Domain::priority()));
    cluster[3].kill();
    other[3].kill();
    cluster[3].set_flags("--data-dir", [other[3].path("data").display()]);
    assert_refused(&mut cluster, "another cluster");
}

#[test]
fn another_number_of_partitions_is_refused() {
    let mut cluster = three_with_messages();
    cluster[3].kill();
    cluster[3].data().remove("");
    cluster[3].set_flags("--partitions", [2]);
    assert_refused(&mut cluster, "the same --partitions");
}

#[test]
fn an_address_that_leads_to_the_wrong_node_or_the_wrong_port_is_named() {
    let mut cluster = three_with_messages();
    for (address, complaint) in [
        (cluster.peer_address(2), "is looking for node 1 there and has found node 2"),
        (cluster[1].address(), "clients'"),
    ] {
        cluster[3].kill();
        let peers = [(1, address), (3, cluster.peer_address(3))];
        cluster[3].set_flags("--peer", peers.map(|(node, address)| format!("{node}={address}")));
        cluster[3].start();
        cluster[3].wait_for_log(complaint);
    }
    expect_hundred(&cluster[1]);
}

#[test]
fn a_release_without_tls_is_refused_by_the_listener_and_by_the_dialler() {
    let mut cluster = Cluster::stopped(3, 1, Domain::priority());
    let earlier_release = TcpListener::bind((cluster.peer_address(1).ip(), 0)).unwrap();
    cluster.divert(2, 1, earlier_release.local_addr().unwrap());
    cluster[2].start();

    // That release hangs up on a hello which it does not know.
    let (mut dialled, _) = earlier_release.accept().unwrap();
    dialled.read_exact(&mut [0; PLAIN_HELLO.len()]).and_then(|()| dialled.shutdown(Shutdown::Both)).unwrap();
    assert!(cluster[2].wait_for_log("a release without TLS").contains("cannot connect to node 1"));

    let mut dialling = TcpStream::connect(cluster.peer_address(2)).unwrap();
    dialling.write_all(PLAIN_HELLO).unwrap();
    let refusal = cluster[2].wait_for_log(&format!("refused {}", dialling.local_addr().unwrap().ip()));
    crate::assert_mentions(&refusal, &["which is TLS", "run one release on all"]);
}

#[test]
fn garbage_and_silent_strangers_disturb_nobody_and_keep_no_peer_out() {
    let mut cluster = Cluster::start_with_proxies(3, 1, Domain::priority());
    let terms = cluster[1].status().terms();
    let load = Load::gentle(cluster[2].config().reconnect(false), QUEUE, 0);
    let port = cluster.peer_address(1);
    let connect = || {
        let socket = TcpStream::connect(port).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    };
    // The record with which node 3 began a connection.
    let [mut hello, _] = cluster.link(1, 3).tapped().remove(0);
    hello.truncate(RECORD_HEADER_BYTES + usize::from(u16::from_be_bytes([hello[3], hello[4]])));
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..200 {
        let mut bytes = hello[..random.usize(..=hello.len())].to_vec();
        bytes.extend((0..random.usize(100..2000)).map(|_| random.u8(..)));
        let mut stranger = connect();
        // Random bytes can announce a record that is longer than they are.
        let sent = stranger.write_all(&bytes).and_then(|()| stranger.shutdown(Shutdown::Write));
        let _ = sent.and_then(|()| stranger.read_to_end(&mut Vec::new()));
    }
    load.advance(100);

    let silent = Vec::from_iter((0..100).map(|_| connect()));
    let (mut peer, mut answer) = (connect(), [0]);
    peer.write_all(&hello).and_then(|()| peer.read_exact(&mut answer)).expect("it should be answered");
    assert_eq!(answer, [HANDSHAKE_BYTE]);
    assert!(!cluster[1].log().contains("PEER_LOST"));
    cluster[3].crash_and_restart();
    cluster.wait_for_health();
    drop(silent);
    load.finish().audit(&drain(&cluster[3], QUEUE));
    assert_eq!(cluster[1].status().terms(), terms);
    assert!(cluster[1].log().lines().count() < 200, "each stranger should not cost a line");
}
