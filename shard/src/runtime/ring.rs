//! The shard's own io_uring, for the journal's reads and writes.
//!
//! glommio's reactor submits only once its task waits, and arms and cancels timers on every pass. Here a write starts
//! the moment that it is decided, and its completion ends a plain sleep in epoll.
//!
//! A durable write is a write with an `fdatasync` linked to it. O_DSYNC would be one request, but the kernel syncs that
//! in a worker on the CPU that takes the drive's interrupt, where a thread that spins holds it up for milliseconds.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::rc::Rc;

use bytes::Bytes;
use io_uring::squeue::{Entry, Flags};
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, opcode};
use memmap2::MmapMut;
use slab::Slab;
use tickspool_journal::{BLOCK_BYTES, DiskReply};

use super::transfer_buffers::TransferBuffers;

const BLOCK: usize = BLOCK_BYTES as usize;
/// The most transfers that the kernel has at once, so neither of its queues can overflow. Others wait their turn.
const IN_FLIGHT_MAX: usize = 128;
/// A transfer has at most this many requests: a write and its sync.
const REQUESTS_PER_TRANSFER: usize = 2;
/// Marks the completion of a sync.
const SYNC: u64 = 1 << 63;

/// A read or a write of whole blocks.
pub(super) struct Transfer<File> {
    file: Rc<File>,
    offset: u64,
    length: usize,
    /// What a write starts with. The rest of it is zeros.
    parts: Vec<Bytes>,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Read,
    Write,
    DurableWrite,
}

impl<File> Transfer<File> {
    pub(super) fn read(file: Rc<File>, offset: u64, length: usize) -> Self {
        Self { file, offset, length, parts: Vec::new(), kind: Kind::Read }
    }

    pub(super) fn write(file: Rc<File>, offset: u64, parts: Vec<Bytes>) -> Self {
        let length = parts.iter().map(Bytes::len).sum::<usize>().next_multiple_of(BLOCK);
        Self { file, offset, length, parts, kind: Kind::DurableWrite }
    }

    pub(super) fn zeros(file: Rc<File>, offset: u64, length: usize) -> Self {
        Self { file, offset, length, parts: Vec::new(), kind: Kind::Write }
    }
}

/// Carries out transfers, and hands each result back with its `Tag`. Its descriptor is readable while one is ready.
pub(super) struct Ring<File, Tag> {
    ring: IoUring,
    started: Slab<Started<File, Tag>>,
    waiting: VecDeque<(Tag, Transfer<File>)>,
    buffers: TransferBuffers,
}

/// Keeps the file open and the buffer alive for as long as the kernel may use them.
struct Started<File, Tag> {
    tag: Tag,
    #[expect(dead_code, reason = "it is only kept open")]
    file: Rc<File>,
    buffer: MmapMut,
    length: usize,
    kind: Kind,
    /// The results of its read or write and of its sync, as far as they have come.
    count: Option<io::Result<usize>>,
    synced: Option<io::Result<usize>>,
}

impl<File, Tag> Started<File, Tag> {
    fn is_finished(&self) -> bool {
        self.count.is_some() && (self.synced.is_some() || self.kind != Kind::DurableWrite)
    }

    /// A failed or short write cancels its sync, so the write's result is the one to tell.
    fn take_reply(&mut self) -> io::Result<DiskReply> {
        let count = self.count.take().expect("the transfer is finished")?;
        if self.kind == Kind::Read {
            return Ok(DiskReply::Data(Bytes::copy_from_slice(&self.buffer[..count])));
        }
        if count < self.length {
            return Err(io::Error::other(format!("only {count} of {} bytes were written", self.length)));
        }
        self.synced.take().transpose().map(|_| DiskReply::Done)
    }
}

impl<File: AsRawFd, Tag> Ring<File, Tag> {
    pub(super) fn new() -> io::Result<Self> {
        let ring = IoUring::new((IN_FLIGHT_MAX * REQUESTS_PER_TRANSFER) as u32)?;
        Ok(Self { ring, started: Slab::new(), waiting: VecDeque::new(), buffers: TransferBuffers::default() })
    }

    /// Has the kernel's workers that sync run on `core`. It is the one core on which no client can be spinning.
    pub(super) fn keep_workers_on(&self, core: usize) {
        // SAFETY: `cpu_set_t` is an array of integers, for which zeros are valid.
        let mut cores = unsafe { std::mem::zeroed() };
        // SAFETY: `CPU_SET` is plain Rust, and checks its index.
        unsafe { libc::CPU_SET(core, &mut cores) };
        // Linux before 5.14 refuses, which costs only speed.
        let _ = self.ring.submitter().register_iowq_aff(&cores);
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
            self.prepare(tag, transfer)?;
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

    fn prepare(&mut self, tag: Tag, Transfer { file, offset, length, parts, kind }: Transfer<File>) -> io::Result<()> {
        let mut buffer = self.buffers.take(length, kind != Kind::Read)?;
        let (descriptor, bytes) = (Fd(file.as_raw_fd()), &mut buffer[..length]);
        let count = u32::try_from(length).expect("a transfer lies within a segment");
        let entry = if kind == Kind::Read {
            opcode::Read::new(descriptor, bytes.as_mut_ptr(), count).offset(offset).build()
        } else {
            join(&parts, bytes);
            opcode::Write::new(descriptor, bytes.as_ptr(), count).offset(offset).build()
        };
        let key = self.started.insert(Started { tag, file, buffer, length, kind, count: None, synced: None }) as u64;
        if kind == Kind::DurableWrite {
            let sync = opcode::Fsync::new(descriptor).flags(FsyncFlags::DATASYNC).build();
            self.enqueue(&[entry.flags(Flags::IO_LINK).user_data(key), sync.user_data(key | SYNC)]);
        } else {
            self.enqueue(&[entry.user_data(key)]);
        }
        Ok(())
    }

    /// `entries` may refer only to the file and the buffer of the started transfer whose key they carry.
    fn enqueue(&mut self, entries: &[Entry]) {
        // SAFETY: that transfer owns the file and the buffer, whose mapping does not move. It is neither touched nor
        // removed until the completions of all its entries have been taken, by `next_finished`.
        let pushed = unsafe { self.ring.submission().push_multiple(entries) };
        pushed.expect("the queue has places for each started transfer");
    }
}

impl<File, Tag> Ring<File, Tag> {
    /// A transfer that has finished. Follow the last with [`submit`](Self::submit), as others may go on then.
    pub(super) fn next_finished(&mut self) -> Option<(Tag, io::Result<DiskReply>)> {
        loop {
            let completion = self.ring.completion().next()?;
            let (key, result) = ((completion.user_data() & !SYNC) as usize, completion.result());
            let started = &mut self.started[key];
            let slot = if completion.user_data() & SYNC == 0 { &mut started.count } else { &mut started.synced };
            *slot = Some(usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)));
            if started.is_finished() {
                let reply = started.take_reply();
                let Started { tag, buffer, .. } = self.started.remove(key);
                self.buffers.give_back(buffer);
                return Some((tag, reply));
            }
        }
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
            while self.next_finished().is_some() {}
        }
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

    fn write(file: &Rc<File>, block: usize, text: Vec<u8>, is_durable: bool) -> Transfer<File> {
        let kind = if is_durable { Kind::DurableWrite } else { Kind::Write };
        Transfer { kind, ..Transfer::write(Rc::clone(file), (block * BLOCK) as u64, vec![text.into()]) }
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
        ring.push((), write(&file, 0, vec![1], true));
        ring.submit().unwrap();
        drop(ring);
        assert_eq!((Rc::strong_count(&file), file.metadata().unwrap().len()), (1, BLOCK as u64));
    }
}
