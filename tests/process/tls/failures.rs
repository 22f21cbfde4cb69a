//! Each failure of a TLS connection names its cause at both ends.

use tickspool_client::Config;
use tickspool_client::admin::AdminClient;
use tickspool_tests::{Authority, Broker, Identity, QUEUE};

use super::{refusal, setup};
use crate::assert_mentions;

/// The admin client makes its connections in another way than the drivers do, so both are tried.
#[track_caller]
fn assert_clients_name(config: Config, cause: &str) {
    let Err(error) = AdminClient::connect(&config) else { panic!("the admin client should fail") };
    assert_mentions(&error.to_string(), &[cause]);
    assert_mentions(&refusal(config), &[cause]);
}

fn presenting(broker: &Broker, identity: &Identity) -> Config {
    let (certificate, key) = identity.write(&broker.path("client"));
    broker.config().tls_certificate(certificate, key)
}

#[test]
fn a_brokers_certificate_that_is_expired_misnamed_or_from_a_stranger_is_refused() {
    let (mut broker, trusted) = (setup().stopped(), Authority::trusted());
    let host = broker.tls_address().ip();
    for (identity, cause) in [
        (trusted.issue_for_days(host, -9..-1), "has expired"),
        (trusted.issue_for_days(host, 1..9), "not valid yet"),
        (trusted.issue("elsewhere.example"), "wrong name"),
        (Authority::new("stranger").issue(host), "unknown authority"),
        (Authority::new("trusted authority").issue(host), "unknown authority"),
    ] {
        identity.write(&broker.path("broker"));
        broker.start();
        assert_clients_name(broker.config(), cause);
        assert_mentions(&broker.wait_for_log("TLS_HANDSHAKE_FAILED"), &["our certificate", cause]);
        broker.kill();
    }
}

#[test]
fn a_clients_certificate_that_is_expired_or_from_a_stranger_is_refused() {
    let broker = setup().start();
    for (identity, cause) in [
        (Authority::trusted().issue_for_days("trader", -9..-1), "has expired"),
        (Authority::new("stranger").issue("trader"), "unknown authority"),
    ] {
        assert_clients_name(presenting(&broker, &identity), cause);
        assert_mentions(&broker.wait_for_log(cause), &["TLS_HANDSHAKE_FAILED", "its certificate"]);
    }
}

#[test]
fn a_key_that_does_not_match_is_refused_by_the_end_that_has_it() {
    let mut broker = setup().start();
    let [one, other] = [(); 2].map(|()| Authority::trusted().issue(broker.tls_address().ip()));
    let mixed = Identity { certificate: one.certificate, key: other.key };
    assert_clients_name(presenting(&broker, &mixed), "client.key\": the key does not match");

    broker.kill();
    mixed.write(&broker.path("broker"));
    assert_mentions(&broker.start_refused(), &["broker.key", "does not match", "broker.pem"]);
}

#[test]
fn plain_text_at_the_tls_port_is_named() {
    let broker = setup().start();
    let config = Config::new(broker.tls_address());
    assert_clients_name(config.clone(), "takes only TLS");
    assert_clients_name(config.credentials("trader", "secret"), "takes only TLS");
    broker.wait_for_log("plain text to the TLS port");
    broker.producer(QUEUE).post("undisturbed");
}

#[test]
fn tls_at_the_plain_port_is_named() {
    let broker = setup().start();
    let config = Config::new(format!("tls://{}", broker.address())).tls_ca(broker.path("ca.pem"));
    assert_clients_name(config, "does not speak TLS");
    broker.wait_for_log("it speaks TLS, and this port does not");
}

#[test]
fn a_client_with_tls_files_does_not_connect_in_the_clear() {
    let broker = setup().start();
    assert_clients_name(Config::new(broker.address()).tls_ca(broker.path("ca.pem")), "not encrypted");
}
