//! `tickspool hash-password`, and how the other commands are given a user.

use std::io::IsTerminal;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, ensure};

const PASSWORD_VARIABLE: &str = "TICKSPOOL_PASSWORD";
const PASSWORD_BYTES_MAX: usize = 512;

/// Read a password, and print its hash for the configuration file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool hash-password < password.txt")]
pub(crate) struct Args {}

pub(crate) fn run(_: Args) -> anyhow::Result<()> {
    let password = if std::io::stdin().is_terminal() {
        rpassword::prompt_password("Password: ")?
    } else {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut std::io::Read::take(std::io::stdin(), 1 << 16), &mut bytes)?;
        tickspool_core::decode_text(&bytes)?.lines().next().unwrap_or_default().to_owned()
    };
    ensure!((1..=PASSWORD_BYTES_MAX).contains(&password.len()), "give a password of 1 to {PASSWORD_BYTES_MAX} bytes");
    super::print(&tickspool_node::runtime::hash_password(password.as_bytes())?)
}

/// A password is never a flag, since anyone on the machine can read those.
#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Login {
    /// Authenticate as this user, with the password in $TICKSPOOL_PASSWORD
    #[arg(long, value_name = "NAME", global = true)]
    user: Option<String>,
}

impl Login {
    pub(crate) fn credentials(&self) -> anyhow::Result<Option<(&str, Vec<u8>)>> {
        let Some(user) = &self.user else { return Ok(None) };
        let password =
            std::env::var_os(PASSWORD_VARIABLE).with_context(|| format!("--user needs ${PASSWORD_VARIABLE}"))?;
        Ok(Some((user, password.into_vec())))
    }
}
