//! What the host does when a member's disk fails, is damaged or is replaced.

use tickspool_core::PartitionId;
use tickspool_journal::{DiskErrorKind, JournalError};

use super::Broker;
use super::member::State;
use crate::runtime::BrokerError;
use tickspool_shard::Concern;
use tickspool_shard::FromNode;
use tickspool_shard::{PartitionError, Report};

/// A partition may be without a leader for this many checks, a second apart, before that raises an alarm.
const LEADERLESS_CHECKS_MAX: u32 = 5;

impl Broker {
    pub(super) fn replica_failed(&mut self, member: usize, partition: PartitionId, cause: PartitionError) {
        let disk_error = if let PartitionError::Journal(JournalError::Disk { error, .. }) = &cause {
            Some(error.kind)
        } else {
            None
        };
        let is_damage = cause.is_corruption() || disk_error == Some(DiskErrorKind::NotFound);
        let error = BrokerError::from(tickspool_offline::DirectoryError::Partition {
            directory: self.members[member].directory.partition_path(partition),
            cause,
        });
        if is_damage && self.config.has_peers() && self.others_have_majority(member) {
            self.close_member(member, true, error);
        } else if disk_error.is_some() && !is_damage {
            self.close_member(member, false, error);
        } else {
            self.failure.get_or_insert(error);
        }
    }

    pub(super) fn replicas_closed(&mut self, member: usize) {
        if std::mem::replace(&mut self.members[member].state, State::Down) == (State::Closing { rebuilds: true }) {
            self.rebuild(member);
        }
    }

    /// Looks at each directory, since a replica goes on writing to files that have been removed.
    pub(super) fn check_members(&mut self) {
        for index in 0..self.members.len() {
            let member = &mut self.members[index];
            if member.state == State::Up && member.directory.has_lost_member_file() {
                let error = BrokerError::Wiped(member.directory.path().to_owned());
                self.close_member(index, false, error);
            } else if member.state == State::Down && member.directory.is_empty() {
                self.rebuild(index);
            } else if let (State::Up, Some(concern)) = (member.state, Report::reason_to_rebuild(&member.reports)) {
                let path = member.directory.path().to_owned();
                member.directory.has_diverged = concern.keeps_data();
                let error = match concern {
                    Concern::OldCopy => BrokerError::OldCopy(path),
                    Concern::Diverged => BrokerError::Diverged(path),
                };
                self.close_member(index, true, error);
            } else if member.votes_everywhere() && member.directory.keeps_damaged() {
                tracing::info!(
                    "MEMBER_REBUILT: {:?} votes again, and its damaged data is removed",
                    member.directory.path()
                );
                member.directory.remove_damaged();
            }
        }
        let leaderless = self.reports().position(|report| report.leader.is_none());
        self.leaderless_checks = if leaderless.is_some() { self.leaderless_checks.saturating_add(1) } else { 0 };
        if let Some(partition) = leaderless.filter(|_| self.leaderless_checks == LEADERLESS_CHECKS_MAX) {
            tracing::error!(
                "NO_LEADER: partition {partition} has none, so its clients wait; a new cluster needs every node up, \
                 and any other a majority: see `tickspool cluster status`"
            );
        }
    }

    /// Only a process that holds every member can tell.
    fn others_have_majority(&self, member: usize) -> bool {
        let is_sound = |index: usize| {
            let other = &self.members[index];
            index != member && matches!(other.state, State::Recovering | State::Up) && !other.directory.keeps_damaged()
        };
        self.config.cluster.is_some()
            || 2 * (0..self.members.len()).filter(|&index| is_sound(index)).count() > self.config.data_dirs.len()
    }

    fn close_member(&mut self, member: usize, rebuilds: bool, error: BrokerError) {
        if matches!(self.members[member].state, State::Recovering | State::Up)
            && (rebuilds || self.has_member_beside(member))
        {
            match rebuilds {
                true => tracing::error!(
                    "MEMBER_DAMAGED: {}; it is set aside, and rebuilt from the other replicas",
                    error.cause()
                ),
                false => tracing::error!(
                    "MEMBER_DOWN: {}; the others go on, and an empty folder there is rebuilt",
                    error.cause()
                ),
            }
            self.members[member].enter(State::Closing { rebuilds }, || FromNode::CloseReplicas);
        } else if !matches!(self.members[member].state, State::Closing { .. } | State::Down) {
            self.failure.get_or_insert(error);
        }
    }

    fn rebuild(&mut self, member: usize) {
        match self.members[member].rebuild(&self.config) {
            Ok(()) => tracing::info!(
                "MEMBER_REBUILDING: {:?} starts again from nothing",
                self.members[member].directory.path()
            ),
            Err(error) if self.has_member_beside(member) => self.troubles.log("MEMBER_DOWN", error.to_string()),
            Err(error) => drop(self.failure.get_or_insert(error)),
        }
    }

    /// The last member to stop ends the process.
    fn has_member_beside(&self, member: usize) -> bool {
        let is_down = |state| matches!(state, State::Down | State::Closing { rebuilds: false });
        self.members.iter().enumerate().any(|(index, other)| index != member && !is_down(other.state))
    }
}
