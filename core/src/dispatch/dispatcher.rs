//! Routes each request to the part that handles it, and orders the parts' work within a turn.

use std::time::Duration;

use bytes::Bytes;
use tickspool_wire::AckCause;
use tickspool_wire::admin::{DeduplicationUsage, DomainCounters, Latencies, QueueSummary};

use super::admin::{self, Admin};
use super::clients::{Attachment, Clients};
use super::config::{DispatchConfig, Space};
use super::dead_letters::{self, DeadLetters};
use super::feed::Placement;
use super::intake::{Offer, logged_bytes_max};
use super::loader::Loader;
use super::pace::{Pace, TURN_STEPS_MAX};
use super::proposals::{Entry, Milestone, Watermarks};
use super::proposer::Proposer;
use super::queue::LiveQueue;
use super::queues::LiveQueues;
use super::quota::Quotas;
use super::redrive::{self, Redrives};
use super::schedule::Schedule;
use super::settle::{Settlement, Settler};
use crate::controller::Controller;
use crate::id::{ClientId, Generation, LogIndex, PartitionId, Place, QueueId, Timestamp};
use crate::query::Query;
use crate::record::batch::MESSAGE_HEADER_BYTES;
use crate::record::codec::Malformed;
use crate::request::{
    BatchAddress, CatalogRequest, ClientRequest, Declaration, Output, PartitionRequest, Profile, PutBatch, Refusals,
    Reply, Request, Roles, Subscription,
};
use crate::store::Store;

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);

/// The leader of one partition.
///
/// Each turn, in this order:
/// 1. [`set_time`](Self::set_time), then [`handle`](Self::handle) each request and [`loaded`](Self::loaded) each read;
/// 2. [`take_entry`](Self::take_entry) until there is none, calling [`appended`](Self::appended) for each;
/// 3. [`advance`](Self::advance) to the log's watermarks, then [`deliver`](Self::deliver);
/// 4. [`poll_output`](Self::poll_output) until there is none.
///
/// The next turn is due at [`deadline`](Self::deadline), unless an input comes first.
///
/// The store runs ahead of the log. If an entry that was taken is not appended, drop the dispatcher and rebuild the
/// store from the journal.
pub struct Dispatcher {
    proposer: Proposer,
    /// It has work only on the catalog's partition.
    controller: Controller,
    clients: Clients,
    queues: LiveQueues,
    quotas: Quotas,
    settler: Settler,
    dead_letters: DeadLetters,
    redrives: Redrives,
    admin: Admin,
    loader: Loader,
    schedule: Schedule,
    pace: Pace,
    housekeeping_due: Timestamp,
    latencies: Latencies,
}

impl Dispatcher {
    /// Takes over a store whose log is committed up to its end, at `last_index`.
    pub fn new(config: DispatchConfig, store: Store, last_index: LogIndex, now: Timestamp) -> Self {
        // Epochs are made from the time, so this term's clock must start after the last term's ended.
        let now = now.max(store.time() + Duration::from_nanos(2));
        let (queues, dead_letters, redrives) =
            (LiveQueues::new(&store, now), DeadLetters::new(&store), Redrives::new(&store));
        let mut schedule = Schedule::default();
        redrives.queues().for_each(|queue| schedule.mark_ready(queue));
        let mut proposer = Proposer::new(config, store, last_index, now);
        let (mut controller, mut quotas) = (Controller::default(), Quotas::new(&config));
        proposer.transact(Ok(()), |transaction| controller.begin_term(transaction));
        quotas.share_usage(config.is_replicated, &mut proposer);
        if config.is_replicated && config.partition != PartitionId::CATALOG {
            let greeting = PartitionRequest::Catalog(CatalogRequest::Greet(config.partition));
            proposer.outputs.push_back(Output::Send(PartitionId::CATALOG, greeting));
        }
        Self {
            proposer,
            controller,
            clients: Clients::default(),
            queues,
            quotas,
            settler: Settler::default(),
            dead_letters,
            redrives,
            admin: Admin::default(),
            loader: Loader::default(),
            schedule,
            pace: Pace::default(),
            housekeeping_due: now + HOUSEKEEPING_INTERVAL,
            latencies: Latencies::default(),
        }
    }

    /// The replicated state. It matches the log whenever [`take_entry`](Self::take_entry) has nothing left.
    pub fn store(&self) -> &Store {
        &self.proposer.store
    }

    /// The store, for [`Store::relocate`].
    pub fn store_mut(&mut self) -> &mut Store {
        &mut self.proposer.store
    }

    /// Ends the term. Every entry must have been taken. In-memory queues are emptied, since the log knows nothing of
    /// their messages.
    pub fn into_store(mut self) -> Store {
        self.proposer.store.forget_unjournaled();
        self.proposer.store
    }

    /// Detaches all clients of one member. No attempt is counted as failed, since the clients did not fail.
    pub fn dismiss(&mut self, generation: Generation) {
        for client in self.clients.under(generation) {
            for attachment in self.clients.remove(client) {
                self.queues[attachment.queue].cut_off(&attachment.readers, self.proposer.now);
                self.leave(&attachment, true);
            }
        }
    }

    /// The log has gained an entry that is not the dispatcher's. Every entry must have been taken before it.
    pub fn skip_index(&mut self) {
        self.proposer.log.skip_index();
    }

    /// The latencies since this leader took over.
    pub fn latencies(&self) -> &Latencies {
        &self.latencies
    }

    /// The queues with the next ids, in one domain or all. A page that is not full is the last.
    pub fn list_queues(&self, domain: Option<&str>, after: QueueId) -> Vec<QueueSummary> {
        admin::list_queues(domain, after, &self.queues, &self.proposer)
    }

    /// How much of its room for deduplication each domain has used.
    pub fn deduplication_usage(&self) -> Vec<DeduplicationUsage> {
        admin::deduplication_usage(self.store())
    }

    /// What each domain's queues have counted since this leader took over. It is up to a second behind.
    pub fn domain_counters(&self) -> Vec<DomainCounters> {
        admin::domain_counters(&self.queues, self.store())
    }

    /// Moves the clock forward.
    pub fn set_time(&mut self, now: Timestamp) {
        self.proposer.now = self.proposer.now.max(now);
    }

    /// At most what `request` would add to the journal, if it asks to store messages there.
    pub fn journal_bytes(&self, request: &Request) -> Option<usize> {
        let (settings, bytes) = match request {
            Request::Client(client, ClientRequest::Put(batch)) => {
                let (queue, _) = self.clients.writer(*client, batch.handle)?;
                (self.proposer.queue(queue).settings(), batch.messages.len())
            }
            Request::Partition(PartitionRequest::Deliver { declaration, letter }) => {
                (&declaration.domain.settings, MESSAGE_HEADER_BYTES + letter.data.len())
            }
            Request::Partition(PartitionRequest::Redeliver(redelivery)) => {
                let settings = self.store().queues.get(&redelivery.origin)?.settings();
                (settings, redelivery.logged_bytes(settings.apps.len()))
            }
            _ => return None,
        };
        settings.is_journaled().then(|| logged_bytes_max(settings, bytes))
    }

    /// Acts on a request. If `space` is an error, that refuses whatever would add a message or a queue to the journal.
    pub fn handle(&mut self, request: Request, space: Space) {
        match request {
            Request::Client(client, request) => self.handle_client(client, request, space),
            Request::Partition(request) => self.handle_partition(request, space),
        }
        self.follow_up();
    }

    /// Takes the bytes that an [`Output::Load`] asked for.
    ///
    /// # Errors
    /// They are not the batch that was written there. The journal is corrupt.
    pub fn loaded(&mut self, address: BatchAddress, bytes: Bytes) -> Result<(), Malformed> {
        let bytes = address.extract(&bytes)?;
        if address.extent.is_some() {
            self.queues
                .get_mut(address.queue)
                .and_then(LiveQueue::feed_mut)
                .into_iter()
                .for_each(|feed| feed.loaded(address, &bytes));
            self.schedule.mark_ready(address.queue);
            return Ok(());
        }
        if self.store().holds(address) {
            self.proposer.store.payloads.cache_read_back((address.queue, address.first), bytes);
        }
        self.loader.finish(address).for_each(|queue| self.schedule.mark_ready(queue));
        Ok(())
    }

    /// The next entry for the log, if one is due. With `flush`, whatever has been decided is due.
    pub fn take_entry(&mut self, flush: bool) -> Option<Entry> {
        self.proposer.log.take_entry(self.proposer.now, flush)
    }

    /// The entry is in the log, and the journal has put its bytes at `place`.
    pub fn appended(&mut self, entry: &Entry, place: Place) {
        self.proposer.store.locate(&entry.data, entry.index, entry.time, place, |queue, batch| {
            self.queues
                .get_mut(queue)
                .and_then(LiveQueue::feed_mut)
                .into_iter()
                .for_each(|feed| feed.push(batch.clone()));
        });
    }

    /// The bytes that have been decided on and not yet taken as an entry.
    pub fn untaken_bytes(&self) -> usize {
        self.proposer.log.untaken_bytes()
    }

    /// Whether an answer is waiting for the disk, so that the journal should write at once.
    pub fn awaits_disk(&self) -> bool {
        self.proposer.log.awaits_disk()
    }

    /// Releases what was waiting for the log to come this far.
    pub fn advance(&mut self, watermarks: Watermarks) {
        self.proposer.advance(watermarks);
        self.follow_up();
    }

    /// Does a bounded amount of the work that is due: timers, then PUSHes.
    pub fn deliver(&mut self) {
        self.run_timers();
        let mut steps = 0;
        for _ in 0..self.schedule.ready_count() {
            if steps >= TURN_STEPS_MAX {
                break;
            }
            let Some(queue) = self.schedule.take_ready() else { break };
            steps += 1 + self.serve(queue);
        }
        self.pace.end_turn();
        self.clients.flush(&mut self.proposer.outputs);
        self.redrives.advance(&self.queues, &mut self.loader, &mut self.schedule, &mut self.proposer);
        self.admin.advance(&mut self.loader, &mut self.schedule, &mut self.proposer);
        self.follow_up();
        self.proposer.store.payloads.trim(self.proposer.log.durable());
    }

    /// The next thing to do.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.proposer.outputs.pop_front()
    }

    /// When the next turn is due.
    pub fn deadline(&self) -> Timestamp {
        let Proposer { now, log, store, outputs, .. } = &self.proposer;
        if self.schedule.ready_count() > 0 || !outputs.is_empty() || log.has_new_waiter() {
            return *now;
        }
        let timers = [self.schedule.next_timer(), log.deadline(), self.quotas.share_due(), store.forgetting_due()];
        timers.into_iter().chain([self.queues.sweep_due()]).flatten().fold(self.housekeeping_due, Timestamp::min)
    }

    fn handle_client(&mut self, client: ClientId, request: ClientRequest, space: Space) {
        match request {
            ClientRequest::Put(batch) => self.put(client, &batch, space),
            ClientRequest::Confirm(records) => self.settle(client, &records, Settlement::Confirm),
            ClientRequest::Reject(records) => self.settle(client, &records, Settlement::Reject),
            ClientRequest::Credit(bytes) => {
                self.clients.repay(client, bytes).for_each(|queue| self.schedule.mark_ready(queue));
            }
            ClientRequest::Resolve { handle, uri } => {
                self.proposer.transact(space, |transaction| self.controller.resolve(client, handle, uri, transaction));
            }
            ClientRequest::Open { handle, declaration, profile, roles } => {
                self.open(client, handle, &declaration, profile, &roles);
            }
            ClientRequest::Configure { handle, sub_id, subscriptions } => {
                self.configure(client, handle, sub_id, subscriptions);
            }
            ClientRequest::Close { handle, roles } => {
                self.clients
                    .remove_roles(client, handle, &roles)
                    .into_iter()
                    .for_each(|ended| self.leave(&ended, true));
                self.proposer.after_commit(Output::Reply(client, Reply::Closed { handle }));
            }
            ClientRequest::Detach { orderly } => {
                self.detach(client, orderly);
                if orderly {
                    self.proposer.after_commit(Output::Reply(client, Reply::Detached));
                }
            }
            ClientRequest::Quiesce => {
                let held = self.clients.quiesce(client).map(|it| self.queues[it.queue].held_by(&it.readers)).sum();
                self.proposer.after_commit(Output::Reply(client, Reply::Holding(held)));
            }
            ClientRequest::Query(query) => self.query(client, *query, space),
        }
    }

    fn handle_partition(&mut self, request: PartitionRequest, space: Space) {
        let Self { proposer, queues, quotas, .. } = self;
        match request {
            PartitionRequest::Catalog(request) => {
                proposer.transact(space, |transaction| self.controller.handle(request, transaction));
            }
            PartitionRequest::Define(domain) => queues.confirm_settings(&domain, proposer),
            PartitionRequest::Declare(declaration) => drop(queues.declare(&declaration, proposer)),
            PartitionRequest::Usage { from, domain, usage, has_refused } => {
                quotas.hear_usage(from, domain, usage, has_refused, proposer);
            }
            PartitionRequest::Deliver { declaration, letter } => {
                dead_letters::receive(&declaration, &letter, space, queues, quotas, proposer);
            }
            PartitionRequest::Redeliver(redelivery) => redrive::receive(&redelivery, space, queues, quotas, proposer),
            PartitionRequest::RedriveAnswered { queue, number, refused, reason } => {
                self.redrives.answered(queue, number, refused, reason, proposer);
            }
            PartitionRequest::LetterAnswered { queue, number, outcome } => {
                self.dead_letters.answered(queue, number, outcome, proposer);
                self.schedule.mark_ready(queue);
            }
        }
    }

    fn query(&mut self, asker: ClientId, query: Query, space: Space) {
        // These make their progress in `deliver`, which may have had its call in this turn already.
        if let Query::Peek { queue, .. } | Query::Redrive { queue, .. } = query {
            self.schedule.mark_ready(queue);
        }
        match query {
            Query::Catalog(query) => {
                self.proposer.transact(space, |transaction| self.controller.query(asker, query, transaction))
            }
            Query::Redrive { queue, order } => self.redrives.order(asker, queue, order, &mut self.proposer),
            query => self.admin.query(asker, query, &mut self.queues, &self.clients, &mut self.proposer),
        }
    }

    fn put(&mut self, client: ClientId, batch: &PutBatch, space: Space) {
        let acked = |refusals| Output::Reply(client, Reply::Acked { batch: batch.number, refusals });
        let Some((queue, profile)) = self.clients.writer(client, batch.handle) else {
            return self.proposer.outputs.push_back(acked(Refusals::all(AckCause::NotOpen)));
        };
        let takes_steps = profile.features.resume;
        let offer = Offer { queue, producer: Some(batch.producer), only_app: None, bytes: batch.messages.len(), space };
        let messages = batch.puts().map(|(message, step)| (message, step.filter(|_| takes_steps)));
        let admitted = self.queues[queue].admit(&offer, messages, &mut self.quotas, &mut self.proposer);
        self.pace.posted(admitted.successes as usize, self.proposer.now);
        self.proposer.output_after(admitted.awaits, acked(admitted.refusals));
    }

    fn settle(&mut self, client: ClientId, records: &[u8], settlement: Settlement) {
        let Self { settler, clients, queues, latencies, proposer, .. } = self;
        let receipts = settler.settle(client, records, settlement, clients, |queue, reader, records| {
            queues[queue].settle(reader, records, latencies, proposer);
        });
        // Receipts wait for a commit at every level, since a message may well be more durable than its level promises
        // and would then outlive its confirm. The session's credit waits behind them, which bounds their number.
        if !receipts.is_empty() {
            proposer.after_commit(Output::Reply(client, Reply::Receipts(receipts)));
        }
        if let Some(bytes) = clients.count_settled(client, records.len(), proposer.config.is_replicated) {
            proposer.log.defer_patiently(Output::Reply(client, Reply::Settled(bytes)));
        }
    }

    fn open(&mut self, client: ClientId, handle: u32, declaration: &Declaration, profile: Profile, roles: &Roles) {
        let (id, proposer) = (declaration.address.queue, &mut self.proposer);
        if !self.queues.declare(declaration, proposer) {
            return proposer.after_commit(Output::Reply(client, Reply::Retired { handle }));
        }
        self.queues.trim(id, proposer);
        let (live, queue) = (&mut self.queues[id], proposer.queue(id));
        let place = |reader| Placement::of(reader, &profile, queue, proposer.store.last_values.get(&id));
        let judged = roles.reader.as_ref().map_or(Ok(None), place);
        let (is_feed, placement) = (!matches!(judged, Ok(None)), judged.clone().ok().flatten());
        let outcome = judged.and_then(|placement| live.check_open(roles, placement.as_ref(), queue));
        let placed = placement.map(|placement| placement.answer(queue));
        let progress = roles.producer.map(|producer| queue.history.progress(producer).unwrap_or_default());
        let backlog = roles.reader.as_ref().filter(|_| !is_feed).map(|reader| queue.backlog_of(&reader.app));
        let must_stand = progress.is_some() || (is_feed && queue.settings().is_journaled() && !roles.is_repeated);
        if outcome.is_ok() {
            let attach = |target| live.attach(target, roles, placement.as_ref(), proposer);
            self.clients.add_roles(client, profile, handle, id, roles, attach);
        }
        let opened = Output::Reply(client, Reply::Opened { handle, outcome, progress, placed, backlog });
        if !must_stand {
            return proposer.outputs.push_back(opened);
        }
        // A producer will skip the posts that its progress covers, and a reader the messages before its position, so
        // neither a crash nor a newer leader may undo those.
        proposer.prove_lead(id);
        proposer.after_commit(opened);
    }

    fn configure(&mut self, client: ClientId, handle: u32, sub_id: u32, subscriptions: Vec<Subscription>) {
        let reader = self.clients.reader(client, handle, sub_id);
        let outcome = reader.map_or(Ok(()), |(queue, reader)| self.queues[queue].check_filters(reader, &subscriptions));
        let accepted = reader.filter(|_| outcome.is_ok());
        self.proposer.outputs.push_back(Output::Reply(client, Reply::Configured { handle, outcome }));
        let Some((queue, reader)) = accepted else { return };
        self.queues[queue].configure(reader, subscriptions, self.proposer.queue(queue));
        // Serving at once starts the backlog ahead of the answer to the client's next request.
        self.serve(queue);
        self.clients.flush(&mut self.proposer.outputs);
    }

    fn detach(&mut self, client: ClientId, is_orderly: bool) {
        self.clients.remove(client).for_each(|attachment| self.leave(&attachment, is_orderly));
    }

    fn leave(&mut self, attachment: &Attachment, is_orderly: bool) {
        self.queues[attachment.queue].leave(attachment, is_orderly, &mut self.proposer);
        self.schedule.mark_ready(attachment.queue);
    }

    /// Does what one queue has due, and returns how many messages that looked at.
    fn serve(&mut self, id: QueueId) -> usize {
        let Self { proposer, clients, loader, pace, latencies, .. } = self;
        // Expiry comes first, so that an expired message is never pushed.
        let Some(live) = self.queues.expire(id, proposer) else { return 0 };
        let served = live.deliver(clients, loader, pace, latencies, proposer);
        let letter_due = served.has_letters.then(|| self.dead_letters.send(id, loader, proposer)).flatten();
        served.due.into_iter().chain(letter_due).for_each(|due| self.schedule.wake_at(id, due, proposer.now));
        served.steps
    }

    /// Tells the other parts what the last step has decided, and what the log has made durable.
    fn follow_up(&mut self) {
        while let Some(milestone) = self.proposer.take_milestone() {
            match milestone {
                Milestone::Stored(stored) => {
                    if let Some(live) = self.queues.note_change(stored.queue, self.proposer.now) {
                        live.publish(&stored, &mut self.latencies, self.proposer.now);
                    }
                    stored.end.into_iter().for_each(|_| self.schedule.mark_ready(stored.queue));
                }
                Milestone::RedriveCommitted { queue, number } => {
                    self.redrives.committed(queue, number);
                    self.schedule.mark_ready(queue);
                }
                Milestone::KeyOwnersCommitted(queue) => self.schedule.mark_ready(queue),
                Milestone::LetterCommitted { queue, number } => {
                    self.dead_letters.committed(queue, number);
                    self.schedule.mark_ready(queue);
                }
            }
        }
        while let Some((queue, domain)) = self.proposer.take_changed() {
            self.quotas.watch(queue, domain, None, &mut self.proposer);
            self.schedule.mark_ready(queue);
        }
    }

    fn run_timers(&mut self) {
        let now = self.proposer.now;
        self.schedule.run_timers(now);
        if self.quotas.share_due().is_some_and(|due| due <= now) {
            self.quotas.share_usage(false, &mut self.proposer);
        }
        self.proposer.store.forget_expired_guids(now);
        if self.housekeeping_due <= now {
            self.housekeeping_due = now + HOUSEKEEPING_INTERVAL;
            self.do_housekeeping();
        }
        for id in self.queues.sweep_some(&mut self.proposer) {
            // Letters that were in an outbox at the start of the term have nothing else to set them going.
            if self.proposer.store.queues.get(&id).is_some_and(|queue| queue.has_letters_to_send()) {
                self.schedule.mark_ready(id);
            }
        }
    }

    /// It must not look at every queue, since an idle one is to cost nothing.
    fn do_housekeeping(&mut self) {
        std::mem::take(&mut self.proposer.store.shed_empty).into_iter().for_each(|id| self.schedule.mark_ready(id));
        self.quotas.watch_histories(&mut self.proposer);
        if self.proposer.config.is_replicated {
            self.quotas.share_usage(true, &mut self.proposer);
            self.proposer.transact(Ok(()), |transaction| self.controller.repeat_settings(transaction));
        }
        self.clients.release_buffers();
        self.dead_letters.release_memory(&self.proposer.store);
        self.loader.forget_cold_queues();
        self.proposer.outputs.extend(self.settler.take_report().map(Output::Notice));
    }
}
