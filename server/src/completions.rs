//! `tickspool completions`: teaches a shell the commands and their flags.

use std::io::Write;

use clap::CommandFactory;

/// Print a script that makes a shell complete these commands
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tickspool completions bash > ~/.local/share/bash-completion/completions/tickspool
  tickspool completions fish > ~/.config/fish/completions/tickspool.fish")]
pub(crate) struct Args {
    /// The shell to write it for
    shell: clap_complete::Shell,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Command::command(), "tickspool", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
