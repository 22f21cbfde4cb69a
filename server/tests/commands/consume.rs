//! `tickspool consume`.

use std::fs;
use std::io::{BufRead, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;

use tickspool_client::{Client, QueueOptions};

use crate::harness::{Broker, PATIENCE, Process, QUEUE, folder, numbered, signal, until};

fn next_line(output: &mut impl BufRead) -> String {
    output.lines().next().expect("the output ended").unwrap()
}

#[test]
fn count_confirms_exactly_what_was_printed() {
    let (broker, lines) = (Broker::start(), numbered(5000, 8));
    broker.post(QUEUE, &lines);
    let mut printed = String::new();
    for count in ["0", "1", "2500"] {
        printed += &broker.command(&["consume", QUEUE, "--count", count]).end().success();
    }
    assert!(printed == lines[..2501].join("\n") + "\n");
    let rest = broker.crash().drain();
    assert!(rest.iter().map(|message| message.payload()).eq(lines[2501..].iter().map(String::as_bytes)));
    assert!(rest.iter().all(|message| message.failed_attempts() == Some(0)));
}

#[test]
fn a_closed_pipe_leaves_every_message_in_the_queue() {
    let broker = Broker::start();
    broker.post(QUEUE, &["a", "b"]);
    // Stopped, the broker cannot answer before the pipe is closed.
    broker.signal(libc::SIGSTOP);
    let mut consume = broker.command(&["consume", QUEUE]);
    drop(consume.output());
    broker.signal(libc::SIGCONT);
    consume.end().assert_failure("cannot write to standard output");
    assert_eq!(broker.drain_text(), ["a", "b"]);
}

#[test]
fn what_the_reader_of_a_pipe_never_took_stays_in_the_queue() {
    let broker = Broker::start();
    for flags in [&[][..], &["--count", "3"]] {
        broker.post(QUEUE, &["a", "b", "c"]);
        let mut consume = broker.command(&[&["consume", QUEUE], flags].concat());
        let mut pipe = consume.output().into_inner();
        until("three lines in the pipe", || (rustix::io::ioctl_fionread(pipe.as_fd()) == Ok(6)).then_some(()));
        pipe.read_exact(&mut [0; 3]).unwrap();
        drop(pipe);
        consume.end().assert_failure("Broken pipe");
        assert_eq!(broker.drain_text(), ["b", "c"]);
    }
}

#[test]
fn a_standard_output_that_is_closed_confirms_nothing() {
    let broker = Broker::start();
    broker.post(QUEUE, &["a"]);
    let consume = Process::start_with(&["consume", QUEUE, "--count", "1", "--broker", &broker.address], |command| {
        // SAFETY: `close` is safe between a fork and an exec, and nothing else there uses the descriptor.
        unsafe { command.pre_exec(|| Ok(_ = libc::close(libc::STDOUT_FILENO))) };
    });
    consume.end().assert_failure("standard output, which is closed");
    assert_eq!(broker.drain_text(), ["a"]);
}

#[test]
fn a_hang_up_counts_no_failed_attempt_and_is_ignored_under_nohup() {
    let (broker, lines) = (Broker::start(), numbered(500, 1000));
    broker.post(QUEUE, &lines);
    let mut consume = broker.command(&["consume", QUEUE]);
    let mut output = consume.output();
    output.fill_buf().unwrap();
    for number in [libc::SIGUSR1, libc::SIGHUP, libc::SIGHUP] {
        signal(consume.id(), number);
    }
    consume.end().success();
    let rest = broker.drain();
    assert!(!rest.is_empty() && rest.iter().all(|message| message.failed_attempts() == Some(0)));

    let mut consume = Process::start_with(&["consume", QUEUE, "--broker", &broker.address], |command| {
        // SAFETY: `signal` is safe between a fork and an exec, and installs no handler here.
        unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGHUP, libc::SIG_IGN))) };
    });
    let mut output = consume.output();
    for line in ["a", "b", "c"] {
        broker.post(QUEUE, &[line]);
        assert_eq!(next_line(&mut output), line);
        signal(consume.id(), libc::SIGHUP);
    }
}

#[test]
fn a_closed_pipe_is_noticed_on_a_quiet_queue() {
    let broker = Broker::start();
    broker.post(QUEUE, &["a"]);
    let mut consume = broker.command(&["consume", QUEUE]);
    assert_eq!(next_line(&mut consume.output()), "a");
    consume.end().assert_failure("Broken pipe");
    assert!(broker.drain().is_empty());
}

#[test]
fn an_interrupt_behind_a_full_pipe_confirms_only_whole_lines() {
    let (broker, lines) = (Broker::start(), numbered(2000, 1000));
    broker.post(QUEUE, &lines);
    let mut consume = broker.command(&["consume", QUEUE]);
    let mut output = consume.output();
    output.fill_buf().unwrap();
    signal(consume.id(), libc::SIGINT);
    consume.end().success();

    let mut printed = String::new();
    output.read_to_string(&mut printed).unwrap();
    let whole = printed.matches('\n').count();
    assert!((1..lines.len()).contains(&whole) && lines.join("\n").starts_with(&printed));
    assert!(broker.drain_text() == lines[whole..]);
}

#[test]
fn an_output_file_is_appended_to_after_its_last_line() {
    let (broker, folder) = (Broker::start(), folder());
    let path = folder.path().join("out.txt");
    fs::write(&path, "old\ntor").unwrap();
    broker.post(QUEUE, &["torn", "new"]);
    let printed =
        broker.command(&["consume", QUEUE, "--count", "2", "--output", path.to_str().unwrap()]).end().success();
    assert_eq!((printed.as_str(), fs::read_to_string(path).unwrap().as_str()), ("", "old\ntor\ntorn\nnew\n"));
    assert!(broker.drain().is_empty());
}

#[test]
fn an_output_that_takes_nothing_confirms_nothing() {
    let (broker, folder) = (Broker::start(), folder());
    broker.post(QUEUE, &["a"]);
    for (path, cause) in [("/dev/full", "No space left"), (folder.path().to_str().unwrap(), "Is a directory")] {
        broker.command(&["consume", QUEUE, "--output", path]).end().assert_failure(cause);
    }
    assert_eq!(broker.drain_text(), ["a"]);
}

#[test]
fn subscriptions_choose_messages_by_their_properties() {
    let broker = Broker::start();
    for (line, property) in [("small", "qty=5"), ("large", "qty=5000"), ("odd", "qty=7")] {
        broker.command(&["post", QUEUE, "--property", property]).feed(line).success();
    }
    broker.command(&["consume", QUEUE, "--subscription", "qty >"]).end().assert_failure("refused");
    let flags = ["consume", QUEUE, "--count", "2", "--subscription", "qty > 1000", "--subscription", "qty == 7"];
    assert_eq!(broker.command(&flags).end().success(), "large\nodd\n");
    assert_eq!(broker.drain_text(), ["small"]);
}

#[test]
fn a_lower_priority_waits_for_the_higher_to_leave() {
    let broker = Broker::start();
    broker.post(QUEUE, &["alone"]);
    let mut standby = broker.command(&["consume", QUEUE, "--priority", "-1", "--count", "2"]);
    let mut output = standby.output();
    assert_eq!(next_line(&mut output), "alone");

    let mut client = Client::connect(&broker.address).unwrap();
    client.open(QUEUE, QueueOptions::reader()).unwrap();
    broker.post(QUEUE, &numbered(10, 1));
    for _ in 0..10 {
        let message = client.receive_timeout(PATIENCE).unwrap().expect("the standby took a message");
        client.confirm(&message).unwrap();
    }
    client.close().unwrap();
    broker.post(QUEUE, &["alone again"]);
    assert_eq!(next_line(&mut output), "alone again");
    standby.end().success();
}

#[test]
fn each_fanout_app_prints_every_message() {
    let broker = Broker::start();
    broker.post("bmq://local.fanout/test", &["1", "2"]);
    for app in ["a", "b", "c"] {
        let uri = format!("bmq://local.fanout/test?id={app}");
        assert_eq!(broker.command(&["consume", &uri, "--count", "2"]).end().success(), "1\n2\n");
    }
}

#[test]
fn it_rides_out_a_restart_and_stops_cleanly_on_an_interrupt() {
    let broker = Broker::start();
    broker.post(QUEUE, &["before"]);
    let mut consume = broker.command(&["consume", QUEUE]);
    let mut output = consume.output();
    assert_eq!(next_line(&mut output), "before");
    let broker = broker.crash();
    broker.post(QUEUE, &["after"]);
    // The first confirm may have been lost in the crash.
    until("the second message", || (next_line(&mut output) == "after").then_some(()));
    signal(consume.id(), libc::SIGINT);
    consume.end().success();
    assert!(broker.drain().is_empty());
}

fn exactly_once(broker: &Broker, uri: &str, path: &Path, flags: &[&str]) -> Process {
    broker.command(&[&["consume", uri, "--exactly-once", "--output", path.to_str().unwrap()], flags].concat())
}

#[test]
fn exactly_once_appends_each_line_once_and_in_order_through_kills() {
    let (mut broker, folder, lines) = (Broker::start(), folder(), numbered(24_000, 40));
    let path = folder.path().join("out.txt");
    fs::write(&path, "older").unwrap();
    let length = || fs::metadata(&path).unwrap().len();
    for (round, lines) in lines.chunks(1000).enumerate() {
        broker.post(QUEUE, lines);
        let (before, consume) = (length(), exactly_once(&broker, QUEUE, &path, &["--max-unconfirmed", "60"]));
        // The file grows as a commit begins, so the kills fall all over that and the next few.
        until("the output to grow", || (length() > before).then_some(()));
        if round % 6 == 5 {
            broker = broker.crash();
        }
        drop(consume);
    }
    for _ in 0..2 {
        exactly_once(&broker, QUEUE, &path, &["--count", "24000"]).end().success();
        assert!(fs::read_to_string(&path).unwrap() == format!("older\n{}\n", lines.join("\n")));
    }
    assert!(broker.crash().drain().is_empty());
}

#[test]
fn exactly_once_refuses_a_state_that_it_cannot_trust_and_changes_nothing() {
    let (broker, folder) = (Broker::start(), folder());
    let [path, state] = ["out.txt", "out.txt.state"].map(|name| folder.path().join(name));
    broker.command(&["consume", QUEUE, "--exactly-once"]).end().assert_failure("--output");
    exactly_once(&broker, QUEUE, "/dev/null".as_ref(), &[]).end().assert_failure("not a regular file");
    let broadcast = exactly_once(&broker, "bmq://local.broadcast/test", &path, &[]);
    broadcast.end().assert_failure("for the exactly-once mode, bmq://local.broadcast/test needs a priority or fanout");

    broker.post(QUEUE, &["a"]);
    let first = exactly_once(&broker, QUEUE, &path, &[]);
    until("the first line", || (fs::read(&path).unwrap() == b"a\n").then_some(()));
    exactly_once(&broker, QUEUE, &path, &[]).end().assert_failure("out.txt\": another process is using it");
    broker.command(&["consume", QUEUE]).end().assert_failure("has an exclusive reader");
    signal(first.id(), libc::SIGINT);
    first.end().success();

    broker.post(QUEUE, &["b"]);
    let refuses = |broker, uri, cause: &str| {
        exactly_once(broker, uri, &path, &[]).end().assert_failure(&format!("out.txt.state\": {cause}"));
    };
    refuses(&broker, "bmq://local.priority/other", "it belongs to bmq://local.priority/test");
    let stranger = Broker::start();
    stranger.post(QUEUE, &["new"]);
    refuses(&stranger, QUEUE, "the broker does not know the last message");
    for (file, cause) in [(&state, "it is damaged"), (&path, "the output")] {
        let whole = fs::read(file).unwrap();
        fs::write(file, &whole[1..]).unwrap();
        refuses(&broker, QUEUE, cause);
        fs::write(file, whole).unwrap();
    }
    exactly_once(&broker, QUEUE, &path, &["--count", "2"]).end().success();
    exactly_once(&stranger, QUEUE, &path, &["--count", "3", "--accept-new-queue"]).end().success();
    assert_eq!(fs::read_to_string(&path).unwrap(), "a\nb\nnew\n");
}
