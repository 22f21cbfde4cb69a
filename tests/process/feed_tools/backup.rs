//! `tickspool backup` and `tickspool restore`, and the check of a clock that is far ahead.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::json;
use tickspool_offline::BackupWriter;
use tickspool_tests::{Data, Domain, QUEUE, Setup, wait_until};
use tickspool_wire::admin::{BackupChunk, FrozenPartition, PartitionId, StoredData};
use tickspool_wire::crc32c;

use super::{delete, feed, keyed, last_values, post, quote, replay, setup, texts, values};
use crate::assert_mentions;
use crate::backup::{Stepwise, backup, large, on, restore};

#[test]
fn a_restored_queue_has_its_backlog_its_retained_messages_and_its_last_values() {
    let broker = setup(keyed(Domain::priority()).set("retention", json!({}))).start();
    post(&broker, 1..=5);
    broker.consumer(QUEUE).consume(texts(1..=5));
    broker.producer(QUEUE).post(delete("C", 6));
    let totals = "in all: 1 pending messages, 6 retained, 2 last values\n";
    assert!(on(&broker, "backup backup").success().ends_with(totals));

    let setup = Setup::default().small_journal("24MiB");
    let report = restore(&Data(broker.path("backup")), &setup.path("data")).success();
    assert_mentions(&report, &["bmq://test/q: 1 messages", "; 6 retained", "; 2 last values", totals]);
    let mut restored = setup.start();
    post(&restored, 7..=7);
    restored.crash_and_restart();
    assert_eq!([replay(&restored, "start"), replay(&restored, "1h")], [texts(1..=7), texts(1..=7)]);
    assert_eq!(last_values(&restored), values([("A", 7), ("B", 5)]));
    restored.consumer(QUEUE).expect(texts(6..=7));
}

#[test]
fn a_backup_that_retention_overtakes_has_the_newest_run_and_says_what_gave_way() {
    let broker = setup(feed()).start();
    let mut producer = broker.producer(QUEUE);
    producer.post(quote("quiet", 1));
    (2..=300).for_each(|number| _ = producer.post(large(number)));
    let mut steps = Stepwise::new(&broker, 1);
    let frozen = steps.begin().unwrap();
    let oldest = || broker.command("queue list --json").json()[0]["retained"]["oldest"].as_u64().unwrap();
    let (before, mut number) = (oldest(), 300);
    while oldest() < before + 30 {
        (0..5).for_each(|offset| _ = producer.post(large(number + 1 + offset)));
        number += 5;
    }

    let setup = Setup::default().small_journal("24MiB");
    let report = restore(&steps.finish(&broker.path("backup"), &frozen).unwrap(), &setup.path("data")).success();
    let inspection = Data(setup.path("data")).inspect(&["--json"]).json();
    assert_eq!(inspection["damage"], json!([]));
    let first = inspection["partitions"][0]["queues"][0]["retained"]["oldest"]["sequence"].as_u64().unwrap() as u32;
    assert_mentions(&report, &[&format!("{} retained, 1 last values", 301 - first), "gave way while the backup"]);
    let restored = setup.start();
    assert!(replay(&restored, "start") == Vec::from_iter((first..=300).map(large)));
    assert_eq!(last_values(&restored), values([("quiet", 1)]));
}

/// Moves the times in a backup's frames back, as `docs/format.md` lays them out.
fn age(mut frames: &mut [u8], nanos: u64) {
    let word = |bytes: &[u8], at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());
    let move_back = |field: &mut [u8]| {
        let time = u64::from_le_bytes(field[..].try_into().unwrap());
        field.copy_from_slice(&(time - nanos).to_le_bytes());
    };
    while !frames.is_empty() {
        let frame;
        (frame, frames) = frames.split_at_mut(word(frames, 4) as usize);
        match word(frame, 0) {
            1 => {
                move_back(&mut frame[44..52]);
                let checksum = crc32c(&frame[12..]);
                frame[8..12].copy_from_slice(&checksum.to_le_bytes());
            }
            101 => move_back(&mut frame[8..16]),
            200 => age(&mut frame[8..], nanos),
            _ => {}
        }
    }
}

/// A directory with three retained messages that was last used 40 days ago.
fn long_stopped(domain: Domain) -> Setup {
    let (broker, gap) = (setup(domain).start(), Duration::from_secs(40 * 86_400));
    post(&broker, 1..=3);
    let fresh = backup(&broker);
    let mut bytes = fresh.read(&fresh.names().pop().unwrap());
    age(&mut bytes, gap.as_nanos() as u64);
    let time_ns = (SystemTime::now() - gap).duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64;
    let frozen = FrozenPartition { cluster: 1, time_ns, segment_bytes: 1 << 20 };
    let mut writer = BackupWriter::create(&broker.path("old"), 1, &[frozen]).unwrap();
    let chunk = BackupChunk { checksum: crc32c(&bytes), data: StoredData(bytes.into()), is_last: true };
    writer.append(PartitionId(0), &chunk).and_then(|()| writer.finish()).unwrap();
    let setup = Setup::default().small_journal("24MiB");
    restore(&Data(broker.path("old")), &setup.path("data")).success();
    setup
}

#[test]
fn a_clock_that_is_far_ahead_ends_no_retention_until_it_is_accepted() {
    let mut broker = long_stopped(feed().set("retention.seconds", 86_400)).stopped();
    assert_mentions(&broker.start_refused(), &["40 days have passed", "outlive their retention", "--accept-clock"]);
    broker.start_with(|command| _ = command.arg("--accept-clock"));
    wait_until("the retention to end", || broker.command("queue list --json").json()[0]["retained"]["oldest"] == 4);
    assert_eq!(last_values(&broker), values([("A", 1), ("B", 2), ("C", 3)]));

    // No clock ends this retention, and the domain's TTL applies to nothing that a feed keeps.
    assert_eq!(replay(&long_stopped(feed()).start(), "start"), texts(1..=3));
}
