//! The CPU time to turn an entry into a frame, checksums included: `cargo bench -p tickspool-journal`.
//!
//! The disk is the fake one, and its time is left out.

#![expect(clippy::disallowed_methods, reason = "a benchmark reads the clock")]

use std::time::{Duration, Instant};

use bytes::Bytes;
use tickspool_journal::*;

const SEGMENT_BYTES: u32 = 16 << 20;
const ROUNDS: u64 = 200;

fn open(disk: &mut FakeDisk) -> Journal {
    let (cluster_id, member_id, incarnation, segment_bytes) = (1, 1, 1, SEGMENT_BYTES);
    let member = MemberFile { cluster_id, member_id, incarnation, partition_count: 1, segment_bytes, formatted: true };
    let mut recovery = Recovery::new(Options::new(&member, 0, budget_bytes_min(segment_bytes), 1), OpenMode::New);
    loop {
        while let Some(request) = recovery.poll_request() {
            disk.submit(request);
        }
        let (id, result) = disk.complete_any().expect("a recovery that has not ended has a request in flight");
        recovery.handle_completion(id, result);
        if let Some(RecoveryEvent::Ready { journal, .. }) = recovery.poll_event() {
            return *journal;
        }
    }
}

/// Appends an entry and makes it durable, and returns the time that the journal took.
fn write(journal: &mut Journal, disk: &mut FakeDisk, data: &Bytes) -> Duration {
    let (index, start, mut in_disk) = (journal.last_index() + 1, Instant::now(), Duration::ZERO);
    journal.append(&Entry { index, term: 1, kind: 0, version: 1, time: 0, data: data.clone() });
    journal.write_by(0);
    while journal.durable().index < index {
        let (request, asked) = (journal.poll_request(0), Instant::now());
        let completion = match request {
            Some(request) => {
                disk.submit(request);
                None
            }
            None => disk.complete_any(),
        };
        in_disk += asked.elapsed();
        completion.into_iter().for_each(|(id, result)| journal.handle_completion(id, result));
    }
    start.elapsed() - in_disk
}

fn main() {
    let mut disk = FakeDisk::new(1);
    let mut journal = open(&mut disk);
    for bytes in [256, 16 << 10, 256 << 10] {
        let data = Bytes::from(vec![7; bytes]);
        // The best of many, which leaves out the time taken by other processes.
        let best = (0..ROUNDS).map(|_| write(&mut journal, &mut disk, &data)).min().unwrap_or_default();
        println!("an entry of {bytes:>6} bytes {:>8} ns", best.as_nanos());
    }
}
