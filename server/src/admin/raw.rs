//! `tickspool admin`: sends a command as it is typed.

use tickspool_client::admin::{Answer, Command, Consent};
use tickspool_node::text::{self, Encoding, Style};

use super::flags::{Confirmation, Request};
use crate::terminal::print;

/// Send an admin command in BlazingMQ's syntax. HELP lists them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool admin CLUSTERS CLUSTER local STORAGE SUMMARY")]
pub(crate) struct Args {
    /// The command's words
    #[arg(required = true, allow_negative_numbers = true)]
    words: Vec<String>,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    request: Request,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let words = args.words.join(" ");
    let (Style::Words(encoding, view), command) = text::parse(&words, false) else { unreachable!("these are words") };
    let answer = match command? {
        None => Answer::Done,
        Some(mut command) => {
            match &mut command {
                Command::ReloadDomain { consent, .. } if args.confirmation.yes => *consent = Consent::Yes,
                Command::PurgeDomain { .. }
                | Command::PurgeQueue { .. }
                | Command::RemoveDomain { .. }
                | Command::DeleteQueue { .. }
                | Command::ChangeMembership { is_member: false, .. } => {
                    args.confirmation.ask(&format!("Run {words}?"))?
                }
                _ => {}
            }
            args.request.broker.connect_admin()?.run(&command)?
        }
    };
    print(&text::render(&answer, view, if args.request.json { Encoding::JsonPretty } else { encoding }))
}
