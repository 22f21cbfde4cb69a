//! A replica that is serving: it joins the dispatcher to the log, and to every member's relay.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use tickspool_core::query::{BackupStep, Query, QueryAnswer};
use tickspool_core::{
    BatchAddress, ClientId, ClientRequest, DispatchConfig, Dispatcher, Generation, LogIndex, Output, Reply, Request,
    Store,
};
use tickspool_wire::admin::{CommandError, FrozenPartition};

use super::admission::{self, Admission, ENTRY_BYTES_TARGET, Refusals, is_confirm};
use super::backup::Backups;
use super::frozen::FrozenStore;
use super::membership_controller::MembershipController;
use super::stage_timer::StageTimer;
use super::storage::{Reader, Storage};
use crate::partition::consensus::RECORDS;
use crate::partition::context::{Outgoing, PartitionContext};
use crate::partition::error::PartitionError;
use crate::peer::message::{Lane, NodeId, PeerMessage};

/// How long a leader that is handing over waits for its last entries to commit.
const DRAIN_NANOS: u64 = 500_000_000;
/// Last values are in memory, and in both of the checkpoints that the journal keeps room for.
const LAST_VALUES_BYTES_MAX: u64 = 2 << 30;
const LAST_VALUES_SHARE_OF_BUDGET: u64 = 8;

pub(super) struct Leader {
    pub(super) dispatcher: Dispatcher,
    pub(super) membership: MembershipController,
    pub(super) backups: Backups,
    /// The generation that each member's requests must carry.
    generations: BTreeMap<NodeId, Generation>,
    /// PUTs that wait for the journal, and what must not overtake them. Their senders' credits bound it.
    held: VecDeque<Request>,
    held_confirms: usize,
    refusals: Refusals,
    /// Reads that the dispatcher wants. Retained batches share a read, and the newest of them may not be durable yet.
    unstarted_reads: Vec<BatchAddress>,
    pub(super) stage_timer: StageTimer,
    /// It is handing over. It takes no request meanwhile, since the relays will repeat them to its successor.
    drains_until: Option<u64>,
}

impl Leader {
    /// The log must be [settled](Storage::is_settled).
    pub(super) fn new(store: Store, storage: &Storage, context: &mut PartitionContext) -> Self {
        let config = DispatchConfig {
            partition: context.partition,
            partition_count: context.config.partition_count,
            is_replicated: context.config.has_peers,
            queue_keepalive: context.config.queue_keepalive,
            entry_bytes_target: ENTRY_BYTES_TARGET,
            last_values_bytes_max: LAST_VALUES_BYTES_MAX
                .min(storage.reclaimer.budget_bytes() / LAST_VALUES_SHARE_OF_BUDGET),
        };
        context.clock.pass(store.time());
        let last_index = storage.journal.last_index();
        let mut leader = Self {
            dispatcher: Dispatcher::new(config, store, LogIndex(last_index), context.clock.time()),
            membership: MembershipController::new(last_index),
            backups: Backups::default(),
            generations: BTreeMap::new(),
            held: VecDeque::new(),
            held_confirms: 0,
            refusals: Refusals::default(),
            unstarted_reads: Vec::new(),
            stage_timer: StageTimer::default(),
            drains_until: None,
        };
        if context.config.has_peers {
            let nodes = Vec::from_iter(context.peers.open_to(Lane::Clients).chain([context.config.node]));
            nodes.into_iter().for_each(|node| leader.begin_generation(node, storage, context));
        }
        leader
    }

    pub(super) fn begin_generation(&mut self, node: NodeId, storage: &Storage, context: &mut PartitionContext) {
        let generation = context.next_generation(storage.consensus.term());
        self.generations.insert(node, generation);
        context.send(node, PeerMessage::BeginGeneration(generation));
    }

    /// The connection to a member has broken. Its relay will repeat everything once it has a new generation.
    pub(super) fn dismiss(&mut self, node: NodeId) {
        if let Some(generation) = self.generations.remove(&node) {
            self.held
                .retain(|request| !matches!(request, Request::Client(client, _) if client.generation == generation));
            self.held_confirms = self.held.iter().filter(|request| is_confirm(request)).count();
            self.dispatcher.dismiss(generation);
        }
    }

    pub(super) fn has_issued(&self, node: NodeId, generation: Generation) -> bool {
        self.generations.get(&node) == Some(&generation)
    }

    pub(super) fn begin_turn(&mut self, storage: &mut Storage, context: &mut PartitionContext) {
        self.dispatcher.set_time(context.clock.time());
        self.backups.take_deferred().into_iter().for_each(|request| self.handle(request, storage, context));
        while let Some(request) = self.held.pop_front() {
            let was_confirm = is_confirm(&request);
            if let Some(request) = self.try_handle(request, storage, context) {
                return self.held.push_front(request);
            }
            self.held_confirms -= usize::from(was_confirm);
        }
    }

    pub(super) fn handle(&mut self, request: Request, storage: &mut Storage, context: &mut PartitionContext) {
        if self.drains_until.is_some() {
            return;
        }
        if let Request::Client(asker, ClientRequest::Query(query)) = &request
            && let Query::Backup(id, step) = **query
        {
            return self.handle_backup(*asker, id, step, storage, context);
        }
        let Some(request) = self.backups.screen(request) else { return };
        // Confirms must pass PUTs, since they are what frees space, but not each other, since relays settle them in
        // order. A close must pass neither, or ACKs could follow its answer.
        let keeps_order = !self.held.is_empty()
            && (self.dispatcher.journal_bytes(&request).is_some()
                || (self.held_confirms > 0 && is_confirm(&request))
                || matches!(request, Request::Client(_, ClientRequest::Close { .. } | ClientRequest::Detach { .. })));
        let waiting = if keeps_order { Some(request) } else { self.try_handle(request, storage, context) };
        self.held_confirms += usize::from(waiting.as_ref().is_some_and(is_confirm));
        self.held.extend(waiting);
    }

    /// Proposes the entries that are due. With `flush`, the log then has all that the store has.
    pub(super) fn append_entries(&mut self, flush: bool, storage: &mut Storage, context: &PartitionContext) {
        while let Some(entry) = self.dispatcher.take_entry(flush) {
            let place = storage.propose(RECORDS, entry.time.0, entry.data.clone());
            self.dispatcher.appended(&entry, place);
            storage.journal.write_by(context.clock.monotonic_at(entry.write_by));
        }
        if self.dispatcher.awaits_disk() {
            self.stage_timer.start(storage.journal.last_index(), context.now.monotonic);
            storage.journal.write_by(0);
        }
    }

    /// Proposes an entry that is not one of the dispatcher's, after all of those. An operator may be waiting for it.
    pub(super) fn append_own_entry(
        &mut self,
        kind: u8,
        data: Bytes,
        storage: &mut Storage,
        context: &PartitionContext,
    ) {
        self.append_entries(true, storage, context);
        self.dispatcher.skip_index();
        storage.propose(kind, self.dispatcher.store().time().0, data);
        storage.journal.write_by(0);
    }

    pub(super) fn deliver(
        &mut self,
        storage: &mut Storage,
        context: &mut PartitionContext,
    ) -> Result<(), PartitionError> {
        self.stage_timer.observe(storage.journal.durable(), storage.consensus.committed(), context.now.monotonic);
        self.dispatcher.advance(storage.consensus.watermarks(&storage.journal));
        if self.drains_until.is_none() {
            self.dispatcher.deliver();
        }
        while let Some(output) = self.dispatcher.poll_output() {
            match output {
                Output::Load(address) => self.unstarted_reads.push(address),
                output => self.pass_on(output, context),
            }
        }
        self.start_reads(storage)?;
        for (asker, result) in
            self.backups.advance(context.partition, self.dispatcher.store(), storage, context.now.monotonic)
        {
            self.pass_on(Output::Reply(asker, Reply::Answer(result)), context);
        }
        Ok(())
    }

    pub(super) fn deadline(&self, storage: &Storage, context: &PartitionContext) -> u64 {
        let may_go_on = |request| {
            let journal_bytes = self.dispatcher.journal_bytes(request);
            admission::judge(request, journal_bytes, &self.dispatcher, storage, context) != Admission::Later
        };
        match self.drains_until {
            Some(_) if storage.is_settled() => 0,
            Some(until) => until,
            None if self.held.front().is_some_and(may_go_on) => 0,
            None => context.clock.monotonic_at(self.dispatcher.deadline()).min(self.backups.deadline()),
        }
    }

    pub(super) fn begin_draining(&mut self, storage: &mut Storage, context: &PartitionContext) {
        self.drains_until.get_or_insert(context.now.monotonic + DRAIN_NANOS);
        (self.held, self.held_confirms) = Default::default();
        self.append_entries(true, storage, context);
        storage.journal.write_by(0);
    }

    pub(super) fn is_draining(&self) -> bool {
        self.drains_until.is_some()
    }

    pub(super) fn has_drained(&self, storage: &Storage, context: &PartitionContext) -> bool {
        self.drains_until.is_some_and(|until| storage.is_settled() || context.now.monotonic >= until)
    }

    /// Ends the term. The store that it returns matches the log only if the entries were flushed.
    pub(super) fn resign(mut self, context: &mut PartitionContext) -> Store {
        while let Some(output) = self.dispatcher.poll_output() {
            if !matches!(output, Output::Load(_)) {
                self.pass_on(output, context);
            }
        }
        self.generations
            .iter()
            .for_each(|(&node, &generation)| context.send(node, PeerMessage::EndGeneration(generation)));
        self.dispatcher.into_store()
    }

    fn start_reads(&mut self, storage: &mut Storage) -> Result<(), PartitionError> {
        let mut outcome = Ok(());
        self.unstarted_reads.retain(|&address| match storage.read(Reader::Dispatcher, address) {
            Ok(()) => false,
            Err(_) if address.extent.is_some() && storage.journal.unwritten_bytes() > 0 => true,
            Err(cause) => {
                outcome = Err(PartitionError::damaged(&storage.journal, address.place, cause));
                false
            }
        });
        outcome
    }

    fn handle_backup(
        &mut self,
        asker: ClientId,
        id: u64,
        step: BackupStep,
        storage: &mut Storage,
        context: &mut PartitionContext,
    ) {
        let now = context.now.monotonic;
        if matches!(step, BackupStep::Freeze) && self.backups.is_prepared(id) {
            self.freeze_for_backup(id, storage, context);
        }
        let result = match step {
            BackupStep::Prepare => self.backups.prepare(id, now),
            BackupStep::Freeze if self.backups.ask(id, asker, None, now) => return,
            BackupStep::Read(offset) if self.backups.ask(id, asker, Some(offset), now) => return,
            BackupStep::Freeze | BackupStep::Read(_) => Err(CommandError::BackupDropped(context.partition)),
            BackupStep::End => {
                self.backups.end(id);
                Ok(QueryAnswer::Done)
            }
        };
        self.pass_on(Output::Reply(asker, Reply::Answer(result)), context);
    }

    fn freeze_for_backup(&mut self, id: u64, storage: &mut Storage, context: &mut PartitionContext) {
        self.append_entries(true, storage, context);
        // A leader that has been replaced without knowing it lacks the newest messages, and cannot commit a new entry.
        if context.config.has_peers {
            self.append_own_entry(RECORDS, Bytes::new(), storage, context);
        }
        let summary = FrozenPartition {
            cluster: storage.consensus.cluster().unwrap_or(0) as u64,
            time_ns: context.clock.time().0,
            segment_bytes: storage.journal.segment_bytes(),
        };
        self.backups.freeze(id, FrozenStore::new(self.dispatcher.store(), storage, context), summary);
    }

    fn pass_on(&self, output: Output, context: &mut PartitionContext) {
        match output {
            Output::Reply(client, reply) if context.config.has_peers => {
                if let Some((&node, _)) =
                    self.generations.iter().find(|&(_, &generation)| generation == client.generation)
                {
                    context.send(node, PeerMessage::Reply(client, reply));
                }
            }
            output => context.outgoing.push_back(Outgoing::Local(output)),
        }
    }

    /// Hands the request back if it has to wait.
    fn try_handle(
        &mut self,
        request: Request,
        storage: &mut Storage,
        context: &mut PartitionContext,
    ) -> Option<Request> {
        let journal_bytes = self.dispatcher.journal_bytes(&request);
        let space = match admission::judge(&request, journal_bytes, &self.dispatcher, storage, context) {
            Admission::Now => Ok(()),
            Admission::Later => return Some(request),
            Admission::Never(cause) => Err(cause),
        };
        match journal_bytes {
            Some(_) => {
                self.refusals.note(space, storage, context);
                self.dispatcher.handle(request, space);
                // The journal's room is only good for one entry, so entries must not pile up outside it.
                if self.dispatcher.untaken_bytes() > ENTRY_BYTES_TARGET {
                    self.append_entries(false, storage, context);
                }
            }
            None if self.refusals.is_full && storage.journal.room() == 0 => {
                self.dispatcher.handle(request, Err(admission::own_shortage(storage)))
            }
            None => self.dispatcher.handle(request, Ok(())),
        }
        None
    }
}
