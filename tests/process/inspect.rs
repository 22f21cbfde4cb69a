//! `tickspool inspect`.

use serde_json::{Value as Json, json};
use tickspool_tests::{Broker, Data, Domain, Draft, QUEUE, Setup};
use tickspool_wire::Value;

use crate::sample::{self, FEED, ORDERS, READERS, REJECTED, SEQUENCES};
use crate::{assert_mentions, golden};

fn sequences(messages: &[Json]) -> Vec<u64> {
    messages.iter().map(|message| message["sequence"].as_u64().unwrap()).collect()
}

#[test]
fn it_verifies_a_directory_sums_up_each_queue_and_changes_nothing() {
    let folder = Setup::default();
    let data = golden::unpack(&folder.path(""));
    let before = data.files();
    assert_mentions(
        &data.inspect(&[]).success(),
        &["bmq://orders/q: 200 messages", "bmq://feed/q: 270 messages", "pending for \"a\": 150", "no damage found"],
    );
    let inspection = data.inspect(&["--json"]).json();
    let mut queues =
        inspection["partitions"].as_array().unwrap().iter().flat_map(|it| it["queues"].as_array().unwrap());
    let feed = queues.find(|queue| queue["uri"] == FEED).unwrap();
    assert_eq!((&feed["pending"], &feed["next_sequence"]), (&json!({ "a": 150, "b": 240 }), &json!(SEQUENCES.end)));
    assert_eq!(data.inspect(&["--list"]).success().lines().count(), 470);
    assert_eq!(data.files(), before);
}

#[test]
fn a_dump_has_each_stored_message_expanded_with_the_apps_that_want_it() {
    let folder = Setup::default();
    let data = golden::unpack(&folder.path(""));
    for reader in READERS {
        let mut messages = data.dump(&["--queue", reader.queue]);
        let claim =
            |message: &Json| message["pending"].as_array().unwrap().iter().find(|it| it["app"] == reader.app).cloned();
        messages.retain(|message| claim(message).is_some());
        assert_eq!(sequences(&messages), reader.pending());
        for (message, sequence) in messages.iter().zip(reader.pending()) {
            assert_eq!(message["payload"], sample::payload(reader.queue, sequence));
            assert_eq!(message["guid"], sample::guid(reader.queue, sequence).to_string());
            assert_eq!(message["properties"], json!({ "sequence": sequence }));
            assert_eq!(claim(message).unwrap()["attempts"], u8::from((reader.queue, sequence) == (ORDERS, REJECTED)));
        }
    }
}

#[test]
fn messages_are_found_by_guid_and_by_time() {
    let folder = Setup::default();
    let data = golden::unpack(&folder.path(""));
    let found = |sequence| data.dump(&["--guid", &sample::guid(ORDERS, sequence).to_string()]);
    assert_eq!(sequences(&found(101)), [101]);
    assert_eq!(sequences(&found(102)), [0; 0], "it was confirmed");
    // Each of these begins a batch.
    let [since, until] = [101, 116].map(|sequence| found(sequence)[0]["arrival"].as_str().unwrap().to_owned());
    let between = data.dump(&["--queue", ORDERS, "--since", &since, "--until", &until]);
    assert_eq!(sequences(&between), [101, 103, 104, 106, 107, 109, 110, 112, 113, 115]);
}

#[test]
fn any_bytes_in_a_message_are_shown_as_text() {
    let mut broker = Broker::with(Domain::priority());
    let properties = [("raw", Value::Binary(b"\xff\0")), ("text", Value::String(b"a\n\"b\x1b"))];
    broker.producer(QUEUE).post(Draft::new(b"\x1b[2J\n\xfe", &properties));
    broker.kill();
    let text = broker.data().inspect(&["--dump"]).success();
    assert_mentions(&text, &[r#"raw = "\xff\x00""#, r#"text = "a\n\"b\x1b""#, r#"payload: "\x1b[2J\n\xfe""#]);
    assert_eq!(text.lines().count(), 4);
    let message = broker.data().dump(&[]).remove(0);
    assert_eq!(message["properties"], json!({ "raw": { "base64": "/wA=" }, "text": "a\n\"b\u{1b}" }));
    assert_eq!(message["payload"], json!({ "base64": "G1sySgr+" }));
}

#[test]
fn a_listing_leaves_out_a_damaged_batch_goes_on_and_fails() {
    let folder = Setup::default();
    let data = golden::unpack(&folder.path(""));
    data.find(&sample::payload(ORDERS, 1)).iter().for_each(|(file, offset)| data.flip(file, *offset));
    let report = data.inspect(&["--queue", ORDERS]);
    assert!(report.text.starts_with(&format!("{ORDERS} 7 ")), "{}", report.text);
    assert_eq!(report.text.lines().count(), 196);
    assert_mentions(&report.cause(), &["damaged", "offset"]);
}

#[test]
fn the_tools_refuse_a_running_broker_and_what_is_no_data_directory() {
    let mut broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post("hello");
    let (data, other, nowhere) = (broker.data(), Data(broker.path("domains")), Data(broker.path("nowhere")));
    for tool in [Data::inspect, Data::salvage] {
        assert_mentions(&tool(&data, &[]).cause(), &["in use", "stop"]);
        assert_mentions(&tool(&other, &[]).cause(), &["domains", "--data-dir"]);
        assert_mentions(&tool(&nowhere, &[]).cause(), &["nowhere"]);
    }
    assert_eq!((other.names(), nowhere.0.exists()), (vec!["test.json".to_owned()], false));
    broker.consumer(QUEUE).expect(["hello"]);
    broker.stop();
    assert_mentions(&data.inspect(&["--queue", "bmq://test/other"]).cause(), &["no queue", "bmq://test/other"]);
}
