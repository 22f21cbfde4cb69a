//! Checks the ring's orderings with `loom`, which runs each test under every interleaving that matters. It reports a
//! byte that is read without being ordered after its write, and a sleeper that is never woken.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::{Notify, atomic};
use loom::thread;

use super::*;

/// Lines of two bytes, with a header of one. Bytes that are copied over a header's place are seen as that header.
#[derive(Clone)]
struct Modelled<const CAPACITY: usize> {
    words: Arc<Vec<atomic::AtomicU64>>,
    bytes: Arc<Vec<UnsafeCell<u8>>>,
}

impl<const CAPACITY: usize> Modelled<CAPACITY> {
    fn new() -> Self {
        let words = Vec::from_iter((0..3 + CAPACITY / 2).map(|_| atomic::AtomicU64::new(0)));
        Self { words: words.into(), bytes: Vec::from_iter((0..CAPACITY).map(|_| UnsafeCell::new(0))).into() }
    }

    fn word(&self, word: Word) -> &atomic::AtomicU64 {
        &self.words[match word {
            Word::Head => 0,
            Word::ReaderSleeps => 1,
            Word::WriterSleeps => 2,
            Word::Header(offset) => 3 + offset / 2,
        }]
    }

    fn set_byte(&self, offset: usize, byte: u8) {
        // SAFETY: loom runs one thread at a time, and panics here if another could be using the cell.
        self.bytes[offset].with_mut(|place| unsafe { *place = byte });
    }
}

impl<const CAPACITY: usize> Memory for Modelled<CAPACITY> {
    const CAPACITY: usize = CAPACITY;
    const LINE_BYTES: usize = 2;
    const HEADER_BYTES: usize = 1;

    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    /// It is a swap, since loom lets a swap on another thread overwrite a plain store that it has not read.
    fn store(&self, word: Word, value: u64, order: Ordering) {
        if let Word::Header(offset) = word {
            self.set_byte(offset, value as u8);
        }
        self.word(word).swap(value, order);
    }

    fn swap(&self, word: Word, value: u64) -> u64 {
        self.word(word).swap(value, Relaxed)
    }

    fn fence(&self) {
        atomic::fence(Ordering::SeqCst);
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) {
        for (offset, &byte) in (offset..).zip(bytes) {
            match offset % 2 {
                0 => self.store(Word::Header(offset), byte.into(), Relaxed),
                _ => self.set_byte(offset, byte),
            }
        }
    }

    fn copy_out(&self, offset: usize, into: &mut [MaybeUninit<u8>]) {
        for (cell, byte) in self.bytes[offset..offset + into.len()].iter().zip(into) {
            // SAFETY: as in `set_byte`.
            byte.write(cell.with(|place| unsafe { *place }));
        }
    }

    fn prefetch_after(&self, _: usize) {}
}

/// Sends `length` bytes, at most `step` at a time. Each side sleeps whenever it can do nothing.
fn pass<const CAPACITY: usize>(length: u8, write_step: usize, read_step: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let (memory, sent) = (Modelled::<CAPACITY>::new(), Vec::from_iter(1..=length));
        let wakeups = Arc::new([Notify::new(), Notify::new()]);
        let writing = thread::spawn({
            let (writer, mut rest, wakeups) = (Writer::new(memory.clone()), sent.clone(), wakeups.clone());
            move || {
                while !rest.is_empty() {
                    let (first, others) = rest[..write_step.min(rest.len())].split_at(1);
                    let count = writer.write(&[first, others].map(IoSlice::new), || wakeups[0].notify()).unwrap();
                    rest.drain(..count);
                    if count == 0 && !writer.ask_for_room() {
                        wakeups[1].wait();
                    }
                }
            }
        });
        let (reader, mut received) = (Reader::new(memory), BytesMut::new());
        while received.len() < sent.len() {
            if reader.has_input() || reader.ask_for_input() {
                reader.consume(reader.peek(&mut received, read_step).unwrap(), || wakeups[1].notify());
            } else {
                wakeups[0].wait();
            }
        }
        writing.join().unwrap();
        assert!(received == sent && !reader.has_input());
    });
}

#[test]
fn bytes_pass_in_order_and_no_sleeper_is_forgotten() {
    pass::<8>(8, 8, 8);
}

#[test]
fn frames_that_wrap_round_the_end_or_are_read_in_parts_do_too() {
    pass::<8>(8, 3, 2);
}

#[test]
fn room_that_is_given_back_late_still_reaches_the_writer() {
    pass::<32>(31, 31, 28);
}

#[test]
fn a_length_or_a_head_out_of_reach_is_an_error() {
    loom::model(|| {
        let memory = Modelled::<8>::new();
        let (writer, reader) = (Writer::new(memory.clone()), Reader::new(memory.clone()));
        assert_eq!(writer.write(&[IoSlice::new(b"123456")], || {}).unwrap(), 5);
        for nonsense in [8, u64::MAX - 8, 1 << 63] {
            [Word::Header(0), Word::Head].into_iter().for_each(|word| memory.store(word, nonsense, Relaxed));
            assert!(reader.has_input() && reader.peek(&mut BytesMut::new(), 100).is_err());
            assert!(writer.has_room() && writer.write(&[IoSlice::new(b"6")], || {}).is_err());
        }
    });
}

#[test]
fn headers_that_lead_round_the_ring_end_a_read_after_one_lap() {
    loom::model(|| {
        let (memory, mut received) = (Modelled::<8>::new(), BytesMut::new());
        memory.copy_in(0, &[1; 8]);
        Reader::new(memory).peek(&mut received, usize::MAX).unwrap();
        assert_eq!(received.len(), 4);
    });
}
