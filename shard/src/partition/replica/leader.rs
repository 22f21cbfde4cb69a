//! A replica that is serving: it joins the dispatcher to the log, and to every member's relay.

use std::collections::{BTreeMap, VecDeque};

use tickspool_core::{ClientRequest, DispatchConfig, Dispatcher, LogIndex, Output, Request, Store, Ticket};

use super::admission::{self, Admission, ENTRY_BYTES_TARGET, Refusals, is_confirm};
use super::steward::Steward;
use super::stopwatch::Stopwatch;
use super::storage::{Reader, Storage};
use crate::partition::PartitionError;
use crate::partition::consensus::{MEMBERSHIP, RECORDS};
use crate::partition::membership::Membership;
use crate::partition::site::{Outgoing, Site};
use crate::peer::message::{Lane, NodeId, PeerMessage};

/// How long a leader that is handing over waits for its last entries to commit.
const DRAIN_NANOS: u64 = 500_000_000;

pub(super) struct Leader {
    pub(super) dispatcher: Dispatcher,
    pub(super) steward: Steward,
    /// What each member's requests must come under.
    tickets: BTreeMap<NodeId, Ticket>,
    /// PUTs that wait for the journal, and what must not overtake them. Their senders' credits bound it.
    held: VecDeque<Request>,
    held_confirms: usize,
    refusals: Refusals,
    pub(super) stopwatch: Stopwatch,
    /// It is handing over. It takes no request meanwhile, since the relays will repeat them to its successor.
    drains_until: Option<u64>,
}

impl Leader {
    /// The log must be [settled](Storage::is_settled).
    pub(super) fn new(store: Store, storage: &Storage, site: &mut Site) -> Self {
        let config = DispatchConfig {
            partition: site.partition,
            partition_count: site.config.partition_count,
            is_replicated: site.config.has_peers,
            queue_keepalive: site.config.queue_keepalive,
            entry_bytes_target: ENTRY_BYTES_TARGET,
        };
        site.clock.pass(store.time());
        let last_index = storage.journal.last_index();
        let mut leader = Self {
            dispatcher: Dispatcher::new(config, store, LogIndex(last_index), site.clock.time()),
            steward: Steward::new(last_index),
            tickets: BTreeMap::new(),
            held: VecDeque::new(),
            held_confirms: 0,
            refusals: Refusals::default(),
            stopwatch: Stopwatch::default(),
            drains_until: None,
        };
        if site.config.has_peers {
            let nodes = Vec::from_iter(site.roster.open_to(Lane::Clients).chain([site.config.node]));
            nodes.into_iter().for_each(|node| leader.welcome(node, storage, site));
        }
        leader
    }

    pub(super) fn welcome(&mut self, node: NodeId, storage: &Storage, site: &mut Site) {
        let ticket = site.draw_ticket(storage.consensus.term());
        self.tickets.insert(node, ticket);
        site.send(node, PeerMessage::Welcome(ticket));
    }

    /// The way to a member has broken. Its relay will start again from nothing.
    pub(super) fn dismiss(&mut self, node: NodeId) {
        if let Some(ticket) = self.tickets.remove(&node) {
            self.held.retain(|request| !matches!(request, Request::Client(client, _) if client.ticket == ticket));
            self.held_confirms = self.held.iter().filter(|request| is_confirm(request)).count();
            self.dispatcher.dismiss(ticket);
        }
    }

    pub(super) fn has_issued(&self, node: NodeId, ticket: Ticket) -> bool {
        self.tickets.get(&node) == Some(&ticket)
    }

    pub(super) fn begin_turn(&mut self, storage: &mut Storage, site: &mut Site) {
        self.dispatcher.set_time(site.clock.time());
        while let Some(request) = self.held.pop_front() {
            let was_confirm = is_confirm(&request);
            if let Some(request) = self.try_handle(request, storage, site) {
                return self.held.push_front(request);
            }
            self.held_confirms -= usize::from(was_confirm);
        }
    }

    pub(super) fn handle(&mut self, request: Request, storage: &mut Storage, site: &mut Site) {
        if self.drains_until.is_some() {
            return;
        }
        // Confirms must pass PUTs, since they are what frees space, but not each other, since relays settle them in
        // order. A close must pass neither, or ACKs could follow its answer.
        let keeps_order = !self.held.is_empty()
            && (self.dispatcher.journal_bytes(&request).is_some()
                || (self.held_confirms > 0 && is_confirm(&request))
                || matches!(request, Request::Client(_, ClientRequest::Close { .. } | ClientRequest::Detach { .. })));
        let waiting = if keeps_order { Some(request) } else { self.try_handle(request, storage, site) };
        self.held_confirms += usize::from(waiting.as_ref().is_some_and(is_confirm));
        self.held.extend(waiting);
    }

    /// Proposes the entries that are due. With `flush`, the log then has all that the store has.
    pub(super) fn append_entries(&mut self, flush: bool, storage: &mut Storage, site: &Site) {
        while let Some(entry) = self.dispatcher.take_entry(flush) {
            let place = storage.propose(RECORDS, entry.time.0, entry.data.clone());
            self.dispatcher.appended(&entry, place);
            storage.journal.write_by(site.clock.monotonic_at(entry.write_by));
        }
        if self.dispatcher.awaits_disk() {
            self.stopwatch.start(storage.journal.last_index(), site.now.monotonic);
            storage.journal.write_by(0);
        }
    }

    pub(super) fn change_membership(&mut self, membership: &Membership, storage: &mut Storage, site: &Site) {
        self.append_entries(true, storage, site);
        self.dispatcher.skip_index();
        storage.propose(MEMBERSHIP, self.dispatcher.store().time().0, membership.encode());
    }

    pub(super) fn deliver(&mut self, storage: &mut Storage, site: &mut Site) -> Result<(), PartitionError> {
        self.stopwatch.observe(storage.journal.durable(), storage.consensus.committed(), site.now.monotonic);
        self.dispatcher.advance(storage.consensus.watermarks(&storage.journal));
        if self.drains_until.is_none() {
            self.dispatcher.deliver();
        }
        while let Some(output) = self.dispatcher.poll_output() {
            let Output::Load(address) = output else {
                self.pass_on(output, site);
                continue;
            };
            storage
                .read(Reader::Dispatcher, address)
                .map_err(|cause| PartitionError::damaged(&storage.journal, address.place, cause))?;
        }
        Ok(())
    }

    pub(super) fn deadline(&self, storage: &Storage, site: &Site) -> u64 {
        let may_go_on = |request| admission::judge(request, &self.dispatcher, storage, site) != Admission::Later;
        match self.drains_until {
            Some(_) if storage.is_settled() => 0,
            Some(until) => until,
            None if self.held.front().is_some_and(may_go_on) => 0,
            None => site.clock.monotonic_at(self.dispatcher.deadline()),
        }
    }

    pub(super) fn begin_draining(&mut self, storage: &mut Storage, site: &Site) {
        self.drains_until.get_or_insert(site.now.monotonic + DRAIN_NANOS);
        (self.held, self.held_confirms) = Default::default();
        self.append_entries(true, storage, site);
        storage.journal.write_by(0);
    }

    pub(super) fn is_draining(&self) -> bool {
        self.drains_until.is_some()
    }

    pub(super) fn has_drained(&self, storage: &Storage, site: &Site) -> bool {
        self.drains_until.is_some_and(|until| storage.is_settled() || site.now.monotonic >= until)
    }

    /// Ends the term. The store that it returns matches the log only if the entries were flushed.
    pub(super) fn resign(mut self, site: &mut Site) -> Store {
        while let Some(output) = self.dispatcher.poll_output() {
            if !matches!(output, Output::Load(_)) {
                self.pass_on(output, site);
            }
        }
        self.tickets.iter().for_each(|(&node, &ticket)| site.send(node, PeerMessage::Farewell(ticket)));
        self.dispatcher.into_store()
    }

    fn pass_on(&self, output: Output, site: &mut Site) {
        match output {
            Output::Reply(client, reply) if site.config.has_peers => {
                if let Some((&node, _)) = self.tickets.iter().find(|&(_, &ticket)| ticket == client.ticket) {
                    site.send(node, PeerMessage::Reply(client, reply));
                }
            }
            output => site.outgoing.push_back(Outgoing::Local(output)),
        }
    }

    /// Hands the request back if it has to wait.
    fn try_handle(&mut self, request: Request, storage: &mut Storage, site: &mut Site) -> Option<Request> {
        let space = match admission::judge(&request, &self.dispatcher, storage, site) {
            Admission::Now => Ok(()),
            Admission::Later => return Some(request),
            Admission::Never(cause) => Err(cause),
        };
        match self.dispatcher.journal_bytes(&request) {
            Some(_) => {
                self.refusals.note(space, storage, site);
                self.dispatcher.handle(request, space);
                // The journal's room is only good for one entry, so entries must not pile up outside it.
                if self.dispatcher.untaken_bytes() > ENTRY_BYTES_TARGET {
                    self.append_entries(false, storage, site);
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
