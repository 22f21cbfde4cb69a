//! The catalog's leader: it decides each change to the [`Catalog`], and gives each new queue its address.
//!
//! It reads no file and no clock. Nodes turn their files and their operators' commands into [`CatalogQuery`]s, so a
//! change of leader alters no setting.

mod names;
mod placement;
#[cfg(test)]
mod tests;
mod transaction;
mod watchers;

use std::sync::Arc;

use tickspool_wire::Uri;
use tickspool_wire::admin::CommandError;

use self::placement::{Lookup, Placement};
pub(crate) use self::transaction::Transaction;
use self::watchers::Watchers;
use crate::catalog::{CatalogSetting, User};
use crate::id::ClientId;
use crate::query::{CatalogQuery, QueryAnswer, QueryResult};
use crate::request::{CatalogRequest, Output, Reply};

/// Every node holds all users in memory, and is sent them again at each change.
const USERS_BYTES_MAX: usize = 16 << 20;

/// What the catalog's leader keeps for one term.
#[derive(Default)]
pub(crate) struct Controller {
    /// Whether a node has said that its files are submitted. Until then no queue is opened and no settings are
    /// announced, so nothing is posted or expires under settings that were edited while the broker was down.
    is_serving: bool,
    waiting: Vec<Lookup>,
    placement: Placement,
    watchers: Watchers,
}

impl Controller {
    /// Repeats each queue's address to its partition, in case a crash cut the telling short.
    pub(crate) fn begin_term(&mut self, transaction: &mut Transaction<'_>) {
        names::bind_unnamed_domains(transaction);
        transaction.partitions().for_each(|partition| placement::declare_queues(partition, transaction));
    }

    /// Repeats every domain's settings, which a broken link between two nodes could have kept from a partition.
    pub(crate) fn repeat_settings(&self, transaction: &mut Transaction<'_>) {
        if self.is_serving {
            transaction.partitions().for_each(|partition| transaction.announce_domains(partition));
        }
    }

    /// Finds a queue for a session.
    pub(crate) fn resolve(&mut self, client: ClientId, handle: u32, uri: Box<Uri>, transaction: &mut Transaction<'_>) {
        self.look_up(Lookup::Open { client, handle, uri }, transaction);
    }

    /// Acts on what another partition has sent.
    pub(crate) fn handle(&mut self, request: CatalogRequest, transaction: &mut Transaction<'_>) {
        match request {
            CatalogRequest::Greet(partition) => {
                if self.is_serving {
                    transaction.announce_domains(partition);
                }
                placement::declare_queues(partition, transaction);
            }
            CatalogRequest::Release { domain, name, address } => {
                self.placement.release(domain, name, address, transaction)
            }
            CatalogRequest::Route { target, letter } => {
                self.look_up(Lookup::DeadLetter { target, letter }, transaction)
            }
        }
    }

    /// Acts on a node's query, and answers it now or when there is an answer.
    pub(crate) fn query(&mut self, asker: ClientId, query: CatalogQuery, transaction: &mut Transaction<'_>) {
        let catalog = transaction.catalog();
        let result = match query {
            CatalogQuery::Lookup { name } => Ok(QueryAnswer::Name(catalog.describe(&name))),
            CatalogQuery::List => {
                Ok(QueryAnswer::Names(catalog.names().map(|(name, _)| catalog.describe(name)).collect()))
            }
            CatalogQuery::Locate { domain, queue } => {
                let queues = catalog.by_name(&domain).into_iter().flat_map(|listing| match &queue {
                    Some(name) => Vec::from_iter(listing.queues.get(name)),
                    None => Vec::from_iter(listing.queues.values()),
                });
                Ok(QueryAnswer::Addresses(queues.copied().collect()))
            }
            CatalogQuery::Apply { name, revision, file, is_dry_run } => {
                names::apply(name, revision, file, is_dry_run, transaction)
            }
            CatalogQuery::Rebind { name, revision, binding } => {
                // A removal that is repeated may be waiting for a release that was lost, which this brings about again.
                transaction.partitions().for_each(|partition| placement::declare_queues(partition, transaction));
                names::rebind(name, revision, binding, transaction)
            }
            CatalogQuery::Place { domain, queue } => self.placement.place(&domain, &queue, transaction),
            CatalogQuery::Users => Ok(QueryAnswer::Users(Arc::clone(catalog.users()))),
            CatalogQuery::SetUser { name, revision, user } => self.set_user(name, revision, user, transaction),
            CatalogQuery::FilesRead(reader) => {
                Ok(QueryAnswer::FilesRead(catalog.files_read(reader).cloned().into_iter().flatten().collect()))
            }
            CatalogQuery::NoteFile { reader, key, digest } => {
                transaction.set(CatalogSetting::FileRead { reader, key, digest });
                Ok(QueryAnswer::Done)
            }
            CatalogQuery::Watch { node, users_revision } => {
                self.begin_serving(transaction);
                return self.watchers.watch(node, asker, users_revision, transaction);
            }
            CatalogQuery::AskNode { node, question } => return self.watchers.ask(node, asker, question, transaction),
            CatalogQuery::Respond { asker: first_asker, clients } => {
                transaction.output(Output::Reply(first_asker, Reply::Answer(Ok(QueryAnswer::Clients(clients)))));
                Ok(QueryAnswer::Done)
            }
        };
        transaction.output(Output::Reply(asker, Reply::Answer(result)));
    }

    fn look_up(&mut self, lookup: Lookup, transaction: &mut Transaction<'_>) {
        if self.is_serving { self.placement.answer(lookup, transaction) } else { self.waiting.push(lookup) }
    }

    fn begin_serving(&mut self, transaction: &mut Transaction<'_>) {
        if !std::mem::replace(&mut self.is_serving, true) {
            self.repeat_settings(transaction);
            self.waiting.drain(..).for_each(|lookup| self.placement.answer(lookup, transaction));
        }
    }

    fn set_user(
        &mut self,
        name: String,
        revision: u64,
        user: Option<User>,
        transaction: &mut Transaction<'_>,
    ) -> QueryResult {
        let users = transaction.catalog().users();
        // A query that is repeated after a change of leader may find its own work done.
        if users.revision != revision && users.by_name.get(&name) != Some(&user) {
            return Err(CommandError::Conflict("the users".to_owned()));
        }
        if user.is_some() && users.get(&name).is_none() && users.bytes() >= USERS_BYTES_MAX {
            return Err(CommandError::Limit {
                limit: USERS_BYTES_MAX as u64 >> 20,
                what: "MiB of users and rights".to_owned(),
            });
        }
        transaction.set(CatalogSetting::User { name, revision: users.revision + 1, user });
        self.watchers.tell_all(transaction);
        Ok(QueryAnswer::Done)
    }
}
