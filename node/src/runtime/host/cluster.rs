//! The admin commands about the cluster, which the host answers from its partitions' reports.

use std::collections::BTreeMap;

use super::Broker;
use super::member::State;
use crate::runtime::admin::{ClusterCommand, table};
use tickspool_shard::FromNode;
use tickspool_shard::{Concern, NodeId};
use tickspool_shard::{NodeReport, Report, Standing};

/// Where each partition's leader had come to at the last two checks, the earlier first.
#[derive(Default)]
pub(super) struct Milestones([Vec<Option<u64>>; 2]);

impl Milestones {
    /// Whether a replica has what its leader had a second or two ago. Under load none ever has quite all.
    fn keeps_up(&self, partition: usize, report: &Report, node: &NodeReport) -> bool {
        let earlier = self.0.iter().filter_map(|entries| *entries.get(partition)?);
        let milestone = earlier.chain(leader_entry(report)).min().unwrap_or(0);
        !node.needs_snapshot && node.last_entry.is_some_and(|entry| entry >= milestone)
    }
}

fn leader_entry(report: &Report) -> Option<u64> {
    report.nodes.iter().find(|known| Some(known.node) == report.leader)?.last_entry
}

impl Broker {
    pub(super) fn note_milestones(&mut self) {
        let latest = self.reports().map(leader_entry).collect();
        self.milestones.0[0] = std::mem::replace(&mut self.milestones.0[1], latest);
    }

    /// For each partition, the view of the member that knows most.
    pub(in crate::runtime) fn reports(&self) -> impl Iterator<Item = &Report> {
        (0..self.members[0].reports.len()).filter_map(|partition| {
            let views = self.members.iter().map(|member| (member.state == State::Up, &member.reports[partition]));
            views.max_by_key(|&(is_up, report)| (is_up, report.term, report.committed)).map(|(_, report)| report)
        })
    }

    pub(in crate::runtime) fn run_cluster_command(&mut self, command: ClusterCommand) -> String {
        match command {
            ClusterCommand::Status { is_json: true } => {
                let (problems, partitions) = (self.problems(), Vec::from_iter(self.reports()));
                serde_json::json!({ "healthy": problems.is_empty(), "problems": problems, "partitions": partitions })
                    .to_string()
            }
            ClusterCommand::Status { is_json: false } => self.status_table(),
            ClusterCommand::Change { node, is_member } => self.change_membership(node, is_member),
        }
    }

    /// Whether any one member could be stopped now.
    pub(in crate::runtime) fn is_healthy(&self) -> bool {
        self.problems().is_empty()
    }

    /// What keeps the cluster from being healthy, as a sentence for each member and cause.
    fn problems(&self) -> Vec<String> {
        let mut partitions_by_problem = BTreeMap::<String, Vec<String>>::new();
        for (partition, report) in self.reports().enumerate() {
            let of_leader = report.leader.is_none().then(|| "no leader is within this node's reach".to_owned());
            let of_node =
                |known: &NodeReport| Some(format!("node {} {}", known.node, self.problem(partition, report, known)?));
            for problem in of_leader.into_iter().chain(report.nodes.iter().filter_map(of_node)) {
                partitions_by_problem.entry(problem).or_default().push(partition.to_string());
            }
        }
        let describe = |(problem, partitions): (_, Vec<_>)| format!("{problem} (partition {})", partitions.join(", "));
        partitions_by_problem.into_iter().map(describe).collect()
    }

    fn problem(&self, partition: usize, report: &Report, known: &NodeReport) -> Option<&'static str> {
        let is_own = self.members.iter().all(|member| member.node() == known.node);
        match known.standing {
            // A node that does not vote itself may not know who the members are.
            Standing::Outsider => is_own.then_some("is this one, and is not a member"),
            _ if known.concern == Some(Concern::OldCopy) => Some("runs on an old copy of its data, and does not vote"),
            _ if known.concern == Some(Concern::Diverged) => Some("has a log that has diverged from another node's"),
            _ if known.last_entry.is_none() => Some("is down or out of reach"),
            Standing::Leaving => Some("is being removed"),
            Standing::Learner => Some("is catching up, and does not vote yet"),
            Standing::Voter if known.needs_snapshot => Some("needs a snapshot"),
            Standing::Voter => (!self.milestones.keeps_up(partition, report, known)).then_some("is behind its leader"),
        }
    }

    fn status_table(&self) -> String {
        let mut rows = Vec::new();
        for (partition, report) in self.reports().enumerate() {
            for known @ &NodeReport { node, standing, last_entry, .. } in &report.nodes {
                let role = match standing {
                    _ if report.leader == Some(node) => "leader",
                    Standing::Voter => "follower",
                    Standing::Learner => "learner",
                    Standing::Leaving => "leaving",
                    Standing::Outsider => "outsider",
                };
                let (state, entry) = match last_entry {
                    Some(entry) if known.concern == Some(Concern::OldCopy) => ("old-copy", entry.to_string()),
                    Some(entry) if known.concern == Some(Concern::Diverged) => ("diverged", entry.to_string()),
                    Some(entry)
                        if standing == Standing::Outsider || self.milestones.keeps_up(partition, report, known) =>
                    {
                        ("up", entry.to_string())
                    }
                    Some(entry) => ("behind", entry.to_string()),
                    None => ("down", "-".to_owned()),
                };
                let [partition, term, node] = [partition.to_string(), report.term.to_string(), node.to_string()];
                rows.push([partition, term, node, role.into(), state.into(), entry]);
            }
        }
        let verdict = match self.reports().position(|report| report.leader.is_none()) {
            Some(_) => format!("unavailable: {}", self.problems().join("; ")),
            None if self.is_healthy() => "healthy".to_owned(),
            None => format!("degraded: {}", self.problems().join("; ")),
        };
        table(["PARTITION", "TERM", "NODE", "ROLE", "STATE", "LAST ENTRY"], rows) + "\n" + &verdict + "\n"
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
        // A node that has no membership yet takes everyone for an outsider.
        let is_informed =
            |report: &Report| self.members.iter().any(|it| report.standing_of(it.node()) == Standing::Voter);
        if !self.reports().all(is_informed) {
            return "PENDING: this node does not vote, so it may not know who the members are; ask another".to_owned();
        }
        let is_done = |report: &Report| match report.standing_of(node) {
            Standing::Voter | Standing::Learner => is_member,
            Standing::Leaving => false,
            Standing::Outsider => !is_member,
        };
        let Some(partition) = self.reports().position(|report| !is_done(report)) else { return "SUCCESS".to_owned() };
        let shards = self.members.iter_mut().flat_map(|member| &mut member.shards);
        shards.for_each(|shard| shard.link.send(FromNode::ChangeMembership { node, is_member }));
        format!(
            "PENDING: partition {partition} has not changed yet; it will not if that leaves it without a live majority"
        )
    }
}
