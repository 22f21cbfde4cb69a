//! One thread's sockets, doorbell, timer and ring, behind a single epoll descriptor.
//!
//! The executor then has one descriptor to watch however many clients there are, a connection moves between shards as
//! a plain descriptor, and a shard can sleep or spin without passing through the reactor.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use bytes::BytesMut;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use super::keepalive;
use crate::network::Network;

const EVENTS_MAX: usize = 256;
/// The token of whatever only ends a sleep. Connections count from 1.
const WAKE: u64 = 0;
const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// One epoll set, with a timer.
pub struct Sockets {
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    timer: OwnedFd,
    armed_for: u64,
}

/// A change in one socket.
#[expect(missing_docs, reason = "each is named for what it holds")]
pub struct Readiness {
    pub token: u64,
    pub is_readable: bool,
    pub is_writable: bool,
    pub has_hung_up: bool,
}

impl Sockets {
    /// Makes a set that holds only its timer.
    pub fn new() -> io::Result<Self> {
        let sockets = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(EVENTS_MAX),
            timer: timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?,
            armed_for: 0,
        };
        sockets.wake_on(&sockets.timer)?;
        Ok(sockets)
    }

    /// Has each new input on `source` end a sleep.
    pub fn wake_on(&self, source: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(WAKE), EventFlags::IN | EventFlags::ET)?)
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

    /// What has changed. With `block`, it waits for something to, or to be interrupted.
    pub fn changes(&mut self, block: bool) -> io::Result<impl Iterator<Item = Readiness>> {
        self.events.clear();
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), (!block).then_some(&ZERO)) {
            // A completion in the thread's io_uring interrupts the wait, and is itself the news.
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let changes = self.events.iter().map(|&epoll::Event { flags, data, .. }| Readiness {
            token: data.u64(),
            is_readable: flags.contains(EventFlags::IN),
            is_writable: flags.contains(EventFlags::OUT),
            has_hung_up: flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR),
        });
        Ok(changes.filter(|change| change.token != WAKE))
    }
}

impl AsFd for Sockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Network for Sockets {
    type Socket = TcpStream;

    fn watch(&mut self, socket: &TcpStream, token: u64) -> io::Result<()> {
        let interest = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(token), interest)?)
    }

    fn unwatch(&mut self, socket: &TcpStream) {
        // It can fail only for a socket that is not watched.
        let _ = epoll::delete(&self.epoll, socket);
    }

    fn is_unreachable(&self, socket: &TcpStream, silence: Duration) -> bool {
        keepalive::is_unreachable(socket, silence)
    }

    fn read(&mut self, socket: &TcpStream, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        let room = &mut buffer.spare_capacity_mut()[..limit];
        let count = retry_on_intr(|| {
            rustix::net::recv(socket, &mut *room, RecvFlags::empty()).map(|((read, _), _)| read.len())
        })?;
        // SAFETY: `recv` has initialised the first `count` bytes of the spare capacity, and returned them as a slice.
        unsafe { buffer.set_len(buffer.len() + count) };
        Ok(count)
    }

    fn write(&mut self, socket: &TcpStream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(retry_on_intr(|| match slices {
            [only] => rustix::net::send(socket, only, SendFlags::NOSIGNAL),
            _ => rustix::net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL),
        })?)
    }
}
