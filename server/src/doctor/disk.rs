//! Checks of a data directory's file system and drive.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tickspool_bench::{Control, Error, Latency, synced_write_floor};

use super::host::Host;
use super::report::{Check, Finding};

const MEASURING_TIME: Duration = Duration::from_millis(300);
const SYNC_ADVISED: Duration = Duration::from_millis(1);
const SYNC_TAIL_ADVISED: Duration = Duration::from_millis(10);
const OTHER_DISK: &str = "put --data-dir on a disk with ext4 or XFS";

pub(super) fn check(host: &Host, data_dir: &Path) -> Vec<Finding> {
    let check = Check("o_direct");
    let (folder, device) = match locate(data_dir) {
        Ok(found) => found,
        Err(cause) => return vec![check.fail(format!("cannot use {data_dir:?}: {cause}"), "give another --data-dir")],
    };
    let mount = Mount::of(host, &device);
    let kind = mount.as_ref().map_or("its file system", |mount| &mount.kind);
    if rustix::fs::statfs(&folder).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC) {
        return vec![check.fail(format!("{data_dir:?} is on tmpfs, which keeps nothing through a reboot"), OTHER_DISK)];
    }
    match synced_write_floor(&folder, MEASURING_TIME, &Control::default()) {
        Ok(latency) => vec![
            check.ok(format!("{data_dir:?} is on {kind}, which takes O_DIRECT")),
            write_cache(host, &device, mount.as_ref()),
            sync_time(&latency),
        ],
        Err(Error::System { cause, .. }) => vec![match cause.kind() {
            ErrorKind::InvalidInput => check.fail(format!("{data_dir:?} is on {kind}, which refuses it"), OTHER_DISK),
            ErrorKind::PermissionDenied => check.fail(
                format!("this user may not write in {folder:?}"),
                "run this as the broker's user, and make that user the owner of the data directory",
            ),
            _ => check.fail(format!("cannot write in {folder:?}: {cause}"), "mend that, or give another --data-dir"),
        }],
        Err(error) => vec![check.unknown(error.to_string())],
    }
}

/// The memory node that the drive is attached to.
pub(super) fn numa_node(host: &Host, data_dir: &Path) -> Option<usize> {
    let device = host.path(format!("sys/dev/block/{}", locate(data_dir).ok()?.1)).canonicalize().ok()?;
    // The drive's controller, some folders above, has the `numa_node` file. That holds -1 on a machine without NUMA.
    device.ancestors().find_map(|level| host.text(level.join("numa_node")))?.parse().ok()
}

/// The directory, or the folder that it would be made in, with the `major:minor` of its device.
fn locate(data_dir: &Path) -> io::Result<(PathBuf, String)> {
    for folder in std::path::absolute(data_dir)?.ancestors() {
        match folder.metadata() {
            Ok(it) if it.is_dir() => {
                return Ok((folder.into(), format!("{}:{}", libc::major(it.dev()), libc::minor(it.dev()))));
            }
            Ok(_) => return Err(ErrorKind::NotADirectory.into()),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Err(ErrorKind::NotFound.into())
}

struct Mount {
    kind: String,
    flushes: bool,
}

impl Mount {
    fn of(host: &Host, device: &str) -> Option<Self> {
        let mounts = host.text("proc/self/mountinfo")?;
        let line = mounts.lines().find(|line| line.split(' ').nth(2) == Some(device))?;
        let mut fields = line.split_once(" - ")?.1.split(' ');
        let (kind, options) = (fields.next()?.to_owned(), fields.nth(1)?);
        Some(Self { kind, flushes: !options.split(',').any(|option| matches!(option, "nobarrier" | "barrier=0")) })
    }
}

fn write_cache(host: &Host, device: &str, mount: Option<&Mount>) -> Finding {
    let check = Check("write_cache");
    // A partition has no queue of its own.
    let read = |queue| host.text(format!("sys/dev/block/{device}/{queue}/write_cache"));
    match ["queue", "../queue"].into_iter().find_map(read).as_deref() {
        Some("write through") => check.ok("the drive reports no volatile cache, so a sync needs no flush"),
        Some("write back") if mount.is_some_and(|mount| !mount.flushes) => check.warn(
            "the drive's cache is volatile and the file system never flushes it: a power cut loses ACKed messages",
            "mount it without nobarrier or barrier=0",
        ),
        Some("write back") => check.warn(
            "the drive's cache is volatile. That is safe, but each sync waits for a flush",
            "use a drive with power-loss protection. Leave write_cache in sysfs alone: it would only stop the flushes",
        ),
        _ => check.unknown("the file system is not on one block device that describes its cache"),
    }
}

fn sync_time(latency: &Latency) -> Finding {
    let check = Check("sync_time");
    let [median, tail] = [50.0, 99.0].map(|percent| latency.percentile(percent));
    let (median_us, tail_us) = (median.as_micros(), tail.as_micros());
    let found = format!("a synced 4 KiB write takes {median_us} µs (p99 {tail_us} µs, of {})", latency.count());
    if median <= SYNC_ADVISED && tail <= SYNC_TAIL_ADVISED {
        check.ok(found)
    } else {
        check.warn(found + ", and each ACK waits for one", "give the broker a local NVMe drive that nothing else uses")
    }
}
