//! The catalog's leader: it has domain files read, and gives each new queue its address.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use tickspool_wire::Uri;
use tickspool_wire::control::{Status, StatusCategory};

use super::quota::Level;
use super::{Dispatcher, Space};
use crate::admin::Answer;
use crate::domain::{Domain, Settings, dead_letter_domain, dead_letter_origin};
use crate::id::{ClientId, DomainId, PartitionId};
use crate::notice::{Code, Notice};
use crate::record::{QueueAddress, Structure};
use crate::request::{DeadLetter, Declaration, Output, PeerRequest, Reply};

/// The codes that BlazingMQ refuses with.
const NO_SUCH_DOMAIN: i32 = -1;
const INVALID_DOMAIN: i32 = -10;
const TOO_MANY_QUEUES: i32 = -205;

#[derive(Default)]
pub(super) struct Registrar {
    /// The names, aliases included, whose files have been read in this term. A failure is not remembered, so that
    /// a file can be mended without a restart.
    known: BTreeMap<String, DomainId>,
    /// The domains that those names lead to. Only their settings are announced as current.
    current: BTreeSet<DomainId>,
    /// The domains that an operator is removing.
    blocked: BTreeSet<String>,
    reading: BTreeMap<String, Vec<Waiter>>,
    queue_count_levels: BTreeMap<DomainId, Level>,
}

/// Someone who needs a domain's settings.
enum Waiter {
    Open {
        client: ClientId,
        handle: u32,
        queue: String,
    },
    Letter {
        letter: Box<DeadLetter>,
        queue: String,
    },
    Reload(ClientId),
    Startup,
    /// Someone who needs the settings of this domain's dead-letter domain, which follow from them.
    DeadLetters(Box<Waiter>),
}

impl Dispatcher {
    /// Repeats all that the catalog holds, in case a crash cut short the telling, and looks for changed files.
    pub(super) fn announce_catalog(&mut self) {
        (0..self.config.partition_count).for_each(|partition| self.remind(PartitionId(partition)));
        // A domain without queues may have been removed, file and all.
        for listing in Rc::clone(&self.store.catalog).domains.values().filter(|listing| !listing.queues.is_empty()) {
            self.read_domain(&listing.domain.name, Waiter::Startup);
        }
    }

    /// Repeats all that the catalog holds for one partition.
    pub(super) fn remind(&mut self, partition: PartitionId) {
        for listing in Rc::clone(&self.store.catalog).domains.values() {
            if self.registrar.current.contains(&listing.domain.id) {
                self.after_commit(Output::Send(partition, PeerRequest::Define(Arc::clone(&listing.domain))));
            }
            for (name, &address) in listing.queues.iter().filter(|(_, address)| address.partition == partition) {
                let declaration = Declaration { address, name: name.clone(), domain: Arc::clone(&listing.domain) };
                self.after_commit(Output::Send(partition, PeerRequest::Declare(declaration.into())));
            }
        }
    }

    /// Repeats every domain's settings, which a broken link between two members could have kept from a partition.
    pub(super) fn repeat_settings(&mut self) {
        for id in self.registrar.current.clone() {
            self.announce_domain(id);
        }
    }

    pub(super) fn resolve(&mut self, client: ClientId, handle: u32, uri: &Uri, space: Space) {
        self.with_domain(uri.domain(), Waiter::Open { client, handle, queue: uri.queue().to_owned() }, space);
    }

    pub(super) fn route_letter(&mut self, target: &Uri, letter: Box<DeadLetter>, space: Space) {
        self.with_domain(target.domain(), Waiter::Letter { letter, queue: target.queue().to_owned() }, space);
    }

    pub(super) fn reload(&mut self, asker: ClientId, domain: &str) {
        self.read_domain(domain, Waiter::Reload(asker));
    }

    pub(super) fn block(&mut self, name: String, is_blocked: bool) {
        let id = self.store.catalog.by_name(&name).map(|listing| listing.domain.id);
        self.registrar.known.retain(|_, known| Some(*known) != id);
        if is_blocked {
            self.registrar.blocked.insert(name)
        } else {
            self.registrar.blocked.remove(&name)
        };
    }

    pub(super) fn domain_read(&mut self, name: String, found: Result<(String, Settings), Status>, space: Space) {
        let waiters = self.registrar.reading.remove(&name).unwrap_or_default();
        // A dead-letter domain may have a file of its own, and otherwise takes after the domain that it serves.
        if found.as_ref().is_err_and(|status| status.code == NO_SUCH_DOMAIN)
            && let Some(origin) = dead_letter_origin(&name)
        {
            return waiters.into_iter().for_each(|it| self.read_domain(&origin, Waiter::DeadLetters(Box::new(it))));
        }
        let domain = found.and_then(|(true_name, settings)| self.record_domain(true_name, settings));
        if let Ok(id) = domain {
            self.registrar.known.insert(name, id);
        }
        for waiter in waiters {
            self.answer(waiter, domain.clone(), space);
        }
    }

    pub(super) fn release(&mut self, domain: DomainId, name: String, address: QueueAddress) {
        let listing = self.store.catalog.domains.get(&domain);
        if listing.is_some_and(|listing| listing.queues.get(&name) == Some(&address)) {
            self.restructure(Structure::CatalogRelease { domain, name });
            self.watch_queue_count(domain, false);
        }
    }

    fn with_domain(&mut self, name: &str, waiter: Waiter, space: Space) {
        match self.registrar.known.get(name) {
            Some(&id) => self.answer(waiter, Ok(id), space),
            None => self.read_domain(name, waiter),
        }
    }

    fn read_domain(&mut self, name: &str, waiter: Waiter) {
        let waiters = self.registrar.reading.entry(name.to_owned()).or_default();
        if waiters.is_empty() {
            self.outputs.push_back(Output::ReadDomain(name.to_owned()));
        }
        waiters.push(waiter);
    }

    fn answer(&mut self, waiter: Waiter, domain: Result<DomainId, Status>, space: Space) {
        let output = match (waiter, domain) {
            (Waiter::Open { client, handle, queue }, domain) => {
                let outcome = domain.and_then(|domain| self.assign(domain, queue, space));
                Output::Reply(client, Reply::Resolved { handle, outcome })
            }
            (Waiter::Letter { letter, queue }, domain) => match domain.and_then(|it| self.assign(it, queue, space)) {
                Ok(to) => Output::Send(to.address.partition, PeerRequest::Deliver { declaration: to, letter }),
                Err(status) => Output::Send(letter.source.partition, letter.answer(Err(status.message.into()))),
            },
            (Waiter::Reload(asker), domain) => {
                let reloaded = |id| Answer::Domains(vec![Arc::clone(&self.store.catalog.domains[&id].domain)]);
                Output::Reply(
                    asker,
                    Reply::Answer(domain.map_or_else(|status| Answer::Refused(status.message), reloaded)),
                )
            }
            (Waiter::DeadLetters(waiter), origin) => {
                let domain = origin.and_then(|origin| self.record_dead_letter_domain(origin));
                return self.answer(*waiter, domain, space);
            }
            (Waiter::Startup, Ok(_)) => return,
            (Waiter::Startup, Err(status)) => {
                let text = format!("{}; its stored messages are kept, but its queues cannot be opened", status.message);
                Output::Notice(Notice::alarm(Code::DomainUnavailable, text))
            }
        };
        // An address that a crash took back could be given to another queue.
        self.after_commit(output);
    }

    fn record_domain(&mut self, name: String, settings: Settings) -> Result<DomainId, Status> {
        let (id, revision) = match self.store.catalog.by_name(&name) {
            None => (self.store.catalog.next_domain_id(), 1),
            Some(listing) if listing.domain.settings == settings => {
                let id = listing.domain.id;
                if self.registrar.current.insert(id) {
                    self.announce_domain(id);
                }
                return Ok(id);
            }
            Some(listing) if listing.queues.is_empty() || listing.domain.settings.can_become(&settings) => {
                (listing.domain.id, listing.domain.revision + 1)
            }
            Some(_) => {
                let text = format!("the domain {name} has queues, so its mode and storage type cannot change");
                return Err(Status::new(StatusCategory::Refused, INVALID_DOMAIN, text));
            }
        };
        self.restructure(Structure::CatalogDefine(Arc::new(Domain { id, revision, name, settings })));
        self.registrar.current.insert(id);
        self.announce_domain(id);
        Ok(id)
    }

    fn record_dead_letter_domain(&mut self, origin: DomainId) -> Result<DomainId, Status> {
        let origin = &self.store.catalog.domains[&origin].domain;
        let (name, settings) = (dead_letter_domain(&origin.name), origin.settings.for_dead_letters());
        let id = self.record_domain(name.clone(), settings)?;
        self.registrar.known.insert(name, id);
        Ok(id)
    }

    fn announce_domain(&mut self, id: DomainId) {
        let domain = Arc::clone(&self.store.catalog.domains[&id].domain);
        for partition in (0..self.config.partition_count).map(PartitionId) {
            self.after_commit(Output::Send(partition, PeerRequest::Define(Arc::clone(&domain))));
        }
    }

    /// Finds a queue's address, or gives it one.
    fn assign(&mut self, id: DomainId, name: String, space: Space) -> Result<Arc<Declaration>, Status> {
        let listing = &self.store.catalog.domains[&id];
        let domain = Arc::clone(&listing.domain);
        if self.registrar.blocked.contains(&domain.name) {
            return Err(Status::new(
                StatusCategory::Refused,
                INVALID_DOMAIN,
                format!("the domain {} is being removed", domain.name),
            ));
        }
        if let Some(&address) = listing.queues.get(&name) {
            return Ok(Arc::new(Declaration { address, name, domain }));
        }
        let limit = domain.settings.queues_max as usize;
        if limit > 0 && listing.queues.len() >= limit {
            self.watch_queue_count(id, true);
            let text = format!("the domain {} already has its maxQueues of {limit}", domain.name);
            return Err(Status::new(StatusCategory::Refused, TOO_MANY_QUEUES, text));
        }
        if let Err(cause) = space {
            let text = format!("no queue can be made, as {cause}");
            return Err(Status::new(StatusCategory::Refused, -1, text));
        }
        let address = self.store.catalog.next_address(self.config.partition_count);
        self.restructure(Structure::CatalogAssign { domain: id, name: name.clone(), address });
        self.watch_queue_count(id, false);
        // The partition must hear of it even if the client never gets there, or nothing would ever collect it.
        let declaration = Arc::new(Declaration { address, name, domain });
        self.after_commit(Output::Send(address.partition, PeerRequest::Declare(Arc::clone(&declaration))));
        Ok(declaration)
    }

    fn watch_queue_count(&mut self, id: DomainId, has_refused: bool) {
        let listing = &self.store.catalog.domains[&id];
        let (count, limit) = (listing.queues.len(), listing.domain.settings.queues_max as usize);
        let level = if has_refused {
            Level::Full
        } else if limit > 0 && count * 5 >= limit * 4 {
            Level::High
        } else {
            Level::Normal
        };
        if self.registrar.queue_count_levels.insert(id, level).unwrap_or_default() < level {
            let code = if has_refused { Code::DomainQueueLimitFull } else { Code::DomainQueueLimitHighWatermark };
            let text = format!("the domain {} has {count} of its maxQueues of {limit}", listing.domain.name);
            self.notify(Notice::alarm(code, text));
        }
    }
}
