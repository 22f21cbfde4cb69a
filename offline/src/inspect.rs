//! Verifies a stopped data directory and reads its messages. It opens no file for writing.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tickspool_core::offline::{CatalogSummary, QueueSummary, StoredMessage};
use tickspool_core::{BatchAddress, PartitionId, Timestamp};
use tickspool_journal::{Damage, FileName, JournalError, Location, MemberFile, Position, Scan, ScanEvent, SegmentKind};
use tickspool_shard::{PartitionError, entries_at};
use tickspool_wire::Guid;

use crate::directory::{Access, check_not_mid_salvage, lock_stopped};
use crate::error::{About, DirectoryError};
use crate::files::{Files, Recovered};
use crate::finding::Finding;
use crate::identity;

/// A data directory that is locked against brokers and salvages.
pub struct Inspector {
    pub(crate) path: PathBuf,
    pub(crate) member: MemberFile,
    member_damage: Option<Finding>,
    _lock: File,
}

/// The result of verifying a whole directory.
#[derive(Debug, Default)]
pub struct Inspection {
    /// The size of each segment.
    pub segment_bytes: u32,
    /// Whether it is one of several replicas.
    pub is_replica: bool,
    /// The names and users in the catalog. It is empty if partition 0 cannot be replayed.
    pub catalog: CatalogSummary,
    /// Each partition, in order.
    pub partitions: Vec<PartitionSummary>,
    /// The directory is sound if this is empty.
    pub damage: Vec<Finding>,
    /// What a power cut can leave, and the next start repairs by itself.
    pub notes: Vec<Finding>,
}

/// What one partition holds.
#[derive(Debug, Default)]
pub struct PartitionSummary {
    /// Which one.
    pub id: PartitionId,
    /// The space that its files take.
    pub disk_bytes: u64,
    /// The space that its pending messages need.
    pub live_bytes: u64,
    /// The space that its retained messages take.
    pub retained_bytes: u64,
    /// Its log segments, including the one that is prepared.
    pub log_segments: u32,
    /// Its cold segments.
    pub cold_segments: u32,
    /// The segments of its checkpoint.
    pub checkpoint_segments: u32,
    /// The last log entry that its checkpoint includes, if it has one.
    pub checkpoint_index: Option<u64>,
    /// The last entry of its log, or `None` if damage keeps the log from being replayed. Its queues are then unknown.
    pub last_index: Option<u64>,
    /// Whether it is a replica that holds nothing: it has yet to be sent the data, or dropped its own to make room.
    pub lacks_data: bool,
    /// Its queues, in order of URI.
    pub queues: Vec<QueueSummary>,
}

/// Which messages to read.
#[derive(Clone, Debug)]
pub struct Filter {
    /// Only those of the queue with this URI.
    pub queue: Option<String>,
    /// Only those with this GUID.
    pub guid: Option<Guid>,
    /// Only those that arrived in this time.
    pub arrival: Range<Timestamp>,
}

impl Inspector {
    /// Locks a directory. Other inspectors may share it.
    ///
    /// # Errors
    /// It is in use, is no data directory, is in the middle of a salvage, or was written by a later release.
    pub fn open(path: &Path) -> Result<Self, DirectoryError> {
        let lock = lock_stopped(path, Access::Shared)?;
        check_not_mid_salvage(path)?;
        Self::with_lock(path, lock)
    }

    pub(crate) fn with_lock(path: &Path, lock: File) -> Result<Self, DirectoryError> {
        let (member, member_damage) = identity::member(path)?;
        let inspector = Self { path: path.to_owned(), member, member_damage, _lock: lock };
        inspector.partitions().try_for_each(|files| identity::check_versions(path, files.partition))?;
        Ok(inspector)
    }

    pub(crate) fn is_member_deduced(&self) -> bool {
        self.member_damage.is_some()
    }

    /// A first start that was cut short has stored nothing, and the next one formats the partitions again.
    fn partitions(&self) -> impl Iterator<Item = Files> {
        let count = if self.member.formatted { self.member.partition_count as u16 } else { 0 };
        (0..count).map(|partition| Files::new(&self.path, PartitionId(partition)))
    }

    /// Checks every frame, replays each partition as a broker would, and reads back every stored message.
    ///
    /// # Errors
    /// The files cannot be opened, belong to another directory, or were written by a later release.
    pub fn verify(&self) -> Result<Inspection, DirectoryError> {
        let damage = self.member_damage.iter().cloned().collect();
        let (segment_bytes, is_replica) = (self.member.segment_bytes, self.member.cluster_id == 0);
        let mut inspection = Inspection { segment_bytes, is_replica, damage, ..Inspection::default() };
        for files in self.partitions() {
            let disk_bytes = disk_bytes(files.path()).about(files.path())?;
            let mut summary = PartitionSummary { id: files.partition, disk_bytes, ..PartitionSummary::default() };
            let damaged_ranges = self.scan(&files, &mut summary, &mut inspection)?;
            match self.recover(&files)? {
                Ok(recovered) => {
                    summary.last_index = Some(recovered.journal.last_index());
                    inspection.is_replica |= recovered.has_had_peers;
                    if files.partition == PartitionId::CATALOG {
                        inspection.catalog = recovered.store.catalog_summary();
                    }
                    summary.lacks_data = recovered.lacks_data;
                    summary.live_bytes = recovered.store.live_bytes();
                    summary.queues = recovered.store.summaries();
                    let is_known = |address| recovered.lies_in(address, &damaged_ranges);
                    summary.retained_bytes = recovered.store.retained_bytes();
                    for queue in &summary.queues {
                        let pending = recovered.store.batches_of(queue.id).map(|(address, _)| address);
                        for address in pending.chain(recovered.store.retained_of(queue.id).map(|(address, _)| address))
                        {
                            let finding = recovered.read(&files, address, |_| {}).err();
                            inspection.damage.extend(finding.filter(|_| !is_known(address)));
                        }
                    }
                }
                Err(finding) => inspection.damage.extend(damaged_ranges.is_empty().then_some(finding)),
            }
            inspection.partitions.push(summary);
        }
        Ok(inspection)
    }

    /// Gives `visit` each stored message that passes `filter`: a partition, and in it a queue, at a time, in order.
    /// It stops when `visit` returns false. Returns the damage that kept it from any.
    ///
    /// Memory holds one partition's index and last values, and one batch.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify), or the filter names a queue that does not exist, or a partition is
    /// [without data](PartitionSummary::lacks_data), which is reported after the others have been read.
    pub fn messages(
        &self,
        filter: &Filter,
        mut visit: impl FnMut(&QueueSummary, &StoredMessage<'_>) -> bool,
    ) -> Result<Vec<Finding>, DirectoryError> {
        let (mut damage, mut has_queue) = (Vec::new(), false);
        let mut without_data = None;
        for files in self.partitions() {
            let Ok(recovered) = self.recover(&files)?.map_err(|finding| damage.push(finding)) else { continue };
            without_data = without_data.or(recovered.lacks_data.then(|| files.path().to_owned()));
            let is_chosen = |queue: &QueueSummary| filter.queue.as_ref().is_none_or(|uri| *uri == queue.uri);
            for queue in recovered.store.summaries().into_iter().filter(is_chosen) {
                has_queue = true;
                if !recovered.list(&files, &queue, filter, &mut damage, |stored| visit(&queue, stored)) {
                    return Ok(damage);
                }
            }
        }
        match (&filter.queue, without_data) {
            _ if !damage.is_empty() => Ok(damage),
            (Some(_), _) if has_queue => Ok(damage),
            (_, Some(path)) => Err(DirectoryError::NoData(path)),
            (Some(uri), None) => Err(DirectoryError::NoSuchQueue(uri.clone())),
            (None, None) => Ok(damage),
        }
    }

    fn scan(
        &self,
        files: &Files,
        summary: &mut PartitionSummary,
        inspection: &mut Inspection,
    ) -> Result<Vec<Damage>, DirectoryError> {
        let mut damaged_ranges = Vec::new();
        files.scan(Scan::verify(&self.member, files.partition.0.into()), |event| {
            match event {
                ScanEvent::Manifest { checkpoint, .. } => summary.checkpoint_index = checkpoint.map(|meta| meta.index),
                ScanEvent::Segment { kind: SegmentKind::Log, .. } => summary.log_segments += 1,
                ScanEvent::Segment { kind: SegmentKind::Cold, .. } => summary.cold_segments += 1,
                ScanEvent::Segment { kind: SegmentKind::Checkpoint, .. } => summary.checkpoint_segments += 1,
                ScanEvent::BadManifestCopy(error) => {
                    let file = match error {
                        JournalError::Corrupt(corruption) => corruption.location.file,
                        JournalError::Disk { file: Some(file), .. } => file,
                        other => return Err(other.into()),
                    };
                    let cause = "this copy of the manifest is bad, and the next start rewrites it from the other";
                    inspection.notes.push(files.finding(Location { file, offset: 0 }, cause));
                }
                ScanEvent::TornTail(location) => {
                    inspection
                        .notes
                        .push(files.finding(location, "a write was cut short, and the next start drops it"));
                }
                ScanEvent::Damage(damage) => {
                    let Damage { file, range, fault, .. } = &damage;
                    let cause = format!("{fault} ({} bytes)", range.end - range.start);
                    inspection.damage.push(files.finding(Location { file: *file, offset: range.start }, cause));
                    damaged_ranges.push(damage);
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(damaged_ranges)
    }

    /// The inner error is damage that keeps the partition from being replayed.
    fn recover(&self, files: &Files) -> Result<Result<Recovered, Finding>, DirectoryError> {
        match files.recover(&self.member) {
            Ok(recovered) => Ok(Ok(recovered)),
            Err(PartitionError::Journal(JournalError::Corrupt(corruption))) => {
                Ok(Err(files.finding(corruption.location, corruption.fault)))
            }
            // Each of these files has been opened already, so this is the disk failing.
            Err(PartitionError::Journal(JournalError::Disk { file: Some(file), error, .. })) => {
                Ok(Err(files.finding(Location { file, offset: 0 }, error)))
            }
            Err(cause) => Err(files.error(cause)),
        }
    }
}

impl Recovered {
    fn locate(&self, address: BatchAddress) -> Option<Location> {
        self.journal.locate(Position::from_bits(address.place.0)?)
    }

    fn lies_in(&self, address: BatchAddress, damage: &[Damage]) -> bool {
        self.locate(address).is_some_and(|Location { file, offset }| {
            let end = offset + u64::from(address.length);
            damage.iter().any(|it| it.file == file && it.range.start < end && offset < it.range.end)
        })
    }

    /// Gives `visit` each message of a queue once, whatever it is kept for. Returns false as soon as `visit` does.
    fn list(
        &self,
        files: &Files,
        queue: &QueueSummary,
        filter: &Filter,
        damage: &mut Vec<Finding>,
        mut visit: impl FnMut(&StoredMessage<'_>) -> bool,
    ) -> bool {
        let mut offer = |stored: &StoredMessage<'_>| {
            let passes =
                filter.arrival.contains(&stored.arrival) && filter.guid.is_none_or(|it| it == stored.message.guid);
            !passes || visit(stored)
        };
        let floor = queue.retained.map_or(u64::MAX, |retained| retained.oldest);
        let pending =
            self.store.batches_of(queue.id).filter(|(it, at)| it.first.0 < floor && filter.arrival.contains(at));
        let retained = self.store.retained_of(queue.id);
        let retained = retained.filter(|(_, at)| filter.arrival.start <= *at.end() && *at.start() < filter.arrival.end);
        let (mut values, mut goes_on) = (self.store.last_values_of(queue.id).into_iter().peekable(), true);
        for address in pending.map(|(address, _)| address).chain(retained.map(|(address, _)| address)) {
            let read = self.read(files, address, |mut stored| {
                // A pending message that is retained too comes with the retained ones.
                if stored.is_retained == address.extent.is_some() {
                    while let Some(value) = values.next_if(|value| value.sequence < stored.sequence) {
                        goes_on = goes_on && offer(&value);
                    }
                    let is_same = |it: &StoredMessage<'_>| (it.sequence, it.epoch) == (stored.sequence, stored.epoch);
                    stored.is_last_value = values.next_if(is_same).is_some();
                    goes_on = goes_on && offer(&stored);
                }
            });
            damage.extend(read.err());
            if !goes_on {
                return false;
            }
        }
        values.all(|value| offer(&value))
    }

    fn read(&self, files: &Files, address: BatchAddress, visit: impl FnMut(StoredMessage<'_>)) -> Result<(), Finding> {
        let unlisted = Location { file: FileName::ManifestA, offset: 0 };
        let location = self.locate(address);
        let location = location.ok_or_else(|| files.finding(unlisted, "it lacks a segment that holds messages"))?;
        let bytes = files.read(location.file, location.offset, address.length as usize);
        let mut bytes = Bytes::from(bytes.map_err(|cause| files.finding(location, cause))?);
        if let Some((position, entries)) = Position::from_bits(address.place.0).zip(entries_at(address)) {
            let records = self.journal.join_entries(position, bytes, entries);
            let records =
                records.ok_or_else(|| files.finding(location, "a header among retained messages is damaged"))?;
            bytes = address.extract(&records).map_err(|cause| files.finding(location, cause))?;
        }
        self.store.messages_in(address, &bytes).map_err(|cause| files.finding(location, cause))?.for_each(visit);
        Ok(())
    }
}

fn disk_bytes(folder: &Path) -> io::Result<u64> {
    match folder.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        entries => entries?.map(|entry| Ok(entry?.metadata()?.blocks() * 512)).sum(),
    }
}
