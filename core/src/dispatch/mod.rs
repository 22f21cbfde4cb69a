//! The leader's half of a partition: it decides what to store and whom to give it to.
//!
//! Nothing here outlives a term. Consumers, windows and messages in flight are rebuilt as sessions attach again.

mod admin;
mod admit;
mod app;
mod attach;
mod batch_builder;
mod clients;
mod consumer;
mod deliveries;
mod feed;
mod history_room;
mod letters;
mod live;
mod loader;
mod log;
mod pace;
mod quota;
mod settle;
mod sweep;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tickspool_wire::admin::Latencies;
use tickspool_wire::{AckCause, EventWriter};

use self::admin::Peek;
use self::clients::Clients;
pub use self::clients::PUSH_CREDIT_BYTES;
use self::history_room::HistoryAlarms;
use self::live::LiveQueue;
use self::loader::Loader;
use self::log::{Deferred, Log};
pub use self::log::{Entry, Watermarks};
use self::pace::Pace;
use self::quota::DomainQuotas;
use self::sweep::Sweep;
use crate::controller::{Controller, Transaction};
use crate::domain::Durability;
use crate::id::{ClientId, DomainId, LogIndex, PartitionId, Place, QueueId, Sequence, Ticket, Timestamp};
use crate::meter::Meter;
use crate::notice::Notice;
use crate::record::codec::Malformed;
use crate::record::{NewChange, Structure};
use crate::request::{BatchAddress, CatalogRequest, ClientRequest, Output, PeerRequest, Reply, Request};
use crate::store::Store;

/// The most messages that one call of [`Dispatcher::deliver`] looks at, and what one app of one queue usually gets
/// of those. The first bounds a shard's turn; the second shares it out.
const TURN_STEPS_MAX: usize = 8192;
const APP_STEPS_MAX: usize = 1024;

/// Whether the journals can take what a request would store, and if not, why.
pub type Space = Result<(), AckCause>;

/// What a dispatcher must know of the broker around it.
#[derive(Clone, Copy, Debug)]
pub struct DispatchConfig {
    /// The partition that it leads.
    pub partition: PartitionId,
    /// How many partitions there are.
    pub partition_count: u16,
    /// Whether leaders can change, so that what partitions tell each other can be lost and must be repeated.
    pub is_replicated: bool,
    /// How long a queue may be empty and unattached before it is collected.
    pub queue_keepalive: Duration,
    /// The size beyond which an entry takes no further decision. One decision alone can be larger.
    pub entry_bytes_target: usize,
}

/// The leader of one partition.
///
/// Each turn, in this order:
/// 1. [`set_time`](Self::set_time), then [`handle`](Self::handle) each request and [`loaded`](Self::loaded) each read;
/// 2. [`take_entry`](Self::take_entry) until there is none, telling [`appended`](Self::appended) of each;
/// 3. [`advance`](Self::advance) to the log's watermarks, then [`deliver`](Self::deliver);
/// 4. [`poll_output`](Self::poll_output) until there is none.
///
/// The next turn is due at [`deadline`](Self::deadline), unless an input comes first.
///
/// The store runs ahead of the log. If an entry that was taken is not appended, drop the dispatcher and rebuild the
/// store from the journal.
pub struct Dispatcher {
    config: DispatchConfig,
    store: Store,
    log: Log,
    now: Timestamp,
    clients: Clients,
    queues: FxHashMap<QueueId, LiveQueue>,
    /// Queues that may have something to deliver.
    ready: VecDeque<QueueId>,
    timers: BinaryHeap<Reverse<(Timestamp, QueueId)>>,
    loader: Loader,
    pace: Pace,
    quotas: DomainQuotas,
    history_alarms: HistoryAlarms,
    /// Domains whose settings the catalog has not confirmed to this leader. Nothing in them expires yet, because their
    /// TTL may have been raised while the broker was down.
    unconfirmed_domains: BTreeSet<DomainId>,
    /// It has work only on the catalog's partition.
    controller: Controller,
    sweep: Sweep,
    peeks: Vec<Peek>,
    latencies: Latencies,
    outputs: VecDeque<Output>,
    /// Something has begun to wait for the log since entries were last taken, so their write may be due sooner.
    has_new_waiter: bool,
    acks: EventWriter,
    /// Scratch space, kept to spare an allocation for each batch.
    ranges: Vec<Range<Sequence>>,
}

impl Dispatcher {
    /// Takes over a store whose log is committed up to its end, at `last_index`.
    pub fn new(config: DispatchConfig, store: Store, last_index: LogIndex, now: Timestamp) -> Self {
        // Past the last term's, so that this one's epochs are its own.
        let now = now.max(store.time() + Duration::from_nanos(2));
        let mut dispatcher = Self {
            config,
            queues: store.queues.values().map(|queue| (queue.id, LiveQueue::new(queue, now))).collect(),
            sweep: Sweep::new(now),
            unconfirmed_domains: store.domains.keys().copied().collect(),
            store,
            log: Log::new(last_index, config.entry_bytes_target),
            now,
            clients: Clients::default(),
            ready: VecDeque::new(),
            timers: BinaryHeap::new(),
            loader: Loader::default(),
            pace: Pace::default(),
            quotas: DomainQuotas::default(),
            history_alarms: HistoryAlarms::default(),
            controller: Controller::default(),
            peeks: Vec::new(),
            latencies: Latencies::default(),
            outputs: VecDeque::new(),
            has_new_waiter: false,
            acks: EventWriter::new(),
            ranges: Vec::new(),
        };
        dispatcher.with_controller(Ok(()), Controller::begin_term);
        dispatcher.share_usage(config.is_replicated);
        if config.is_replicated && config.partition != PartitionId::CATALOG {
            dispatcher.outputs.push_back(Output::Send(
                PartitionId::CATALOG,
                PeerRequest::Catalog(CatalogRequest::Greet(config.partition)),
            ));
        }
        dispatcher
    }

    /// The replicated state. It matches the log whenever [`take_entry`](Self::take_entry) has nothing left.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The store, for [`Store::relocate`].
    pub fn store_mut(&mut self) -> &mut Store {
        &mut self.store
    }

    /// Ends the term. Every entry must have been taken. In-memory queues are emptied, since the log knows nothing of
    /// their messages.
    pub fn into_store(mut self) -> Store {
        self.store.forget_unjournaled();
        self.store
    }

    /// Lets go of a member's clients, through no fault of theirs.
    pub fn dismiss(&mut self, ticket: Ticket) {
        self.clients.under(ticket).into_iter().for_each(|client| self.leave_all(client, true));
    }

    /// The log has gained an entry that is not the dispatcher's. Every entry must have been taken before it.
    pub fn skip_index(&mut self) {
        self.log.skip_index();
    }

    /// Since this leader took over.
    pub fn latencies(&self) -> &Latencies {
        &self.latencies
    }

    /// Moves the clock forward.
    pub fn set_time(&mut self, now: Timestamp) {
        self.now = self.now.max(now);
    }

    /// Acts on a request. If `space` is an error, that refuses whatever would add a message or a queue to the journal.
    pub fn handle(&mut self, request: Request, space: Space) {
        match request {
            Request::Client(client, request) => self.handle_client(client, request, space),
            Request::Peer(request) => self.handle_peer(request, space),
        }
    }

    fn handle_client(&mut self, client: ClientId, request: ClientRequest, space: Space) {
        match request {
            ClientRequest::Put(batch) => self.put(client, &batch, space),
            ClientRequest::Confirm(records) => self.settle(client, &records, false),
            ClientRequest::Reject(records) => self.settle(client, &records, true),
            ClientRequest::Credit(bytes) => self.credit(client, bytes),
            ClientRequest::Resolve { handle, uri } => self
                .with_controller(space, |controller, transaction| controller.resolve(client, handle, uri, transaction)),
            ClientRequest::Open { handle, declaration, profile, roles } => {
                self.open(client, handle, &declaration, profile, &roles);
            }
            ClientRequest::Configure { handle, sub_id, subscriptions } => {
                self.configure(client, handle, sub_id, subscriptions);
            }
            ClientRequest::Close { handle, roles } => self.close(client, handle, &roles),
            ClientRequest::Detach { orderly } => self.detach(client, orderly),
            ClientRequest::Quiesce => self.quiesce(client),
            ClientRequest::Query(query) => self.query(client, *query),
        }
    }

    fn handle_peer(&mut self, request: PeerRequest, space: Space) {
        match request {
            PeerRequest::Catalog(request) => {
                self.with_controller(space, |controller, transaction| controller.handle(request, transaction))
            }
            PeerRequest::Define(domain) => {
                self.define(&domain);
                self.propose_history_room(domain.id);
                self.unconfirmed_domains.remove(&domain.id);
            }
            PeerRequest::Declare(declaration) => drop(self.declare(&declaration)),
            PeerRequest::Usage { from, domain, usage, has_refused } => {
                self.hear_usage(from, domain, usage, has_refused)
            }
            PeerRequest::Deliver { declaration, letter } => self.receive_letter(&declaration, &letter, space),
            PeerRequest::LetterAnswered { queue, number, outcome } => self.letter_answered(queue, number, outcome),
        }
    }

    /// Takes the bytes that an [`Output::Load`] asked for.
    ///
    /// # Errors
    /// They are not the batch that was written there. The journal is corrupt.
    pub fn loaded(&mut self, address: BatchAddress, bytes: Bytes) -> Result<(), Malformed> {
        address.verify(&bytes)?;
        if self.store.holds(address) {
            self.store.payloads.cache_read_back((address.queue, address.first), bytes);
        }
        for queue in self.loader.finish(address) {
            self.mark_ready(queue);
        }
        Ok(())
    }

    /// The next entry for the log, if one is due. With `flush`, whatever has been decided is due.
    pub fn take_entry(&mut self, flush: bool) -> Option<Entry> {
        self.has_new_waiter = false;
        self.log.take_entry(self.now, flush)
    }

    /// The entry is in the log, and the journal has put its bytes at `place`.
    pub fn appended(&mut self, entry: &Entry, place: Place) {
        self.store.locate(&entry.data, entry.index, entry.time, place);
    }

    /// The bytes that have been decided on and not yet taken as an entry.
    pub fn untaken_bytes(&self) -> usize {
        self.log.untaken_bytes()
    }

    /// Whether an answer is waiting for the disk, so that the journal should write at once.
    pub fn awaits_disk(&self) -> bool {
        self.log.awaits_disk()
    }

    /// Releases what was waiting for the log to come this far.
    pub fn advance(&mut self, watermarks: Watermarks) {
        self.log.watermarks = watermarks;
        while let Some(deferred) = self.log.take_released() {
            self.carry_out(deferred);
        }
        self.outputs.extend(std::iter::from_fn(|| self.log.take_patient()));
    }

    /// Does a bounded amount of the work that is due: timers, then PUSHes.
    pub fn deliver(&mut self) {
        self.run_timers();
        let mut steps = 0;
        for _ in 0..self.ready.len() {
            if steps >= TURN_STEPS_MAX {
                break;
            }
            let Some(queue) = self.ready.pop_front() else { break };
            steps += 1 + self.serve(queue);
        }
        self.pace.end_turn();
        self.clients.flush(&mut self.outputs);
        self.advance_peeks();
        self.store.payloads.trim(self.log.watermarks.durable);
    }

    /// The next thing to do.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// When the next turn is due.
    pub fn deadline(&self) -> Timestamp {
        if !self.ready.is_empty() || !self.outputs.is_empty() || self.has_new_waiter {
            return self.now;
        }
        let timer = self.timers.peek().map(|&Reverse((due, _))| due);
        [timer, self.log.deadline(), self.quotas.share_due, self.store.forgetting_due()]
            .into_iter()
            .flatten()
            .fold(self.sweep.due, Timestamp::min)
    }

    fn run_timers(&mut self) {
        while let Some(&Reverse((due, queue))) = self.timers.peek()
            && due <= self.now
        {
            self.timers.pop();
            if self.queues.get_mut(&queue).is_some_and(|live| live.wake_at.take_if(|at| *at == due).is_some()) {
                self.mark_ready(queue);
            }
        }
        if self.quotas.share_due.is_some_and(|due| due <= self.now) {
            self.share_usage(false);
        }
        self.store.forget_expired_guids(self.now);
        if self.sweep.due <= self.now {
            self.sweep_some();
        }
    }

    fn mark_ready(&mut self, queue: QueueId) {
        if self.queues.get_mut(&queue).is_some_and(|live| !std::mem::replace(&mut live.is_ready, true)) {
            self.ready.push_back(queue);
        }
    }

    fn wake_at(&mut self, queue: QueueId, due: Timestamp) {
        if let Some(live) = self.queues.get_mut(&queue).filter(|live| live.wake_at.is_none_or(|at| due < at)) {
            live.wake_at = Some(due);
            self.timers.push(Reverse((due, queue)));
        }
    }

    /// Changes a queue's messages, and logs that if they are in the journal.
    fn change(&mut self, queue: QueueId, change: &NewChange<'_>) {
        if self.store.queues.get(&queue).is_some_and(|queue| queue.settings().is_journaled()) {
            change.encode(queue, self.log.draft(0, self.now));
        }
        self.store.change(queue, change);
        self.usage_changed(queue);
    }

    /// A leader may have been replaced without knowing it. An entry that commits from here on proves that it has not,
    /// so this sees to it that there is one, even if that changes nothing.
    fn prove_lead(&mut self, queue: QueueId) {
        if self.config.is_replicated && self.log.untaken_bytes() == 0 {
            self.change(queue, &NewChange::Expire(Sequence::FIRST));
        }
    }

    /// Has the catalog's controller take one step, and logs what it decides.
    fn with_controller(&mut self, space: Space, step: impl FnOnce(&mut Controller, &mut Transaction<'_>)) {
        let mut transaction = Transaction::new(&mut self.store.catalog, self.config.partition_count, self.now, space);
        step(&mut self.controller, &mut transaction);
        let Transaction { records, outputs, .. } = transaction;
        records.iter().for_each(|record| self.log.draft(record.len(), self.now).extend_from_slice(record));
        outputs.into_iter().for_each(|output| self.after_commit(output));
    }

    fn restructure(&mut self, structure: Structure) {
        structure.encode(self.log.draft(0, self.now));
        self.store.restructure(structure);
    }

    /// Carries out `deferred` once all that has been decided so far is durable at `level`.
    fn after(&mut self, level: Option<Durability>, deferred: Deferred) {
        match self.log.defer(level, deferred) {
            Some(deferred) => self.carry_out(deferred),
            None => self.has_new_waiter = true,
        }
    }

    fn after_commit(&mut self, output: Output) {
        self.after(Some(Durability::Quorum), Deferred::Output(output));
    }

    fn carry_out(&mut self, deferred: Deferred) {
        match deferred {
            Deferred::Output(output) => self.outputs.push_back(output),
            Deferred::Publish { queue, end, acks, since } => {
                let Some(live) = self.queues.get_mut(&queue) else { return };
                Meter { counters: &mut live.counters, latencies: &mut self.latencies }
                    .acked(acks, self.now.0 - since.0);
                if let Some(end) = end {
                    live.visible = live.visible.max(end);
                    self.mark_ready(queue);
                }
            }
            Deferred::Letter { queue, number } => {
                if let Some(live) = self.queues.get_mut(&queue) {
                    live.postman.committed = number;
                    self.mark_ready(queue);
                }
            }
        }
    }

    fn reply(&mut self, client: ClientId, reply: Reply) {
        self.outputs.push_back(Output::Reply(client, reply));
    }

    fn notify(&mut self, notice: Notice) {
        self.outputs.push_back(Output::Notice(notice));
    }
}
