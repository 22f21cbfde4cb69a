//! Times round trips of 128 bytes through Aeron IPC or iceoryx2, and prints their percentiles as JSON.
//!
//! The `shared-memory` scenario runs this program beside Tickspool. `docs/performance.md` says how to build it.

mod aeron;
mod iceoryx;
mod ping_pong;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use self::ping_pong::Plan;

const USAGE: &str = "usage: tickspool-ipc-rivals aeron|iceoryx2 PING_CORE ECHO_CORE SECONDS";

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [rival, ping_core, echo_core, seconds] = &arguments[..] else { bail!(USAGE) };
    let plan = Plan {
        ping_core: ping_core.parse().context(USAGE)?,
        echo_core: echo_core.parse().context(USAGE)?,
        duration: Duration::from_secs(seconds.parse::<u16>().context(USAGE)?.into()),
    };
    ensure!(plan.ping_core != plan.echo_core, "both threads spin, so each needs a core of its own");
    let mut times_ns = match rival.as_str() {
        "aeron" => aeron::measure(&plan)?,
        "iceoryx2" => iceoryx::measure(&plan)?,
        _ => bail!(USAGE),
    };
    ensure!(!times_ns.is_empty(), "no round trip was measured");
    times_ns.sort_unstable();
    let [p50, p90, p99] = [50, 90, 99].map(|percent| times_ns[(times_ns.len() * percent).div_ceil(100) - 1]);
    println!(r#"{{"count": {}, "p50": {p50}, "p90": {p90}, "p99": {p99}}}"#, times_ns.len());
    Ok(())
}
