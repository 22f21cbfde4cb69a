//! The flags that make a cluster, and what is said of bad ones.

use std::fs;

use tickspool_tests::{Cluster, Domain, QUEUE, Setup, run, tickspool};

use super::{expect_hundred, three_with_messages};
use crate::assert_mentions;

#[test]
fn flags_that_make_no_cluster_are_refused_before_anything_is_made() {
    let setup = Setup::default();
    fs::write(setup.path("secret"), "long enough to be a secret").unwrap();
    fs::write(setup.path("short"), "too short          \n").unwrap();
    fs::write(setup.path("long"), [b'x'; 5000]).unwrap();
    let own = format!("1={}", Cluster::stopped(1, 1, Domain::priority()).peer_address(1));
    for (flags, complaint) in [
        ("--node-id 1", "needs all of"),
        ("--peer OWN --cluster-secret-file secret", "needs all of"),
        ("--node-id 1 --peer OWN", "needs all of"),
        ("--node-id 0 --peer OWN --cluster-secret-file secret", "from 1 to 65535"),
        ("--node-id 2 --peer OWN --cluster-secret-file secret", "a --peer of its own"),
        ("--node-id 1 --peer OWN --peer OWN --cluster-secret-file secret", "more than one --peer"),
        ("--node-id 1 --peer 1=localhost --cluster-secret-file secret", "ID=HOST:PORT"),
        ("--node-id 1 --peer OWN --cluster-secret-file missing", "\"missing\""),
        ("--node-id 1 --peer OWN --cluster-secret-file short", "shorter than 16 bytes"),
        ("--node-id 1 --peer OWN --cluster-secret-file long", "longer than 4096 bytes"),
        ("--node-id 1 --peer OWN --cluster-secret-file secret --data-dir more", "one --data-dir"),
        ("--node-id 1 --peer OWN --peer 2=SAME --cluster-secret-file secret", "the same address"),
        ("--repair-rate 0", "at least 1KiB"),
    ] {
        let flags = flags.replace("OWN", &own).replace("SAME", &own[2..]);
        let mut command = tickspool();
        command.current_dir(setup.path("")).args(["serve", "--listen", "127.0.0.1:0", "--data-dir", "data"]);
        let output = run(command.args(flags.split(' ')), b"");
        assert!(!output.status.success() && !setup.path("data").exists(), "{flags}");
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &[complaint]);
    }
}

#[test]
fn a_nodes_directory_is_refused_under_another_id_or_without_peers_and_a_taken_port_is_named() {
    let mut cluster = three_with_messages();
    cluster[3].stop();
    let data = cluster[3].path("data");
    let mut fourth = Cluster::stopped(4, 1, Domain::priority());
    fourth[4].set_flags("--data-dir", [data.display()]);
    assert_mentions(&fourth[4].start_refused(), &["belongs to node 3", "--node-id 3"]);

    let alone = Setup::with(Domain::priority()).small_journal("48MiB").flag("--data-dir", data.display());
    assert_mentions(&alone.try_start(|_| {}).unwrap_err(), &["one replica of several"]);

    fourth.divert(1, 1, cluster.peer_address(1));
    assert_mentions(&fourth[1].start_refused(), &["cannot listen for peers", &cluster.peer_address(1).to_string()]);
    cluster.start_all();
    cluster[1].kill();
    expect_hundred(&cluster[3]);
}

#[test]
fn a_node_can_be_set_up_in_a_configuration_file() {
    let mut cluster = Cluster::stopped(3, 1, Domain::priority());
    let peers = Vec::from_iter(cluster.ids().map(|node| format!("{node}={}", cluster.peer_address(node))));
    let settings = format!("node-id = 3\npeer = {peers:?}\ncluster-secret-file = \"secret\"\n");
    fs::write(cluster[3].path("node.toml"), settings).unwrap();
    ["--node-id", "--peer", "--cluster-secret-file"].into_iter().for_each(|flag| cluster[3].set_flags(flag, [""; 0]));
    cluster[3].set_flags("--config", ["node.toml"]);
    cluster.found();
    cluster[3].producer(QUEUE).post("hello");
    cluster[2].consumer(QUEUE).expect(["hello"]);
}
