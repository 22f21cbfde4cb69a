//! A member's data directory: its member file, and a fake disk for each partition.

use tickspool_core::{NodeId, PartitionId, StoreLimits};
use tickspool_journal::{MemberFile, Options};
use tickspool_shard::{PartitionError, PartitionPlan};

use super::disk::Disk;
use crate::checks::damage;
use crate::env::Env;
use crate::plan::{MemberPlan, Plan};
use crate::tally::Count;

/// Slow enough that faults strike in the middle of a snapshot.
const REPAIR_RATE: u64 = 16 << 20;

pub(crate) struct Storage {
    pub(super) plan: MemberPlan,
    pub(super) file: MemberFile,
    /// By partition.
    pub(crate) disks: Vec<Disk>,
    pub(super) nodes: Vec<NodeId>,
    history_bytes: u64,
    pub(super) is_replacement: bool,
    /// Whether the present process has recovered from these disks.
    pub(super) has_recovered: bool,
    /// Those that have yet to be checked against what was done to the disks.
    pub(super) failures: Vec<(PartitionId, PartitionError)>,
    /// A real directory would have been kept for good.
    pub(crate) was_rebuilt_for_divergence: bool,
}

impl Storage {
    pub(super) fn new(index: usize, nodes: Vec<NodeId>, plan: &Plan, env: &mut Env) -> Self {
        Self {
            plan: plan.member,
            file: MemberFile {
                cluster_id: (plan.members == 1).into(),
                member_id: nodes[index].0.into(),
                incarnation: env.rng.u128(..),
                partition_count: plan.member.partitions.into(),
                segment_bytes: plan.member.segment_bytes,
                formatted: false,
            },
            disks: (0..plan.member.partitions).map(|partition| Disk::new(partition, &plan.member, env)).collect(),
            nodes,
            history_bytes: plan.history_bytes(index),
            is_replacement: false,
            has_recovered: false,
            failures: Vec::new(),
            was_rebuilt_for_divergence: false,
        }
    }

    pub(super) fn plans(&self, env: &mut Env) -> Vec<PartitionPlan> {
        let plan = &self.plan;
        let plan_for = |id: u16| {
            let mut journal = Options::new(&self.file, id.into(), plan.budget_bytes, env.rng.u64(..));
            journal.preallocate = plan.preallocates;
            journal.write_interval_min = plan.write_interval_min;
            journal.overlap_writes = plan.overlaps_writes;
            journal.spare_linger = plan.spare_linger;
            PartitionPlan {
                id: PartitionId(id),
                member: self.file,
                journal,
                limits: StoreLimits { cache_bytes_max: plan.cache_bytes, history_bytes_max: self.history_bytes },
                nodes: self.nodes.clone(),
                is_replacement: self.is_replacement,
                repair_rate: REPAIR_RATE,
            }
        };
        (0..plan.partitions).map(plan_for).collect()
    }

    pub(super) fn mark_recovered(&mut self) {
        (self.file.formatted, self.has_recovered) = (true, true);
        self.disks.iter_mut().for_each(Disk::has_recovered);
    }

    /// Returns whether there were any.
    pub(super) fn check_failures(&mut self, env: &mut Env) -> bool {
        let failures = std::mem::take(&mut self.failures);
        for (partition, error) in &failures {
            damage::check_failure(error, &mut self.disks[usize::from(partition.0)], self.file.formatted, env);
        }
        !failures.is_empty()
    }

    /// The node has found the directory damaged or not to be trusted, and has it made anew.
    pub(super) fn rebuild(&mut self, keeps_data: bool, env: &mut Env) {
        let is_damaged = self.check_failures(env);
        env.tally.note(if is_damaged { Count::RebuildsForDamage } else { Count::RebuildsForDistrust });
        self.was_rebuilt_for_divergence |= keeps_data;
        self.is_replacement |= !keeps_data;
        self.replace_disks(env);
    }

    pub(super) fn replace_disks(&mut self, env: &mut Env) {
        env.say(format_args!("the disks are empty"));
        self.disks = (0..self.plan.partitions).map(|partition| Disk::new(partition, &self.plan, env)).collect();
        self.file = MemberFile { incarnation: env.rng.u128(..), formatted: false, ..self.file };
        self.has_recovered = false;
    }
}
