//! Replay, from each kind of start to each kind of end.

use std::time::{Duration, SystemTime};

use tickspool_client::{Error, FeedEvent, Post, QueueOptions, Start, Subscription, Until};
use tickspool_tests::{Broker, Domain, PATIENCE, QUEUE};

use super::{Reader, Writer, from, numbers, replay, retained, roomy, stream, text};

/// Posts 1 to 30, ten at a time, and has each of `apps` confirm them. Every replay must then hold, also after a kill
/// and after a stop.
fn replays_what_was_confirmed(domain: Domain, apps: &[&str]) {
    let mut broker = Broker::with(domain);
    let mut writer = Writer::new(broker.config());
    [1..=10, 11..=20, 21..=30].into_iter().for_each(|range| writer.post(range));
    for app in apps {
        broker.consumer(&format!("{QUEUE}{app}")).consume(1..=30);
    }
    let all = Reader::new(broker.config(), from(Start::Oldest)).until(FeedEvent::CaughtUp);
    let (position, arrival) = (all[4].position().unwrap(), |number: usize| all[number - 1].arrival().unwrap());
    let just_after = |number| arrival(number) + Duration::from_nanos(1);

    let starts = [
        (Start::Oldest, 1),
        (Start::Sequence(7), 7),
        (Start::After(position), 6),
        (Start::Time(SystemTime::UNIX_EPOCH), 1),
        (Start::Time(arrival(11)), 11),
        (Start::Time(just_after(10)), 11),
    ];
    let ends = [(Until::Now, 30), (Until::Sequence(15), 15), (Until::Sequence(30), 30), (Until::Time(arrival(20)), 20)];
    for end_broker in [None, Some(Broker::kill as fn(&mut Broker)), Some(Broker::stop)] {
        if let Some(end_broker) = end_broker {
            end_broker(&mut broker);
            broker.start();
        }
        for (start, first) in starts {
            for (until, last) in ends {
                assert_eq!(replay(&broker, start, until), numbers(first..=last), "{start:?} to {until:?}");
            }
        }
        for start in [Start::Sequence(31), Start::Time(just_after(30)), Start::After(all[29].position().unwrap())] {
            assert!(replay(&broker, start, Until::Now).is_empty(), "{start:?}");
        }
        assert_eq!(replay(&broker, Start::Oldest, Until::Time(just_after(30))), numbers(1..=30));
    }
    for app in apps {
        broker.consumer(&format!("{QUEUE}{app}")).expect_nothing();
    }
}

#[test]
fn a_priority_queue_replays_what_was_confirmed() {
    replays_what_was_confirmed(retained(Domain::priority()), &[""]);
}

#[test]
fn a_fanout_queue_replays_what_was_confirmed_to_a_reader_without_an_app() {
    replays_what_was_confirmed(retained(Domain::fanout(&["a", "b"])), &["?id=a", "?id=b"]);
}

#[test]
fn a_broadcast_queue_replays_what_nobody_heard() {
    replays_what_was_confirmed(stream(), &[]);
}

#[test]
fn a_replay_goes_on_live_and_takes_nothing_from_the_consumers() {
    let broker = Broker::with(retained(Domain::priority()));
    let mut writer = Writer::new(broker.config());
    writer.post(1..=5);
    let mut reader = Reader::new(broker.config(), from(Start::Oldest).subscribe(Subscription::all().priority(9)));
    let past = reader.until(FeedEvent::CaughtUp);
    assert_eq!(Vec::from_iter(past.iter().map(text)), numbers(1..=5));
    reader.client.confirm(&past[0]).unwrap();
    writer.post(6..=8);
    reader.expect(6..=8);
    broker.consumer(QUEUE).consume(1..=8);
}

#[test]
fn a_filter_applies_to_the_past_and_an_end_is_reached_even_if_it_does_not_match() {
    let broker = Broker::with(stream());
    let mut writer = Writer::new(broker.config());
    writer.post(1..=25);
    let options = from(Start::Oldest).until(Until::Sequence(40)).subscribe(Subscription::matching("sym == 3"));
    let mut reader = Reader::new(broker.config(), options);
    writer.post(26..=50);
    assert_eq!(Vec::from_iter(reader.until(FeedEvent::End).iter().map(text)), ["3", "13", "23", "33"]);
    assert_eq!(reader.client.receive_timeout(PATIENCE).unwrap_err(), Error::Ended);
}

#[test]
fn a_listener_ends_at_a_sequence_number_or_at_a_time_even_if_nothing_is_posted() {
    for domain in [stream(), Domain::broadcast()] {
        let broker = Broker::with(domain);
        let mut writer = Writer::new(broker.config());
        writer.post(1..=2);
        let mut reader = Reader::new(broker.config(), QueueOptions::reader().until(Until::Sequence(5)));
        writer.post(3..=9);
        assert_eq!(Vec::from_iter(reader.until(FeedEvent::End).iter().map(text)), numbers(3..=5));

        let soon = Until::Time(SystemTime::now() + Duration::from_millis(200));
        assert!(Reader::new(broker.config(), QueueOptions::reader().until(soon)).until(FeedEvent::End).is_empty());
    }
}

#[test]
fn a_program_that_waits_for_acks_in_the_middle_of_a_long_replay_gets_them_and_loses_nothing() {
    const COUNT: u64 = 8000;
    let broker = roomy(stream()).start();
    Writer::new(broker.config()).post_padded(1..=COUNT, 1, 12 << 10);
    let mut reader = Reader::new(broker.config().reconnect(false), from(Start::Oldest));
    let results = reader.client.open("bmq://test/results", QueueOptions::writer()).unwrap();
    for number in 1..=200 {
        reader.expect(number..=number);
        reader.client.send(results, Post::new("a result")).unwrap();
    }
    let received = reader.client.stats(reader.queue).unwrap().total.messages_in;
    assert!(received < COUNT / 2, "{received} messages were let in, of which 200 were taken");
    reader.expect(201..=COUNT);
}
