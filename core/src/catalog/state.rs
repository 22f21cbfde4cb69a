//! The catalog's state, and the records that change it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tickspool_wire::admin::CommandError;

use super::users::{User, Users};
use crate::domain::{Domain, DomainFile, dead_letter_domain, dead_letter_origin};
use crate::id::{DomainId, NodeId, PartitionId, QueueAddress, QueueId};

/// What a name stands for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Binding {
    /// The domain that has this name.
    Domain,
    /// The same, for a dead-letter domain whose settings follow those of its origin.
    DeadLetters,
    /// The domain with this other name.
    Alias(String),
    /// Nothing any more. The mark keeps a stale file from bringing the name back.
    Removed,
}

/// All that the catalog knows of one name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NameInfo {
    /// The name.
    pub name: String,
    /// Rises with each change to what it stands for, or to the settings of its domain.
    pub revision: u64,
    /// `None` if the catalog has never held it.
    pub binding: Option<Binding>,
    /// The domain that an open under this name would use, or why it would be refused.
    pub target: Result<Arc<Domain>, CommandError>,
    /// The domain of this very name, if it has queues. A removal that was cut short leaves such a domain.
    pub with_queues: Option<Arc<Domain>>,
}

/// The data directory of a node that reads files. One that is made anew has read none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileReader {
    /// The node.
    pub node: NodeId,
    /// From the directory's random incarnation.
    pub directory: u64,
}

/// One thing that a node's files can say.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKey {
    /// The domain file with this name.
    Domain(String),
    /// The user with this name in `[access]`.
    User(String),
}

/// One change to the catalog.
#[derive(Debug, PartialEq)]
pub(crate) enum CatalogRecord {
    Define(Arc<Domain>),
    Assign { domain: DomainId, name: String, address: QueueAddress },
    Release { domain: DomainId, name: String },
    Set(CatalogSetting),
}

/// Each replaces one value. The journal holds them as JSON, so the names here are part of the disk format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CatalogSetting {
    Name { name: String, revision: u64, binding: Binding },
    User { name: String, revision: u64, user: Option<User> },
    FileRead { reader: FileReader, key: FileKey, digest: Option<u64> },
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Catalog {
    /// A domain keeps its id through a removal, so that partitions take its later settings for news.
    pub(crate) domains: BTreeMap<DomainId, Listing>,
    pub(crate) partitions: BTreeMap<PartitionId, PartitionLoad>,
    ids: BTreeMap<String, DomainId>,
    /// Each with its revision.
    names: BTreeMap<String, (u64, Binding)>,
    users: Arc<Users>,
    /// For each node: its directory, and the digest of each file when it last read it.
    files_read: BTreeMap<NodeId, (u64, BTreeMap<FileKey, Option<u64>>)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Listing {
    pub(crate) domain: Arc<Domain>,
    pub(crate) queues: BTreeMap<String, QueueAddress>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PartitionLoad {
    pub(crate) queues: u64,
    /// The highest id ever given out, which outlasts its queue.
    pub(crate) last_queue: QueueId,
}

/// Where a name leads.
pub(crate) enum Target<'a> {
    Listed(&'a Listing),
    /// To the dead-letter domain of this one, which has not been needed yet.
    DeadLettersOf(&'a Domain),
}

impl NameInfo {
    /// What a file would have to say in order to change nothing, if the name is in use.
    pub fn file(&self) -> Option<DomainFile> {
        match (&self.binding, &self.target) {
            (Some(Binding::Alias(target)), _) => Some(DomainFile::Redirect(target.clone())),
            (_, Ok(domain)) if domain.name != self.name => Some(DomainFile::Redirect(domain.name.clone())),
            (_, Ok(domain)) => Some(DomainFile::Definition(Box::new(domain.settings.clone()))),
            (_, Err(_)) => None,
        }
    }

    /// Checks that the queues under this name could go on if the name were made what `file` says.
    ///
    /// # Errors
    /// They could not, whatever the operator consents to.
    pub fn check_can_become(&self, file: &DomainFile) -> Result<(), CommandError> {
        match (&self.with_queues, file) {
            (Some(_), DomainFile::Redirect(_)) => Err(CommandError::WouldHideQueues(self.name.clone())),
            (Some(domain), DomainFile::Definition(next)) if !domain.settings.can_become(next) => {
                Err(CommandError::ModeIsFixed(self.name.clone()))
            }
            _ => Ok(()),
        }
    }
}

impl Catalog {
    pub(crate) fn apply(&mut self, record: CatalogRecord) {
        match record {
            CatalogRecord::Define(domain) => self.define(domain),
            CatalogRecord::Assign { domain, name, address } => self.assign(domain, name, address),
            CatalogRecord::Release { domain, name } => self.release(domain, &name),
            CatalogRecord::Set(CatalogSetting::Name { name, revision, binding }) => {
                self.names.insert(name, (revision, binding));
            }
            CatalogRecord::Set(CatalogSetting::User { name, revision, user }) => {
                let users = Arc::make_mut(&mut self.users);
                users.revision = revision;
                users.by_name.insert(name, user);
            }
            CatalogRecord::Set(CatalogSetting::FileRead { reader, key, digest }) => {
                let (directory, digests) = self.files_read.entry(reader.node).or_default();
                if std::mem::replace(directory, reader.directory) != reader.directory {
                    digests.clear();
                }
                digests.insert(key, digest);
            }
        }
    }

    /// The records that would set every name, user and digest again.
    pub(crate) fn settings(&self) -> impl Iterator<Item = CatalogSetting> {
        let names = self.names.iter().map(|(name, (revision, binding))| CatalogSetting::Name {
            name: name.clone(),
            revision: *revision,
            binding: binding.clone(),
        });
        let users = self.users.by_name.iter().map(|(name, user)| CatalogSetting::User {
            name: name.clone(),
            revision: self.users.revision,
            user: user.clone(),
        });
        let files = self.files_read.iter().flat_map(|(&node, &(directory, ref digests))| {
            let reader = FileReader { node, directory };
            digests.iter().map(move |(key, &digest)| CatalogSetting::FileRead { reader, key: key.clone(), digest })
        });
        names.chain(users).chain(files)
    }

    /// At most what [`settings`](Self::settings) take in a checkpoint.
    pub(crate) fn settings_bytes(&self) -> usize {
        let name_bytes = |(name, (_, binding)): (&String, &(u64, Binding))| {
            128 + name.len() + if let Binding::Alias(target) = binding { target.len() } else { 0 }
        };
        let keys = self.files_read.values().flat_map(|(_, digests)| digests.keys());
        let files = keys.map(|(FileKey::Domain(name) | FileKey::User(name))| 192 + 2 * name.len());
        self.names.iter().map(name_bytes).chain(files).sum::<usize>() + self.users.bytes()
    }

    pub(crate) fn users(&self) -> &Arc<Users> {
        &self.users
    }

    pub(crate) fn files_read(&self, reader: FileReader) -> Option<&BTreeMap<FileKey, Option<u64>>> {
        self.files_read
            .get(&reader.node)
            .filter(|(directory, _)| *directory == reader.directory)
            .map(|(_, digests)| digests)
    }

    pub(crate) fn names(&self) -> impl ExactSizeIterator<Item = (&String, &Binding)> {
        self.names.iter().map(|(name, (_, binding))| (name, binding))
    }

    pub(crate) fn binding(&self, name: &str) -> Option<&Binding> {
        self.names.get(name).map(|(_, binding)| binding)
    }

    pub(crate) fn revision(&self, name: &str) -> u64 {
        self.names.get(name).map_or(0, |&(revision, _)| revision)
    }

    /// The domain that has or had this name, whatever the name stands for now.
    pub(crate) fn by_name(&self, name: &str) -> Option<&Listing> {
        self.domains.get(self.ids.get(name)?)
    }

    /// Follows an alias. If `old` is an alias of `new`, then `old.dead-letters` is one of `new.dead-letters`.
    pub(crate) fn target(&self, name: &str) -> Result<Target<'_>, CommandError> {
        let origin = dead_letter_origin(name);
        match (self.binding(name), origin.and_then(|origin| self.binding(&origin))) {
            (Some(Binding::Alias(target)), _) => self.domain_named(target),
            (None, Some(Binding::Alias(target))) => self.domain_named(&dead_letter_domain(target)),
            _ => self.domain_named(name),
        }
    }

    /// Does not follow an alias.
    pub(crate) fn domain_named(&self, name: &str) -> Result<Target<'_>, CommandError> {
        let origin = dead_letter_origin(name).filter(|origin| self.binding(origin) == Some(&Binding::Domain));
        let found = match self.binding(name) {
            Some(Binding::Domain | Binding::DeadLetters) => self.by_name(name).map(Target::Listed),
            Some(Binding::Alias(_)) => None,
            Some(Binding::Removed) => return Err(CommandError::DomainRemoved(name.to_owned())),
            None => origin.and_then(|origin| self.by_name(&origin)).map(|it| Target::DeadLettersOf(&it.domain)),
        };
        found.ok_or_else(|| CommandError::NoSuchDomain(name.to_owned()))
    }

    pub(crate) fn describe(&self, name: &str) -> NameInfo {
        let target = self.target(name).map(|target| match target {
            Target::Listed(listing) => Arc::clone(&listing.domain),
            Target::DeadLettersOf(origin) => {
                let (name, settings) = (dead_letter_domain(&origin.name), origin.settings.for_dead_letters());
                Arc::new(Domain { id: DomainId(0), revision: 0, name, settings })
            }
        });
        let with_queues = self.by_name(name).filter(|it| !it.queues.is_empty()).map(|it| Arc::clone(&it.domain));
        NameInfo {
            name: name.to_owned(),
            revision: self.revision(name),
            binding: self.binding(name).cloned(),
            target,
            with_queues,
        }
    }

    pub(crate) fn next_domain_id(&self) -> DomainId {
        DomainId(self.domains.last_key_value().map_or(1, |(id, _)| id.0 + 1))
    }

    /// The address for a new queue, on the partition that has the fewest.
    pub(crate) fn next_address(&self, partition_count: u16) -> QueueAddress {
        let load = |partition| self.partitions.get(&partition).copied().unwrap_or_default();
        let emptiest = (0..partition_count).map(PartitionId).min_by_key(|&partition| load(partition).queues);
        let partition = emptiest.unwrap_or(PartitionId::CATALOG);
        QueueAddress { partition, queue: QueueId(load(partition).last_queue.0 + 1) }
    }

    pub(crate) fn define(&mut self, domain: Arc<Domain>) {
        self.ids.insert(domain.name.clone(), domain.id);
        let new = || Listing { domain: Arc::clone(&domain), queues: BTreeMap::new() };
        self.domains.entry(domain.id).or_insert_with(new).domain = Arc::clone(&domain);
    }

    pub(crate) fn assign(&mut self, domain: DomainId, name: String, address: QueueAddress) {
        let load = self.partitions.entry(address.partition).or_default();
        load.last_queue = load.last_queue.max(address.queue);
        if self.domains.get_mut(&domain).is_some_and(|listing| listing.queues.insert(name, address).is_none()) {
            load.queues += 1;
        }
    }

    fn release(&mut self, domain: DomainId, name: &str) {
        if let Some(address) = self.domains.get_mut(&domain).and_then(|listing| listing.queues.remove(name)) {
            self.partitions.entry(address.partition).or_default().queues -= 1;
        }
    }
}
