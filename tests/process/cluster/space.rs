//! What a producer is told when the replicas cannot store its message.

use tickspool_tests::{Cluster, Dialect, Domain, Endpoint, QUEUE, wait_for};
use tickspool_wire::AckCause;

fn cause_of_posting(producer: &mut Endpoint, bytes: u64) -> Option<AckCause> {
    producer.session.post(&producer.handle, "x".repeat(bytes as usize).as_str());
    producer.session.ack().cause
}

#[test]
fn the_limit_that_a_refusal_names_is_exactly_the_largest_message() {
    let cluster = Cluster::start(3, 1, Domain::priority());
    let mut producer = cluster[2].session(Dialect::Native).into_producer(QUEUE);
    let refusal = cause_of_posting(&mut producer, 3 << 20);
    let Some(AckCause::TooLarge(limit)) = refusal else { panic!("the cause was {refusal:?}") };
    assert_eq!(cause_of_posting(&mut producer, limit + 1), refusal);
    assert_eq!(cause_of_posting(&mut producer, limit), None);
}

#[test]
fn a_refusal_says_whether_the_leader_is_full_or_its_followers() {
    for (small, cause) in [(&[1][..], AckCause::JournalFull), (&[2, 3], AckCause::ReplicaFull)] {
        let mut cluster = Cluster::stopped(3, 1, Domain::priority());
        small.iter().for_each(|&node| cluster[node].set_flags("--journal-bytes", ["18MiB"]));
        cluster.found();
        let mut producer = cluster[1].session(Dialect::Native).into_producer(QUEUE);
        assert_eq!(wait_for("a refusal", || cause_of_posting(&mut producer, 240 << 10)), cause);
    }
}
