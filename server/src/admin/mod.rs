//! The commands that ask a running broker, over the protocol's admin session. The broker writes the tables.

pub(crate) mod cluster;
pub(crate) mod domain;
pub(crate) mod password;
mod peek;
pub(crate) mod queue;
pub(crate) mod raw;
mod session;
pub(crate) mod top;

use std::io::{IsTerminal, Write};

use anyhow::{bail, ensure};

/// The flags of a command that prints an answer.
#[derive(clap::Args)]
#[group(skip)]
struct Asking {
    #[command(flatten)]
    session: session::Args,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

impl Asking {
    fn print(&self, command: &str) -> anyhow::Result<()> {
        let command = if self.json { format!("ENCODING JSON_PRETTY {command}") } else { command.to_owned() };
        print(&self.session.connect()?.run(&command)?)
    }
}

/// The flag of a command that destroys messages.
#[derive(clap::Args)]
#[group(skip)]
struct Consent {
    /// Do not ask first. It asks only on a terminal
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    fn ask(&self, question: &str) -> anyhow::Result<()> {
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

/// A name goes into a command as one word, so it must be one.
fn domain_name(text: &str) -> anyhow::Result<String> {
    let name = text.trim_start_matches("bmq://").trim_end_matches('/');
    if !tickspool_wire::is_valid_domain(name) {
        bail!("a domain's name has letters, digits, `-`, `.` and `_`");
    }
    Ok(name.to_owned())
}

fn print(text: &str) -> anyhow::Result<()> {
    writeln!(std::io::stdout(), "{}", text.trim_end()).or_else(unless_reader_left)
}

/// A reader that has closed its pipe has seen enough, which is no failure.
fn unless_reader_left(error: std::io::Error) -> anyhow::Result<()> {
    if error.kind() == std::io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error.into()) }
}
