//! What a queue keeps, and what its readers are told when it lets go.

use std::time::Duration;

use serde_json::json;
use tickspool_client::{FeedEvent, Start, Until, Update};
use tickspool_tests::{Broker, Domain, QUEUE, Setup, let_pass, wait_until};

use super::{Reader, Writer, from, keyed, last_values, numbers, replay, retained, stream, text};

/// The smallest budget.
const BUDGET_BYTES: u64 = 18 << 20;

#[test]
fn retention_runs_without_end_in_the_smallest_journal_and_no_put_is_refused() {
    const COUNT: u64 = 24_000;
    let mut broker = Setup::with(keyed(stream())).small_journal(BUDGET_BYTES).start();
    let mut writer = Writer::new(broker.config());
    writer.quote("quiet", 1);
    for first in (2..COUNT).step_by(200) {
        writer.post_padded(first..=first + 199, 1, 4 << 10);
        assert!(broker.data().bytes() <= BUDGET_BYTES);
    }
    assert!(!broker.log().contains("RETENTION_CUT"), "the domain asked for no more than fits");
    broker.crash_and_restart();
    let kept = replay(&broker, Start::Oldest, Until::Now);
    assert!(kept.len() > 500, "only {} messages are kept", kept.len());
    assert_eq!(kept, numbers(COUNT + 2 - kept.len() as u64..=COUNT + 1));
    assert_eq!(last_values(&broker), [(COUNT + 1).to_string(), "quiet 1".into()]);
}

#[test]
fn retention_that_gives_way_below_what_was_asked_for_raises_an_alarm() {
    let broker = Setup::with(stream().set("retention.seconds", 3600)).small_journal(BUDGET_BYTES).start();
    let mut writer = Writer::new(broker.config());
    (1..8000).step_by(200).for_each(|first| writer.post_padded(first..=first + 199, 1, 4 << 10));
    broker.wait_for_log("RETENTION_CUT");
}

#[test]
fn retained_messages_do_not_count_against_the_quota() {
    let broker = Broker::with(retained(Domain::priority().queue_messages(10)));
    let (mut writer, mut consumer) = (Writer::new(broker.config()), broker.consumer(QUEUE));
    for first in [1, 11, 21] {
        writer.post(first..=first + 9);
        consumer.consume(first..=first + 9);
    }
    assert_eq!(replay(&broker, Start::Oldest, Until::Now), numbers(1..=30));
}

#[test]
fn messages_go_once_they_are_older_than_the_seconds_and_last_values_stay() {
    let broker = Broker::with(keyed(stream()).set("retention", json!({ "seconds": 1 })));
    Writer::new(broker.config()).quote("BP", 1);
    let_pass(Duration::from_secs(1));
    wait_until("the message to go", || {
        let mut reader = Reader::new(broker.config(), from(Start::Oldest).until(Until::Now));
        matches!(reader.next_change(), Update::Event(_, FeedEvent::End))
    });
    assert_eq!(last_values(&broker), ["BP 1"]);
}

#[test]
fn a_reader_that_is_overtaken_is_told_exactly_what_it_lost_and_one_of_last_values_gets_a_new_snapshot() {
    const COUNT: u64 = 4000;
    let broker = Broker::with(keyed(stream()).set("retention.bytes", 1 << 20));
    let [mut reader, mut screen] = [Start::Oldest, Start::LastValues].map(|it| Reader::new(broker.config(), from(it)));
    assert!(screen.snapshot().0.is_empty());
    let mut writer = Writer::new(broker.config());
    (1..COUNT).step_by(50).for_each(|first| writer.post_padded(first..=first + 49, 2, 16 << 10));

    let (mut next, mut losses) = (1, 0);
    while next <= COUNT {
        match reader.next_change() {
            Update::Message(message) => {
                assert_eq!(text(&message), next.to_string());
                next += 1;
            }
            Update::Event(_, FeedEvent::Lost { first, last }) => {
                assert_eq!(first, next);
                (next, losses) = (last + 1, losses + 1);
            }
            other => panic!("{other:?} came after {next}"),
        }
    }
    assert!(losses > 0);

    let has_newest =
        |update| matches!(update, Update::Message(it) if it.is_snapshot() && text(&it) == COUNT.to_string());
    while !has_newest(screen.next()) {}
}
