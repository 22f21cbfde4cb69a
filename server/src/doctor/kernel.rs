//! Checks of the kernel, and of the limits that this process runs under.

use tickspool_node::runtime::{MEMLOCK_BYTES_MIN, probe_io_uring};
use tickspool_node::{BrokerConfig, BrokerError};

use super::host::Host;
use super::report::{Check, Finding};

const RELEASE_MIN: [u32; 2] = [5, 8];
/// Enough open files for ten thousand connections and the journals' segments.
const OPEN_FILES_ADVISED: u64 = 16_384;
/// The clock sources that are read without a system call, the best first.
const FAST_CLOCKS: [&str; 4] = ["tsc", "arch_sys_counter", "kvm-clock", "hyperv_clocksource_tsc_page"];

pub(super) fn release(host: &Host) -> Finding {
    let check = Check("kernel");
    let release = host.text("proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map_while(|part| part.parse().ok());
    match (numbers.next(), numbers.next()) {
        (Some(major), Some(minor)) if [major, minor] >= RELEASE_MIN => check.ok(format!("Linux {release}")),
        (Some(_), Some(_)) => check.fail(format!("Linux {release} is too old"), "run Linux 5.8 or later"),
        _ => check.unknown("the kernel does not give its release"),
    }
}

pub(super) fn io_uring(host: &Host) -> Finding {
    let check = Check("io_uring");
    let Err(error) = probe_io_uring() else { return check.ok("available") };
    let fix = match host.text("proc/sys/kernel/io_uring_disabled").as_deref() {
        Some("1") => "join the group in kernel.io_uring_group, or run `sysctl kernel.io_uring_disabled=0`",
        Some("2") => "run `sysctl kernel.io_uring_disabled=0`",
        _ if error.raw_os_error() == Some(libc::ENOMEM) => "raise the memlock limit",
        _ => {
            "allow io_uring_setup, io_uring_enter and io_uring_register in the seccomp profile (Docker's default \
             blocks them), on a kernel with CONFIG_IO_URING"
        }
    };
    check.fail(format!("not available: {error}"), fix)
}

pub(super) fn memlock(host: &Host) -> Finding {
    let check = Check("memlock");
    match limits(host, "Max locked memory") {
        None => check.unknown("the kernel does not give the limit"),
        Some([u64::MAX, _]) => check.ok("unlimited"),
        Some([bytes, _]) if bytes >= MEMLOCK_BYTES_MIN => check.ok(format!("{} KiB", bytes >> 10)),
        Some([bytes, _]) => check.fail(
            format!("the limit is {} KiB, and io_uring needs {}", bytes >> 10, MEMLOCK_BYTES_MIN >> 10),
            "run `ulimit -l 8192`, or set LimitMEMLOCK=8M in the unit",
        ),
    }
}

/// The broker raises its soft limit by itself.
pub(super) fn open_files(host: &Host, config: &BrokerConfig) -> Finding {
    let check = Check("open_files");
    // The validation's other refusals have variants of their own, and are either other checks or for `tickspool check`.
    if let Err(BrokerError::System { cause, .. }) = config.validate() {
        return check.fail("the hard limit is too low", cause.to_string());
    }
    match limits(host, "Max open files") {
        None => check.unknown("the kernel does not give the limit"),
        Some([_, hard]) if hard >= OPEN_FILES_ADVISED => check.ok(format!("up to {hard}")),
        Some([_, hard]) => check.warn(
            format!("the hard limit is {hard}, and each client and each segment takes one"),
            "run `ulimit -n 65536` as root, or set LimitNOFILE=65536 in the unit",
        ),
    }
}

pub(super) fn clock_source(host: &Host) -> Finding {
    const FOLDER: &str = "sys/devices/system/clocksource/clocksource0";
    let check = Check("clock_source");
    let Some(current) = host.text(format!("{FOLDER}/current_clocksource")) else {
        return check.unknown("the kernel does not name it");
    };
    if FAST_CLOCKS.contains(&current.as_str()) {
        return check.ok(current);
    }
    let available = host.text(format!("{FOLDER}/available_clocksource")).unwrap_or_default();
    let fix = match FAST_CLOCKS.iter().find(|&&clock| available.split_whitespace().any(|it| it == clock)) {
        Some(clock) => format!("run `echo {clock} > /{FOLDER}/current_clocksource`"),
        None => "find why the kernel gave up the TSC, with `dmesg | grep -i tsc`".to_owned(),
    };
    check.warn(format!("{current} is slow to read, and a shard reads it at every turn"), fix)
}

/// The soft limit and the hard one.
fn limits(host: &Host, name: &str) -> Option<[u64; 2]> {
    let line = host.field("proc/self/limits", name)?;
    let parse = |word: &str| if word == "unlimited" { Some(u64::MAX) } else { word.parse().ok() };
    let mut values = line.split_whitespace().map_while(parse);
    Some([values.next()?, values.next()?])
}
