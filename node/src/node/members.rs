//! The members of one process: each is started, closed after a fault, and rebuilt from the other replicas.

use std::path::PathBuf;

use tickspool_core::{Code, FileReader, NodeId, Notice, PartitionId};
use tickspool_journal::{DiskErrorKind, JournalError};
use tickspool_shard::{FromNode, NodeLink, PartitionError, PartitionPlan, Report};
use tickspool_wire::admin::{Concern, Standing};

use super::system::{DirectoryState, System};
use super::throttle::Throttle;
use crate::error::BrokerError;

/// A member whose shards have been started.
pub struct MemberSetup<Socket> {
    /// The member's data directory, which the broker's log names.
    pub path: PathBuf,
    /// The settings that each partition's replica was started with.
    pub plans: Vec<PartitionPlan>,
    /// A link to each of the member's shards.
    pub links: Vec<NodeLink<Socket>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Recovering,
    Up,
    /// The member's replicas are closing after a fault. If `rebuilds` is set, blank ones then replace them.
    Closing {
        rebuilds: bool,
        keeps_data: bool,
    },
    /// The member has no replicas, and its shards serve their clients through the other members.
    Down,
    /// The process is stopping, whatever the member was doing.
    Stopping,
}

pub(super) struct Member<Socket> {
    pub(super) node: NodeId,
    pub(super) path: PathBuf,
    pub(super) state: State,
    pub(super) links: Vec<NodeLink<Socket>>,
    /// The latest report of each partition's replica.
    pub(super) reports: Vec<Report>,
    incarnation: u128,
    /// Whether the member was rebuilt after damage, and does not vote again yet.
    is_replacement: bool,
    /// How many shards have yet to report that they have finished the member's current start or close.
    awaited: usize,
}

pub(super) struct Members<Socket> {
    pub(super) all: Vec<Member<Socket>>,
    /// Why the process must stop, if it must.
    pub(super) failure: Option<BrokerError>,
    /// How many members the cluster has, if this process holds them all.
    local_count: Option<usize>,
    throttle: Throttle,
}

impl<Socket> Member<Socket> {
    pub(super) fn link_for(&mut self, partition: PartitionId) -> &mut NodeLink<Socket> {
        let owner = usize::from(partition.0) % self.links.len();
        &mut self.links[owner]
    }

    /// Returns whether every shard has now answered.
    fn answered(&mut self) -> bool {
        self.awaited -= 1;
        self.awaited == 0
    }

    fn votes_everywhere(&self) -> bool {
        self.reports.iter().all(|report| report.standing_of(self.node) == Standing::Voter && report.concern.is_none())
    }
}

impl<Socket> Members<Socket> {
    pub(super) fn new(setups: Vec<MemberSetup<Socket>>, local_count: Option<usize>) -> Self {
        let member = |MemberSetup { path, plans, links }: MemberSetup<Socket>| Member {
            node: NodeId(plans[0].member.member_id as u16),
            path,
            state: State::Recovering,
            awaited: links.len(),
            links,
            reports: vec![Report::default(); plans.len()],
            incarnation: plans[0].member.incarnation,
            is_replacement: plans[0].is_replacement,
        };
        Self {
            all: setups.into_iter().map(member).collect(),
            failure: None,
            local_count,
            throttle: Throttle::default(),
        }
    }

    /// The process reads its files under the name of its lowest member, in whatever order the directories were given.
    pub(super) fn file_reader(&self) -> FileReader {
        let lowest = self.all.iter().min_by_key(|member| member.node).expect("a process has a member");
        FileReader { node: lowest.node, directory: lowest.incarnation as u64 }
    }

    pub(super) fn links(&mut self) -> impl Iterator<Item = &mut NodeLink<Socket>> {
        self.all.iter_mut().flat_map(|member| &mut member.links)
    }

    pub(super) fn tell_all(&mut self, message: impl Fn() -> FromNode<Socket>) {
        self.links().for_each(|link| link.send(message()));
    }

    /// For each partition, the view of the member that knows most.
    pub(super) fn reports(&self) -> Vec<&Report> {
        let best = |partition: usize| {
            let views = self.all.iter().map(|member| (member.state == State::Up, &member.reports[partition]));
            views.max_by_key(|&(is_up, report)| (is_up, report.term, report.committed)).map(|(_, report)| report)
        };
        (0..self.all[0].reports.len()).filter_map(best).collect()
    }

    /// The member that leads a partition if it is in this process, and otherwise one whose replica is open.
    pub(super) fn best_for(&mut self, partition: PartitionId) -> &mut Member<Socket> {
        let leader = self.reports()[usize::from(partition.0)].leader;
        let best = self.all.iter_mut().max_by_key(|member| (Some(member.node) == leader, member.state == State::Up));
        best.expect("a process has a member")
    }

    /// Whether every member has either recovered or failed.
    pub(super) fn have_started(&self) -> bool {
        self.all.iter().all(|member| matches!(member.state, State::Up | State::Down))
    }

    pub(super) fn check_one_cluster(&mut self) {
        let mut known = self.all.iter().filter_map(|member| Some((member.reports[0].cluster?, &member.path)));
        if let Some((first, path)) = known.next()
            && let Some((_, other)) = known.find(|&(cluster, _)| cluster != first)
        {
            self.fail(BrokerError::OtherCluster(path.clone(), other.clone()));
        }
    }

    pub(super) fn fail(&mut self, error: BrokerError) {
        self.failure.get_or_insert(error);
    }

    /// One of the member's shards has recovered.
    pub(super) fn shard_ready(&mut self, index: usize, system: &mut impl System) {
        let member = &mut self.all[index];
        if member.state == State::Recovering && member.answered() {
            member.state = State::Up;
            system.mark_formatted(index).unwrap_or_else(|error| self.fail(error));
        }
    }

    pub(super) fn replica_failed(
        &mut self,
        index: usize,
        partition: PartitionId,
        cause: PartitionError,
        system: &mut impl System,
    ) {
        let disk_error = if let PartitionError::Journal(JournalError::Disk { error, .. }) = &cause {
            Some(error.kind)
        } else {
            None
        };
        let is_damage = cause.is_corruption() || disk_error == Some(DiskErrorKind::NotFound);
        let error = system.locate_failure(index, partition, cause);
        if is_damage && self.others_have_majority(index) {
            self.close(index, State::Closing { rebuilds: true, keeps_data: false }, error, system);
        } else if disk_error.is_some() && !is_damage {
            self.close(index, State::Closing { rebuilds: false, keeps_data: false }, error, system);
        } else {
            self.fail(error);
        }
    }

    /// One of the member's shards has closed its replicas.
    pub(super) fn replicas_closed(&mut self, index: usize, now: u64, system: &mut impl System) {
        let member = &mut self.all[index];
        if let State::Closing { rebuilds, keeps_data } = member.state
            && member.answered()
        {
            member.state = State::Down;
            if rebuilds {
                self.rebuild(index, keeps_data, now, system);
            }
        }
    }

    /// Looks at each directory, since a replica goes on writing to files that have been removed.
    pub(super) fn check(&mut self, now: u64, system: &mut impl System) {
        for index in 0..self.all.len() {
            let member = &mut self.all[index];
            let path = member.path.clone();
            match (member.state, system.directory_state(index), Report::reason_to_rebuild(&member.reports)) {
                (State::Up, DirectoryState::Empty | DirectoryState::Missing, _) => {
                    self.close(
                        index,
                        State::Closing { rebuilds: false, keeps_data: false },
                        BrokerError::Wiped(path),
                        system,
                    );
                }
                (State::Down, DirectoryState::Empty, _) => self.rebuild(index, false, now, system),
                (State::Up, _, Some(concern)) => {
                    let error = if concern == Concern::OldCopy {
                        BrokerError::OldCopy(path)
                    } else {
                        BrokerError::Diverged(path)
                    };
                    self.close(
                        index,
                        State::Closing { rebuilds: true, keeps_data: concern.keeps_data() },
                        error,
                        system,
                    );
                }
                (State::Up, ..) if member.is_replacement && member.votes_everywhere() => {
                    member.is_replacement = false;
                    system.log(Notice::info(
                        Code::MemberRebuilt,
                        format!("{path:?} votes again, and its damaged data is removed"),
                    ));
                    system.remove_damaged(index);
                }
                _ => {}
            }
        }
    }

    /// Whether the other members make a majority. Only a process that holds every member can tell. Any other process
    /// leaves that to the leaders, which never found a new cluster with a replacement.
    fn others_have_majority(&self, index: usize) -> bool {
        let is_sound =
            |member: &&Member<Socket>| matches!(member.state, State::Recovering | State::Up) && !member.is_replacement;
        self.local_count.is_none_or(|count| 2 * self.others(index).filter(is_sound).count() > count)
    }

    fn others(&self, index: usize) -> impl Iterator<Item = &Member<Socket>> {
        self.all[..index].iter().chain(&self.all[index + 1..])
    }

    /// The last member to go down ends the process.
    fn is_last(&self, index: usize) -> bool {
        self.others(index).all(|other| matches!(other.state, State::Down | State::Closing { rebuilds: false, .. }))
    }

    fn close(&mut self, index: usize, closing: State, error: BrokerError, system: &mut impl System) {
        let rebuilds = matches!(closing, State::Closing { rebuilds: true, .. });
        match self.all[index].state {
            State::Closing { .. } | State::Down => return,
            State::Recovering | State::Up if rebuilds || !self.is_last(index) => {}
            _ => return self.fail(error),
        }
        system.log(match rebuilds {
            true => Notice::alarm(
                Code::MemberDamaged,
                format!("{}; it is set aside, and rebuilt from the other replicas", error.cause()),
            ),
            false => Notice::alarm(
                Code::MemberDown,
                format!("{}; the others go on, and an empty folder there is rebuilt", error.cause()),
            ),
        });
        let member = &mut self.all[index];
        (member.state, member.awaited) = (closing, member.links.len());
        member.links.iter_mut().for_each(|link| link.send(FromNode::CloseReplicas));
    }

    /// Opens blank replicas in the member's directory, which the leaders will fill.
    fn rebuild(&mut self, index: usize, keeps_data: bool, now: u64, system: &mut impl System) {
        let plans = match system.make_anew(index, keeps_data) {
            Ok(plans) => plans,
            Err(error) if self.is_last(index) => return self.fail(error),
            Err(error) => {
                let notice = self.throttle.admit(Notice::warning(Code::MemberDown, error.to_string()), now);
                return notice.into_iter().for_each(|notice| system.log(notice));
            }
        };
        let member = &mut self.all[index];
        (member.state, member.awaited) = (State::Recovering, member.links.len());
        (member.incarnation, member.is_replacement) = (plans[0].member.incarnation, plans[0].is_replacement);
        member.reports.fill(Report::default());
        for (shard, link) in member.links.iter_mut().enumerate() {
            link.send(FromNode::OpenReplicas(plans.iter().skip(shard).step_by(member.awaited).cloned().collect()));
        }
        system.log(Notice::info(Code::MemberRebuilding, format!("{:?} starts again from nothing", member.path)));
    }

    /// Asks for a change of membership, unless it is done. Returns why it is not done yet.
    pub(super) fn change_membership(&mut self, node: NodeId, is_member: bool) -> Option<String> {
        let reports = self.reports();
        if let Some(partition) = reports.iter().position(|report| report.leader.is_none()) {
            return Some(format!(
                "partition {partition} has no leader, and membership cannot change without a majority"
            ));
        }
        // A node that has no membership yet takes everyone for an outsider.
        if !reports.iter().all(|report| self.all.iter().any(|own| report.standing_of(own.node) == Standing::Voter)) {
            return Some("this node does not vote, so it may not know who the members are; ask another".to_owned());
        }
        let partition = reports.iter().position(|report| match report.standing_of(node) {
            Standing::Voter | Standing::Learner => !is_member,
            Standing::Leaving => true,
            Standing::Outsider => is_member,
        })?;
        self.tell_all(|| FromNode::ChangeMembership { node, is_member });
        Some(format!(
            "partition {partition} has not changed yet; it will not if that leaves it without a live majority"
        ))
    }
}
