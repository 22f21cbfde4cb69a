//! `tickspool domain`: lists domains, and creates, changes, purges or removes one.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tickspool_client::admin::Command;
use tickspool_core::{DOMAIN_FILE_BYTES_MAX, decode_text, parse_domain_file};

use super::flags::{ChangeFlags, Confirmation, Request, domain_name};

/// List domains, or create, change, export, purge or remove one
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool domain apply trading.orders orders.json")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    request: Request,
}

#[derive(clap::Args)]
struct Name {
    /// The domain's name
    #[arg(value_parser = domain_name)]
    domain: String,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the domains, with what each holds
    #[command(after_help = "Example:\n  tickspool domain list --json")]
    List,
    /// Show a domain's settings, its use of its quota and its queues
    #[command(after_help = "Example:\n  tickspool domain describe local.priority")]
    Describe(Name),
    /// Create or change a domain or an alias, in the whole cluster, and print what changes
    #[command(after_help = "Example:\n  tickspool domain apply trading.orders orders.json --dry-run")]
    Apply {
        #[command(flatten)]
        name: Name,
        /// A domain file on this machine, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Print the settings in force, as a file that `apply` takes
    #[command(after_help = "Example:\n  tickspool domain export trading.orders > orders.json")]
    Export(Name),
    /// Apply the file that the answering node has for a domain in its --domains folder
    #[command(after_help = "Example:\n  tickspool domain reload trading.orders")]
    Reload {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Drop the messages of every queue in a domain
    #[command(after_help = "Example:\n  tickspool domain purge trading.orders --yes")]
    Purge {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Remove an alias, or a domain with its queues and their messages. No file that a node still has brings it back
    #[command(after_help = "Example:\n  tickspool domain remove trading.orders")]
    Remove {
        #[command(flatten)]
        name: Name,
        /// After a removal, tell the answering node that the domain's file is deleted, so that it takes a new file at its first use
        #[arg(long)]
        finalize: bool,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    args.request.run(&match args.action {
        Action::List => Command::ListDomains,
        Action::Describe(Name { domain }) => Command::DescribeDomain { domain },
        Action::Apply { name: Name { domain }, file, change } => {
            let file = read_file(&file).with_context(|| format!("cannot use the domain file {file:?}"))?;
            Command::ApplyDomain { domain, file, consent: change.consent() }
        }
        Action::Export(Name { domain }) => Command::ExportDomain { domain },
        Action::Reload { name: Name { domain }, change } => Command::ReloadDomain { domain, consent: change.consent() },
        Action::Purge { name: Name { domain }, confirmation } => {
            confirmation.ask(&format!("Drop every message of every queue in {domain}?"))?;
            Command::PurgeDomain { domain }
        }
        Action::Remove { name: Name { domain }, finalize: true, .. } => Command::FinalizeRemoval { domain },
        Action::Remove { name: Name { domain }, confirmation, .. } => {
            confirmation.ask(&format!("Remove {domain}, with any queues and messages that are its own?"))?;
            Command::RemoveDomain { domain }
        }
    })
}

/// Reads and checks a domain file. The broker checks it too, but only an error from here can name the file's path.
fn read_file(path: &Path) -> anyhow::Result<String> {
    let input: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    input.take(DOMAIN_FILE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes)?;
    parse_domain_file(&bytes)?;
    Ok(decode_text(&bytes)?)
}
