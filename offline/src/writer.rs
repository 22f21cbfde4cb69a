//! Writes a partition's new journal for a salvage or a restore: its messages, and then a checkpoint that indexes them.

use std::collections::BTreeSet;
use std::io;

use bytes::Bytes;
use tickspool_core::{Place, RECORD_VERSION, Store};
use tickspool_journal::{
    CheckpointMeta, Entry, Event, HardState, Journal, MemberFile, OpenMode, Options, Recovery, RecoveryEvent, SegmentId,
};

use crate::directory::random;
use crate::durable::make_folder;
use crate::error::{About, DirectoryError};
use crate::files::Files;

const UNWRITTEN_BYTES_MAX: u64 = 4 << 20;

/// Its clock jumps to each of the journal's deadlines, since no client is waiting for the same disk.
pub(crate) struct JournalWriter {
    files: Files,
    journal: Box<Journal>,
    /// The segments that hold messages.
    live: BTreeSet<SegmentId>,
    now: u64,
    term: u64,
    time: u64,
}

impl JournalWriter {
    /// Makes an empty journal, whose entries will have this term and time.
    pub(crate) fn new(files: Files, member: &MemberFile, term: u64, time: u64) -> Result<Self, DirectoryError> {
        make_folder(files.path()).about(files.path())?;
        // The budget is the broker's to enforce. This journal holds no garbage, so it takes no more than it must.
        let options = Options::new(member, files.partition.0.into(), u64::MAX, random()? as u64);
        let mut writer = match files.next_event(&mut Recovery::new(options, OpenMode::New)) {
            RecoveryEvent::Ready { journal, .. } => Self { files, journal, live: BTreeSet::new(), now: 0, term, time },
            RecoveryEvent::Failed(error) => return Err(files.error(error)),
            other => unreachable!("an empty folder yielded {other:?}"),
        };
        // A checkpoint needs an entry to stand for, even if there is no message.
        writer.append(Bytes::new())?;
        Ok(writer)
    }

    /// Appends an entry of batches, and returns where its bytes begin.
    pub(crate) fn append(&mut self, data: Bytes) -> Result<Place, DirectoryError> {
        let length = data.len() as u64;
        self.run_until(|journal| journal.room() > length && journal.unwritten_bytes() < UNWRITTEN_BYTES_MAX)?;
        let (index, term, time) = (self.journal.last_index() + 1, self.term, self.time);
        let position = self.journal.append(&Entry { index, term, kind: 0, version: RECORD_VERSION, time, data });
        self.live.extend((length > 0).then_some(position.segment()));
        Ok(Place(position.to_bits()))
    }

    /// Writes out the entries that are still in memory.
    pub(crate) fn flush(&mut self) -> Result<(), DirectoryError> {
        self.run_until(|journal| journal.durable().mark >= journal.write_mark())
    }

    /// Writes the checkpoint of a store that indexes the entries, and closes the journal.
    pub(crate) fn finish(mut self, store: &Store) -> Result<(), DirectoryError> {
        let (index, term) = (self.journal.last_index(), self.term);
        self.journal.set_hard_state(HardState { term, vote: 0, commit: index });
        self.journal.set_checkpoint_estimate(store.checkpoint_bytes());
        self.flush()?;
        self.journal.begin_checkpoint(CheckpointMeta { index, term, ..CheckpointMeta::default() });
        let mut checkpoint = store.freeze();
        while let Some(slice) = checkpoint.next_slice() {
            self.run_until(Journal::wants_slice)?;
            self.journal.write_slice(slice);
        }
        self.journal.publish(std::mem::take(&mut self.live));
        self.run_until(|journal| journal.published_checkpoint().is_some())?;
        self.journal.close();
        self.run_until(|_| false)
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
                // A journal that has no room and no deadline has as many files as a manifest can list.
                let Some(deadline) = self.journal.deadline() else { return no_space() };
                self.now = self.now.max(deadline);
            }
        }
        Ok(())
    }
}
