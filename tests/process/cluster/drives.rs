//! Three replicas in one process, each in a data directory of its own.

use std::fs;

use tickspool_tests::{Broker, Data, Domain, QUEUE, Setup, Traffic, host, wait_until};

use super::{expect_hundred, post_hundred};
use crate::assert_mentions;
use crate::damage::{stopped_with_messages, text};

const DRIVES: [&str; 3] = ["a", "b", "c"];

fn three_drives(domain: Domain, partitions: u16) -> Broker {
    let setup = Setup::with(domain).flags("--data-dir", DRIVES).flag("--partitions", partitions);
    let broker = setup.flag("--journal-bytes", format!("{}MiB", 48 * partitions)).start();
    let leaders = Vec::from_iter((1..=partitions).map(Some));
    wait_until("the leaders to spread", || broker.status().leaders() == leaders);
    broker
}

#[track_caller]
fn wait_for_three_voters(broker: &Broker) {
    wait_until("three voters", || {
        let status = broker.status();
        status.is_healthy() && status.voters() == [1, 2, 3]
    });
}

/// Does something to each drive in turn, and no client may lose its connection.
fn each_in_turn(fault: impl Fn(&Broker, u16, &str, &Traffic)) {
    let broker = three_drives(Traffic::domain(), 3);
    let traffic = Traffic::start(|_| broker.config().reconnect(false));
    for (node, drive) in (1..).zip(DRIVES) {
        fault(&broker, node, drive, &traffic);
        wait_for_three_voters(&broker);
        traffic.advance();
    }
    traffic.audit(&broker);
}

fn unplug(broker: &Broker, drive: &str) {
    fs::rename(broker.path(drive), broker.path(&format!("{drive}-unplugged"))).unwrap();
}

fn plug_in_an_empty_one(broker: &Broker, node: u16, drive: &str) {
    fs::create_dir(broker.path(drive)).unwrap();
    broker.wait_for_log(&format!("node {node} has a new data directory"));
}

#[test]
fn losing_and_later_replacing_each_drive_in_turn_loses_nothing_and_stops_nothing() {
    each_in_turn(|broker, node, drive, traffic| {
        unplug(broker, drive);
        wait_until("it to be missed", || !broker.status().is_healthy());
        traffic.advance();
        plug_in_an_empty_one(broker, node, drive);
    });
}

#[test]
fn wiping_each_drive_in_turn_loses_nothing_and_stops_nothing() {
    each_in_turn(|broker, node, drive, _| {
        unplug(broker, drive);
        plug_in_an_empty_one(broker, node, drive);
    });
}

#[test]
fn freezing_the_shard_of_each_drive_in_turn_loses_nothing_and_stops_no_queue() {
    each_in_turn(|broker, node, _, traffic| {
        let _frozen = host::freeze_thread(broker.pid(), &format!("shard-0-node-{node}"));
        traffic.advance_each_queue();
    });
}

#[test]
fn a_drive_that_is_found_damaged_or_empty_at_the_start_is_rebuilt() {
    let mut broker = three_drives(Domain::priority(), 1);
    post_hundred(&broker);
    let spoilers: [fn(&Data); 2] = [|data| data.remove(""), |data| data.remove("partition-0")];
    for (drive, spoil) in DRIVES.into_iter().zip(spoilers) {
        broker.stop();
        spoil(&Data(broker.path(drive)));
        broker.start();
        wait_for_three_voters(&broker);
    }
    broker.stop();
    Data(broker.path("c")).remove("");
    broker.start();
    expect_hundred(&broker);
}

#[test]
fn with_two_drives_of_three_damaged_the_start_is_refused_and_no_message_file_is_deleted() {
    let mut broker = three_drives(Domain::priority(), 1);
    post_hundred(&broker);
    broker.stop();
    let drives = DRIVES.map(|drive| Data(broker.path(drive)));
    for data in &drives[..2] {
        let (file, offset) = data.find(&text(0)).remove(0);
        data.truncate(&file, offset);
    }
    broker.begin_start();
    assert_mentions(&broker.wait_for_failure(), &["partition-0", "tickspool salvage"]);
    drives[2].find(&text(99));
    drives[..2].iter().for_each(|data| assert!(data.names().iter().any(|name| name.contains("segment"))));
}

#[test]
fn a_lone_directory_grows_into_three_replicas_and_is_then_not_needed() {
    let mut broker = stopped_with_messages();
    broker.set_flags("--data-dir", ["b", "data", "c"]);
    broker.start();
    wait_for_three_voters(&broker);
    broker.producer(QUEUE).post(text(100));
    broker.stop();
    broker.data().remove("");
    broker.start();
    broker.consumer(QUEUE).expect((0..=100).map(text));
}

#[test]
fn a_replica_is_refused_alone_or_beside_the_wrong_directories() {
    let [mut broker, mut other] = [(); 2].map(|()| three_drives(Domain::priority(), 1));
    post_hundred(&broker);
    broker.stop();
    other.stop();
    let foreign = |drive| other.path(drive).display().to_string();
    for (directories, complaint) in [
        (&["b"][..], "one replica of several"),
        (&["a", "b", &foreign("c")], "different clusters"),
        (&["a", "b", &foreign("b")], "the same node's"),
        (&["a", "b", "b"], "the same folder"),
    ] {
        broker.set_flags("--data-dir", directories);
        broker.begin_start();
        assert_mentions(&broker.wait_for_failure(), &[complaint]);
    }
    broker.set_flags("--data-dir", ["c", "a", "b"]);
    broker.start();
    expect_hundred(&broker);
}
