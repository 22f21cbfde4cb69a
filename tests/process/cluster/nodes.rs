//! Nodes that die, halt, lose their disks and lose their links, under load.

use std::time::Duration;

use tickspool_client::{Client, Event, QueueOptions};
use tickspool_tests::{Broker, Cluster, Domain, Load, Proxy, QUEUE, Traffic, drain, let_pass, wait_until};

/// Does something to each of three nodes in turn. Each leads one partition at first.
fn each_in_turn(reconnects: bool, fault: impl Fn(&mut Cluster, u16, &Traffic)) {
    let mut cluster = Cluster::start(3, 3, Traffic::domain());
    let traffic = Traffic::start(|node| cluster.config(node).reconnect(reconnects));
    for node in cluster.ids() {
        fault(&mut cluster, node, &traffic);
        cluster.start_all();
        traffic.advance();
    }
    traffic.audit(&cluster[1]);
}

#[test]
fn killing_each_node_in_turn_loses_and_doubles_nothing() {
    each_in_turn(true, |cluster, node, traffic| {
        cluster[node].kill();
        traffic.advance();
    });
}

#[test]
fn freezing_each_node_in_turn_loses_and_doubles_nothing_and_drops_no_client() {
    each_in_turn(false, |cluster, node, traffic| {
        cluster[node].freeze();
        traffic.advance_each_queue();
        cluster[node].thaw();
    });
}

#[test]
fn wiping_each_node_in_turn_loses_and_doubles_nothing() {
    each_in_turn(true, |cluster, node, traffic| {
        cluster[node].kill();
        cluster[node].data().remove("");
        traffic.advance();
    });
}

#[test]
fn a_rolling_restart_loses_and_doubles_nothing() {
    each_in_turn(true, |cluster, node, traffic| {
        cluster[node].stop();
        traffic.advance();
    });
}

#[test]
fn five_nodes_each_lead_a_partition_and_outlast_any_two() {
    let mut cluster = Cluster::start(5, 5, Traffic::domain());
    assert_eq!(cluster[5].status().leaders(), [1, 2, 3, 4, 5].map(Some));
    let traffic = Traffic::start(|node| cluster.config(node));
    for pair in [[1, 2], [3, 4]] {
        cluster.start_all();
        pair.into_iter().for_each(|node| cluster[node].kill());
        traffic.advance();
    }
    traffic.audit(&cluster[5]);
}

#[test]
fn a_node_that_comes_back_is_given_its_partition_again() {
    let mut cluster = Cluster::start(3, 3, Traffic::domain());
    let traffic = Traffic::start(|node| cluster.config(node));
    cluster[2].kill();
    traffic.advance();
    cluster.start_all();
    wait_until("the leaders to spread", || cluster[1].status().leaders() == [1, 2, 3].map(Some));
    traffic.advance();
    traffic.audit(&cluster[2]);
}

#[test]
fn a_hundred_kills_at_random_and_in_mid_start_lose_and_double_nothing() {
    let mut cluster = Cluster::start(3, 2, Traffic::domain());
    let traffic = Traffic::start(|node| cluster.config(node));
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..5 {
        for _ in 0..20 {
            let node = &mut cluster[random.u16(1..=3)];
            node.kill();
            node.begin_start();
            let_pass(Duration::from_millis(random.u64(..8).pow(2)));
        }
        traffic.advance();
    }
    traffic.audit(&cluster[1]);
}

#[test]
fn queues_opened_while_the_cluster_is_founded_survive_new_segments_and_a_restart_of_all() {
    let mut cluster = Cluster::stopped(3, 2, Domain::priority());
    let uris = Vec::from_iter((0..100).map(|number| format!("{QUEUE}{number}")));
    // Together these fill more than one segment of each partition.
    let payload = |uri: &str| uri.to_owned() + &" ".repeat(100_000);
    cluster[2].start();
    let mut client = cluster[2].client();
    cluster[1].begin_start();
    cluster[3].begin_start();
    for uri in &uris {
        let queue = client.open(uri, QueueOptions::writer()).unwrap();
        client.post(queue, &payload(uri)).unwrap();
    }
    client.close().unwrap();

    for end in [Broker::kill, Broker::stop] {
        cluster.ids().for_each(|node| end(&mut cluster[node]));
        cluster.start_all();
    }
    let mut client = cluster[3].client();
    for uri in &uris {
        client.open(uri, QueueOptions::reader()).unwrap();
        assert!(
            client.receive_timeout(tickspool_tests::PATIENCE).unwrap().unwrap().payload() == payload(uri).as_bytes()
        );
    }
}

#[test]
fn restarting_a_follower_twenty_times_causes_no_election() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    let terms = cluster[1].status().terms();
    let restart = |cluster: &mut Cluster, round: usize| {
        [Broker::kill, Broker::stop][round % 2](&mut cluster[2]);
        cluster[2].start();
        wait_until("it to find its leader", || cluster[2].status().leaders() == [Some(1)]);
    };
    (0..10).for_each(|round| restart(&mut cluster, round));
    let load = Load::gentle(cluster[3].config().reconnect(false), QUEUE, 0);
    for round in 0..10 {
        restart(&mut cluster, round);
        load.advance(100);
    }
    load.finish().audit(&drain(&cluster[2], QUEUE));
    assert_eq!(cluster[1].status().terms(), terms);
}

#[test]
fn cutting_only_a_followers_link_to_the_leader_causes_no_election() {
    let mut cluster = Cluster::stopped(3, 1, Domain::priority());
    let link = Proxy::to(cluster.peer_address(1));
    cluster.divert(2, 1, link.address());
    cluster.found();
    let terms = cluster[1].status().terms();
    let [near, far] = [3, 2].map(|node| Load::gentle(cluster[node].config().reconnect(false), QUEUE, node as u8));
    for _ in 0..3 {
        link.reset();
        far.advance(100);
    }
    link.cut();
    // That takes several election timeouts.
    cluster[2].wait_for_log("nothing has come over it");
    near.advance(100);
    link.mend();
    far.advance(100);

    let (ledgers, payloads) = ([near, far].map(Load::finish), drain(&cluster[2], QUEUE));
    ledgers.iter().for_each(|ledger| ledger.audit(&payloads));
    assert!(cluster.running().all(|node| node.status().terms() == terms));
}

#[test]
fn our_client_passes_over_a_dead_node_and_moves_on_from_one_that_dies() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    cluster[1].kill();
    let mut client = Client::connect(cluster.config(1)).unwrap();
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    for (node, back) in [(2, 1), (3, 2)] {
        cluster[back].start();
        cluster[node].kill();
        client.send(queue, &format!("without {node}")).unwrap();
        let events = Vec::from_iter(std::iter::from_fn(|| client.next_event()));
        let address = cluster[node].address().to_string();
        assert!(matches!(&events[0], Event::ConnectionLost { cause } if cause.contains(&address)), "{events:?}");
        assert_eq!(events[1..], [Event::Reconnected, Event::QueueReopened(queue), Event::StateRestored]);
    }
    cluster[1].consumer(QUEUE).expect(["without 2", "without 3"]);
}
