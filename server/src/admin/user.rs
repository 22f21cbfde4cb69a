//! `tickspool user`: lists users, and changes them on every node at once.

use tickspool_client::admin::{Command, Consent, Rights, UserChange};

use super::flags::Request;
use super::password::read_and_hash;

/// List users, or add, change or remove one. A change holds on every node at once, for open connections too
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool user add gateway --write 'orders.*' < password.txt")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    request: Request,
}

#[derive(clap::Args)]
struct Name {
    /// The user's name
    name: String,
}

/// Each flag takes a domain's name, or the start of one and *.
#[derive(clap::Args)]
#[group(id = "rights", multiple = true)]
struct Patterns {
    /// The right to consume. Repeat the flag, or separate patterns with commas
    #[arg(long, value_name = "DOMAIN", value_delimiter = ',')]
    read: Vec<String>,
    /// The right to post
    #[arg(long, value_name = "DOMAIN", value_delimiter = ',')]
    write: Vec<String>,
    /// The right to run admin commands. With '*' it includes managing users and the cluster
    #[arg(long, value_name = "DOMAIN", value_delimiter = ',')]
    admin: Vec<String>,
}

#[derive(clap::Args)]
struct Lockout {
    /// Do it even if no admin is left afterwards
    #[arg(long, short)]
    yes: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the users and their rights
    #[command(after_help = "Example:\n  tickspool user list --json")]
    List,
    /// Add a user. Its password is asked for, or is the first line of standard input
    #[command(
        after_help = "Example:\n  tickspool user add gateway --read orders.fills --write 'orders.*' < password.txt"
    )]
    Add {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        patterns: Patterns,
        /// Give it no password, so that it can log in only with a client certificate
        #[arg(long)]
        no_password: bool,
    },
    /// Remove a user, and end its connections
    #[command(after_help = "Example:\n  tickspool user remove gateway")]
    Remove {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        lockout: Lockout,
    },
    /// Give a user more rights
    #[command(mut_group("rights", |group| group.required(true)), after_help = "Example:\n  tickspool user grant gateway --read 'market.*'")]
    Grant {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        patterns: Patterns,
    },
    /// Take rights from a user, and end the connections that use them
    #[command(mut_group("rights", |group| group.required(true)), after_help = "Example:\n  tickspool user revoke gateway --write 'orders.*'")]
    Revoke {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        patterns: Patterns,
        #[command(flatten)]
        lockout: Lockout,
    },
    /// Set a user's password, read as for `add`, and end the connections that were made with the old one
    #[command(after_help = "Example:\n  tickspool user password gateway < password.txt")]
    Password(Name),
}

impl From<Patterns> for Rights {
    fn from(Patterns { read, write, admin }: Patterns) -> Self {
        Self { read, write, admin }
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let (Name { name }, change, yes) = match args.action {
        Action::List => return args.request.run(&Command::ListUsers),
        Action::Add { name, patterns, no_password } => {
            let password_hash = if no_password { String::new() } else { read_and_hash()? };
            (name, UserChange::Add { password_hash, rights: patterns.into() }, false)
        }
        Action::Remove { name, lockout } => (name, UserChange::Remove, lockout.yes),
        Action::Grant { name, patterns } => (name, UserChange::Grant(patterns.into()), false),
        Action::Revoke { name, patterns, lockout } => (name, UserChange::Revoke(patterns.into()), lockout.yes),
        Action::Password(name) => (name, UserChange::SetPassword { password_hash: read_and_hash()? }, false),
    };
    args.request.run(&Command::ChangeUser {
        user: name,
        change,
        consent: if yes { Consent::Yes } else { Consent::SafeOnly },
    })
}
