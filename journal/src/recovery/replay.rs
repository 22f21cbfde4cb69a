//! Reads the checkpoint and the log after it, and yields what survives.

use std::collections::VecDeque;

use super::RecoveryEvent;
use super::log_end::{self, SegmentStart};
use crate::format::frame::{KIND_CHECKPOINT_END, KIND_SLICE, frame_offset};
use crate::format::manifest::{ListedSegment, LogPoint, Manifest};
use crate::journal::Replayed;
use crate::reader::{IntactFrame, Reader};
use crate::task::{EventSink, Io};
use crate::{Corruption, Entry, Fault, FileName, HardState, JournalError, Position, SegmentKind};

/// Yields the published checkpoint. It was durable before it was listed, so any fault is corruption (case C1).
pub(super) async fn checkpoint(
    io: &Io,
    events: &EventSink<RecoveryEvent>,
    manifest: &Manifest,
) -> Result<(), JournalError> {
    let Some(checkpoint) = &manifest.checkpoint else { return Ok(()) };
    events.emit(RecoveryEvent::Checkpoint(checkpoint.meta.clone()));
    let mut slices = 0;
    for segment in manifest.segments_of(SegmentKind::Checkpoint) {
        let mut reader = Reader::new(io, segment.file.name(), manifest.geometry, segment.end);
        let mut offset = 0;
        while offset < segment.end {
            let frame = reader.frame(segment.key, offset).await??;
            for (entry, data_offset) in frame.entries {
                match (entry.kind, entry.time == slices) {
                    (KIND_SLICE, true) => events.emit(RecoveryEvent::Slice(entry.data)),
                    (KIND_CHECKPOINT_END, true) if slices == checkpoint.slice_count => return Ok(()),
                    _ => return Err(Fault::Sequence.at(reader.file, data_offset).into()),
                }
                slices += 1;
            }
            offset = frame.end;
        }
    }
    Err(Fault::Manifest.at(FileName::ManifestA, 0u32).into())
}

/// Yields the entries after the checkpoint, and notes in `manifest` where each segment turned out to end.
pub(super) async fn log(
    io: &Io,
    events: &EventSink<RecoveryEvent>,
    manifest: &mut Manifest,
) -> Result<Replayed, JournalError> {
    let mut replay = Replay { events, state: Replayed::at_checkpoint(manifest), held: VecDeque::new() };
    let segments = manifest.log_from_start();
    let ends = if segments.is_empty() { Vec::new() } else { replay.follow(io, manifest, &segments).await? };
    for (segment, end) in segments.iter().zip(ends) {
        let listed = manifest.segments.iter_mut().find(|listed| listed.key == segment.key).expect("it came from there");
        listed.end = end;
        listed.file.written_bytes = listed.file.written_bytes.max(end);
    }
    Ok(replay.finish())
}

struct Replay<'a> {
    events: &'a EventSink<RecoveryEvent>,
    state: Replayed,
    /// The entries above the commit index, which a later frame may still supersede.
    held: VecDeque<(Entry, Position)>,
}

impl Replay<'_> {
    /// Follows the chain of frames to its end. Returns where it ended in each segment that it reached.
    async fn follow(
        &mut self,
        io: &Io,
        manifest: &Manifest,
        mut segments: &[ListedSegment],
    ) -> Result<Vec<u32>, JournalError> {
        let geometry = manifest.geometry;
        let open = |segment: &ListedSegment| Reader::new(io, segment.file.name(), geometry, geometry.segment_bytes);
        let (mut reader, mut offset) = (open(&segments[0]), manifest.start.offset);
        let mut ends = vec![offset];
        loop {
            let damage = match reader.frame(segments[0].key, offset).await? {
                Ok(frame) => {
                    let end = frame.end;
                    self.accept(frame, reader.file, offset)?;
                    if offset == 0 && ends.last() != Some(&0) {
                        ends.push(0);
                    }
                    offset = end;
                    *ends.last_mut().expect("never empty") = end;
                    continue;
                }
                Err(damage) => damage,
            };
            if let Some(next) = segments.get(1).filter(|_| offset > 0)
                && SegmentStart::read(io, geometry, next).await?.continues(self.state.end)
            {
                (segments, reader, offset) = (&segments[1..], open(next), 0);
                continue;
            }
            let frame = self.state.end.frame;
            let torn = log_end::classify(io, manifest, segments, (reader, offset), frame, damage).await?;
            (self.state.torn_tail, self.state.stranded) = (torn.location, torn.stranded);
            return Ok(ends);
        }
    }

    fn accept(&mut self, frame: IntactFrame, file: FileName, offset: u32) -> Result<(), Corruption> {
        let (state, header) = (&mut self.state, frame.header);
        if header.number != state.end.frame || state.previous_checksum.is_some_and(|sum| sum != header.previous) {
            return Err(Fault::Frame.at(file, frame_offset(offset)));
        }
        let (old, new) = (state.hard_state, header.hard_state);
        if !frame.entries.is_empty() || (new.term, new.vote) != (old.term, old.vote) {
            state.vouched_frame = state.vouched_frame.max(header.number);
        }
        for (entry, data_offset) in frame.entries {
            if entry.index <= old.commit || entry.index > state.last_index + 1 {
                return Err(Fault::Sequence.at(file, data_offset));
            }
            self.held.truncate((entry.index - old.commit - 1) as usize);
            state.last_index = entry.index;
            state.terms.append(entry.index, entry.term);
            self.held.push_back((entry, Position::new(header.key.id, data_offset)));
        }
        if header.last_index != state.last_index || new.commit > state.last_index {
            return Err(Fault::Sequence.at(file, frame_offset(offset)));
        }
        state.hard_state = HardState { commit: new.commit.max(old.commit), ..new };
        while let Some((entry, position)) = self.held.pop_front_if(|(entry, _)| entry.index <= new.commit) {
            self.events.emit(RecoveryEvent::Entry { entry, position });
        }
        state.log_bytes += u64::from(frame.end - offset);
        state.previous_checksum = Some(frame.checksum);
        state.end = LogPoint { segment: header.key.id, offset: frame.end, frame: header.number + 1 };
        Ok(())
    }

    fn finish(mut self) -> Replayed {
        for (entry, position) in self.held {
            self.events.emit(RecoveryEvent::Entry { entry, position });
        }
        // A power cut can fall between a term's first entries and its hard state. No vote of that term was durable
        // then.
        let last_term = self.state.terms.of(self.state.last_index);
        if last_term > self.state.hard_state.term {
            self.state.hard_state = HardState { term: last_term, vote: 0, ..self.state.hard_state };
        }
        self.state
    }
}
