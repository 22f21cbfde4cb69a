//! Reads a damaged partition twice: for its names and its checkpoint, and then for its log and messages.

use std::collections::BTreeMap;

use tickspool_core::offline::{KnownNames, PartialCheckpoint, SurvivingRecords, checksum_as_posted, repair_one_byte};
use tickspool_core::{Place, StoreLimits};
use tickspool_journal::{
    Damage, Fault, FileName, MemberFile, Position, Scan, ScanEvent, SegmentId, SegmentKind, UncheckedEntry,
};
use tickspool_shard::{PartitionError, names_peers, records_in};

use crate::error::DirectoryError;
use crate::files::Files;

/// Which file holds each segment, and what kind that is.
type Segments = BTreeMap<SegmentId, (FileName, SegmentKind)>;

/// What the first pass finds out about a partition.
pub(crate) struct FirstPass {
    segments: Segments,
    pub(crate) term: u64,
    /// Whether anything in it shows that it has had peers.
    pub(crate) names_peers: bool,
    checkpoint: PartialCheckpoint,
    has_manifest: bool,
    /// Each entry that took the place of earlier ones, by index and position.
    supersedes: Vec<(u64, Position)>,
}

/// A checkpoint holds the GUIDs, and must fit the reserve of the smallest budget that these segments allow.
fn limits(member: &MemberFile) -> StoreLimits {
    StoreLimits { cache_bytes_max: 0, history_bytes_max: u64::from(member.segment_bytes) / 2 }
}

pub(crate) fn first_pass(
    files: &Files,
    member: &MemberFile,
    known: &mut KnownNames,
) -> Result<FirstPass, DirectoryError> {
    let checkpoint = PartialCheckpoint::new(0, limits(member));
    let mut first_pass = FirstPass {
        segments: Segments::new(),
        term: 0,
        names_peers: false,
        checkpoint,
        has_manifest: false,
        supersedes: Vec::new(),
    };
    // Without a manifest, the spare files can hold other checkpoints: earlier ones, and one that was being written.
    let mut reading: Option<PartialCheckpoint> = None;
    let mut last_index = None;
    files.scan(Scan::salvage(member, files.partition.0.into()), |event| {
        match event {
            ScanEvent::Manifest { checkpoint, term } => {
                (first_pass.has_manifest, first_pass.term) = (true, term);
                match checkpoint {
                    Some(meta) => first_pass.checkpoint = PartialCheckpoint::new(meta.index, limits(member)),
                    None => first_pass.checkpoint.end(0),
                }
            }
            ScanEvent::Segment { id, kind, file } => drop(first_pass.segments.insert(id, (file, kind))),
            ScanEvent::Entry { entry, position } => {
                let records = records_in(&entry)?;
                first_pass.names_peers |= records.is_none();
                match last_index.replace(entry.index) {
                    Some(last) if entry.index <= last => first_pass.supersedes.push((entry.index, position)),
                    // The log is here from its start, so it needs no checkpoint.
                    None if entry.index == 1 && first_pass.checkpoint.index() == 0 => first_pass.checkpoint.end(0),
                    _ => {}
                }
                first_pass.term = first_pass.term.max(entry.term);
                records.map_or(Ok(()), |records| known.note_entry(files.partition, records))?;
            }
            ScanEvent::Slice { index, number, data, .. } => {
                known.note_slice(files.partition, &data);
                first_pass.consider(reading.take_if(|checkpoint| !checkpoint.goes_on_with(index, number)));
                reading.get_or_insert_with(|| PartialCheckpoint::new(index, limits(member))).add(number, &data)?;
            }
            ScanEvent::CheckpointEnd { meta, slice_count } => {
                first_pass.names_peers |= names_peers(&meta.membership);
                if let Some(checkpoint) = reading.as_mut().filter(|it| it.goes_on_with(meta.index, slice_count)) {
                    checkpoint.end(slice_count);
                }
            }
            ScanEvent::Damage(damage) if first_pass.kind_of(&damage) == Some(SegmentKind::Checkpoint) => {
                note_repaired_slice(files, &damage, known);
            }
            _ => {}
        }
        Ok(())
    })?;
    first_pass.consider(reading);
    Ok(first_pass)
}

/// A slice may hold the only copy of every name. A repair can be wrong, so the slice is used for nothing else.
fn note_repaired_slice(files: &Files, damage: &Damage, known: &mut KnownNames) {
    let mut bytes = read_damage(files, damage);
    let Some(UncheckedEntry { data, data_checksum: checksum, .. }) = UncheckedEntry::at(&bytes) else { return };
    let slice = &mut bytes[data];
    if tickspool_wire::crc32c(slice) == checksum || repair_one_byte(slice, checksum) {
        known.note_slice(files.partition, slice);
    }
}

impl FirstPass {
    /// The bytes at a place where a batch was found.
    pub(crate) fn read(&self, files: &Files, place: Place, length: usize) -> Vec<u8> {
        let position = Position::from_bits(place.0).expect("a batch that was found has a place");
        files.read_around_faults(self.segments[&position.segment()].0, position.offset().into(), length)
    }

    fn consider(&mut self, checkpoint: Option<PartialCheckpoint>) {
        let rank = |checkpoint: &PartialCheckpoint| (checkpoint.is_whole(), checkpoint.index());
        if let Some(better) =
            checkpoint.filter(|checkpoint| self.has_manifest || rank(checkpoint) >= rank(&self.checkpoint))
        {
            self.checkpoint = better;
        }
    }

    fn is_superseded(&self, index: u64, position: Position) -> bool {
        self.supersedes.iter().any(|&(from, at)| position < at && index >= from)
    }

    fn kind_of(&self, damage: &Damage) -> Option<SegmentKind> {
        self.segments.get(&damage.segment?).map(|&(_, kind)| kind)
    }
}

/// The second pass. It takes the checkpoint out of `first_pass`.
pub(crate) fn second_pass(
    files: &Files,
    member: &MemberFile,
    known: &KnownNames,
    first_pass: &mut FirstPass,
) -> Result<SurvivingRecords, DirectoryError> {
    let checkpoint = std::mem::replace(&mut first_pass.checkpoint, PartialCheckpoint::new(0, limits(member)));
    let records = SurvivingRecords::new(files.partition, checkpoint, known);
    let mut log =
        LogReader { records, known, last_index: None, last_segment: SegmentId(0), lost_through: 0, cut: None };
    files.scan(Scan::salvage(member, files.partition.0.into()), |event| {
        match event {
            ScanEvent::Entry { entry, position } if !first_pass.is_superseded(entry.index, position) => {
                log.add(entry.index, records_in(&entry)?.map_or(&[], |records| records), position)?;
            }
            ScanEvent::Cold { data, position } => log.records.add_cold(&data, Place(position.to_bits())),
            ScanEvent::Damage(damage) => match first_pass.kind_of(&damage) {
                Some(SegmentKind::Log) => log.add_damage(&damage, &read_damage(files, &damage))?,
                Some(SegmentKind::Cold) => log.records.add_damaged(&read_damage(files, &damage), place(&damage, 0)),
                Some(SegmentKind::Checkpoint) | None => {}
            },
            _ => {}
        }
        Ok(())
    })?;
    // A hole within the log shows as a jump in its indexes. Nothing comes after a hole at its end.
    let is_cut = log.cut.is_some_and(|segment| segment >= log.last_segment);
    if !first_pass.has_manifest || is_cut || log.lost_through > log.records.last_index() {
        log.records.note_hole();
    }
    if !first_pass.has_manifest {
        // Nothing says which segments there should be.
        log.records.add_damaged(&[], Place(0));
    }
    Ok(log.records)
}

struct LogReader<'a> {
    records: SurvivingRecords,
    known: &'a KnownNames,
    /// The index and the segment of the last entry that was added.
    last_index: Option<u64>,
    last_segment: SegmentId,
    /// How far the damage since that entry may reach.
    lost_through: u64,
    /// The last segment whose file is short or missing, and so may have had frames that nothing vouches for.
    cut: Option<SegmentId>,
}

impl LogReader<'_> {
    fn add(&mut self, index: u64, entry: &[u8], position: Position) -> Result<(), PartitionError> {
        (self.last_index, self.last_segment, self.lost_through) = (Some(index), position.segment(), 0);
        Ok(self.records.add_entry(self.known, index, entry, Place(position.to_bits()))?)
    }

    /// Takes whole entries while their checksums hold and their indexes follow on, and then searches the rest for batches.
    fn add_damage(&mut self, damage: &Damage, bytes: &[u8]) -> Result<(), PartitionError> {
        let mut offset = 0;
        while let Some(UncheckedEntry { index, data, data_checksum: checksum }) = UncheckedEntry::at(&bytes[offset..]) {
            let (start, end, before) = (offset + data.start, offset + data.end, index.checked_sub(1));
            let follows_on = before.is_some_and(|it| Some(it) == self.last_index || it == self.records.last_index());
            let data = &bytes[start..end];
            let is_membership =
                tickspool_wire::crc32c(data) == checksum && checksum_as_posted(data).is_none() && names_peers(data);
            if !follows_on || !(is_membership || checksum_as_posted(data) == Some(checksum)) {
                break;
            }
            let position = Position::from_bits(place(damage, start).0).expect("segments count from 1");
            self.add(index, if is_membership { &[] } else { data }, position)?;
            offset = end;
        }
        self.records.add_damaged(&bytes[offset..], place(damage, offset));
        if let Some(lost) = damage.lost {
            self.lost_through = self.lost_through.max(lost.last.unwrap_or(u64::MAX));
        }
        if matches!(damage.fault, Fault::Missing | Fault::Short) {
            self.cut = damage.segment;
        }
        Ok(())
    }
}

fn read_damage(files: &Files, Damage { file, range, fault, .. }: &Damage) -> Vec<u8> {
    match fault {
        Fault::Missing | Fault::Short => Vec::new(),
        _ => files.read_around_faults(*file, range.start, (range.end - range.start) as usize),
    }
}

/// The place of the byte at `offset` within some damage to a segment.
fn place(damage: &Damage, offset: usize) -> Place {
    Place(damage.segment.map_or(0, |segment| Position::new(segment, 0).to_bits()) + damage.range.start + offset as u64)
}
