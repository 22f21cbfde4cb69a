//! Feeds where a test must hold the log or a connection back, or meet a limit exactly.

use tickspool_wire::{AckStatus, FeedRequest, Start};

use super::rig::{LIMITS, Rig, guid, subscription};
use crate::*;

/// Messages have their `kind` as their key.
fn feed() -> Settings {
    Settings { key: Some("kind".to_owned()), ..built_in_domain("local.feed").unwrap() }
}

fn post(rig: &mut Rig, kinds: impl IntoIterator<Item = i64>) {
    let first = rig.acks.len() as u64 + 1;
    rig.post((first..).map(guid).zip(kinds));
}

fn read_last_values(rig: &mut Rig, client: u64, filter: &str) {
    let mut roles = Rig::reader();
    roles.reader.as_mut().unwrap().feed = Some(FeedRequest { start: Start::LastValues, ..FeedRequest::default() });
    rig.open(client, roles);
    rig.configure(client, vec![subscription(0, filter, 0, 1)]);
}

#[test]
fn a_snapshot_shows_no_value_before_it_is_committed() {
    let mut rig = Rig::new(feed(), LIMITS);
    post(&mut rig, [1, 2]);
    rig.committed = Some(LogIndex(rig.log.len() as u64));
    post(&mut rig, [1]);
    read_last_values(&mut rig, 1, "");
    assert_eq!(rig.take_sequences(), [0; 0]);
    rig.committed = None;
    rig.settle();
    assert_eq!(rig.take_sequences(), [3, 2]);
}

#[test]
fn a_filter_that_lists_keys_gets_the_snapshot_that_a_scan_would_give() {
    let mut rig = Rig::new(feed(), LIMITS);
    post(&mut rig, (0..200).chain([150, 7]));
    for (client, filter) in [(1, "kind in (150, 7.0, 999, 70)"), (2, "kind + 0 == 7 || kind + 0 == 70 || kind == 150")]
    {
        read_last_values(&mut rig, client, filter);
        assert_eq!(rig.take_sequences(), [202, 71, 201], "{filter}");
    }
}

#[test]
fn at_the_quota_a_new_key_is_refused_and_a_known_one_is_not() {
    let mut settings = feed();
    settings.queue_limits.messages = 2;
    let mut rig = Rig::new(settings, LIMITS);
    post(&mut rig, [1, 1, 2, 3, 2]);
    post(&mut rig, [1, 3]);
    let refused = Vec::from_iter((0..7).filter(|&index| rig.acks[index] != AckStatus::Success));
    assert_eq!(refused, [3, 6]);
}

#[test]
fn last_values_stop_at_the_partitions_limit_and_come_back_from_the_log_and_from_a_checkpoint() {
    let mut rig = Rig::new(feed(), LIMITS);
    (0..12).for_each(|step| post(&mut rig, [100_000 + step]));
    post(&mut rig, [100_000]);
    assert_eq!(rig.acks[9..], [AckStatus::Success, AckStatus::LimitBytes, AckStatus::LimitBytes, AckStatus::Success]);

    let (mut checkpoint, mut restored) = (rig.dispatcher.store().freeze(), Store::new(LIMITS));
    let slices = Vec::from_iter(std::iter::from_fn(|| checkpoint.next_slice()));
    assert!(slices.iter().map(|slice| slice.len() as u64).sum::<u64>() <= rig.dispatcher.store().checkpoint_bytes());
    slices.iter().for_each(|slice| restored.restore(slice).unwrap());
    for store in [restored, rig.replay(Store::new(LIMITS), 0)] {
        assert_eq!(store.retained_bytes(), rig.dispatcher.store().retained_bytes());
        rig.restart_with(store);
        read_last_values(&mut rig, 1, "kind > 100007 || kind == 100000");
        assert_eq!(rig.take_sequences(), [11, 9, 10]);
    }
}

#[test]
fn a_slow_listener_gets_what_was_posted_while_it_was_served_and_nothing_else() {
    let mut rig = Rig::new(built_in_domain("local.broadcast").unwrap(), LIMITS);
    rig.attach(1);
    rig.configure(1, vec![subscription(0, "", 0, 1)]);
    rig.stalled = Some(1);
    (0..40).for_each(|_| post(&mut rig, [30_000]));
    rig.attach(2);
    rig.configure(2, vec![subscription(0, "", 5, 1)]);
    post(&mut rig, [1]);
    rig.ask(2, ClientRequest::Detach { orderly: true });
    post(&mut rig, [2]);
    assert!(rig.pushes.iter().filter(|got| got.client == 1).count() < 40);
    rig.ask(1, ClientRequest::Credit(PUSH_CREDIT_BYTES));
    let of =
        |client| Vec::from_iter(rig.pushes.iter().filter(|got| got.client == client).map(|got| got.stamp.sequence));
    assert_eq!((of(1), of(2)), ((1..=40).chain([42]).collect(), vec![41]));
}
