//! Bad input gets a clear error, and loses nothing.

use tickspool_client::{AckCause, Error, FeedEvent, Position, Post, QueueOptions, Start, Until};
use tickspool_tests::{Broker, Domain, QUEUE, Setup, wait_for};

use super::{Reader, Writer, from, keyed, last_values, numbers, replay, retained, stream};
use crate::assert_mentions;

/// Why an open is refused. The same client must be able to go on.
#[track_caller]
fn refusal(broker: &Broker, options: QueueOptions) -> Error {
    let mut client = broker.client();
    let error = client.open(QUEUE, options).unwrap_err();
    client.open(QUEUE, QueueOptions::writer()).unwrap();
    error
}

#[test]
fn a_start_that_is_no_longer_kept_is_refused_with_the_oldest_that_is() {
    let broker = Broker::with(stream().set("retention.bytes", 100_000));
    let mut writer = Writer::new(broker.config());
    writer.post(1..=1);
    let first = Reader::new(broker.config(), from(Start::Oldest)).message();
    (2..1000).step_by(10).for_each(|first| writer.post_padded(first..=first + 9, 1, 1000));
    let kept = wait_for("old messages to go", || {
        let mut reader = Reader::new(broker.config(), from(Start::Oldest));
        Some(reader.message().position().unwrap().sequence).filter(|&oldest| oldest > 900)
    });
    for start in [Start::Sequence(1), Start::After(first.position().unwrap()), Start::Time(first.arrival().unwrap())] {
        let error = refusal(&broker, from(start));
        assert!(matches!(error, Error::NotKept { .. }), "{start:?}: {error:?}");
        assert_mentions(&error.to_string(), &["oldest", &kept.to_string()]);
    }
    assert_eq!(replay(&broker, Start::Sequence(kept), Until::Now), numbers(kept..=1001));
}

#[test]
fn a_position_from_another_epoch_or_from_the_future_is_refused() {
    let broker = Broker::with(stream());
    Writer::new(broker.config()).post(1..=3);
    let known = Reader::new(broker.config(), from(Start::Oldest)).until(FeedEvent::CaughtUp)[1].position().unwrap();
    for position in [Position { epoch: known.epoch + 1, ..known }, Position { sequence: 99, ..known }] {
        let error = refusal(&broker, from(Start::After(position)));
        assert!(matches!(error, Error::UnknownPosition { .. }), "{position:?}: {error:?}");
    }
    for command in ["purge", "delete"] {
        broker.command(&format!("queue {command} {QUEUE} --yes")).success();
    }
    Writer::new(broker.config()).post(1..=3);
    assert_mentions(&refusal(&broker, from(Start::After(known))).to_string(), &["epoch"]);
}

#[test]
fn a_reader_is_told_which_setting_its_domain_lacks() {
    let cases = [
        (Domain::priority(), from(Start::Oldest), "retention"),
        (Domain::broadcast(), from(Start::Sequence(1)), "retention"),
        (stream(), from(Start::LastValues), "lastValue"),
        (stream(), QueueOptions::reader().conflate(), "key"),
        (keyed(retained(Domain::priority())), QueueOptions::reader().conflate(), "broadcast"),
        (retained(Domain::priority()), QueueOptions::reader().until(Until::Sequence(5)), "broadcast"),
    ];
    for (domain, options, lack) in cases {
        assert_mentions(&refusal(&Broker::with(domain), options).to_string(), &[lack]);
    }
}

#[test]
fn last_values_or_order_by_key_without_a_key_are_refused() {
    let broker = Broker::with(stream());
    for setting in ["lastValue", "orderByKey"] {
        assert_mentions(&broker.apply("other", Domain::priority().set(setting, true)).cause(), &[setting, "`key`"]);
    }
}

#[track_caller]
fn cause_of(writer: &mut Writer, key: &str, payload: &[u8]) -> Option<AckCause> {
    match writer.client.send(writer.queue, Post::new(payload).properties(&[("sym", key.into())])) {
        Err(Error::PostFailed(ack)) => ack.cause,
        other => other.map(|_| None).unwrap(),
    }
}

#[test]
fn a_key_that_is_too_long_is_refused() {
    let broker = Broker::with(keyed(stream()));
    let mut writer = Writer::new(broker.config());
    assert_eq!(cause_of(&mut writer, &"k".repeat(257), b"long"), Some(AckCause::KeyTooLong(256)));
    assert_eq!(cause_of(&mut writer, &"k".repeat(256), b"fits"), None);
    assert_eq!([last_values(&broker), replay(&broker, Start::Oldest, Until::Now)], [["fits"], ["fits"]]);
}

#[test]
fn a_new_key_past_the_quota_is_refused_while_old_ones_change_and_a_delete_makes_room() {
    let broker = Broker::with(keyed(stream()).queue_messages(2));
    let mut writer = Writer::new(broker.config());
    [("BP", 1), ("VOD", 2)].into_iter().for_each(|(symbol, price)| writer.quote(symbol, price));
    assert_eq!(cause_of(&mut writer, "AZN", b"AZN 3"), Some(AckCause::QueueMessages(2)));
    writer.quote("BP", 4);
    writer.delete("VOD");
    writer.quote("AZN", 5);
    assert_eq!(last_values(&broker), ["AZN 5", "BP 4"]);
}

#[test]
fn too_many_keys_for_the_journal_are_refused_and_those_that_were_taken_stay() {
    let mut broker = Setup::with(keyed(stream())).small_journal(18 << 20).start();
    let mut writer = Writer::new(broker.config());
    let refused = (0..1000).find_map(|key| Some((key, cause_of(&mut writer, &key.to_string(), &[b'.'; 64 << 10])?)));
    let Some((taken, AckCause::LastValuesFull(_))) = refused else { panic!("{refused:?}") };
    broker.crash_and_restart();
    assert_eq!(last_values(&broker).len(), taken);
}
