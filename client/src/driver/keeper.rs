//! The keeper: a thread that writes to the socket while the application is busy elsewhere.
//!
//! The two threads share two cells, and neither ever waits for the other. Whoever swaps the [`Outlet`] out of its cell
//! may write. The application leaves output in the other cell, as [`Pending`]:
//!
//! - The application always puts back the `Pending` that it took, and the keeper never does.
//! - So an application that finds the cell empty knows that the keeper has been. It starts another `Pending`, and rings
//!   the keeper's bell. That is one system call for a whole burst.
//! - And a keeper that was rung and finds the cell empty knows that the application is adding to it, and comes back.
//! - The keeper takes `Pending` only while it has the outlet, so bytes cannot change places on their way.

use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_utils::atomic::AtomicCell;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use super::outlet::Outlet;
use crate::protocol::Pending;

/// How long the keeper lets a burst grow. With the time that it takes to wake, that makes about a millisecond.
const LINGER: Duration = Duration::from_micros(800);

/// Holds a value for whichever thread swaps it out first.
pub(super) type Cell<T> = AtomicCell<Option<Box<T>>>;

const _: () = assert!(Cell::<Outlet>::is_lock_free() && Cell::<Pending>::is_lock_free());

struct Shared {
    pending: Cell<Pending>,
    /// The `Pending` that the keeper last emptied, so that its buffers are used again.
    spare: Cell<Pending>,
    /// An eventfd.
    bell: OwnedFd,
    is_stopping: AtomicBool,
}

/// The application's side of the keeper. The thread ends when this is dropped.
pub(super) struct Keeper {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    /// Starts a keeper that also gives a sign of life at least once in each `heartbeat_interval`.
    pub(super) fn start(
        outlet: Arc<Cell<Outlet>>,
        socket: Arc<TcpStream>,
        heartbeat_interval: Duration,
    ) -> io::Result<Self> {
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let shared =
            Arc::new(Shared { pending: Cell::default(), spare: Cell::default(), bell, is_stopping: false.into() });
        let theirs = shared.clone();
        let thread = thread::Builder::new()
            .name("tickspool-keeper".into())
            .spawn(move || theirs.keep(&outlet, &socket, heartbeat_interval / 2))?;
        Ok(Self { shared, thread: Some(thread) })
    }

    /// Lets `change` work on the output that the keeper is about to write. If it is about to write none, this does
    /// nothing and gives `None`.
    #[inline]
    pub(super) fn if_armed<T>(&self, change: impl FnOnce(&mut Pending) -> T) -> Option<T> {
        let mut pending = self.shared.pending.take()?;
        let result = change(&mut pending);
        self.shared.pending.store(Some(pending));
        Some(result)
    }

    /// Gives the keeper the output that `fill` adds. Call it only after [`if_armed`](Self::if_armed) gave `None`.
    pub(super) fn arm<T>(&self, fill: impl FnOnce(&mut Pending) -> T) -> T {
        let mut pending = self.shared.spare.take().unwrap_or_default();
        let result = fill(&mut pending);
        self.shared.pending.store(Some(pending));
        self.shared.ring();
        result
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // The thread shares the socket, which stays open until it has gone. That takes one linger at most.
        self.shared.is_stopping.store(true, Ordering::Release);
        self.shared.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn ring(&self) {
        // This fails only when the counter is at its maximum, and then the bell is ringing already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// The keeper's thread.
    fn keep(&self, outlet_cell: &Cell<Outlet>, socket: &TcpStream, heartbeat_check_interval: Duration) {
        let mut heartbeat_check = Instant::now() + heartbeat_check_interval;
        let (mut is_armed, mut awaits_room) = (false, false);
        loop {
            if !is_armed {
                is_armed = self.sleep(awaits_room.then_some(socket), heartbeat_check);
            }
            if self.is_stopping.load(Ordering::Acquire) {
                return;
            }
            if is_armed {
                thread::sleep(LINGER);
            }
            let Some(mut outlet) = outlet_cell.take() else {
                // The application is writing. If it leaves anything behind, it arms the keeper.
                (awaits_room, heartbeat_check) = (false, heartbeat_check.max(Instant::now() + LINGER));
                continue;
            };
            if is_armed && let Some(mut pending) = self.pending.take() {
                outlet.collect(&mut pending);
                self.spare.store(Some(pending));
                is_armed = false;
            }
            outlet.write(|| None);
            let now = Instant::now();
            if now >= heartbeat_check {
                outlet.keep_alive();
                heartbeat_check = now + heartbeat_check_interval;
            }
            awaits_room = outlet.awaits_room();
            outlet_cell.store(Some(outlet));
        }
    }

    /// Sleeps until the bell rings, `full_socket` has room, or the deadline passes. Tells whether the bell has rung.
    fn sleep(&self, full_socket: Option<&TcpStream>, deadline: Instant) -> bool {
        let bell = PollFd::new(&self.bell, PollFlags::IN);
        let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        // A signal only ends the sleep early.
        let _ = match full_socket {
            Some(socket) => rustix::event::poll(&mut [bell, PollFd::new(socket, PollFlags::OUT)], timeout.as_ref()),
            None => rustix::event::poll(&mut [bell], timeout.as_ref()),
        };
        rustix::io::read(&self.bell, &mut [0; 8]).is_ok()
    }
}
