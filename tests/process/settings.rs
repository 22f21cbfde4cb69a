//! Domains by command and by file, and the consent that a change needs if it can lose messages.

use std::time::Duration;

use tickspool_client::admin::{AdminClient, AdminError, Answer, Command, CommandError, Consent, Risk};
use tickspool_tests::{Broker, Domain, QUEUE, Role, Setup, let_pass};

use crate::assert_mentions;

const AUDIT: &str = "bmq://test/q?id=audit";

fn with_backlog() -> Broker {
    let broker = Broker::with(Domain::fanout(&["risk", "audit"]));
    broker.producer(QUEUE).post_all(0..10);
    broker
}

#[test]
fn a_domain_is_applied_with_no_files_and_what_is_exported_applies_unchanged() {
    let mut broker = Setup::default().without("--domains").start();
    let file = Domain::fanout(&["a", "b"]).set("messageTtl", 600).subscriptions(&[("b", "sym == \"BP.L\"")]);
    assert_eq!(broker.apply("test --dry-run", &file).success(), "This would create test\n");
    assert_mentions(&broker.refusal(QUEUE, Role::Writer).message, &["no domain test", "domain apply"]);
    assert_eq!(broker.apply("test", &file).success(), "Created test\n");
    broker.producer(QUEUE).post("hello");

    broker.crash_and_restart();
    let exported = broker.command("domain export test").success();
    assert_eq!(broker.apply("test", &exported).success(), "test is unchanged\n");
    assert_eq!(
        broker.apply("test", file.set("messageTtl", 900)).success(),
        "Changed test:\n  messageTtl from 600 to 900\n"
    );
    broker.consumer("bmq://test/q?id=a").expect(["hello"]);
    assert_mentions(&broker.apply("test", "{\n\"definition\": 7}").cause(), &["line 2", "definition"]);
    assert_mentions(&broker.apply("test", Domain::priority()).cause(), &["has queues", "mode"]);
}

#[test]
fn a_change_that_can_lose_messages_says_how_many_and_waits_for_consent() {
    let broker = with_backlog();
    let both = || Domain::fanout(&["risk", "audit"]);
    let_pass(Duration::from_millis(2100));
    for (file, mentions) in [
        (Domain::fanout(&["risk", "audti"]), ["the app \"audit\" is removed", "drops 10 now"]),
        (both().set("messageTtl", 1), ["expire sooner", "drops 10 now"]),
        (both().set("messageTtl", 60), ["expire sooner", "drops 0 now"]),
        (both().subscriptions(&[("audit", "qty > 5")]), ["\"audit\" may no longer take", "drops 0 now"]),
        (both().set("durability", "memory"), ["less safe", "drops 0 now"]),
    ] {
        assert_mentions(&broker.apply("test --dry-run --yes", &file).success(), &mentions);
        assert_mentions(&broker.apply("test", &file).cause(), &[mentions[0], mentions[1], "--yes"]);
        broker.write_domain("test", &file);
        assert_mentions(&broker.command("domain reload test").cause(), &mentions);
        assert_mentions(&broker.admin("DOMAINS RECONFIGURE test"), &["error: ", mentions[0]]);
    }
    broker.consumer(AUDIT).expect(0..10);
    assert_mentions(&broker.apply("test --yes", Domain::fanout(&["risk"])).success(), &["Dropped 10 message(s)"]);
    broker.consumer("bmq://test/q?id=risk").expect(0..10);
}

#[test]
fn an_app_whose_name_is_mistyped_across_a_restart_keeps_its_backlog() {
    let mut broker = with_backlog();
    broker.write_domain("test", Domain::fanout(&["risk", "audti"]));
    broker.crash_and_restart();
    assert_mentions(&broker.wait_for_log("DOMAIN_CHANGE_HELD_BACK"), &["\"audit\" is removed", "drops 10", "--yes"]);
    broker.producer(QUEUE).post(10);
    broker.write_domain("test", Domain::fanout(&["risk", "audit"]));
    broker.crash_and_restart();
    broker.consumer(AUDIT).expect(0..11);
}

#[test]
fn a_file_that_was_held_back_does_not_undo_a_later_command() {
    let mut broker = with_backlog();
    broker.write_domain("test", Domain::fanout(&["risk"]));
    broker.crash_and_restart();
    broker.wait_for_log("DOMAIN_CHANGE_HELD_BACK");
    broker.apply("test --yes", Domain::fanout(&["risk"]).set("maxQueues", 7)).success();
    broker.crash_and_restart();
    assert_mentions(&broker.command("domain export test").success(), &["\"maxQueues\": 7"]);
}

#[test]
fn a_dead_letter_queue_in_a_missing_domain_draws_a_warning() {
    let broker = Broker::with(Domain::priority());
    let apply = |uri: &str| broker.apply("new --dry-run", Domain::priority().set("deadLetterQueue", uri)).success();
    assert_mentions(&apply("bmq://tset/q"), &["deadLetterQueue", "no domain tset"]);
    for uri in ["bmq://test/q", "bmq://new/letters", "bmq://new.dead-letters/q"] {
        assert_eq!(apply(uri), "This would create new\n");
    }
}

#[test]
fn a_file_changes_its_domain_at_a_start_only_if_it_was_edited() {
    let mut broker = with_backlog();
    broker.apply("test", Domain::fanout(&["risk", "audit"]).set("maxQueues", 7)).success();
    // Saving it in another layout is no edit.
    let json: serde_json::Value = Domain::fanout(&["risk", "audit"]).to_string().parse().unwrap();
    broker.write_domain("test", format!("\u{feff}{json:#}\r\n"));
    broker.crash_and_restart();
    assert_mentions(&broker.wait_for_log("DOMAIN_FILE_DIFFERS"), &["test.json", "maxQueues from 7 to 0"]);
    assert_mentions(&broker.command("domain export test").success(), &["\"maxQueues\": 7"]);

    broker.write_domain("test", Domain::fanout(&["risk", "audit", "new"]));
    broker.crash_and_restart();
    broker.producer(QUEUE).post("first");
    broker.consumer("bmq://test/q?id=new").expect(["first"]);
}

#[test]
fn a_removed_domain_comes_back_only_by_a_command_or_a_new_file() {
    let mut broker = with_backlog();
    assert_eq!(broker.command("domain remove test").success(), "Purged 10 message(s), and removed test\n");
    broker.command("domain remove test --finalize").success();
    broker.crash_and_restart();
    assert_mentions(&broker.refusal(QUEUE, Role::Writer).message, &["was removed"]);
    assert_eq!(broker.command("domain list --json").json(), serde_json::json!([]));

    assert_eq!(broker.apply("test", Domain::priority()).success(), "Created test\n");
    broker.consumer(QUEUE).close().disconnect();
    broker.command("domain remove test").success();
    std::fs::remove_file(broker.path("domains/test.json")).unwrap();
    broker.command("domain remove test --finalize").success();
    broker.write_domain("test", Domain::priority());
    broker.producer(QUEUE).post("again");
    broker.consumer(QUEUE).expect(["again"]);
}

#[test]
fn a_rust_program_gets_typed_answers_and_errors() {
    let broker = with_backlog();
    let mut admin = AdminClient::connect(&broker.config()).unwrap();
    let file = Domain::fanout(&["risk"]).to_string();
    let refusal = admin.run(&Command::ApplyDomain { domain: "test".into(), file, consent: Consent::SafeOnly });
    let Err(AdminError::Command(CommandError::NeedsConsent(change))) = refusal else { panic!("{refusal:?}") };
    assert_eq!((change.dropped, change.risks), (10, vec![Risk::AppRemoved("audit".into())]));
    let refusal = admin.run(&Command::ExportDomain { domain: "../test".into() });
    assert!(matches!(refusal, Err(AdminError::Command(CommandError::Invalid(_)))), "{refusal:?}");
    let Ok(Answer::Queues(queues)) = admin.run(&Command::ListQueues { domain: None }) else { panic!("no list") };
    assert_eq!((queues[0].uri().as_str(), queues[0].stored.messages), (QUEUE, 10));
}

#[test]
fn what_peek_prints_as_json_can_be_posted_again() {
    let broker = Broker::with(Domain::priority());
    let lines = [
        r#"{"payload":"a","properties":{"id":{"base64":"AP8="},"lot":{"int32":100},"qty":300,"sym":"VOD.L"}}"#,
        r#"{"payload":{"base64":"AP8K"},"properties":{}}"#,
    ];
    broker.command_with_input(&format!("post --json {QUEUE}"), lines.join("\n")).success();
    let peeked = broker.command(&format!("queue peek --json {QUEUE}")).success();
    broker.command_with_input("post --json bmq://test/copy", peeked).success();
    let copies = broker.command("queue peek --json bmq://test/copy").success();
    let contents = |line: &str| {
        line.parse::<serde_json::Value>().map(|it| [it["payload"].clone(), it["properties"].clone()]).unwrap()
    };
    assert_eq!(Vec::from_iter(copies.lines().map(contents)), lines.map(contents));
}
