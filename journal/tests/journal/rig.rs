//! A journal joined to a fake disk and a fake clock, so that a test reads as a short story.

use bytes::Bytes;
use tickspool_journal::*;

pub(crate) const BLOCK: u64 = BLOCK_BYTES as u64;
pub(crate) const SEGMENT: u64 = 128 << 10;
pub(crate) const MILLISECOND: u64 = 1_000_000;
pub(crate) const SECOND: u64 = 1000 * MILLISECOND;

pub(crate) fn member(segment_bytes: u64) -> MemberFile {
    MemberFile {
        cluster_id: 0x11,
        member_id: 0x22,
        incarnation: 0x33,
        partition_count: 4,
        segment_bytes: segment_bytes as u32,
        formatted: true,
    }
}

pub(crate) fn options() -> Options {
    Options::new(&member(SEGMENT), 3, 24 * SEGMENT, 7)
}

/// Bytes that differ for each `tag`.
pub(crate) fn data(tag: u64, length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(tag).fill(&mut bytes);
    bytes.into()
}

pub(crate) fn entry(index: u64, term: u64, length: usize) -> Entry {
    Entry { index, term, kind: 5, version: 1, time: 1000 + index, data: data(index << 16 | term, length) }
}

pub(crate) fn meta(index: u64) -> CheckpointMeta {
    CheckpointMeta { index, term: 1, membership: Bytes::from_static(b"voters"), ..CheckpointMeta::default() }
}

/// What a recovery yielded.
#[derive(Debug, Default)]
pub(crate) struct Found {
    pub(crate) checkpoint: Option<CheckpointMeta>,
    pub(crate) slices: Vec<Bytes>,
    pub(crate) entries: Vec<(Entry, Position)>,
    pub(crate) hard_state: HardState,
    pub(crate) torn_tail: Option<Location>,
    pub(crate) requests: Vec<DiskOp>,
}

impl Found {
    pub(crate) fn indexes(&self) -> Vec<u64> {
        self.entries.iter().map(|(entry, _)| entry.index).collect()
    }
}

/// Runs a recovery for at most `steps` completions. `None` if it has not ended by then.
pub(crate) fn recover_within(
    disk: &mut FakeDisk,
    options: &Options,
    mode: OpenMode,
    steps: usize,
) -> Option<Result<(Journal, Found), JournalError>> {
    let (mut recovery, mut found) = (Recovery::new(options.clone(), mode), Found::default());
    for _ in 0..steps {
        while let Some(request) = recovery.poll_request() {
            found.requests.push(request.op.clone());
            disk.submit(request);
        }
        let (id, result) = disk.complete_any().expect("a recovery that has not ended has a request in flight");
        recovery.handle_completion(id, result);
        while let Some(event) = recovery.poll_event() {
            match event {
                RecoveryEvent::Checkpoint(meta) => found.checkpoint = Some(meta),
                RecoveryEvent::Slice(slice) => found.slices.push(slice),
                RecoveryEvent::Entry { entry, position } => found.entries.push((entry, position)),
                RecoveryEvent::Ready { journal, hard_state, torn_tail } => {
                    assert!(disk.in_flight().is_empty());
                    return Some(Ok((*journal, Found { hard_state, torn_tail, ..found })));
                }
                RecoveryEvent::Failed(error) => return Some(Err(error)),
            }
        }
    }
    while let Some(request) = recovery.poll_request() {
        disk.submit(request);
    }
    None
}

pub(crate) fn recover(
    disk: &mut FakeDisk,
    options: &Options,
    mode: OpenMode,
) -> Result<(Journal, Found), JournalError> {
    recover_within(disk, options, mode, usize::MAX).expect("it ends")
}

pub(crate) fn run_scan(disk: &mut FakeDisk, mut scan: Scan) -> Vec<ScanEvent> {
    loop {
        while let Some(request) = scan.poll_request() {
            assert!(matches!(request.op, DiskOp::List | DiskOp::Read { .. }));
            disk.submit(request);
        }
        let Some((id, result)) = disk.complete_any() else { return std::iter::from_fn(|| scan.poll_event()).collect() };
        scan.handle_completion(id, result);
    }
}

/// Every file with all of its bytes.
pub(crate) fn image(disk: &FakeDisk) -> Vec<(FileName, Bytes)> {
    disk.files().into_iter().map(|(file, size)| (file, disk.contents(file, 0..size))).collect()
}

pub(crate) struct Rig {
    pub(crate) disk: FakeDisk,
    pub(crate) journal: Journal,
    pub(crate) options: Options,
    pub(crate) now: u64,
    pub(crate) events: Vec<Event>,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(FakeDisk::new(1), options())
    }

    pub(crate) fn with_overlapping_writes() -> Self {
        let mut options = options();
        options.overlap_writes = true;
        Self::with(FakeDisk::new(1), options)
    }

    pub(crate) fn with(mut disk: FakeDisk, options: Options) -> Self {
        let (journal, _) = recover(&mut disk, &options, OpenMode::New).unwrap();
        Self { disk, journal, options, now: SECOND, events: Vec::new() }
    }

    /// Starts what the journal asks for, and completes nothing.
    pub(crate) fn submit(&mut self) {
        while let Some(request) = self.journal.poll_request(self.now) {
            self.disk.submit(request);
        }
        assert!(self.journal.deadline().is_none_or(|deadline| deadline > self.now), "the owner would spin");
        self.events.extend(std::iter::from_fn(|| self.journal.poll_event()));
    }

    /// Completes one request, unless `held` is true of all that are in flight.
    pub(crate) fn step_unless(&mut self, held: impl Fn(&DiskOp) -> bool) -> bool {
        self.submit();
        let Some(id) = self.disk.in_flight().iter().find(|it| !held(&it.op)).map(|it| it.id) else { return false };
        self.journal.handle_completion(id, self.disk.complete(id));
        true
    }

    /// Runs until nothing more happens without time passing.
    pub(crate) fn settle(&mut self) {
        while self.step_unless(|_| false) {}
    }

    /// Lets time pass, waking the journal only when it asks.
    pub(crate) fn wait_holding(&mut self, duration: u64, held: impl Fn(&DiskOp) -> bool) {
        let end = self.now + duration;
        loop {
            while self.step_unless(&held) {}
            match self.journal.deadline() {
                Some(deadline) if deadline <= end => self.now = deadline,
                _ => break self.now = end,
            }
        }
    }

    pub(crate) fn wait(&mut self, duration: u64) {
        self.wait_holding(duration, |_| false);
    }

    /// Appends the next entry, in term 1.
    pub(crate) fn append(&mut self, length: usize) -> Position {
        let index = self.journal.last_index() + 1;
        let position = self.journal.append(&entry(index, 1, length));
        self.journal.set_hard_state(HardState { term: 1, vote: 1, commit: index });
        self.journal.write_by(self.now);
        position
    }

    /// Appends the next entry in a frame of its own, and makes it durable. Returns where that frame starts.
    pub(crate) fn write(&mut self, length: usize) -> Location {
        let position = self.append(length);
        self.settle();
        assert_eq!(self.journal.durable().index, self.journal.last_index());
        let data = self.journal.locate(position).unwrap();
        Location { offset: data.offset - data.offset % BLOCK, ..data }
    }

    pub(crate) fn begin_checkpoint(&mut self, slices: &[Bytes]) {
        self.journal.begin_checkpoint(meta(self.journal.last_index()));
        slices.iter().for_each(|slice| self.journal.write_slice(slice.clone()));
    }

    pub(crate) fn checkpoint(&mut self, slices: &[Bytes], live: impl IntoIterator<Item = SegmentId>) {
        self.begin_checkpoint(slices);
        self.journal.publish(live);
        self.wait(50 * MILLISECOND);
        assert!(self.take(&Event::CheckpointPublished { index: self.journal.last_index() }));
    }

    pub(crate) fn read(&mut self, position: Position, length: usize) -> Bytes {
        self.journal.read(position, length, 9).unwrap();
        self.settle();
        match self.events.pop() {
            Some(Event::Read { token: 9, data }) => data,
            other => panic!("{other:?}"),
        }
    }

    /// Whether the event has come since this was last asked.
    pub(crate) fn take(&mut self, event: &Event) -> bool {
        self.events.extract_if(.., |other| other == event).count() > 0
    }

    pub(crate) fn try_restart(&mut self) -> Result<Found, JournalError> {
        self.disk.kill();
        let (journal, found) = recover(&mut self.disk, &self.options, OpenMode::Existing)?;
        self.journal = journal;
        self.events.clear();
        Ok(found)
    }

    pub(crate) fn restart(&mut self) -> Found {
        self.try_restart().unwrap()
    }

    /// Restarts, expects corruption, and checks that the directory was left untouched.
    pub(crate) fn corruption(&mut self) -> (FileName, u64, Fault) {
        let before = image(&self.disk);
        let Err(JournalError::Corrupt(Corruption { location, fault })) = self.try_restart() else {
            panic!("the damage went unnoticed")
        };
        assert!(before == image(&self.disk));
        (location.file, location.offset, fault)
    }

    /// Runs `work`, then puts back the manifests, as if the process had died just before it updated them.
    pub(crate) fn without_manifest_update<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let old = self.disk.contents(FileName::ManifestA, 0..BLOCK);
        let result = work(self);
        self.disk.overwrite(FileName::ManifestA, 0, &old);
        self.disk.overwrite(FileName::ManifestB, 0, &old);
        result
    }

    pub(crate) fn zero(&mut self, at: Location, skip: u64, length: u64) {
        self.disk.overwrite(at.file, at.offset + skip, &vec![0; length as usize]);
    }
}

pub(crate) fn is_manifest(op: &DiskOp) -> bool {
    matches!(op.file(), Some(FileName::ManifestA | FileName::ManifestB))
}
