//! Fanout mode: every app gets every message.

use tickspool_client::QueueOptions;
use tickspool_tests::{Broker, Cluster, Dialect, Domain, QUEUE, Role, Want};
use tickspool_wire::AckStatus;

use crate::assert_mentions;

const A: &str = "bmq://test/q?id=a";
const B: &str = "bmq://test/q?id=b";
const C: &str = "bmq://test/q?id=c";

#[test]
fn every_app_gets_every_message_at_its_own_pace() {
    let broker = Broker::with(Domain::fanout(&["a", "b", "c"]));
    let (mut fast, mut slow) = (broker.consumer(A), broker.subscriber(B, &[Want::all().window(1)]));
    broker.producer(QUEUE).post_all(0..5);
    fast.consume(0..5);
    (0..5).for_each(|number| slow.consume([number]));
    broker.consumer(C).expect(0..5);
}

#[test]
fn priorities_and_turns_apply_within_each_app() {
    let broker = Broker::with(Domain::fanout(&["a", "b"]));
    let mut consumers =
        [(A, 9), (A, 5), (B, 1), (B, 1)].map(|(uri, it)| broker.subscriber(uri, &[Want::all().priority(it)]));
    broker.producer(QUEUE).post_all(0..6);
    assert_eq!(consumers.each_mut().map(|consumer| consumer.arrived().len()), [6, 0, 3, 3]);
}

#[test]
fn apps_on_one_connection_confirm_apart() {
    let broker = Broker::with(Domain::fanout(&["a", "b"]));
    let mut session = broker.session(Dialect::Cpp);
    let readers = [A, B].map(|uri| session.open(uri, Role::Reader));
    readers.iter().for_each(|reader| session.configure(reader, &[Want::all()]));
    broker.producer(QUEUE).post("hello");
    let for_a = [session.receive(), session.receive()].into_iter().find(|delivery| delivery.sub_id == 1).unwrap();
    session.confirm(&for_a.record());
    session.confirm(&for_a.record());
    session.disconnect();
    broker.consumer(A).expect_nothing();
    broker.consumer(B).expect(["hello"]);
}

#[test]
fn a_reader_must_name_its_app_and_a_writer_must_not() {
    let broker = Broker::with(Domain::fanout(&["a"]));
    assert_mentions(&broker.refusal(QUEUE, Role::Reader).message, &["?id="]);
    broker.refusal(A, Role::Writer);
}

#[test]
fn a_message_is_deleted_once_the_last_app_has_confirmed_it() {
    let broker = Broker::with(Domain::fanout(&["a", "b"]).queue_messages(1));
    let mut producer = broker.producer(QUEUE);
    producer.post("one");
    broker.consumer(A).consume(["one"]);
    assert_eq!(producer.offer("two"), AckStatus::LimitMessages);
    broker.consumer(B).consume(["one"]);
    producer.post("two");
}

#[test]
fn an_unlisted_app_opens_gets_nothing_holds_nothing_and_alarms_once() {
    let broker = Broker::with(Domain::fanout(&["a"]).queue_messages(1));
    let mut strangers = [broker.consumer(B), broker.consumer(B)];
    let (mut producer, mut listed) = (broker.producer(QUEUE), broker.consumer(A));
    for number in 0..2 {
        producer.post(number);
        listed.consume([number]);
    }
    strangers.iter_mut().for_each(|stranger| stranger.expect_nothing());
    // This alarm follows any other in the log.
    let _another = broker.consumer(C);
    broker.wait_for_log("\"c\"");
    assert_eq!(broker.log().matches("FANOUT_UNREGISTERED_APPID").count(), 2);
}

#[test]
fn our_client_is_refused_an_unlisted_app_and_told_which_are_listed() {
    let broker = Broker::with(Domain::fanout(&["a", "c"]));
    let error = broker.client().open(B, QueueOptions::reader()).unwrap_err();
    crate::assert_mentions(&error.to_string(), &[r#"no app "b""#, r#"["a", "c"]"#]);
}

#[test]
fn a_reader_whose_app_was_removed_stays_attached_through_a_change_of_leader() {
    let mut cluster = Cluster::start(3, 1, Domain::fanout(&["a", "b"]));
    let leader = cluster.leader(0);
    let follower = leader % 3 + 1;
    let mut reader = cluster[follower].native_consumer(B);
    cluster[follower].reconfigure(Domain::fanout(&["a"]));
    cluster[leader].kill();
    cluster[follower].producer(QUEUE).post("before");
    cluster[follower].reconfigure(Domain::fanout(&["a", "b"]));
    cluster[follower].producer(QUEUE).post("after");
    reader.expect(["after"]);
    assert!(!cluster[follower].log().contains("CLIENT_EVICTED"));
}

#[test]
fn an_added_app_gets_only_later_messages_without_reopening_and_after_a_restart() {
    let mut broker = Broker::with(Domain::fanout(&["b"]));
    let (mut producer, mut waiting) = (broker.producer(QUEUE), broker.consumer(A));
    producer.post("before");
    broker.reconfigure(Domain::fanout(&["a", "b"]));
    producer.post("after");
    waiting.expect(["after"]);

    broker.kill();
    broker.write_domain("test", Domain::fanout(&["c", "a", "b"]));
    broker.start();
    broker.producer(QUEUE).post("last");
    broker.consumer(A).expect(["after", "last"]);
    broker.consumer(B).expect(["before", "after", "last"]);
    broker.consumer(C).expect(["last"]);
}

#[test]
fn a_removed_app_gives_up_its_claim_and_starts_empty_if_it_returns() {
    let domain = |apps| Domain::fanout(apps).queue_messages(2);
    let mut broker = Broker::with(domain(&["a", "b"]));
    let (mut producer, mut removed, mut kept) = (broker.producer(QUEUE), broker.consumer(A), broker.consumer(B));
    producer.post_all(0..2);
    let (held, for_kept) = (removed.expect(0..2), kept.expect(0..2));
    kept.confirm(&for_kept[..1]);

    broker.reconfigure(domain(&["b"]));
    removed.confirm(&held);
    assert_eq!(producer.offer_all(2..4), [AckStatus::Success, AckStatus::LimitMessages]);
    removed.expect_nothing();
    kept.consume([2]);

    broker.reconfigure(domain(&["a", "b"]));
    producer.post(4);
    removed.expect([4]);
    broker.crash_and_restart();
    broker.consumer(A).expect([4]);
    broker.consumer(B).expect([1, 4]);
}

#[test]
fn with_no_apps_puts_succeed_and_are_discarded() {
    let broker = Broker::with(Domain::fanout(&[]).queue_messages(1));
    let mut producer = broker.producer(QUEUE);
    producer.post_all(0..5);
    broker.reconfigure(Domain::fanout(&["a"]).queue_messages(1));
    producer.post("kept");
    broker.consumer(A).expect(["kept"]);
}

tickspool_tests::repeat_over_ipc!(every_app_gets_every_message_at_its_own_pace, apps_on_one_connection_confirm_apart,);
