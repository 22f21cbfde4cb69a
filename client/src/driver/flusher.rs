//! The flusher: a thread that writes to the socket while the application is busy elsewhere.
//!
//! The two threads share two cells, and neither ever waits for the other. Whoever swaps the [`SendBuffer`] out of its
//! cell may write. The application leaves output in the other cell, as [`Pending`]:
//!
//! - The application always puts back the `Pending` that it took, and the flusher never does.
//! - So an application that finds the cell empty knows that the flusher took it. It starts another `Pending`, and
//!   wakes the flusher. That is one system call for a whole burst.
//! - And a flusher that was woken and finds the cell empty knows that the application is adding to it, and comes back.
//! - The flusher takes `Pending` only while it has the send buffer, so bytes cannot change places on their way.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_utils::atomic::AtomicCell;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use super::pending::Pending;
use super::send_buffer::SendBuffer;
use super::socket::Socket;

/// How long the flusher lets a burst grow. With the time that it takes to wake, that makes about a millisecond.
const LINGER: Duration = Duration::from_micros(800);
/// Wake-ups from shared memory are the application's to take, so the flusher finds room there by looking again. Its
/// pause doubles between these two for as long as it finds none.
const ROOM_PAUSE_MIN: Duration = Duration::from_micros(100);
const ROOM_PAUSE_MAX: Duration = Duration::from_millis(20);

/// Holds a value for whichever thread swaps it out first.
pub(super) type Cell<T> = AtomicCell<Option<Box<T>>>;

const _: () = assert!(Cell::<SendBuffer>::is_lock_free() && Cell::<Pending>::is_lock_free());

struct Shared {
    pending: Cell<Pending>,
    /// The `Pending` that the flusher last emptied, so that its buffers are used again.
    spare: Cell<Pending>,
    eventfd: OwnedFd,
    is_stopping: AtomicBool,
}

/// The application's side of the flusher. The thread ends when this is dropped.
pub(super) struct Flusher {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Flusher {
    /// Starts a flusher that also sends a heartbeat at least once in each `heartbeat_interval`.
    pub(super) fn start(
        buffer: Arc<Cell<SendBuffer>>,
        socket: Arc<Socket>,
        heartbeat_interval: Duration,
    ) -> io::Result<Self> {
        let eventfd = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let shared =
            Arc::new(Shared { pending: Cell::default(), spare: Cell::default(), eventfd, is_stopping: false.into() });
        let theirs = shared.clone();
        let thread = thread::Builder::new()
            .name("tickspool-flush".into())
            .spawn(move || theirs.run(&buffer, &socket, heartbeat_interval / 2))?;
        Ok(Self { shared, thread: Some(thread) })
    }

    /// Lets `change` work on the output that the flusher is about to write. If it is about to write none, this does
    /// nothing and gives `None`.
    #[inline]
    pub(super) fn if_armed<T>(&self, change: impl FnOnce(&mut Pending) -> T) -> Option<T> {
        let mut pending = self.shared.pending.take()?;
        let result = change(&mut pending);
        self.shared.pending.store(Some(pending));
        Some(result)
    }

    /// Gives the flusher the output that `fill` adds. Call it only after [`if_armed`](Self::if_armed) gave `None`.
    pub(super) fn arm<T>(&self, fill: impl FnOnce(&mut Pending) -> T) -> T {
        let mut pending = self.shared.spare.take().unwrap_or_default();
        let result = fill(&mut pending);
        self.shared.pending.store(Some(pending));
        self.shared.wake();
        result
    }
}

impl Drop for Flusher {
    fn drop(&mut self) {
        // The thread shares the socket, which stays open until it has gone. That takes one linger at most.
        self.shared.is_stopping.store(true, Ordering::Release);
        self.shared.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn wake(&self) {
        // This fails only when the counter is at its maximum, and then the flusher wakes anyway.
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }

    /// The flusher's thread.
    fn run(&self, buffer_cell: &Cell<SendBuffer>, socket: &Socket, heartbeat_check_interval: Duration) {
        let mut heartbeat_check = Instant::now() + heartbeat_check_interval;
        let (mut is_armed, mut awaits_room, mut room_pause) = (false, false, ROOM_PAUSE_MIN);
        loop {
            if !is_armed {
                is_armed = match socket {
                    Socket::Ipc(_) if awaits_room => self.sleep(None, Instant::now() + room_pause),
                    _ => self.sleep(awaits_room.then_some(socket), heartbeat_check),
                };
            }
            if self.is_stopping.load(Ordering::Acquire) {
                return;
            }
            if is_armed {
                thread::sleep(LINGER);
            }
            let Some(mut buffer) = buffer_cell.take() else {
                // The application is writing. If it leaves anything behind, it arms the flusher.
                (awaits_room, heartbeat_check) = (false, heartbeat_check.max(Instant::now() + LINGER));
                continue;
            };
            if is_armed && let Some(mut pending) = self.pending.take() {
                buffer.collect(&mut pending);
                self.spare.store(Some(pending));
                is_armed = false;
            }
            room_pause = if buffer.write(|| None) { ROOM_PAUSE_MIN } else { ROOM_PAUSE_MAX.min(2 * room_pause) };
            let now = Instant::now();
            if now >= heartbeat_check {
                buffer.keep_alive();
                heartbeat_check = now + heartbeat_check_interval;
            }
            awaits_room = buffer.awaits_room();
            buffer_cell.store(Some(buffer));
        }
    }

    /// Sleeps until it is woken, `full_socket` has room, or the deadline passes. Tells whether it was woken.
    fn sleep(&self, full_socket: Option<&Socket>, deadline: Instant) -> bool {
        let eventfd = PollFd::new(&self.eventfd, PollFlags::IN);
        let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        // A signal only ends the sleep early.
        let _ = match full_socket {
            Some(socket) => rustix::event::poll(&mut [eventfd, PollFd::new(socket, PollFlags::OUT)], timeout.as_ref()),
            None => rustix::event::poll(&mut [eventfd], timeout.as_ref()),
        };
        rustix::io::read(&self.eventfd, &mut [0; 8]).is_ok()
    }
}
