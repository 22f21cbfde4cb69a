//! Holds new connections until their first request has arrived, so that silent and slow ones keep nobody else waiting.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use bytes::BytesMut;
use tickspool_shard::runtime::Sockets;

use super::entrance::Arrival;

/// A request that fills this many bytes is handed on as it is, for its reader to judge.
const REQUEST_BYTES_MAX: usize = 8 << 10;

/// Non-blocking connections in order of arrival. When it is full, a newcomer takes the place of the oldest.
pub(super) struct Lobby {
    waiting: VecDeque<Waiting>,
    capacity: usize,
    patience_nanos: u64,
}

struct Waiting {
    client: Arrival,
    deadline: u64,
}

impl Lobby {
    pub(super) fn new(capacity: usize, patience: Duration) -> Self {
        Self { waiting: VecDeque::new(), capacity, patience_nanos: patience.as_nanos() as u64 }
    }

    /// Takes a connection, whose input then wakes `sockets`. Returns the one that made room for it if that one's
    /// request has come, and otherwise closes that one.
    pub(super) fn admit(&mut self, client: Arrival, sockets: &mut Sockets, now: u64) -> Option<Arrival> {
        sockets.wake_on(&client.socket).ok()?;
        self.waiting.push_back(Waiting { client, deadline: now + self.patience_nanos });
        let is_overfull = self.waiting.len() > self.capacity;
        let mut oldest = self.waiting.pop_front_if(|_| is_overfull)?;
        oldest.has_request().unwrap_or(false).then(|| oldest.leave(sockets))
    }

    /// Returns the connections whose requests have come, still unread. It closes those that have ended or are overdue.
    pub(super) fn take_ready(&mut self, sockets: &mut Sockets, now: u64) -> Vec<Arrival> {
        let mut ready = Vec::new();
        for mut waiting in std::mem::take(&mut self.waiting) {
            match waiting.has_request() {
                Ok(true) => ready.push(waiting.leave(sockets)),
                Ok(false) if now < waiting.deadline => self.waiting.push_back(waiting),
                Ok(false) | Err(_) => {}
            }
        }
        ready
    }

    /// When the oldest connection will be overdue.
    pub(super) fn deadline(&self) -> Option<u64> {
        self.waiting.front().map(|oldest| oldest.deadline)
    }

    /// Closes every connection.
    pub(super) fn clear(&mut self) {
        self.waiting.clear();
    }
}

impl Waiting {
    fn has_request(&mut self) -> io::Result<bool> {
        let mut bytes = BytesMut::new();
        match self.client.socket.peek(&mut bytes, REQUEST_BYTES_MAX) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => Ok(count == REQUEST_BYTES_MAX || !matches!(tickspool_wire::frame(&bytes), Ok(None))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn leave(self, sockets: &mut Sockets) -> Arrival {
        sockets.forget(&self.client.socket);
        self.client
    }
}
