//! `tickspool admin`: sends a command as it is typed.

use super::{Asking, Consent};

/// Send an admin command in BlazingMQ's syntax. HELP lists them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool admin CLUSTERS CLUSTER local STORAGE SUMMARY")]
pub(crate) struct Args {
    /// The command's words
    #[arg(required = true, allow_negative_numbers = true)]
    words: Vec<String>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    asking: Asking,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let command = args.words.join(" ");
    let destroys = |word: &str| ["PURGE", "REMOVE", "DELETE"].iter().any(|verb| word.eq_ignore_ascii_case(verb));
    if command.split_whitespace().any(destroys) {
        args.consent.ask(&format!("Run {command}?"))?;
    }
    args.asking.print(&command)
}
