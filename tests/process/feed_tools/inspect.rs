//! `tickspool inspect`.

use serde_json::{Value as Json, json};
use tickspool_tests::{Domain, QUEUE};

use super::{checkpointed, feed, keyed, post, quote, setup, text};
use crate::assert_mentions;
use crate::salvage::spoil;

#[test]
fn each_message_is_listed_once_with_all_that_it_is_kept_for() {
    let mut broker = setup(keyed(Domain::priority())).start();
    broker.producer(QUEUE).post(quote("old", 1));
    broker.consumer(QUEUE).consume([text("old", 1)]);
    post(&broker, 2..=2);
    broker.reconfigure(keyed(Domain::priority()).set("retention", json!({})));
    post(&broker, 3..=6);
    let mut consumer = broker.consumer(QUEUE);
    let deliveries = consumer.expect(super::texts(2..=6));
    consumer.confirm(&deliveries[1..4]);
    consumer.close();
    broker.stop();

    let data = broker.data();
    let uses = |it: &Json| json!([it["sequence"], it["pending"] != json!([]), it["retained"], it["last_value"]]);
    let (listed, [yes, no]) = (data.dump(&[]), [true, false]);
    let expected = json!([
        [1, no, no, yes],
        [2, yes, no, no],
        [3, no, yes, no],
        [4, no, yes, yes],
        [5, no, yes, yes],
        [6, yes, yes, yes]
    ]);
    assert_eq!(Json::from_iter(listed.iter().map(uses)), expected);
    assert_eq!((&listed[0]["payload"], &listed[2]["payload"]), (&json!("<old #1>"), &json!("<C #3>")));
    let arrival = |index: usize| listed[index]["arrival"].as_str().unwrap();
    assert_eq!(data.dump(&["--since", arrival(3), "--until", arrival(5)]), listed[3..5]);
    assert_eq!(data.dump(&["--guid", listed[0]["guid"].as_str().unwrap()]), listed[..1]);

    let queue = &data.inspect(&["--json"]).json()["partitions"][0]["queues"][0];
    let counts = [&queue["messages"], &queue["retained"]["messages"], &queue["last_values"]["messages"]];
    assert_eq!(counts, [2, 4, 4]);
    assert_mentions(&data.inspect(&[]).success(), &["retained: 4 messages", "the oldest is 3", "last values: 4 keys"]);
    assert_mentions(&data.inspect(&["--list"]).success(), &["\"__default\", retained, last value\n"]);
}

#[test]
fn damage_to_a_retained_message_that_no_start_reads_is_found() {
    let first = setup(feed()).start();
    post(&first, 1..=9);
    let mut broker = checkpointed(&first);
    broker.stop();
    assert_mentions(&broker.data().inspect(&[]).success(), &["nothing pending", "retained: 9 messages"]);
    spoil(&broker.data(), &text("B", 2));
    assert_mentions(&broker.data().inspect(&[]).cause(), &["is damaged"]);
    assert_mentions(&broker.data().inspect(&["--list"]).cause(), &["checksum"]);
}
