//! Writes what survives of a partition as a new journal: the messages, and then a checkpoint that indexes them.

use std::collections::BTreeSet;
use std::io;

use bytes::Bytes;
use tickspool_core::offline::Rebuild;
use tickspool_core::{Place, RECORD_VERSION};
use tickspool_journal::{
    CheckpointMeta, Entry, Event, HardState, Journal, MemberFile, OpenMode, Options, Position, Recovery, RecoveryEvent,
};

use crate::directory::make_folder;
use crate::error::{About, DirectoryError};
use crate::files::Files;
use crate::gather::Outline;
use tickspool_shard::runtime::random;

const UNWRITTEN_BYTES_MAX: u64 = 4 << 20;

/// `member` is the new directory's.
pub(crate) fn rewrite(
    from: &Files,
    outline: &Outline,
    mut rebuild: Rebuild,
    to: &Files,
    member: &MemberFile,
) -> Result<(), DirectoryError> {
    let mut writer = Writer::format(to, member, outline.term + 1, rebuild.time().0)?;
    let read = |place: Place, length| {
        let position = Position::from_bits(place.0).expect("a batch that was found has a place");
        from.read_around_faults(outline.segments[&position.segment()].0, position.offset().into(), length)
    };
    let unsteady = |cause| DirectoryError::Unsteady { directory: from.path().to_owned(), cause };
    let mut live = BTreeSet::new();
    // A checkpoint needs an entry to stand for, even if there is no message.
    writer.append(Bytes::new())?;
    while let Some(entry) = rebuild.next_entry(read).map_err(unsteady)? {
        let position = writer.append(entry.clone())?;
        rebuild.appended(&entry, Place(position.to_bits()));
        live.insert(position.segment());
    }

    let (store, index, term) = (rebuild.finish(), writer.journal.last_index(), writer.term);
    writer.journal.set_hard_state(HardState { term, vote: 0, commit: index });
    writer.journal.set_checkpoint_estimate(store.checkpoint_bytes());
    writer.run_until(|journal| journal.durable().mark >= journal.write_mark())?;
    writer.journal.begin_checkpoint(CheckpointMeta { index, term, ..CheckpointMeta::default() });
    let mut checkpoint = store.freeze();
    while let Some(slice) = checkpoint.next_slice() {
        writer.run_until(Journal::wants_slice)?;
        writer.journal.write_slice(slice);
    }
    writer.journal.publish(live);
    writer.run_until(|journal| journal.published_checkpoint().is_some())?;
    writer.journal.close();
    writer.run_until(|_| false)
}

/// Drives a journal on a clock that jumps to each deadline, since it shares the disk with nothing that is timed.
struct Writer<'a> {
    files: &'a Files,
    journal: Box<Journal>,
    now: u64,
    term: u64,
    time: u64,
}

impl<'a> Writer<'a> {
    fn format(files: &'a Files, member: &MemberFile, term: u64, time: u64) -> Result<Self, DirectoryError> {
        make_folder(files.path()).about(files.path())?;
        // The budget is the broker's to enforce. This journal holds no garbage, so it takes no more than it must.
        let options =
            Options::new(member, files.partition.0.into(), u64::MAX, random().map_err(DirectoryError::Random)? as u64);
        let mut recovery = Recovery::new(options, OpenMode::New);
        match files.next_event(&mut recovery) {
            RecoveryEvent::Ready { journal, .. } => Ok(Self { files, journal, now: 0, term, time }),
            RecoveryEvent::Failed(error) => Err(files.error(error)),
            other => unreachable!("an empty folder yielded {other:?}"),
        }
    }

    fn append(&mut self, data: Bytes) -> Result<Position, DirectoryError> {
        let length = data.len() as u64;
        self.run_until(|journal| journal.room() > length && journal.unwritten_bytes() < UNWRITTEN_BYTES_MAX)?;
        let (index, term, time) = (self.journal.last_index() + 1, self.term, self.time);
        Ok(self.journal.append(&Entry { index, term, kind: 0, version: RECORD_VERSION, time, data }))
    }

    /// Carries out requests until `is_done`, or until the journal has closed.
    fn run_until(&mut self, is_done: impl Fn(&Journal) -> bool) -> Result<(), DirectoryError> {
        let no_space = || Err(io::Error::from_raw_os_error(libc::ENOSPC)).about(self.files.path());
        while !is_done(&self.journal) {
            let request = self.journal.poll_request(self.now);
            let is_waiting = request.is_none();
            if let Some(request) = request {
                self.journal.handle_completion(request.id, self.files.carry_out(request.op));
            }
            while let Some(event) = self.journal.poll_event() {
                match event {
                    Event::Closed => return Ok(()),
                    Event::Failed(error) => return Err(self.files.error(error)),
                    Event::DiskFull(_) | Event::CheckpointFailed { .. } => return no_space(),
                    _ => {}
                }
            }
            if is_waiting && !is_done(&self.journal) {
                // With nothing to wait for, the journal has all the files that a manifest can list.
                let Some(deadline) = self.journal.deadline() else { return no_space() };
                self.now = self.now.max(deadline);
            }
        }
        Ok(())
    }
}
