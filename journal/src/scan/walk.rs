//! Walks through segments frame by frame, and through damaged ranges byte by byte.

use std::mem;
use std::ops::Range;

use bytes::Bytes;

use super::plan::Plan;
use super::{Damage, LostEntries, ScanEvent};
use crate::format::Geometry;
use crate::format::frame::{
    self, ENTRY_HEADER_BYTES, EntryHeader, FRAME_HEADER_BYTES, FrameHeader, KIND_CHECKPOINT_END, frame_offset,
};
use crate::reader::Reader;
use crate::task::{EventSink, Io};
use crate::{BLOCK_BYTES, CheckpointMeta, Corruption, Entry, Fault, JournalError, Location, Position, SegmentKind};

pub(super) struct Walk<'a> {
    events: &'a EventSink<ScanEvent>,
    yields_data: bool,
    /// The log's last index before the present place, if it is known.
    last_index: Option<u64>,
    /// The number of the last frame found in the present segment, or 0.
    last_frame: u64,
    /// Damage in the log. It is reported once the next intact thing shows which entries it took.
    unresolved: Vec<Damage>,
    frames: u64,
    damaged_ranges: u64,
}

impl<'a> Walk<'a> {
    pub(super) fn new(events: &'a EventSink<ScanEvent>, yields_data: bool) -> Self {
        Self {
            events,
            yields_data,
            last_index: None,
            last_frame: 0,
            unresolved: Vec::new(),
            frames: 0,
            damaged_ranges: 0,
        }
    }

    pub(super) fn finish(mut self) -> ScanEvent {
        self.resolve(None);
        ScanEvent::Finished { frames: self.frames, damaged_ranges: self.damaged_ranges }
    }

    pub(super) async fn segment(
        &mut self,
        io: &Io,
        geometry: Geometry,
        plan: &Plan,
        size_fault: Option<Corruption>,
    ) -> Result<(), JournalError> {
        if plan.key.kind == SegmentKind::Log && !plan.follows_on {
            self.resolve(None);
        }
        self.events.emit(ScanEvent::Segment { id: plan.key.id, kind: plan.key.kind, file: plan.file });
        self.note_offset(plan, 0);
        match size_fault {
            Some(Corruption { fault: Fault::Missing, .. }) if plan.known_end > 0 => {
                self.damaged(plan, 0..geometry.segment_bytes, Fault::Missing);
                return Ok(());
            }
            // The walk goes on over zeros, and finds out what was lost.
            Some(Corruption { location, fault }) if plan.known_end > 0 || plan.may_go_on => {
                self.report(damage(plan, location.offset as u32..geometry.segment_bytes, fault));
            }
            _ => {}
        }
        let limit = if plan.may_go_on { geometry.segment_bytes } else { plan.known_end };
        let mut reader = Reader::new(io, plan.file, geometry, limit).tolerant();
        let mut offset = 0;
        self.last_frame = 0;
        while offset < limit {
            offset = match reader.frame(plan.key, offset).await? {
                Ok(frame) => {
                    self.frames += 1;
                    frame.entries.into_iter().for_each(|(entry, at)| self.found(plan, entry, at));
                    self.frame_ended(plan, &frame.header, frame_offset(offset));
                    frame.end
                }
                Err(corruption) => self.bad_frame(&mut reader, plan, offset..limit, corruption.fault).await?,
            };
            self.note_offset(plan, offset);
        }
        Ok(())
    }

    fn note_offset(&mut self, plan: &Plan, offset: u32) {
        if let Some((_, index)) = plan.replay_start.filter(|(start, _)| *start == offset) {
            self.resolve(Some(index));
        }
    }

    /// Handles the bad write at the start of `rest`, and returns where to go on.
    async fn bad_frame(
        &mut self,
        reader: &mut Reader,
        plan: &Plan,
        rest: Range<u32>,
        fault: Fault,
    ) -> Result<u32, JournalError> {
        let start = frame_offset(rest.start);
        let header = reader.frame_header(plan.key, start).await?.map(|(header, _)| header);
        let header = header.filter(|header| start + header.length <= rest.end);
        let after = start + header.map_or(BLOCK_BYTES, |header| header.padded_length());
        let number = header.map_or(self.last_frame.saturating_add(1), |header| header.number);
        let (mut next_frame, mut is_vouched) = (None, plan.known_end > start);
        for block in (after..rest.end).step_by(BLOCK_BYTES as usize) {
            if let Some((later, _)) = reader.frame_header(plan.key, block).await? {
                next_frame.get_or_insert(block);
                is_vouched |= later.vouches_for() >= number;
                if is_vouched {
                    break;
                }
            }
        }
        // What nothing vouches for is never searched: it may be the remains of a tail that a recovery dropped.
        if !is_vouched {
            if header.is_some() || next_frame.is_some() || (rest.start == 0 && fault != Fault::SegmentHeader) {
                self.events.emit(ScanEvent::TornTail(Location { file: plan.file, offset: rest.start.into() }));
            }
            return Ok(rest.end);
        }
        let vouched_end = next_frame.unwrap_or(plan.known_end);
        if fault == Fault::SegmentHeader {
            self.report(damage(plan, 0..BLOCK_BYTES, fault));
            return Ok(BLOCK_BYTES);
        }
        let Some(header) = header else {
            let bytes = reader.bytes(start, vouched_end - start).await?;
            self.search(plan, &bytes, start, Some(Fault::Frame));
            return Ok(vouched_end);
        };
        let body = reader.bytes(start + FRAME_HEADER_BYTES, header.length - FRAME_HEADER_BYTES).await?;
        if self.search(plan, &body, start + FRAME_HEADER_BYTES, None).is_some_and(|sum| sum != header.entries_checksum)
        {
            self.damaged(plan, start..start + header.length, Fault::Frame);
        }
        self.frame_ended(plan, &header, start);
        Ok(after)
    }

    /// Yields the intact entries in `bytes`, which lie at `offset`, and notes the ranges between them. `lost_header`
    /// says that they start with a bad frame header, and so end in padding. Returns the entries' joint checksum if
    /// nothing was damaged.
    fn search(&mut self, plan: &Plan, bytes: &Bytes, offset: u32, mut lost_header: Option<Fault>) -> Option<u32> {
        let padded = lost_header.is_some();
        let mut entries_checksum = Some(0);
        let (mut intact_end, mut at, end) = (0, 0, bytes.len() as u32);
        while at < end {
            let Some((entry, checksum)) = entry_at(bytes, at, plan.key.salt, offset) else {
                at += 1;
                continue;
            };
            if at > intact_end {
                self.damaged(plan, offset + intact_end..offset + at, lost_header.take().unwrap_or(Fault::Entry));
                entries_checksum = None;
            }
            entries_checksum = entries_checksum.map(|sum| frame::chain(sum, checksum));
            intact_end = at + ENTRY_HEADER_BYTES + entry.data.len() as u32;
            self.found(plan, entry, offset + at + ENTRY_HEADER_BYTES);
            at = intact_end;
        }
        let tail = &bytes[intact_end as usize..];
        if tail.is_empty() || (padded && tail.len() < BLOCK_BYTES as usize && tail.iter().all(|byte| *byte == 0)) {
            return entries_checksum;
        }
        self.damaged(plan, offset + intact_end..offset + end, lost_header.unwrap_or(Fault::Entry));
        None
    }

    fn found(&mut self, plan: &Plan, entry: Entry, data_offset: u32) {
        if plan.key.kind == SegmentKind::Log {
            self.reached(plan, entry.index.saturating_sub(1), data_offset - ENTRY_HEADER_BYTES);
            self.last_index = Some(entry.index);
        }
        if !self.yields_data {
            return;
        }
        let position = Position::new(plan.key.id, data_offset);
        let Entry { index, term, time, .. } = entry;
        self.events.emit(match plan.key.kind {
            SegmentKind::Log => ScanEvent::Entry { entry, position },
            SegmentKind::Cold => ScanEvent::Cold { data: entry.data, position },
            SegmentKind::Checkpoint if entry.kind == KIND_CHECKPOINT_END => ScanEvent::CheckpointEnd {
                meta: CheckpointMeta { index, term, membership: entry.data, ..CheckpointMeta::default() },
                slice_count: time,
            },
            SegmentKind::Checkpoint => ScanEvent::Slice { index, number: time, data: entry.data, position },
        });
    }

    fn frame_ended(&mut self, plan: &Plan, header: &FrameHeader, offset: u32) {
        self.last_frame = header.number;
        if plan.key.kind == SegmentKind::Log {
            self.reached(plan, header.last_index, offset);
        }
    }

    /// Something intact at `offset` shows that the log had reached `index` there.
    fn reached(&mut self, plan: &Plan, index: u64, offset: u32) {
        if self.unresolved.is_empty() && self.last_index.is_some_and(|last| index > last) {
            self.damaged(plan, offset..offset, Fault::Sequence);
        }
        self.resolve(Some(index));
    }

    fn resolve(&mut self, reached: Option<u64>) {
        let before = mem::replace(&mut self.last_index, reached);
        // Where the index went back, a lost entry superseded others, and the first index lost cannot be known.
        let first = before.filter(|before| reached.is_none_or(|reached| *before <= reached)).map(|before| before + 1);
        let lost = (before.is_none() || before != reached).then_some(LostEntries { first, last: reached });
        for damage in mem::take(&mut self.unresolved) {
            self.report(Damage { lost, ..damage });
        }
    }

    fn damaged(&mut self, plan: &Plan, range: Range<u32>, fault: Fault) {
        match plan.key.kind {
            SegmentKind::Log => self.unresolved.push(damage(plan, range, fault)),
            SegmentKind::Cold | SegmentKind::Checkpoint => self.report(damage(plan, range, fault)),
        }
    }

    pub(super) fn report(&mut self, damage: Damage) {
        self.damaged_ranges += 1;
        self.events.emit(ScanEvent::Damage(damage));
    }
}

fn damage(plan: &Plan, range: Range<u32>, fault: Fault) -> Damage {
    Damage {
        file: plan.file,
        range: range.start.into()..range.end.into(),
        fault,
        segment: Some(plan.key.id),
        lost: None,
    }
}

/// The intact entry at `at` in `bytes`, which lie at `offset`, and its checksum.
fn entry_at(bytes: &Bytes, at: u32, salt: u64, offset: u32) -> Option<(Entry, u32)> {
    let header = EntryHeader::decode(&bytes[at as usize..], salt, offset + at)?;
    let start = (at + ENTRY_HEADER_BYTES) as usize;
    let data = bytes.get(start..start + header.length() as usize)?;
    Some((header.with_data(bytes.slice_ref(data))?, header.checksum()))
}
