//! A replica that has recovered: it follows the log, or leads.
//!
//! The store is applied as entries are appended, so it can be ahead of what is committed. If Raft then replaces those
//! entries, the replica closes its journal and recovers: there is no undo code.

mod admission;
mod backup;
mod events;
mod frozen;
mod leader;
mod membership_controller;
mod peers;
mod repair;
mod snapshot;
mod stage_timer;
mod storage;
mod trust;

use tickspool_core::{ClientRequest, Code, Dispatcher, Generation, Notice, Request, Store};
use tickspool_journal::{HardState, Journal, WriteMark};
use tickspool_wire::admin::{LeaderSample, PartitionSample};

use self::leader::Leader;
use self::membership_controller::{Decision, successor};
use self::snapshot::{Installation, Receiver, Sender};
use self::storage::{FETCH_TOKEN, Storage};
use self::trust::Trust;
use super::consensus::{Consensus, Identity, MEMBERSHIP};
use super::context::PartitionContext;
use super::error::PartitionError;
use super::plan::PartitionPlan;
use super::reclaim::Reclaimer;
use super::recovery::{self, Recovering};
use crate::peer::message::{NodeId, PeerMessage};

/// A leader whose log has not moved on its disk for this long, 2 s, hands over the lead.
const STALLED_TICKS: u32 = 80;
/// How long a member that is stopping waits for another to take over, and then for its last checkpoint's commit.
const RETIRE_NANOS: u64 = 1_500_000_000;
const STOP_NANOS: u64 = 500_000_000;

enum Role {
    /// This includes a Raft leader that does not serve clients yet, or no longer does.
    Following(Box<Store>),
    Leading(Box<Leader>),
}

impl Role {
    fn store(&self) -> &Store {
        match self {
            Self::Following(store) => store,
            Self::Leading(leader) => leader.dispatcher.store(),
        }
    }

    fn store_mut(&mut self) -> &mut Store {
        match self {
            Self::Following(store) => store,
            Self::Leading(leader) => leader.dispatcher.store_mut(),
        }
    }
}

/// What follows the close of the journal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Stop,
    Reopen,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// Writing a last checkpoint, so that the next start has little to replay.
    Stopping {
        until: u64,
    },
    Closing(Ending),
    Closed(Ending),
}

pub(super) struct Replica {
    plan: PartitionPlan,
    phase: Phase,
    role: Role,
    storage: Storage,
    trust: Trust,
    sender: Option<Sender>,
    snapshot_due: u64,
    last_snapshot_to: Option<NodeId>,
    receiver: Option<Receiver>,
    /// It has dropped its data to make room for a snapshot. It still votes, and does nothing else until that has come.
    lacks_data: bool,
    lacks_room_since: Option<u64>,
    /// It has turned entries away for lack of room, and expects no more.
    is_full: bool,
    /// The last durable write as of the last tick, and for how many ticks later writes have been waiting.
    stall: (WriteMark, u32),
    retires_by: u64,
    /// The leader whose large message has been arriving since the last tick.
    receiving_from: Option<NodeId>,
}

impl Replica {
    pub(super) fn new(
        plan: &PartitionPlan,
        found: Recovering,
        mut journal: Journal,
        hard_state: HardState,
        context: &mut PartitionContext,
    ) -> Result<Self, PartitionError> {
        let identity = Identity { replica: plan.replica(), partition: plan.id, seed: context.config.seed };
        let consensus = Consensus::new(identity, found.log, hard_state)?;
        let reclaimer = Reclaimer::new(&mut journal, &found.store, plan.journal.budget_bytes, context.now.monotonic);
        let trust = Trust::new(plan.replica(), &mut journal, hard_state, context)?;
        let mut replica = Self {
            trust,
            plan: plan.clone(),
            phase: Phase::Running,
            role: Role::Following(Box::new(found.store)),
            stall: (journal.durable().mark, 0),
            storage: Storage::new(journal, consensus, reclaimer),
            sender: None,
            snapshot_due: 0,
            last_snapshot_to: None,
            receiver: None,
            lacks_data: found.lacks_data,
            lacks_room_since: None,
            is_full: false,
            retires_by: 0,
            receiving_from: None,
        };
        replica.trust.begin_turn(&mut replica.storage.journal, context);
        Vec::from_iter(context.peers.heard_from()).into_iter().for_each(|node| replica.judge(node, context));
        Ok(replica)
    }

    pub(super) fn journal(&mut self) -> &mut Journal {
        &mut self.storage.journal
    }

    #[cfg(test)]
    pub(super) fn consensus(&self) -> &Consensus {
        &self.storage.consensus
    }

    /// The nodes that vote. A replica that does not know them yet goes by those that it was started with.
    pub(super) fn voters(&self) -> Vec<NodeId> {
        let membership = self.storage.consensus.membership();
        membership.map_or_else(|| self.plan.nodes.clone(), |it| it.voters().map(|(node, _)| node).collect())
    }

    pub(super) fn cluster(&self) -> Option<u128> {
        self.storage.consensus.cluster()
    }

    pub(super) fn is_leading(&self) -> bool {
        matches!(self.role, Role::Leading(_))
    }

    pub(super) fn dispatcher(&self) -> Option<&Dispatcher> {
        if let Role::Leading(leader) = &self.role { Some(&leader.dispatcher) } else { None }
    }

    pub(super) fn store(&self) -> &Store {
        self.role.store()
    }

    pub(super) fn sample(&self, no_quorum_nacks: u64) -> PartitionSample {
        let counters = self.storage.journal.counters();
        PartitionSample {
            partition: self.plan.id,
            budget_bytes: self.plan.journal.budget_bytes,
            allocated_bytes: self.storage.journal.allocated_bytes(),
            live_bytes: self.role.store().live_bytes(),
            retained_bytes: self.role.store().retained_bytes(),
            writes: counters.frames,
            written_bytes: counters.bytes,
            padding_bytes: counters.padding_bytes,
            checkpoints: counters.checkpoints,
            no_quorum_nacks,
            deduplication: self.dispatcher().map(|dispatcher| dispatcher.deduplication_usage()).unwrap_or_default(),
            domains: self.dispatcher().map(Dispatcher::domain_counters).unwrap_or_default(),
            leader: match &self.role {
                Role::Leading(leader) => {
                    Some(LeaderSample { latencies: *leader.dispatcher.latencies(), stages: leader.stage_timer.stages })
                }
                Role::Following(_) => None,
            },
        }
    }

    /// Whether nothing that a client or the node waits for has yet to reach the disk.
    pub(super) fn is_written_out(&self) -> bool {
        self.phase == Phase::Running && self.storage.journal.unwritten_bytes() == 0
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        if let Phase::Closed(ending) = self.phase { Some(ending) } else { None }
    }

    pub(super) fn begin_turn(&mut self, context: &mut PartitionContext) -> Result<(), PartitionError> {
        self.take_events(context)?;
        self.trust.begin_turn(&mut self.storage.journal, context);
        if let Role::Leading(leader) = &mut self.role {
            leader.begin_turn(&mut self.storage, context);
        }
        Ok(())
    }

    pub(super) fn handle(&mut self, request: Request, context: &mut PartitionContext) {
        if let Role::Leading(leader) = &mut self.role {
            leader.handle(request, &mut self.storage, context);
        }
    }

    pub(super) fn handle_relayed(
        &mut self,
        from: NodeId,
        generation: Generation,
        mut request: Request,
        context: &mut PartitionContext,
    ) {
        let Role::Leading(leader) = &mut self.role else { return };
        if leader.has_issued(from, generation) {
            if let Request::Client(client, request) = &mut request {
                client.generation = generation;
                leader.membership.has_had_clients |= !matches!(request, ClientRequest::Query(_));
            }
            leader.handle(request, &mut self.storage, context);
        }
    }

    pub(super) fn write_log(&mut self, context: &mut PartitionContext) -> Result<(), PartitionError> {
        if let Role::Leading(leader) = &mut self.role {
            leader.append_entries(self.storage.reclaimer.wants_log_flushed(), &mut self.storage, context);
        }
        self.persist(context)?;
        if matches!(self.phase, Phase::Closing(_) | Phase::Closed(_)) {
            return Ok(());
        }
        self.advance_snapshots(context);
        if self.may_reclaim() {
            let Storage { journal, consensus, reclaimer, .. } = &mut self.storage;
            reclaimer.step(journal, self.role.store_mut(), consensus, context)?;
        }
        if self.stop_due().is_some_and(|due| due <= context.now.monotonic) {
            self.close(Ending::Stop, context);
        }
        Ok(())
    }

    pub(super) fn deliver(&mut self, context: &mut PartitionContext) -> Result<(), PartitionError> {
        self.take_events(context)?;
        self.persist(context)?;
        if context.clock.settled_time().is_none() && self.storage.consensus.is_leader() {
            context.adjust_clock(&self.voters(), self.role.store().time(), true);
        }
        if self.may_lead(context) {
            let Role::Following(store) = self.take_role() else { unreachable!("only a follower may begin to lead") };
            self.role = Role::Leading(Box::new(Leader::new(*store, &self.storage, context)));
            if context.config.has_peers {
                context.notify(
                    Notice::info,
                    Code::Leading,
                    format_args!("leads in term {}", self.storage.consensus.term()),
                );
            }
        }
        if let Role::Leading(leader) = &mut self.role {
            leader.deliver(&mut self.storage, context)?;
            if leader.has_drained(&self.storage, context) {
                self.hand_over(context);
                self.persist(context)?;
            }
        }
        Ok(())
    }

    pub(super) fn tick(&mut self, context: &mut PartitionContext) -> Result<(), PartitionError> {
        if !self.takes_part() {
            return Ok(());
        }
        self.trust.tick(context);
        context.adjust_clock(&self.voters(), self.role.store().time(), false);
        if let Some(leader) = self.receiving_from.take() {
            context.send(leader, PeerMessage::Receiving { term: self.storage.consensus.term() });
        }
        self.flush(context);
        let (journal, may_campaign) = (&self.storage.journal, self.may_campaign(context));
        let (mark, is_owed) = (journal.durable().mark, journal.unwritten_bytes() > 0);
        self.stall = (mark, if is_owed && mark == self.stall.0 { self.stall.1 + 1 } else { 0 });
        self.storage.consensus.tick(may_campaign);
        self.persist(context)?;

        let is_stalled = self.stall.1 >= STALLED_TICKS;
        if self.storage.consensus.may_propose() && (is_stalled || (context.is_retiring && !self.is_leading())) {
            if self.is_leading() {
                context.notify(Notice::alarm, Code::DiskStalled, "has waited 2 s for a write, and gives up the lead");
            }
            self.hand_over(context);
        }
        self.manage_membership(context);
        if self.phase == Phase::Running {
            self.offer_snapshot(context);
            self.bootstrap_if_first(context);
        }
        Ok(())
    }

    pub(super) fn deadline(&self, context: &PartitionContext) -> Option<u64> {
        let Storage { journal, consensus, reclaimer, .. } = &self.storage;
        let has_work = (self.takes_part() && consensus.has_work(journal))
            || self.may_lead(context)
            || self.receiver.as_ref().is_some_and(|receiver| receiver.has_work(journal));
        let leader =
            if let Role::Leading(leader) = &self.role { Some(leader.deadline(&self.storage, context)) } else { None };
        let reclaimer = self.may_reclaim().then(|| reclaimer.deadline(journal, self.role.store())).flatten();
        let sender = self.sender.as_ref().and_then(Sender::deadline);
        [has_work.then_some(0), leader, reclaimer, sender, self.stop_due(), journal.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    pub(super) fn retire(&mut self, context: &mut PartitionContext) {
        self.retires_by = context.now.monotonic + RETIRE_NANOS;
        if let Role::Leading(leader) = &mut self.role {
            leader.begin_draining(&mut self.storage, context);
        }
    }

    /// Whether another replica leads, or none could.
    pub(super) fn has_retired(&self, context: &PartitionContext) -> bool {
        let consensus = &self.storage.consensus;
        let is_replaced = consensus.leader().is_some() && !consensus.is_leader();
        !self.is_leading()
            && (is_replaced || successor(consensus, context).is_none() || context.now.monotonic >= self.retires_by)
    }

    pub(super) fn stop(&mut self, context: &mut PartitionContext) {
        match self.phase {
            Phase::Running if self.may_reclaim() => {
                self.hand_over(context);
                self.storage.reclaimer.finish();
                self.phase = Phase::Stopping { until: context.now.monotonic + STOP_NANOS };
            }
            Phase::Running => self.close(Ending::Stop, context),
            Phase::Closing(_) => self.phase = Phase::Closing(Ending::Stop),
            Phase::Stopping { .. } | Phase::Closed(_) => {}
        }
    }

    /// Gives up the lead and any snapshot that is arriving, and tells the peers that wait for those.
    pub(super) fn abandon(&mut self, context: &mut PartitionContext) {
        self.resign(context);
        self.receiver.take().into_iter().for_each(|receiver| receiver.end(false, context));
    }

    /// Whether it may still change its log, its term or its vote.
    fn takes_part(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Stopping { .. })
            && self.receiver.as_ref().is_none_or(|receiver| receiver.installation() == Installation::Receiving)
    }

    /// A checkpoint would recycle the part of a snapshot that has come, or pass off a store without its data as an empty one.
    fn may_reclaim(&self) -> bool {
        self.takes_part() && self.receiver.is_none() && !self.lacks_data
    }

    fn may_campaign(&self, context: &PartitionContext) -> bool {
        self.phase == Phase::Running && self.may_reclaim() && !context.is_retiring
    }

    /// A Raft leader serves clients once the first entry of its term is committed, and with it all that the store holds.
    fn may_lead(&self, context: &PartitionContext) -> bool {
        !self.is_leading()
            && self.storage.consensus.may_propose()
            && self.may_campaign(context)
            && self.storage.is_settled()
            && context.clock.settled_time().is_some()
    }

    fn stop_due(&self) -> Option<u64> {
        let Phase::Stopping { until } = self.phase else { return None };
        let Storage { journal, consensus, reclaimer, .. } = &self.storage;
        let awaits_others = consensus.voters().nth(1).is_some() && consensus.committed() < journal.last_index();
        if reclaimer.has_finished() { Some(0) } else { awaits_others.then_some(until) }
    }

    /// Puts every decision in the log. Do this before anything that could end Raft's term.
    fn flush(&mut self, context: &PartitionContext) {
        if let Role::Leading(leader) = &mut self.role {
            leader.append_entries(true, &mut self.storage, context);
        }
    }

    fn take_role(&mut self) -> Role {
        std::mem::replace(&mut self.role, Role::Following(Box::new(Store::new(self.plan.limits))))
    }

    fn resign(&mut self, context: &mut PartitionContext) {
        if self.is_leading()
            && let Role::Leading(leader) = self.take_role()
        {
            self.role = Role::Following(Box::new(leader.resign(context)));
        }
    }

    fn hand_over(&mut self, context: &mut PartitionContext) {
        self.flush(context);
        self.resign(context);
        if let Some(successor) =
            successor(&self.storage.consensus, context).filter(|_| self.storage.consensus.may_propose())
        {
            self.storage.consensus.transfer_to(successor);
        }
    }

    fn manage_membership(&mut self, context: &mut PartitionContext) {
        let mut wants_log_kept = self.sender.is_some();
        match &mut self.role {
            Role::Leading(leader) if !leader.is_draining() => {
                let may_move = !leader.dispatcher.store().holds_unjournaled();
                match leader.membership.tick(&self.storage.consensus, &self.plan.nodes, may_move, context) {
                    Some(Decision::Change(membership, what)) => {
                        context.notify(Notice::info, Code::Membership, format_args!("proposes that {what}"));
                        leader.append_own_entry(MEMBERSHIP, membership.encode(), &mut self.storage, context);
                    }
                    Some(Decision::HandOver) => leader.begin_draining(&mut self.storage, context),
                    None => {}
                }
                wants_log_kept |= leader.membership.wants_log_kept(&self.storage.consensus);
            }
            Role::Leading(_) => {}
            Role::Following(store) => store.forget_expired_guids(store.time()),
        }
        self.storage.reclaimer.postpone(wants_log_kept);
    }

    /// Follows up whatever Raft has done: a change of role, entries to append, messages to send.
    fn persist(&mut self, context: &mut PartitionContext) -> Result<(), PartitionError> {
        if !self.takes_part() {
            return Ok(());
        }
        if !self.storage.consensus.is_leader() {
            if self.is_leading() {
                context.notify(
                    Notice::warning,
                    Code::LeadLost,
                    "no longer leads, as it has lost touch with a majority",
                );
            }
            self.resign(context);
            self.sender = None;
        }
        let Storage { journal, consensus, .. } = &mut self.storage;
        let (store, last_index) = (self.role.store_mut(), journal.last_index());
        consensus.note_durable(journal);
        consensus.fetch(journal, FETCH_TOKEN);
        consensus.persist(journal, |entry, place| recovery::apply(store, entry, place))?;
        if journal.last_index() != last_index {
            // The leader waits for these.
            journal.write_by(0);
        }
        while let Some(message) = consensus.poll_message() {
            if let Some(node) = context.peers.node_of(message.to) {
                context.send(node, PeerMessage::Raft(message));
            }
        }
        if consensus.is_superseded() {
            context.notify(Notice::info, Code::RolledBack, "drops entries that were never committed");
            self.close(Ending::Reopen, context);
        }
        Ok(())
    }

    fn close(&mut self, ending: Ending, context: &mut PartitionContext) {
        self.abandon(context);
        self.sender = None;
        self.phase = Phase::Closing(if self.phase == Phase::Running { ending } else { Ending::Stop });
        self.trust.write_notes(&mut self.storage.journal);
        self.storage.journal.close();
    }
}
