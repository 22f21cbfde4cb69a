//! The machine that a benchmark runs on: its cores, clocks and disks.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use rustix::process::{Resource, Rlimit};
use rustix::thread::CpuSet;
use serde::Serialize;
use tempfile::TempDir;

use crate::Error;
use crate::error::cannot;

/// What `statfs` calls tmpfs and ramfs.
const MEMORY_FILE_SYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// One or more cores, written as `2,3` or `2-5`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Cores(Vec<usize>);

impl Cores {
    /// The cores that the calling thread may run on.
    pub fn allowed() -> Result<Self, Error> {
        let set = rustix::thread::sched_getaffinity(None).map_err(cannot("read the allowed cores"))?;
        Ok(Self((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()))
    }

    /// The cores, lowest first.
    pub fn as_slice(&self) -> &[usize] {
        &self.0
    }

    /// The part that `tickspool serve` would give one of `count` data directories.
    pub(crate) fn share(&self, index: usize, count: usize) -> Self {
        let size = (self.0.len() / count).max(1);
        Self(self.0.iter().copied().cycle().skip(index * size).take(size).collect())
    }

    /// The lowest core.
    pub fn first(&self) -> usize {
        self.0[0]
    }

    /// The highest core that is not `taken`, or failing that the highest of all.
    pub fn last_except(&self, taken: &[usize]) -> usize {
        *self.0.iter().rfind(|core| !taken.contains(core)).unwrap_or(&self.0[self.0.len() - 1])
    }

    /// Fails unless all of `wanted` are among these cores.
    pub fn require(&self, wanted: &[usize]) -> Result<(), Error> {
        let missing = wanted.iter().find(|core| !self.0.contains(core));
        missing.map_or(Ok(()), |&core| Err(Error::CoreNotAllowed { core, allowed: self.to_string() }))
    }
}

impl From<usize> for Cores {
    fn from(core: usize) -> Self {
        Self(vec![core])
    }
}

impl FromStr for Cores {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let core = |text: &str| text.trim().parse().ok().filter(|&core: &usize| core < CpuSet::MAX_CPU);
        let mut cores = Vec::new();
        for part in text.split(',') {
            let (low, high) = part.split_once('-').unwrap_or((part, part));
            let range = core(low).zip(core(high)).filter(|(low, high)| low <= high).map(|(low, high)| low..=high);
            cores.extend(range.ok_or(Error::Invalid("give cores as a list or a range, such as 2,3 or 2-5"))?);
        }
        cores.sort_unstable();
        if cores.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(Error::Invalid("a core is given twice, and each shard needs its own"));
        }
        Ok(Self(cores))
    }
}

impl fmt::Display for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges = self.0.chunk_by(|low, high| low + 1 == *high).map(|range| match range {
            [low, .., high] => format!("{low}-{high}"),
            _ => range[0].to_string(),
        });
        f.write_str(&ranges.collect::<Vec<_>>().join(","))
    }
}

/// Does `work` on a thread pinned to `core`. The caller's affinity, which child processes inherit, stays as it is.
pub fn on_core<T: Send>(core: usize, work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    let joined = std::thread::scope(|scope| scope.spawn(|| pin(core).and_then(|()| work())).join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub(crate) fn pin(core: usize) -> Result<(), Error> {
    let mut set = CpuSet::new();
    // The kernel refuses the set that is otherwise left empty.
    if core < CpuSet::MAX_CPU {
        set.set(core);
    }
    rustix::thread::sched_setaffinity(None, &set).map_err(cannot(format!("pin a thread to core {core}")))
}

/// Makes a folder that goes when it is dropped. It lies in `parent`, or else in the first of the system's temporary
/// folder, `/var/tmp` and the working directory that is on a disk and writable.
pub fn scratch_folder(parent: Option<&Path>) -> Result<TempDir, Error> {
    let make = |parent: &Path| {
        let action = format!("make a folder in {parent:?}");
        let kind = rustix::fs::statfs(parent).map_err(cannot(&action))?.f_type;
        if MEMORY_FILE_SYSTEMS.contains(&(kind as u32)) {
            return Err(Error::NotOnDisk(parent.into()));
        }
        tempfile::Builder::new().prefix("tickspool-bench-").tempdir_in(parent).map_err(cannot(action))
    };
    match parent {
        Some(parent) => make(parent),
        None => make(&std::env::temp_dir())
            .or_else(|error| ["/var/tmp", "."].iter().find_map(|path| make(&PathBuf::from(path)).ok()).ok_or(error)),
    }
}

/// The hardware that figures were measured on.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Host {
    /// The processor's name for itself.
    pub cpu: String,
    /// The number of cores that the benchmark may use.
    pub cores: usize,
    /// The kernel's release.
    pub kernel: String,
}

impl Host {
    /// Describes this machine.
    pub fn detect() -> Self {
        let system = rustix::system::uname();
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
        Self {
            cpu: model.map_or_else(|| system.machine().to_string_lossy().into_owned(), String::from),
            cores: Cores::allowed().map_or(1, |cores| cores.0.len()),
            kernel: system.release().to_string_lossy().into_owned(),
        }
    }
}

/// The CPU time of all of a process's threads, io_uring's workers among them.
pub fn cpu_time(process: u32) -> Option<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only through its pointer, which is to a local of the type that it expects.
    let read = unsafe {
        libc::clock_getcpuclockid(process as libc::pid_t, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
    };
    read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// How long, since boot and over all cores, a hypervisor has run something else while this machine had work to do.
pub(crate) fn stolen_time() -> Option<Duration> {
    let statistics = std::fs::read_to_string("/proc/stat").ok()?;
    let ticks: u64 = statistics.strip_prefix("cpu ")?.split_whitespace().nth(7)?.parse().ok()?;
    Some(Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()))
}

/// The usual soft limit of 1,024 descriptors is below what the largest workloads need.
pub(crate) fn raise_descriptor_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    // If this fails, the connection that meets the limit says so.
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_lists_and_ranges() {
        let cores: Cores = "7, 2-4".parse().unwrap();
        assert_eq!((cores.as_slice(), cores.to_string().as_str()), (&[2, 3, 4, 7][..], "2-4,7"));
        for text in ["", "1,", "3-1", "1,1", "0-3,2", "-1", "a", "0-99999999999"] {
            assert!(text.parse::<Cores>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_generator_avoids_the_brokers_cores_while_it_can() {
        let allowed: Cores = "0-2".parse().unwrap();
        assert_eq!([&[0][..], &[2], &[0, 1, 2]].map(|taken| allowed.last_except(taken)), [2, 1, 2]);
    }

    #[test]
    fn pinned_work_leaves_the_callers_affinity_alone() {
        let allowed = Cores::allowed().unwrap();
        assert_eq!(on_core(allowed.first(), Cores::allowed).unwrap(), allowed.first().into());
        assert_eq!(Cores::allowed().unwrap(), allowed);
        assert!(on_core(usize::MAX, Cores::allowed).is_err());
    }
}
