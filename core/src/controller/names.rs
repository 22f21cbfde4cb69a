//! Changes what names stand for. No change here leaves a queue that its name does not lead to.

use std::sync::Arc;

use tickspool_wire::admin::CommandError;

use super::transaction::Transaction;
use crate::catalog::{Binding, Catalog, CatalogRecord, CatalogSetting};
use crate::domain::{Domain, DomainFile, Settings, built_in_domain, dead_letter_domain};
use crate::id::DomainId;
use crate::query::{QueryAnswer, QueryResult};
use crate::request::{Output, PartitionRequest};

/// Domains and aliases together, removed ones included.
const NAMES_MAX: usize = 16_384;
/// Format 1 stored the built-in domains with this TTL, which their users never asked for.
const FORMAT_1_BUILT_IN_TTL_SECONDS: u64 = 7 * 24 * 3600;

/// Makes `name` what the file says. Whether the operator accepts a loss of messages was settled before.
pub(super) fn apply(
    name: String,
    revision: u64,
    file: DomainFile,
    is_dry_run: bool,
    transaction: &mut Transaction<'_>,
) -> QueryResult {
    let catalog = transaction.catalog();
    let current = catalog.describe(&name);
    // A query that is repeated after a change of leader may find its own work done.
    if current.revision != revision && current.file().as_ref() != Some(&file) {
        return Err(CommandError::Conflict(name));
    }
    if current.binding.is_none() && catalog.names().len() >= NAMES_MAX {
        return Err(CommandError::Limit { limit: NAMES_MAX as u64, what: "domains and aliases".to_owned() });
    }
    current.check_can_become(&file)?;
    if let DomainFile::Redirect(target) = &file {
        check_alias(catalog, &name, target)?;
    }
    match file {
        _ if is_dry_run => {}
        DomainFile::Redirect(target) => bind(name.clone(), Binding::Alias(target), transaction),
        DomainFile::Definition(settings) => {
            let letters = dead_letter_domain(&name);
            if catalog.binding(&letters) == Some(&Binding::DeadLetters) {
                define(letters, settings.for_dead_letters(), transaction);
            }
            define(name.clone(), *settings, transaction);
            bind(name.clone(), Binding::Domain, transaction);
        }
    }
    Ok(QueryAnswer::Name(transaction.catalog().describe(&name)))
}

pub(super) fn rebind(name: String, revision: u64, binding: Binding, transaction: &mut Transaction<'_>) -> QueryResult {
    let catalog = transaction.catalog();
    if catalog.revision(&name) != revision && catalog.binding(&name) != Some(&binding) {
        return Err(CommandError::Conflict(name));
    }
    if binding != Binding::Removed && catalog.by_name(&name).is_none() {
        return Err(CommandError::NoSuchDomain(name));
    }
    bind(name.clone(), binding, transaction);
    Ok(QueryAnswer::Name(transaction.catalog().describe(&name)))
}

/// Creates the domain that takes the dead letters of `origin`.
pub(super) fn define_dead_letters(origin: &Domain, transaction: &mut Transaction<'_>) -> DomainId {
    let name = dead_letter_domain(&origin.name);
    let id = define(name.clone(), origin.settings.for_dead_letters(), transaction);
    bind(name, Binding::DeadLetters, transaction);
    id
}

/// Format 1 stored domains and no names, and a salvage can lose names. A domain that has queues gets its name back. One
/// that has none may have been removed, file and all, so it counts as never held.
pub(super) fn bind_unnamed_domains(transaction: &mut Transaction<'_>) {
    let catalog = transaction.catalog();
    let unnamed =
        catalog.domains.values().filter(|it| !it.queues.is_empty() && catalog.binding(&it.domain.name).is_none());
    for domain in Vec::from_iter(unnamed.map(|listing| Arc::clone(&listing.domain))) {
        if let Some(built_in) = built_in_domain(&domain.name)
            && domain.settings == (Settings { ttl_seconds: FORMAT_1_BUILT_IN_TTL_SECONDS, ..built_in.clone() })
        {
            define(domain.name.clone(), built_in, transaction);
        }
        bind(domain.name.clone(), Binding::Domain, transaction);
    }
}

/// An alias names a domain, and nothing that an alias names becomes one.
fn check_alias(catalog: &Catalog, alias: &str, target: &str) -> Result<(), CommandError> {
    let chain =
        |alias: &str, target: &str| CommandError::AliasOfAlias { alias: alias.to_owned(), target: target.to_owned() };
    let is_alias_of_this = |(_, binding): &(_, &Binding)| matches!(binding, Binding::Alias(named) if named == alias);
    if let Some((earlier, _)) = catalog.names().find(is_alias_of_this) {
        return Err(chain(earlier, alias));
    }
    if alias == target || matches!(catalog.binding(target), Some(Binding::Alias(_))) {
        return Err(chain(alias, target));
    }
    catalog.domain_named(target).map(drop)
}

/// Always adds a record, so that a leader which has been replaced without knowing it cannot answer that all is well.
fn bind(name: String, binding: Binding, transaction: &mut Transaction<'_>) {
    let revision = transaction.catalog().revision(&name) + 1;
    transaction.set(CatalogSetting::Name { name, revision, binding });
}

fn define(name: String, settings: Settings, transaction: &mut Transaction<'_>) -> DomainId {
    let (id, revision) = match transaction.catalog().by_name(&name) {
        None => (transaction.catalog().next_domain_id(), 1),
        Some(listing) if listing.domain.settings == settings => return listing.domain.id,
        Some(listing) => (listing.domain.id, listing.domain.revision + 1),
    };
    let domain = Arc::new(Domain { id, revision, name, settings });
    // The partitions hear of a new domain when it gets its first queue.
    for partition in transaction.partitions().filter(|_| revision > 1) {
        transaction.output(Output::Send(partition, PartitionRequest::Define(Arc::clone(&domain))));
    }
    transaction.record(CatalogRecord::Define(domain));
    id
}
