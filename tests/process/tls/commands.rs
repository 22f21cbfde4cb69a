//! The commands, with `tls://` as their broker or certificates in their settings.

use std::fs;
use std::net::TcpStream;

use tickspool_tests::{Authority, QUEUE, Report, run, tickspool};

use super::setup;
use crate::assert_mentions;

#[test]
fn with_the_plain_port_off_the_commands_work_over_tls() {
    let mut broker = setup().start();
    let plain = broker.address();
    broker.stop();
    broker.set_flags("--listen", ["off"]);
    broker.start();
    TcpStream::connect(plain).expect_err("nothing should listen there");

    let lines = String::from_iter((0..300).map(|number| format!("{number:1000}\n")));
    broker.command_with_input(&format!("post {QUEUE}"), &lines).success();
    assert_mentions(&broker.command("queue list").success(), &[QUEUE, "300"]);
    assert!(broker.command(&format!("consume {QUEUE} --count 300")).success() == lines);
}

#[test]
fn the_systems_authorities_are_trusted_unless_others_are_named() {
    let broker = setup().start();
    fs::write(broker.path("stranger.pem"), Authority::new("stranger").pem()).unwrap();
    let list = |system_file: &str, flags: &[&str]| {
        let mut command = tickspool();
        command.args(["queue", "list", "--broker", &broker.client_address()]).args(flags).current_dir(broker.path(""));
        Report::of(run(command.env("SSL_CERT_FILE", system_file).env_remove("SSL_CERT_DIR"), b""))
    };
    list("ca.pem", &[]).success();
    assert_mentions(&list("stranger.pem", &[]).cause(), &["unknown authority"]);
    assert_mentions(&list("ca.pem", &["--tls-ca", "stranger.pem"]).cause(), &["unknown authority"]);
    assert_mentions(&list("missing.pem", &[]).cause(), &["trusts no authority", "--tls-ca"]);
}

#[test]
fn check_and_doctor_warn_ahead_of_an_expiry() {
    let setup = setup();
    let ask = |words: [&str; 2]| {
        let mut command = tickspool();
        command.args(words).args([
            "--tls-listen",
            "127.0.0.1:0",
            "--tls-cert",
            "broker.pem",
            "--tls-key",
            "broker.key",
        ]);
        Report::of(run(
            command.args(["--journal-bytes", "128MiB", "--partitions", "1"]).current_dir(setup.path("")),
            b"",
        ))
    };
    for (days, is_due, state) in [
        (-300..40, false, "expires at"),
        (-300..20, true, "expires at"),
        // One that lives for a week is not due for the whole of it.
        (-1..6, false, "expires at"),
        (-300..-1, true, "expired at"),
    ] {
        Authority::trusted().issue_for_days("broker", days).write(&setup.path("broker"));
        let checked = ask(["check", "--strict"]);
        assert_eq!(checked.failure.is_some(), is_due, "{checked:?}");
        let line = checked.text.lines().find(|line| line.contains("CN=broker")).expect("a line for the certificate");
        assert_mentions(line, &[if is_due { "warning" } else { "ok" }, "broker.pem", state]);

        let report = ask(["doctor", "--json"]).json();
        let finding = report["findings"].as_array().unwrap().iter().find(|it| it["check"] == "certificates").unwrap();
        assert_eq!(finding["status"], if is_due { "warn" } else { "ok" });
        assert_mentions(finding["found"].as_str().unwrap(), &["broker.pem", state]);
    }
}
