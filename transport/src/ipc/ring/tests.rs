//! Checks the ring's orderings with `loom`, which runs each test under every interleaving that matters. It reports a
//! byte that is read without being ordered after its write, and a sleeper that is never woken.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic;
use loom::thread;

use super::*;

#[derive(Clone)]
struct Modelled<const CAPACITY: usize>(Arc<([atomic::AtomicU64; 4], [UnsafeCell<u8>; CAPACITY])>);

impl<const CAPACITY: usize> Modelled<CAPACITY> {
    fn new() -> Self {
        Self(Arc::new((
            std::array::from_fn(|_| atomic::AtomicU64::new(0)),
            std::array::from_fn(|_| UnsafeCell::new(0)),
        )))
    }
}

impl<const CAPACITY: usize> Memory for Modelled<CAPACITY> {
    const CAPACITY: usize = CAPACITY;

    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.0.0[word as usize].load(order)
    }

    /// loom orders a word's plain stores more loosely than the memory model does against another thread's swap.
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.0.0[word as usize].swap(value, order);
    }

    fn swap(&self, word: Word, value: u64) -> u64 {
        self.0.0[word as usize].swap(value, Relaxed)
    }

    fn fence(&self) {
        atomic::fence(Ordering::SeqCst);
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) {
        for (cell, &byte) in self.0.1[offset..offset + bytes.len()].iter().zip(bytes) {
            // SAFETY: loom runs one thread at a time, and panics here if another could be using the cell.
            cell.with_mut(|place| unsafe { *place = byte });
        }
    }

    fn copy_out(&self, offset: usize, into: &mut [MaybeUninit<u8>]) {
        for (cell, byte) in self.0.1[offset..offset + into.len()].iter().zip(into) {
            // SAFETY: as above.
            byte.write(cell.with(|place| unsafe { *place }));
        }
    }
}

/// The socket's part: a wake-up is kept until it is taken, and orders nothing that the ring may rely on.
#[derive(Clone, Default)]
struct Wakeups(Arc<loom::sync::Notify>);

fn read<M: Memory>(reader: &Reader<M>, limit: usize, received: &mut Vec<u8>) -> Moved {
    let mut bytes = vec![MaybeUninit::uninit(); reader.available().unwrap().min(limit)];
    reader.peek(&mut bytes);
    // SAFETY: `peek` has initialised them all.
    received.extend(bytes.iter().map(|byte| unsafe { byte.assume_init() }));
    reader.consume(bytes.len())
}

/// Each side sleeps whenever it can do nothing.
fn pass<const CAPACITY: usize>(length: u8, read_limit: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let (memory, sent) = (Modelled::<CAPACITY>::new(), Vec::from_iter(1..=length));
        let (for_reader, for_writer) = (Wakeups::default(), Wakeups::default());
        let writing = thread::spawn({
            let (writer, mut rest) = (Writer::new(memory.clone()), sent.clone());
            let (for_reader, for_writer) = (for_reader.clone(), for_writer.clone());
            move || {
                while !rest.is_empty() {
                    let moved = writer.write(&[IoSlice::new(&rest[..1]), IoSlice::new(&rest[1..])]).unwrap();
                    rest.drain(..moved.bytes);
                    if moved.must_wake {
                        for_reader.0.notify();
                    }
                    if moved.bytes == 0 && !writer.ask_for_room() {
                        for_writer.0.wait();
                    }
                }
            }
        });
        let (reader, mut received) = (Reader::new(memory), Vec::new());
        while received.len() < sent.len() {
            if !reader.has_input() && !reader.ask_for_input() {
                for_reader.0.wait();
            } else if read(&reader, read_limit, &mut received).must_wake {
                for_writer.0.notify();
            }
        }
        writing.join().unwrap();
        assert_eq!(received, sent);
    });
}

#[test]
fn bytes_pass_in_order_and_no_sleeper_is_forgotten() {
    pass::<2>(5, 2);
}

#[test]
fn writes_and_reads_that_wrap_round_the_end_do_too() {
    pass::<3>(5, 2);
}

#[test]
fn room_that_is_given_back_late_still_reaches_the_writer() {
    pass::<16>(17, 15);
}

#[test]
fn a_position_out_of_reach_is_an_error() {
    loom::model(|| {
        let memory = Modelled::<4>::new();
        let (writer, reader) = (Writer::new(memory.clone()), Reader::new(memory.clone()));
        assert_eq!(writer.write(&[IoSlice::new(b"12345")]).unwrap().bytes, 4);
        for nonsense in [5, u64::MAX, 1 << 63] {
            [Word::Tail, Word::Head].into_iter().for_each(|word| memory.store(word, nonsense, Relaxed));
            assert!(reader.has_input() && reader.available().is_err());
            assert!(writer.has_room() && writer.write(&[IoSlice::new(b"5")]).is_err());
        }
    });
}
