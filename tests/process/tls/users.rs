//! Client certificates as users.

use tickspool_client::{Client, Config, QueueOptions};
use tickspool_tests::{Authority, Broker, Domain, PATIENCE, QUEUE, Report, Role};

use super::{refusal, setup};
use crate::assert_mentions;

/// Anonymous clients have no right, and no user has a password.
fn guarded() -> Broker {
    let setup = setup().domain("secret", Domain::priority());
    let access = "[access.users.root]\nadmin = ['*']\n[access.users.writer]\nwrite = ['test']";
    std::fs::write(setup.path("config.toml"), access).unwrap();
    setup.flag("--config", "config.toml").start()
}

fn certified(broker: &Broker, user: &str) -> Config {
    let (certificate, key) = Authority::trusted().issue(user).write(&broker.path(user));
    broker.config().tls_certificate(certificate, key)
}

fn command(broker: &Broker, user: &str, words: &str, input: &str) -> Report {
    let (certificate, key) = Authority::trusted().issue(user).write(&broker.path(user));
    let mut command = tickspool_tests::tickspool();
    command.args(words.split(' ')).args(["--broker", &broker.client_address(), "--tls-ca", "ca.pem"]);
    command.arg("--tls-cert").arg(certificate).arg("--tls-key").arg(key).current_dir(broker.path(""));
    Report::of(tickspool_tests::run(&mut command, input.as_bytes()))
}

#[track_caller]
fn assert_lacks(client: &mut Client, uri: &str, options: QueueOptions, right: &str) {
    assert_mentions(&client.open(uri, options).unwrap_err().to_string(), &[&format!("no {right} right")]);
}

#[test]
fn a_certificate_gives_the_rights_of_its_user_and_no_others_also_after_a_restart() {
    let mut broker = guarded();
    assert_mentions(&broker.refusal(QUEUE, Role::Writer).message, &["no write right"]);
    let mut writer = Client::connect(certified(&broker, "writer")).unwrap();
    assert_lacks(&mut writer, QUEUE, QueueOptions::reader(), "read");
    assert_lacks(&mut writer, "bmq://secret/q", QueueOptions::writer(), "write");
    let queue = writer.open(QUEUE, QueueOptions::writer()).unwrap();
    broker.crash_and_restart();
    writer.send(queue, "allowed").unwrap();

    let peek = format!("queue peek {QUEUE}");
    assert_mentions(&command(&broker, "writer", &peek, "").cause(), &["no admin right"]);
    assert_mentions(&command(&broker, "root", &peek, "").success(), &["allowed"]);
    assert_mentions(&command(&broker, "root", "client list --json", "").success(), &["\"writer\""]);
}

#[test]
fn a_certificate_of_an_unknown_user_is_refused_by_name_even_where_anyone_may_connect() {
    let broker = setup().start();
    let cause = "the user \"nobody\", which does not exist";
    assert_mentions(&refusal(certified(&broker, "nobody")), &[cause]);
    assert_mentions(&command(&broker, "nobody", "queue list", "").cause(), &[cause]);
    assert_mentions(&broker.wait_for_log("AUTHENTICATION_FAILED"), &[cause]);
}

#[test]
fn removing_a_user_ends_the_connection_of_its_certificate_and_keeps_it_out() {
    let broker = guarded();
    command(&broker, "root", "user add trader --no-password --read test", "").success();
    let mut trader = Client::connect(certified(&broker, "trader").reconnect(false)).unwrap();
    trader.open(QUEUE, QueueOptions::reader()).unwrap();
    command(&broker, "root", "user remove trader", "").success();
    trader.receive_timeout(PATIENCE).expect_err("the connection should end");
    assert_mentions(&refusal(certified(&broker, "trader")), &["\"trader\", which does not exist"]);
}

#[test]
fn a_user_without_a_password_cannot_log_in_with_any() {
    let broker = guarded();
    command(&broker, "root", "user add trader --no-password", "").success();
    for (user, password) in [("root", ""), ("root", "root"), ("trader", ""), ("trader", "trader")] {
        assert_mentions(&refusal(broker.config().credentials(user, password)), &["the user or the password is wrong"]);
    }
}

#[test]
fn a_password_counts_before_a_certificate() {
    let broker = guarded();
    command(&broker, "root", "user add reader --read test", "secret").success();
    for user in ["writer", "nobody"] {
        let mut client = Client::connect(certified(&broker, user).credentials("reader", "secret")).unwrap();
        assert_lacks(&mut client, QUEUE, QueueOptions::writer(), "write");
        client.open(QUEUE, QueueOptions::reader()).unwrap();
    }
    assert_mentions(&refusal(certified(&broker, "writer").credentials("reader", "guess")), &["password is wrong"]);
}
