//! Messages that outlive their TTL.

use std::time::{Duration, Instant};

use tickspool_tests::{Broker, Domain, QUEUE, Setup, Want, let_pass};

use crate::assert_mentions;

#[test]
fn a_message_expires_no_sooner_than_its_ttl_and_frees_its_quota() {
    let broker = Broker::with(Domain::priority().set("messageTtl", 1).queue_messages(3));
    let mut producer = broker.producer(QUEUE);
    let start = Instant::now();
    producer.post_all(0..3);
    assert_mentions(&broker.wait_for_log("MESSAGES_EXPIRED"), &["ERROR", QUEUE, "3 messages"]);
    assert!(start.elapsed() > Duration::from_secs(1));

    broker.reconfigure(Domain::priority().queue_messages(3));
    producer.post_all(3..6);
    broker.consumer(QUEUE).expect(3..6);
}

#[test]
fn an_outstanding_message_expires_for_all_apps_and_its_confirm_still_returns_credit() {
    let domain = Domain::fanout(&["a", "b"]);
    let mut broker = Broker::with(domain.clone());
    let mut producer = broker.producer(QUEUE);
    producer.post("old");
    let mut holder = broker.subscriber("bmq://test/q?id=a", &[Want::all().window(1)]);
    let held = holder.expect(["old"]);
    broker.reconfigure(domain.clone().set("messageTtl", 1));
    broker.wait_for_log("MESSAGES_EXPIRED");

    broker.reconfigure(domain);
    producer.post("new");
    holder.expect_nothing();
    holder.confirm(&held);
    holder.expect(["new"]);
    broker.crash_and_restart();
    broker.consumer("bmq://test/q?id=b").expect(["new"]);
}

#[test]
fn age_counts_across_a_restart_and_an_expired_message_is_not_pushed_before_the_sweep() {
    let mut broker = Broker::with(Domain::priority().set("messageTtl", 1));
    broker.producer(QUEUE).post("stale");
    broker.kill();
    let_pass(Duration::from_millis(2100));
    broker.start();
    let mut consumer = broker.consumer(QUEUE);
    broker.wait_for_log("MESSAGES_EXPIRED");
    consumer.expect_nothing();
}

#[test]
fn nothing_expires_by_a_ttl_that_was_taken_out_while_the_broker_was_down() {
    let brief = || Domain::priority().set("messageTtl", 1);
    let mut broker = Setup::with(brief()).domain("witness", brief()).start();
    broker.producer(QUEUE).post("kept");
    broker.producer("bmq://witness/a").post("expires");
    broker.producer("bmq://witness/b").post("expires");
    broker.kill();
    let_pass(Duration::from_millis(2100));
    broker.write_domain("test", Domain::priority());
    broker.start();
    // One of these is on the same partition, so the sweep has been there.
    broker.wait_for_log("bmq://witness/a: 1 messages outlived");
    broker.wait_for_log("bmq://witness/b: 1 messages outlived");
    broker.consumer(QUEUE).expect(["kept"]);
}
