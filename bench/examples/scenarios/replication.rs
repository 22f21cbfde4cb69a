//! What three replicas cost, and what a producer sees when one of them goes away and comes back.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tickspool_bench::units::time;
use tickspool_bench::{Clients, Link, LocalBroker, Outcome, Rate, Replicas, Workload};
use tickspool_client::{Config, Error, PollClient, QueueOptions, Subscription};

use crate::backlog_clients::{PAYLOAD_BYTES, Producer, spin};
use crate::brokers::{GIB, at_least, at_most, median_of};
use crate::rig::Rig;

const OVER_RINGS: Replicas = Replicas { count: 3, link: Link::Rings };
pub(crate) const OVER_TCP: Replicas = Replicas { count: 3, link: Link::Tcp };
const ROOMY_JOURNAL: u64 = 16 * GIB;
/// The rate at which three nodes' latency is the baseline for that at half of their highest rate.
const LIGHT_RATE: u64 = 50_000;

/// What happens to a leader.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Fault {
    /// SIGKILL
    Killed,
    /// SIGSTOP
    Frozen,
    /// SIGTERM
    Stopped,
}

struct Round {
    /// Messages a second: of one replica, of three over rings, and of three over TCP.
    rates: [f64; 3],
    /// Of three over TCP: at [`LIGHT_RATE`], and at half of their highest rate.
    p50_ns: [f64; 2],
}

pub(crate) fn compare(rig: &Rig, rounds: u32, duration: Duration) -> Result<()> {
    let mut all = Vec::new();
    for round in 1..=rounds {
        let highest = |replicas| Ok::<_, anyhow::Error>(run(rig, replicas, Rate::Max, duration)?.messages_per_second);
        let p50_ns =
            |rate| run(rig, OVER_TCP, Rate::PerSecond(rate), duration).map(|it| it.delivery.percentile_ns(50.0));
        let (one, rings, tcp) = (highest(Replicas::ONE)?, highest(OVER_RINGS)?, highest(OVER_TCP)?);
        println!("round {round}: one replica {one:.0} a second, three over rings {rings:.0}, three over TCP {tcp:.0}");
        let half = (tcp as u64 / 2).max(1);
        let (light, loaded) = (p50_ns(LIGHT_RATE)?, p50_ns(half)?);
        println!("  p50 over TCP: {} at {LIGHT_RATE} a second, {} at {half}", time(light), time(loaded));
        all.push(Round { rates: [one, rings, tcp], p50_ns: [light, loaded] });
    }
    println!();
    for (index, replicas, target) in [(1, OVER_RINGS, 0.2), (2, OVER_TCP, 0.55)] {
        let share = median_of(&all, |it| it.rates[index] / it.rates[0]);
        at_least(&format!("median rate of {replicas}, over that of one"), share, target);
    }
    let what = format!("median p50 of {OVER_TCP} at half their highest rate, over that at {LIGHT_RATE} a second");
    at_most(&what, median_of(&all, |it| it.p50_ns[1] / it.p50_ns[0]), 3.0);
    Ok(())
}

pub(crate) fn peak_rate(rig: &Rig, replicas: Replicas) -> Result<f64> {
    Ok(run(rig, replicas, Rate::Max, Duration::from_secs(3))?.messages_per_second)
}

fn run(rig: &Rig, replicas: Replicas, rate: Rate, duration: Duration) -> Result<Outcome> {
    let (folder, mut workload) = (rig.folder()?, Workload::default());
    (workload.rate, workload.duration) = (rate, duration);
    let cluster = rig.start_cluster(folder.path(), replicas, ROOMY_JOURNAL)?;
    rig.run(&workload, &mut Clients::connect_cluster(&cluster, &workload, &rig.control)?)
}

pub(crate) fn failover(rig: &Rig, rounds: u32, faults: &[Fault]) -> Result<()> {
    println!("the longest time without an ACK, in ms");
    for fault in faults {
        // A client of a frozen node must itself notice that the node is silent, which takes longer.
        let (fault, signal, targets_ms) = match fault {
            Fault::Killed => ("killed", Signal::KILL, [1000.0, 1000.0]),
            Fault::Frozen => ("frozen", Signal::STOP, [300.0, 1000.0]),
            Fault::Stopped => ("stopped", Signal::TERM, [100.0, 100.0]),
        };
        for ((place, node), target_ms) in [("another node", 2), ("the leader's node", 0)].into_iter().zip(targets_ms) {
            let pause = |_| Ok(pause_after(rig, signal, node)?.as_secs_f64() * 1e3);
            let pauses = (0..rounds).map(pause).collect::<Result<Vec<_>>>()?;
            let what = format!("leader {fault}, producer on {place}: {pauses:.0?}; the longest");
            at_most(&what, pauses.iter().copied().fold(0.0, f64::max), target_ms);
        }
    }
    Ok(())
}

/// Signals the leader of a new cluster while a feed goes through `node`.
fn pause_after(rig: &Rig, signal: Signal, node: usize) -> Result<Duration> {
    const RATE: f64 = 1000.0;
    const ACKS_AFTER: u64 = 300;
    let folder = rig.folder()?;
    // Small segments are quickly prepared, which is then over before the signal.
    let cluster = rig.start_cluster(folder.path(), OVER_TCP, GIB / 8)?;
    let addresses = cluster.nodes().iter().cycle().skip(node).take(3).map(LocalBroker::address);
    let feed = Feed::default();
    feed.beside(rig, Config::with_brokers(addresses), RATE, || {
        // At no fixed point between two heartbeats.
        feed.await_acks(rig, fastrand::u64(400..600))?;
        feed.longest_gap_us.store(0, Relaxed);
        send(&cluster.nodes()[0], signal)?;
        feed.await_acks(rig, ACKS_AFTER)?;
        // Those may all have been one burst, for what was posted during the pause.
        feed.await_acks(rig, ACKS_AFTER)?;
        Ok(Duration::from_micros(feed.longest_gap_us.load(Relaxed)))
    })
}

pub(crate) fn rejoin(rig: &Rig, downtime: Duration, journal_bytes: u64, backlog: u64) -> Result<()> {
    const WINDOW: Duration = Duration::from_secs(3);
    const TIMEOUT: Duration = Duration::from_secs(600);
    let rate = peak_rate(rig, OVER_TCP)? / 2.0;
    let folder = rig.folder()?;
    let mut cluster = rig.start_cluster(folder.path(), OVER_TCP, journal_bytes)?;
    // The first node is the preferred leader, so this also shows that it leads only once it has caught up.
    send(&cluster.nodes()[0], Signal::TERM)?;
    let producer = Producer::connect(&cluster.nodes()[1], 1)?;
    rig.generate(|| producer.fill(backlog, &rig.control))?;
    println!("{rate:.0} messages a second, beside a backlog of {backlog}; one node is down for {downtime:?}");

    let feed = Feed::default();
    feed.beside(rig, cluster.nodes()[1].address().into(), rate, || {
        let share_since =
            |(at, acked): (Instant, u64)| (feed.now().1 - acked) as f64 / at.elapsed().as_secs_f64() / rate;
        let down = feed.now();
        rig.rest(downtime)?;
        println!("ACKed while it was down: {:.2} of the offered rate", share_since(down));

        let (started, mut window, mut worst) = (feed.now(), feed.now(), f64::MAX);
        cluster.restart(0, &Workload::default(), &rig.control)?;
        let mut caught_up = None;
        loop {
            rig.rest(Duration::from_millis(250))?;
            if window.0.elapsed() >= WINDOW {
                worst = worst.min(share_since(std::mem::replace(&mut window, feed.now())));
            }
            let status = cluster.status(1)?;
            if status.leader() == Some(0) {
                break;
            }
            caught_up = caught_up.or(status.is_healthy().then(|| (started.0.elapsed(), share_since(started))));
            ensure!(started.0.elapsed() < TIMEOUT, "the node has not caught up");
        }
        let (time, share) = caught_up.ok_or_else(|| anyhow::anyhow!("the node led before it had caught up"))?;
        let log = std::fs::read_to_string(folder.path().join("node-2/broker.log"))?;
        let source = if log.contains("SNAPSHOT_SENT") { "a snapshot" } else { "the log" };
        println!("it caught up from {source} in {time:.1?}, and led after {:.1?}", started.0.elapsed());
        println!(
            "ACKed in the worst {WINDOW:?} until it led: {:.2} of the offered rate",
            worst.min(share_since(started))
        );
        at_least("ACKed while it caught up, over the offered rate", share, 0.9);
        Ok(())
    })
}

fn send(broker: &LocalBroker, signal: Signal) -> Result<()> {
    let process = Pid::from_raw(broker.process_id().try_into()?).expect("a child's id is positive");
    Ok(kill_process(process, signal)?)
}

/// One client that posts on schedule, and consumes what it posts. Unlike `tickspool bench`, it may lose its node.
#[derive(Default)]
struct Feed {
    acked: AtomicU64,
    longest_gap_us: AtomicU64,
    is_ending: AtomicBool,
}

impl Feed {
    const IN_FLIGHT_MAX: u64 = 65_536;

    /// Runs on the generator's core during `work`. Every message must be ACKed, and first delivered in order.
    fn beside<T>(&self, rig: &Rig, config: Config, rate: f64, work: impl FnOnce() -> Result<T>) -> Result<T> {
        std::thread::scope(|scope| {
            let feeding = scope.spawn(|| {
                let outcome = rig.generate(|| self.run(rig, config, rate));
                self.is_ending.store(true, Relaxed);
                outcome
            });
            let outcome = work();
            self.is_ending.store(true, Relaxed);
            feeding.join().expect("the feed does not panic").and(outcome)
        })
    }

    fn now(&self) -> (Instant, u64) {
        (Instant::now(), self.acked.load(Relaxed))
    }

    fn await_acks(&self, rig: &Rig, count: u64) -> Result<()> {
        let target = self.acked.load(Relaxed) + count;
        while self.acked.load(Relaxed) < target && !self.is_ending.load(Relaxed) {
            rig.rest(Duration::from_millis(5))?;
        }
        Ok(())
    }

    fn run(&self, rig: &Rig, config: Config, rate: f64) -> Result<()> {
        let mut client = PollClient::connect(config)?;
        let options =
            QueueOptions::read_write().subscribe(Subscription::all().max_unconfirmed_messages(Self::IN_FLIGHT_MAX));
        let queue = client.open(format!("bmq://{}/feed", LocalBroker::DOMAIN), options)?;
        let (began, mut payload) = (Instant::now(), [b'.'; PAYLOAD_BYTES]);
        let (mut posted, mut acked, mut received, mut acked_at) = (0, 0, 0, began);
        spin(&rig.control, || {
            let is_ending = self.is_ending.load(Relaxed);
            let due = if is_ending { 0 } else { (began.elapsed().as_secs_f64() * rate) as u64 };
            while posted < due.min(acked + Self::IN_FLIGHT_MAX) {
                payload[..8].copy_from_slice(&posted.to_le_bytes());
                client.post(queue, &payload)?;
                posted += 1;
            }
            client.poll()?;
            let before = (acked, received);
            while let Some(ack) = client.next_ack() {
                ack.result()?;
                acked += 1;
            }
            if acked > before.0 {
                let gap = std::mem::replace(&mut acked_at, Instant::now()).elapsed();
                self.longest_gap_us.fetch_max(gap.as_micros() as u64, Relaxed);
                self.acked.store(acked, Relaxed);
            }
            while let Some(message) = client.next_message().transpose()? {
                let number = u64::from_le_bytes(message.payload()[..8].try_into()?);
                ensure!(number <= received, "message {received} is missing or out of order");
                received = received.max(number + 1);
                client
                    .confirm(&message)
                    .or_else(|error| if error == Error::NotConnected { Ok(()) } else { Err(error) })?;
            }
            Ok((!is_ending || acked.min(received) < posted).then_some((acked, received) != before))
        })
    }
}
