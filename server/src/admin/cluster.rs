//! `tickspool cluster`: shows the replicas, and adds and removes nodes.

use std::time::{Duration, Instant};

use anyhow::ensure;
use tickspool_client::admin::{AdminClient, Answer, Command, NodeId};
use tickspool_node::text::{Encoding, View, render};

use crate::broker_address::BrokerAddress;
use crate::serve::node_id;
use crate::terminal::print;

const CHANGE_PATIENCE: Duration = Duration::from_secs(10);
const CHANGE_POLL: Duration = Duration::from_millis(100);

/// Show a cluster's replicas, or add or remove a node
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool cluster status --broker 10.0.0.1:30114")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    broker: BrokerAddress,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each partition's leader and replicas, as one node sees them. The status is 1 unless all are healthy
    #[command(after_help = "Example:\n  tickspool cluster status --json")]
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Make a node a member. It votes once it has caught up
    #[command(after_help = "Example:\n  tickspool cluster add 4")]
    Add {
        /// The node's --node-id
        #[arg(value_parser = node_id)]
        node: u16,
    },
    /// Take a node out of the cluster. It may be down
    #[command(after_help = "Example:\n  tickspool cluster remove 2")]
    Remove {
        /// The node's --node-id
        #[arg(value_parser = node_id)]
        node: u16,
    },
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let mut admin = args.broker.connect_admin()?;
    match args.action {
        Action::Status { json } => {
            let answer = admin.run(&Command::ClusterStatus)?;
            print(&render(&answer, View::Usual, if json { Encoding::JsonCompact } else { Encoding::Text }))?;
            ensure!(matches!(answer, Answer::Cluster(status) if status.healthy), "the cluster is not healthy");
            Ok(())
        }
        Action::Add { node } => {
            change(&mut admin, node, true)?;
            print(&format!("node {node} is a member, and votes once it has caught up"))
        }
        Action::Remove { node } => {
            change(&mut admin, node, false)?;
            print(&format!("node {node} is removed, and can be stopped"))
        }
    }
}

fn change(admin: &mut AdminClient, node: u16, is_member: bool) -> anyhow::Result<()> {
    let began = Instant::now();
    while let Answer::Pending { reason } = admin.run(&Command::ChangeMembership { node: NodeId(node), is_member })? {
        ensure!(began.elapsed() < CHANGE_PATIENCE, "{reason}; it is safe to ask again");
        std::thread::sleep(CHANGE_POLL);
    }
    Ok(())
}
