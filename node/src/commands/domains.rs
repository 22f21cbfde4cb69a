//! The commands about domains and aliases.

use serde_json::json;
use tickspool_core::query::{CatalogQuery, Query};
use tickspool_core::{Binding, Code, Domain, DomainFile, FileKey, NameInfo, Notice, dead_letter_origin};
use tickspool_wire::Uri;
use tickspool_wire::admin::{Answer, CommandError, Consent, DomainChange, DomainInfo, QueueSummary, Usage};

use super::cluster::{Cluster, SECOND, join_all};
use super::files::{lookup_or_submit, note_file};
use super::operator::Operator;
use super::{apply, queues};
use crate::domain_files::ParsedFile;

/// How many times a removal asks whether the catalog has heard that the queues are gone, and the pause between them.
const RELEASE_POLLS: usize = 200;
const RELEASE_POLL_NANOS: u64 = SECOND / 100;

pub(super) async fn list(cluster: &Cluster, operator: &Operator) -> Result<Answer, CommandError> {
    operator.require_any()?;
    let mut names = cluster.names().await?;
    let unheld = Vec::from_iter(
        cluster.files.names().into_iter().filter(|name| names.binary_search_by(|info| info.name.cmp(name)).is_err()),
    );
    if !unheld.is_empty() {
        // A file that is refused has been logged, and is no reason to hide the other domains.
        join_all(unheld.iter().map(|name| lookup_or_submit(cluster, name))).await;
        names = cluster.names().await?;
    }
    let queues = queues::gather(cluster, None).await?;
    let domains =
        names.iter().filter(|info| operator.require(&info.name).is_ok()).filter_map(|info| match info.binding {
            Some(Binding::Domain) => info.target.as_ref().ok(),
            _ => info.with_queues.as_ref(),
        });
    Ok(Answer::Domains(domains.map(|domain| summarise(domain, &names, &queues)).collect()))
}

pub(super) async fn describe(cluster: &Cluster, operator: &Operator, name: &str) -> Result<Answer, CommandError> {
    let domain = operator.domain_to_read(cluster, name).await?;
    let (names, queues) = (cluster.names().await?, queues::gather(cluster, Some(&domain.name)).await?);
    Ok(Answer::Domain { domain: summarise(&domain, &names, &queues), queues })
}

pub(super) async fn export(cluster: &Cluster, operator: &Operator, name: &str) -> Result<Answer, CommandError> {
    operator.require(name)?;
    let info = lookup_or_submit(cluster, name).await?;
    let file = info.file().ok_or_else(|| info.target.err().unwrap_or(CommandError::NoSuchDomain(info.name)))?;
    Ok(Answer::DomainFile(file.export()))
}

pub(super) async fn apply(
    cluster: &Cluster,
    operator: &Operator,
    name: &str,
    text: &str,
    consent: Consent,
) -> Result<Answer, CommandError> {
    operator.require(name)?;
    let mut parsed = ParsedFile::parse(&format!("for {name}"), text.as_bytes())?;
    // The operator must not gain, by way of this domain, a way into one for which it has no right.
    let (alias_target, dead_letter_queue) = match &parsed.file {
        DomainFile::Redirect(target) => (Some(target.as_str()), None),
        DomainFile::Definition(settings) => (None, settings.dead_letter_queue.as_deref()),
    };
    let current = cluster.lookup(name).await?.target;
    let is_new = |uri: &&str| {
        !current.as_ref().is_ok_and(|it| it.name == name && it.settings.dead_letter_queue.as_deref() == Some(uri))
    };
    let destination = dead_letter_queue.filter(is_new).and_then(|uri| Uri::parse(uri).ok());
    for other in alias_target.into_iter().chain(destination.as_ref().map(Uri::domain)) {
        operator.require(other)?;
        match cluster.lookup(other).await?.target {
            Ok(domain) => operator.require(&domain.name)?,
            // The destination may be created later, so a mistyped name cannot be refused.
            Err(error) if alias_target.is_none() && !is_created_on_demand(cluster, other, name) => {
                parsed.warnings.push(format!("dead letters will wait for their deadLetterQueue, since {error}"));
            }
            Err(_) => {}
        }
    }
    change(cluster, name, &parsed, consent).await.map(Answer::DomainChange)
}

/// Whether a domain that the catalog lacks will exist by the time that the domain `source` sends it a dead letter.
fn is_created_on_demand(cluster: &Cluster, domain: &str, source: &str) -> bool {
    let mut names = std::iter::once(domain.to_owned()).chain(dead_letter_origin(domain));
    names.any(|name| name == source || matches!(cluster.files.read(&name), Ok(Some(_))))
}

pub(super) async fn reload(
    cluster: &Cluster,
    operator: &Operator,
    name: &str,
    consent: Consent,
) -> Result<Answer, CommandError> {
    operator.require(name)?;
    let Some(parsed) = cluster.files.read(name)? else {
        return match lookup_or_submit(cluster, name).await? {
            // A dead-letter domain without a file follows its origin by itself.
            NameInfo { binding: None | Some(Binding::DeadLetters), target, .. } => target.map(|_| Answer::Done),
            _ => Err(CommandError::NoFile(name.to_owned())),
        };
    };
    let change = change(cluster, name, &parsed, consent).await?;
    if change.is_applied {
        note_file(cluster, FileKey::Domain(name.to_owned()), Some(parsed.digest)).await?;
    }
    Ok(Answer::DomainChange(change))
}

async fn change(
    cluster: &Cluster,
    name: &str,
    parsed: &ParsedFile,
    consent: Consent,
) -> Result<DomainChange, CommandError> {
    if let DomainFile::Redirect(target) = &parsed.file {
        lookup_or_submit(cluster, target).await?;
    }
    apply::apply(cluster, &cluster.lookup(name).await?, parsed, consent).await
}

/// The name is marked first, so that no new queue can appear while the others are deleted. If this is cut short, what
/// is left can still be listed and peeked at, and the command can be repeated.
pub(super) async fn remove(cluster: &Cluster, operator: &Operator, name: String) -> Result<Answer, CommandError> {
    operator.require(&name)?;
    let info = lookup_or_submit(cluster, &name).await?;
    let alias_of = if let Some(Binding::Alias(target)) = &info.binding { Some(target.clone()) } else { None };
    if info.binding.is_none() {
        operator.domain_to_change(cluster, &name).await?;
        return Ok(Answer::Removed { name, alias_of, purged: 0 });
    }
    if let Some(open) = queues::gather(cluster, Some(&name)).await?.iter().find(|it| it.producers + it.consumers > 0) {
        return Err(CommandError::QueueOpen { uri: open.uri() });
    }
    cluster
        .ask_catalog(CatalogQuery::Rebind { name: name.clone(), revision: info.revision, binding: Binding::Removed })
        .await?;
    let located = queues::locate(cluster, &name, None).await?;
    // Between the two queries the domain may have been created again, and its queues would not be ours to delete.
    if cluster.lookup(&name).await?.binding != Some(Binding::Removed) {
        return Err(CommandError::Conflict(name));
    }
    let purged =
        queues::count_in_pages(cluster, located, |queues| Query::Delete { queues, with_messages: true }).await?;
    cluster.log(Notice::info(Code::DomainRemoved, format!("{name} is removed, with {purged} messages")));
    for _ in 0..RELEASE_POLLS {
        if !cluster.lookup(&name).await.is_ok_and(|info| info.with_queues.is_some()) {
            break;
        }
        cluster.sleep(RELEASE_POLL_NANOS).await;
    }
    Ok(Answer::Removed { name, alias_of, purged })
}

pub(super) async fn finalize_removal(
    cluster: &Cluster,
    operator: &Operator,
    name: String,
) -> Result<Answer, CommandError> {
    operator.require(&name)?;
    let info = cluster.lookup(&name).await?;
    if info.with_queues.is_some() || info.binding.as_ref().is_some_and(|binding| *binding != Binding::Removed) {
        return Err(CommandError::NotRemoved(name));
    }
    if let Some(origin) = dead_letter_origin(&name).filter(|_| info.binding.is_some())
        && cluster.lookup(&origin).await?.binding == Some(Binding::Domain)
    {
        cluster
            .ask_catalog(CatalogQuery::Rebind { name, revision: info.revision, binding: Binding::DeadLetters })
            .await?;
    } else if cluster.files.is_built_in() || matches!(cluster.files.read(&name), Ok(None)) {
        note_file(cluster, FileKey::Domain(name), None).await?;
    }
    Ok(Answer::Done)
}

/// `queues` are in order of their domains' names.
fn summarise(domain: &Domain, names: &[NameInfo], queues: &[QueueSummary]) -> DomainInfo {
    let Domain { name, revision, settings, .. } = domain;
    let own = &queues[queues.partition_point(|it| it.domain < *name)..queues.partition_point(|it| it.domain <= *name)];
    let [mut stored, mut retained, mut last_values] = [Usage::default(); 3];
    for queue in own {
        stored += queue.stored;
        retained += queue.retained.map(|it| it.usage).unwrap_or_default();
        last_values += queue.last_values.unwrap_or_default();
    }
    let is_alias = |info: &&NameInfo| matches!(&info.binding, Some(Binding::Alias(target)) if target == name);
    DomainInfo {
        name: name.clone(),
        aliases: names.iter().filter(is_alias).map(|info| info.name.clone()).collect(),
        revision: *revision,
        is_removed: names.iter().any(|info| info.binding == Some(Binding::Removed) && info.name == *name),
        mode: settings.mode,
        durability: settings.durability,
        settings: json!(settings),
        stored,
        retained,
        last_values,
        limit: Usage { messages: settings.domain_limits.messages, bytes: settings.domain_limits.bytes },
        queue_count: own.len(),
    }
}
