//! Queues that nothing happens to: they ask for no turns, and yet all that is due comes on time.

use std::time::Duration;

use super::rig::{LIMITS, PRODUCER, Rig, guid, settings, subscription};
use crate::domain::Retention;
use crate::query::QUEUES_PER_PAGE;
use crate::*;

/// The rig's, in seconds.
const KEEPALIVE: u64 = 1800;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Asserts that `has_happened` comes true within a second of `after` seconds from now.
#[track_caller]
fn happens_after(rig: &mut Rig, after: u64, has_happened: impl Fn(&Rig) -> bool) {
    rig.idle(seconds(after - 1));
    assert!(!has_happened(rig), "it is early");
    rig.idle(seconds(2) + Duration::from_millis(20));
    assert!(has_happened(rig), "it is late");
}

fn logs(code: Code) -> impl Fn(&Rig) -> bool {
    move |rig| rig.notices.iter().any(|notice| notice.code == code)
}

fn leave(rig: &mut Rig) {
    rig.ask(PRODUCER, ClientRequest::Detach { orderly: true });
}

fn retaining(seconds: Option<u64>) -> Settings {
    let retention = Some(Retention { seconds, bytes: None });
    Settings { retention, key: None, keeps_last_values: false, ..built_in_domain("local.feed").unwrap() }
}

#[test]
fn idle_queues_ask_for_no_turns_of_their_own() {
    let mut rig = Rig::new(Settings { ttl_seconds: 3600, idle_seconds_max: 3600, ..settings() }, LIMITS);
    for number in 0..300 {
        rig.add_queue(&format!("q{number}"));
        if number % 2 == 0 {
            rig.post([(guid(1), 0)]);
        }
        rig.idle(Duration::from_millis(7));
    }
    rig.idle(seconds(5));
    assert_eq!(rig.idle(seconds(200)), 200, "the partition itself has a turn each second");
}

#[test]
fn messages_expire_on_time_and_then_their_queue_is_collected() {
    let mut rig = Rig::new(Settings { ttl_seconds: 599, ..settings() }, LIMITS);
    rig.post([(guid(1), 0)]);
    rig.idle(seconds(100));
    rig.post([(guid(2), 0)]);
    leave(&mut rig);
    happens_after(&mut rig, 500, logs(Code::MessagesExpired));
    happens_after(&mut rig, 99, |rig| rig.dispatcher.store().queues[&QueueId(1)].is_empty());
    happens_after(&mut rig, KEEPALIVE - 1, logs(Code::QueueCollected));
    assert_eq!(rig.dispatcher.domain_counters()[0].counters.expired, 2);
}

#[test]
fn a_lowered_ttl_and_a_new_leader_each_bring_an_idle_queues_expiry() {
    let mut rig = Rig::new(settings(), LIMITS);
    rig.post([(guid(1), 0)]);
    rig.idle(seconds(10));
    rig.change_settings(Settings { ttl_seconds: 49, ..settings() });
    happens_after(&mut rig, 40, logs(Code::MessagesExpired));

    rig.post([(guid(2), 0)]);
    rig.crash(rig.log.len());
    rig.notices.clear();
    happens_after(&mut rig, 50, logs(Code::MessagesExpired));
}

#[test]
fn retained_messages_go_on_time() {
    let mut rig = Rig::new(retaining(Some(100)), LIMITS);
    rig.post([(guid(1), 0)]);
    happens_after(&mut rig, 100, |rig| rig.dispatcher.store().retained_bytes() == 0);
}

#[test]
fn a_queue_whose_retained_messages_gave_way_is_collected() {
    let mut rig = Rig::new(retaining(None), LIMITS);
    rig.post([(guid(1), 0)]);
    leave(&mut rig);
    rig.idle(seconds(KEEPALIVE + 10));
    rig.dispatcher.store_mut().shed_down_to(0);
    happens_after(&mut rig, KEEPALIVE + 1, logs(Code::QueueCollected));
}

#[test]
fn a_queue_is_collected_as_soon_as_it_has_forgotten_its_guids() {
    let mut rig = Rig::new(Settings { ttl_seconds: 1, deduplication_ms: 2_000_000, ..settings() }, LIMITS);
    rig.post([(tickspool_wire::Guid([7; 16]), 0)]);
    leave(&mut rig);
    happens_after(&mut rig, 2000, logs(Code::QueueCollected));
}

#[test]
fn an_app_is_reported_stuck_whether_its_message_waits_or_is_held() {
    for is_held in [false, true] {
        let mut rig = Rig::new(Settings { idle_seconds_max: 30, ..settings() }, LIMITS);
        rig.post([(guid(1), 0)]);
        if is_held {
            rig.idle(seconds(10));
            rig.attach(1);
            rig.configure(1, vec![subscription(0, "", 0, 1)]);
        }
        happens_after(&mut rig, 30, logs(Code::QueueStuck));
    }
}

#[test]
fn messages_without_a_key_that_came_soon_after_a_warning_get_the_next_one() {
    let mut rig = Rig::new(Settings { key: Some("absent".to_owned()), orders_by_key: true, ..settings() }, LIMITS);
    for (tick, after) in [(1, 1), (2, 59)] {
        rig.notices.clear();
        rig.post([(guid(tick), 0)]);
        happens_after(&mut rig, after, logs(Code::KeyMissing));
    }
}

#[test]
fn guids_from_after_the_deduplication_time_was_lowered_are_freed_before_the_older_ones() {
    let keys = |rig: &Rig| rig.dispatcher.deduplication_usage()[0].keys;
    let mut rig = Rig::new(settings(), LIMITS);
    rig.post([(tickspool_wire::Guid([7; 16]), 0)]);
    rig.idle(seconds(5));
    rig.change_settings(Settings { deduplication_ms: 10_000, ..settings() });
    rig.post([(tickspool_wire::Guid([8; 16]), 0)]);
    happens_after(&mut rig, 10, |rig| keys(rig) == 1);
}

#[test]
fn an_idle_queue_gives_up_spans_when_another_fills_their_room() {
    let spans = |rig: &Rig| rig.dispatcher.store().queues[&QueueId(1)].history.size().spans;
    // There is room for 128 spans.
    let mut rig = Rig::new(settings(), StoreLimits { history_bytes_max: 24 << 10, ..LIMITS });
    rig.post((1..=101).map(|step| (guid(3 * step), 0)));
    rig.idle(seconds(20));
    assert_eq!(spans(&rig), 100);
    rig.add_queue("busy");
    rig.post((1..=101).map(|step| (guid(3 * step), 0)));
    rig.idle(seconds(1));
    assert_eq!(spans(&rig), 64);
}

#[test]
fn pages_list_each_queue_once_and_in_order() {
    let mut rig = Rig::new(settings(), LIMITS);
    (0..QUEUES_PER_PAGE + 9).for_each(|number| rig.add_queue(&format!("q{number}")));
    let page =
        |domain, after| Vec::from_iter(rig.dispatcher.list_queues(domain, QueueId(after)).iter().map(|it| it.id));
    let last = QUEUES_PER_PAGE as u64;
    assert_eq!(page(None, 0), Vec::from_iter(1..=last));
    assert_eq!(page(Some("d"), last), Vec::from_iter(last + 1..=last + 10));
    assert_eq!(page(Some("other"), 0), [0; 0]);
}
