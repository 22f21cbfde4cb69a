//! Clients of a follower, and what they see when the leader changes.

use tickspool_tests::{Cluster, Dialect, Domain, QUEUE, Role, Want, wait_until};
use tickspool_wire::AckStatus;

use crate::assert_mentions;

#[test]
fn queues_of_every_mode_work_through_a_follower_after_the_leader_dies_and_so_does_one_opened_meanwhile() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    for node in cluster.running() {
        node.write_domain("fanout", Domain::fanout(&["a"]));
        node.write_domain("broadcast", Domain::broadcast());
    }
    let queues = [(QUEUE, ""), ("bmq://fanout/q", "?id=a"), ("bmq://broadcast/q", "")];
    let mut pairs = queues.map(|(uri, app)| (cluster[3].producer(uri), cluster[3].consumer(&format!("{uri}{app}"))));
    for (producer, consumer) in &mut pairs {
        producer.post("before");
        consumer.consume(["before"]);
    }
    cluster[1].kill();
    cluster[3].producer("bmq://test/fourth").post("during");
    for (producer, consumer) in &mut pairs {
        producer.post("after");
        consumer.consume(["after"]);
    }
    cluster[2].consumer("bmq://test/fourth").expect(["during"]);
}

#[test]
fn a_limit_set_through_a_follower_removes_a_message_that_kills_its_consumers_there() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    let mut producer = cluster[3].producer(QUEUE);
    producer.post("poison");
    let limited = Domain::priority().set("maxDeliveryAttempts", 3).set("deadLetterQueue", "bmq://dead/letters");
    for node in cluster.running() {
        node.write_domain("test", &limited);
        node.write_domain("dead", Domain::priority());
    }
    cluster[3].reconfigure(limited);
    for attempt in 0..3 {
        let mut victim = cluster[3].native_consumer(QUEUE);
        victim.expect(["poison"]);
        // The count is replicated, so another leader goes on from it.
        if attempt == 1 {
            cluster[1].stop();
            victim.expect(["poison"]);
        }
        victim.crash();
    }
    let letter = cluster[3].consumer("bmq://dead/letters").expect(["poison"]).remove(0);
    assert_eq!(letter.property("tickspool.attempts").as_i64(), Some(3));
    assert_mentions(&cluster[cluster.leader(0)].wait_for_log("POISON_PILL"), &[QUEUE]);
    producer.post("next");
    cluster[3].consumer(QUEUE).expect(["next"]);
}

#[test]
fn what_was_unconfirmed_when_the_leader_died_comes_again_in_order() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    cluster[2].producer(QUEUE).post_all(1..=100);
    let mut lost = cluster[1].consumer(QUEUE);
    lost.expect(1..=100);
    cluster[1].kill();
    let mut survivor = cluster[3].consumer(QUEUE);
    survivor.expect(1..=100);

    cluster.start_all();
    cluster[2].kill();
    survivor.crash();
    cluster[1].consumer(QUEUE).expect(1..=100);
}

#[test]
fn a_rolling_restart_redelivers_nothing_that_was_confirmed() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    for round in 0..4 {
        let leader = cluster.leader(0);
        let [mut producer, mut consumer] =
            [cluster[3].producer(QUEUE), cluster[[3, leader][round % 2]].consumer(QUEUE)];
        producer.post_all(0..100);
        consumer.expect(0..100).iter().for_each(|delivery| consumer.session.confirm(&delivery.record()));
        // Its answer shows that the confirms were read, and does not wait for them to be durable.
        consumer.configure(&[Want::all()]);
        cluster[leader].stop();
        if round % 2 == 0 && leader != 3 {
            consumer.expect_nothing();
            consumer.close();
        }
        cluster.start_all();
    }
    cluster[1].consumer(QUEUE).expect_nothing();
}

#[test]
fn a_purge_and_a_reconfigure_through_a_follower_reach_every_partition_and_outlast_their_leaders() {
    let mut cluster = Cluster::start(3, 2, Domain::priority());
    let names = ["first", "second"];
    let mut producers = names.map(|name| cluster[3].producer(&format!("bmq://test/{name}")));
    producers.iter_mut().for_each(|producer| producer.post_all(0..100));
    for name in names {
        assert_eq!(cluster[3].admin(&format!("DOMAINS DOMAIN test QUEUE {name} PURGE *")), "Purged 100 message(s)");
    }
    let limited = Domain::priority().queue_messages(1);
    cluster.running().for_each(|node| node.write_domain("test", &limited));
    cluster[3].reconfigure(limited);
    for (node, (name, producer)) in (1..).zip(names.iter().zip(&mut producers)) {
        cluster.start_all();
        cluster[node].kill();
        producer.post("kept");
        wait_until("a refusal", || producer.offer("over the limit") == AckStatus::LimitMessages);
        assert_eq!(cluster[3].consumer(&format!("bmq://test/{name}")).receive().text(), "kept");
    }
}

#[test]
fn without_a_majority_nothing_is_acked_or_pushed_and_clients_wait_for_one() {
    let mut cluster = Cluster::stopped(3, 1, Domain::priority().set("deduplicationTimeMs", 0));
    cluster[1].set_flags("--heartbeat-interval", ["1s"]);
    cluster.found();
    let mut session = cluster[1].session(Dialect::Java);
    let handle = session.open(QUEUE, Role::Both);
    session.configure(&handle, &[Want::all()]);
    cluster[2].kill();
    cluster[3].kill();
    session.post(&handle, "in doubt");
    session.flush();
    wait_until("the leader to step down", || cluster[1].status().leaders() == [None]);
    assert_mentions(&cluster[1].admin("DOMAINS RECONFIGURE test"), &["no leader"]);
    assert_eq!(session.ack().status, AckStatus::Unknown);
    assert!(session.take_deliveries().is_empty());
    cluster[1].wait_for_log("NO_LEADER");

    cluster[2].start();
    session.post(&handle, "served");
    assert_eq!(session.ack().status, AckStatus::Success);
    wait_until("its delivery", || session.receive().text() == "served");
}
