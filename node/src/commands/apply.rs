//! Makes a name what a domain file says. Commands, reloads and starts all come through here, and so through one check
//! for lost messages.

use std::sync::Arc;

use tickspool_core::query::{CatalogQuery, Query, QueryAnswer};
use tickspool_core::{Code, Domain, DomainFile, NameInfo, Notice};
use tickspool_wire::admin::{CommandError, Consent, DomainChange};

use super::cluster::{Cluster, take};
use crate::domain_files::ParsedFile;

/// Fails with a conflict if the name has changed since `info` was looked up, so consent covers only what was shown.
pub(super) async fn apply(
    cluster: &Cluster,
    info: &NameInfo,
    parsed: &ParsedFile,
    consent: Consent,
) -> Result<DomainChange, CommandError> {
    let mut change = compare(info, parsed);
    let is_dry_run = consent == Consent::DryRun || (consent == Consent::SafeOnly && !change.risks.is_empty());
    if let (Some(domain), DomainFile::Definition(settings)) = (&info.with_queues, &parsed.file)
        && !change.risks.is_empty()
    {
        let next = Arc::new(Domain { settings: (**settings).clone(), ..Domain::clone(domain) });
        change.dropped = cluster.count_everywhere(Query::CountDropped(next)).await?;
    }
    let query =
        CatalogQuery::Apply { name: info.name.clone(), revision: info.revision, file: parsed.file.clone(), is_dry_run };
    let applied = take!(cluster.ask_catalog(query).await?, QueryAnswer::Name(applied) => applied);
    if is_dry_run {
        return if consent == Consent::DryRun { Ok(change) } else { Err(CommandError::NeedsConsent(Box::new(change))) };
    }
    if change.is_new {
        cluster.log(Notice::info(Code::DomainChanged, format!("{} is created", info.name)));
    } else if !change.settings.is_empty() {
        let text = format!("{}: {}; {} messages are dropped", info.name, keys(&change), change.dropped);
        cluster.log(Notice::info(Code::DomainChanged, text));
    }
    // The catalog tells every partition by itself. Waiting for them makes the settings hold for the operator's next post.
    if let Some(domain) = applied.with_queues.filter(|_| !change.settings.is_empty()) {
        let _ = cluster.count_everywhere(Query::Define(domain)).await;
    }
    Ok(DomainChange { is_applied: true, ..change })
}

/// What applying the file would change.
pub(super) fn compare(info: &NameInfo, parsed: &ParsedFile) -> DomainChange {
    // A dead-letter domain that has never been needed holds nothing, whatever settings it would have had. But the
    // dead-letter name of an alias leads to another domain's messages, as the alias does.
    let in_use = info.file().filter(|file| info.binding.is_some() || matches!(file, DomainFile::Redirect(_)));
    let current =
        in_use.or_else(|| Some(DomainFile::Definition(Box::new(info.with_queues.as_ref()?.settings.clone()))));
    DomainChange {
        name: info.name.clone(),
        is_new: current.is_none(),
        settings: current.iter().flat_map(|current| current.differences(&parsed.file)).collect(),
        risks: current.iter().flat_map(|current| current.risks(&parsed.file)).collect(),
        dropped: 0,
        warnings: parsed.warnings.clone(),
        is_applied: false,
    }
}

/// The keys that change, for the log.
pub(super) fn keys(change: &DomainChange) -> String {
    Vec::from_iter(change.settings.iter().map(ToString::to_string)).join(", ")
}
