//! The flags that several admin commands share.

use std::io::{IsTerminal, Write};

use anyhow::{bail, ensure};
use tickspool_client::admin::{Answer, Command, Consent};
use tickspool_node::text::{Encoding, View, render};

use crate::broker_address::BrokerAddress;
use crate::terminal::print;

/// The flags of a command that prints an answer.
#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Request {
    #[command(flatten)]
    pub(super) broker: BrokerAddress,
    /// Print JSON
    #[arg(long, global = true)]
    pub(super) json: bool,
}

impl Request {
    pub(super) fn run(&self, command: &Command) -> anyhow::Result<()> {
        self.print(&self.broker.connect_admin()?.run(command)?)
    }

    pub(super) fn print(&self, answer: &Answer) -> anyhow::Result<()> {
        print(&render(answer, View::Usual, if self.json { Encoding::JsonPretty } else { Encoding::Text }))
    }
}

/// The flags of a change to a domain.
#[derive(clap::Args)]
#[group(skip)]
pub(super) struct ChangeFlags {
    /// Make the change even if it can lose messages
    #[arg(long, short)]
    yes: bool,
    /// Change nothing, and say what would happen
    #[arg(long)]
    dry_run: bool,
}

impl ChangeFlags {
    pub(super) fn consent(&self) -> Consent {
        match (self.dry_run, self.yes) {
            (true, _) => Consent::DryRun,
            (_, true) => Consent::Yes,
            _ => Consent::SafeOnly,
        }
    }
}

/// The flag of a command that destroys messages.
#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Confirmation {
    /// Do not ask first. It asks only on a terminal
    #[arg(long, short)]
    pub(super) yes: bool,
}

impl Confirmation {
    pub(super) fn ask(&self, question: &str) -> anyhow::Result<()> {
        if self.yes || !std::io::stdin().is_terminal() {
            return Ok(());
        }
        write!(std::io::stderr(), "{question} This cannot be undone. [y/N] ")?;
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "nothing was changed");
        Ok(())
    }
}

/// Parses a domain's name, which may also be written as `bmq://NAME/`.
pub(super) fn domain_name(text: &str) -> anyhow::Result<String> {
    let name = text.trim_start_matches("bmq://").trim_end_matches('/');
    if !tickspool_wire::is_valid_domain(name) {
        bail!("a domain's name has letters, digits, `-`, `.` and `_`");
    }
    Ok(name.to_owned())
}
