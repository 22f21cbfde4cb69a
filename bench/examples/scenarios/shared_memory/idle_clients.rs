//! What clients that are connected through shared memory cost while they do nothing.
//!
//! Each is a blocking client that reads an empty queue of its own, and whose flusher thread sends its heartbeats.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tickspool_bench::units::{grouped, time};
use tickspool_bench::{Durability, LocalBroker, Transport};
use tickspool_client::{Client, Queue, QueueOptions};

use crate::brokers::{at_most, median, process_counter};
use crate::idle::{SETTLING, await_quiet_disk};
use crate::rig::Rig;
use crate::runs::{Subject, paced};

const CROWD: usize = 1000;
/// Every client sends a heartbeat in this time.
const LIVE_DURATION: Duration = Duration::from_secs(3);

#[derive(Default)]
struct IdleClients(Vec<(Client, Queue)>);

impl IdleClients {
    fn grow_to(&mut self, count: usize, rig: &Rig, broker: &LocalBroker) -> Result<()> {
        for number in self.0.len()..count {
            rig.control.check()?;
            let mut client = Client::connect(broker.client_config().reconnect(false))?;
            let queue = client.open(format!("bmq://{}/idle-{number}", LocalBroker::DOMAIN), QueueOptions::reader())?;
            self.0.push((client, queue));
        }
        await_quiet_disk(broker, SETTLING, |duration| rig.rest(duration))
    }

    /// It fails unless the broker still answers each of them.
    fn leave(self) -> Result<()> {
        self.0.into_iter().try_for_each(|(mut client, queue)| {
            client.close_queue(queue).and_then(|()| client.close()).context("an idle client had lost its connection")
        })
    }
}

/// A live queue's median latency with and without the idle clients, and the broker's memory for each of them.
pub(crate) fn beside_live_queue(rig: &Rig, rounds: u32) -> Result<()> {
    let workload = paced(Transport::Ipc, LIVE_DURATION);
    let (mut ratios, mut shared, mut private) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        let (subject, mut clients) = (Subject::polling(rig, &workload)?, IdleClients::default());
        let live_p50 = || subject.run(rig, &workload).map(|outcome| outcome.delivery.percentile_ns(50.0));
        let kib = |field| process_counter(&subject.broker, "status", field).map(|kib| kib as f64);
        await_quiet_disk(&subject.broker, SETTLING, |duration| rig.rest(duration))?;
        let (shared_before, private_before) = (kib("RssShmem")?, kib("RssAnon")?);
        let alone = live_p50()?;
        clients.grow_to(CROWD, rig, &subject.broker)?;
        shared.push((kib("RssShmem")? - shared_before) / CROWD as f64);
        private.push((kib("RssAnon")? - private_before) / CROWD as f64);
        let crowded = live_p50()?;
        clients.leave()?;
        println!("p50 {} alone, and {} beside {} idle clients", time(alone), time(crowded), grouped(CROWD as u64));
        ratios.push(crowded / alone);
    }
    let (shared, private) = (median(shared), median(private));
    println!(
        "\nfor each idle client and its queue: {shared:.0} KiB of shared memory, and {private:.0} KiB of the broker's own"
    );
    at_most("median ratio", median(ratios), 1.2);
    Ok(())
}

/// The CPU time of a broker without `--poll`, as the idle clients grow in number.
pub(crate) fn cpu_time(rig: &Rig, duration: Duration) -> Result<()> {
    let subject = Subject::start(rig, &paced(Transport::Ipc, duration), Durability::InMemory, false)?;
    let cpu_so_far = || subject.broker.cpu_time().context("the broker has no CPU clock");
    let mut clients = IdleClients::default();
    for count in [1, 100, CROWD] {
        clients.grow_to(count, rig, &subject.broker)?;
        let (began, before) = (Instant::now(), cpu_so_far()?);
        rig.rest(duration)?;
        let percent = 100.0 * (cpu_so_far()? - before).div_duration_f64(began.elapsed());
        at_most(&format!("percent of one core with {} idle", grouped(count as u64)), percent, 1.0);
    }
    clients.leave()
}
