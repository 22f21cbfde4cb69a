//! The commands and the examples, with `ipc:PATH` as their broker.

use std::process::Command;

use tickspool_tests::{Dialect, Domain, QUEUE, Report, Session, Setup, examples, run, tickspool_path};

use super::setup;
use crate::assert_mentions;

const PAGE: &str = include_str!("../../../docs/shared-memory.md");

#[test]
fn the_commands_of_the_page_print_what_it_shows() {
    let broker = Setup::default().over_ipc().start();
    let block = PAGE.split("```console\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let (commands, shown): (Vec<_>, Vec<_>) = block.lines().partition(|line| line.starts_with("$ "));
    assert_eq!(commands[0], "$ tickspool serve --listen-ipc ./broker.sock &");
    let script = Vec::from_iter(commands[1..].iter().map(|line| &line[2..])).join("\n");
    let script = script.replace("tickspool ", &format!("'{}' ", tickspool_path().display()));
    let output =
        run(Command::new("sh").args(["-ec", &script]).current_dir(broker.socket_path().parent().unwrap()), b"");
    assert_eq!(Vec::from_iter(Report::of(output).success().lines()), shown);

    let hello = run(Command::new(&examples()["hello"]).env("BMQ_BROKER_URI", broker.client_address()), b"");
    assert_eq!(Report::of(hello).success(), "received VOD.L 300 @ 101.25\n");
}

#[test]
fn clients_on_both_transports_share_a_queue_and_are_told_apart_in_the_list() {
    let broker = setup(Domain::priority()).start();
    let mut over_tcp = Session::connect(broker.address(), Dialect::Cpp).into_producer(QUEUE);
    let mut over_ipc = broker.consumer(QUEUE);
    over_tcp.post("across");
    over_ipc.consume(["across"]);

    let list = broker.command("client list --json").json();
    let addresses =
        Vec::from_iter(list["clients"].as_array().unwrap().iter().map(|it| it["address"].as_str().unwrap()));
    let count = |prefix: &str| addresses.iter().filter(|address| address.starts_with(prefix)).count();
    assert_eq!([count("127."), count(&format!("ipc:{}.", std::process::id()))], [1, 1], "{addresses:?}");
}

#[test]
fn a_backup_that_is_larger_than_the_ring_is_whole() {
    let broker = setup(Domain::priority()).start();
    let lines = String::from_iter((0..3000).map(|number| format!("{number:1000}\n")));
    broker.command_with_input(&format!("post {QUEUE}"), &lines).success();
    assert_mentions(&broker.command("queue list").success(), &[QUEUE]);
    let backup = crate::backup::backup(&broker);

    let mut restored = setup(Domain::priority()).stopped();
    crate::backup::restore(&backup, &restored.path("data")).success();
    restored.start();
    assert!(restored.command(&format!("consume {QUEUE} --count 3000")).success() == lines);
}

#[test]
fn a_command_names_the_path_at_which_no_broker_listens() {
    let broker = setup(Domain::priority()).stopped();
    for words in ["queue list".to_owned(), format!("post {QUEUE}"), format!("consume {QUEUE}")] {
        assert_mentions(&broker.command(&words).cause(), &[&broker.client_address(), "no socket"]);
    }
}
