//! Snapshots, deletes, and keys that leave a filter.

use std::collections::BTreeMap;

use serde_json::json;
use tickspool_client::{FeedEvent, QueueOptions, Start, Subscription, Until, Update, Value};
use tickspool_tests::{Broker, Domain, QUEUE, Want};
use tickspool_wire::{LEFT_PROPERTY, SNAPSHOT_PROPERTY};

use super::{Reader, Writer, from, keyed, last_values, replay, roomy, stream, text};

/// Last values on disk, with no retention.
fn stored() -> Domain {
    keyed(Domain::priority().set("mode", json!({ "broadcast": {} })))
}

#[test]
fn a_late_joiner_gets_the_newest_of_each_key_and_then_what_is_live() {
    for domain in [keyed(stream()), stored(), keyed(Domain::broadcast()), keyed(Domain::priority())] {
        let broker = Broker::with(domain);
        let mut writer = Writer::new(broker.config());
        for (symbol, price) in [("BP", 1), ("VOD", 2), ("BP", 3), ("AZN", 4)] {
            writer.quote(symbol, price);
        }
        writer.delete("AZN");
        let mut reader = Reader::new(broker.config(), from(Start::LastValues));
        assert_eq!(reader.snapshot(), (vec!["BP 3".into(), "VOD 2".into()], 5));

        writer.quote("VOD", 5);
        writer.delete("BP");
        let live = [reader.message(), reader.message()].map(|it| (text(&it), it.is_snapshot(), it.is_delete()));
        assert_eq!(live, [("VOD 5".into(), false, false), ("BP".into(), false, true)]);
        assert_eq!(last_values(&broker), ["VOD 5"]);
    }
}

#[test]
fn last_values_outlast_their_confirms_a_kill_and_a_stop() {
    let mut broker = Broker::with(keyed(Domain::priority()));
    let mut writer = Writer::new(broker.config());
    [("BP", 1), ("VOD", 2), ("BP", 3)].into_iter().for_each(|(symbol, price)| writer.quote(symbol, price));
    writer.delete("VOD");
    broker.consumer(QUEUE).consume(["BP 1", "VOD 2", "BP 3", "VOD"]);
    for end_broker in [Broker::kill, Broker::stop] {
        end_broker(&mut broker);
        broker.start();
        assert_eq!(last_values(&broker), ["BP 3"]);
    }
}

#[test]
fn a_snapshot_that_is_read_slowly_is_still_as_of_one_message() {
    const KEYS: u64 = 3000;
    let broker = roomy(keyed(stream())).start();
    let mut writer = Writer::new(broker.config());
    // The snapshot is far larger than the sockets hold, and than this reader lets wait.
    writer.post_padded(1..=KEYS, KEYS, 10_000);
    let mut reader = Reader::new(broker.config().broadcast_bytes_max(1 << 20), from(Start::LastValues));
    writer.post_padded(KEYS + 1..=2 * KEYS, KEYS, 0);
    (0..50).for_each(|_| reader.client.flush().unwrap());

    let (values, as_of) = reader.snapshot();
    let mut expected = Vec::from_iter((as_of - KEYS + 1..=as_of).map(|number| number.to_string()));
    expected.sort();
    assert!(values == expected, "{} values as of {as_of}", values.len());
    reader.expect(as_of + 1..=2 * KEYS);
}

#[test]
fn the_filter_sees_only_the_newest_value_and_a_key_that_leaves_it_is_told_once() {
    let broker = Broker::with(keyed(stream()));
    let mut writer = Writer::new(broker.config());
    [("BP", 150), ("BP", 50), ("VOD", 200), ("AZN", 300)].into_iter().for_each(|(sym, px)| writer.quote(sym, px));
    let mut reader =
        Reader::new(broker.config(), from(Start::LastValues).subscribe(Subscription::matching("px > 100")));
    assert_eq!(reader.snapshot().0, ["AZN 300", "VOD 200"]);

    [("VOD", 90), ("VOD", 80), ("BP", 60)].into_iter().for_each(|(symbol, price)| writer.quote(symbol, price));
    // A delete has no price, and goes only to those who have its key.
    ["BP", "AZN"].into_iter().for_each(|symbol| writer.delete(symbol));
    writer.quote("VOD", 110);
    let left = reader.message();
    assert_eq!((text(&left).as_str(), left.has_left_filter()), ("VOD 90", true));
    let deleted = reader.message();
    assert_eq!((text(&deleted).as_str(), deleted.is_delete()), ("AZN", true));
    let back = reader.message();
    assert_eq!((text(&back).as_str(), back.has_left_filter()), ("VOD 110", false));

    writer.quote("BP", 5);
    reader.client.configure(reader.queue, [Subscription::matching("px < 100")]).unwrap();
    assert_eq!(reader.snapshot().0, ["BP 5"]);
}

#[test]
fn a_reader_with_a_price_filter_is_right_again_after_a_restart() {
    let mut broker = Broker::with(keyed(stream()));
    let mut writer = Writer::new(broker.config());
    [("BP", 150), ("VOD", 200)].into_iter().for_each(|(symbol, price)| writer.quote(symbol, price));
    let mut reader =
        Reader::new(broker.config(), from(Start::LastValues).subscribe(Subscription::matching("px > 100")));
    let mut screen = BTreeMap::from_iter(reader.snapshot().0.into_iter().map(|it| (it[..2].to_owned(), it)));
    broker.crash_and_restart();
    [("BP", 50), ("AZN", 300)].into_iter().for_each(|(symbol, price)| writer.quote(symbol, price));
    let mut is_whole = true;
    while !(is_whole && screen.contains_key("AZ")) {
        match reader.next() {
            Update::Message(it) if it.has_left_filter() => drop(screen.remove(&text(&it)[..2])),
            Update::Message(it) => drop(screen.insert(text(&it)[..2].to_owned(), text(&it))),
            Update::Event(_, FeedEvent::SnapshotBegin) => (screen, is_whole) = (BTreeMap::new(), false),
            Update::Event(_, event) => is_whole |= matches!(event, FeedEvent::SnapshotEnd(_)),
        }
    }
    assert_eq!(Vec::from_iter(screen.into_values()), ["AZN 300", "VOD 200"]);
}

#[test]
fn a_stock_listener_gets_marked_last_values_unasked_and_ours_does_not() {
    let broker = Broker::with(keyed(stream()));
    let mut writer = Writer::new(broker.config());
    [("BP", 110), ("VOD", 50), ("BP", 120)].into_iter().for_each(|(symbol, price)| writer.quote(symbol, price));
    let mut stock = broker.subscriber(QUEUE, &[Want::matching("px > 100")]);
    let mut ours = Reader::new(broker.config(), QueueOptions::reader());
    assert_eq!(stock.expect(["BP 120"])[0].property(SNAPSHOT_PROPERTY), Value::Bool(true));

    [("BP", 130), ("BP", 90)].into_iter().for_each(|(symbol, price)| writer.quote(symbol, price));
    let live = stock.expect(["BP 130", "BP 90"]);
    let marks = |index: usize| [SNAPSHOT_PROPERTY, LEFT_PROPERTY].map(|name| live[index].properties().get(name));
    assert_eq!([marks(0), marks(1)], [[None, None], [None, Some(Value::Bool(true))]]);
    assert_eq!(text(&ours.message()), "BP 130");
}

#[test]
fn a_purge_drops_what_is_retained_and_the_last_values_and_tells_their_readers() {
    let mut broker = Broker::with(keyed(stream()));
    let mut writer = Writer::new(broker.config());
    writer.quote("BP", 1);
    let mut reader = Reader::new(broker.config(), from(Start::LastValues));
    assert_eq!(reader.snapshot().0, ["BP 1"]);
    broker.command(&format!("queue purge {QUEUE} --yes")).success();
    assert!(reader.snapshot().0.is_empty());
    writer.quote("VOD", 2);
    assert_eq!(text(&reader.message()), "VOD 2");

    broker.crash_and_restart();
    assert_eq!([last_values(&broker), replay(&broker, Start::Oldest, Until::Now)], [["VOD 2"], ["VOD 2"]]);
}
