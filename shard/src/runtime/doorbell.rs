//! Wakes a thread that has gone to sleep on its links.
//!
//! It is an eventfd rather than a task's waker, because glommio's wakers are not safe to drop on another thread.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};

use rustix::event::{EventfdFlags, eventfd};

use crate::peer::message::NodeId;
use crate::shard::Wake;

/// Aligned so that no other thread's writes share the flag's cache line.
#[repr(align(128))]
pub struct Doorbell {
    is_asleep: AtomicBool,
    event: OwnedFd,
}

impl Doorbell {
    fn new() -> io::Result<Self> {
        Ok(Self {
            is_asleep: AtomicBool::new(false),
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    /// Call after sending. It costs a system call only if the owner sleeps.
    pub fn ring(&self) {
        // Pairs with the fence in `may_sleep`: either the owner sees what was sent, or we see that it sleeps.
        fence(Ordering::SeqCst);
        if self.is_asleep.load(Ordering::Relaxed) && self.is_asleep.swap(false, Ordering::Relaxed) {
            self.ring_anyway();
        }
    }

    /// Always wakes the owner. Use it for something that the owner does not check before it sleeps.
    pub fn ring_anyway(&self) {
        // Only a counter at 2^64 - 1 refuses. It is never read, since each write is an edge for epoll.
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    /// Whether the owner may sleep until the descriptor has an edge. Follow with [`woke`](Self::woke) either way.
    pub fn may_sleep(&self, has_mail: impl FnOnce() -> bool) -> bool {
        self.is_asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        !has_mail()
    }

    /// The owner is running again.
    pub fn woke(&self) {
        self.is_asleep.store(false, Ordering::Relaxed);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// Every doorbell in the process.
pub struct Doorbells {
    /// By member, and then by shard.
    members: BTreeMap<NodeId, Vec<Doorbell>>,
    /// The node thread's.
    pub node: Doorbell,
}

impl Doorbells {
    /// Makes one for each shard of each member, and one for the node thread.
    pub fn new(shard_counts: impl Iterator<Item = (NodeId, usize)>) -> io::Result<Self> {
        let for_member = |(node, count)| Ok((node, (0..count).map(|_| Doorbell::new()).collect::<io::Result<_>>()?));
        Ok(Self { members: shard_counts.map(for_member).collect::<io::Result<_>>()?, node: Doorbell::new()? })
    }

    /// Those of one member's shards.
    pub fn of(&self, node: NodeId) -> &[Doorbell] {
        &self.members[&node]
    }

    /// Rings for a shard of the member `from`.
    pub fn ring(&self, from: NodeId, whom: Wake) {
        match whom {
            Wake::Node => self.node.ring(),
            Wake::Shard(shard) => self.of(from)[usize::from(shard.0)].ring(),
            Wake::Replica(node, partition) => self.of(node)[usize::from(partition.0) % self.of(node).len()].ring(),
        }
    }
}
