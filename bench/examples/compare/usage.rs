//! What processes have used, from `/proc`: for keeping other work out of a run, and noticing when it got in.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use tickspool_bench::Control;

/// Longer than one background write takes, and than a hypervisor's usual pause.
const QUIET_TIME: Duration = Duration::from_millis(40);

/// Waits until a process has stopped writing to the disk. A new broker first fills two segments with zeros.
pub(crate) fn wait_until_quiet(process: u32, control: &Control) -> Result<()> {
    let counters = || fs::read_to_string(format!("/proc/{process}/io"));
    let written = |counters: String| counters.lines().find(|line| line.starts_with("write_bytes")).map(String::from);
    let mut before = written(counters()?);
    loop {
        control.check()?;
        std::thread::sleep(QUIET_TIME);
        let now = written(counters()?);
        if std::mem::replace(&mut before, now) == before {
            return Ok(());
        }
    }
}

/// The user time, in seconds from an arbitrary start, of all processes but this one and the children that it has
/// reaped.
pub(crate) fn others_seconds() -> Result<f64> {
    let sum = |fields: &str, chosen: [usize; 2]| -> Option<f64> {
        chosen.iter().map(|&index| fields.split_whitespace().nth(index)?.parse::<f64>().ok()).sum()
    };
    // The fields are `user` and `nice`; and, after the program's name, `utime` and `cutime`.
    let all = sum(&fs::read_to_string("/proc/stat")?, [1, 2]);
    let own = fs::read_to_string("/proc/self/stat")?.rsplit_once(')').and_then(|(_, fields)| sum(fields, [11, 13]));
    let (all, own) = all.zip(own).context("cannot read CPU times from /proc")?;
    Ok((all - own) / rustix::param::clock_ticks_per_second() as f64)
}
