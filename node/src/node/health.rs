//! Judges the cluster's health from its partitions' reports.

use std::collections::BTreeMap;

use tickspool_core::{Code, NodeId, Notice};
use tickspool_shard::Report;
use tickspool_wire::admin::{ClusterStatus, Concern, NodeReport, PartitionStatus, Standing};

/// A partition may be without a leader for this many checks, a second apart, before that raises an alarm.
const LEADERLESS_CHECKS_MAX: u32 = 5;

#[derive(Default)]
pub(super) struct Health {
    /// The last entry of each partition's leader at the last two checks, the earlier first.
    leader_entries: [Vec<Option<u64>>; 2],
    leaderless_checks: u32,
}

impl Health {
    /// Call once a second. It returns the alarm that is due, if any is.
    pub(super) fn check(&mut self, reports: &[&Report]) -> Option<Notice> {
        let latest = reports.iter().map(|report| leader_entry(report)).collect();
        self.leader_entries[0] = std::mem::replace(&mut self.leader_entries[1], latest);
        let leaderless = reports.iter().position(|report| report.leader.is_none());
        self.leaderless_checks = if leaderless.is_some() { self.leaderless_checks.saturating_add(1) } else { 0 };
        let partition = leaderless.filter(|_| self.leaderless_checks == LEADERLESS_CHECKS_MAX)?;
        let text = format!(
            "partition {partition} has none, so its clients wait; a new cluster needs every node up, and any other a \
             majority: see `tickspool cluster status`"
        );
        Some(Notice::alarm(Code::NoLeader, text))
    }

    /// `own` are the members of this process.
    pub(super) fn status(&self, reports: &[&Report], own: &[NodeId]) -> ClusterStatus {
        let partitions = Vec::from_iter(reports.iter().enumerate().map(|(partition, report)| PartitionStatus {
            term: report.term,
            leader: report.leader,
            committed: report.committed,
            nodes: report.nodes.clone(),
            behind: report.nodes.iter().filter(|it| self.is_behind(partition, report, it)).map(|it| it.node).collect(),
            bad_frames: report.bad_frames,
        }));
        let mut partitions_by_problem = BTreeMap::<String, Vec<String>>::new();
        for (partition, status) in partitions.iter().enumerate() {
            let of_leader = status.leader.is_none().then(|| "no leader is within this node's reach".to_owned());
            let of_node =
                |replica: &NodeReport| Some(format!("node {} {}", replica.node, problem(status, replica, own)?));
            for problem in of_leader.into_iter().chain(status.nodes.iter().filter_map(of_node)) {
                partitions_by_problem.entry(problem).or_default().push(partition.to_string());
            }
        }
        let describe = |(problem, partitions): (_, Vec<_>)| format!("{problem} (partition {})", partitions.join(", "));
        let problems = Vec::from_iter(partitions_by_problem.into_iter().map(describe));
        ClusterStatus { healthy: problems.is_empty(), problems, partitions }
    }

    /// Whether a replica lacks what its leader had a second or two ago. Under load none ever has the very latest.
    fn is_behind(&self, partition: usize, report: &Report, replica: &NodeReport) -> bool {
        let earlier = self.leader_entries.iter().filter_map(|entries| *entries.get(partition)?);
        let expected = earlier.chain(leader_entry(report)).min().unwrap_or(0);
        replica.standing != Standing::Outsider
            && replica.last_entry.is_some_and(|entry| entry < expected || replica.needs_snapshot)
    }
}

fn leader_entry(report: &Report) -> Option<u64> {
    report.nodes.iter().find(|replica| Some(replica.node) == report.leader)?.last_entry
}

fn problem(status: &PartitionStatus, replica: &NodeReport, own: &[NodeId]) -> Option<&'static str> {
    match replica.standing {
        // A node that does not vote itself may not know who the members are.
        Standing::Outsider => (own == [replica.node]).then_some("is this one, and is not a member"),
        _ if replica.concern == Some(Concern::OldCopy) => Some("runs on an old copy of its data, and does not vote"),
        _ if replica.concern == Some(Concern::Diverged) => Some("has a log that has diverged from another node's"),
        _ if replica.last_entry.is_none() => Some("is down or out of reach"),
        Standing::Leaving => Some("is being removed"),
        Standing::Learner => Some("is catching up, and does not vote yet"),
        Standing::Voter if replica.needs_snapshot => Some("needs a snapshot"),
        Standing::Voter => status.behind.contains(&replica.node).then_some("is behind its leader"),
    }
}
