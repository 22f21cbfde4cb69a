//! Queues coming into being on this partition, and clients attaching to them and leaving.

use std::sync::Arc;

use tickspool_wire::control::{DEFAULT_APP_ID, Status, StatusCategory};

use super::Dispatcher;
use super::app::App;
use super::clients::{Handle, Outlet, Seat};
use super::live::LiveQueue;
use crate::domain::{Domain, Mode};
use crate::id::{ClientId, PartitionId, QueueId};
use crate::notice::{Code, Notice};
use crate::record::{Change, Failure, Structure};
use crate::request::{CatalogRequest, Declaration, Output, PeerRequest, Profile, Reader, Reply, Roles, Subscription};
use crate::store::queue::Queue;

impl Dispatcher {
    /// Follows a domain's settings, unless they are no news.
    pub(super) fn define(&mut self, domain: &Arc<Domain>) {
        let known = self.store.domains.get(&domain.id).map(|share| &share.domain);
        if known.is_some_and(|known| known.revision >= domain.revision) {
            return;
        }
        self.restructure(Structure::Settings(Arc::clone(domain)));
        for id in self.store.queues_of(domain.id) {
            if let Some(live) = self.queues.get_mut(&id) {
                live.follow(&self.store.queues[&id], self.now);
            }
            self.usage_changed(id);
            self.mark_ready(id);
        }
    }

    /// Creates the queue if need be. Returns false if it has been collected, which the catalog is then reminded of.
    pub(super) fn declare(&mut self, declaration: &Declaration) -> bool {
        let Declaration { address, name, domain } = declaration;
        if self.store.retired.contains(&address.queue) {
            let release = CatalogRequest::Release { domain: domain.id, name: name.clone(), address: *address };
            self.after_commit(Output::Send(PartitionId::CATALOG, PeerRequest::Catalog(release)));
            return false;
        }
        self.define(domain);
        if !self.queues.contains_key(&address.queue) {
            self.restructure(Structure::Create { queue: address.queue, domain: domain.id, name: name.clone() });
            self.queues.insert(address.queue, LiveQueue::new(&self.store.queues[&address.queue], self.now));
        }
        true
    }

    pub(super) fn open(
        &mut self,
        client: ClientId,
        handle: u32,
        declared: &Declaration,
        profile: Profile,
        roles: &Roles,
    ) {
        if !self.declare(declared) {
            return self.after_commit(Output::Reply(client, Reply::Retired { handle }));
        }
        let id = declared.address.queue;
        let queue = &self.store.queues[&id];
        let live = self.queues.get_mut(&id).expect("every stored queue is live");
        let outcome = match refusal(queue, live, roles) {
            Some(reason) => Err(Status::new(StatusCategory::Unknown, -1, reason)),
            None => check_exclusion(queue, live, roles).map(|()| Arc::clone(&queue.domain)),
        };
        if outcome.is_ok() {
            let key = self.clients.admit(client, profile);
            let attached = self.clients[key].handles.entry(handle).or_insert_with(|| Handle::new(id));
            live.writers += u32::from(roles.writer);
            attached.is_writer |= roles.writer;
            if let Some(Reader { sub_id, app: name, is_exclusive }) = &roles.reader {
                let outlet = Outlet { client: key, handle };
                let (app, consumer) = if let Some(feed) = &mut live.feed {
                    (0, feed.attach(outlet))
                } else {
                    let app = live.app_named(name).unwrap_or_else(|| {
                        let text = format!("{} does not list the app {name:?}, which gets nothing", queue.uri());
                        self.outputs.push_back(Output::Notice(Notice::alarm(Code::FanoutUnregisteredAppid, text)));
                        live.apps.insert(App::new(name.clone(), None, self.now))
                    });
                    let consumer = live.apps[app].attach(outlet);
                    live.apps[app].consumers[consumer].is_exclusive = *is_exclusive;
                    (app, consumer)
                };
                attached.readers.push(Seat { sub_id: *sub_id, app, consumer });
            }
        }
        let progress = roles.producer.map(|producer| queue.history.progress(producer).unwrap_or_default());
        if outcome.is_ok() && roles.keeps_queue && !queue.is_kept && queue.settings().is_journaled() {
            self.change(id, &Change::Keep);
        }
        let opened = Reply::Opened { handle, outcome, progress };
        match progress {
            None => self.reply(client, opened),
            // The producer will pass over what this covers, so neither a crash nor a newer leader may take it back.
            Some(_) => {
                self.prove_lead(id);
                self.after_commit(Output::Reply(client, opened));
            }
        }
    }

    pub(super) fn configure(&mut self, client: ClientId, handle: u32, sub_id: u32, subscriptions: Vec<Subscription>) {
        self.reply(client, Reply::Configured { handle });
        let Some((queue, seat)) = self.seat(client, handle, sub_id) else { return };
        let live = self.queues.get_mut(&queue).expect("an attached queue is not collected");
        match &mut live.feed {
            Some(feed) => feed.configure(seat.consumer, subscriptions),
            None => live.apps[seat.app].configure(seat.consumer, subscriptions),
        }
        // At once, so that the backlog starts ahead of the answer to the client's next request.
        self.serve(queue);
        self.clients.flush(&mut self.outputs);
    }

    pub(super) fn close(&mut self, client: ClientId, handle: u32, roles: &Roles) {
        if let Some(key) = self.clients.key_of(client)
            && let Some(attached) = self.clients[key].handles.get_mut(&handle)
        {
            let (queue, was_writer) = (attached.queue, roles.writer && std::mem::take(&mut attached.is_writer));
            let sub_id = roles.reader.as_ref().map(|reader| reader.sub_id);
            let seats: Vec<_> = attached.readers.extract_if(.., |seat| Some(seat.sub_id) == sub_id).collect();
            if !attached.is_writer && attached.readers.is_empty() {
                self.clients[key].handles.remove(&handle);
            }
            self.leave(queue, was_writer, &seats, true);
        }
        self.after_commit(Output::Reply(client, Reply::Closed { handle }));
    }

    pub(super) fn detach(&mut self, client: ClientId, orderly: bool) {
        self.leave_all(client, orderly);
        if orderly {
            self.after_commit(Output::Reply(client, Reply::Detached));
        }
    }

    pub(super) fn leave_all(&mut self, client: ClientId, orderly: bool) {
        for handle in self.clients.remove(client).into_iter().flat_map(|client| client.handles.into_values()) {
            self.leave(handle.queue, handle.is_writer, &handle.readers, orderly);
        }
    }

    pub(super) fn quiesce(&mut self, client: ClientId) {
        let mut held = 0;
        if let Some(key) = self.clients.key_of(client) {
            self.clients[key].is_quiet = true;
            for handle in self.clients[key].handles.values() {
                let apps = &self.queues[&handle.queue].apps;
                held += handle
                    .readers
                    .iter()
                    .filter_map(|seat| Some(apps.get(seat.app)?.consumers[seat.consumer].held))
                    .sum::<u64>();
            }
        }
        self.after_commit(Output::Reply(client, Reply::Holding(held)));
    }

    pub(super) fn credit(&mut self, client: ClientId, bytes: usize) {
        for queue in self.clients.key_of(client).map(|key| self.clients[key].repay(bytes)).into_iter().flatten() {
            self.mark_ready(queue);
        }
    }

    pub(super) fn seat(&self, client: ClientId, handle: u32, sub_id: u32) -> Option<(QueueId, Seat)> {
        let handle = self.clients[self.clients.key_of(client)?].handles.get(&handle)?;
        Some((handle.queue, handle.seat(sub_id)?))
    }

    fn leave(&mut self, queue: QueueId, was_writer: bool, seats: &[Seat], orderly: bool) {
        let live = self.queues.get_mut(&queue).expect("an attached queue is not collected");
        live.writers -= u32::from(was_writer);
        live.used_at = self.now;
        let mut failed = Vec::new();
        for seat in seats {
            match &mut live.feed {
                Some(feed) => feed.detach(seat.consumer),
                None => failed.push((seat.app, live.apps[seat.app].detach(seat.consumer))),
            }
        }
        live.apps.retain(|_, app| app.slot.is_some() || !app.consumers.is_empty());
        for (app, held) in failed.into_iter().filter(|_| !orderly) {
            self.count_failures(queue, app, &Vec::from_iter(held), Failure::ConsumerLost);
        }
        self.mark_ready(queue);
    }
}

/// Why the queue cannot be opened in these roles, if it cannot.
fn refusal(queue: &Queue, live: &LiveQueue, roles: &Roles) -> Option<String> {
    let (settings, uri) = (queue.settings(), queue.uri());
    let is_at = |count: usize, limit: u32| limit > 0 && count >= limit as usize;
    if roles.writer && is_at(live.writers as usize, settings.producers_max) {
        return Some(format!("{uri} already has its maxProducers of {}", settings.producers_max));
    }
    let app = &roles.reader.as_ref()?.app;
    match (settings.mode == Mode::Fanout, app == DEFAULT_APP_ID) {
        (true, true) => Some(format!("{uri} is a fanout queue; to read it, name an app with ?id=")),
        (false, false) => Some(format!("{uri} is not a fanout queue; remove ?id={app}")),
        _ => is_at(live.readers_of(app), settings.consumers_max)
            .then(|| format!("{uri} already has its maxConsumers of {}", settings.consumers_max)),
    }
}

/// An exclusive reader has its app to itself. The one in its way may be its own dead predecessor, so it should retry.
fn check_exclusion(queue: &Queue, live: &LiveQueue, roles: &Roles) -> Result<(), Status> {
    let Some(reader) = &roles.reader else { return Ok(()) };
    let (category, reason) = match live.app_named(&reader.app).and_then(|key| live.apps[key].consumers.iter().next()) {
        Some(_) if reader.is_exclusive => (StatusCategory::NotReady, "another reader, and this one must be alone"),
        Some((_, other)) if other.is_exclusive => (StatusCategory::Unknown, "an exclusive reader, which must be alone"),
        _ => return Ok(()),
    };
    Err(Status::new(category, -1, format!("{} has {reason}", queue.uri())))
}
