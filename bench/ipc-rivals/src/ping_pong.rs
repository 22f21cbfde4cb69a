//! Two pinned, spinning threads: one sends a message and times its return, and the other echoes it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_setaffinity};

const WARMUP: Duration = Duration::from_millis(200);
/// A long run ends early with this many times, which take 256 MiB.
const ROUND_TRIPS_MAX: usize = 1 << 26;

pub(crate) type Payload = [u8; 128];

pub(crate) struct Plan {
    pub(crate) ping_core: usize,
    pub(crate) echo_core: usize,
    pub(crate) duration: Duration,
}

/// The numbers of the stream that one side writes, and of the stream that it reads.
#[derive(Clone, Copy)]
pub(crate) struct Streams {
    pub(crate) outbound: u8,
    pub(crate) inbound: u8,
}

/// One side's publisher and subscriber. Each call returns at once, and false means "try again".
pub(crate) trait Port {
    fn send(&mut self, payload: &Payload) -> Result<bool>;
    fn receive(&mut self, payload: &mut Payload) -> Result<bool>;
}

/// The time of each round trip after the warm-up, in nanoseconds. Each thread opens its port before it is pinned, so
/// that a library's own threads are not tied to a spinning core.
pub(crate) fn measure<P: Port>(plan: &Plan, open: impl Fn(Streams) -> Result<P> + Sync) -> Result<Vec<u32>> {
    let (has_ended, (opened, echo_is_open)) = (AtomicBool::new(false), mpsc::channel());
    let (has_ended, open) = (&has_ended, &open);
    std::thread::scope(|scope| {
        let echoing = scope.spawn(move || {
            let mut port = open(Streams { outbound: 2, inbound: 1 })?;
            pin(plan.echo_core)?;
            opened.send(())?;
            echo(&mut port, has_ended).inspect_err(|_| has_ended.store(true, Relaxed))
        });
        let pinged = open(Streams { outbound: 1, inbound: 2 }).and_then(|mut port| {
            pin(plan.ping_core)?;
            echo_is_open.recv()?;
            ping(&mut port, plan.duration, has_ended)
        });
        has_ended.store(true, Relaxed);
        echoing.join().expect("the echo does not panic").and(pinged)
    })
}

fn ping(port: &mut impl Port, duration: Duration, has_ended: &AtomicBool) -> Result<Vec<u32>> {
    let (mut sent, mut received, mut times_ns) = ([0; _], [0; _], Vec::new());
    let measured_from = Instant::now() + WARMUP;
    for number in 1u64.. {
        sent[..8].copy_from_slice(&number.to_le_bytes());
        let began = Instant::now();
        let has_returned = spin(has_ended, || port.send(&sent))? && spin(has_ended, || port.receive(&mut received))?;
        let time = began.elapsed();
        ensure!(has_returned && received == sent, "message {number} did not come back as it was sent");
        if began >= measured_from + duration || times_ns.len() == ROUND_TRIPS_MAX {
            break;
        } else if began >= measured_from {
            times_ns.push(time.as_nanos().try_into().unwrap_or(u32::MAX));
        }
    }
    Ok(times_ns)
}

fn echo(port: &mut impl Port, has_ended: &AtomicBool) -> Result<()> {
    let mut payload = [0; _];
    while spin(has_ended, || port.receive(&mut payload))? && spin(has_ended, || port.send(&payload))? {}
    Ok(())
}

/// Repeats `attempt` until it succeeds. False means that the other thread has ended.
#[inline]
fn spin(has_ended: &AtomicBool, mut attempt: impl FnMut() -> Result<bool>) -> Result<bool> {
    while !attempt()? {
        if has_ended.load(Relaxed) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn pin(core: usize) -> Result<()> {
    ensure!(core < CpuSet::MAX_CPU, "there is no core {core}");
    let mut set = CpuSet::new();
    set.set(core);
    sched_setaffinity(None, &set).with_context(|| format!("cannot pin a thread to core {core}"))
}
