//! When a rejected message comes again.

use std::time::Duration;

use super::rig::{Got, LIMITS, Rig, guid, settings, subscription};
use crate::*;

const MILLISECOND: Duration = Duration::from_millis(1);

/// A rig whose consumer 1 holds the message 1.
fn holding_one(settings: Settings) -> (Rig, Got) {
    let mut rig = Rig::new(settings, LIMITS);
    rig.attach(1);
    rig.configure(1, vec![subscription(1, "", 0, 100)]);
    rig.post([(guid(1), 0)]);
    let got = rig.pushes.remove(0);
    (rig, got)
}

#[test]
fn the_delay_starts_at_a_second_and_doubles_up_to_a_minute() {
    let (mut rig, got) = holding_one(settings());
    for seconds in [1, 2, 4, 8, 16, 32].into_iter().chain([60; 300]) {
        rig.reject(1, &got);
        rig.wait(Duration::from_secs(seconds) - MILLISECOND);
        assert!(rig.take_sequences().is_empty());
        rig.wait(MILLISECOND);
        assert_eq!(rig.take_sequences(), [1]);
    }
}

#[test]
fn a_rejected_message_holds_no_other_back_during_its_delay_or_after() {
    let (mut rig, got) = holding_one(Settings { attempts_max: 3, ..settings() });
    rig.reject(1, &got);
    rig.post([(guid(2), 0)]);
    assert_eq!(rig.take_sequences(), [2]);
    // A suspect with two attempts left would now wait for the confirm of message 2.
    rig.wait(Duration::from_secs(1));
    rig.post([(guid(3), 0)]);
    assert_eq!(rig.take_sequences(), [1, 3]);
}

#[test]
fn a_message_that_is_confirmed_during_its_delay_does_not_come_again() {
    let (mut rig, got) = holding_one(settings());
    rig.reject(1, &got);
    rig.confirm(1, &got, false);
    rig.wait(Duration::from_secs(2));
    assert!(rig.take_sequences().is_empty());
}

#[test]
fn settings_that_were_stored_without_a_delay_get_the_default() {
    let mut stored = serde_json::to_value(Settings { redelivery_delay_ms: 7, ..settings() }).unwrap();
    stored.as_object_mut().unwrap().remove("redelivery_delay_ms").unwrap();
    assert_eq!(serde_json::from_value::<Settings>(stored).unwrap().redelivery_delay_ms, 1000);
}
