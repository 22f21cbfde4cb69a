//! Reads a damaged partition twice: for its names and its checkpoint, and then for its log and messages.

use std::collections::BTreeMap;

use tickspool_core::offline::{Remains, Snapshot, Survey, checksum_as_posted, mend_one_byte};
use tickspool_core::{Place, StoreLimits};
use tickspool_journal::{Damage, Fault, FileName, MemberFile, Position, Scan, ScanEvent, SegmentId, SegmentKind};

use crate::error::DirectoryError;
use crate::files::Files;
use crate::identity::field;
use tickspool_shard::{PartitionError, names_peers, records_in};

const ENTRY_HEADER_BYTES: usize = 40;
const POSITION_OFFSET_BITS: u32 = 28;

/// Which file holds each segment, and what kind that is.
pub(crate) type Segments = BTreeMap<SegmentId, (FileName, SegmentKind)>;

/// What the first pass finds out about a partition.
pub(crate) struct Outline {
    pub(crate) segments: Segments,
    pub(crate) term: u64,
    /// Whether anything in it shows that it has had peers.
    pub(crate) names_peers: bool,
    snapshot: Snapshot,
    has_manifest: bool,
    /// Each entry that took the place of earlier ones, by index and position.
    supersedes: Vec<(u64, Position)>,
}

/// A checkpoint holds the GUIDs, and must fit the reserve of the smallest budget that these segments allow.
fn limits(member: &MemberFile) -> StoreLimits {
    StoreLimits { cache_bytes_max: 0, history_bytes_max: u64::from(member.segment_bytes) / 2 }
}

pub(crate) fn outline(files: &Files, member: &MemberFile, survey: &mut Survey) -> Result<Outline, DirectoryError> {
    let snapshot = Snapshot::new(0, limits(member));
    let mut outline = Outline {
        segments: Segments::new(),
        term: 0,
        names_peers: false,
        snapshot,
        has_manifest: false,
        supersedes: Vec::new(),
    };
    // Without a manifest, the spare files can hold other checkpoints: earlier ones, and one that was being written.
    let mut reading: Option<Snapshot> = None;
    let mut last_index = None;
    files.scan(Scan::salvage(member, files.partition.0.into()), |event| {
        match event {
            ScanEvent::Manifest { checkpoint, term } => {
                (outline.has_manifest, outline.term) = (true, term);
                match checkpoint {
                    Some(meta) => outline.snapshot = Snapshot::new(meta.index, limits(member)),
                    None => outline.snapshot.end(0),
                }
            }
            ScanEvent::Segment { id, kind, file } => drop(outline.segments.insert(id, (file, kind))),
            ScanEvent::Entry { entry, position } => {
                let records = records_in(&entry)?;
                outline.names_peers |= records.is_none();
                match last_index.replace(entry.index) {
                    Some(last) if entry.index <= last => outline.supersedes.push((entry.index, position)),
                    // The log is here from its start, so it needs no checkpoint.
                    None if entry.index == 1 && outline.snapshot.index() == 0 => outline.snapshot.end(0),
                    _ => {}
                }
                outline.term = outline.term.max(entry.term);
                records.map_or(Ok(()), |records| survey.note_entry(files.partition, records))?;
            }
            ScanEvent::Slice { index, number, data, .. } => {
                survey.note_slice(files.partition, &data);
                outline.consider(reading.take_if(|snapshot| !snapshot.goes_on_with(index, number)));
                reading.get_or_insert_with(|| Snapshot::new(index, limits(member))).add(number, &data)?;
            }
            ScanEvent::CheckpointEnd { meta, slice_count } => {
                outline.names_peers |= names_peers(&meta.membership);
                if let Some(snapshot) = reading.as_mut().filter(|it| it.goes_on_with(meta.index, slice_count)) {
                    snapshot.end(slice_count);
                }
            }
            ScanEvent::Damage(damage) if outline.kind_of(&damage) == Some(SegmentKind::Checkpoint) => {
                note_mended_slice(files, &damage, survey);
            }
            _ => {}
        }
        Ok(())
    })?;
    outline.consider(reading);
    Ok(outline)
}

/// A slice may hold the only copy of every name. Mending it proves too little to trust it with anything else.
fn note_mended_slice(files: &Files, damage: &Damage, survey: &mut Survey) {
    let mut bytes = read_damage(files, damage);
    let Some(RawEntry { length, checksum, .. }) = RawEntry::at(&bytes) else { return };
    let slice = &mut bytes[ENTRY_HEADER_BYTES..][..length];
    if tickspool_wire::crc32c(slice) == checksum || mend_one_byte(slice, checksum) {
        survey.note_slice(files.partition, slice);
    }
}

impl Outline {
    fn consider(&mut self, snapshot: Option<Snapshot>) {
        let rank = |snapshot: &Snapshot| (snapshot.is_whole(), snapshot.index());
        if let Some(better) = snapshot.filter(|snapshot| self.has_manifest || rank(snapshot) >= rank(&self.snapshot)) {
            self.snapshot = better;
        }
    }

    fn is_superseded(&self, index: u64, position: Position) -> bool {
        self.supersedes.iter().any(|&(from, at)| position < at && index >= from)
    }

    fn kind_of(&self, damage: &Damage) -> Option<SegmentKind> {
        self.segments.get(&damage.segment?).map(|&(_, kind)| kind)
    }
}

/// The second pass. It takes the outline's checkpoint.
pub(crate) fn remains(
    files: &Files,
    member: &MemberFile,
    survey: &Survey,
    outline: &mut Outline,
) -> Result<Remains, DirectoryError> {
    let snapshot = std::mem::replace(&mut outline.snapshot, Snapshot::new(0, limits(member)));
    let remains = Remains::new(files.partition, snapshot, survey);
    let mut log = Log { remains, survey, last_index: None, last_segment: SegmentId(0), lost_through: 0, cut: None };
    files.scan(Scan::salvage(member, files.partition.0.into()), |event| {
        match event {
            ScanEvent::Entry { entry, position } if !outline.is_superseded(entry.index, position) => {
                log.add(entry.index, records_in(&entry)?.map_or(&[], |records| records), position)?;
            }
            ScanEvent::Cold { data, position } => log.remains.add_cold(&data, Place(position.to_bits())),
            ScanEvent::Damage(damage) => match outline.kind_of(&damage) {
                Some(SegmentKind::Log) => log.add_damage(&damage, &read_damage(files, &damage))?,
                Some(SegmentKind::Cold) => log.remains.add_damaged(&read_damage(files, &damage), place(&damage, 0)),
                Some(SegmentKind::Checkpoint) | None => {}
            },
            _ => {}
        }
        Ok(())
    })?;
    // A hole within the log shows as a jump in its indexes. Nothing comes after a hole at its end.
    let is_cut = log.cut.is_some_and(|segment| segment >= log.last_segment);
    if !outline.has_manifest || is_cut || log.lost_through > log.remains.last_index() {
        log.remains.note_hole();
    }
    if !outline.has_manifest {
        // Nothing says which segments there should be.
        log.remains.add_damaged(&[], Place(0));
    }
    Ok(log.remains)
}

struct Log<'a> {
    remains: Remains,
    survey: &'a Survey,
    /// Of the last entry that was added.
    last_index: Option<u64>,
    last_segment: SegmentId,
    /// How far the damage since that entry may reach.
    lost_through: u64,
    /// The last segment whose file is short or missing, and so may have had frames that nothing vouches for.
    cut: Option<SegmentId>,
}

impl Log<'_> {
    fn add(&mut self, index: u64, entry: &[u8], position: Position) -> Result<(), PartitionError> {
        (self.last_index, self.last_segment, self.lost_through) = (Some(index), position.segment(), 0);
        Ok(self.remains.add_entry(self.survey, index, entry, Place(position.to_bits()))?)
    }

    /// Takes whole entries as long as they prove themselves and follow on, and then whatever batches can be found.
    fn add_damage(&mut self, damage: &Damage, bytes: &[u8]) -> Result<(), PartitionError> {
        let mut offset = 0;
        while let Some(RawEntry { length, checksum, index }) = RawEntry::at(&bytes[offset..]) {
            let (start, before) = (offset + ENTRY_HEADER_BYTES, index.checked_sub(1));
            let follows_on = before.is_some_and(|it| Some(it) == self.last_index || it == self.remains.last_index());
            let data = &bytes[start..][..length];
            let is_membership =
                tickspool_wire::crc32c(data) == checksum && checksum_as_posted(data).is_none() && names_peers(data);
            if !follows_on || !(is_membership || checksum_as_posted(data) == Some(checksum)) {
                break;
            }
            let position = Position::from_bits(place(damage, start).0).expect("segments count from 1");
            self.add(index, if is_membership { &[] } else { data }, position)?;
            offset = start + length;
        }
        self.remains.add_damaged(&bytes[offset..], place(damage, offset));
        if let Some(lost) = damage.lost {
            self.lost_through = self.lost_through.max(lost.last.unwrap_or(u64::MAX));
        }
        if matches!(damage.fault, Fault::Missing | Fault::Short) {
            self.cut = damage.segment;
        }
        Ok(())
    }
}

/// An entry's header whose own checksum may fail, and whose data lies within the bytes that it was read from.
struct RawEntry {
    length: usize,
    checksum: u32,
    index: u64,
}

impl RawEntry {
    fn at(bytes: &[u8]) -> Option<Self> {
        let length = u32::from_le_bytes(field(bytes, 8)?) as usize;
        let (checksum, index) = (u32::from_le_bytes(field(bytes, 12)?), u64::from_le_bytes(field(bytes, 16)?));
        (ENTRY_HEADER_BYTES + length <= bytes.len()).then_some(Self { length, checksum, index })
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
    Place(damage.segment.map_or(0, |segment| segment.0 << POSITION_OFFSET_BITS) + damage.range.start + offset as u64)
}
