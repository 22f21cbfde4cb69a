//! `tickspool domain`: lists domains, and reloads, purges or removes one.

use super::{Asking, Consent, domain_name};

/// List domains, or describe, reload, purge or remove one
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool domain reload trading.orders")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    asking: Asking,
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
    /// Read a domain's file again, and apply it to every queue
    #[command(after_help = "Example:\n  tickspool domain reload trading.orders")]
    Reload(Name),
    /// Drop the messages of every queue in a domain
    #[command(after_help = "Example:\n  tickspool domain purge trading.orders --yes")]
    Purge {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        consent: Consent,
    },
    /// Drop a domain's queues and refuse opens. Then delete its file, and run this again with --finalize
    #[command(after_help = "Example:\n  tickspool domain remove trading.orders")]
    Remove {
        #[command(flatten)]
        name: Name,
        /// The second step: forget the domain
        #[arg(long)]
        finalize: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    args.asking.print(&match args.action {
        Action::List => "DOMAINS LIST".to_owned(),
        Action::Describe(Name { domain }) => format!("DOMAINS DOMAIN {domain} INFOS"),
        Action::Reload(Name { domain }) => format!("DOMAINS RECONFIGURE {domain}"),
        Action::Purge { name: Name { domain }, consent } => {
            consent.ask(&format!("Drop every message of every queue in {domain}?"))?;
            format!("DOMAINS DOMAIN {domain} PURGE")
        }
        Action::Remove { name: Name { domain }, finalize: true, .. } => format!("DOMAINS REMOVE {domain} FINALIZE"),
        Action::Remove { name: Name { domain }, consent, .. } => {
            consent.ask(&format!("Remove {domain}, with its queues and their messages?"))?;
            format!("DOMAINS REMOVE {domain}")
        }
    })
}
