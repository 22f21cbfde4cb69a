//! `backup.json`, which lists a backup's files. It is written last, so a backup without it was cut short.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tickspool_core::{PartitionId, decode_text};

use super::error::BackupError;
use crate::durable::write_durably;
use crate::error::About;

const NAME: &str = "backup.json";
const FORMAT: u32 = 1;
/// A manifest takes about 100 bytes for each partition, so a longer file is something else.
const BYTES_MAX: u64 = 1 << 20;

/// The field names are part of the format. Ids are hexadecimal text, since many readers of JSON round large numbers.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    format: u32,
    pub(super) id: String,
    pub(super) cluster: String,
    /// When the last partition was frozen, in RFC 3339.
    pub(super) time: String,
    pub(super) segment_bytes: u32,
    pub(super) partitions: Vec<FileDigest>,
    /// The CRC-32C of this manifest as compact JSON, with 0 here. So it holds however the text is laid out.
    checksum: u32,
}

/// The length and the CRC-32C of some bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FileDigest {
    pub(super) bytes: u64,
    pub(super) checksum: u32,
}

impl FileDigest {
    pub(super) fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.checksum = tickspool_wire::crc32c_append(self.checksum, bytes);
    }
}

impl Manifest {
    pub(super) fn new(id: u64, cluster: u64, time: String, segment_bytes: u32, partition_count: usize) -> Self {
        let (id, cluster) = (format!("{id:016x}"), format!("{cluster:016x}"));
        let partitions = vec![FileDigest::default(); partition_count];
        Self { format: FORMAT, id, cluster, time, segment_bytes, partitions, checksum: 0 }
    }

    pub(super) fn read(folder: &Path) -> Result<Self, BackupError> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let (path, mut bytes) = (folder.join(NAME), Vec::new());
        match File::open(&path).and_then(|file| file.take(BYTES_MAX).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(BackupError::NoManifest(path)),
            outcome => outcome.about(&path)?,
        };
        let text = decode_text(&bytes).map_err(|cause| BackupError::damaged(&path, cause))?;
        let not_json = |cause| BackupError::damaged(&path, cause);
        if let Version { format: format @ 2.. } = serde_json::from_str(&text).map_err(not_json)? {
            return Err(BackupError::NewerFormat { path, format });
        }
        let mut manifest: Self = serde_json::from_str(&text).map_err(not_json)?;
        if std::mem::take(&mut manifest.checksum) != manifest.checksum_now() {
            return Err(BackupError::damaged(path, "its values do not match its checksum"));
        }
        // The id goes into paths.
        if !is_id(&manifest.id) || !(1..=256).contains(&manifest.partitions.len()) {
            return Err(BackupError::damaged(path, "its id or its number of partitions is impossible"));
        }
        Ok(manifest)
    }

    pub(super) fn write(&mut self, folder: &Path) -> Result<(), BackupError> {
        self.checksum = self.checksum_now();
        let (path, text) = (folder.join(NAME), serde_json::to_string_pretty(self).expect("it is plain data") + "\n");
        Ok(write_durably(&path, text.as_bytes()).about(&path)?)
    }

    /// The name has the backup's id, so that a new backup never writes over a file of the one before it.
    pub(super) fn file_name(&self, partition: PartitionId) -> String {
        format!("partition-{partition}-{}.backup", self.id)
    }

    fn checksum_now(&self) -> u32 {
        tickspool_wire::crc32c(&serde_json::to_vec(self).expect("it is plain data"))
    }
}

/// The id of the backup that a file with this name belongs to, if it is one of a backup's.
pub(super) fn id_in(file_name: &str) -> Option<&str> {
    let (partition, id) = file_name.strip_prefix("partition-")?.strip_suffix(".backup")?.split_once('-')?;
    (partition.parse::<u16>().is_ok() && is_id(id)).then_some(id)
}

fn is_id(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}
