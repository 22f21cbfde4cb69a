//! The disk's floors: one synced write at a time, over a file that is already written.

use std::fs::OpenOptions;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use super::DURATION_MAX;
use crate::error::cannot;
use crate::{Control, Error, Latency};

const BLOCK_BYTES: usize = 4096;
const LONG_WRITE_BYTES: usize = 1 << 20;

/// Times 4 KiB writes with `O_DIRECT` and `O_DSYNC` in `folder`, for `duration` or one second, whichever is less.
pub fn synced_write_floor(folder: &Path, duration: Duration, control: &Control) -> Result<Latency, Error> {
    time_writes(folder, BLOCK_BYTES, 8 << 20, duration, control)
}

/// The bytes a second that such writes reach when each is of 1 MiB.
pub fn sequential_write_floor(folder: &Path, duration: Duration, control: &Control) -> Result<f64, Error> {
    let latency = time_writes(folder, LONG_WRITE_BYTES, 64 << 20, duration, control)?;
    Ok(LONG_WRITE_BYTES as f64 / latency.mean().as_secs_f64())
}

fn time_writes(
    folder: &Path,
    write_bytes: usize,
    file_bytes: usize,
    duration: Duration,
    control: &Control,
) -> Result<Latency, Error> {
    let action = format!("write with O_DIRECT in {folder:?} (--dir chooses another folder)");
    // Without a name, the file goes however this process ends.
    let nameless = tempfile::tempfile_in(folder).map_err(cannot(&action))?;
    let path = format!("/proc/self/fd/{}", nameless.as_raw_fd());
    let file = OpenOptions::new().write(true).custom_flags(libc::O_DIRECT | libc::O_DSYNC).open(path);
    let file = file.map_err(cannot(&action))?;

    // Some virtual disks take a shortcut for zeros.
    let mut memory = vec![0; file_bytes + BLOCK_BYTES];
    fastrand::fill(&mut memory);
    let start = memory.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
    let contents = &memory[start..][..file_bytes];
    file.write_all_at(contents, 0).and_then(|()| file.sync_all()).map_err(cannot(&action))?;

    let mut latency = Latency::default();
    let end = Instant::now() + duration.min(DURATION_MAX);
    for offset in (0..file_bytes as u64).step_by(write_bytes).cycle() {
        control.check()?;
        let started = Instant::now();
        let written = file.write_all_at(&contents[..write_bytes], offset);
        latency.record(started.elapsed().as_nanos() as u64);
        written.map_err(cannot(&action))?;
        if started >= end {
            break;
        }
    }
    Ok(latency)
}
