//! What is special to clients over TLS. Other modules repeat their tests over it with `repeat_over_tls!`.

mod commands;
mod failures;
mod users;

use tickspool_client::{Client, Config};
use tickspool_tests::{Domain, Setup};

/// A broker that takes client certificates from the trusted authority.
fn setup() -> Setup {
    Setup::with(Domain::priority()).small_journal("48MiB").over_tls().flag("--tls-client-ca", "ca.pem")
}

#[track_caller]
fn refusal(config: Config) -> String {
    Client::connect(config).expect_err("the connection should fail").to_string()
}
