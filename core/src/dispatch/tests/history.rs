//! Deduplication at the edges of its window and its cap.

use std::time::Duration;

use tickspool_wire::Guid;

use super::rig::{LIMITS, Rig, guid, settings};
use crate::*;

/// Posts each GUID, and returns how many were stored.
fn stored(rig: &mut Rig, guids: impl IntoIterator<Item = Guid>) -> u64 {
    let count = |rig: &Rig| rig.dispatcher.store().queues[&QueueId(1)].usage.messages;
    let before = count(rig);
    Vec::from_iter(guids).chunks(500).for_each(|guids| rig.post(guids.iter().map(|&guid| (guid, 0))));
    count(rig) - before
}

// DUP-1
#[test]
fn guids_that_arrive_out_of_tick_order_are_each_stored_once() {
    let mut rig = Rig::new(settings(), LIMITS);
    let shuffled = || (0..5000).map(|step| guid(1 + step * 2711 % 5000));
    assert_eq!(stored(&mut rig, shuffled()), 5000);
    assert_eq!(stored(&mut rig, shuffled().rev()), 0);
}

// DUP-1, DUP-4
#[test]
fn a_guid_of_either_layout_is_remembered_through_a_restart_for_its_window_and_no_longer() {
    let mut rig = Rig::new(Settings { deduplication_ms: 1000, ..settings() }, LIMITS);
    let guids = [guid(1), Guid([7; 16])];
    assert_eq!(stored(&mut rig, guids), 2);
    rig.crash(rig.log.len());
    rig.wait(Duration::from_millis(999));
    assert_eq!(stored(&mut rig, guids), 0);
    rig.wait(Duration::from_millis(2));
    assert_eq!(stored(&mut rig, guids), 2);
    assert_eq!(stored(&mut rig, guids), 0);
}

#[test]
fn at_its_cap_the_history_forgets_the_oldest_guids_of_the_busiest_producer() {
    let mut history = crate::store::dedup::History::new(16 * 4096);
    let stamp = |producer| crate::record::batch::Stamp {
        queue: QueueId(1),
        first: Sequence::FIRST,
        epoch: Epoch(0),
        arrival: Timestamp(0),
        producer,
        remembered_ms: 1000,
    };
    let quiet = Guid::from_parts(0, 1, *b"quiet.");
    history.remember(&stamp(quiet.client_id()), quiet);
    (1..=50_000).for_each(|tick| history.remember(&stamp(guid(tick).client_id()), guid(tick)));
    let knows = |guid| history.contains(QueueId(1), guid, Timestamp(0));
    let kept = (1..=50_000).filter(|&tick| knows(guid(tick))).count() as u64;
    assert!(knows(quiet) && knows(guid(50_001 - kept)) && (3500..4096).contains(&kept), "{kept}");
    assert_eq!(history.forgotten_early, 50_000 - kept);
}
