//! Writes, recovers and scans a journal on a fake disk.

use arbitrary::Arbitrary;
use bytes::Bytes;
use tickspool_journal::{
    CheckpointMeta, Entry, FakeDisk, HardState, Journal, JournalError, MemberFile, OpenMode, Options, Recovery,
    RecoveryEvent, Scan, ScanEvent,
};

const SEGMENT_BYTES: u32 = 64 << 10;
const MEMBER: MemberFile = MemberFile {
    cluster_id: 1,
    member_id: 1,
    incarnation: 2,
    partition_count: 1,
    segment_bytes: SEGMENT_BYTES,
    formatted: true,
};
const SECOND: u64 = 1_000_000_000;

#[derive(Arbitrary, Debug)]
pub enum Step {
    /// An entry that shares its frame with the next. Its length is squared, so that most are short.
    Append {
        length: u8,
    },
    Write {
        length: u8,
    },
    /// A new leader replaces the last entry, unless that is committed.
    Supersede,
    Commit,
    Cold,
    Checkpoint {
        slices: u8,
    },
}

/// What a recovery should yield.
#[derive(Default)]
pub struct Log {
    pub slices: Vec<Bytes>,
    pub entries: Vec<Entry>,
    /// Also those that were superseded, or are behind the checkpoint.
    pub ever: Vec<Entry>,
}

pub struct Writer {
    pub log: Log,
    disk: FakeDisk,
    journal: Journal,
    state: HardState,
    now: u64,
}

impl Writer {
    pub fn open(mut disk: FakeDisk, mode: OpenMode) -> Result<Self, JournalError> {
        let options = Options::new(&MEMBER, 0, 32 * u64::from(SEGMENT_BYTES), 7);
        let (mut recovery, mut log, mut has_written) = (Recovery::new(options, mode), Log::default(), false);
        loop {
            while let Some(request) = recovery.poll_request() {
                has_written |= matches!(request.op, tickspool_journal::DiskOp::Write { .. });
                disk.submit(request);
            }
            let (id, result) = disk.complete_any().expect("a recovery that has not ended has a request in flight");
            recovery.handle_completion(id, result);
            while let Some(event) = recovery.poll_event() {
                match event {
                    RecoveryEvent::Checkpoint(_) => {}
                    RecoveryEvent::Slice(slice) => log.slices.push(slice),
                    RecoveryEvent::Entry { entry, .. } => log.entries.push(entry),
                    RecoveryEvent::Ready { journal, hard_state: state, .. } => {
                        return Ok(Self { log, disk, journal: *journal, state, now: SECOND });
                    }
                    RecoveryEvent::Failed(error) => {
                        assert!(!has_written, "a journal was written to, and then refused: {error}");
                        return Err(error);
                    }
                }
            }
        }
    }

    pub fn take(&mut self, step: &Step) {
        let last = self.journal.last_index();
        match *step {
            Step::Append { length } => self.append(last + 1, length),
            Step::Write { length } => {
                self.append(last + 1, length);
                self.settle();
            }
            Step::Supersede if last > self.state.commit => {
                self.state.term += 1;
                self.log.entries.pop();
                self.append(last, 3);
            }
            Step::Supersede => {}
            Step::Commit => self.commit(),
            Step::Cold => drop(self.journal.append_cold(Bytes::from_static(b"moved"))),
            Step::Checkpoint { slices } if last > 0 => {
                self.commit();
                let meta = CheckpointMeta {
                    index: last,
                    term: self.state.term,
                    membership: "voters".into(),
                    checksums: "terms".into(),
                };
                self.journal.begin_checkpoint(meta);
                self.log.slices = (0..slices % 4).map(|slice| vec![slice; 30_000].into()).collect();
                self.log.slices.iter().for_each(|slice| self.journal.write_slice(slice.clone()));
                self.journal.publish(Vec::from_iter(self.journal.segments().map(|segment| segment.id)));
                self.settle();
                assert_eq!(self.journal.published_checkpoint().map(|meta| meta.index), Some(last));
                self.log.entries.clear();
            }
            Step::Checkpoint { .. } => {}
        }
    }

    pub fn close(mut self) -> (FakeDisk, Log) {
        self.settle();
        self.journal.close();
        self.settle();
        (self.disk, self.log)
    }

    fn append(&mut self, index: u64, length: u8) {
        let data = vec![length; usize::from(length).pow(2).min(self.journal.entry_bytes_max())].into();
        let entry = Entry { index, term: self.state.term, kind: 1, version: 1, time: self.now, data };
        self.journal.append(&entry);
        self.journal.set_hard_state(self.state);
        self.journal.write_by(self.now);
        self.log.ever.push(entry.clone());
        self.log.entries.push(entry);
    }

    fn commit(&mut self) {
        self.state.commit = self.journal.last_index();
        self.journal.set_hard_state(self.state);
    }

    /// Runs until the journal has nothing to do for a second.
    fn settle(&mut self) {
        loop {
            while let Some(request) = self.journal.poll_request(self.now) {
                self.disk.submit(request);
            }
            while self.journal.poll_event().is_some() {}
            match (self.disk.complete_any(), self.journal.deadline()) {
                (Some((id, result)), _) => self.journal.handle_completion(id, result),
                (None, Some(deadline)) if deadline < self.now + SECOND => self.now = deadline.max(self.now + 1),
                (None, _) => return assert!(self.journal.failure().is_none()),
            }
        }
    }
}

/// The entries that a salvage finds.
pub fn scan(disk: &mut FakeDisk) -> Vec<Entry> {
    let mut scan = Scan::salvage(&MEMBER, 0);
    loop {
        while let Some(request) = scan.poll_request() {
            disk.submit(request);
        }
        let Some((id, result)) = disk.complete_any() else { break };
        scan.handle_completion(id, result);
    }
    let events = Vec::from_iter(std::iter::from_fn(|| scan.poll_event()));
    assert!(matches!(events.last(), Some(ScanEvent::Finished { .. } | ScanEvent::Failed(_))));
    let entry = |event| if let ScanEvent::Entry { entry, .. } = event { Some(entry) } else { None };
    events.into_iter().filter_map(entry).collect()
}
