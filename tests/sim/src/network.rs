//! TCP connections and edge-triggered epoll, in memory.
//!
//! Bytes arrive in order, late, cut at any place, and altered if a fault says so.
//! A full buffer makes a write short. A socket is reported only when
//! something has changed, so whoever fails to drain one is never told again. Both ends are alike.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::rc::Rc;

use bytes::{Buf, Bytes, BytesMut};
use fastrand::Rng;
use tickspool_shard::Network;

use crate::env::{Env, NEVER};

#[derive(Clone, Copy, Debug)]
pub(crate) struct NetworkPlan {
    /// What one direction holds, on its way or unread.
    pub(crate) buffer_bytes: usize,
    pub(crate) delay_max: u64,
}

/// What one side receives, and what it has yet to be told.
struct End {
    /// Each with the time of its arrival.
    pieces: VecDeque<(u64, Bytes)>,
    /// How many of `pieces` can be read.
    arrived: usize,
    buffered_bytes: usize,
    /// Its last write was short, so room in the buffer is news.
    is_blocked: bool,
    /// When it is reported although nothing arrives.
    edge_at: u64,
    hangup_at: u64,
    /// Nothing reaches it before this time.
    held_until: u64,
    /// A bit flips in what is written to it once this many more bytes have passed.
    alters_after: Option<usize>,
    has_hung_up: bool,
    is_closed: bool,
}

struct Line {
    ends: [End; 2],
    plan: NetworkPlan,
    rng: Rng,
    is_cut: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Readiness {
    pub(crate) is_readable: bool,
    pub(crate) is_writable: bool,
    pub(crate) has_hung_up: bool,
}

/// One side of a connection, without owning it.
#[derive(Clone)]
pub(crate) struct Port {
    line: Rc<RefCell<Line>>,
    side: usize,
}

/// One side of a connection. Dropping it closes it.
pub(crate) struct Socket(Port);

pub(crate) fn socket_pair(plan: NetworkPlan, env: &mut Env) -> (Socket, Socket) {
    let end = || End {
        pieces: VecDeque::new(),
        arrived: 0,
        buffered_bytes: 0,
        is_blocked: false,
        edge_at: NEVER,
        hangup_at: NEVER,
        held_until: 0,
        alters_after: None,
        has_hung_up: false,
        is_closed: false,
    };
    let line = Rc::new(RefCell::new(Line { ends: [end(), end()], plan, rng: env.rng.fork(), is_cut: false }));
    (Socket(Port { line: Rc::clone(&line), side: 0 }), Socket(Port { line, side: 1 }))
}

impl std::ops::Deref for Socket {
    type Target = Port;

    fn deref(&self) -> &Port {
        &self.0
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let line = &mut *self.line.borrow_mut();
        line.ends[self.side].is_closed = true;
        if !line.is_cut {
            let peer = &mut line.ends[1 - self.side];
            peer.hangup_at = peer.pieces.back().map_or(0, |&(at, _)| at).max(peer.held_until);
        }
    }
}

impl Port {
    /// When it next has news.
    pub(crate) fn due(&self) -> u64 {
        let end = &self.line.borrow().ends[self.side];
        let arrival = end.pieces.get(end.arrived).map_or(NEVER, |&(at, _)| at);
        let hangup = if end.has_hung_up { NEVER } else { end.hangup_at };
        if end.is_closed { NEVER } else { arrival.min(hangup).min(end.edge_at) }
    }

    pub(crate) fn has_hung_up(&self) -> bool {
        self.line.borrow().ends[self.side].has_hung_up
    }

    /// Its state, if it has news.
    pub(crate) fn take_edge(&self, now: u64) -> Option<Readiness> {
        if self.due() > now {
            return None;
        }
        let line = &mut *self.line.borrow_mut();
        let is_writable = line.ends[1 - self.side].buffered_bytes < line.plan.buffer_bytes;
        let end = &mut line.ends[self.side];
        end.arrived = end.pieces.partition_point(|&(at, _)| at <= now);
        end.has_hung_up = end.hangup_at <= now;
        if end.edge_at <= now {
            end.edge_at = NEVER;
        }
        Some(Readiness { is_readable: end.arrived > 0, is_writable, has_hung_up: end.has_hung_up })
    }

    /// Hands at most `limit` bytes to `take`. Zero means the end of the stream.
    pub(crate) fn read(&self, now: u64, limit: usize, mut take: impl FnMut(&[u8])) -> io::Result<usize> {
        let line = &mut *self.line.borrow_mut();
        let (end, mut count) = (&mut line.ends[self.side], 0);
        while end.arrived > 0 && count < limit {
            let piece = &mut end.pieces[0].1;
            let length = piece.len().min(limit - count);
            take(&piece[..length]);
            piece.advance(length);
            count += length;
            end.arrived -= usize::from(end.pieces.pop_front_if(|(_, piece)| piece.is_empty()).is_some());
        }
        end.buffered_bytes -= count;
        match (count, end.has_hung_up, line.is_cut) {
            (0, false, _) => return Err(io::ErrorKind::WouldBlock.into()),
            (0, true, true) => return Err(io::ErrorKind::ConnectionReset.into()),
            _ => {}
        }
        let peer = &mut line.ends[1 - self.side];
        if std::mem::take(&mut peer.is_blocked) {
            peer.edge_at = peer.edge_at.min(now + line.rng.u64(1..=line.plan.delay_max));
        }
        Ok(count)
    }

    pub(crate) fn write(&self, now: u64, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let line = &mut *self.line.borrow_mut();
        if line.ends[self.side].has_hung_up {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let wanted: usize = slices.iter().map(|slice| slice.len()).sum();
        let count = wanted.min(line.plan.buffer_bytes - line.ends[1 - self.side].buffered_bytes);
        line.ends[self.side].is_blocked |= count < wanted;
        if count == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let peer = &mut line.ends[1 - self.side];
        peer.buffered_bytes += count;
        if line.is_cut || peer.is_closed {
            return Ok(count);
        }
        let mut bytes = Vec::with_capacity(count);
        slices.iter().for_each(|slice| bytes.extend_from_slice(&slice[..slice.len().min(count - bytes.len())]));
        if let Some(offset) = peer.alters_after {
            peer.alters_after = offset.checked_sub(count);
            bytes.get_mut(offset).into_iter().for_each(|byte| *byte ^= 1 << line.rng.u8(..8));
        }
        let mut bytes = Bytes::from(bytes);
        while !bytes.is_empty() {
            let length = if line.rng.u8(..4) == 0 { line.rng.usize(1..=bytes.len()) } else { bytes.len() };
            let at = (now + line.rng.u64(1..=line.plan.delay_max))
                .max(peer.pieces.back().map_or(0, |&(at, _)| at))
                .max(peer.held_until);
            peer.pieces.push_back((at, bytes.split_to(length)));
        }
        Ok(count)
    }

    /// Delays all that this side sends, as TCP does over a path that drops every packet for a while.
    pub(crate) fn hold(&self, now: u64, until: u64) {
        let peer = &mut self.line.borrow_mut().ends[1 - self.side];
        peer.held_until = peer.held_until.max(until);
        peer.pieces.iter_mut().filter(|(at, _)| *at > now).for_each(|(at, _)| *at = until.max(*at));
        if peer.hangup_at > now {
            peer.hangup_at = peer.hangup_at.max(until);
        }
    }

    /// Flips a bit of the byte that this side sends after `offset` more, as a faulty switch or network card would.
    pub(crate) fn alter(&self, offset: usize) {
        self.line.borrow_mut().ends[1 - self.side].alters_after = Some(offset);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.line.borrow().ends[self.side].is_closed
    }

    pub(crate) fn is_cut(&self) -> bool {
        self.line.borrow().is_cut
    }

    /// Loses all that is on its way. Each side finds out by itself within `unnoticed_max`, and writes into the void
    /// until then.
    pub(crate) fn cut(&self, env: &mut Env, unnoticed_max: u64) {
        let line = &mut *self.line.borrow_mut();
        line.is_cut = true;
        for end in &mut line.ends {
            end.pieces.retain(|&(at, _)| at <= env.now);
            end.hangup_at = end.hangup_at.min(env.within(unnoticed_max));
        }
    }
}

/// One shard's epoll descriptor.
#[derive(Default)]
pub(crate) struct Poller {
    watched: Vec<(u64, Port)>,
    now: u64,
    /// What has been read and written through it.
    pub(crate) moved_bytes: usize,
}

impl Poller {
    pub(crate) fn due(&self) -> u64 {
        self.watched.iter().map(|(_, port)| port.due()).min().unwrap_or(NEVER)
    }

    pub(crate) fn len(&self) -> u64 {
        self.watched.len() as u64
    }

    /// Begins a turn, and yields the sockets that have news.
    pub(crate) fn changes(&mut self, now: u64) -> impl Iterator<Item = (u64, Readiness)> {
        self.now = now;
        self.watched.retain(|(_, port)| !port.line.borrow().ends[port.side].is_closed);
        self.watched.iter().filter_map(move |(token, port)| Some((*token, port.take_edge(now)?)))
    }
}

impl Network for Poller {
    type Socket = Socket;

    fn watch(&mut self, socket: &mut Socket, token: u64) -> io::Result<()> {
        // A new registration reports the state that it finds.
        socket.line.borrow_mut().ends[socket.side].edge_at = self.now;
        self.watched.push((token, socket.0.clone()));
        Ok(())
    }

    fn unwatch(&mut self, socket: &Socket) {
        self.watched.retain(|(_, port)| !(Rc::ptr_eq(&port.line, &socket.line) && port.side == socket.side));
    }

    fn read(&mut self, socket: &mut Socket, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        assert!(buffer.capacity() - buffer.len() >= limit, "a read is longer than its buffer");
        socket.read(self.now, limit, |bytes| buffer.extend_from_slice(bytes)).inspect(|count| self.moved_bytes += count)
    }

    fn write(&mut self, socket: &mut Socket, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        socket.write(self.now, slices).inspect(|count| self.moved_bytes += count)
    }
}
