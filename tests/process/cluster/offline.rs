//! `tickspool inspect` and `tickspool salvage` on a replica's directory.

use tickspool_tests::{Broker, Cluster, Data, Domain, QUEUE, Setup, wait_until};

use super::{expect_hundred, post_hundred, three_with_messages};
use crate::assert_mentions;
use crate::damage::{stopped_with_messages, text};

#[track_caller]
fn serve_alone(data: &Data) -> Broker {
    Setup::with(Domain::priority()).small_journal("48MiB").flag("--data-dir", data.0.display()).start()
}

#[test]
fn a_sound_replica_is_read_and_left_alone_unless_it_is_detached_and_can_then_found_a_cluster() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    cluster[3].kill();
    post_hundred(&cluster[1]);
    let before = cluster[1].native_consumer(QUEUE).expect((0..100).map(text));
    [2, 1].into_iter().for_each(|node| cluster[node].kill());
    let data = cluster[2].data();
    let files = data.files();
    assert_mentions(&data.inspect(&[]).success(), &["100 messages", "one replica of several", "no damage found"]);
    assert_eq!(data.dump(&[]).len(), 100);
    assert_mentions(&data.salvage(&[]).success(), &["nothing was changed", "--detach"]);
    assert_mentions(&data.salvage(&["--detach", "--dry-run"]).success(), &["100 kept, 0 lost", "nothing was changed"]);
    assert_eq!(data.files(), files);

    assert_mentions(&data.salvage(&["--detach"]).success(), &["100 kept, 0 lost", "lone broker", "new epoch"]);
    assert_eq!(data.salvage(&["--detach"]).success(), "no damage found; nothing was changed\n");
    let mut alone = serve_alone(&data);
    alone.producer(QUEUE).post(text(100));
    let after = alone.native_consumer(QUEUE).expect((0..=100).map(text));
    let position = |delivery: &tickspool_tests::Delivery| delivery.stamp.unwrap().position();
    assert_eq!((after[99].guid, position(&after[99])), (before[99].guid, position(&before[99])));
    assert_ne!(after[100].stamp.unwrap().epoch, before[99].stamp.unwrap().epoch);
    alone.stop();

    cluster.ids().for_each(|node| drop(std::fs::rename(cluster[node].path("data"), cluster[node].path("old"))));
    std::fs::rename(cluster[2].path("old"), cluster[1].path("data")).unwrap();
    cluster.start_all();
    wait_until("three voters", || cluster.running().all(|node| node.status().voters() == [1, 2, 3]));
    cluster[1].kill();
    cluster[3].consumer(QUEUE).expect((0..=100).map(text));
}

#[test]
fn salvage_passes_over_a_damaged_replicas_changes_of_membership_and_keeps_all_the_other_messages() {
    let mut cluster = three_with_messages();
    cluster[3].kill();
    cluster[3].data().remove("");
    cluster.start_all();
    cluster[1].producer(QUEUE).post(text(100));
    cluster[1].stop();
    let data = cluster[1].data();
    let (file, offset) = data.find(&text(55)).remove(0);
    data.flip(&file, offset);
    assert_mentions(&data.salvage(&[]).success(), &["100 kept, 1 lost", "lone broker"]);
    serve_alone(&data).consumer(QUEUE).expect((0..=100).filter(|&number| number != 55).map(text));
}

#[test]
fn a_directory_that_began_alone_is_known_for_a_replica_once_it_has_peers() {
    let mut broker = stopped_with_messages();
    assert_eq!(broker.data().inspect(&["--json"]).json()["replica"], false);
    broker.set_flags("--data-dir", ["data", "b", "c"]);
    broker.start();
    wait_until("three voters", || broker.status().voters() == [1, 2, 3]);
    broker.stop();
    assert_mentions(&broker.data().salvage(&["--detach"]).success(), &["100 kept, 0 lost"]);
    broker.set_flags("--data-dir", ["data"]);
    broker.start();
    expect_hundred(&broker);
}

#[track_caller]
fn assert_holds_no_data(data: &Data) {
    let files = data.files();
    assert_mentions(&data.inspect(&[]).success(), &["partition 0 holds no data"]);
    assert_eq!(data.inspect(&["--json"]).json()["partitions"][0]["hollow"], true);
    assert_mentions(&data.inspect(&["--list"]).cause(), &["holds no data"]);
    assert_mentions(&data.salvage(&[]).success(), &["partition 0 holds no data"]);
    assert_mentions(&data.salvage(&["--detach"]).cause(), &["holds no data", "another replica"]);
    assert_eq!(data.files(), files);
}

#[test]
fn a_replica_that_is_new_or_has_dropped_its_data_for_a_snapshot_is_said_to_hold_none() {
    let mut cluster = Cluster::stopped(3, 1, Domain::priority());
    cluster[3].set_flags("--journal-bytes", ["24MiB"]);
    cluster[3].start();
    cluster[3].stop();
    assert_holds_no_data(&cluster[3].data());

    // At this rate no snapshot with messages in it is ever finished.
    [1, 2].into_iter().for_each(|node| cluster[node].set_flags("--repair-rate", ["1KiB"]));
    cluster.found();
    let (mut producer, payload) = (cluster[1].producer(QUEUE), " ".repeat(250_000));
    let mut replace_backlog = |cluster: &Cluster| {
        cluster[1].admin("DOMAINS DOMAIN test QUEUE q PURGE *");
        producer.post_all([payload.as_str(); 28]);
    };
    replace_backlog(&cluster);
    cluster.wait_for_health();
    cluster[3].stop();
    (0..8).for_each(|_| replace_backlog(&cluster));
    cluster[3].start();
    cluster[3].wait_for_log("REPLICA_EMPTIED");
    wait_until("its log to pass the entries that it dropped", || {
        let status = cluster[2].status();
        status.last_entry(3) == status.last_entry(1)
    });
    assert!(!cluster[2].status().is_healthy());
    cluster[3].stop();
    assert_holds_no_data(&cluster[3].data());
}
