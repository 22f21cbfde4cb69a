//! The commands and the metrics of a running broker.

use serde_json::json;
use tickspool_client::{QueueOptions, Start, Subscription};
use tickspool_tests::{Data, QUEUE, Report, Setup, run, tickspool};

use super::{feed, last_values, post, replay, setup, texts};
use crate::backup::large;
use crate::{assert_mentions, golden};

fn squeezed(text: String) -> String {
    Vec::from_iter(text.split(' ').filter(|word| !word.is_empty())).join(" ")
}

#[test]
fn the_commands_and_the_metrics_show_what_is_retained_and_how_far_a_reader_lags() {
    let broker = setup(feed()).start();
    post(&broker, 1..=7);
    broker.producer(QUEUE).post("keyless");
    let (mut client, paused) = (broker.client(), Subscription::all().max_unconfirmed_messages(0));
    client.open(QUEUE, QueueOptions::reader().start(Start::Sequence(4)).subscribe(paused)).unwrap();

    let show = |words: &str| squeezed(broker.command(words).success());
    let words = |words: &str| squeezed(broker.admin(words));
    let described = show(&format!("queue describe {QUEUE}"));
    assert_mentions(&described, &["STATE LAG SUBSCRIPTION", " full 5", "1 messages were posted without"]);
    let domain = show("domain describe test");
    let settings =
        ["\nretention {bytes: null, seconds: null}", "\nkey sym", "\nkeeps_last_values true", "\norders_by_key false"];
    assert_mentions(&domain, &settings);
    assert_mentions(&domain, &["test holds 3 of", "3 of those are last values", "it retains 8 messages"]);
    for text in [described, domain, show("queue list"), words("DOMAINS DOMAIN test QUEUE q INTERNALS")] {
        let row = text.split_once("FEED RETAINED BYTES FIRST SINCE KEYS VALUE BYTES LAG\n").unwrap().1.lines().next();
        let cells = Vec::from_iter(row.unwrap().split(' '));
        assert_eq!([0, 1, 4, 6, 9].map(|index| cells[index]), [QUEUE, "8", "1", "3", "5"], "{text}");
        assert!(cells[5].ends_with('Z'), "{text}");
    }
    assert_mentions(&show("domain list"), &["RETAINED KEYS", "test broadcast quorum 1 0 0 B 8 3"]);

    let page = broker.metrics();
    let names = ["messages", "retained_messages", "retained_oldest_sequence", "last_value_keys", "reader_lag_messages"];
    assert_eq!(names.map(|name| page.sum(&format!("tickspool_queue_{name}"))), [0.0, 8.0, 1.0, 3.0, 5.0]);
    assert_eq!(page.sum("tickspool_queue_keyless_messages_total"), 1.0);
    assert!(page.sum("tickspool_queue_retained_bytes") > page.sum("tickspool_queue_last_value_bytes"));
    assert!(page.sum("tickspool_queue_retained_oldest_timestamp_seconds") > 1e9);
    broker.wait_for_log("KEY_MISSING");

    let peek = run(tickspool().args(["queue", "peek", QUEUE, "--broker", &broker.address().to_string()]), b"");
    assert!(peek.status.success());
    assert_mentions(&String::from_utf8_lossy(&peek.stderr), &["8 retained", "--from start", "3 last value"]);
}

#[test]
fn no_command_takes_a_feed_for_empty() {
    let broker = setup(feed()).start();
    post(&broker, 1..=5);
    assert_mentions(&broker.command(&format!("queue delete {QUEUE} --yes")).cause(), &["holds 5 message(s)"]);
    assert_mentions(&broker.admin("CLUSTERS CLUSTER local FORCE_GC_QUEUES"), &["Collected 0"]);
    assert_mentions(&broker.apply("test", feed().set("lastValue", false)).cause(), &["last values", "drops 3 now"]);
    assert_mentions(&broker.apply("test", feed().set("retention.bytes", 1)).cause(), &["retained", "drops 5 now"]);
    assert_eq!(replay(&broker, "start"), texts(1..=5));

    assert_mentions(&broker.command(&format!("queue purge {QUEUE} --yes")).success(), &["Purged 5"]);
    assert!(replay(&broker, "start").is_empty() && last_values(&broker).is_empty());
    post(&broker, 6..=7);
    assert_mentions(&broker.command("domain remove test --yes").success(), &["Purged 2"]);
}

#[test]
fn a_journal_that_is_full_of_retained_messages_raises_only_the_alarm_for_a_retention_that_is_cut() {
    let broker = setup(feed().set("retention.seconds", 3600)).start();
    let mut producer = broker.producer(QUEUE);
    (0..300).for_each(|number| _ = producer.post(large(number)));
    assert_mentions(&broker.wait_for_log("RETENTION_CUT"), &[QUEUE]);
    let page = broker.metrics();
    let names = ["journal_live_bytes", "queue_oldest_message_age_seconds", "queue_nack_messages_total"];
    assert_eq!(names.map(|name| page.sum(&format!("tickspool_{name}"))), [0.0; 3]);
    assert!(page.sum("tickspool_journal_retained_bytes") > page.sum("tickspool_journal_budget_bytes") / 4.0);
    assert!(!broker.log().contains("STORAGE_FULL"), "{}", broker.log());
}

#[test]
fn check_shows_a_feeds_settings_and_warns_of_a_quota_that_holds_no_last_value() {
    let setup = setup(feed().set("retention", json!({ "seconds": 3600 })).queue_messages(0));
    let report = Report::of(run(tickspool().arg("check").arg(setup.path("domains/test.json")), b"")).text;
    assert_mentions(&report, &["retains up to 1h, key \"sym\", last values", "refuses every message that has its key"]);
}

#[test]
fn a_directory_of_the_first_format_gains_the_built_in_feed() {
    let setup = Setup::default().flag("--journal-bytes", "96MiB");
    let fixture = golden::extract("released-lone-stopped.tar.gz", &setup.path("fixture"));
    Data(fixture.join("node-1")).copy_to(&setup.path("data"));
    let mut broker = setup.start();
    assert_mentions(
        &squeezed(broker.command("domain list").success()),
        &["local.feed broadcast quorum", "\ntest priority"],
    );
    broker.command_with_input("post bmq://local.feed/quotes --property sym=VOD.L", "first\nsecond\n").success();
    broker.crash_and_restart();
    let read = |start| broker.command(&format!("consume bmq://local.feed/quotes --from {start} --until now")).success();
    assert_eq!(["start", "last-values"].map(read), ["first\nsecond\n", "second\n"]);
}
