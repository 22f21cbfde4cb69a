//! How many messages one turn delivers.

use std::time::Duration;

use super::rig::{LIMITS, PRODUCER, Rig, guid, put, settings, subscription};
use crate::*;

const BACKLOG: u64 = 12_000;
const ON_DISK: u64 = 1 << 10;
const IN_MEMORY: u64 = 8 << 20;

/// A backlog, and a consumer that starts `pause` after the last post and has not had a turn.
fn behind(cache_bytes_max: u64, pause: Duration) -> Rig {
    let mut rig = Rig::new(settings(), StoreLimits { cache_bytes_max, ..LIMITS });
    rig.post((0..BACKLOG).map(|tick| (guid(tick), 0)));
    rig.attach(1);
    rig.wait(pause);
    let subscriptions = vec![subscription(1, "", 0, u32::MAX.into())];
    rig.hand_in(1, ClientRequest::Configure { handle: 0, sub_id: 0, subscriptions });
    rig
}

/// The most PUSHes in one turn, once the deliveries that the posts earned have been made.
fn longest_late_turn(mut rig: Rig) -> usize {
    while rig.pushes.len() < 9000 {
        assert!(rig.turn());
    }
    rig.pushes.clear();
    std::iter::from_fn(|| rig.turn().then(|| rig.take_sequences().len())).max().unwrap()
}

/// How far behind the consumer is after 40 bursts of posts, each with that many turns.
fn lag_after_feed(mut rig: Rig, burst: u64, turns: usize) -> u64 {
    let posted = BACKLOG + 40 * burst;
    for first in (BACKLOG..posted).step_by(burst as usize) {
        rig.hand_in(PRODUCER, put((first..first + burst).map(|tick| (guid(tick), 0))));
        for _ in 0..turns {
            rig.turn();
        }
    }
    posted - rig.pushes.len() as u64
}

#[test]
fn a_backlog_on_disk_takes_short_turns_only_while_something_is_being_posted() {
    assert_eq!(longest_late_turn(behind(ON_DISK, Duration::ZERO)), 32);
    assert_eq!(longest_late_turn(behind(ON_DISK, Duration::from_secs(1))), 1024);
}

#[test]
fn messages_in_memory_take_full_turns() {
    assert_eq!(longest_late_turn(behind(IN_MEMORY, Duration::ZERO)), 1024);
}

#[test]
fn a_consumer_that_reads_from_disk_catches_up_with_a_fast_feed() {
    assert_eq!(lag_after_feed(behind(ON_DISK, Duration::ZERO), 1000, 6), 0);
}

#[test]
fn a_consumer_keeps_up_with_turns_that_are_full_of_posts() {
    assert_eq!(lag_after_feed(behind(IN_MEMORY, Duration::ZERO), 1600, 1), 0);
}
