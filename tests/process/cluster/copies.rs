//! A node that is started from an old copy of its directory.

use std::time::Duration;

use tickspool_tests::{Cluster, Data, Domain, QUEUE, Setup, let_pass, wait_until};

use super::{command, expect_hundred, post_hundred};
use crate::assert_mentions;

/// Stops node 2, copies its directory and starts it again.
fn back_up(cluster: &mut Cluster) -> Data {
    let copy = Data(cluster[2].path("copy"));
    cluster[2].stop();
    cluster[2].data().copy_to(&copy.0);
    cluster[2].start();
    copy
}

fn put_back(cluster: &mut Cluster, copy: &Data) {
    cluster[2].stop();
    cluster[2].data().remove("");
    copy.copy_to(&cluster[2].data().0);
}

#[test]
fn an_old_copy_does_not_vote_and_is_rebuilt_only_once_the_others_have_a_majority() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    let copy = back_up(&mut cluster);
    cluster.wait_for_health();
    // Node 3 writes down the start that it has seen at once, and a clean stop waits for that however slow its disk is.
    cluster[3].stop();
    post_hundred(&cluster[1]);
    cluster[1].stop();
    put_back(&mut cluster, &copy);

    cluster[2].start();
    cluster[3].start();
    cluster[2].wait_for_log("OLD_COPY");
    assert_mentions(&cluster[3].wait_for_log("OLD_COPY"), &["node 2"]);
    // Longer than the longest election timeout, and than the time between two looks at whether to rebuild.
    let_pass(Duration::from_millis(1500));
    assert_mentions(&command(&cluster[3], &["status"]).text, &["unavailable", "node 2 runs on an old copy"]);
    assert!(!cluster[2].data().path("damaged-1").exists());

    cluster.start_all();
    cluster[2].wait_for_log("MEMBER_REBUILT");
    cluster[1].kill();
    expect_hundred(&cluster[2]);
}

#[test]
fn a_node_that_has_diverged_raises_an_alarm_and_keeps_the_messages_that_the_others_lack() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    // Node 3 never sees the start that the copy lacks.
    cluster[3].kill();
    let copy = back_up(&mut cluster);
    post_hundred(&cluster[1]);
    cluster[1].stop();
    put_back(&mut cluster, &copy);
    cluster[2].start();
    cluster[3].start();
    cluster[2].producer(QUEUE).post_all(0..10);

    cluster[1].start();
    cluster.running().for_each(|node| drop(node.wait_for_log("REPLICAS_DIVERGED")));
    assert_mentions(&cluster[1].wait_for_log("DIVERGED_DATA_KEPT"), &["diverged-1", "salvage"]);
    cluster.wait_for_health();
    wait_until("node 1 to lead", || cluster.leader(0) == 1);
    cluster[1].consumer(QUEUE).expect(0..10);
    assert!(cluster.running().skip(1).all(|node| !node.log().contains("MEMBER_DAMAGED")));

    let kept = Data(cluster[1].data().path("diverged-1"));
    kept.salvage(&["--detach"]).success();
    let setup = Setup::with(Domain::priority()).flag("--data-dir", kept.0.display()).flag("--partitions", 1);
    expect_hundred(&setup.start());
}
