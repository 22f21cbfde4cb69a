//! A journal that fills, one that is reused for ever, and a backlog that does not fit in memory.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use tickspool_tests::{Broker, Domain, Draft, Endpoint, Load, PATIENCE, QUEUE, Setup, drain, wait_until};
use tickspool_wire::{AckStatus, DATA_BYTES_MAX, Format};

use crate::assert_mentions;

/// The smallest budget, of which the reserves take the largest share.
const BUDGET_BYTES: usize = 18 << 20;
const OTHER: &str = "bmq://test/other";

fn small_broker() -> Broker {
    Setup::with(Domain::priority()).small_journal(BUDGET_BYTES).start()
}

fn padded(number: usize, bytes: usize) -> String {
    format!("{number:08}{}", ".".repeat(bytes - 8))
}

/// Posts numbered messages, 64 KiB at a time, until the journal refuses some. Returns those that it took.
fn fill(producer: &mut Endpoint, bytes: usize) -> Vec<String> {
    let mut stored = Vec::new();
    loop {
        let batch: Vec<_> = (stored.len()..).take((64 << 10) / bytes).map(|number| padded(number, bytes)).collect();
        let statuses = producer.offer_all(batch.clone());
        stored.extend(batch.into_iter().zip(&statuses).filter(|(_, it)| **it == AckStatus::Success).map(|(it, _)| it));
        if let Some(&refusal) = statuses.iter().find(|&&status| status != AckStatus::Success) {
            assert_eq!(refusal, AckStatus::StorageFailure);
            return stored;
        }
    }
}

#[track_caller]
fn assert_is_full(broker: &Broker) {
    let statuses = broker.producer(QUEUE).offer_all(vec!["x".repeat(900 << 10); 3]);
    assert_eq!(statuses, [AckStatus::StorageFailure; 3]);
    assert_mentions(&broker.wait_for_log("STORAGE_FULL"), &["--journal-bytes"]);
}

#[test]
fn messages_can_use_three_fifths_of_the_budget_and_the_files_never_exceed_it() {
    for bytes in [1 << 10, 64 << 10] {
        let broker = small_broker();
        let used = fill(&mut broker.producer(QUEUE), bytes).len() * bytes;
        assert!(used * 5 >= BUDGET_BYTES * 3, "messages of {bytes} bytes could use only {used}");
        assert!(broker.data().bytes() <= BUDGET_BYTES as u64);
    }
}

#[test]
fn a_full_journal_alarms_once_restarts_takes_confirms_and_resumes_by_itself() {
    let mut broker = small_broker();
    let stored = fill(&mut broker.producer(QUEUE), 4 << 10);
    for end in [Broker::kill, Broker::stop] {
        assert_is_full(&broker);
        broker.wait_for_log("STORAGE_FULL");
        end(&mut broker);
        assert_eq!(broker.log().matches("STORAGE_FULL").count(), 1);
        broker.start();
    }
    assert_is_full(&broker);

    let mut consumer = broker.consumer(QUEUE);
    for payload in &stored {
        let delivery = consumer.receive();
        assert!(delivery.text() == *payload);
        consumer.session.confirm(&delivery.record());
    }
    consumer.expect_nothing();
    consumer.close();
    let again = fill(&mut broker.producer(QUEUE), 4 << 10);
    broker.wait_for_log("STORAGE_FREED");
    assert!(again.len() * 10 >= stored.len() * 9, "{} messages fit in place of {}", again.len(), stored.len());
}

#[test]
fn a_purge_empties_a_full_journal() {
    let mut broker = small_broker();
    broker.producer(OTHER).post("spared");
    let mut producer = broker.producer(QUEUE);
    let stored = fill(&mut producer, 4 << 10).len();
    assert_is_full(&broker);
    assert_eq!(broker.admin("DOMAINS DOMAIN test QUEUE q PURGE *"), format!("Purged {stored} message(s)"));
    let large = "x".repeat(900 << 10);
    wait_until("room in the journal", || producer.offer(&*large) == AckStatus::Success);
    broker.crash_and_restart();
    assert!(drain(&broker, QUEUE) == [large.into_bytes()]);
    broker.consumer(OTHER).expect(["spared"]);
}

#[test]
fn a_journal_with_room_to_spare_does_not_checkpoint_as_it_grows() {
    let mut broker = Setup::with(Domain::priority()).small_journal("96MiB").start();
    let (started, mut producer, mut consumer) = (Instant::now(), broker.producer(QUEUE), broker.consumer(QUEUE));
    // Each of these takes most of a segment, which is what makes the room dip.
    for _ in 0..4 {
        producer.post_all(vec!["x".repeat(3 << 20); 3]);
        let deliveries = [(); 3].map(|()| consumer.receive());
        consumer.confirm(&deliveries);
    }
    broker.kill();
    // After half a minute, any journal gives its garbage back.
    let is_leisure_over = started.elapsed() > PATIENCE;
    assert!(
        is_leisure_over || broker.data().inspect(&["--json"]).json()["partitions"][0]["checkpoint_index"].is_null()
    );
}

#[test]
fn a_few_old_messages_do_not_pin_the_journal() {
    let mut broker = small_broker();
    let (mut slow, mut fast, mut consumer) = (broker.producer(OTHER), broker.producer(QUEUE), broker.consumer(QUEUE));
    // Five times the budget passes, and leaves a waiting message in every segment.
    for number in 0..320 {
        slow.post(number);
        fast.post("x".repeat(300 << 10));
        let delivery = consumer.receive();
        consumer.session.confirm(&delivery.record());
    }
    assert!(broker.data().bytes() <= BUDGET_BYTES as u64);
    broker.crash_and_restart();
    broker.consumer(OTHER).expect(0..320);
}

#[test]
fn a_backlog_larger_than_the_cache_comes_back_in_order_and_runs_on_into_new_messages() {
    const BACKLOG: usize = 8000;
    let broker = Setup::with(Domain::priority()).flag("--cache-bytes", "1MiB").start();
    let mut producer = broker.producer(QUEUE);
    let mut post_20 = |first| producer.post_all((first..first + 20).map(|number| padded(number, 2000)));
    (0..BACKLOG).step_by(20).for_each(&mut post_20);
    // The consumer takes two for each that is posted, so it catches up at twice the backlog.
    let mut consumer = broker.consumer(QUEUE);
    for number in 0..2 * BACKLOG {
        if number % 40 == 0 {
            post_20(BACKLOG + number / 2);
        }
        let delivery = consumer.receive();
        assert!(delivery.text() == padded(number, 2000), "in place of message {number}");
        consumer.session.confirm(&delivery.record());
    }
    consumer.expect_nothing();
}

#[test]
fn fifty_kills_amid_checkpoints_and_compaction_lose_nothing_and_bring_nothing_back() {
    const BALLAST: &str = "bmq://test/ballast";
    let mut broker = Setup::with(Domain::priority()).small_journal("32MiB").start();
    // What stays makes the journal run short every few rounds.
    let standing: Vec<_> = (0..40).map(|number| padded(number, 200 << 10)).collect();
    broker.producer("bmq://test/standing").post_all(standing.clone());
    for round in 0..50 {
        broker.producer(OTHER).post(u32::from(round));
        // Nothing waits for the ballast, so the reclaiming that it sets off goes on under the load and the kill.
        let mut ballast = broker.producer(BALLAST);
        for _ in 0..8 + round % 7 {
            ballast.session.post(&ballast.handle, "x".repeat(200 << 10));
        }
        let load = Load::start(broker.config().reconnect(false), QUEUE, round);
        ballast.session.flush();
        load.advance(100 + u64::from(round) * 397 % 3000);
        broker.kill();
        let ledger = load.finish();

        broker.start();
        let payloads = drain(&broker, QUEUE);
        ledger.audit(&payloads);
        assert!(payloads.iter().all(|payload| payload[0] == round), "a confirmed message came back");
        assert_mentions(&broker.admin("DOMAINS DOMAIN test QUEUE ballast PURGE *"), &["Purged"]);
    }
    broker.kill();
    crate::sample::assert_has_every_kind_of_segment(&broker.data());
    broker.start();
    broker.consumer(OTHER).expect(0..50);
    assert!(drain(&broker, "bmq://test/standing").iter().eq(standing.iter().map(String::as_bytes)));
}

#[test]
fn on_each_file_system_the_default_budget_keeps_the_largest_message_or_the_start_says_why_not() {
    let own = Setup::default();
    let places = ["/dev/shm".into(), "/var/tmp".into(), std::env::temp_dir(), own.path("")];
    let folders = places.iter().filter_map(|place| tempfile::tempdir_in(place).ok());
    let by_device: BTreeMap<_, _> = folders.map(|it| (it.path().metadata().unwrap().dev(), it)).collect();
    let mut payload = Vec::from_iter(0..=250).repeat(DATA_BYTES_MAX / 250);
    payload.truncate(DATA_BYTES_MAX);
    let mut served = 0;
    for folder in by_device.values() {
        let setup = Setup::with(Domain::priority()).without("--journal-bytes");
        match setup.flag("--data-dir", folder.path().display()).try_start(|_| {}) {
            Ok(mut broker) => {
                broker.producer(QUEUE).post(Draft::raw(Format::PLAIN, &*payload));
                broker.crash_and_restart();
                assert!(drain(&broker, QUEUE) == [&*payload]);
                served += 1;
            }
            Err(cause) => assert_mentions(&cause, &[&folder.path().to_string_lossy(), "O_DIRECT", "--data-dir"]),
        }
    }
    assert!(served > 0);
}
