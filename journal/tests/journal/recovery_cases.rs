//! One test for each row of the recovery table, and what a recovery promises beside it.

use tickspool_journal::FileName::{ManifestA, ManifestB};
use tickspool_journal::*;

use crate::rig::*;

/// Three of these fill a segment.
const LARGE: usize = 40_000;

/// Three frames of three blocks each, of which the manifest vouches for the first alone.
fn three_frames() -> (Rig, [Location; 3]) {
    let mut rig = Rig::new();
    let frames = [(); 3].map(|()| rig.write(10_000));
    (rig, frames)
}

/// A durable frame, and then three whose writes were in flight together and have all completed.
fn overlapping_frames() -> (Rig, [Location; 3]) {
    let mut rig = Rig::with_overlapping_writes();
    rig.write(10);
    let positions = [(); 3].map(|()| {
        let position = rig.append(10_000);
        rig.submit();
        position
    });
    rig.settle();
    let frames = positions.map(|position| rig.journal.locate(position).unwrap());
    (rig, frames.map(|data| Location { offset: data.offset - data.offset % BLOCK, ..data }))
}

/// Rewrites a field of both manifests, with a valid checksum.
fn patch_manifests(rig: &mut Rig, offset: usize, value: u32) {
    for file in [ManifestA, ManifestB] {
        let mut bytes = rig.disk.contents(file, 0..BLOCK).to_vec();
        bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        let length = u32::from_le_bytes(bytes[12..16].try_into().unwrap()) as usize;
        let checksum = crc_fast::crc32_iscsi(&bytes[12..length]);
        bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
        rig.disk.overwrite(file, 0, &bytes);
    }
}

#[test]
fn l1_a_log_that_just_ends_is_replayed_whole() {
    let (mut rig, _) = three_frames();
    let found = rig.restart();
    let entries: Vec<_> = found.entries.iter().map(|(entry, _)| entry.clone()).collect();
    assert_eq!(entries, [1, 2, 3].map(|index| entry(index, 1, 10_000)));
    assert_eq!((found.hard_state, found.torn_tail), (HardState { term: 1, vote: 1, commit: 3 }, None));
}

#[test]
fn l2_a_torn_last_frame_is_dropped() {
    for sector in 0..20 {
        let (mut rig, [.., last]) = three_frames();
        rig.zero(last, sector * 512, 512);
        let found = rig.restart();
        assert_eq!(found.indexes(), [1, 2]);
        assert_eq!(found.torn_tail, (sector > 0).then_some(last));
    }
}

#[test]
fn l2_a_dropped_frame_stays_dropped_when_its_missing_sector_arrives() {
    let (mut rig, [.., last]) = three_frames();
    let missing = last.offset + BLOCK..last.offset + BLOCK + 512;
    let sector = rig.disk.contents(last.file, missing.clone());
    rig.zero(last, BLOCK, 512);
    assert_eq!(rig.restart().indexes(), [1, 2]);
    rig.disk.overwrite(last.file, missing.start, &sector);
    assert_eq!(rig.restart().indexes(), [1, 2]);
}

#[test]
fn l3_a_torn_first_write_drops_its_segment() {
    for block in 0..3 {
        let mut rig = Rig::new();
        (0..3).for_each(|_| _ = rig.write(LARGE));
        let first = rig.without_manifest_update(|rig| rig.write(LARGE));
        rig.zero(Location { offset: 0, ..first }, block * BLOCK, BLOCK);
        assert_eq!(rig.restart().indexes(), [1, 2, 3]);
        rig.write(10);
        assert_eq!(rig.restart().entries[3].0, entry(4, 1, 10));
    }
}

#[test]
fn l4_frames_of_a_recycled_file_are_not_replayed() {
    let mut rig = Rig::new();
    let old: Vec<_> = (0..40).map(|_| rig.write(100)).collect();
    rig.checkpoint(&[], []);
    let reused = (0..200).map(|_| rig.write(100)).find(|frame| frame.file == old[0].file).unwrap();
    assert_eq!(&rig.disk.contents(reused.file, reused.offset + BLOCK..reused.offset + BLOCK + 4)[..], b"TSFR");
    let last = rig.journal.last_index();
    let found = rig.restart();
    assert_eq!((found.indexes(), found.torn_tail), ((41..=last).collect(), None));
}

#[test]
fn l5_an_unflushed_frame_that_was_accepted_survives_a_power_cut() {
    let mut accepted = 0;
    for seed in 0..60 {
        let mut rig = Rig::with(FakeDisk::new(seed), options());
        rig.write(10);
        rig.append(10_000);
        rig.submit();
        let indexes = rig.restart().indexes();
        accepted += indexes.len() - 1;
        rig.disk.power_cut();
        assert_eq!(rig.restart().indexes(), indexes);
    }
    assert!(accepted > 0);
}

#[test]
fn l6_a_bad_frame_before_another_is_corruption() {
    let (mut rig, [_, middle, _]) = three_frames();
    rig.disk.flip_bit(middle.file, middle.offset + 5000, 3);
    assert_eq!(rig.corruption(), (middle.file, middle.offset + 88, Fault::Entry));
    rig.zero(middle, 0, 3 * BLOCK);
    assert_eq!(rig.corruption(), (middle.file, middle.offset, Fault::Frame));
}

#[test]
fn l6_an_idle_journal_vouches_for_its_last_frame() {
    let (mut rig, [.., last]) = three_frames();
    rig.without_manifest_update(|rig| rig.wait(100 * MILLISECOND));
    rig.disk.flip_bit(last.file, last.offset + 200, 0);
    assert_eq!(rig.corruption(), (last.file, last.offset + 88, Fault::Entry));
}

#[test]
fn l6_a_frame_vouches_for_all_that_were_durable_before_it_began() {
    for damaged in 0..3 {
        let (mut rig, frames) = overlapping_frames();
        rig.without_manifest_update(|rig| rig.wait(100 * MILLISECOND));
        rig.zero(frames[damaged], 0, BLOCK);
        assert_eq!(rig.corruption(), (frames[0].file, frames[damaged].offset, Fault::Frame));
    }
}

#[test]
fn l10_frames_that_were_written_beside_a_torn_one_are_dropped_with_it() {
    for (torn, block) in [(0, 0), (0, 1), (1, 0), (1, 2)] {
        let (mut rig, frames) = overlapping_frames();
        rig.zero(frames[torn], block * BLOCK, 512);
        let scan = run_scan(&mut rig.disk, Scan::verify(&member(SEGMENT), 3));
        assert!(scan.iter().any(|event| matches!(event, ScanEvent::TornTail(at) if *at == frames[torn])), "{scan:?}");
        assert!(matches!(scan.last(), Some(ScanEvent::Finished { damaged_ranges: 0, .. })), "{scan:?}");
        let (found, kept) = (rig.restart(), torn as u64 + 1);
        assert_eq!((found.indexes(), found.torn_tail), (Vec::from_iter(1..=kept), Some(frames[torn])));

        // The new frame ends just where a dropped one begins.
        rig.write(10_000);
        let found = rig.restart();
        assert_eq!((found.indexes(), found.torn_tail), (Vec::from_iter(1..=kept + 1), None));
    }
}

#[test]
fn l7_a_bad_frame_before_a_later_segment_is_corruption() {
    let mut rig = Rig::new();
    let [.., last] = [(); 3].map(|()| rig.write(LARGE));
    rig.without_manifest_update(|rig| rig.write(LARGE));
    rig.zero(last, 0, BLOCK);
    assert_eq!(rig.corruption(), (last.file, last.offset, Fault::Frame));
}

#[test]
fn l8_a_tail_that_the_manifest_vouches_for_cannot_vanish() {
    let (mut closed, [.., last]) = three_frames();
    closed.journal.close();
    closed.settle();
    let (mut recovered, _) = three_frames();
    recovered.restart();
    for mut rig in [closed, recovered] {
        rig.zero(last, 0, SEGMENT - last.offset);
        assert_eq!(rig.corruption(), (last.file, last.offset, Fault::Frame));
    }
}

#[test]
fn l8_a_begun_segment_cannot_vanish() {
    let mut rig = Rig::new();
    let [.., first] = [(); 4].map(|()| rig.write(LARGE));
    rig.zero(Location { offset: 0, ..first }, 0, SEGMENT);
    assert_eq!(rig.corruption(), (first.file, 0, Fault::SegmentHeader));
}

#[test]
fn l9_a_bad_segment_header_before_a_second_frame_is_corruption() {
    let mut rig = Rig::new();
    (0..3).for_each(|_| _ = rig.write(LARGE));
    let [first, _] = rig.without_manifest_update(|rig| [(); 2].map(|()| rig.write(LARGE)));
    rig.disk.flip_bit(first.file, 50, 1);
    assert_eq!(rig.corruption(), (first.file, 0, Fault::SegmentHeader));
}

#[test]
fn s1_a_short_or_missing_segment_is_corruption() {
    let (mut rig, [first, ..]) = three_frames();
    rig.disk.truncate(first.file, SEGMENT - 1);
    assert_eq!(rig.corruption(), (first.file, SEGMENT - 1, Fault::Short));
    rig.disk.remove(first.file);
    assert_eq!(rig.corruption(), (first.file, 0, Fault::Missing));
}

#[test]
fn s2_unlisted_files_become_spares_or_are_removed() {
    let (mut rig, _) = three_frames();
    let allocated = rig.journal.allocated_bytes();
    rig.disk.truncate(FileName::Segment(20), SEGMENT);
    rig.disk.truncate(FileName::Segment(21), BLOCK);
    assert_eq!(rig.restart().indexes(), [1, 2, 3]);
    assert_eq!([rig.journal.allocated_bytes(), rig.disk.used_bytes()], [allocated + SEGMENT; 2]);
}

#[test]
fn c1_a_damaged_checkpoint_is_corruption() {
    let (mut rig, _) = three_frames();
    let slice = data(1, 9000);
    rig.checkpoint(std::slice::from_ref(&slice), []);
    let (file, _) = image(&rig.disk).into_iter().find(|(_, bytes)| bytes[4224..].starts_with(&slice)).unwrap();
    rig.disk.flip_bit(file, 8000, 0);
    assert_eq!(rig.corruption(), (file, BLOCK + 88, Fault::Entry));
}

#[test]
fn c2_an_unpublished_checkpoint_is_ignored() {
    let (mut rig, _) = three_frames();
    rig.begin_checkpoint(&[data(1, 9000)]);
    rig.journal.publish([]);
    rig.without_manifest_update(|rig| rig.wait(50 * MILLISECOND));
    let found = rig.restart();
    assert_eq!((found.indexes(), found.checkpoint), (vec![1, 2, 3], None));
}

#[test]
fn m1_the_newer_manifest_counts() {
    for stale in [ManifestA, ManifestB] {
        let (mut rig, _) = three_frames();
        let old = rig.disk.contents(stale, 0..BLOCK);
        rig.checkpoint(&[], []);
        rig.disk.overwrite(stale, 0, &old);
        assert_eq!(rig.restart().checkpoint, Some(meta(3)));
    }
}

#[test]
fn m3_a_manifest_whose_counters_could_overflow_is_not_valid() {
    // The high halves of the generation, the next segment's number and the first frame's, and the boot count.
    for offset in [52, 68, 108, 56] {
        let (mut rig, _) = three_frames();
        patch_manifests(&mut rig, offset, u32::MAX);
        assert_eq!(rig.corruption(), (ManifestA, 0, Fault::Manifest));
    }
}

#[test]
fn m2_one_bad_manifest_is_mended_from_the_other() {
    let (mut rig, _) = three_frames();
    rig.checkpoint(&[], []);
    for file in [ManifestA, ManifestB] {
        rig.disk.flip_bit(file, 17, 2);
        assert_eq!(rig.restart().checkpoint, Some(meta(3)));
        rig.disk.remove(file);
        assert_eq!(rig.restart().checkpoint, Some(meta(3)));
        assert_eq!(rig.disk.contents(ManifestA, 0..BLOCK), rig.disk.contents(ManifestB, 0..BLOCK));
    }
}

#[test]
fn m2_a_kill_during_an_update_and_a_cut_during_recovery_leave_one_copy_whole() {
    for seed in 0..150 {
        let mut rig = Rig::with(FakeDisk::new(seed), options());
        rig.write(10);
        // A manifest within one sector could not be torn.
        rig.journal.begin_checkpoint(CheckpointMeta { membership: data(seed, 4000), ..meta(1) });
        rig.journal.publish([]);
        let interrupted = if seed % 2 == 0 { ManifestA } else { ManifestB };
        rig.wait_holding(SECOND, |op| op.file() == Some(interrupted));
        let mut killed = rig.disk.clone();
        killed.kill();
        for steps in 10..30 {
            rig.disk = killed.clone();
            recover_within(&mut rig.disk, &options(), OpenMode::Existing, steps);
            rig.disk.power_cut();
            assert_eq!(rig.restart().hard_state.commit, 1);
        }
    }
}

#[test]
fn m3_without_a_manifest_nothing_is_formatted_or_deleted() {
    let (mut rig, _) = three_frames();
    rig.disk.flip_bit(ManifestA, 100, 0);
    rig.disk.remove(ManifestB);
    assert_eq!(rig.corruption(), (ManifestA, 0, Fault::Manifest));
    assert!(matches!(recover(&mut rig.disk, &options(), OpenMode::New), Err(JournalError::Corrupt(_))));
    rig.disk = FakeDisk::new(1);
    assert_eq!(rig.corruption(), (ManifestA, 0, Fault::Missing));
}

#[test]
fn m4_a_newer_or_foreign_directory_is_refused_untouched() {
    let unsupported = |error| JournalError::Unsupported { file: ManifestB, error };
    for (offset, value, expected) in [
        (16, 3, unsupported(FormatError::NewerVersion(3))),
        (20, 4, unsupported(FormatError::UnknownFeatures(4))),
        (40, 1, JournalError::Foreign { incarnation: 0x33, partition: 1 }),
    ] {
        let (mut rig, _) = three_frames();
        patch_manifests(&mut rig, offset, value);
        let before = image(&rig.disk);
        assert_eq!(recover(&mut rig.disk, &options(), OpenMode::New).unwrap_err(), expected);
        assert!(before == image(&rig.disk));
    }
}

#[test]
fn a_read_only_recovery_writes_nothing_and_serves_reads() {
    let (mut rig, [.., last]) = three_frames();
    rig.zero(last, BLOCK, 512);
    let before = image(&rig.disk);
    let (journal, found) = recover(&mut rig.disk, &options(), OpenMode::ReadOnly).unwrap();
    assert!(found.requests.iter().all(|op| matches!(op, DiskOp::List | DiskOp::Read { .. })));
    rig.journal = journal;
    rig.wait(60 * SECOND);
    assert_eq!(rig.read(found.entries[1].1, 10_000), entry(2, 1, 10_000).data);
    rig.journal.close();
    rig.settle();
    assert!(rig.take(&Event::Closed) && before == image(&rig.disk));
}

#[test]
fn a_restart_reads_neither_the_backlog_nor_unused_segments() {
    let mut rig = Rig::new();
    (0..31).for_each(|_| _ = rig.write(LARGE));
    let live: Vec<_> = rig.journal.segments().map(|segment| segment.id).collect();
    rig.checkpoint(&[], live);
    let requests = rig.restart().requests;
    let read = requests.iter().map(|op| match op {
        DiskOp::Read { length, .. } if !is_manifest(op) => *length as u64,
        _ => 0,
    });
    assert!(read.sum::<u64>() <= SEGMENT + 6 * BLOCK);
}

#[test]
fn a_cut_between_a_terms_entries_and_its_hard_state_keeps_the_term() {
    let (mut rig, _) = three_frames();
    rig.journal.append(&entry(4, 9, 10));
    rig.wait(MILLISECOND);
    assert_eq!(rig.restart().hard_state, HardState { term: 9, vote: 0, commit: 3 });
}

#[test]
fn no_flipped_bit_in_a_closed_journal_changes_what_is_replayed() {
    let mut rig = Rig::new();
    rig.write(100);
    rig.checkpoint(&[data(1, 3000)], []);
    (0..12).for_each(|index| _ = rig.write(index * 2500));
    rig.journal.close();
    rig.settle();
    let expected = recover(&mut rig.disk, &options(), OpenMode::ReadOnly).unwrap().1;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..1500 {
        let mut disk = rig.disk.clone();
        let (file, size) = rng.choice(disk.files()).unwrap();
        disk.flip_bit(file, rng.u64(..size / BLOCK) * BLOCK + rng.u64(..200), rng.u8(..8));
        match recover(&mut disk, &options(), OpenMode::Existing) {
            Ok((_, found)) => assert!((&found.entries, &found.slices) == (&expected.entries, &expected.slices)),
            Err(JournalError::Corrupt(corruption)) if corruption.location.file == file => refused += 1,
            Err(other) => panic!("{other}"),
        }
    }
    assert!(refused > 0);
}

#[test]
fn notes_outlast_a_power_cut_once_they_are_durable_and_a_close_writes_them_unasked() {
    let (mut rig, notes) = (Rig::new(), data(1, NOTES_BYTES_MAX));
    rig.journal.set_notes(notes.clone());
    rig.journal.write_notes();
    rig.wait_holding(SECOND, |op| op.file() == Some(ManifestB));
    assert!(rig.journal.durable_notes().is_empty(), "one copy is not enough to rely on");
    rig.settle();
    assert_eq!(rig.journal.durable_notes(), &notes);
    rig.disk.power_cut();
    rig.restart();
    assert_eq!(rig.journal.durable_notes(), &notes);

    rig.journal.set_notes("later".into());
    rig.journal.close();
    rig.settle();
    rig.restart();
    assert_eq!(rig.journal.durable_notes(), "later");
}
