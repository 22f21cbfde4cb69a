//! A node whose stored data is damaged is rebuilt from its peers, and harms none of them.

use std::time::Duration;

use tickspool_tests::{Cluster, Data, Domain, QUEUE, Role, let_pass, wait_until};

use super::{expect_hundred, post_hundred, three_with_messages};
use crate::assert_mentions;
use crate::damage::text;

fn flip_a_bit(data: &Data) {
    data.find(&text(55)).iter().for_each(|(file, offset)| data.flip(file, *offset));
}

fn cut_the_journal_short(data: &Data) {
    data.find(&text(55)).iter().for_each(|(file, offset)| data.truncate(file, *offset));
}

/// Has node 1 serve the messages from its own disk. It is first in line.
#[track_caller]
fn expect_hundred_from_the_first_node(cluster: &Cluster) {
    wait_until("node 1 to lead", || cluster.leader(0) == 1);
    expect_hundred(&cluster[1]);
}

#[test]
fn a_changed_payload_byte_is_named_and_repaired_from_a_peer() {
    let mut cluster = three_with_messages();
    cluster[1].stop();
    let data = cluster[1].data();
    let (file, _) = data.find(&text(55)).remove(0);
    flip_a_bit(&data);
    cluster.start_all();
    assert_mentions(&cluster[1].wait_for_log("MEMBER_DAMAGED"), &Vec::from_iter(file.split('/').chain(["offset"])));
    cluster[1].wait_for_log("MEMBER_REBUILT");
    expect_hundred_from_the_first_node(&cluster);
    wait_until("the damaged data to be removed", || !data.path("damaged-1").exists());
}

#[test]
fn damage_that_a_leader_finds_while_it_delivers_costs_its_consumer_nothing() {
    let mut cluster = three_with_messages();
    // What comes by snapshot lies in cold segments, which no start reads. A restart then empties the cache.
    let mut filler = cluster[1].producer("bmq://test/filler");
    let mut sink = cluster[1].consumer("bmq://test/filler");
    let payload = " ".repeat(1 << 20);
    for _ in 0..60 {
        filler.post(payload.as_str());
        let delivery = sink.receive();
        sink.confirm(&[delivery]);
    }
    cluster[1].kill();
    cluster[1].data().remove("");
    cluster.start_all();
    cluster[1].stop();
    flip_a_bit(&cluster[1].data());
    cluster.start_all();
    wait_until("node 1 to lead", || cluster.leader(0) == 1);
    assert!(!cluster[1].log().contains("MEMBER_DAMAGED"));

    let mut consumer = cluster[1].consumer(QUEUE);
    let mut texts = Vec::new();
    while texts.len() < 100 {
        texts.extend(Some(consumer.receive().text()).filter(|text| !texts.contains(text)));
    }
    assert_eq!(texts, Vec::from_iter((0..100).map(text)));
    cluster[1].wait_for_log("MEMBER_DAMAGED");
    cluster[1].wait_for_log("MEMBER_REBUILT");
}

#[test]
fn a_damaged_node_and_a_stale_one_elect_nobody_and_nothing_is_lost_once_the_leader_is_back() {
    for spoil in [flip_a_bit, cut_the_journal_short] {
        let mut cluster = Cluster::start(3, 1, Domain::priority());
        cluster[3].kill();
        post_hundred(&cluster[1]);
        cluster[2].stop();
        cluster[1].stop();
        spoil(&cluster[2].data());
        cluster[2].start();
        cluster[3].start();
        cluster[2].wait_for_log("MEMBER_DAMAGED");
        // Longer than the longest election timeout.
        let_pass(Duration::from_secs(1));
        assert_eq!(cluster[3].status().leaders(), [None]);

        cluster.start_all();
        cluster[1].kill();
        expect_hundred(&cluster[2]);
    }
}

#[test]
fn a_node_without_its_metadata_keeps_its_message_files_until_it_has_been_rebuilt() {
    let mut cluster = three_with_messages();
    let data = cluster[1].data();
    let spoilers: [fn(&Data); 3] = [
        |data| data.remove("member"),
        |data| data.flip("member", 30),
        |data| ["a", "b"].iter().for_each(|copy| data.flip(&format!("partition-0/manifest-{copy}"), 30)),
    ];
    cluster.ids().for_each(|node| cluster[node].kill());
    let segments = |data: &Data| {
        let files = data.files().into_iter().filter(|(name, _)| name.contains("segment"));
        Vec::from_iter(files.map(|(_, content)| content))
    };
    let before = segments(&data);
    for spoil in spoilers {
        spoil(&data);
        cluster[1].start();
        cluster[1].wait_for_log("MEMBER_DAMAGED");
        cluster[1].stop();
        let after = segments(&data);
        assert!(before.iter().all(|segment| after.contains(segment)));
    }
    cluster.start_all();
    expect_hundred_from_the_first_node(&cluster);
}

#[test]
fn a_domain_whose_file_is_missing_at_a_restart_keeps_its_messages() {
    let mut cluster = three_with_messages();
    for node in cluster.ids() {
        cluster[node].kill();
        std::fs::remove_file(cluster[node].path("domains/test.json")).unwrap();
    }
    cluster.start_all();
    assert_mentions(&cluster[2].refusal("bmq://other/q", Role::Writer).message, &["other"]);
    for node in cluster.ids() {
        cluster[node].stop();
        cluster[node].write_domain("test", Domain::priority());
    }
    cluster.start_all();
    expect_hundred(&cluster[2]);
}
