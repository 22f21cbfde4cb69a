//! The admin command that drops a queue's backlog.

use tickspool_client::QueueOptions;
use tickspool_tests::{Broker, Domain, QUEUE, Setup, Want};

use crate::assert_mentions;

#[test]
fn a_purge_before_any_client_connects_reports_its_count_and_holds_through_a_kill() {
    let mut broker = Broker::with(Domain::priority());
    // The second queue is not on the catalog's partition.
    let names = ["first", "second", "spared"];
    names.iter().for_each(|name| broker.producer(&format!("bmq://test/{name}")).post_all(0..100));
    broker.crash_and_restart();
    for name in &names[..2] {
        assert_eq!(broker.admin(&format!("DOMAINS DOMAIN test QUEUE {name} PURGE *")), "Purged 100 message(s)");
    }
    for _ in 0..2 {
        broker.crash_and_restart();
        for name in &names[..2] {
            broker.producer(&format!("bmq://test/{name}")).post("marker");
            broker.consumer(&format!("bmq://test/{name}")).consume(["marker"]);
        }
    }
    broker.consumer("bmq://test/spared").expect(0..100);
}

#[test]
fn a_purge_for_one_app_spares_the_others_and_leaves_its_consumers_attached() {
    let mut broker = Broker::with(Domain::fanout(&["a", "b"]).queue_messages(6));
    let mut producer = broker.producer(QUEUE);
    producer.post_all(0..5);
    let mut consumer = broker.subscriber("bmq://test/q?id=a", &[Want::all().window(1)]);
    let held = consumer.expect([0]);
    assert_eq!(broker.admin("domains domain test queue q purge a"), "Purged 5 message(s)");
    producer.post(5);
    consumer.confirm(&held);
    consumer.expect([5]);

    broker.crash_and_restart();
    broker.consumer("bmq://test/q?id=a").expect([5]);
    broker.consumer("bmq://test/q?id=b").expect(0..6);
    assert_eq!(broker.admin("DOMAINS DOMAIN test QUEUE q PURGE *"), "Purged 6 message(s)");
    broker.producer(QUEUE).post_all(0..6);
}

#[test]
fn a_purge_that_names_nothing_real_says_so_and_drops_nothing() {
    let broker = Broker::with(Domain::fanout(&["a"]));
    broker.producer(QUEUE).post("kept");
    for (command, answer) in [
        ("other QUEUE q PURGE *", "no domain other"),
        ("test QUEUE other PURGE *", "no queue bmq://test/other"),
        ("test QUEUE q PURGE b", "no app \"b\""),
        ("test QUEUE q?id=a PURGE *", "not the names"),
        ("test QUEUE q PURGE", "unknown command"),
        ("test QUEUE q PURGE * now", "unknown command"),
    ] {
        assert_mentions(&broker.admin(&format!("DOMAINS DOMAIN {command}")), &[answer]);
    }
    broker.consumer("bmq://test/q?id=a").expect(["kept"]);
}

#[test]
fn a_queue_whose_domain_file_is_gone_can_be_purged() {
    let mut broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(0..3);
    std::fs::remove_file(broker.path("domains/test.json")).unwrap();
    broker.crash_and_restart();
    assert_eq!(broker.admin("DOMAINS DOMAIN test QUEUE q PURGE *"), "Purged 3 message(s)");
}

#[test]
fn a_domain_with_several_pages_of_queues_is_listed_purged_and_removed_whole() {
    let broker = Setup::with(Domain::priority()).cores(1).start();
    let mut client = broker.client();
    let uris = (0..300).map(|number| format!("bmq://test/q{number}"));
    let queues = Vec::from_iter(uris.map(|uri| client.open(uri, QueueOptions::writer()).unwrap()));
    let mut fill = || {
        for &queue in &queues {
            client.post(queue, "text").unwrap();
        }
        client.wait_for_acks().unwrap();
    };
    fill();
    assert_eq!(broker.command("queue list").success().matches("bmq://test/q").count(), 300);
    assert_mentions(&broker.command("domain purge test --yes").success(), &["300"]);
    fill();
    client.close().unwrap();
    assert_mentions(&broker.command("domain remove test --yes").success(), &["300"]);
    assert!(!broker.command("queue list").success().contains("bmq://"));
}
