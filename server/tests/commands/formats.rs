//! `--json` and `--raw`, in `post` and `consume`.

use serde_json::{Value as Json, json};
use tickspool_client::Value;

use crate::harness::{Broker, QUEUE, folder};

#[test]
fn json_carries_every_type_of_property_and_any_payload_in_and_out() {
    let broker = Broker::start();
    let properties = json!({
        "bool": true, "char": {"char": -1}, "short": {"short": 2}, "int32": {"int32": 3}, "int64": i64::MIN,
        "string": "é\n", "latin": {"string_base64": "6Q=="}, "binary": {"base64": "AP8="},
    });
    let lines = [json!({"payload": {"base64": "/wo="}, "properties": properties}), json!({"payload": "two\r\nlines"})];
    let post = |text: &str| broker.command(&["post", QUEUE, "--json", "--property", "bool=false"]).feed(text).success();
    post(&format!("\u{feff}{}\r\n \r\n{}", lines[0], lines[1]));

    let printed = broker.command(&["consume", QUEUE, "--json", "--count", "2"]).end().success();
    let read: Vec<Json> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((&read[0]["payload"], &read[0]["properties"]), (&lines[0]["payload"], &properties));
    assert_eq!((&read[1]["properties"], &read[1]["sequence"]), (&json!({"bool": false}), &json!(2)));

    post(&printed);
    let messages = broker.drain();
    assert_eq!(Vec::from_iter(messages.iter().map(|it| it.payload())), [&b"\xff\n"[..], b"two\r\nlines"]);
    let expected = [Value::Short(2), Value::String(b"\xe9"), Value::Binary(b"\0\xff")];
    assert_eq!(["short", "latin", "binary"].map(|name| messages[0].properties().get(name).unwrap()), expected);
}

#[test]
fn a_faulty_line_of_json_fails_alone_and_says_why() {
    let broker = Broker::start();
    let faults = [
        (r#"{"payload": "a""#, "not one whole JSON object"),
        (r#"{"price": 1}"#, "no `payload`"),
        (r#"{"payload": {"price": 1}}"#, "must be a string"),
        (r#"{"payload": ""}"#, "is empty"),
        (r#"{"payload": {"base64": "?"}}"#, "base64"),
        (r#"{"payload": "a", "propertes": {}}"#, "propertes"),
        (r#"{"payload": "a", "properties": {"px": 1e-40}}"#, "up to 28 digits"),
        (r#"{"payload": "a", "properties": {"n": {"char": 300}}}"#, "not of type char"),
    ];
    let input = String::from_iter(faults.map(|(line, _)| format!("{line}\n")))
        + r#"{"payload": "good", "properties": {"n": 3.0, "m": {"int32": 3.0}}}"#;
    let ended = broker.command(&["post", QUEUE, "--json"]).feed(input);
    ended.assert_failure("8 of 9 lines failed");
    for ((number, (_, cause)), report) in (1..).zip(faults).zip(ended.errors.lines()) {
        assert!(report.contains(&format!("line {number} not posted")) && report.contains(cause), "{report}");
    }
    assert_eq!(broker.drain_text(), ["good"]);
}

#[test]
fn raw_bytes_come_out_as_they_went_in() {
    let (broker, folder) = (Broker::start(), folder());
    let long = Vec::from_iter((0..1 << 20).map(|index: u32| (index % 251) as u8));
    let inputs = [&b"\xff\xfea\0\r\n\n"[..], b"\n", &long];
    for (name, flags) in [("plain", &[][..]), ("once", &["--exactly-once"])] {
        for input in inputs {
            broker.command(&["post", QUEUE, "--raw"]).feed(input).success();
        }
        let path = folder.path().join(name);
        std::fs::write(&path, "start").unwrap();
        let consume = ["consume", QUEUE, "--raw", "--count", "3", "--output", path.to_str().unwrap()];
        broker.command(&[&consume, flags].concat()).end().success();
        assert!(std::fs::read(path).unwrap() == [b"start".to_vec(), inputs.concat()].concat());
    }
    broker.command(&["post", QUEUE, "--raw"]).feed("").assert_failure("empty");
    broker.command(&["post", QUEUE, "--raw"]).feed(vec![0; 65 << 20]).assert_failure("64 MiB");
    assert!(broker.drain().is_empty());
}
