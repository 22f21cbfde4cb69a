//! Deduplication at the edges of its window and its room.

use std::time::Duration;

use tickspool_wire::{AckStatus, Guid};

use super::rig::{LIMITS, Rig, guid, settings};
use crate::store::history::Room;
use crate::*;

/// Posts each GUID, and returns how many were stored.
fn stored(rig: &mut Rig, guids: impl IntoIterator<Item = Guid>) -> u64 {
    let count = |rig: &Rig| rig.dispatcher.store().queues[&QueueId(1)].usage.messages;
    let before = count(rig);
    Vec::from_iter(guids).chunks(500).for_each(|guids| rig.post(guids.iter().map(|&guid| (guid, 0))));
    count(rig) - before
}

#[test]
fn guids_that_arrive_out_of_tick_order_are_each_stored_once() {
    let mut rig = Rig::new(settings(), LIMITS);
    let shuffled = || (0..5000).map(|step| guid(1 + step * 2711 % 5000));
    assert_eq!(stored(&mut rig, shuffled()), 5000);
    assert_eq!(stored(&mut rig, shuffled().rev()), 0);
}

#[test]
fn a_guid_of_either_layout_is_remembered_through_a_restart_for_its_window_and_no_longer() {
    let mut rig = Rig::new(Settings { deduplication_ms: 1000, ..settings() }, LIMITS);
    let guids = [guid(1), Guid([7; 16])];
    assert_eq!(stored(&mut rig, guids), 2);
    rig.crash(rig.log.len());
    rig.wait(Duration::from_millis(999));
    assert_eq!(stored(&mut rig, guids), 0);
    rig.wait(Duration::from_millis(5));
    assert_eq!(stored(&mut rig, guids), 2);
    assert_eq!(stored(&mut rig, guids), 0);
}

/// Room for 512 keys, 96 producers and 128 spans.
const SMALL: StoreLimits = StoreLimits { history_bytes_max: 24 << 10, ..LIMITS };

fn key(number: u64) -> Guid {
    Guid(xxhash_rust::xxh3::xxh3_128(&number.to_le_bytes()).to_be_bytes())
}

#[test]
fn a_trimmed_guid_is_answered_unknown_and_never_stored_again_even_after_a_restart() {
    let mut rig = Rig::new(settings(), SMALL);
    let scattered = || (1..=1000).map(|step| guid(3 * step));
    assert_eq!(stored(&mut rig, scattered()), 1000);
    for _ in 0..2 {
        rig.acks.clear();
        assert_eq!(stored(&mut rig, scattered()), 0);
        let unknown = rig.acks.iter().take_while(|&&status| status == AckStatus::Unknown).count();
        assert!((850..900).contains(&unknown) && rig.acks[unknown..].iter().all(|&it| it == AckStatus::Success));
        rig.crash(rig.log.len());
    }
    rig.wait(Duration::from_secs(302));
    assert_eq!(stored(&mut rig, scattered()), 1000);
}

#[test]
fn a_new_key_is_refused_while_the_room_is_full_and_the_old_ones_are_still_known() {
    let mut rig = Rig::new(Settings { deduplication_ms: 5000, ..settings() }, SMALL);
    assert_eq!(stored(&mut rig, (0..600).map(key)), 512);
    assert_eq!(rig.acks[511..513], [AckStatus::Success, AckStatus::LimitMessages]);
    assert_eq!(stored(&mut rig, (0..600).map(key)), 0);
    assert_eq!(stored(&mut rig, [guid(1)]), 1);
    rig.wait(Duration::from_secs(6));
    assert_eq!(stored(&mut rig, (512..600).map(key)), 88);
}

#[test]
fn a_replica_with_a_lower_setting_remembers_all_that_the_log_has_room_for() {
    let mut rig = Rig::new(settings(), LIMITS);
    assert_eq!(stored(&mut rig, (0..5000).map(key)), 5000);
    let store = rig.replay(Store::new(SMALL), 0);
    let share = store.domains.values().next().unwrap();
    assert_eq!((share.history.keys, store.room_of(share)), (5000, Room::of(LIMITS.history_bytes_max)));
}

#[test]
fn the_default_room_takes_five_million_keys_and_a_million_producers() {
    let room = Room::of(256 << 20);
    assert!(room.keys >= 5_000_000 && room.producers >= 1_000_000, "{room:?}");
}
