//! The budget, the reserve and a full disk.

use tickspool_journal::*;

use crate::rig::*;

/// Appends ordinary entries while there is room, and returns their positions.
fn fill(rig: &mut Rig, length: usize) -> Vec<Position> {
    let mut positions = Vec::new();
    while rig.journal.room() >= length as u64 {
        positions.push(rig.append(length));
        rig.settle();
        assert_eq!(rig.journal.durable().index, rig.journal.last_index());
    }
    assert!(!rig.journal.room_is_coming());
    positions
}

#[test]
fn every_allowed_budget_offers_at_least_60_percent() {
    let mib = |count: u64| count << 20;
    let fresh =
        (18..100).map(mib).flat_map(|budget| [budget, budget + mib(1) - 1]).chain([mib(1727), 4 << 30, 1 << 40]);
    let shrunk = [1, 15, 16, 72].map(|size| (budget_bytes_min(mib(size) as u32), mib(size)));
    for (budget, segment) in fresh.map(|budget| (budget, segment_bytes_for(budget).unwrap().into())).chain(shrunk) {
        let rig = Rig::with(FakeDisk::new(1), Options::new(&member(segment), 0, budget, 7));
        assert!(rig.journal.room() * 100 >= budget * 60, "{} of {budget}", rig.journal.room());
    }
}

#[test]
fn the_stated_room_can_be_filled_within_the_budget() {
    let mut rig = Rig::new();
    rig.write(rig.journal.entry_bytes_max() - 2 * BLOCK as usize);
    rig.write(BLOCK as usize + 1);
    let (room, length) = (rig.journal.room(), rig.journal.entry_bytes_max());
    assert_eq!((fill(&mut rig, length).len() * length) as u64, room);
    assert!(rig.disk.used_bytes() <= rig.options.budget_bytes);
}

#[test]
fn a_budget_that_is_too_small_is_refused_with_the_minimum() {
    let refusal = |budget_bytes, minimum| JournalError::BudgetTooSmall { budget_bytes, minimum };
    assert_eq!(segment_bytes_for(BUDGET_BYTES_MIN - 1), Err(refusal(BUDGET_BYTES_MIN - 1, BUDGET_BYTES_MIN)));
    let mut rig = Rig::new();
    rig.options.budget_bytes = 17 * SEGMENT;
    assert_eq!(rig.try_restart().unwrap_err(), refusal(17 * SEGMENT, 18 * SEGMENT));
}

#[test]
fn a_journal_with_no_room_at_all_can_still_compact_its_way_out() {
    for capacity in [None, Some(12 * SEGMENT)] {
        let mut rig = Rig::new();
        rig.disk.set_capacity(capacity);
        let sparse = fill(&mut rig, 30_000);
        let mut confirms = 0;
        while rig.journal.essential_room() > 0 {
            rig.write(0);
            confirms += 1;
        }
        assert!(confirms >= 60);
        rig.wait(SECOND);
        rig.restart();
        let everything: Vec<_> = rig.journal.segments().map(|segment| segment.id).collect();
        rig.checkpoint(&[data(1, 90_000)], everything);
        let cold: Vec<_> = sparse.iter().map(|_| rig.journal.append_cold(data(2, 1000)).unwrap()).collect();
        assert_eq!(rig.journal.append_cold(data(2, 120_000)), None);
        rig.wait(SECOND);
        rig.checkpoint(&[data(1, 90_000)], cold.iter().map(|position| position.segment()));
        assert!(rig.journal.room() > 3 * SEGMENT);
    }
}

#[test]
fn f17_a_full_disk_raises_one_alarm_and_room_returns_unaided() {
    let mut rig = Rig::new();
    rig.disk.set_capacity(Some(rig.disk.used_bytes() + 2 * SEGMENT + 5000));
    let written = fill(&mut rig, 30_000).len();
    rig.wait(10 * SECOND);
    assert!(matches!(&rig.events[..], [Event::DiskFull(error)] if error.kind == DiskErrorKind::NoSpace));
    assert!(rig.journal.is_disk_full() && rig.journal.essential_room() > SEGMENT);
    assert_eq!(rig.disk.used_bytes(), rig.journal.allocated_bytes());

    assert_eq!(rig.restart().entries.len(), written);
    rig.wait(SECOND);
    rig.disk.set_capacity(None);
    rig.wait(SECOND);
    assert!(rig.take(&Event::DiskFreed) && rig.journal.room() > 10 * SEGMENT);
}

#[test]
fn a_first_start_with_no_space_for_a_segment_waits_for_some() {
    let mut disk = FakeDisk::new(1);
    disk.set_capacity(Some(SEGMENT / 2));
    let mut rig = Rig::with(disk, options());
    rig.restart();
    assert_eq!((rig.journal.room(), rig.journal.essential_room()), (0, 0));
    rig.append(10);
    rig.wait(5 * SECOND);
    assert_eq!(rig.journal.durable().index, 0);
    rig.disk.set_capacity(None);
    rig.wait(SECOND);
    assert_eq!(rig.restart().indexes(), [1]);
}

#[test]
fn restarts_take_no_space() {
    let mut rig = Rig::new();
    rig.write(10);
    rig.wait(SECOND);
    let before = (rig.journal.room(), rig.disk.used_bytes());
    for _ in 0..100 {
        rig.restart();
        rig.wait(SECOND);
        rig.journal.close();
        rig.settle();
    }
    assert_eq!((rig.journal.room(), rig.disk.used_bytes()), before);
}

#[test]
fn disk_use_follows_live_data() {
    let mut rig = Rig::new();
    let idle = rig.disk.used_bytes();
    fill(&mut rig, 30_000);
    rig.checkpoint(&[], []);
    rig.wait(29 * SECOND);
    assert!(rig.disk.used_bytes() > 20 * SEGMENT);
    rig.wait(2 * SECOND);
    assert_eq!((rig.disk.used_bytes(), rig.journal.deadline()), (idle + SEGMENT, None));
}

#[test]
fn a_smaller_budget_keeps_the_data_and_shrinks_as_it_drains() {
    let mut rig = Rig::new();
    let written = fill(&mut rig, 30_000).len();
    rig.options.budget_bytes = 18 * SEGMENT;
    assert_eq!((rig.restart().entries.len(), rig.journal.room()), (written, 0));
    rig.write(10);
    rig.checkpoint(&[], []);
    assert!(rig.disk.used_bytes() <= 18 * SEGMENT && rig.journal.room() > 10 * SEGMENT);
}

#[test]
fn a_larger_checkpoint_estimate_is_reserved_twice() {
    let mut rig = Rig::new();
    let room = rig.journal.room();
    rig.journal.set_checkpoint_estimate(150_000);
    assert!(rig.journal.room_is_coming());
    rig.settle();
    assert_eq!(room - rig.journal.room(), 4 * rig.journal.entry_bytes_max() as u64);
    fill(&mut rig, 30_000);
    while rig.journal.essential_room() > 0 {
        rig.write(0);
    }
    for _ in 0..3 {
        let everything: Vec<_> = rig.journal.segments().map(|segment| segment.id).collect();
        rig.checkpoint(&vec![data(1, 50_000); 3], everything);
    }
}

#[test]
fn preallocation_writes_the_budget_once_and_keeps_it() {
    let mut options = options();
    options.preallocate = true;
    let mut rig = Rig::with(FakeDisk::new(1), options);
    assert_eq!((rig.journal.counters().zero_bytes, rig.disk.files().len()), (23 * SEGMENT, 25));
    rig.write(10);
    rig.wait(100 * SECOND);
    rig.restart();
    assert_eq!((rig.journal.counters().zero_bytes, rig.disk.files().len()), (0, 25));
}
