//! The examples in `docs/feeds.md`: its first commands, and the three programs of `client/examples/market`.

use std::process::Command;

use tickspool_client::{Start, Update};
use tickspool_tests::{Broker, PATIENCE, Setup, examples, run, tickspool_path};

use super::from;

#[track_caller]
fn example(broker: &Broker, name: &str, arguments: &[&str]) -> String {
    let output =
        run(Command::new(&examples()[name]).args(arguments).env("BMQ_BROKER_URI", broker.address().to_string()), b"");
    assert!(output.status.success(), "{name}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_late_joiner_and_a_back_test_reach_the_same_books() {
    let broker = Setup::default().start();
    broker.apply("market", include_str!("../../../client/examples/market/market.json")).success();
    // An earlier session leaves orders behind, and messages that the back-test must not start with.
    example(&broker, "feed_handler", &["0.05"]);

    let mut watcher = broker.client();
    watcher.open("bmq://market/orders", from(Start::Sequence(5002))).unwrap();
    let (opened, joined_late) = std::thread::scope(|scope| {
        let handler = scope.spawn(|| example(&broker, "feed_handler", &["0.7"]));
        let mut orders = 0;
        while orders < 5000 {
            let update = watcher.receive_update_timeout(PATIENCE).unwrap().expect("the session should open");
            orders += u32::from(matches!(update, Update::Message(message) if !message.is_delete()));
        }
        let books = example(&broker, "book_builder", &[]);
        (handler.join().unwrap(), books)
    });
    assert_eq!(joined_late.lines().count(), 500);
    assert_eq!(example(&broker, "back_test", &[opened.trim()]), joined_late);
    assert_eq!(example(&broker, "book_builder", &[]), joined_late);
    let two = example(&broker, "book_builder", &[r#"sym in ("S000", "S001")"#]);
    assert!(two.lines().eq(joined_late.lines().take(2)), "{two}");
}

#[test]
fn the_first_commands_of_the_page_print_what_it_shows() {
    let page = include_str!("../../../docs/feeds.md");
    let (block, _) = page.split_once("```console\n").and_then(|(_, rest)| rest.split_once("```")).unwrap();
    let (commands, shown): (Vec<_>, Vec<_>) = block.lines().partition(|line| line.starts_with("$ "));
    let script = String::from_iter(commands.iter().map(|command| format!("{}\n", &command[2..])));
    let broker = Setup::default().start();
    let mut shell = Command::new("/bin/sh");
    shell.env("PATH", tickspool_path().parent().unwrap());
    let output = run(shell.args(["-ec", &script]).env("BMQ_BROKER_URI", broker.address().to_string()), b"");
    assert!(output.status.success(), "{output:?}");
    assert_eq!(Vec::from_iter(str::from_utf8(&output.stdout).unwrap().lines()), shown);
}
