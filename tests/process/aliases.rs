//! Aliases: no command acts on a domain that it does not name, and no change of a name hides a message.

use tickspool_tests::{Broker, Domain, Role, Setup};

use crate::assert_mentions;

fn redirect(target: &str) -> String {
    format!(r#"{{"redirect": "{target}"}}"#)
}

/// `old` is an alias of `new`, which holds ten messages.
fn with_alias() -> Broker {
    let broker = Setup::default().domain("new", Domain::priority()).domain("old", redirect("new")).start();
    let mut producer = broker.producer("bmq://old/q");
    producer.post_all(0..10);
    producer.close().disconnect();
    broker
}

#[test]
fn removing_an_alias_leaves_its_domain_untouched() {
    let mut broker = with_alias();
    assert_eq!(broker.command("domain remove old").success(), "Removed the alias old; new is untouched\n");
    broker.crash_and_restart();
    assert_mentions(&broker.refusal("bmq://old/q", Role::Reader).message, &["old was removed"]);
    broker.consumer("bmq://new/q").expect(0..10);
}

#[test]
fn a_command_that_drops_messages_refuses_an_alias_and_one_that_reads_follows_it() {
    let broker = with_alias();
    for words in
        ["domain purge old", "queue purge bmq://old/q", "queue delete bmq://old/q", "admin DOMAINS DOMAIN old PURGE"]
    {
        assert_mentions(&broker.command(words).cause(), &["old is an alias of new"]);
    }
    for words in ["domain purge old.dead-letters", "domain remove old.dead-letters"] {
        assert_mentions(&broker.command(words).cause(), &["alias of new.dead-letters"]);
    }
    assert_mentions(&broker.apply("old.dead-letters", Domain::priority()).cause(), &["new.dead-letters", "--yes"]);
    broker.write_domain("new", Domain::priority().set("maxQueues", 5));
    assert_eq!(broker.command("domain reload old").success(), "old is unchanged\n");
    assert_eq!(broker.command("domain describe old --json").json()["settings"]["queues_max"], 0);
    assert_eq!(broker.command("domain export old").json(), serde_json::json!({ "redirect": "new" }));
    assert_eq!(broker.command("domain list --json").json()[0]["aliases"][0], "old");
    assert_eq!(broker.command("queue peek bmq://old/q --json").success().lines().count(), 10);
}

#[test]
fn a_domain_with_queues_never_becomes_an_alias_and_an_alias_moves_only_with_consent() {
    let mut broker = with_alias();
    broker.apply("other", Domain::priority()).success();
    assert_mentions(&broker.apply("new --yes", redirect("other")).cause(), &["has queues"]);
    broker.write_domain("new", redirect("other"));
    broker.write_domain("old", redirect("other"));
    broker.crash_and_restart();
    broker.wait_for_log("new.json is held back");
    broker.wait_for_log("old.json is held back");
    broker.consumer("bmq://old/q").expect(0..10);

    for file in [redirect("other"), Domain::priority().to_string()] {
        assert_mentions(&broker.apply("old", file).cause(), &["no longer reach the messages in new"]);
    }
    broker.apply("old --yes", redirect("other")).success();
    for (name, target, cause) in
        [("third", "old", "redirects again"), ("other", "new", "redirects again"), ("third", "none", "no domain none")]
    {
        assert_mentions(&broker.apply(name, redirect(target)).cause(), &[cause]);
    }
    broker.consumer("bmq://old/q").expect_nothing();
}

#[test]
fn dead_letters_stay_within_reach_after_their_domain_is_removed_and_never_return_to_their_own_queue() {
    let file = Domain::priority().set("maxDeliveryAttempts", 1).set("deadLetterQueue", "bmq://old/q");
    let mut broker = Setup::default().domain("new", file).domain("old", redirect("new")).start();
    let mut producer = broker.producer("bmq://new/q");
    producer.post("poison");
    producer.close().disconnect();
    let mut consumer = broker.native_consumer("bmq://new/q");
    let poison = consumer.receive();
    consumer.reject(&poison);
    assert_eq!(broker.consumer("bmq://old.dead-letters/q").receive().text(), "poison");
    consumer.close().disconnect();
    broker.command("domain remove new").success();
    broker.crash_and_restart();
    broker.consumer("bmq://new.dead-letters/q").expect(["poison"]);
}
