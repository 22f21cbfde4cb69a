//! `tickspool cluster`: shows the replicas, and adds and removes nodes.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};

use super::session::{self, Session};
use crate::serve::node_id;

const CHANGE_PATIENCE: Duration = Duration::from_secs(10);
const CHANGE_POLL: Duration = Duration::from_millis(100);

/// Show a cluster's replicas, or add or remove a node
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool cluster status --broker 10.0.0.1:30114")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    session: session::Args,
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
        /// Its --node-id
        #[arg(value_parser = node_id)]
        node: u16,
    },
    /// Take a node out of the cluster. It may be down
    #[command(after_help = "Example:\n  tickspool cluster remove 2")]
    Remove {
        /// Its --node-id
        #[arg(value_parser = node_id)]
        node: u16,
    },
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let mut session = args.session.connect()?;
    let text = match args.action {
        Action::Status { json } => return status(&mut session, json),
        Action::Add { node } => {
            change(&mut session, "ADD", node)?;
            format!("node {node} is a member, and votes once it has caught up")
        }
        Action::Remove { node } => {
            change(&mut session, "REMOVE", node)?;
            format!("node {node} is removed, and can be stopped")
        }
    };
    super::print(&text)
}

fn status(session: &mut Session, json: bool) -> anyhow::Result<()> {
    let encoding = if json { "JSON_COMPACT" } else { "TEXT" };
    let answer = session.run(&format!("ENCODING {encoding} CLUSTERS CLUSTER local STATUS"))?;
    super::print(&answer)?;
    // The verdict is taken from the answer that was printed, since a second one could differ from it.
    let is_healthy = match json {
        true => serde_json::from_str::<serde_json::Value>(&answer)?["healthy"] == true,
        false => answer.lines().last() == Some("healthy"),
    };
    ensure!(is_healthy, "the cluster is not healthy");
    Ok(())
}

fn change(session: &mut Session, verb: &str, node: u16) -> anyhow::Result<()> {
    let began = Instant::now();
    loop {
        let answer = session.run(&format!("CLUSTERS CLUSTER local {verb} {node}"))?;
        match answer.strip_prefix("PENDING: ") {
            Some(_) if began.elapsed() < CHANGE_PATIENCE => std::thread::sleep(CHANGE_POLL),
            Some(reason) => bail!("{reason}; it is safe to ask again"),
            None if answer == "SUCCESS" => return Ok(()),
            None => bail!("{answer}"),
        }
    }
}
