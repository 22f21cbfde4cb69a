//! `tickspool queue redrive`, which returns dead letters to the queues and apps that gave up on them.

use std::process::{Command, Stdio};

use serde_json::{Value as Json, json};
use tickspool_tests::{Broker, Cluster, Domain, Draft, Endpoint, QUEUE, Setup, drain, run, tickspool, wait_until};
use tickspool_wire::Value;

use crate::assert_mentions;

const LETTERS: &str = "bmq://test.dead-letters/q";

fn fragile(domain: Domain) -> Domain {
    domain.set("maxDeliveryAttempts", 1)
}

fn queue_command(broker: &Broker, action: &str, uri: &str) -> Command {
    let mut command = tickspool();
    command.args(["queue", action, uri, "--json", "--broker", &broker.address().to_string()]);
    command
}

/// Returns the report. The command must fail exactly if a letter stays.
fn redrive(broker: &Broker, uri: &str) -> Json {
    let output = run(&mut queue_command(broker, "redrive", uri), b"");
    let report: Json = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(output.status.success(), report["kept"] == json!({}), "{output:?}");
    report
}

fn depth(broker: &Broker, uri: &str) -> Option<u64> {
    let output = run(&mut queue_command(broker, "describe", uri), b"");
    serde_json::from_slice::<Json>(&output.stdout).ok()?["summary"]["stored"]["messages"].as_u64()
}

/// Has an app give up on its next `count` messages.
fn give_up(broker: &Broker, uri: &str, count: usize) {
    let mut consumer = broker.native_consumer(uri);
    for delivery in Vec::from_iter((0..count).map(|_| consumer.receive())) {
        consumer.reject(&delivery);
    }
    consumer.close();
}

/// A message with the labels of a dead letter, as anyone who may write to the dead-letter queue can make one.
fn labelled(payload: impl ToString, origin: &str, app: &str) -> Draft {
    let labels = [("tickspool.origin", origin), ("tickspool.origin.app", app)];
    Draft::new(payload.to_string(), &labels.map(|(name, text)| (name, Value::String(text.as_bytes()))))
}

fn post_letters(letters: &mut Endpoint, numbers: std::ops::Range<u32>) {
    letters.post_all(numbers.map(|number| labelled(number, QUEUE, "__default")));
}

#[test]
fn only_the_app_that_gave_up_gets_the_message_again_as_it_was_posted_and_with_fresh_attempts() {
    let broker = Broker::with(fragile(Domain::fanout(&["a", "b"])));
    let guid = broker.producer(QUEUE).post(Draft::with("poison", "own", 7));
    let mut other = broker.consumer("bmq://test/q?id=b");
    let original = other.receive();
    other.confirm(std::slice::from_ref(&original));
    give_up(&broker, "bmq://test/q?id=a", 1);
    wait_until("the letter", || depth(&broker, LETTERS) == Some(1));

    assert_eq!(redrive(&broker, LETTERS), json!({ "returned": 1, "kept": {} }));
    let mut consumer = broker.native_consumer("bmq://test/q?id=a");
    let again = consumer.receive();
    assert_eq!((again.guid, &again.data, again.stamp.unwrap().attempts), (guid, &original.data, 0));
    other.expect_nothing();
    assert_eq!(depth(&broker, LETTERS), Some(0));
}

#[test]
fn a_letter_that_cannot_go_back_stays_reachable_and_is_counted_with_its_reason() {
    let setup = Setup::with(Domain::priority()).domain("small", Domain::priority().queue_messages(1));
    let setup = setup.domain("old", r#"{"redirect": "test"}"#).domain("news", Domain::broadcast());
    let broker = setup.domain("fan", Domain::fanout(&["a"])).start();
    let (mut letters, mut holder) = (broker.producer(LETTERS), broker.consumer(LETTERS));
    letters.post(labelled("held", QUEUE, "__default"));
    holder.expect(["held"]);
    holder.configure(&[]);
    letters.post("no labels");
    letters.post(labelled("no app", "bmq://fan/q", "gone"));
    let origins = [("fits", "small"), ("full", "small"), ("absent", "absent"), ("alias", "old"), ("broadcast", "news")];
    for (payload, domain) in origins.into_iter().chain([("itself", "test.dead-letters")]) {
        letters.post(labelled(payload, &format!("bmq://{domain}/q"), "__default"));
    }

    let report = redrive(&broker, LETTERS);
    let kept = report["kept"].as_object().unwrap();
    assert!(report["returned"] == 1 && kept.len() == 8 && kept.values().all(|count| count == 1), "{report}");
    let reasons = ["holds them", "no origin", "gone", "quota", "no domain absent", "alias", "broadcast", "already"];
    assert_mentions(&report.to_string(), &reasons);
    holder.close();
    broker.consumer(LETTERS).expect(["held", "no labels", "no app", "full", "absent", "alias", "broadcast", "itself"]);
    broker.consumer("bmq://small/q").expect(["fits"]);
    broker.consumer(QUEUE).expect_nothing();
}

#[test]
fn the_caller_needs_the_admin_right_for_each_origin_and_must_not_name_an_alias() {
    let setup =
        Setup::with(Domain::priority()).domain("secret", Domain::priority()).domain("old", r#"{"redirect": "test"}"#);
    let path = setup.path("config.toml");
    std::fs::write(&path, "[access.anonymous]\nread = ['*']\nwrite = ['*']\nadmin = ['test', 'old']").unwrap();
    let broker = setup.flag("--config", path.display()).start();
    broker
        .producer(LETTERS)
        .post_all([labelled("forged", "bmq://secret/q", "__default"), labelled("true", QUEUE, "__default")]);

    let through_alias = run(&mut queue_command(&broker, "redrive", "bmq://old.dead-letters/q"), b"");
    assert_mentions(&String::from_utf8_lossy(&through_alias.stderr), &["alias", "test.dead-letters"]);
    let report = redrive(&broker, LETTERS);
    assert_eq!(report["returned"], 1);
    assert_mentions(&report["kept"].to_string(), &["admin right", "secret"]);
    broker.consumer("bmq://secret/q").expect_nothing();
}

#[test]
fn a_message_that_fails_again_during_the_redrive_is_returned_only_once() {
    const COUNT: u32 = 20_000;
    let broker = Broker::with(fragile(Domain::priority()));
    post_letters(&mut broker.producer(LETTERS), 0..COUNT);
    let mut consumer = broker.native_consumer(QUEUE);
    let report = std::thread::scope(|scope| {
        let redrive = scope.spawn(|| redrive(&broker, LETTERS));
        for _ in 0..100 {
            let delivery = consumer.receive();
            consumer.reject(&delivery);
        }
        redrive.join().unwrap()
    });
    assert_eq!(report["returned"], COUNT);
    wait_until("the new letters", || depth(&broker, LETTERS) == Some(100));
}

/// Starts a redrive, and calls `strike` once the first letter has reached its origin.
fn interrupt(broker: &Broker, strike: impl FnOnce(&mut std::process::Child)) {
    let mut watcher = broker.consumer(QUEUE);
    let mut child =
        queue_command(broker, "redrive", LETTERS).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    watcher.receive();
    strike(&mut child);
    child.wait().unwrap();
}

/// Finishes the redrive, and checks that the origin has each of `count` letters once, in order.
fn assert_all_return(broker: &Broker, count: u32) {
    assert_eq!(redrive(broker, LETTERS)["kept"], json!({}));
    assert_eq!([LETTERS, QUEUE].map(|uri| depth(broker, uri)), [Some(0), Some(count.into())]);
    assert!(drain(broker, QUEUE) == Vec::from_iter((0..count).map(|number| number.to_string().into_bytes())));
}

#[test]
fn kills_of_the_command_and_of_the_broker_neither_lose_nor_double_a_letter() {
    const COUNT: u32 = 30_000;
    let mut broker = Broker::with(Domain::priority());
    post_letters(&mut broker.producer(LETTERS), 0..COUNT);
    interrupt(&broker, |command| command.kill().unwrap());
    for _ in 0..3 {
        let before = depth(&broker, QUEUE);
        let mut command =
            queue_command(&broker, "redrive", LETTERS).stderr(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
        wait_until("some letters to move", || depth(&broker, QUEUE) > before || before == Some(COUNT.into()));
        broker.crash_and_restart();
        command.wait().unwrap();
    }
    assert_all_return(&broker, COUNT);
}

#[test]
fn the_kill_of_either_leader_neither_loses_nor_doubles_a_letter() {
    const COUNT: u32 = 10_000;
    for partition in [0, 1] {
        let mut cluster = Cluster::start(3, 2, Domain::priority());
        let leader = cluster.leader(partition);
        let survivor = leader % 3 + 1;
        post_letters(&mut cluster[survivor].producer(LETTERS), 0..COUNT);
        interrupt(&cluster[survivor], |_| cluster[leader].signal(libc::SIGKILL));
        cluster[leader].wait_for_end();
        assert_all_return(&cluster[survivor], COUNT);
    }
}
