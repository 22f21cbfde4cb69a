//! What is special to shared memory. Other modules repeat their tests over it with `repeat_over_ipc!`.

mod commands;
mod drivers;
mod faulty_clients;
mod interposer;
mod socket;

use tickspool_tests::{Broker, Domain, Setup};

/// One shard, so that all clients share it.
fn setup(domain: Domain) -> Setup {
    Setup::with(domain).small_journal("256MiB").over_ipc()
}

/// Runs a test against a shard that sleeps, and then against one that polls.
fn with_each_wait(setup: impl Fn() -> Setup, test: impl Fn(&Broker)) {
    for flags in [&[][..], &["--poll"]] {
        println!("with the flags {flags:?}");
        test(&setup().try_start(|command| _ = command.args(flags)).unwrap());
    }
}
