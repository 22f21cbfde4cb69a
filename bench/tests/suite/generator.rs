//! The schedule, the checks and the floors.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tickspool_bench::{
    Control, Error, Latency, Mode, Rate, Transport, relay_floor, scratch_folder, sequential_write_floor,
    synced_write_floor,
};

use crate::model::{Mishap, brief, drive, drive_filtered};

#[test]
fn a_faithful_target_passes_in_every_shape() {
    for mode in [Mode::Priority, Mode::Fanout, Mode::Broadcast] {
        for shape in [(1, 1, 1), (1, 3, 4), (7, 3, 2), (3, 5, 5), (4, 4, 4)] {
            let mut workload = brief();
            (workload.mode, (workload.queues, workload.producers, workload.consumers)) = (mode, shape);
            let (outcome, model) = drive(&workload, Mishap::None);
            assert_eq!(outcome.faults(), [""; 0], "{workload:?}");
            assert_eq!((outcome.counts.sent, outcome.counts.acked), (200, 200));
            assert_eq!(outcome.counts.received, model.received_by.iter().sum::<u64>());
            assert!(!model.received_by.contains(&0), "a consumer was idle in {workload:?}");
        }
    }
}

#[test]
fn every_way_of_mishandling_one_message_fails_the_run() {
    let cases: [(Mode, usize, Mishap, &[&str]); 13] = [
        (Mode::Priority, 1, Mishap::Refused, &["1 refused (full)"]),
        (Mode::Priority, 1, Mishap::AckLost, &["1 never ACKed"]),
        (Mode::Priority, 1, Mishap::AckRepeated, &["1 duplicated"]),
        (Mode::Priority, 1, Mishap::CopyLost, &["1 never delivered"]),
        (Mode::Priority, 1, Mishap::CopyRepeated, &["1 duplicated"]),
        (Mode::Priority, 2, Mishap::CopyRepeated, &["1 duplicated"]),
        (Mode::Priority, 1, Mishap::Overtaken, &["1 out of order"]),
        (Mode::Priority, 1, Mishap::Damaged, &["1 never delivered", "1 received but never sent"]),
        (Mode::Fanout, 1, Mishap::CopyLost, &["1 never delivered"]),
        (Mode::Fanout, 1, Mishap::CopyMisdirected, &["1 never delivered", "1 duplicated"]),
        (Mode::Broadcast, 3, Mishap::CopyLost, &["1 never delivered"]),
        (Mode::Broadcast, 3, Mishap::CopyMisdirected, &["1 never delivered", "1 duplicated"]),
        (Mode::Broadcast, 3, Mishap::Overtaken, &["1 out of order"]),
    ];
    for (mode, consumers, mishap, faults) in cases {
        let mut workload = brief();
        (workload.mode, workload.consumers) = (mode, consumers);
        assert_eq!(drive(&workload, mishap).0.faults(), faults, "{mode:?} {mishap:?}");
    }
}

#[test]
fn a_filter_excuses_only_the_messages_that_it_leaves_out() {
    let counts = drive_filtered(4, Mishap::None).counts;
    assert_eq!((counts.acked, counts.expected, counts.received, counts.filtered_out), (200, 50, 50, 150));
    // The tenth message has the first of three keys, and the second of four.
    let cases: [(usize, Mishap, &[&str]); 6] = [
        (3, Mishap::None, &[]),
        (3, Mishap::CopyLost, &["1 never delivered"]),
        (3, Mishap::CopyRepeated, &["1 duplicated"]),
        (3, Mishap::Overtaken, &["1 out of order"]),
        (4, Mishap::AckLost, &["1 never ACKed"]),
        (4, Mishap::Unfiltered, &["1 delivered in spite of the filter"]),
    ];
    for (keys, mishap, faults) in cases {
        assert_eq!(drive_filtered(keys, mishap).faults(), faults, "{mishap:?}");
    }
}

#[test]
fn a_stall_is_charged_to_every_message_that_it_delayed() {
    // The stall outlasts the schedule, so every later message is at least 80 ms late.
    for transport in [Transport::Tcp, Transport::Ipc] {
        let mut workload = brief();
        workload.transport = transport;
        let (outcome, _) = drive(&workload, Mishap::Stall(Duration::from_millis(100)));
        assert_eq!((outcome.faults().len(), outcome.delivery.count(), outcome.lateness.count()), (0, 200, 200));
        assert!(outcome.delivery.percentile(10.0) >= Duration::from_millis(80));
        assert!(outcome.ack.percentile(10.0) >= Duration::from_millis(80));
    }
}

#[test]
fn messages_that_share_a_latency_are_each_counted() {
    let mut workload = brief();
    (workload.rate, workload.keeps_samples) = (Rate::Max, true);
    let (outcome, _) = drive(&workload, Mishap::None);
    let mut expected = Latency::default();
    outcome.samples.iter().for_each(|sample| expected.record(sample.latency_ns));
    let summary = |latency: &Latency| (latency.count(), latency.mean(), latency.percentile(100.0));
    assert_eq!(summary(&outcome.delivery), summary(&expected));
    assert_eq!((outcome.ack.count(), outcome.delivery.count()), (outcome.counts.sent, outcome.counts.sent));
}

#[test]
fn the_warm_up_is_checked_but_not_measured() {
    let mut workload = brief();
    workload.warmup = Duration::from_millis(10);
    let (outcome, _) = drive(&workload, Mishap::CopyLost);
    assert_eq!((outcome.counts.sent, outcome.ack.count(), outcome.delivery.count()), (300, 200, 200));
    assert_eq!(outcome.faults(), ["1 never delivered"]);
}

#[test]
fn endless_back_pressure_ends_the_run_and_is_counted() {
    let counts = drive(&brief(), Mishap::Blocked).0.counts;
    assert_eq!((counts.sent, counts.unsent), (9, 191));
}

#[test]
fn the_highest_rate_fills_its_window_and_no_more() {
    let mut workload = brief();
    (workload.rate, workload.in_flight_max) = (Rate::Max, Some(37));
    let (outcome, model) = drive(&workload, Mishap::None);
    assert_eq!((outcome.faults().len(), model.unanswered_max), (0, 37));
}

#[test]
fn a_fixed_rate_keeps_to_a_window_that_is_set() {
    let mut workload = brief();
    workload.in_flight_max = Some(3);
    let (outcome, model) = drive(&workload, Mishap::Stall(Duration::from_millis(10)));
    assert_eq!((outcome.faults().len(), model.unanswered_max), (0, 3));
}

#[test]
fn each_relay_carries_messages_of_any_size() {
    for transport in [Transport::Tcp, Transport::Ipc] {
        for (size, rate) in [(16, Rate::PerSecond(1000)), (131, Rate::Max), (3 << 20, Rate::Max)] {
            let mut workload = brief();
            (workload.size, workload.rate, workload.timeout) = (size, rate, Duration::from_secs(30));
            workload.transport = transport;
            let outcome = relay_floor(&workload, None, &Control::default()).unwrap();
            assert!(outcome.faults().is_empty() && outcome.counts.received > 0, "{transport:?}: {:?}", outcome.counts);
        }
    }
}

#[test]
fn the_disk_floors_leave_nothing_behind() {
    let folder = scratch_folder(Some(Path::new(env!("CARGO_TARGET_TMPDIR")))).unwrap();
    let latency = synced_write_floor(folder.path(), Duration::from_millis(20), &Control::default()).unwrap();
    let rate = sequential_write_floor(folder.path(), Duration::from_millis(20), &Control::default()).unwrap();
    assert!(latency.count() > 0 && rate.is_normal());
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_stop_request_ends_a_run() {
    let control = Control::default();
    control.stop.store(true, Relaxed);
    assert!(matches!(relay_floor(&brief(), None, &control), Err(Error::Interrupted)));
}
