//! A shard's thread: a pinned glommio executor, and the one task on it that turns the shard.

use std::ffi::CString;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use glommio::io::{PollState, PollableFd};
use glommio::{LocalExecutorBuilder, Placement, PoolPlacement};
use rustix::event::{EventfdFlags, eventfd};
use tickspool_journal::DiskRequest;

use super::disk::{Disk, Progress, os_error};
use super::doorbell::Doorbells;
use super::ring::Ring;
use super::socket::{Readiness, Socket};
use super::sockets::Sockets;
use super::system;
use crate::config::ShardConfig;
use crate::partition::PartitionPlan;
use crate::shard::Shard;
use crate::wiring::ShardLinks;

/// glommio parks with work queued if this timer fires before a task has run, as it can when the process is paused.
/// With one task there is nothing to preempt, so it is set out of reach.
const PREEMPT_NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// All that a shard's thread needs.
#[expect(missing_docs, reason = "each is named for what it holds")]
pub struct ShardThread {
    pub name: String,
    pub core: usize,
    pub config: ShardConfig,
    /// Each with its directory.
    pub partitions: Vec<(PartitionPlan, PathBuf)>,
    pub links: ShardLinks<Socket>,
    pub doorbells: Arc<Doorbells>,
    pub spins: bool,
}

impl ShardThread {
    /// Runs on the calling thread until the shard has stopped.
    pub fn run(self) -> io::Result<()> {
        // The executor's helper thread, for the few calls that block, takes this thread's name and CPUs as they are
        // before the pinning.
        let executor = LocalExecutorBuilder::new(Placement::Fixed(self.core))
            .blocking_thread_pool_placement(PoolPlacement::Unbound(1))
            .preempt_timer(PREEMPT_NEVER)
            .make()
            .map_err(os_error)?;
        rustix::thread::set_name(&CString::new(self.name.as_str())?)?;
        executor.run(self.serve())
    }

    async fn serve(self) -> io::Result<()> {
        let Self { config, partitions, links, doorbells, spins, core, .. } = self;
        let (plans, disks): (_, Vec<_>) = partitions.into_iter().map(|(plan, path)| (plan, Disk::new(path))).unzip();
        let doorbell = &doorbells.of(config.node)[usize::from(config.shard.0)];
        let mut sockets = Sockets::new()?;
        sockets.wake_on(doorbell)?;
        let mut ring = Ring::new()?;
        ring.keep_workers_on(core);
        sockets.wake_on(&ring)?;
        let mut any_event = Signal::new(sockets.as_fd().try_clone_to_owned()?)?;
        // The reactor runs only while every task waits. Waiting for what is always there lets it run once.
        let mut reactor_turn = Signal::new(eventfd(1, EventfdFlags::CLOEXEC)?)?;
        let mut in_reactor = FuturesUnordered::new();
        let mut clock = system::Clock::default();
        let mut shard = Shard::new(config, plans, links, clock.now());

        while !shard.is_finished() {
            for Readiness { token, is_readable, is_writable, has_hung_up } in sockets.take_changes() {
                shard.socket_ready(token, is_readable, is_writable, has_hung_up);
            }
            doorbell.woke();
            while let Some(((partition, id), result)) = ring.next_finished() {
                shard.disk_done(partition, id, result.map_err(Into::into));
            }
            shard.take_input(&mut sockets, clock.now());
            let mut start_disk_work = |shard: &mut Shard<_>| {
                while let Some((partition, DiskRequest { id, op })) = shard.poll_disk() {
                    let disk = &disks[usize::from(partition.0 / config.shard_count)];
                    match disk.transfer(op) {
                        Ok(transfer) => ring.push((partition, id), transfer),
                        Err(op) => in_reactor.push(async move { (partition, id, disk.advance(op).await) }),
                    }
                }
                ring.submit()
            };
            if shard.has_urgent_disk_work() {
                start_disk_work(&mut shard)?;
            }
            shard.give_output(&mut sockets, |whom| doorbells.ring(config.node, whom));
            if shard.take_file_release() {
                close_all(&disks).await;
            }
            start_disk_work(&mut shard)?;

            let (deadline, now) = (shard.deadline(), system::monotonic_nanos());
            shard.end_turn(now);
            let is_idle = deadline > now && !shard.is_finished();
            let sleeps = !spins && is_idle && sockets.may_sleep() && doorbell.may_sleep(|| shard.has_mail());
            if sleeps {
                sockets.wake_by(deadline, now)?;
            }
            if spins && ring.is_busy() {
                // The kernel's worker that syncs runs on this core, and would wait for the end of a scheduler slice.
                std::thread::yield_now();
            }
            // A sleep in the reactor costs several more system calls, so it is only for when the reactor has work.
            let waits_here = is_idle && in_reactor.is_empty();
            if !in_reactor.is_empty() {
                let signal = if sleeps { &mut any_event } else { &mut reactor_turn };
                poll_fn(|context| {
                    let mut has_completion = false;
                    while let Poll::Ready(Some((partition, id, result))) = in_reactor.poll_next_unpin(context) {
                        match result {
                            Ok(Progress::Ready(transfer)) => ring.push((partition, id), transfer),
                            Ok(Progress::Done(reply)) => shard.disk_done(partition, id, Ok(reply)),
                            Err(error) => shard.disk_done(partition, id, Err(error.into())),
                        }
                        has_completion = true;
                    }
                    if has_completion { Poll::Ready(Ok(())) } else { signal.poll(context) }
                })
                .await?;
            }
            if spins {
                sockets.spin(now, if waits_here && !ring.is_busy() { deadline } else { now }, || shard.has_mail())?;
            } else {
                sockets.look(sleeps && waits_here, now)?;
            }
        }
        while in_reactor.next().await.is_some() {}
        drop(ring);
        close_all(&disks).await;
        Ok(())
    }
}

async fn close_all(disks: &[Disk]) {
    for disk in disks {
        disk.close().await;
    }
}

/// A descriptor that the reactor watches. A wait that is left unfinished stays registered for the next.
struct Signal {
    state: PollState,
    descriptor: PollableFd<OwnedFd>,
}

impl Signal {
    fn new(descriptor: OwnedFd) -> io::Result<Self> {
        Ok(Self { state: PollState::new(), descriptor: PollableFd::new(descriptor).map_err(os_error)? })
    }

    fn poll(&mut self, context: &mut std::task::Context<'_>) -> Poll<io::Result<()>> {
        self.descriptor.poll_readable(context, &mut self.state).map_err(os_error)
    }
}
