//! Nanoseconds to write and to read one 128-byte message: `cargo bench -p tickspool-wire`.

use std::hint::black_box;
use std::time::Instant;

use tickspool_wire::{EventWriter, Format, Guid, PushHeader, PushIter, Put, PutIter, Stamp, frame};

const BATCH: usize = 500;

/// Prints the best of many batches, which leaves out the time taken by other processes.
fn measure(name: &str, mut batch: impl FnMut()) {
    let times = (0..5000).map(|_| {
        let start = Instant::now();
        batch();
        start.elapsed()
    });
    println!("{name:<28}{:5.1} ns", times.min().unwrap_or_default().as_nanos() as f64 / BATCH as f64);
}

/// Measures `write`, and returns the body of the event that a batch of it makes.
fn measure_writing(name: &str, write: impl Fn(&mut EventWriter)) -> Vec<u8> {
    let mut writer = EventWriter::new();
    measure(name, || {
        drop(writer.take());
        writer.reserve(BATCH * 256);
        (0..BATCH).for_each(|_| write(&mut writer));
    });
    let event = writer.take();
    frame(&event).ok().flatten().expect("one whole event").body(&event).to_vec()
}

fn main() {
    let put = Put::new(1, Guid([1; 16]), Format::PLAIN, &[7; 128]);
    let puts = measure_writing("write PUT", |writer| writer.put(black_box(&put)));
    measure("read PUT", || {
        for put in PutIter::new(black_box(&puts)).flatten() {
            black_box((put.queue_id, put.guid, put.format, put.data));
        }
    });
    measure("read PUT and check its CRC", || {
        assert!(PutIter::new(black_box(&puts)).flatten().all(|put| put.validate().is_ok()));
    });

    let header = PushHeader { stamp: Some(Stamp::default()), ..PushHeader::default() };
    let pushes = measure_writing("write PUSH", |writer| writer.push(black_box(&header), black_box(put.data)));
    measure("read PUSH", || {
        for mut push in PushIter::new(black_box(&pushes)).flatten() {
            black_box((push.subscription_ids.next(), push.guid, push.format, push.stamp, push.data));
        }
    });
}
