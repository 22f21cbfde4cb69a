//! Moves a protocol's output into one connection's socket: at once, or by way of the flusher.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::flusher::{Cell, Flusher};
use super::pending::Pending;
use super::send_buffer::SendBuffer;
use super::socket::Socket;
use crate::protocol::Protocol;

pub(super) struct Sender {
    buffer: Arc<Cell<SendBuffer>>,
    flusher: Option<Flusher>,
    /// Whether output has left the protocol, and was not yet in the socket when this thread last looked.
    has_backlog: bool,
    /// Whether the flusher had the send buffer at the last attempt to write.
    was_contended: bool,
}

impl Sender {
    pub(super) fn new(socket: Arc<Socket>) -> Self {
        let buffer = Arc::new(Cell::new(Some(Box::new(SendBuffer::new(socket)))));
        Self { buffer, flusher: None, has_backlog: false, was_contended: false }
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.has_backlog
    }

    pub(super) fn has_flusher(&self) -> bool {
        self.flusher.is_some()
    }

    pub(super) fn start_flusher(&mut self, socket: Arc<Socket>, heartbeat_interval: Duration) -> io::Result<()> {
        self.flusher = Some(Flusher::start(self.buffer.clone(), socket, heartbeat_interval)?);
        Ok(())
    }

    /// Ends the flusher. What it had yet to collect is left for the next [`write`](Self::write).
    pub(super) fn stop_flusher(&mut self) {
        let mut pending = Pending::default();
        if let Some(flusher) = self.flusher.take() {
            flusher.if_armed(|armed| std::mem::swap(armed, &mut pending));
        }
        if let Some(mut buffer) = self.buffer.take() {
            buffer.collect(&mut pending);
            self.buffer.store(Some(buffer));
        }
    }

    /// Tells the protocol how far its posts got on this connection. The others are still its to send.
    pub(super) fn close(mut self, protocol: &mut Protocol) {
        self.flusher = None;
        if let Some(buffer) = self.buffer.take() {
            protocol.note_sent(buffer.posts_end(), 0);
        }
    }

    /// Writes all the output that the socket takes, and leaves the rest to the flusher if there is one. False means
    /// that there was nothing to write, or no room.
    pub(super) fn write(&mut self, protocol: &mut Protocol, now: Duration) -> bool {
        if !self.has_backlog && !protocol.has_output() {
            return false;
        }
        let Some(mut buffer) = self.buffer.take() else {
            // The flusher has it for the length of one write, so a caller that waits should come straight back.
            self.hand_over(protocol, now);
            if std::mem::replace(&mut self.was_contended, true) {
                // The flusher may be waiting for this very core.
                std::thread::yield_now();
            }
            return true;
        };
        if let Some(flusher) = &self.flusher {
            flusher.if_armed(|pending| buffer.collect(pending));
        }
        let wrote = buffer.write(|| protocol.take_output(now));
        protocol.note_sent(buffer.posts_end(), buffer.waiting_control_bytes());
        (self.has_backlog, self.was_contended) = (!buffer.is_empty(), false);
        self.buffer.store(Some(buffer));
        if self.has_backlog {
            self.hand_over(protocol, now);
        }
        wrote
    }

    /// Has the flusher write all the protocol's output, as soon as the socket has room.
    fn hand_over(&mut self, protocol: &mut Protocol, now: Duration) {
        let Some(flusher) = &self.flusher else { return };
        let mut fill = |pending: &mut Pending| pending.take_output(protocol, now);
        flusher.if_armed(&mut fill).unwrap_or_else(|| flusher.arm(fill));
        self.has_backlog = true;
    }

    /// Lets `add` join the burst that the flusher is about to write, or start one unless the connection `is_idle`.
    /// `None` means that nothing was added, and that the caller should write for itself.
    #[inline]
    pub(super) fn join_burst<T>(
        &mut self,
        is_idle: impl FnOnce() -> bool,
        mut add: impl FnMut(&mut Pending) -> Option<T>,
    ) -> Option<T> {
        let flusher = self.flusher.as_ref()?;
        let added = flusher.if_armed(&mut add).unwrap_or_else(|| if is_idle() { None } else { flusher.arm(add) })?;
        self.has_backlog = true;
        Some(added)
    }
}
