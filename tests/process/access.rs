//! Authentication, and the rights in each domain.

use std::process::Output;

use tickspool_client::{Client, QueueOptions};
use tickspool_tests::{Broker, Domain, QUEUE, Report, Role, Setup, run, tickspool};

use crate::assert_mentions;

fn hash(password: &str) -> String {
    let output = run(tickspool().arg("hash-password"), format!("\u{feff}{password}\r\n").as_bytes());
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn setup(access: &str) -> Setup {
    let setup = Setup::with(Domain::priority()).domain("secret", Domain::priority());
    let path = setup.path("config.toml");
    std::fs::write(&path, access).unwrap();
    setup.domain("test.alias", r#"{"redirect": "secret"}"#).flag("--config", path.display())
}

fn guarded() -> Broker {
    let password = hash("open: sesame");
    let user = |name, rights| format!("[access.users.{name}]\npassword = \"{password}\"\n{rights}\n");
    let users = [
        user("reader", "read = ['test*']"),
        user("writer", "write = ['test*']"),
        user("keeper", "admin = ['test']"),
        user("root", "admin = ['*']\nwrite = ['*']"),
    ];
    setup(&users.concat()).start()
}

fn connect(broker: &Broker, user: &str) -> Client {
    Client::connect(broker.config().credentials(user, "open: sesame")).unwrap()
}

fn command(broker: &Broker, user: &str, arguments: &str) -> Result<String, String> {
    let mut command = tickspool();
    command.args(arguments.split(' ')).args(["--user", user, "--broker", &broker.client_address()]);
    let Output { status, stdout, stderr } = run(command.env("TICKSPOOL_PASSWORD", "open: sesame"), b"line\n");
    if status.success() { Ok(String::from_utf8(stdout).unwrap()) } else { Err(String::from_utf8(stderr).unwrap()) }
}

#[test]
fn a_client_reads_and_writes_only_where_it_has_the_right() {
    let mut broker = guarded();
    assert_mentions(&broker.refusal(QUEUE, Role::Writer).message, &["no write right for test"]);
    assert_mentions(&broker.refusal(QUEUE, Role::Reader).message, &["no read right for test"]);
    let (mut reader, mut writer) = (connect(&broker, "reader"), connect(&broker, "writer"));
    let refusal = |client: &mut Client, uri, options| client.open(uri, options).unwrap_err().to_string();
    assert_mentions(&refusal(&mut reader, QUEUE, QueueOptions::read_write()), &["no write right"]);
    assert_mentions(&refusal(&mut writer, QUEUE, QueueOptions::reader()), &["no read right"]);
    assert_mentions(&refusal(&mut writer, "bmq://secret/q", QueueOptions::writer()), &["for secret"]);
    assert_eq!(command(&broker, "root", "queue list --json").unwrap().trim(), "[]", "a refused open makes no queue");
    assert_mentions(&refusal(&mut reader, "bmq://test.alias/q", QueueOptions::reader()), &["for secret"]);

    let queue = writer.open(QUEUE, QueueOptions::writer()).unwrap();
    reader.open(QUEUE, QueueOptions::reader()).unwrap();
    // Each authenticates again as it reconnects.
    broker.crash_and_restart();
    writer.send(queue, "allowed").unwrap();
    assert_eq!(reader.receive().unwrap().payload(), b"allowed");
}

#[test]
fn only_an_admin_of_a_domain_sees_or_changes_it() {
    let broker = guarded();
    ["bmq://test/q", "bmq://secret/q"]
        .iter()
        .for_each(|uri| drop(command(&broker, "root", &format!("post {uri}")).unwrap()));
    assert_mentions(&broker.admin("DOMAINS DOMAIN test PURGE"), &["no admin right"]);
    for arguments in ["queue list", "queue peek bmq://test/q", "domain purge test", "cluster status"] {
        assert_mentions(&command(&broker, "reader", arguments).unwrap_err(), &["no admin right"]);
    }
    for arguments in ["queue peek bmq://secret/q", "domain reload secret", "cluster remove 1", "admin STAT SHOW"] {
        assert_mentions(&command(&broker, "keeper", arguments).unwrap_err(), &["no admin right"]);
    }
    for list in ["queue list", "domain list"] {
        let seen = command(&broker, "keeper", list).unwrap();
        assert!(seen.contains("test") && !seen.contains("secret"), "{seen}");
    }
    assert_mentions(&command(&broker, "keeper", "queue purge bmq://test/q").unwrap(), &["Purged 1"]);
    assert_mentions(&command(&broker, "root", "queue peek bmq://secret/q").unwrap(), &["line"]);
    assert!(!command(&broker, "root", "admin BROKERCONFIG DUMP").unwrap().contains("argon2"));
}

#[test]
fn a_wrong_password_and_an_unknown_user_get_the_same_refusal_and_no_password_is_logged() {
    let broker = guarded();
    connect(&broker, "reader");
    for (user, password) in [("reader", "open: sesame!"), ("nobody\n", "open: sesame")] {
        let error = Client::connect(broker.config().credentials(user, password)).unwrap_err();
        assert_mentions(&error.to_string(), &["the user or the password is wrong"]);
    }
    assert_mentions(&broker.wait_for_log("nobody"), &["AUTHENTICATION_FAILED", "\"nobody\\n\""]);
    assert!(
        !broker.log().contains("sesame")
            && !format!("{:?}", broker.config().credentials("a", "sesame")).contains("sesame")
    );
}

#[test]
fn anonymous_rights_serve_an_sdk_that_cannot_authenticate() {
    let broker = setup("[access.anonymous]\nread = ['test']\nwrite = ['test']").start();
    broker.producer(QUEUE).post("hello");
    broker.consumer(QUEUE).expect(["hello"]);
    broker.refusal("bmq://secret/q", Role::Reader);
    assert_mentions(&broker.admin("QUEUES LIST"), &["no admin right"]);
}

#[test]
fn access_settings_that_are_unsafe_or_could_never_match_are_refused() {
    for (access, listen, reason) in [
        // The address is refused before it is bound, so nothing listens beyond loopback.
        ("[access.anonymous]\nadmin = ['test']", "0.0.0.0:0", "not loopback"),
        ("[access.users.a]\npassword = 'plain'", "127.0.0.1:0", "hash-password"),
        ("[access.anonymous]\nread = ['*.x']", "127.0.0.1:0", "\"*.x\""),
        ("[access.anonymous]\nraed = ['*']", "127.0.0.1:0", "raed"),
    ] {
        assert_mentions(&setup(access).flag("--listen", listen).try_start(|_| {}).unwrap_err(), &[reason]);
    }
}

#[test]
fn a_listener_beyond_loopback_needs_access_settings_and_the_lines_that_are_printed_will_do() {
    let tls_files = ["--tls-cert", "broker.pem", "--tls-key", "broker.key"];
    for (flag, files) in [("--listen", &[][..]), ("--tls-listen", &tls_files)] {
        let setup = Setup::default().over_tls();
        let config = setup.path("config.toml");
        // Both commands refuse the address before anything is bound, and only `check` is run once it would be taken.
        let attempt = |command: &str| {
            let mut program = tickspool();
            program.args([command, flag, "0.0.0.0:0", "--config"]).arg(&config).current_dir(setup.path(""));
            program.args(files);
            let Output { status, stdout, stderr } = run(&mut program, b"");
            (status.success(), String::from_utf8(if command == "check" { stdout } else { stderr }).unwrap())
        };
        std::fs::write(&config, "").unwrap();
        let (is_taken, verdict) = attempt("check");
        assert!(!is_taken, "{verdict}");
        let (is_served, refusal) = attempt("serve");
        assert!(!is_served && !setup.path("tickspool-data").exists());
        assert_mentions(&refusal, &[&format!("{flag} 0.0.0.0:0 is not loopback")]);

        let lines = &refusal[refusal.find("\n[access").unwrap()..];
        assert_mentions(&verdict, &[lines]);
        std::fs::write(&config, lines).unwrap();
        assert!(attempt("check").0);
    }
}

#[test]
fn an_admin_listener_beyond_loopback_needs_no_access_settings_and_check_says_what_its_metrics_need() {
    let setup = Setup::default();
    // `check` binds nothing.
    let check = |flags: &[&str]| {
        let mut program = tickspool();
        program.args(["check", "--admin-listen", "0.0.0.0:0"]).args(flags).current_dir(setup.path(""));
        Report::of(run(&mut program, b"")).success()
    };
    assert_mentions(&check(&[]), &["warning", "--tls-cert", "--open-metrics"]);
    check(&["--open-metrics", "--strict"]);
}

#[test]
fn data_files_are_private_to_their_owner() {
    use std::os::unix::fs::PermissionsExt;
    let broker = Broker::with(Domain::priority());
    let (mut paths, mut count) = (vec![broker.path("data")], 0);
    while let Some(path) = paths.pop() {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        paths.extend(path.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()));
        count += 1;
    }
    assert!(count > 8);
}

tickspool_tests::repeat_over_ipc!(
    a_client_reads_and_writes_only_where_it_has_the_right,
    only_an_admin_of_a_domain_sees_or_changes_it,
    a_wrong_password_and_an_unknown_user_get_the_same_refusal_and_no_password_is_logged,
    anonymous_rights_serve_an_sdk_that_cannot_authenticate,
);
