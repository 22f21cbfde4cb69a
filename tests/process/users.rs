//! Users by command, and how they go together with `[access]`.

use tickspool_client::{Client, Event, QueueOptions};
use tickspool_tests::{Broker, Domain, QUEUE, Report, Setup, run, tickspool, wait_until};

use crate::assert_mentions;

fn table(users: &[(&str, &str)]) -> String {
    let hash = Report::of(run(tickspool().arg("hash-password"), b"secret")).success();
    users
        .iter()
        .map(|(name, rights)| format!("[access.users.{name}]\npassword = \"{}\"\n{rights}\n", hash.trim()))
        .collect()
}

fn guarded(access: &str) -> Broker {
    let setup = Setup::with(Domain::priority());
    let path = setup.path("config.toml");
    std::fs::write(&path, access).unwrap();
    setup.flag("--config", path.display()).start()
}

fn as_user(broker: &Broker, user: &str, words: &str, input: &str) -> Report {
    let mut command = tickspool();
    command.args(words.split(' ')).args(["--user", user, "--broker", &broker.address().to_string()]);
    Report::of(run(command.env("TICKSPOOL_PASSWORD", "secret"), input.as_bytes()))
}

fn connect(broker: &Broker, user: &str, password: &str) -> Result<Client, String> {
    Client::connect(broker.config().credentials(user, password)).map_err(|error| error.to_string())
}

fn connections(broker: &Broker) -> usize {
    broker.command("client list --json").json()["clients"].as_array().unwrap().len()
}

#[test]
fn a_revoked_right_ends_only_the_connections_that_use_it_and_counts_no_failed_attempt() {
    let broker = Broker::with(Domain::priority().set("maxDeliveryAttempts", 1));
    broker.command_with_input("user add trader --read test --write test", "secret\r\n").success();
    let [mut reader, mut writer] = [(); 2].map(|()| connect(&broker, "trader", "secret").unwrap());
    let queue = writer.open(QUEUE, QueueOptions::writer()).unwrap();
    reader.open(QUEUE, QueueOptions::reader()).unwrap();
    writer.send(queue, "held").unwrap();
    assert_eq!(reader.receive().unwrap().payload(), b"held");

    broker.command("user revoke trader --read test").success();
    writer.send(queue, "later").unwrap();
    assert!(reader.receive().is_err());
    let is_lost =
        |event| matches!(event, Event::QueueLost { error, .. } if error.to_string().contains("no read right"));
    assert!(std::iter::from_fn(|| reader.next_event()).any(is_lost));
    assert_eq!(broker.log().matches("CLIENT_DISCONNECTED").count(), 1);
    broker.consumer(QUEUE).consume(["held", "later"]);

    broker.command("user grant trader --read test*").success();
    writer.open("bmq://test/other", QueueOptions::reader()).unwrap();
    assert_mentions(&broker.command("user revoke trader --read test").cause(), &["comes from test*"]);
    assert_mentions(&broker.command("user list").success(), &["trader", "test*", "anonymous"]);
}

#[test]
fn a_new_password_and_a_removal_end_open_connections_and_outlast_a_restart() {
    let mut broker = Broker::with(Domain::priority());
    broker.command_with_input("user add trader", "first").success();
    assert_mentions(&broker.command_with_input("user add trader", "other").cause(), &["exists already"]);
    assert_mentions(&broker.command_with_input("user add a:b", "other").cause(), &["colon"]);
    let _first = connect(&broker, "trader", "first").unwrap();
    assert_eq!(connections(&broker), 1);
    broker.command_with_input("user password trader", "second\r").success();
    assert_eq!(connections(&broker), 0);
    broker.crash_and_restart();
    assert_mentions(&connect(&broker, "trader", "first").err().unwrap(), &["wrong"]);
    let _second = connect(&broker, "trader", "second").unwrap();
    broker.command("user remove trader").success();
    wait_until("the connection to end", || connections(&broker) == 0);
    assert_mentions(&connect(&broker, "trader", "second").err().unwrap(), &["wrong"]);
}

#[test]
fn a_stale_table_brings_no_user_back_and_an_edited_one_takes_effect() {
    let users = [
        ("root", "admin = ['*']"),
        ("gone", "read = ['*']"),
        ("narrowed", "read = ['*']\nwrite = ['*']"),
        ("dropped", ""),
    ];
    let access = table(&users);
    let mut broker = guarded(&access);
    as_user(&broker, "root", "user remove gone", "").success();
    as_user(&broker, "root", "user revoke narrowed --write *", "").success();
    as_user(&broker, "root", "user add added --read test", "secret").success();
    let edited = access[..access.find("[access.users.dropped]").unwrap()]
        .replace("admin = ['*']", "admin = ['*']\nread = ['test']");
    std::fs::write(broker.path("config.toml"), edited).unwrap();
    broker.crash_and_restart();

    let users = as_user(&broker, "root", "user list --json", "").json()["users"].take();
    assert_eq!(Vec::from_iter(users.as_object().unwrap().keys()), ["added", "narrowed", "root"]);
    assert_eq!(
        (&users["narrowed"]["write"], &users["root"]["read"]),
        (&serde_json::json!([]), &serde_json::json!(["test"]))
    );
    broker.wait_for_log("\"gone\" was removed");
    broker.wait_for_log("\"narrowed\" differs in write");
}

#[test]
fn the_last_admin_is_locked_out_only_with_consent_and_the_table_lets_it_back_in() {
    let mut broker = guarded(&table(&[("root", "admin = ['*']"), ("owner", "admin = ['test']")]));
    for words in ["user remove root", "user revoke root --admin *"] {
        assert_mentions(&as_user(&broker, "root", words, "").cause(), &["last user with the admin right", "--yes"]);
    }
    assert_mentions(&as_user(&broker, "owner", "user grant owner --admin *", "").cause(), &["no admin right for *"]);
    as_user(&broker, "root", "user remove root --yes", "").success();
    assert_mentions(&as_user(&broker, "root", "user list", "").cause(), &["wrong"]);
    std::fs::write(broker.path("config.toml"), table(&[("root", "admin = ['*']")])).unwrap();
    broker.crash_and_restart();
    as_user(&broker, "root", "user list", "").success();
}

#[test]
fn the_admin_of_one_domain_cannot_point_it_at_another() {
    let broker = guarded(&table(&[("owner", "admin = ['test*']")]));
    let apply = |name: &str, file: String| as_user(&broker, "owner", &format!("domain apply {name} -"), &file);
    let letters_to = |uri| Domain::priority().set("deadLetterQueue", uri).to_string();
    assert_mentions(&apply("test", letters_to("bmq://secret/q")).cause(), &["no admin right for secret"]);
    assert_mentions(&apply("test.alias", r#"{"redirect": "secret"}"#.into()).cause(), &["no admin right for secret"]);
    assert_mentions(&apply("secret", letters_to("bmq://test/q")).cause(), &["no admin right for secret"]);
    apply("test", letters_to("bmq://test/dead")).success();
}
