//! Checks a backup, and makes a lone broker's data directory from it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use tickspool_core::offline::{QueueSummary, Restore, reconcile};
use tickspool_core::{PartitionId, Place, Store, Timestamp};
use tickspool_journal::budget_bytes_min;
use tickspool_shard::runtime;

use super::error::BackupError;
use super::manifest::{FileDigest, Manifest};
use crate::directory::{
    Access, MEMBER, RESTORING, check_direct_io, is_empty, lock, new_lone_member, partition_path, partitions_in, random,
};
use crate::durable::{make_folder, sync_parent, sync_tree, unless_missing, write_durably};
use crate::error::{About, DirectoryError};
use crate::files::Files;
use crate::writer::JournalWriter;

const READ_BYTES: usize = 1 << 20;

/// What a backup holds.
#[derive(Debug)]
pub struct BackupSummary {
    /// When it was taken, in RFC 3339.
    pub time: String,
    /// How many partitions it has.
    pub partition_count: usize,
    /// The least `--journal-bytes` with which a broker starts on the restored directory.
    pub journal_bytes_min: u64,
    /// Its queues, in order of URI.
    pub queues: Vec<QueueSummary>,
    /// The retained messages that it lacks, because they gave way to new ones while it was taken.
    pub retained_missing: u64,
}

/// Checks the backup in `folder`, and makes `data_directory` from it unless that is `None`.
///
/// # Errors
/// The backup is incomplete or damaged, and nothing was written. Or the directory is not empty. Or its disk is full or
/// failing, and no broker starts on the directory until a restore into it has finished.
pub fn restore(folder: &Path, data_directory: Option<&Path>) -> Result<BackupSummary, BackupError> {
    let _lock = lock(folder, Access::Shared)?.ok_or_else(|| BackupError::InUse(folder.to_owned()))?;
    let mut backup = Backup::open(folder)?;
    // Reading a large backup takes long, so a directory that would be refused afterwards is refused now.
    data_directory.filter(|path| path.exists()).map_or(Ok(()), check_unused)?;
    backup.partitions().try_for_each(|partition| backup.read_file(partition, |_| Ok(())))?;
    let stores = match data_directory {
        Some(path) => backup.write_directory(path)?,
        None => backup.read_stores()?,
    };
    let mut queues = Vec::from_iter(stores.iter().flat_map(Store::summaries));
    queues.sort_by(|a, b| a.uri.cmp(&b.uri));
    let journal_bytes_min = budget_bytes_min(backup.manifest.segment_bytes) * stores.len() as u64;
    let (time, retained_missing) = (backup.manifest.time, backup.retained_missing);
    Ok(BackupSummary { time, partition_count: stores.len(), journal_bytes_min, queues, retained_missing })
}

struct Backup {
    folder: PathBuf,
    manifest: Manifest,
    taken_at: Timestamp,
    /// What the new epoch is made from.
    restored_at: u64,
    /// In the partitions that have been read.
    retained_missing: u64,
}

impl Backup {
    fn open(folder: &Path) -> Result<Self, BackupError> {
        let manifest = Manifest::read(folder)?;
        let time = humantime::parse_rfc3339(&manifest.time).map_err(|cause| BackupError::damaged(folder, cause))?;
        let taken_at = Timestamp(0) + time.duration_since(UNIX_EPOCH).unwrap_or_default();
        // The random part keeps two restores apart even if the clock is behind the backup.
        let restored_at = runtime::wall_nanos().max(taken_at.0).saturating_add(random()? as u64 % 1_000_000);
        Ok(Self { folder: folder.to_owned(), manifest, taken_at, restored_at, retained_missing: 0 })
    }

    fn partitions(&self) -> impl Iterator<Item = PartitionId> + use<> {
        (0..self.manifest.partitions.len() as u16).map(PartitionId)
    }

    fn path_of(&self, partition: PartitionId) -> PathBuf {
        self.folder.join(self.manifest.file_name(partition))
    }

    /// Gives `take` the bytes of a partition's file, and then checks them against the manifest.
    fn read_file(
        &self,
        partition: PartitionId,
        mut take: impl FnMut(&[u8]) -> Result<(), BackupError>,
    ) -> Result<(), BackupError> {
        let (path, written) = (self.path_of(partition), self.manifest.partitions[usize::from(partition.0)]);
        let (mut file, mut found) = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(BackupError::Missing(path)),
            file => (BufReader::with_capacity(READ_BYTES, file.about(&path)?), FileDigest::default()),
        };
        while let bytes @ [_, ..] = file.fill_buf().about(&path)? {
            let length = bytes.len();
            found.add(bytes);
            take(bytes)?;
            file.consume(length);
        }
        if found.bytes != written.bytes {
            return Err(BackupError::damaged(
                path,
                format!("it has {} bytes in place of {}", found.bytes, written.bytes),
            ));
        }
        if found == written { Ok(()) } else { Err(BackupError::damaged(path, "it fails its checksum")) }
    }

    /// Gives `append` each batch of a partition, and returns the store that indexes them at the places that it gives.
    fn read_store(
        &mut self,
        partition: PartitionId,
        mut append: impl FnMut(Bytes) -> Result<Place, DirectoryError>,
    ) -> Result<Store, BackupError> {
        let path = self.path_of(partition);
        let malformed = |cause| BackupError::damaged(&path, cause);
        let mut restore = Restore::new(self.restored_at);
        self.read_file(partition, |bytes| {
            restore.feed(bytes);
            while let Some((address, batch)) = restore.next_batch().map_err(malformed)? {
                restore.appended(address, &batch, append(batch.clone())?);
            }
            Ok(())
        })?;
        self.retained_missing += restore.retained_missing();
        restore.finish().map_err(malformed)
    }

    /// The stores as a restore would make them, but with no journal behind their places.
    fn read_stores(&mut self) -> Result<Vec<Store>, BackupError> {
        let stores = self.partitions().map(|partition| self.read_store(partition, |_| Ok(Place(1))));
        let mut stores = stores.collect::<Result<Vec<_>, _>>()?;
        reconcile(&mut stores);
        Ok(stores)
    }

    /// The marker is durable before any data is written, and goes only once all the data is durable.
    fn write_directory(&mut self, path: &Path) -> Result<Vec<Store>, BackupError> {
        make_folder(path).about(path)?;
        let _lock = lock(path, Access::Sole)?.ok_or_else(|| DirectoryError::NotStopped(path.to_owned()))?;
        check_unused(path)?;
        check_direct_io(path)?;
        let marker = path.join(RESTORING);
        File::create(&marker).and_then(|_| sync_parent(&marker)).about(&marker)?;
        remove_data(path).about(path)?;
        // A full disk gets its space back. If that fails too, the next restore removes what is left.
        let stores = self.write_data(path).inspect_err(|_| drop(remove_data(path)))?;
        fs::remove_file(&marker).and_then(|()| sync_parent(&marker)).about(&marker)?;
        Ok(stores)
    }

    fn write_data(&mut self, path: &Path) -> Result<Vec<Store>, BackupError> {
        let member = new_lone_member(self.manifest.partitions.len() as u32, self.manifest.segment_bytes)?;
        let (mut writers, mut stores) = (Vec::new(), Vec::new());
        for partition in self.partitions() {
            let mut writer = JournalWriter::new(Files::new(path, partition), &member, 1, self.taken_at.0)?;
            stores.push(self.read_store(partition, |batch| writer.append(batch))?);
            writer.flush()?;
            writers.push(writer);
        }
        reconcile(&mut stores);
        writers.into_iter().zip(&stores).try_for_each(|(writer, store)| writer.finish(store))?;
        write_durably(&path.join(MEMBER), &member.encode()).about(path)?;
        let owner = path.metadata().about(path)?;
        let mut written = self.partitions().map(|partition| partition_path(path, partition)).chain([path.join(MEMBER)]);
        written.try_for_each(|path| sync_tree(&path, &owner).about(&path))?;
        Ok(stores)
    }
}

/// What an unfinished restore has left may be written over.
fn check_unused(path: &Path) -> Result<(), BackupError> {
    path.read_dir().about(path)?;
    if is_empty(path) || path.join(RESTORING).exists() { Ok(()) } else { Err(BackupError::NotEmpty(path.to_owned())) }
}

fn remove_data(path: &Path) -> io::Result<()> {
    unless_missing(fs::remove_file(path.join(MEMBER)))?;
    partitions_in(path)?.into_iter().try_for_each(|partition| fs::remove_dir_all(partition_path(path, partition)))
}
