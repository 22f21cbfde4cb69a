//! `tickspool cluster`: showing the members, and adding and removing them.

use std::time::Duration;

use tickspool_tests::{Broker, Cluster, Domain, QUEUE, Traffic, let_pass, wait_for, wait_until};

use super::{command, expect_hundred, three_with_messages};
use crate::assert_mentions;

/// Each row's node, role and state, and then the verdict.
fn table(broker: &Broker) -> Vec<String> {
    let text = command(broker, &["status"]).text;
    let (rows, verdict) = text.split_once("\n\n").unwrap();
    let rows = rows.lines().skip(1).map(|row| Vec::from_iter(row.split_whitespace())[2..5].join(" "));
    rows.chain([verdict.split(':').next().unwrap().trim().to_owned()]).collect()
}

#[test]
fn status_shows_each_nodes_role_and_state_and_gives_a_verdict() {
    let mut cluster = three_with_messages();
    wait_until("health", || table(&cluster[2]) == ["1 leader up", "2 follower up", "3 follower up", "healthy"]);
    assert_eq!(command(&cluster[3], &["status", "--json"]).json()["partitions"][0]["leader"], 1);
    cluster[3].kill();
    wait_until("the loss", || table(&cluster[2]) == ["1 leader up", "2 follower up", "3 follower down", "degraded"]);
    cluster[1].kill();
    wait_until("both", || table(&cluster[2]) == ["1 follower down", "2 follower up", "3 follower down", "unavailable"]);
    assert_mentions(
        &command(&cluster[1], &["status"]).cause(),
        &["cannot use a broker", &cluster[1].address().to_string()],
    );
}

#[test]
fn a_voter_that_is_still_catching_up_is_shown_as_behind_and_the_cluster_is_not_healthy() {
    let mut cluster = Cluster::stopped(3, 1, Domain::priority());
    cluster[3].set_flags("--journal-bytes", ["24MiB"]);
    cluster.found();
    // That is more than node 3 has room for, so it stays behind until they are consumed.
    let (mut producer, payload) = (cluster[1].producer(QUEUE), " ".repeat(500_000));
    for _ in 0..52 {
        producer.post(payload.as_str());
    }
    wait_until("the lag", || table(&cluster[2]) == ["1 leader up", "2 follower up", "3 follower behind", "degraded"]);
    assert_eq!(cluster[1].admin("DOMAINS DOMAIN test QUEUE q PURGE *"), "Purged 52 message(s)");
    cluster.wait_for_health();
}

#[test]
fn under_load_a_node_is_added_and_the_leader_is_removed() {
    let mut cluster = Cluster::start(3, 2, Traffic::domain());
    let traffic = Traffic::start(|node| cluster.config(node));
    let fourth = cluster.grow();
    cluster[fourth].start();
    wait_until("it to be seen", || table(&cluster[2]).contains(&"4 outsider up".to_owned()));
    wait_until("it to find the leaders", || !cluster[4].status().leaders().contains(&None));
    assert!(!cluster[4].status().is_healthy());
    assert_mentions(&cluster[4].admin("CLUSTERS CLUSTER local REMOVE 3"), &["does not vote"]);

    assert_mentions(&command(&cluster[2], &["add", "4"]).success(), &["node 4 is a member"]);
    wait_until("it to vote", || cluster.running().all(|node| node.status().voters() == [1, 2, 3, 4]));
    assert_mentions(&command(&cluster[1], &["remove", "1"]).cause(), &["ask another node"]);
    assert_mentions(&command(&cluster[3], &["remove", "1"]).success(), &["node 1 is removed"]);
    cluster[1].stop();
    cluster.wait_for_health();
    assert_eq!(cluster[4].status().voters(), [2, 3, 4]);

    // Two of three are a majority, where two of four would not be.
    cluster[2].kill();
    traffic.advance();
    traffic.audit(&cluster[4]);
}

#[test]
fn a_dead_node_is_removed_and_stays_out_when_it_returns_until_it_is_added() {
    let mut cluster = three_with_messages();
    cluster[3].kill();
    command(&cluster[2], &["remove", "3"]).success();
    cluster[3].start();
    wait_until("its return", || table(&cluster[2]) == ["1 leader up", "2 follower up", "3 outsider up", "healthy"]);
    command(&cluster[2], &["add", "3"]).success();
    wait_until("it to vote", || cluster.running().all(|node| node.status().voters() == [1, 2, 3]));
    cluster[1].kill();
    expect_hundred(&cluster[3]);
}

#[test]
fn without_a_majority_no_member_is_removed_and_a_wiped_node_does_not_make_one() {
    let mut cluster = three_with_messages();
    cluster[2].kill();
    cluster[3].kill();
    let remove = |cluster: &Cluster| cluster[1].admin("CLUSTERS CLUSTER local REMOVE 3");
    assert_mentions(&remove(&cluster), &["PENDING"]);
    wait_for("the leader to step down", || remove(&cluster).find("without a majority"));
    cluster[2].data().remove("");
    cluster[2].start();
    wait_until("it to be seen", || table(&cluster[1]).contains(&"2 learner up".to_owned()));
    // Longer than the longest election timeout.
    let_pass(Duration::from_secs(1));
    assert_mentions(&remove(&cluster), &["without a majority"]);

    cluster.start_all();
    assert_eq!(cluster[1].status().voters(), [1, 2, 3]);
    cluster[1].kill();
    expect_hundred(&cluster[2]);
}

#[test]
fn a_lone_broker_shows_itself_and_refuses_a_change() {
    let broker = Broker::with(Domain::priority());
    assert_eq!(table(&broker), ["1 leader up", "1 leader up", "healthy"]);
    assert_mentions(&command(&broker, &["add", "2"]).cause(), &["no peers", "--peer"]);
    assert_mentions(&broker.admin("CLUSTERS CLUSTER local ADD 0"), &["from 1 to 65535"]);
}
