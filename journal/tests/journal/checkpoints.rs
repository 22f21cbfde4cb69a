//! Checkpoints, cold data, and the order in which they let segments go.

use tickspool_journal::*;

use crate::rig::*;

/// Four segments of three entries each.
fn backlog() -> (Rig, Vec<Position>) {
    let mut rig = Rig::new();
    let write = |_| {
        let position = rig.append(40_000);
        rig.wait(MILLISECOND);
        position
    };
    let positions = (0..12).map(write).collect();
    (rig, positions)
}

#[test]
fn slices_come_back_one_for_one_and_replay_starts_after_the_checkpoint() {
    let (mut rig, _) = backlog();
    let slices = [0, 70_000, 1, 90_000, 0].map(|length| data(length as u64, length));
    rig.append(10);
    rig.begin_checkpoint(&slices);
    rig.append(10);
    rig.journal.publish([]);
    rig.wait(50 * MILLISECOND);
    assert_eq!(
        (rig.journal.published_checkpoint(), rig.journal.log_bytes_since_checkpoint()),
        (Some(&meta(13)), 2 * BLOCK)
    );
    let found = rig.restart();
    assert_eq!((found.indexes(), found.checkpoint), (vec![14], Some(meta(13))));
    assert!(found.slices == slices);
    assert_eq!(rig.journal.log_bytes_since_checkpoint(), 2 * BLOCK);
}

#[test]
fn only_dead_segments_are_recycled_and_only_after_both_manifests() {
    let (mut rig, positions) = backlog();
    rig.wait(SECOND);
    rig.begin_checkpoint(&[]);
    rig.journal.publish([positions[4].segment()]);
    rig.wait_holding(SECOND, |op| op.file() == Some(FileName::ManifestB));
    assert!(rig.events.is_empty() && rig.journal.is_readable(positions[0], 1));
    rig.settle();
    let kept: Vec<_> = rig.journal.segments().map(|it| (it.id, it.before_checkpoint, it.open)).collect();
    assert_eq!(kept, [(positions[4].segment(), true, false), (positions[11].segment(), false, true)]);
    rig.restart();
    assert_eq!(rig.read(positions[4], 40_000), entry(5, 1, 40_000).data);
}

#[test]
fn a_publish_waits_for_its_index_to_be_durable() {
    let (mut rig, _) = backlog();
    rig.wait(SECOND);
    let position = rig.append(10);
    let head = rig.journal.locate(position).unwrap().file;
    rig.begin_checkpoint(&[]);
    rig.journal.publish([]);
    rig.wait_holding(SECOND, |op| matches!(op, DiskOp::Write { file, .. } if *file == head));
    assert!(rig.events.is_empty());
    rig.wait(SECOND);
    assert_eq!(rig.events, [Event::CheckpointPublished { index: 13 }]);
}

#[test]
fn a_segment_with_a_read_in_flight_is_not_reused() {
    let (mut rig, positions) = backlog();
    let is_read = |op: &DiskOp| matches!(op, DiskOp::Read { .. });
    rig.journal.read(positions[0], 40_000, 5).unwrap();
    for _ in 0..30 {
        rig.append(100_000);
        rig.begin_checkpoint(&[]);
        rig.journal.publish([]);
        rig.wait_holding(40 * SECOND, is_read);
    }
    rig.settle();
    assert!(rig.take(&Event::Read { token: 5, data: entry(1, 1, 40_000).data }));
}

#[test]
fn cold_data_lasts_once_a_checkpoint_names_it() {
    let (mut rig, _) = backlog();
    let blob = data(9, 120_000);
    let position = rig.journal.append_cold(blob.clone()).unwrap();
    assert!(!rig.journal.is_readable(position, 1));
    rig.wait(50 * MILLISECOND);
    assert!(rig.take(&Event::ColdDurable { position }));
    rig.checkpoint(&[], [position.segment()]);
    rig.restart();
    assert_eq!(rig.read(position, blob.len()), blob);
    rig.checkpoint(&[], []);
    assert!(!rig.journal.is_readable(position, 1));
}

#[test]
fn cold_data_that_a_checkpoint_could_not_know_is_kept() {
    let (mut rig, _) = backlog();
    let before = rig.journal.append_cold(data(1, 100_000)).unwrap();
    rig.begin_checkpoint(&[]);
    let during = rig.journal.append_cold(data(2, 100_000)).unwrap();
    rig.journal.publish([]);
    rig.wait(SECOND);
    assert!(rig.take(&Event::CheckpointPublished { index: 12 }));
    assert_eq!([rig.read(before, 100_000), rig.read(during, 100_000)], [data(1, 100_000), data(2, 100_000)]);
}

#[test]
fn abandoning_frees_the_space_and_a_supersede_abandons() {
    let mut rig = Rig::new();
    rig.journal.append(&entry(1, 1, 10));
    rig.wait(SECOND);
    let room = rig.journal.room();
    rig.begin_checkpoint(&vec![data(1, 100_000); 12]);
    assert!(!rig.journal.wants_slice());
    rig.wait(SECOND);
    assert!(rig.journal.wants_slice() && rig.journal.room() < room);
    rig.journal.append(&entry(1, 2, 10));
    assert!(!rig.journal.checkpoint_in_progress());
    assert_eq!(rig.journal.room(), room - BLOCK);
}

#[test]
fn a_checkpoint_too_large_for_the_budget_fails_and_harms_nothing() {
    let (mut rig, _) = backlog();
    rig.begin_checkpoint(&vec![data(1, 100_000); 30]);
    rig.journal.publish([]);
    rig.wait(SECOND);
    assert!(rig.take(&Event::CheckpointFailed { index: 12 }));
    rig.checkpoint(&[data(2, 10)], []);
    assert_eq!(rig.restart().slices, [data(2, 10)]);
}

#[test]
fn a_publish_waits_for_the_cold_data_before_it() {
    let (mut rig, _) = backlog();
    let position = rig.journal.append_cold(data(1, 100)).unwrap();
    rig.checkpoint(&[], [position.segment()]);
    rig.disk.power_cut();
    rig.restart();
    assert_eq!(rig.read(position, 100), data(1, 100));
}
