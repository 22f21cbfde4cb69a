//! The `tickspool` command.

mod admin;
#[cfg(target_env = "gnu")]
mod allocator;
mod backup;
mod backup_contents;
mod broker_address;
mod check;
mod commands;
mod completions;
mod doctor;
mod exact_json;
mod inspect;
mod message_json;
mod moment;
mod restore;
mod salvage;
mod serve;
mod terminal;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

/// A durable message queue broker for low-latency feeds.
#[derive(Parser)]
#[command(version, max_term_width = 110)]
enum Command {
    Serve(serve::Args),
    Post(commands::post::Args),
    Consume(commands::consume::Args),
    Bench(commands::bench::Args),
    Top(admin::top::Args),
    Queue(admin::queue::Args),
    Domain(admin::domain::Args),
    User(admin::user::Args),
    Client(admin::client::Args),
    Cluster(admin::cluster::Args),
    Admin(admin::raw::Args),
    HashPassword(admin::password::Args),
    Backup(backup::Args),
    Restore(restore::Args),
    Inspect(inspect::Args),
    Salvage(salvage::Args),
    Doctor(doctor::Args),
    Check(check::Args),
    Completions(completions::Args),
}

fn main() -> ExitCode {
    #[cfg(target_env = "gnu")]
    allocator::keep_buffers();
    let outcome = match Command::parse() {
        Command::Serve(args) => serve::run(args),
        Command::Post(args) => commands::post::run(args),
        Command::Consume(args) => commands::consume::run(args),
        Command::Bench(args) => commands::bench::run(args),
        Command::Top(args) => admin::top::run(args),
        Command::Queue(args) => admin::queue::run(args),
        Command::Domain(args) => admin::domain::run(args),
        Command::User(args) => admin::user::run(args),
        Command::Client(args) => admin::client::run(args),
        Command::Cluster(args) => admin::cluster::run(args),
        Command::Admin(args) => admin::raw::run(args),
        Command::HashPassword(args) => admin::password::run(args),
        Command::Backup(args) => backup::run(args),
        Command::Restore(args) => restore::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Salvage(args) => salvage::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Check(args) => check::run(args),
        Command::Completions(args) => completions::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Unlike `eprintln!`, this does not panic when standard error is closed.
            let _ = writeln!(std::io::stderr(), "tickspool: {error:#}");
            ExitCode::FAILURE
        }
    }
}
