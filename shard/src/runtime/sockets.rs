//! One thread's sockets, doorbell, timer and ring, behind a single epoll descriptor.
//!
//! The executor then has one descriptor to watch however many clients there are, a connection moves between shards as
//! a plain descriptor, and a shard can sleep or spin without passing through the reactor.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use super::ipc_poller::IpcPoller;
use super::keepalive;
use super::socket::{Readiness, Socket, Transport};
use super::system::monotonic_nanos;
use crate::network::Network;

const EVENTS_MAX: usize = 256;
/// The token of whatever only ends a sleep. Connections count from 1.
const WAKE: u64 = 0;
/// Marks an event's data as a slot of the [`IpcPoller`], and not a token.
const IPC_SLOT: u64 = 1 << 63;
const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
/// A thread that spins on shared memory asks epoll only this often, unless TCP is in use too.
const EPOLL_INTERVAL_NANOS: u64 = 25_000;
/// TCP counts as in use for this long after a socket's last event.
const TCP_IN_USE_NANOS: u64 = 20_000_000;
/// A look at shared memory takes less time than a reading of the clock.
const LOOKS_PER_CLOCK_READING: usize = 16;

/// One epoll set with a timer, and the clients in shared memory.
pub struct Sockets {
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    timer: OwnedFd,
    armed_for: u64,
    ipc: IpcPoller,
    changes: Vec<Readiness>,
    epoll_due: u64,
    tcp_in_use_until: u64,
}

impl Sockets {
    /// Makes a set that holds only its timer.
    pub fn new() -> io::Result<Self> {
        let sockets = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(EVENTS_MAX),
            timer: timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?,
            armed_for: 0,
            ipc: IpcPoller::default(),
            changes: Vec::new(),
            epoll_due: 0,
            tcp_in_use_until: 0,
        };
        sockets.wake_on(&sockets.timer)?;
        Ok(sockets)
    }

    /// Has each new input on `source` end a sleep.
    pub fn wake_on(&self, source: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(WAKE), EventFlags::IN | EventFlags::ET)?)
    }

    /// Undoes [`wake_on`](Self::wake_on).
    pub fn forget(&self, source: impl AsFd) {
        // It can fail only for a source that is not in the set.
        let _ = epoll::delete(&self.epoll, source);
    }

    /// Sees to it that a sleep ends by `deadline`. It may end sooner: moving the timer back would cost a system call
    /// for nearly every message, and an early turn costs less.
    pub fn wake_by(&mut self, deadline: u64, now: u64) -> io::Result<()> {
        if deadline < self.armed_for || self.armed_for <= now {
            let it_value =
                Timespec { tv_sec: (deadline / 1_000_000_000) as i64, tv_nsec: (deadline % 1_000_000_000) as _ };
            timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &Itimerspec { it_interval: ZERO, it_value })?;
            self.armed_for = deadline;
        }
        Ok(())
    }

    /// Whether no change is waiting, and the next will end a sleep.
    pub(super) fn may_sleep(&mut self) -> bool {
        self.changes.is_empty() && self.ipc.may_sleep()
    }

    /// Finds what has changed. With `block`, it waits for something to, or to be interrupted.
    pub fn look(&mut self, block: bool, now: u64) -> io::Result<()> {
        self.ask_epoll(block, now)?;
        self.ipc.poll(now, &mut self.changes);
        Ok(())
    }

    /// Spins until something has changed, `has_mail` holds or the deadline has passed. It looks at least once.
    pub(super) fn spin(&mut self, mut now: u64, deadline: u64, has_mail: impl Fn() -> bool) -> io::Result<()> {
        loop {
            let is_only_ipc = self.ipc.is_polling() && now >= self.tcp_in_use_until;
            if !is_only_ipc || now >= self.epoll_due {
                self.ask_epoll(false, now)?;
            }
            for _ in 0..if is_only_ipc { LOOKS_PER_CLOCK_READING } else { 1 } {
                self.ipc.poll(now, &mut self.changes);
                if !self.changes.is_empty() || now >= deadline || has_mail() {
                    return Ok(());
                }
                std::hint::spin_loop();
            }
            now = monotonic_nanos();
        }
    }

    /// The changes that have been found.
    pub(super) fn take_changes(&mut self) -> impl Iterator<Item = Readiness> {
        self.changes.drain(..)
    }

    fn ask_epoll(&mut self, block: bool, now: u64) -> io::Result<()> {
        self.events.clear();
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), (!block).then_some(&ZERO)) {
            // A completion in the thread's io_uring interrupts the wait, and is itself the news.
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        for &epoll::Event { flags, data, .. } in &self.events {
            let has_hung_up = flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
            match data.u64() {
                WAKE => {}
                slot @ IPC_SLOT.. => self.changes.extend(self.ipc.woken((slot - IPC_SLOT) as usize, has_hung_up)),
                token => {
                    let (is_readable, is_writable) = (flags.contains(EventFlags::IN), flags.contains(EventFlags::OUT));
                    self.changes.push(Readiness { token, is_readable, is_writable, has_hung_up });
                    self.tcp_in_use_until = now + TCP_IN_USE_NANOS;
                }
            }
        }
        self.epoll_due = now + EPOLL_INTERVAL_NANOS;
        self.ipc.review(now);
        Ok(())
    }
}

impl AsFd for Sockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Network for Sockets {
    type Socket = Socket;

    fn watch(&mut self, socket: &mut Socket, token: u64) -> io::Result<()> {
        let input = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        if let Transport::Tls(.., known) = &mut socket.0 {
            *known = token;
        }
        let Transport::Ipc(stream, slot) = &mut socket.0 else {
            return Ok(epoll::add(&self.epoll, socket, EventData::new_u64(token), input | EventFlags::OUT)?);
        };
        *slot = self.ipc.insert(Arc::clone(stream), token);
        let added = epoll::add(&self.epoll, stream, EventData::new_u64(IPC_SLOT + *slot as u64), input);
        Ok(added.inspect_err(|_| self.ipc.remove(*slot))?)
    }

    fn unwatch(&mut self, socket: &Socket) {
        self.forget(socket);
        if let Transport::Ipc(_, slot) = socket.0 {
            self.ipc.remove(slot);
        }
    }

    fn is_unreachable(&self, socket: &Socket, silence: Duration) -> bool {
        match &socket.0 {
            Transport::Tcp(socket) | Transport::Tls(socket, ..) => keepalive::is_unreachable(socket, silence),
            Transport::Ipc(..) => false,
        }
    }

    #[inline]
    fn read(&mut self, socket: &mut Socket, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        let outcome = socket.read(buffer, limit);
        match socket.0 {
            _ if outcome.as_ref().is_ok_and(|&count| count == limit) => {}
            Transport::Ipc(_, slot) => self.ipc.await_input(slot),
            // A short read does not show that this socket is empty, and epoll has no further edge to report.
            Transport::Tls(_, ref layer, token) if layer.may_have_more() => {
                self.changes.push(Readiness { token, is_readable: true, is_writable: false, has_hung_up: false });
            }
            _ => {}
        }
        outcome
    }

    #[inline]
    fn write(&mut self, socket: &mut Socket, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let outcome = socket.write(slices);
        if let Transport::Ipc(_, slot) = socket.0
            && !outcome.as_ref().is_ok_and(|&count| count == slices.iter().map(|slice| slice.len()).sum::<usize>())
        {
            self.ipc.await_room(slot);
        }
        outcome
    }
}
