//! Writes a backup into a folder, and replaces the folder's earlier backup only once the new one is durable.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use tickspool_core::PartitionId;
use tickspool_wire::admin::{BackupChunk, FrozenPartition};

use super::error::BackupError;
use super::manifest::{Manifest, id_in};
use crate::directory::{Access, lock};
use crate::durable::make_folder;
use crate::error::About;

/// A backup that is being written. Dropping it before it is [finished](Self::finish) removes its files.
pub struct BackupWriter {
    folder: PathBuf,
    manifest: Manifest,
    files: Vec<File>,
    lock: File,
}

impl BackupWriter {
    /// Makes and locks the folder, and starts a file for each partition of the backup with this id.
    ///
    /// # Errors
    /// The folder is in use, cannot be written, or holds something that a backup of this cluster must not replace.
    pub fn create(folder: &Path, id: u64, partitions: &[FrozenPartition]) -> Result<Self, BackupError> {
        let max_of = |field: fn(&FrozenPartition) -> u64| partitions.iter().map(field).max().unwrap_or(0);
        let time = humantime::format_rfc3339_nanos(UNIX_EPOCH + Duration::from_nanos(max_of(|it| it.time_ns)));
        let (cluster, segment_bytes) = (max_of(|it| it.cluster), max_of(|it| it.segment_bytes.into()) as u32);
        let manifest = Manifest::new(id, cluster, time.to_string(), segment_bytes, partitions.len());
        make_folder(folder).about(folder)?;
        let lock = lock(folder, Access::Sole)?.ok_or_else(|| BackupError::InUse(folder.to_owned()))?;
        // A broker that has come up on an empty disk must not replace the backup that could bring its data back.
        if remove_leftovers(folder)?.is_some_and(|earlier| earlier.cluster != manifest.cluster) {
            return Err(BackupError::OtherCluster(folder.to_owned()));
        }
        let mut writer = Self { folder: folder.to_owned(), manifest, files: Vec::new(), lock };
        for partition in (0..partitions.len() as u16).map(PartitionId) {
            let path = writer.path_of(partition);
            writer.files.push(OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path).about(&path)?);
        }
        Ok(writer)
    }

    /// How many bytes of a partition it has.
    pub fn offset(&self, partition: PartitionId) -> u64 {
        self.manifest.partitions[usize::from(partition.0)].bytes
    }

    /// Adds a partition's next chunk.
    ///
    /// # Errors
    /// The chunk is not what the partition's leader sent, or the disk is full or failing.
    pub fn append(&mut self, partition: PartitionId, chunk: &BackupChunk) -> Result<(), BackupError> {
        let index = usize::from(partition.0);
        let digest = &mut self.manifest.partitions[index];
        digest.add(&chunk.data.0);
        if digest.checksum != chunk.checksum {
            return Err(BackupError::Altered(partition));
        }
        Ok(self.files[index].write_all(&chunk.data.0).about(&self.path_of(partition))?)
    }

    /// Makes the backup durable, once every partition's last chunk has been added. Returns its size in bytes.
    ///
    /// # Errors
    /// The disk is full or failing.
    pub fn finish(mut self) -> Result<u64, BackupError> {
        for (partition, file) in (0..).map(PartitionId).zip(&self.files) {
            file.sync_all().about(&self.path_of(partition))?;
        }
        self.lock.sync_all().about(&self.folder)?;
        self.manifest.write(&self.folder)?;
        Ok(self.manifest.partitions.iter().map(|digest| digest.bytes).sum())
    }

    fn path_of(&self, partition: PartitionId) -> PathBuf {
        self.folder.join(self.manifest.file_name(partition))
    }
}

impl Drop for BackupWriter {
    /// Removes the earlier backup if this one was finished, and otherwise this one.
    fn drop(&mut self) {
        // The earlier backup may go only if the manifest that replaced it is durable. The next backup removes what is left.
        if self.lock.sync_all().is_ok() {
            let _ = remove_leftovers(&self.folder);
        }
    }
}

/// Removes the files of every backup but the one that the folder's manifest lists. Returns that manifest.
fn remove_leftovers(folder: &Path) -> Result<Option<Manifest>, BackupError> {
    let manifest = match Manifest::read(folder) {
        Err(BackupError::NoManifest(_)) => None,
        outcome => Some(outcome?),
    };
    for entry in folder.read_dir().about(folder)? {
        let path = entry.about(folder)?.path();
        let id = path.file_name().and_then(|name| id_in(name.to_str()?));
        if id.is_some_and(|id| manifest.as_ref().is_none_or(|manifest| manifest.id != id)) {
            fs::remove_file(&path).about(&path)?;
        }
    }
    Ok(manifest)
}
