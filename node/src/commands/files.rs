//! Submits a node's domain files to the catalog.
//!
//! A file creates a domain that the catalog has never held. It changes one only if it has been edited since this node
//! last read it. The catalog keeps a digest of what each node has read, so a stale file brings nothing back, and
//! neither does a node that is new or wiped.

use std::collections::BTreeMap;

use tickspool_core::query::{CatalogQuery, QueryAnswer};
use tickspool_core::{Binding, Code, DomainFile, FileKey, NameInfo, Notice, dead_letter_origin};
use tickspool_wire::admin::{CommandError, Consent};
use tickspool_wire::control::{Status, StatusCategory};

use super::apply::{apply, compare, keys};
use super::cluster::{Cluster, join_all, take};
use crate::domain_files::ParsedFile;

/// The longest chain of files that one name can depend on, by way of an alias and a dead-letter domain.
const DEPENDENCIES_MAX: usize = 4;

/// The digest of each file when this node last read it. It is `None` for one that it has seen to be deleted.
pub(super) type FilesRead = BTreeMap<FileKey, Option<u64>>;

pub(super) async fn files_read(cluster: &Cluster) -> Result<FilesRead, CommandError> {
    let reader = cluster.exchange().reader;
    Ok(
        take!(cluster.ask_catalog(CatalogQuery::FilesRead(reader)).await?, QueryAnswer::FilesRead(read) => read.into_iter().collect()),
    )
}

pub(super) async fn note_file(cluster: &Cluster, key: FileKey, digest: Option<u64>) -> Result<(), CommandError> {
    let reader = cluster.exchange().reader;
    cluster.ask_catalog(CatalogQuery::NoteFile { reader, key, digest }).await.map(drop)
}

/// Whether the same command could succeed a moment later.
pub(super) fn is_transient(error: &CommandError) -> bool {
    matches!(error, CommandError::NoLeader(_) | CommandError::NoAnswer(_) | CommandError::Conflict(_))
}

/// Submits every file, as a start does. The built-in domains wait until they are used.
pub(super) async fn submit_all(cluster: &Cluster, read: &FilesRead) -> Result<(), CommandError> {
    let names = if cluster.files.is_built_in() { Vec::new() } else { cluster.files.names() };
    let parsed = names.into_iter().filter_map(|name| Some((read_file(cluster, &name).ok()??, name)));
    let (aliases, domains): (Vec<_>, _) =
        parsed.partition(|(parsed, _)| matches!(parsed.file, DomainFile::Redirect(_)));
    // An alias needs its domain to be there.
    for files in [domains, aliases] {
        let last_read = |name: &String| read.get(&FileKey::Domain(name.clone())).copied();
        let submissions = files.iter().map(|(parsed, name)| submit_at_start(cluster, name, parsed, last_read(name)));
        join_all(submissions).await.into_iter().collect::<Result<(), _>>()?;
    }
    Ok(())
}

async fn submit_at_start(
    cluster: &Cluster,
    name: &str,
    parsed: &ParsedFile,
    last_read: Option<Option<u64>>,
) -> Result<(), CommandError> {
    let info = cluster.lookup(name).await?;
    let (is_held, is_edited) = (
        !matches!(info.binding, None | Some(Binding::DeadLetters)),
        last_read.is_some_and(|digest| digest != Some(parsed.digest)),
    );
    if !is_held || is_edited {
        let text = match submit(cluster, &info, parsed).await {
            Err(CommandError::NeedsConsent(change)) => format!(
                "{name}.json is held back, and the old settings stay in force, since {change}; mend the file, or run \
                 `tickspool domain reload {name} --yes`"
            ),
            Err(error) if !is_transient(&error) => format!("{name}.json is held back, since {error}"),
            outcome => return outcome,
        };
        cluster.log(Notice::alarm(Code::DomainChangeHeldBack, text));
        // If the file still counted as edited, the next start could use it to undo what a command has done since.
        return note_file(cluster, FileKey::Domain(info.name), Some(parsed.digest)).await;
    }
    let change = compare(&info, parsed);
    if change.is_new || !change.settings.is_empty() {
        let what = if change.is_new {
            "create the removed domain again".to_owned()
        } else {
            format!("change {}", keys(&change))
        };
        let text = format!(
            "{name}.json differs from the cluster's settings, which stay in force; `tickspool domain reload {name}` through this node would {what}"
        );
        cluster.log(Notice::warning(Code::DomainFileDiffers, text));
    }
    match last_read {
        None => note_file(cluster, FileKey::Domain(info.name), Some(parsed.digest)).await,
        Some(_) => Ok(()),
    }
}

/// Looks a name up. If it leads nowhere, this first submits the files that have appeared for it since the start.
pub(super) async fn lookup_or_submit(cluster: &Cluster, name: &str) -> Result<NameInfo, CommandError> {
    let info = cluster.lookup(name).await?;
    if info.target.is_ok() {
        return Ok(info);
    }
    let files = dependencies(cluster, name)?;
    for (name, parsed) in files.iter().rev() {
        let info = cluster.lookup(name).await?;
        let is_new = match info.binding {
            None => true,
            Some(Binding::Removed) => files_read(cluster).await?.get(&FileKey::Domain(name.clone())) == Some(&None),
            Some(_) => false,
        };
        // A conflict means that another node has just created the name from its own file.
        if is_new
            && let Err(error) = submit(cluster, &info, parsed).await
            && !matches!(error, CommandError::Conflict(_))
        {
            return Err(error);
        }
    }
    if files.is_empty() { Ok(info) } else { cluster.lookup(name).await }
}

/// Runs [`lookup_or_submit`] for a client's open, and turns a failure into one of BlazingMQ's codes.
pub(crate) async fn find_for_open(cluster: &Cluster, name: &str) -> Result<(), Status> {
    lookup_or_submit(cluster, name).await.and_then(|info| info.target).map(drop).map_err(|error| match &error {
        CommandError::NoSuchDomain(missing) => {
            Status::new(StatusCategory::Unknown, -1, format!("{error}; {}", cluster.files.advice(missing)))
        }
        CommandError::DomainRemoved(_) => Status::new(StatusCategory::Unknown, -1, error.to_string()),
        CommandError::AliasOfAlias { .. } => Status::new(StatusCategory::Unknown, -3, error.to_string()),
        _ if is_transient(&error) => Status::new(StatusCategory::NotReady, -1, error.to_string()),
        _ => Status::new(StatusCategory::Refused, -10, error.to_string()),
    })
}

/// The file for `name`, and then the files that it depends on.
fn dependencies(cluster: &Cluster, name: &str) -> Result<Vec<(String, ParsedFile)>, CommandError> {
    let (mut files, mut next) = (Vec::new(), Some(name.to_owned()));
    for _ in 0..DEPENDENCIES_MAX {
        let Some(name) = next.take() else { break };
        let parsed = read_file(cluster, &name)?;
        next = match parsed.as_ref().map(|parsed| &parsed.file) {
            Some(DomainFile::Redirect(target)) => Some(target.clone()),
            Some(DomainFile::Definition(_)) => None,
            None => dead_letter_origin(&name),
        };
        files.extend(parsed.map(|parsed| (name, parsed)));
    }
    Ok(files)
}

fn read_file(cluster: &Cluster, name: &str) -> Result<Option<ParsedFile>, CommandError> {
    cluster.files.read(name).inspect_err(|error| cluster.log(Notice::alarm(Code::DomainFile, error.to_string())))
}

async fn submit(cluster: &Cluster, info: &NameInfo, parsed: &ParsedFile) -> Result<(), CommandError> {
    for warning in &parsed.warnings {
        cluster.log(Notice::warning(Code::DomainFile, format!("{}.json: {warning}", info.name)));
    }
    apply(cluster, info, parsed, Consent::SafeOnly).await?;
    note_file(cluster, FileKey::Domain(info.name.clone()), Some(parsed.digest)).await
}
