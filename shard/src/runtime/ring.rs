//! The shard's own io_uring, for the journal's reads and writes.
//!
//! glommio's reactor submits only once its task waits, and arms and cancels timers on every pass. Here a write starts
//! the moment that it is decided, and its completion ends a plain sleep in epoll.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::rc::Rc;

use bytes::Bytes;
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, opcode};
use slab::Slab;
use tickspool_journal::{BLOCK_BYTES, DiskReply};

const BLOCK: usize = BLOCK_BYTES as usize;
/// The most transfers that the kernel has at once, so neither of its queues can overflow. Others wait their turn.
const IN_FLIGHT_MAX: usize = 128;
/// The most memory that is kept in buffers between transfers.
const SPARE_BYTES_MAX: usize = 8 << 20;

/// A read or a write of whole blocks.
pub(super) struct Transfer<File> {
    file: Rc<File>,
    offset: u64,
    length: usize,
    /// What a write starts with. The rest of it is zeros.
    parts: Vec<Bytes>,
    step: Step,
}

#[derive(Clone, Copy)]
enum Step {
    Read,
    Write { then_sync: bool },
    Sync,
}

impl<File> Transfer<File> {
    pub(super) fn read(file: Rc<File>, offset: u64, length: usize) -> Self {
        Self { file, offset, length, parts: Vec::new(), step: Step::Read }
    }

    pub(super) fn write(file: Rc<File>, offset: u64, parts: Vec<Bytes>, then_sync: bool) -> Self {
        let length = parts.iter().map(Bytes::len).sum::<usize>().next_multiple_of(BLOCK);
        Self { file, offset, length, parts, step: Step::Write { then_sync } }
    }

    pub(super) fn zeros(file: Rc<File>, offset: u64, length: usize) -> Self {
        Self { file, offset, length, parts: Vec::new(), step: Step::Write { then_sync: false } }
    }
}

/// Carries out transfers, and hands each result back with its `Tag`. Its descriptor is readable while one is ready.
pub(super) struct Ring<File, Tag> {
    ring: IoUring,
    started: Slab<Started<File, Tag>>,
    waiting: VecDeque<(Tag, Transfer<File>)>,
    spares: Vec<Buffer>,
    spare_bytes: usize,
}

/// Keeps the file open and the buffer alive for as long as the kernel may use them.
struct Started<File, Tag> {
    tag: Tag,
    file: Rc<File>,
    buffer: Buffer,
    length: usize,
    step: Step,
}

impl<File: AsRawFd, Tag> Ring<File, Tag> {
    pub(super) fn new() -> io::Result<Self> {
        let ring = IoUring::new(IN_FLIGHT_MAX as u32)?;
        Ok(Self { ring, started: Slab::new(), waiting: VecDeque::new(), spares: Vec::new(), spare_bytes: 0 })
    }

    /// Whether the kernel has a transfer.
    pub(super) fn is_busy(&self) -> bool {
        !self.started.is_empty()
    }

    /// Queues a transfer for the next [`submit`](Self::submit).
    pub(super) fn push(&mut self, tag: Tag, transfer: Transfer<File>) {
        self.waiting.push_back((tag, transfer));
    }

    /// Starts what is queued. It makes no system call if there is nothing.
    pub(super) fn submit(&mut self) -> io::Result<()> {
        while let Some((tag, transfer)) = self.waiting.pop_front_if(|_| self.started.len() < IN_FLIGHT_MAX) {
            self.prepare(tag, transfer);
        }
        while !self.ring.submission().is_empty() {
            match self.ring.submit() {
                // `WouldBlock` is the kernel being short of memory for a moment.
                Err(error) if !matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock) => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A transfer that has finished. Follow the last with [`submit`](Self::submit), as others may go on then.
    pub(super) fn next_finished(&mut self) -> Option<(Tag, io::Result<DiskReply>)> {
        loop {
            let completion = self.ring.completion().next()?;
            let key = completion.user_data() as usize;
            let count = usize::try_from(completion.result());
            let started = &mut self.started[key];
            let result = match (started.step, count) {
                (_, Err(_)) => Err(io::Error::from_raw_os_error(-completion.result())),
                (Step::Read, Ok(count)) => Ok(DiskReply::Data(Bytes::copy_from_slice(started.buffer.front(count)))),
                (Step::Write { .. }, Ok(count)) if count < started.length => {
                    Err(io::Error::other(format!("only {count} of {} bytes were written", started.length)))
                }
                (Step::Write { then_sync: true }, _) => {
                    started.step = Step::Sync;
                    let sync = opcode::Fsync::new(Fd(started.file.as_raw_fd())).flags(FsyncFlags::DATASYNC);
                    self.enqueue(key, sync.build());
                    continue;
                }
                (Step::Write { .. } | Step::Sync, _) => Ok(DiskReply::Done),
            };
            let Started { tag, buffer, .. } = self.started.remove(key);
            if self.spare_bytes + buffer.capacity() <= SPARE_BYTES_MAX {
                self.spare_bytes += buffer.capacity();
                self.spares.push(buffer);
            }
            return Some((tag, result));
        }
    }

    fn prepare(&mut self, tag: Tag, Transfer { file, offset, length, parts, step }: Transfer<File>) {
        let spare = self.spares.pop().inspect(|spare| self.spare_bytes -= spare.capacity());
        let mut buffer = spare.filter(|spare| spare.capacity() >= length).unwrap_or_else(|| Buffer::new(length));
        let (descriptor, bytes) = (Fd(file.as_raw_fd()), buffer.front(length));
        let count = u32::try_from(length).expect("a transfer lies within a segment");
        let entry = if let Step::Read = step {
            opcode::Read::new(descriptor, bytes.as_mut_ptr(), count).offset(offset).build()
        } else {
            join(&parts, bytes);
            opcode::Write::new(descriptor, bytes.as_ptr(), count).offset(offset).build()
        };
        let key = self.started.insert(Started { tag, file, buffer, length, step });
        self.enqueue(key, entry);
    }

    /// `entry` may refer only to the file and the buffer of `self.started[key]`.
    fn enqueue(&mut self, key: usize, entry: io_uring::squeue::Entry) {
        // SAFETY: `started[key]` owns the file and the buffer, whose bytes are on the heap and do not move. It is
        // neither touched nor removed until this entry's completion has been taken, here or in `drop`.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(key as u64)) };
        pushed.expect("the queue has a place for each started transfer");
    }
}

impl<File, Tag> AsFd for Ring<File, Tag> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `IoUring` owns the descriptor and closes it only when dropped, which this borrow of it prevents.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl<File, Tag> Drop for Ring<File, Tag> {
    /// Waits for the kernel to finish with the buffers, and leaks them if that fails.
    fn drop(&mut self) {
        while !self.started.is_empty() {
            if self.ring.submit_and_wait(1).is_err_and(|error| error.kind() != io::ErrorKind::Interrupted) {
                return std::mem::forget(std::mem::take(&mut self.started));
            }
            for completion in self.ring.completion() {
                self.started.remove(completion.user_data() as usize);
            }
        }
    }
}

/// Memory that starts on a block boundary, as O_DIRECT needs.
struct Buffer(Vec<u8>);

impl Buffer {
    /// The size is rounded up, so that slowly growing transfers seldom need a new one.
    fn new(length: usize) -> Self {
        Self(vec![0; length.next_power_of_two() + BLOCK])
    }

    fn capacity(&self) -> usize {
        self.0.len() - BLOCK
    }

    fn front(&mut self, length: usize) -> &mut [u8] {
        let start = self.0.as_ptr().addr().wrapping_neg() % BLOCK;
        &mut self.0[start..][..length]
    }
}

fn join(parts: &[Bytes], mut rest: &mut [u8]) {
    for part in parts {
        let filled;
        (filled, rest) = rest.split_at_mut(part.len());
        filled.copy_from_slice(part);
    }
    rest.fill(0);
}

#[cfg(test)]
#[expect(clippy::disallowed_types, reason = "the ring is tested on real files")]
mod tests {
    use std::fs::File;

    use super::*;

    fn scratch_file() -> Rc<File> {
        Rc::new(tempfile::tempfile().unwrap())
    }

    fn write(file: &Rc<File>, block: usize, text: Vec<u8>, then_sync: bool) -> Transfer<File> {
        Transfer::write(Rc::clone(file), (block * BLOCK) as u64, vec![text.into()], then_sync)
    }

    fn carry_out(ring: &mut Ring<File, ()>, transfers: Vec<Transfer<File>>) -> Vec<io::Result<DiskReply>> {
        let (count, mut results) = (transfers.len(), Vec::new());
        transfers.into_iter().for_each(|transfer| ring.push((), transfer));
        while results.len() < count {
            ring.submit().unwrap();
            results.extend(ring.next_finished().map(|((), result)| result));
        }
        results
    }

    #[test]
    fn more_writes_than_the_ring_holds_all_land_with_nothing_left_of_earlier_ones() {
        let (mut ring, file, blocks) = (Ring::new().unwrap(), scratch_file(), 3 * IN_FLIGHT_MAX);
        let text = |block: usize| vec![block as u8 | 1; BLOCK - block];
        let writes = (0..blocks).map(|block| write(&file, block, text(block), block % 100 == 0)).collect();
        assert!(carry_out(&mut ring, writes).iter().all(Result::is_ok));

        let past_the_end = Transfer::read(file, 0, (blocks + 1) * BLOCK);
        let [Ok(DiskReply::Data(data))] = &carry_out(&mut ring, vec![past_the_end])[..] else { panic!("no data") };
        assert!(*data == Vec::from_iter((0..blocks).flat_map(|block| [text(block), vec![0; block]].concat())));
    }

    #[test]
    fn a_failed_write_reports_the_systems_error() {
        let named = tempfile::NamedTempFile::new().unwrap();
        let read_only = Rc::new(File::open(named.path()).unwrap());
        let results = carry_out(&mut Ring::new().unwrap(), vec![write(&read_only, 0, vec![1], true)]);
        assert_eq!(results[0].as_ref().unwrap_err().raw_os_error(), Some(libc::EBADF));
    }

    #[test]
    fn dropping_the_ring_waits_for_what_has_started() {
        let (mut ring, file) = (Ring::new().unwrap(), scratch_file());
        ring.push((), write(&file, 0, vec![1], false));
        ring.submit().unwrap();
        drop(ring);
        assert_eq!((Rc::strong_count(&file), file.metadata().unwrap().len()), (1, BLOCK as u64));
    }
}
