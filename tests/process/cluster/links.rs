//! Links between nodes that alter bytes, lose them or carry them slowly.

use tickspool_tests::{Cluster, Dialect, Domain, Proxy, QUEUE, Role, wait_until};
use tickspool_wire::EventType;

/// Nodes send each other this much at once only when a test gives them cause, so a flip falls in what it has sent.
const LARGE_BYTES: usize = 2000;

fn large_payload() -> String {
    "x".repeat(LARGE_BYTES)
}

/// Three nodes with proxies between them, of which node 1 leads.
fn three(domain: Domain) -> Cluster {
    Cluster::start_with_proxies(3, 1, domain)
}

#[track_caller]
fn assert_one_bad_frame_at(cluster: &Cluster, node: u16) {
    cluster[node].wait_for_log("BAD_FRAME");
    wait_until("the bad frame to be counted", || cluster[node].status().bad_frames() == 1);
}

#[test]
fn a_put_or_a_push_that_is_altered_between_nodes_arrives_intact_and_once_in_every_mode() {
    for domain in [Domain::priority().set("maxDeliveryAttempts", 1), Domain::broadcast()] {
        let cluster = three(domain);
        let (mut near, mut far) = (cluster[1].producer(QUEUE), cluster[2].producer(QUEUE));
        let mut consumer = cluster[2].consumer(QUEUE);
        // It stays unconfirmed throughout, so it would come again if the consumer had to be attached again.
        near.post("held");
        consumer.expect(["held"]);
        for (producer, receiving_node) in [(&mut far, 1), (&mut near, 2)] {
            cluster.link(1, 2).flip_in_record(Proxy::CLIENTS, LARGE_BYTES);
            producer.post_all([large_payload(), "next".into()]);
            consumer.expect([large_payload(), "next".into()]);
            assert_one_bad_frame_at(&cluster, receiving_node);
        }
        consumer.expect_nothing();
    }
}

#[test]
fn a_confirm_that_is_altered_on_its_way_to_the_leader_still_takes_effect() {
    let cluster = three(Domain::priority());
    cluster[1].producer(QUEUE).post_all(0..300);
    let mut consumer = cluster[2].consumer(QUEUE);
    let deliveries = consumer.expect(0..300);
    cluster.link(1, 2).flip_in_record(Proxy::CLIENTS, LARGE_BYTES);
    consumer.confirm(&deliveries[..299]);
    consumer.close();
    assert_one_bad_frame_at(&cluster, 1);
    cluster[3].consumer(QUEUE).expect([299]);
}

#[test]
fn a_range_of_confirms_that_is_altered_on_its_way_to_a_follower_removes_nothing_more() {
    let mut cluster = three(Domain::priority());
    cluster[1].producer(QUEUE).post_all(0..1000);
    let mut consumer = cluster[1].consumer(QUEUE);
    let deliveries = consumer.expect(0..1000);
    cluster.link(1, 2).flip_in_record(Proxy::RAFT, LARGE_BYTES);
    // Each of them is a range of its own, which makes the entry large.
    consumer.confirm(&Vec::from_iter(deliveries.into_iter().step_by(2)));
    consumer.close();
    fail_over_to_node_2(&mut cluster);
    cluster[2].consumer(QUEUE).expect((1..1000).step_by(2));
    assert_one_bad_frame_at(&cluster, 2);
}

#[test]
fn a_payload_that_is_altered_on_its_way_to_a_follower_is_never_stored_there() {
    let mut cluster = three(Domain::priority());
    cluster.link(1, 2).flip_in_record(Proxy::RAFT, LARGE_BYTES);
    cluster[1].producer(QUEUE).post(large_payload());
    fail_over_to_node_2(&mut cluster);
    cluster[2].consumer(QUEUE).expect([large_payload()]);
    assert_one_bad_frame_at(&cluster, 2);
    cluster[2].stop();
    cluster[2].data().inspect(&[]).success();
}

/// Kills the leader once node 2 has an entry that node 3 lacks, so that only node 2 can follow it.
fn fail_over_to_node_2(cluster: &mut Cluster) {
    wait_until("the flip", || cluster.link(1, 2).has_flipped());
    cluster[3].kill();
    cluster[1].producer("bmq://test/other").post("only nodes 1 and 2 have this");
    cluster[1].kill();
    cluster[3].start();
    assert_eq!(cluster.leader(0), 2);
}

#[test]
fn a_node_that_cannot_use_the_leader_tells_its_clients_again_and_again() {
    type Cut = fn(&Cluster);
    let cuts: [(u16, Cut); 3] = [
        (1, |cluster| cluster.isolate(1)),
        (2, |cluster| cluster.link(1, 2).cut()),
        (2, |cluster| cluster.link(1, 2).cut_lane(Proxy::CLIENTS)),
    ];
    for (node, cut) in cuts {
        let cluster = three(Domain::priority());
        let mut session = cluster[node].session(Dialect::Native);
        session.open(QUEUE, Role::Writer);
        let mut connection = session.into_connection();
        cut(&cluster);
        let mut notices = 0;
        wait_until("three notices", || {
            notices += u32::from(connection.receive().expect("an event").header.event_type == EventType::NoLeader);
            notices == 3
        });
    }
}

#[test]
fn a_large_message_on_slow_links_causes_no_election_and_sends_no_client_away() {
    let cluster = three(Domain::priority());
    let (mut producer, mut consumer) = (cluster[2].producer(QUEUE), cluster[3].consumer(QUEUE));
    let terms = cluster[1].status().terms();
    // Each of its three crossings takes over a second.
    [2, 3].into_iter().for_each(|node| cluster.link(1, node).slow_down(1 << 20));
    let payload = "x".repeat(1400 << 10);
    producer.post(payload.as_str());
    assert!(consumer.receive().text() == payload);
    assert_eq!(cluster[1].status().terms(), terms);
    assert!(!cluster[1].log().contains("LEAD_LOST"));
}
