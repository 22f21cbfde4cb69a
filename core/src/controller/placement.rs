//! Gives each new queue an address, and tells sessions and partitions where queues are.

use std::collections::BTreeMap;
use std::sync::Arc;

use tickspool_wire::Uri;
use tickspool_wire::admin::CommandError;
use tickspool_wire::control::{Status, StatusCategory};

use super::names;
use super::transaction::Transaction;
use crate::catalog::{CatalogRecord, Listing, Target};
use crate::domain::dead_letter_domain;
use crate::id::{ClientId, DomainId, PartitionId, QueueAddress};
use crate::notice::{Code, Notice};
use crate::query::{QueryAnswer, QueryResult};
use crate::request::{DeadLetter, Declaration, Output, PartitionRequest, Reply, Unresolved};

/// The code that BlazingMQ refuses with.
const TOO_MANY_QUEUES: i32 = -205;

/// Someone who needs a queue's address.
pub(super) enum Lookup {
    Open { client: ClientId, handle: u32, uri: Box<Uri> },
    DeadLetter { target: Box<Uri>, letter: Box<DeadLetter> },
}

#[derive(Default)]
pub(super) struct Placement {
    /// The alarm that stands for each domain that has neared its `maxQueues`.
    alarms: BTreeMap<DomainId, Code>,
}

impl Placement {
    pub(super) fn answer(&mut self, lookup: Lookup, transaction: &mut Transaction<'_>) {
        let output = match lookup {
            Lookup::Open { client, handle, uri } => Output::Reply(
                client,
                Reply::Resolved { handle, outcome: self.assign(uri.domain(), uri.queue(), transaction) },
            ),
            Lookup::DeadLetter { target, letter } => match self.destination(&target, letter.source, transaction) {
                Ok(to) => Output::Send(to.address.partition, PartitionRequest::Deliver { declaration: to, letter }),
                Err(unresolved) => {
                    // The letter is sent again in a second, by when this node will have looked for a new file.
                    if let Unresolved::Domain(_) = unresolved {
                        transaction.output(Output::DomainWanted(target.domain().to_owned()));
                    }
                    Output::Send(letter.source.partition, letter.answer(Err(unresolved.to_string().into())))
                }
            },
        };
        transaction.output(output);
    }

    /// Finds a queue's address or gives it one, for a command that must not follow an alias.
    pub(super) fn place(&mut self, domain: &str, queue: &str, transaction: &mut Transaction<'_>) -> QueryResult {
        transaction.catalog().domain_named(domain)?;
        let placed =
            self.assign(domain, queue, transaction).map_err(|error| CommandError::Invalid(error.to_string()))?;
        Ok(QueryAnswer::Placed(placed.address, Arc::clone(&placed.domain)))
    }

    pub(super) fn release(
        &mut self,
        domain: DomainId,
        name: String,
        address: QueueAddress,
        transaction: &mut Transaction<'_>,
    ) {
        if transaction.catalog().domains.get(&domain).is_some_and(|listing| listing.queues.get(&name) == Some(&address))
        {
            transaction.record(CatalogRecord::Release { domain, name });
            self.watch_queue_count(domain, false, transaction);
        }
    }

    /// A queue that is its own destination would pass its dead letters to itself for ever.
    fn destination(
        &mut self,
        target: &Uri,
        source: QueueAddress,
        transaction: &mut Transaction<'_>,
    ) -> Result<Arc<Declaration>, Unresolved> {
        match self.assign(target.domain(), target.queue(), transaction)? {
            own if own.address == source => self.assign(&dead_letter_domain(&own.domain.name), &own.name, transaction),
            other => Ok(other),
        }
    }

    /// Finds a queue's address, or gives it one.
    fn assign(
        &mut self,
        domain: &str,
        queue: &str,
        transaction: &mut Transaction<'_>,
    ) -> Result<Arc<Declaration>, Unresolved> {
        let id = match transaction.catalog().target(domain).map_err(Unresolved::Domain)? {
            Target::Listed(listing) => listing.domain.id,
            Target::DeadLettersOf(origin) => names::define_dead_letters(&origin.clone(), transaction),
        };
        let Listing { domain, queues } = &transaction.catalog().domains[&id];
        let (domain, name) = (Arc::clone(domain), queue.to_owned());
        if let Some(&address) = queues.get(queue) {
            return Ok(Arc::new(Declaration { address, name, domain }));
        }
        let refuse = |code, text| Err(Unresolved::Refused(Status::new(StatusCategory::Refused, code, text)));
        let limit = domain.settings.queues_max as usize;
        if limit > 0 && queues.len() >= limit {
            self.watch_queue_count(id, true, transaction);
            return refuse(TOO_MANY_QUEUES, format!("the domain {} already has its maxQueues of {limit}", domain.name));
        }
        if let Err(cause) = transaction.space {
            return refuse(-1, format!("no queue can be made, as {cause}"));
        }
        // Every partition follows the domain's quota, and none expires its messages until it has been sent its settings.
        let is_first = queues.is_empty();
        for partition in transaction.partitions().filter(|_| is_first) {
            transaction.output(Output::Send(partition, PartitionRequest::Define(Arc::clone(&domain))));
        }
        let address = transaction.catalog().next_address(transaction.partitions().len() as u16);
        transaction.record(CatalogRecord::Assign { domain: id, name: name.clone(), address });
        self.watch_queue_count(id, false, transaction);
        // The partition must hear of it even if the client never gets there, or nothing would ever collect it.
        let declaration = Arc::new(Declaration { address, name, domain });
        transaction.output(Output::Send(address.partition, PartitionRequest::Declare(Arc::clone(&declaration))));
        Ok(declaration)
    }

    fn watch_queue_count(&mut self, id: DomainId, has_refused: bool, transaction: &mut Transaction<'_>) {
        let Listing { domain, queues } = &transaction.catalog().domains[&id];
        let (count, limit) = (queues.len(), domain.settings.queues_max as usize);
        if limit == 0 || count * 5 < limit * 4 {
            self.alarms.remove(&id);
            return;
        }
        let code = if has_refused { Code::DomainQueueLimitFull } else { Code::DomainQueueLimitHighWatermark };
        if self.alarms.insert(id, code).is_none_or(|standing| has_refused && standing != code) {
            let text = format!("the domain {} has {count} of its maxQueues of {limit}", domain.name);
            transaction.output(Output::Notice(Notice::alarm(code, text)));
        }
    }
}

/// Tells a partition of every queue that it should have.
pub(super) fn declare_queues(partition: PartitionId, transaction: &mut Transaction<'_>) {
    let mut declarations = Vec::new();
    for Listing { domain, queues } in transaction.catalog().domains.values() {
        for (name, &address) in queues.iter().filter(|(_, address)| address.partition == partition) {
            declarations.push(Arc::new(Declaration { address, name: name.clone(), domain: Arc::clone(domain) }));
        }
    }
    declarations.into_iter().for_each(|it| transaction.output(Output::Send(partition, PartitionRequest::Declare(it))));
}
