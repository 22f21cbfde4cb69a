//! `tickspool consume` with the flags for feeds, and `post` to a stored broadcast queue.

use std::io::BufRead;

use serde_json::{Value, json};

use crate::harness::{Broker, Ended, Process, QUEUE, folder, numbered, until};

const FEED: &str = "bmq://local.feed/quotes";

/// Posts `SYMBOL PRICE` for each quote, with both as properties too.
fn post_quotes(broker: &Broker, quotes: &[(&str, u32)]) {
    let line = |(sym, px): &_| json!({ "payload": format!("{sym} {px}"), "properties": { "sym": sym, "px": px } });
    broker
        .command(&["post", FEED, "--json"])
        .feed(String::from_iter(quotes.iter().map(|it| format!("{}\n", line(it)))))
        .success();
}

fn consume(broker: &Broker, flags: &[&str]) -> Ended {
    broker.command(&[&["consume", FEED], flags].concat()).end()
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_kind_of_start_and_end_prints_its_part_of_the_feed() {
    let broker = Broker::start();
    [("BP", 1), ("VOD", 2), ("BP", 3)].into_iter().for_each(|quote| post_quotes(&broker, &[quote]));
    let all = json_lines(&consume(&broker, &["--from", "start", "--until", "now", "--json"]).success());
    let [time, epoch] = ["arrival", "epoch"].map(|key| all[1][key].as_str().unwrap());
    let cases: [(&[&str], &str); 8] = [
        (&["--from", "start", "--until", "now"], "BP 1\nVOD 2\nBP 3\n"),
        (&["--from", "2", "--until", "2"], "VOD 2\n"),
        (&["--from", time, "--until", "now"], "VOD 2\nBP 3\n"),
        (&["--from", "10m", "--until", time], "BP 1\nVOD 2\n"),
        (&["--after", &format!("{epoch}:2"), "--until", "now"], "BP 3\n"),
        (&["--from", "start", "--count", "2", "--raw"], "BP 1VOD 2"),
        (&["--from", "last-values", "--until", "now", "--subscription", "px > 2"], "BP 3\n"),
        (&["--from", "last-values", "--conflate", "--count", "1", "--subscription", "sym == \"VOD\""], "VOD 2\n"),
    ];
    for (flags, expected) in cases {
        let ended = consume(&broker, flags);
        assert_eq!((ended.code, ended.output.as_str(), ended.errors.as_str()), (Some(0), expected, ""), "{flags:?}");
    }
    let folder = folder();
    let path = folder.path().join("quotes.txt");
    consume(&broker, &["--from", "2", "--until", "now", "--output", path.to_str().unwrap()]).success();
    assert_eq!(std::fs::read_to_string(path).unwrap(), "VOD 2\nBP 3\n");
}

#[test]
fn json_shows_a_snapshot_and_a_key_that_leaves_and_plain_output_has_only_what_matches() {
    let broker = Broker::start();
    post_quotes(&broker, &[("BP", 150), ("VOD", 50)]);
    let flags = ["consume", FEED, "--from", "last-values", "--until", "4", "--subscription", "px > 100"];
    let mut commands = [broker.command(&[&flags[..], &["--json"]].concat()), broker.command(&flags)];
    let mut outputs = commands.each_mut().map(|command| command.output().lines().map(Result::unwrap));
    let firsts = outputs.each_mut().map(|lines| lines.next().unwrap());
    assert_eq!(firsts, [r#"{"event":"snapshot-begin"}"#, "BP 150"]);
    post_quotes(&broker, &[("BP", 90), ("VOD", 110)]);

    let [json, plain] = outputs.map(|lines| Vec::from_iter(lines).join("\n"));
    let summary = |line: &Value| json!(["event", "sequence", "snapshot", "left"].map(|key| &line[key]));
    let expected =
        json!([[null, 1, true, null], ["snapshot-end", 2, null, null], [null, 3, null, true], [null, 4, null, null]]);
    assert_eq!(Value::from_iter(json_lines(&json).iter().map(summary)), expected);
    assert_eq!(plain, "VOD 110");
    let [json, plain] = commands.map(Process::end);
    assert_eq!((json.code, json.errors.as_str(), plain.code), (Some(0), "", Some(0)));
    assert!(plain.errors.contains("left the subscription") && plain.errors.contains("BP 90"), "{plain:?}");
}

#[test]
fn last_values_can_be_piped_into_another_queue() {
    let broker = Broker::start();
    post_quotes(&broker, &[("BP", 1), ("BP", 2)]);
    let lines = consume(&broker, &["--from", "last-values", "--until", "now", "--json"]).success();
    broker.command(&["post", QUEUE, "--json"]).feed(lines).success();
    assert_eq!(broker.drain_text(), ["BP 2"]);
}

#[test]
fn a_replay_that_loses_messages_says_which_and_fails() {
    let broker = Broker::start();
    broker.post(FEED, &numbered(3000, 10_000));
    let mut replay = broker.command(&["consume", FEED, "--from", "start", "--until", "now", "--json"]);
    let mut lines = replay.output().lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert_eq!(lines.next().unwrap()["sequence"], 1);
    broker.command(&["queue", "purge", FEED, "--yes"]).end().success();
    let rest = Vec::from_iter(lines);
    let first = rest.len() + 1;
    assert_eq!(rest.last(), Some(&json!({ "event": "lost", "first": first, "last": 3000 })));
    let ended = replay.end();
    ended.assert_failure(&format!("lost messages {first} to 3000"));
    ended.assert_failure("not complete");
}

#[test]
fn a_replay_and_a_named_producer_go_on_after_a_crash_with_no_gap_and_no_repeat() {
    let broker = Broker::start();
    let post =
        |broker: &Broker, input: &str| broker.command(&["post", FEED, "--producer", "tape"]).feed(input).success();
    let folder = folder();
    let path = folder.path().join("tape.txt");
    let printed = || std::fs::read_to_string(&path).unwrap_or_default();
    let reader =
        broker.command(&["consume", FEED, "--from", "start", "--until", "3", "--output", path.to_str().unwrap()]);
    post(&broker, "a\n");
    until("the first line", || (printed() == "a\n").then_some(()));
    let broker = broker.crash();
    post(&broker, "a\nb\nc\n");
    reader.end().success();
    assert_eq!(printed(), "a\nb\nc\n");
}

#[test]
fn flags_that_make_no_sense_are_refused_with_the_reason() {
    let broker = Broker::start();
    let cases = [
        ("--from 2026-03-02T09:30:00", "ambiguous"),
        ("--from start --until 2026-03-02", "ambiguous"),
        ("--from 09:30", "ambiguous"),
        ("--from noon", "give start, last-values"),
        ("--from 0", "count from 1"),
        ("--from 8123456789:5", "--after"),
        ("--after 5", "an epoch and a sequence number"),
        ("--after 1:5 --from start", "cannot be used with"),
        ("--from 9 --until 3", "--until 3 is before --from 9"),
        ("--from 1m --until 2m", "--until is before --from"),
        ("--until now", "without --from"),
        ("--until 2020-01-01T00:00Z", "without --from"),
        ("--from last-values --until 5m", "in the past"),
        ("--from start --priority 1", "cannot be used with"),
        ("--from start --max-unconfirmed 5", "cannot be used with"),
        ("--from start --exactly-once --output never.txt", "cannot be used with"),
        ("--conflate --exactly-once --output never.txt", "cannot be used with"),
    ];
    for (flags, cause) in cases {
        consume(&broker, &Vec::from_iter(flags.split(' '))).assert_failure(cause);
    }
    broker.command(&["consume", QUEUE, "--from", "start"]).end().assert_failure("retention");
}
