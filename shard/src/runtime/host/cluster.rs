//! The admin commands about the cluster, which the host answers from its partitions' reports.

use std::fmt::Write;

use super::Broker;
use super::member::State;
use crate::message::FromHost;
use crate::partition::{NodeReport, Report, Standing};
use crate::peer::message::NodeId;
use crate::session::ClusterCommand;

impl Broker {
    /// For each partition, the view of the member that knows most.
    pub(super) fn reports(&self) -> impl Iterator<Item = &Report> {
        (0..self.members[0].reports.len()).filter_map(|partition| {
            let views = self.members.iter().map(|member| (member.state == State::Up, &member.reports[partition]));
            views.max_by_key(|&(is_up, report)| (is_up, report.term, report.committed)).map(|(_, report)| report)
        })
    }

    pub(super) fn run_cluster_command(&mut self, command: ClusterCommand) -> String {
        match command {
            ClusterCommand::Status { is_json: true } => {
                serde_json::json!({ "healthy": self.is_healthy(), "partitions": Vec::from_iter(self.reports()) })
                    .to_string()
            }
            ClusterCommand::Status { is_json: false } => self.status_table(),
            ClusterCommand::Change { node, is_member } => self.change_membership(node, is_member),
        }
    }

    fn is_healthy(&self) -> bool {
        let is_well = |node: &NodeReport| {
            node.standing == Standing::Outsider || (node.standing == Standing::Voter && node.last_entry.is_some())
        };
        self.reports().all(|report| report.leader.is_some() && report.nodes.iter().all(is_well))
    }

    fn status_table(&self) -> String {
        let mut text =
            format!("{:<11}{:<7}{:<6}{:<10}{:<7}{}\n", "PARTITION", "TERM", "NODE", "ROLE", "STATE", "LAST ENTRY");
        for (partition, report) in self.reports().enumerate() {
            for &NodeReport { node, standing, last_entry } in &report.nodes {
                let role = match standing {
                    _ if report.leader == Some(node) => "leader",
                    Standing::Voter => "follower",
                    Standing::Learner => "learner",
                    Standing::Leaving => "leaving",
                    Standing::Outsider => "outsider",
                };
                let (state, entry) = last_entry.map_or(("down", "-".to_owned()), |entry| ("up", entry.to_string()));
                let _ = writeln!(text, "{partition:<11}{:<7}{node:<6}{role:<10}{state:<7}{entry}", report.term);
            }
        }
        let verdict = match self.reports().position(|report| report.leader.is_none()) {
            Some(partition) => format!("unavailable: partition {partition} has no leader within this node's reach"),
            None if self.is_healthy() => "healthy".to_owned(),
            None => "degraded: a member is down or catching up".to_owned(),
        };
        text + "\n" + &verdict + "\n"
    }

    /// Asks, and says how things stand. Each partition changes by itself, so the caller repeats it until all have.
    fn change_membership(&mut self, node: NodeId, is_member: bool) -> String {
        if !self.config.has_peers() {
            return "this broker has no peers; start it with --node-id, --peer and --cluster-secret-file".to_owned();
        }
        if !is_member && self.members.iter().all(|member| member.node() == node) {
            return format!("node {node} would not hear the end of its own removal; ask another node");
        }
        if let Some(partition) = self.reports().position(|report| report.leader.is_none()) {
            return format!(
                "PENDING: partition {partition} has no leader, and membership cannot change without a majority"
            );
        }
        let is_done = |report: &Report| match report.standing_of(node) {
            Standing::Voter | Standing::Learner => is_member,
            Standing::Leaving => false,
            Standing::Outsider => !is_member,
        };
        let Some(partition) = self.reports().position(|report| !is_done(report)) else { return "SUCCESS".to_owned() };
        let shards = self.members.iter_mut().flat_map(|member| &mut member.shards);
        shards.for_each(|shard| shard.link.send(FromHost::ChangeMembership { node, is_member }));
        format!(
            "PENDING: partition {partition} has not changed yet; it will not if that leaves it without a live majority"
        )
    }
}
