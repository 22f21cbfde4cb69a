//! One member's part in a partition: its replica, from recovery to close, and its relay to the leader.

mod availability;
mod clock;
mod consensus;
mod context;
mod error;
mod membership;
mod notes;
mod peer_table;
mod place;
mod plan;
mod read;
mod reclaim;
mod recovery;
mod relay;
mod replica;
mod report;
mod skew;
#[cfg(test)]
mod tests;
mod validate;

use std::sync::Arc;

use tickspool_core::{Code, Output, PartitionId, QueueId, Request, Users};
use tickspool_journal::{DiskRequest, DiskResult, RequestId};
use tickspool_wire::admin::{PartitionSample, QueueSummary};

use self::availability::Availability;
use self::consensus::TICK_NANOS;
pub(crate) use self::context::Outgoing;
use self::context::PartitionContext;
pub use self::error::PartitionError;
pub use self::notes::clock_in_notes;
pub use self::plan::PartitionPlan;
pub use self::read::entries_at;
use self::recovery::Recovering;
pub use self::recovery::{names_peers, records_in, replay};
use self::relay::{Relay, Relayed};
use self::replica::{Ending, Replica};
pub use self::report::{NodeReport, Report, Standing};
use self::skew::SkewAlarm;
use self::validate::Bounds;
use crate::config::{Now, ShardConfig};
use crate::peer::message::{Lane, NodeId, PeerMessage, SnapshotAnswer, Status};
use crate::peer::{Channel, Incoming};

const STATUS_TICKS: u64 = 2;
const REPORT_TICKS: u64 = 4;
const KEEPALIVE_TICKS: u64 = 4;

enum Stage {
    Recovering(Box<Recovering>),
    Running(Box<Replica>),
    /// The member's clients are still served, by the other replicas.
    Closed,
}

pub(crate) struct Partition {
    plan: PartitionPlan,
    context: PartitionContext,
    stage: Stage,
    /// A member without peers has no relay, since its own replica always leads.
    relay: Option<Relay>,
    availability: Availability,
    skew_alarm: SkewAlarm,
    /// Without a relay: what other partitions sent before this one could act on it.
    early: Vec<Request>,
    disk_requests: usize,
    ticks: u64,
    tick_due: u64,
    report: Option<Report>,
}

impl Partition {
    pub(crate) fn new(plan: PartitionPlan, config: ShardConfig, now: Now) -> Self {
        Self {
            context: PartitionContext::new(plan.id, config, now),
            stage: Stage::Recovering(Box::new(Recovering::new(&plan, config.has_peers))),
            relay: config.has_peers.then(|| Relay::new(plan.id)),
            plan,
            availability: Availability::default(),
            skew_alarm: SkewAlarm::default(),
            early: Vec::new(),
            disk_requests: 0,
            ticks: 0,
            tick_due: if config.has_peers { now.monotonic } else { u64::MAX },
            report: None,
        }
    }

    pub(crate) fn id(&self) -> PartitionId {
        self.plan.id
    }

    /// Whether it has recovered, and can serve requests or hold them.
    pub(crate) fn is_ready(&self) -> bool {
        self.replica().is_some_and(|replica| self.relay.is_some() || replica.is_leading())
    }

    pub(crate) fn has_retired(&self) -> bool {
        self.replica().is_none_or(|replica| replica.has_retired(&self.context))
    }

    pub(crate) fn has_closed(&self) -> bool {
        matches!(self.stage, Stage::Closed) && self.disk_requests == 0
    }

    pub(crate) fn sample(&self) -> Option<PartitionSample> {
        Some(self.replica()?.sample(self.relay.as_ref().map_or(0, |relay| relay.no_quorum_nacks)))
    }

    pub(crate) fn own_queues(&self, after: QueueId) -> Vec<QueueSummary> {
        self.replica()
            .and_then(Replica::dispatcher)
            .map(|dispatcher| dispatcher.list_queues(None, after))
            .unwrap_or_default()
    }

    pub(crate) fn stored_users(&self) -> Arc<Users> {
        self.replica().map(|replica| Arc::clone(replica.store().users())).unwrap_or_default()
    }

    pub(crate) fn disk_done(&mut self, id: RequestId, result: DiskResult) {
        self.disk_requests -= 1;
        match &mut self.stage {
            Stage::Recovering(recovering) => recovering.recovery.handle_completion(id, result),
            Stage::Running(replica) => replica.journal().handle_completion(id, result),
            Stage::Closed => {}
        }
    }

    pub(crate) fn begin_turn(&mut self, now: Now) {
        self.context.now = now;
        self.context.clock.advance(now);
        self.recover();
        self.with_replica(Replica::begin_turn);
    }

    /// Takes a request from one of this member's sessions or partitions.
    pub(crate) fn handle(&mut self, request: Request) {
        match (&mut self.relay, &mut self.stage) {
            (Some(relay), _) => {
                relay.request(request, self.context.now.monotonic);
                self.pass_on_relayed();
            }
            (None, Stage::Running(replica)) if replica.is_leading() => replica.handle(request, &mut self.context),
            (None, Stage::Closed) => {}
            (None, _) => self.early.push(request),
        }
    }

    pub(crate) fn lane_changed(&mut self, node: NodeId, lane: Lane, is_open: bool) {
        self.with_replica(|replica, context| {
            replica.lane_changed(node, lane, is_open, context);
            Ok(())
        });
        self.context.peers.set_open(node, lane, is_open);
        if is_open {
            self.availability.lane_opened(node, lane);
        } else {
            self.availability.lane_closed(node, lane);
        }
        match (lane, &mut self.relay) {
            (Lane::Raft, _) if is_open => self.context.send(node, PeerMessage::Status(self.status(node).into())),
            (Lane::Clients, Some(relay)) if !is_open => relay.link_lost(node),
            _ => {}
        }
    }

    /// Takes what has come from another member.
    pub(crate) fn receive(&mut self, from: NodeId, incoming: Incoming) {
        match incoming {
            Incoming::Message(message) => {
                self.availability.hear(from, message.lane());
                let bounds =
                    Bounds { config: &self.context.config, partition: self.plan.id, replica: self.plan.replica() };
                match bounds.check(&message) {
                    Ok(()) => self.take_message(from, message),
                    Err(fault) => self.context.warn_about_peer(
                        Code::BadPeerMessage,
                        format_args!("dropped a message from node {from}, as it has {fault}"),
                    ),
                }
            }
            Incoming::Arriving(lane) => {
                self.availability.hear(from, lane);
                if let (Stage::Running(replica), Lane::Raft) = (&mut self.stage, lane) {
                    replica.hear_bytes_from(from, &mut self.context);
                }
            }
            Incoming::BadFrame => {
                self.context.bad_frames += 1;
                let text = format_args!(
                    "got bytes from node {from} that were altered on their way, and has them sent again; if this recurs, \
                     check the network between them"
                );
                self.context.warn_about_peer(Code::BadFrame, text);
            }
            Incoming::Disconnected(lane, cause) => {
                let channel = Channel { partition: self.plan.id, node: from, lane };
                self.context.outgoing.push_back(Outgoing::PeerLost(channel, cause));
            }
        }
    }

    /// Takes a message from a replica, which may be this member's own.
    fn take_message(&mut self, from: NodeId, message: PeerMessage) {
        let is_foreign =
            self.replica().and_then(Replica::cluster).is_some_and(|ours| self.context.peers.is_foreign(from, ours));
        let has_replica = self.replica().is_some();
        let Some(relay) = &mut self.relay else { return };
        match message {
            PeerMessage::Keepalive { silent_ticks } => self.availability.hear_keepalive(from, silent_ticks),
            PeerMessage::Status(status) => {
                if let (Stage::Running(replica), None) = (&mut self.stage, status.replica) {
                    replica.peer_gone(from, &self.context);
                }
                self.context.peers.hear(from, *status, self.context.now.monotonic);
                if let Stage::Running(replica) = &mut self.stage {
                    replica.judge(from, &mut self.context);
                }
            }
            _ if is_foreign => {}
            PeerMessage::BeginGeneration(generation) => {
                relay.begin_generation(from, generation, self.context.now.monotonic)
            }
            PeerMessage::EndGeneration(generation) => relay.end_generation(generation),
            PeerMessage::Reply(client, reply) => relay.reply(client, reply),
            PeerMessage::Snapshot(id, _) if !has_replica => {
                self.context.send(from, PeerMessage::SnapshotAnswer(id, SnapshotAnswer::Refused))
            }
            message => self.with_replica(|replica, context| replica.receive(from, message, context)),
        }
        self.pass_on_relayed();
    }

    /// Asks the leader to add a node or remove one. The request may be lost, so repeat it until a report shows the change.
    pub(crate) fn change_membership(&mut self, node: NodeId, is_member: bool) {
        if let Some(leader) = self.relay.as_ref().and_then(Relay::leader) {
            self.context.send(leader, PeerMessage::Change { node, is_member });
        }
    }

    pub(crate) fn write_log(&mut self) {
        if self.context.now.monotonic >= self.tick_due {
            self.tick();
        }
        self.with_replica(Replica::write_log);
    }

    pub(crate) fn has_urgent_disk_work(&self) -> bool {
        self.replica().is_none_or(|replica| !replica.is_written_out())
    }

    pub(crate) fn poll_disk(&mut self) -> Option<DiskRequest> {
        let request = match &mut self.stage {
            Stage::Recovering(recovering) => recovering.recovery.poll_request(),
            Stage::Running(replica) => replica.journal().poll_request(self.context.now.monotonic),
            Stage::Closed => None,
        }?;
        self.disk_requests += 1;
        Some(request)
    }

    pub(crate) fn deliver(&mut self) {
        // Asking for a request may have let the recovery reach its next event.
        self.recover();
        self.with_replica(Replica::deliver);
        if self.relay.is_none() && self.report.is_none() && self.is_ready() {
            self.report();
            std::mem::take(&mut self.early).into_iter().for_each(|request| self.handle(request));
        }
    }

    pub(crate) fn poll_output(&mut self) -> Option<Outgoing> {
        loop {
            match self.context.outgoing.pop_front()? {
                Outgoing::Peer(node, message) if node == self.context.config.node => self.take_message(node, message),
                outgoing => return Some(outgoing),
            }
        }
    }

    pub(crate) fn deadline(&self) -> u64 {
        let own = if self.context.outgoing.is_empty() { self.tick_due } else { 0 };
        self.replica().and_then(|replica| replica.deadline(&self.context)).map_or(own, |due| due.min(own))
    }

    /// Gives up the lead for good, once all that was decided is committed.
    pub(crate) fn retire(&mut self) {
        self.context.is_retiring = true;
        self.announce_status();
        if let Stage::Running(replica) = &mut self.stage {
            replica.retire(&mut self.context);
        }
    }

    /// Closes the replica in good order.
    pub(crate) fn close(&mut self) {
        match &mut self.stage {
            Stage::Running(replica) => replica.stop(&mut self.context),
            // Nothing has been promised yet, so stopping here is as safe as a crash.
            _ => self.stage = Stage::Closed,
        }
    }

    /// Opens a replica in the place of one that [has closed](Self::has_closed).
    pub(crate) fn open(&mut self, plan: PartitionPlan) {
        if plan.replica() != self.plan.replica() {
            self.relay.iter_mut().for_each(|relay| relay.forget_terms(self.context.now.monotonic));
            self.pass_on_relayed();
        }
        self.stage = Stage::Recovering(Box::new(Recovering::new(&plan, self.context.config.has_peers)));
        (self.plan, self.report) = (plan, None);
    }

    fn replica(&self) -> Option<&Replica> {
        if let Stage::Running(replica) = &self.stage { Some(replica) } else { None }
    }

    /// Runs `work` on the replica, and then closes or reopens the replica if it has failed or ended.
    fn with_replica(&mut self, work: impl FnOnce(&mut Replica, &mut PartitionContext) -> Result<(), PartitionError>) {
        let Stage::Running(replica) = &mut self.stage else { return };
        match work(replica, &mut self.context).map(|()| replica.ending()) {
            Ok(None) => return,
            Ok(Some(Ending::Stop)) => self.stage = Stage::Closed,
            Ok(Some(Ending::Reopen)) => self.open(self.plan.clone()),
            Err(error) => {
                replica.abandon(&mut self.context);
                self.fail(error);
            }
        }
        self.announce_status();
    }

    fn fail(&mut self, error: PartitionError) {
        self.stage = Stage::Closed;
        self.context.outgoing.push_back(Outgoing::Failed(error));
    }

    fn recover(&mut self) {
        let Stage::Recovering(recovering) = &mut self.stage else { return };
        let Some(outcome) = recovering.advance(&mut self.context).transpose() else { return };
        let Stage::Recovering(found) = std::mem::replace(&mut self.stage, Stage::Closed) else { return };
        match outcome
            .and_then(|(journal, hard_state)| Replica::new(&self.plan, *found, journal, hard_state, &mut self.context))
        {
            Ok(replica) => self.stage = Stage::Running(Box::new(replica)),
            Err(error) => return self.fail(error),
        }
        self.plan.member.formatted = true;
        self.announce_status();
        if self.relay.is_some() {
            self.report();
        }
    }

    /// There is at most one tick in a turn, however late it is, so that peers do not time out because this shard paused.
    fn tick(&mut self) {
        self.tick_due = self.context.now.monotonic + TICK_NANOS;
        self.ticks += 1;
        self.context.peers.tick();
        self.with_replica(Replica::tick);
        self.watch_availability();
        // Every partition has the same clocks to look at, and one alarm is enough.
        if self.plan.id == PartitionId::CATALOG {
            self.skew_alarm.tick(&mut self.context);
        }
        if self.ticks.is_multiple_of(STATUS_TICKS) {
            self.announce_status();
        }
        if self.ticks.is_multiple_of(REPORT_TICKS) {
            self.report();
            self.relay.iter_mut().for_each(|relay| relay.give_up_on_overdue(self.context.now.monotonic));
            self.pass_on_relayed();
        }
    }

    fn watch_availability(&mut self) {
        let voters = self.replica().map_or_else(|| self.plan.nodes.clone(), Replica::voters);
        let (Some(relay), availability, context) = (&mut self.relay, &mut self.availability, &mut self.context) else {
            return;
        };
        if availability.tick(context.config.node, relay.leader(), &voters) {
            let is_served =
                |node| availability.is_heard(node) && context.peers.status(node).is_some_and(|it| it.has_leader);
            let is_led_elsewhere =
                availability.may_be_cut_off(context.config.node, &voters) || context.peers.heard_from().any(is_served);
            relay.tell_of_outage(is_led_elsewhere, context.now.monotonic);
        }
        if self.ticks.is_multiple_of(KEEPALIVE_TICKS) {
            let keepalive =
                |node| PeerMessage::Keepalive { silent_ticks: availability.silent_ticks(node, Lane::Clients) };
            context
                .outgoing
                .extend(context.peers.open_to(Lane::Clients).map(|node| Outgoing::Peer(node, keepalive(node))));
        }
        self.pass_on_relayed();
    }

    fn status(&self, recipient: NodeId) -> Status {
        let history = self.replica().and_then(|replica| replica.history(recipient, &self.context));
        Status {
            replica: self.replica().filter(|_| history.is_some()).map(Replica::status),
            is_retiring: self.context.is_retiring,
            has_leader: self.relay.as_ref().and_then(Relay::leader).is_some() && self.availability.is_served(),
            clocks: self.context.clock.readings(),
            history,
        }
    }

    fn announce_status(&mut self) {
        for node in Vec::from_iter(self.context.peers.reachable()) {
            self.context.send(node, PeerMessage::Status(self.status(node).into()));
        }
    }

    fn report(&mut self) {
        let leader = self.relay.as_ref().map_or(Some(self.context.config.node), Relay::leader);
        let report = self.replica().map(|replica| replica.report(leader, &self.context));
        if let Some(report) = report.filter(|report| self.report.as_ref() != Some(report)) {
            self.context.outgoing.push_back(Outgoing::Report(report.clone()));
            self.report = Some(report);
        }
    }

    fn pass_on_relayed(&mut self) {
        let node = self.context.config.node;
        while let Some(relayed) = self.relay.as_mut().and_then(|relay| relay.outputs.pop_front()) {
            match (relayed, &mut self.stage) {
                (Relayed::ToSession(client, reply), _) => {
                    self.context.outgoing.push_back(Outgoing::Local(Output::Reply(client, reply)))
                }
                // At once, so that it shares this turn's entry.
                (Relayed::ToLeader(leader, generation, request), Stage::Running(replica)) if leader == node => {
                    replica.handle_relayed(node, generation, request, &mut self.context);
                }
                (Relayed::ToLeader(leader, generation, request), _) => {
                    self.context.send(leader, PeerMessage::Request(generation, request))
                }
            }
        }
    }
}
