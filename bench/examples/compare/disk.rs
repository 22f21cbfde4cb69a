//! The disk's synced sequential rate: the most that a journal on it could take.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

const WRITE_BYTES: usize = 1 << 20;
const FILE_WRITES: u64 = 64;

/// The bytes a second of long writes with `O_DIRECT` and `O_DSYNC`, over a file in `folder` that is already written.
pub(crate) fn sequential_write_rate(folder: &Path, duration: Duration) -> io::Result<f64> {
    let flags = libc::O_DIRECT | libc::O_DSYNC;
    let file = File::options().write(true).create_new(true).custom_flags(flags).open(folder.join("sequential"))?;
    let noise: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(2 * WRITE_BYTES).collect();
    let aligned = &noise[noise.as_ptr().align_offset(WRITE_BYTES)..][..WRITE_BYTES];
    let write = |number: u64| file.write_all_at(aligned, number % FILE_WRITES * WRITE_BYTES as u64);
    (0..FILE_WRITES).try_for_each(write)?;

    let (began, mut writes) = (Instant::now(), 0);
    while began.elapsed() < duration {
        write(writes)?;
        writes += 1;
    }
    Ok(writes as f64 * WRITE_BYTES as f64 / began.elapsed().as_secs_f64())
}
