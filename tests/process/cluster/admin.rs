//! Every admin command, through a node in each state.

use tickspool_tests::{Broker, Cluster, Domain, QUEUE, Report, Traffic, run, tickspool, wait_until};

use crate::assert_mentions;

/// Each command that changes no member, and part of its answer. They start from three messages in each of two queues.
const COMMANDS: [(&str, &str); 21] = [
    ("HELP", "RECONFIGURE"),
    ("BROKERCONFIG DUMP", "repair-rate"),
    ("STAT SHOW", "SHARD"),
    ("DOMAINS LIST", "scratch"),
    ("QUEUES LIST", "bmq://test/third"),
    ("DOMAINS DOMAIN scratch INFOS", "holds 6 of"),
    ("DOMAINS DOMAIN scratch QUEUE a INTERNALS", "3 messages waiting"),
    ("DOMAINS DOMAIN scratch QUEUE a LIST 0 UNLIMITED", "GUID"),
    ("DOMAINS DOMAIN scratch QUEUE b PEEK -1 1", "third"),
    ("CLUSTERS LIST", "local"),
    ("CLUSTERS CLUSTER local STATUS", "degraded"),
    ("CLUSTERS CLUSTER local STORAGE SUMMARY", "BUDGET"),
    ("CLUSTERS CLUSTER local STORAGE DOMAIN scratch QUEUE_STATUS", "bmq://scratch/b"),
    ("DOMAINS RECONFIGURE test", "SUCCESS"),
    ("DOMAINS DOMAIN scratch QUEUE a PURGE *", "Purged 3 message(s)"),
    ("CLUSTERS CLUSTER local FORCE_GC_QUEUES", "Collected 1 queue(s)"),
    ("DOMAINS DOMAIN scratch PURGE", "Purged 3 message(s)"),
    ("DOMAINS REMOVE test", "is open"),
    ("DOMAINS REMOVE scratch FINALIZE", "has not been removed"),
    ("DOMAINS REMOVE scratch", "removed scratch"),
    ("DOMAINS REMOVE scratch FINALIZE", "SUCCESS"),
];

#[test]
fn each_command_is_done_or_refused_by_a_leader_a_follower_and_a_node_being_rebuilt_and_nothing_is_lost() {
    let mut cluster = with_the_third_node_being_rebuilt();
    let traffic = Traffic::start(|node| cluster.config(node));
    let terms = cluster[1].status().terms();
    for node in cluster.ids() {
        run_each_command(&cluster[node]);
        let outcome = if node == 3 { "does not vote" } else { "SUCCESS" };
        for change in ["ADD 2", "REMOVE 9"] {
            assert_mentions(&cluster[node].admin(&format!("CLUSTERS CLUSTER local {change}")), &[outcome]);
        }
        traffic.advance();
    }
    assert_eq!(cluster[1].status().terms(), terms);
    assert_eq!(cluster[1].status().voters(), [1, 2], "node 3 should have been catching up all along");

    cluster.ids().for_each(|node| cluster[node].kill());
    cluster.ids().for_each(|node| cluster[node].set_flags("--repair-rate", ["128MiB"]));
    cluster.start_all();
    traffic.advance();
    traffic.audit(&cluster[3]);
    assert!(!cluster[3].admin("QUEUES LIST").contains("scratch"));
    assert_eq!(cluster[3].admin("DOMAINS DOMAIN test QUEUE q PURGE late"), "Purged 20 message(s)");
}

#[test]
fn the_status_of_a_degraded_cluster_fails_and_names_the_member_and_the_cause() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    let address = cluster[1].address().to_string();
    let status = |flags: &[&str]| {
        Report::of(run(tickspool().args(["cluster", "status", "--broker", &address]).args(flags), b""))
    };
    wait_until("health", || status(&[]).failure.is_none());
    cluster[2].kill();
    wait_until("the loss", || status(&[]).text.contains("node 2 is down"));
    for report in [status(&[]), status(&["--json"])] {
        assert_mentions(&report.text, &["node 2 is down"]);
        assert_mentions(&report.cause(), &["not healthy"]);
    }
}

/// Node 1 leads the one partition. Node 3 has lost its disk, and its snapshot would take hours.
fn with_the_third_node_being_rebuilt() -> Cluster {
    let mut cluster = Cluster::start(3, 1, Traffic::domain());
    let (mut producer, ballast) = (cluster[1].producer(QUEUE), " ".repeat(1_000_000));
    for _ in 0..20 {
        producer.post(ballast.as_str());
    }
    // After that much, a clean stop writes a checkpoint, so the log alone can no longer rebuild a node.
    cluster.ids().rev().for_each(|node| cluster[node].stop());
    cluster[3].data().remove("");
    for node in cluster.ids() {
        // A queue that remembers its posts would not be collected.
        cluster[node].write_domain("scratch", Domain::priority().set("deduplicationTimeMs", 0));
        cluster[node].set_flags("--repair-rate", ["1KiB"]);
        cluster[node].start();
    }
    wait_until("node 1 to lead", || cluster.leader(0) == 1);
    cluster
}

fn run_each_command(node: &Broker) {
    // The round before has removed it.
    assert_eq!(node.admin("DOMAINS RECONFIGURE scratch"), "SUCCESS");
    for queue in ["bmq://scratch/a", "bmq://scratch/b"] {
        let mut producer = node.producer(queue);
        producer.post_all(["first", "second", "third"]);
        producer.close();
    }
    for (command, answer) in COMMANDS {
        assert_mentions(&node.admin(command), &[answer]);
    }
}
