//! What the machine offers: cores, io_uring and limits.

use std::io;

use rustix::io_uring::{io_uring_params, io_uring_setup};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::error::{BrokerError, Describe};

/// The least memlock limit that a shard starts under.
pub const MEMLOCK_BYTES_MIN: u64 = 512 << 10;

/// It leaves a thread a tenth of a core that a shard is spinning on.
const BACKGROUND_NICENESS: i32 = 10;

/// The CPUs that this thread may run on.
pub fn allowed_cores() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap_or_default().into_iter().map(|core| core.id).collect()
}

pub(super) fn check_cores(cores: &[usize]) -> Result<(), BrokerError> {
    let allowed = allowed_cores();
    let forbidden = cores.iter().find(|core| !allowed.contains(core));
    forbidden.map_or(Ok(()), |&core| Err(BrokerError::Core { core, allowed }))
}

/// Finds what would stop a shard's rings before any is made, while the cause can still be named.
pub(super) fn check_io_uring() -> Result<(), BrokerError> {
    if let Some(bytes) = getrlimit(Resource::Memlock).current.filter(|&bytes| bytes < MEMLOCK_BYTES_MIN) {
        return Err(BrokerError::Memlock(bytes >> 10));
    }
    probe_io_uring().map_err(BrokerError::IoUring)
}

/// Makes a ring and closes it.
///
/// # Errors
/// This process cannot use io_uring.
pub fn probe_io_uring() -> io::Result<()> {
    // SAFETY: the parameters are all zero, so they name no descriptor and no memory for the kernel to use.
    let ring = unsafe { io_uring_setup(1, &mut io_uring_params::default()) };
    Ok(ring.map(drop)?)
}

/// Each connection and each segment takes a descriptor, and the usual soft limit is only 1,024.
pub(super) fn raise_open_files_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this is refused, the limit shows where it is met, as a failed accept or open.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Keeps this thread, and those that it starts, off the shards' cores if there is anywhere else to go.
///
/// # Errors
/// The kernel refuses.
pub fn avoid_cores(cores: &[usize]) -> Result<(), BrokerError> {
    let mut others = CpuSet::new();
    allowed_cores().into_iter().filter(|core| !cores.contains(core)).for_each(|core| others.set(core));
    if others.count() == 0 { Ok(()) } else { sched_setaffinity(None, &others).doing("cannot set the CPU affinity") }
}

pub(super) fn random() -> Result<u128, BrokerError> {
    tickspool_shard::runtime::random().doing("cannot get random bytes")
}

/// Has this thread give way to a shard whose core it shares, for work that strangers can cause.
pub(super) fn yield_to_shards() {
    // A thread may always lower its own priority.
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), BACKGROUND_NICENESS);
}
