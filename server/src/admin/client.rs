//! `tickspool client`: lists the connections to every node, and ends them.

use tickspool_client::admin::{ClientSelector, Command};

use super::flags::Request;

/// List the clients of every node, or disconnect some
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool client list")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    request: Request,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the connections, with their processes, users and queues
    #[command(after_help = "Example:\n  tickspool client list --json")]
    List,
    /// End connections. Their messages go to other consumers, and count no failed attempt. A client may connect again
    #[command(
        after_help = "Examples:\n  tickspool client disconnect 10.0.0.7:51234\n  tickspool client disconnect risk-engine"
    )]
    Disconnect {
        /// An address from the list, or a process name for all of its connections
        client: String,
    },
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    args.request.run(&match args.action {
        Action::List => Command::ListClients,
        Action::Disconnect { client } => {
            Command::DisconnectClients(client.parse().map_or(ClientSelector::Process(client), ClientSelector::Address))
        }
    })
}
