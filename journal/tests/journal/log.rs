//! Appending, group commit, reading and stopping.

use tickspool_journal::*;

use crate::rig::*;

fn quiet_rig() -> Rig {
    quiet(Rig::new())
}

fn quiet(mut rig: Rig) -> Rig {
    rig.write(1);
    rig.wait(SECOND);
    rig
}

#[test]
fn entries_that_arrive_while_no_write_may_start_share_the_next_frame() {
    for (mut rig, in_flight_max) in [(quiet_rig(), 1), (quiet(Rig::with_overlapping_writes()), 3)] {
        let (before, frames) = (rig.journal.counters(), in_flight_max as u64 + 1);
        for count in 1..=10 {
            rig.append(100);
            rig.submit();
            assert_eq!((rig.disk.in_flight().len(), rig.journal.durable().index), (count.min(in_flight_max), 1));
        }
        assert_eq!(rig.journal.unwritten_bytes(), frames * 88 + 10 * 140);
        rig.settle();
        let after = rig.journal.counters();
        assert_eq!((rig.journal.durable().index, rig.journal.unwritten_bytes()), (11, 0));
        assert_eq!((after.frames - before.frames, after.bytes - before.bytes), (frames, frames * BLOCK));
        assert_eq!(after.padding_bytes - before.padding_bytes, frames * (BLOCK - 88) - 10 * 140);
    }
}

#[test]
fn a_frame_is_durable_only_once_those_before_it_are() {
    let mut rig = quiet(Rig::with_overlapping_writes());
    for _ in 0..3 {
        rig.append(100);
        rig.submit();
    }
    let writes = Vec::from_iter(rig.disk.in_flight().iter().map(|request| request.id));
    for (write, durable) in [(2, 1), (0, 2), (1, 4)] {
        rig.journal.handle_completion(writes[write], rig.disk.complete(writes[write]));
        assert_eq!(rig.journal.durable().index, durable);
    }
}

#[test]
fn the_first_frame_of_a_segment_is_written_alone() {
    let mut rig = quiet(Rig::with_overlapping_writes());
    for length in [100, rig.journal.entry_bytes_max() - 4 * BLOCK as usize, 4 * BLOCK as usize, 100] {
        rig.append(length);
        rig.submit();
    }
    // The large entry may still fit the first segment, so find the write that begins the second.
    while !rig.disk.in_flight().iter().any(|request| FakeDisk::segment_begun_by(&request.op).is_some()) {
        assert!(rig.step_unless(|_| false));
        rig.submit();
    }
    let is_frame = |request: &&DiskRequest| matches!(request.op, DiskOp::Write { file: FileName::Segment(_), .. });
    assert_eq!(rig.disk.in_flight().iter().filter(is_frame).count(), 1);
}

#[test]
fn entry_data_reaches_the_disk_request_uncopied() {
    let mut rig = quiet_rig();
    let entry = entry(2, 1, 500);
    rig.journal.append(&entry);
    rig.journal.write_by(0);
    let Some(DiskOp::Write { parts, .. }) = rig.journal.poll_request(rig.now).map(|it| it.op) else { panic!() };
    assert_eq!(parts[2].as_ptr(), entry.data.as_ptr());
}

#[test]
fn a_write_waits_for_its_deadline_and_never_more_than_a_millisecond() {
    let mut rig = quiet_rig();
    rig.journal.append(&entry(2, 1, 10));
    rig.settle();
    assert_eq!(rig.journal.deadline(), Some(rig.now + MILLISECOND));
    rig.journal.write_by(rig.now + 300);
    rig.wait(299);
    assert_eq!(rig.journal.durable().index, 1);
    rig.wait(1);
    assert_eq!(rig.journal.durable().index, 2);
}

#[test]
fn the_minimum_interval_spaces_frames() {
    let mut options = options();
    options.write_interval_min = 5 * MILLISECOND;
    let mut rig = Rig::with(FakeDisk::new(1), options);
    for _ in 0..100 {
        rig.append(10);
        rig.wait(MILLISECOND / 2);
    }
    assert_eq!(rig.journal.counters().frames, 11);
}

#[test]
fn a_vote_is_written_at_once_and_a_commit_index_never_alone() {
    let mut rig = quiet_rig();
    rig.journal.append(&entry(2, 1, 10));
    rig.wait(SECOND);
    let frames = rig.journal.counters().frames;
    rig.journal.set_hard_state(HardState { term: 1, vote: 1, commit: 2 });
    rig.wait(SECOND);
    assert_eq!(rig.journal.counters().frames, frames);

    let voted = HardState { term: 2, vote: 3, commit: 2 };
    rig.journal.set_hard_state(voted);
    assert!(rig.journal.durable().mark < rig.journal.write_mark());
    rig.settle();
    assert_eq!((rig.journal.durable().mark, rig.journal.durable().hard_state), (rig.journal.write_mark(), voted));
    assert_eq!(rig.restart().hard_state, voted);
}

#[test]
fn an_idle_journal_prepares_two_segments_vouches_once_and_falls_silent() {
    let mut rig = quiet_rig();
    assert_eq!((rig.journal.counters().frames, rig.journal.deadline()), (2, None));
    assert!((SEGMENT..=2 * SEGMENT).contains(&rig.journal.counters().zero_bytes));
    rig.restart();
    rig.wait(SECOND);
    assert_eq!((rig.journal.counters().frames, rig.journal.deadline()), (0, None));
}

#[test]
fn a_supersede_lowers_the_durable_index_until_it_is_written() {
    let mut rig = quiet_rig();
    (2..=4).for_each(|index| _ = rig.journal.append(&entry(index, 1, 10)));
    rig.journal.write_by(0);
    rig.submit();
    rig.journal.append(&entry(3, 2, 10));
    rig.journal.set_hard_state(HardState { term: 2, vote: 0, commit: 3 });
    rig.step_unless(|_| false);
    assert_eq!((rig.journal.durable().index, rig.journal.durable().term), (2, 1));
    rig.settle();
    assert_eq!((rig.journal.durable().index, rig.journal.durable().term), (3, 2));
    let terms: Vec<_> = rig.restart().entries.iter().map(|(entry, _)| entry.term).collect();
    assert_eq!(terms, [1, 1, 2]);
}

#[test]
fn changing_segment_waits_for_no_other_request() {
    let mut rig = quiet_rig();
    for _ in 0..40 {
        rig.append(30_000);
        rig.submit();
        let Some(DiskOp::Write { file: FileName::Segment(_), .. }) = rig.disk.in_flight().first().map(|it| &it.op)
        else {
            panic!("the frame was not the first request")
        };
        rig.wait(MILLISECOND);
    }
    assert_eq!((rig.journal.segments().count(), rig.journal.counters().segment_waits), (14, 0));
}

#[test]
fn positions_are_known_before_their_segments_are_ready() {
    let mut rig = quiet_rig();
    let length = rig.journal.entry_bytes_max();
    let positions = [(); 12].map(|()| rig.append(length));
    assert!(!rig.journal.is_readable(positions[0], 1) && rig.journal.locate(positions[11]).is_none());
    rig.settle();
    assert_eq!(rig.read(positions[11], length), entry(13, 1, length).data);
    assert!(rig.restart().entries[1..].iter().map(|(_, position)| *position).eq(positions));
}

#[test]
fn any_range_of_durable_data_can_be_read() {
    let mut rig = quiet_rig();
    let position = rig.append(20_000);
    assert_eq!(rig.journal.read(position, 1, 0), Err(Unreadable { position, length: 1 }));
    rig.settle();
    for (skip, length) in [(0, 20_000), (1, 0), (3967, 2), (3968, 4096), (19_999, 1)] {
        let start = Position::from_bits(position.to_bits() + skip as u64).unwrap();
        assert_eq!(rig.read(start, length), entry(2, 1, 20_000).data[skip..skip + length]);
    }
    assert!(rig.journal.read(position, usize::MAX, 0).is_err());
}

#[test]
fn neighbouring_reads_share_their_blocks_and_each_gets_its_own_bytes() {
    let mut rig = quiet_rig();
    let positions = [(); 100].map(|()| rig.append(200));
    rig.settle();
    let expected = |token: u64| Event::Read { token, data: entry(token + 2, 1, 200).data };
    let before = rig.journal.counters().read_bytes;
    (0..100).for_each(|token| rig.journal.read(positions[token as usize], 200, token).unwrap());
    rig.settle();
    assert!((0..100).all(|token| rig.take(&expected(token))));
    assert!(rig.journal.counters().read_bytes - before <= 32 << 10);

    // Backwards few can be joined, so most have to wait their turn.
    (0..100).rev().for_each(|token| rig.journal.read(positions[token as usize], 200, token).unwrap());
    rig.settle();
    assert!((0..100).all(|token| rig.take(&expected(token))));
}

#[test]
fn a_read_of_a_truncated_file_stops_the_journal() {
    let mut rig = quiet_rig();
    let position = rig.append(20_000);
    rig.settle();
    let file = rig.journal.locate(position).unwrap().file;
    rig.disk.truncate(file, 20_000);
    rig.journal.read(position, 20_000, 0).unwrap();
    rig.settle();
    let corruption = Corruption { location: Location { file, offset: 20_000 }, fault: Fault::Short };
    assert_eq!(rig.events, [Event::Failed(corruption.into())]);
}

#[test]
fn f5_a_failed_write_is_final_and_names_the_file_and_error() {
    let mut rig = quiet_rig();
    rig.disk.fail_write_after(Some(0));
    let position = rig.append(10);
    rig.settle();
    let file = rig.journal.locate(position).unwrap().file;
    let [Event::Failed(error)] = &rig.events[..] else { panic!("{:?}", rig.events) };
    assert_eq!(error.to_string(), format!("cannot write {file}: Input/output error (os error 5)"));
    rig.append(10);
    assert!(rig.journal.poll_request(rig.now + SECOND).is_none());
    assert_eq!(rig.journal.durable().index, 1);
}

#[test]
fn zeros_are_small_and_paced_beside_a_log_and_stop_beside_a_saturated_one() {
    let zeros_during = |length: usize| {
        let mut rig = Rig::with(FakeDisk::new(1), Options::new(&member(16 << 20), 0, 1 << 30, 7));
        (0..10).for_each(|_| _ = rig.write(length));
        let before = rig.journal.counters().zero_bytes;
        for _ in 0..100 {
            rig.write(length);
            rig.wait(MILLISECOND / 10);
        }
        rig.journal.counters().zero_bytes - before
    };
    // They draw ahead of the log's 100 blocks, at about twice its pace.
    assert!((100 * BLOCK..=250 * BLOCK).contains(&zeros_during(100)));
    assert_eq!(zeros_during(200_000), 0);
}

#[test]
fn a_64_mib_message_fits_one_entry_on_a_4_gib_partition() {
    let member = member(segment_bytes_for(4 << 30).unwrap().into());
    let mut rig = Rig::with(FakeDisk::new(1), Options::new(&member, 0, 4 << 30, 7));
    let length = 65 << 20;
    assert!(rig.journal.room() > length as u64);
    rig.write(length);
    assert!(rig.restart().entries[0].0 == entry(1, 1, length));
}

#[test]
fn file_names_round_trip_and_others_are_foreign() {
    for name in [FileName::ManifestA, FileName::ManifestB, FileName::Segment(7), FileName::Segment(u32::MAX)] {
        assert_eq!(name.to_string().parse(), Ok(name));
    }
    for text in ["", "manifest", "segment-7", "segment-+00007", "segment-000007.bak", "../segment-000007"] {
        assert_eq!(text.parse::<FileName>(), Err(ForeignFileName));
    }
}

#[test]
fn a_frame_never_commits_an_entry_that_the_next_frame_supersedes() {
    let mut rig = quiet_rig();
    rig.journal.append(&entry(2, 1, 100_000));
    rig.journal.set_hard_state(HardState { term: 2, vote: 0, commit: 3 });
    rig.journal.append(&entry(2, 2, 100_000));
    rig.journal.append(&entry(3, 2, 100_000));
    for commit in [1, 2, 3] {
        let mark = rig.journal.durable().mark;
        while rig.journal.durable().mark == mark {
            assert!(rig.step_unless(|_| false));
        }
        assert_eq!(rig.journal.durable().hard_state.commit, commit);
    }
}
