//! `tickspool hash-password`, and how a new password is read.

use std::io::IsTerminal;

use anyhow::ensure;

const PASSWORD_BYTES_MAX: usize = 512;

/// Read a password, and print its hash for the configuration file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool hash-password < password.txt")]
pub(crate) struct Args {}

pub(crate) fn run(_: Args) -> anyhow::Result<()> {
    crate::terminal::print(&read_and_hash()?)
}

/// Asks on a terminal, and otherwise takes the first line of standard input.
pub(super) fn read_and_hash() -> anyhow::Result<String> {
    let password = if std::io::stdin().is_terminal() {
        rpassword::prompt_password("Password: ")?
    } else {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut std::io::Read::take(std::io::stdin(), 1 << 16), &mut bytes)?;
        tickspool_core::decode_text(&bytes)?.split(['\r', '\n']).next().unwrap_or_default().to_owned()
    };
    ensure!((1..=PASSWORD_BYTES_MAX).contains(&password.len()), "give a password of 1 to {PASSWORD_BYTES_MAX} bytes");
    // `echo secret > file` on Windows leaves a space that nobody sees.
    if password.trim() != password {
        crate::terminal::warn("the password begins or ends with a space, which counts as part of it");
    }
    Ok(tickspool_node::runtime::hash_password(password.as_bytes())?)
}
