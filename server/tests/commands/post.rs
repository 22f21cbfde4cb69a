//! `tickspool post`.

use std::io::Write;

use tickspool_client::{Client, QueueOptions, Value};

use crate::harness::{Broker, Ended, PATIENCE, Process, QUEUE, numbered, signal};

/// A running `post` whose first line has been delivered.
fn started(broker: &Broker, flags: &[&str]) -> (Process, std::process::ChildStdin) {
    let mut client = Client::connect(&broker.address).unwrap();
    client.open(QUEUE, QueueOptions::reader()).unwrap();
    let mut post = broker.command(&[&["post", QUEUE], flags].concat());
    let mut input = post.input();
    input.write_all(b"first\n").unwrap();
    let message = client.receive_timeout(PATIENCE).unwrap().expect("the line waited for more input");
    client.confirm(&message).unwrap();
    client.close().unwrap();
    (post, input)
}

#[test]
fn every_line_is_stored_in_order() {
    let (broker, lines) = (Broker::start(), numbered(150_000, 20));
    broker.post(QUEUE, &lines);
    assert!(broker.crash().drain_text() == lines);
}

#[test]
fn text_from_any_editor_gives_the_same_messages() {
    let broker = Broker::start();
    let text = "\u{feff}é 1\r\n\r\n\n  \n𝄞 2";
    let utf16 = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect::<Vec<_>>();
    for input in [text.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        broker.command(&["post", QUEUE]).feed(input).success();
        assert_eq!(broker.drain_text(), ["é 1", "  ", "𝄞 2"]);
    }
    broker.command(&["post", QUEUE]).feed("").success();
    assert!(broker.drain().is_empty());
}

#[test]
fn a_line_leaves_without_waiting_for_the_next() {
    let broker = Broker::start();
    let (post, input) = started(&broker, &[]);
    drop(input);
    post.end().success();
}

#[test]
fn properties_and_compressed_payloads_arrive_intact() {
    let (broker, line) = (Broker::start(), "VOD.L ".repeat(1000));
    for algorithm in ["zlib", "lz4"] {
        let flags = ["post", QUEUE, "--property", "qty=300", "--property", "sym=VOD.L", "--compression", algorithm];
        broker.command(&flags).feed(line.clone()).success();
        let [message] = &broker.drain()[..] else { panic!("there should be one message") };
        assert_eq!(message.payload(), line.as_bytes());
        assert_eq!(message.properties().get("qty"), Some(Value::Int64(300)));
        assert_eq!(message.properties().get("sym"), Some(Value::String(b"VOD.L")));
    }
}

#[test]
fn refused_lines_are_named_by_their_place_in_the_input() {
    let ended = Broker::with_quota(3).command(&["post", QUEUE]).feed("a\n\nb\nc\nd\ne\nf\n\ng\n");
    ended.assert_failure("lines 5-7 refused: the queue is at its quota of 3 messages");
    ended.assert_failure("line 9 refused");
    ended.assert_failure("4 of 7 lines failed");
}

#[test]
fn an_oversized_line_takes_no_other_with_it() {
    let broker = Broker::start();
    let ended = broker.command(&["post", QUEUE]).feed(format!("a\n{}\nb\n", "x".repeat((64 << 20) + 1)));
    ended.assert_failure("line 2 not posted: a message may have 64 MiB at most");
    assert_eq!(broker.drain_text(), ["a", "b"]);
}

#[test]
fn a_restart_of_the_broker_loses_and_repeats_nothing() {
    let broker = Broker::start();
    let (post, mut input) = started(&broker, &[]);
    let lines = numbered(30_000, 20);
    input.write_all((lines[..20_000].join("\n") + "\n").as_bytes()).unwrap();
    let broker = broker.crash();
    input.write_all(lines[20_000..].join("\n").as_bytes()).unwrap();
    drop(input);
    post.end().success();
    assert!(broker.drain_text() == lines);
}

#[test]
fn lines_in_doubt_are_named_when_the_broker_stays_away() {
    let broker = Broker::start();
    let (post, mut input) = started(&broker, &["--reconnect-for", "1s"]);
    drop(broker);
    input.write_all(b"second\nthird\n").unwrap();
    let ended = post.end();
    ended.assert_failure("-3 may or may not be stored");
    ended.assert_failure("nothing after line 3 was posted");
}

#[test]
fn an_interrupt_or_a_hang_up_says_how_far_it_got() {
    let broker = Broker::start();
    for number in [libc::SIGINT, libc::SIGHUP] {
        let (post, _input) = started(&broker, &[]);
        signal(post.id(), number);
        post.end().assert_failure("interrupted; nothing after line 1 was posted");
    }
}

#[test]
fn bad_arguments_are_explained_and_post_nothing() {
    let broker = Broker::start();
    let cases: [(&[&str], &str); 4] = [
        (&["post", "trades"], "bmq://"),
        (&["post", "bmq://no.such.domain/test"], "no.such.domain"),
        (&["post", QUEUE, "--property", "qty"], "NAME=VALUE"),
        (&["post", QUEUE, "--property", "qty=1", "--property", "qty=2"], "nothing was posted"),
    ];
    for (arguments, cause) in cases {
        broker.command(arguments).feed("a\n").assert_failure(cause);
    }
    assert!(broker.drain().is_empty());
}

#[test]
fn a_named_producer_that_runs_again_stores_each_line_once() {
    let (broker, lines) = (Broker::start(), crate::harness::numbered(3000, 8));
    let post = |broker: &Broker, name, lines: &[String]| {
        broker.command(&["post", QUEUE, "--producer", name]).feed(lines.join("\n")).success();
    };
    post(&broker, "feed", &lines[..1000]);
    let broker = broker.crash();
    post(&broker, "feed", &lines);
    post(&broker, "another", &lines[..1]);
    assert!(broker.drain_text() == [&lines[..], &lines[..1]].concat());
    let broadcast = broker.command(&["post", "bmq://local.broadcast/test", "--producer", "feed"]);
    broadcast.feed("x").assert_failure("would store a repeated post twice");
}

fn post_as_feed(broker: &Broker, flags: &[&str], input: impl Into<Vec<u8>>) -> Ended {
    broker.command(&[&["post", QUEUE, "--producer", "feed"], flags].concat()).feed(input)
}

#[test]
fn a_named_producer_refuses_another_input_until_it_is_restarted() {
    let broker = Broker::start();
    post_as_feed(&broker, &[], "a\nb\nc\n").success();
    let others: [(&[&str], &str, &str); 6] = [
        (&[], "w\nx\ny\nz\n", "differs from"),
        (&[], "A\nb\nc\nd\n", "differs from"),
        (&[], "a\nb\ncd\n", "differs from"),
        (&["--property", "qty=1"], "a\nb\nc\nd\n", "differs from"),
        (&[], "a\nb\n", "is shorter than"),
        (&[], "", "is shorter than"),
    ];
    for (flags, input, cause) in others {
        let ended = post_as_feed(&broker, flags, input);
        ended.assert_failure(cause);
        ended.assert_failure("--restart");
    }
    assert_eq!(broker.drain_text(), ["a", "b", "c"]);
    post_as_feed(&broker, &["--restart"], "w\nx\n").success();
    post_as_feed(&broker, &[], "w\nx\ny\n").success();
    assert_eq!(broker.drain_text(), ["w", "x", "y"]);
}

#[test]
fn a_named_producer_knows_its_input_however_that_is_encoded_or_sent() {
    let (broker, long) = (Broker::start(), "é".repeat(2000));
    post_as_feed(&broker, &["--property", "a=1", "--property", "b=2"], format!("a\n\n{long}")).success();
    let text = format!("\u{feff}a\r\n{long}\r\n");
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for input in [text.into_bytes(), utf16] {
        let ended = post_as_feed(&broker, &["--property", "b=2", "--property", "a=1", "--compression", "lz4"], input);
        assert!(ended.errors.contains("passed over 2 lines"), "{ended:?}");
        ended.success();
    }
    assert_eq!(broker.drain_text(), ["a", &long]);
}

#[test]
fn a_named_producer_stops_at_a_refused_line_and_goes_on_from_there() {
    let (broker, lines) = (Broker::with_quota(3), "a\nb\n\nc\nd\ne\n");
    let ended = post_as_feed(&broker, &["--restart"], lines);
    ended.assert_failure("line 5 refused: the queue is at its quota of 3 messages");
    ended.assert_failure("stopped at line 5; run the command again without --restart to go on from there");
    assert_eq!(ended.errors.lines().count(), 2, "{ended:?}");
    assert_eq!(broker.command(&["consume", QUEUE, "--count", "3"]).end().success(), "a\nb\nc\n");
    post_as_feed(&broker, &[], lines).success();
    assert_eq!(broker.drain_text(), ["d", "e"]);
}

#[test]
fn a_named_producer_stops_at_an_invalid_line_so_that_it_can_be_mended() {
    let broker = Broker::start();
    let input = |second: &str| format!("{{\"payload\": \"a\"}}\n{second}\n{{\"payload\": \"c\"}}\n");
    let ended = post_as_feed(&broker, &["--json"], input(r#"{"payload": "b"#));
    ended.assert_failure("line 2 not posted");
    ended.assert_failure("stopped at line 2");
    post_as_feed(&broker, &["--json"], input(r#"{"payload": "b"}"#)).success();
    assert_eq!(broker.drain_text(), ["a", "b", "c"]);
}

#[test]
fn a_last_line_that_was_cut_short_is_posted_whole_by_the_next_run() {
    let broker = Broker::start();
    post_as_feed(&broker, &[], "a\n101").success();
    let ended = post_as_feed(&broker, &[], "a\n101.25\nc\n");
    assert!(ended.errors.contains("line 2 was cut short"), "{ended:?}");
    ended.success();
    post_as_feed(&broker, &[], "a\n101.25\nc\n").success();
    assert_eq!(broker.drain_text(), ["a", "101", "101.25", "c"]);
}
