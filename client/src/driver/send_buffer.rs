//! The sending half of a socket, and the bytes that are on their way into it.
//!
//! The send buffer holds whole events and the tail of one that was begun, so whichever thread writes next cannot put
//! its bytes inside a message.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use tickspool_wire::EventWriter;

use super::pending::Pending;
use super::socket::Socket;
use crate::protocol::Chunk;

/// The most buffers in one write.
const BUFFERS_MAX: usize = 16;

pub(super) struct SendBuffer {
    socket: Arc<Socket>,
    /// The buffers of the write that is under way. Their posts count as sent.
    writing: VecDeque<Bytes>,
    /// What comes after them. The protocol still counts it toward its limits on posts and confirms.
    waiting: VecDeque<Chunk>,
    /// The bytes in `waiting` that are not posts.
    waiting_control_bytes: usize,
    /// The token after the last post that has reached `writing`.
    posts_end: u64,
    /// Whether anything was written since the flusher last looked.
    is_active: bool,
    has_failed: bool,
}

impl SendBuffer {
    pub(super) fn new(socket: Arc<Socket>) -> Self {
        Self {
            socket,
            writing: VecDeque::new(),
            waiting: VecDeque::new(),
            waiting_control_bytes: 0,
            posts_end: 0,
            is_active: true,
            has_failed: false,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.writing.is_empty() && self.waiting.is_empty()
    }

    /// Whether bytes wait for room in the socket. A socket that has failed is always ready, and never takes them.
    pub(super) fn awaits_room(&self) -> bool {
        !self.is_empty() && !self.has_failed
    }

    pub(super) fn posts_end(&self) -> u64 {
        self.posts_end
    }

    pub(super) fn waiting_control_bytes(&self) -> usize {
        self.waiting_control_bytes
    }

    /// Empties `pending` into the send buffer.
    pub(super) fn collect(&mut self, pending: &mut Pending) {
        for chunk in pending.drain() {
            self.waiting_control_bytes += chunk.control_bytes();
            self.waiting.push_back(chunk);
        }
    }

    /// Writes what waits here and then what `more` gives, until there is nothing or the socket is full. Tells whether
    /// any bytes went, or could go at another try.
    ///
    /// An error is left for the next read to find, which first delivers what the broker had still sent.
    pub(super) fn write(&mut self, mut more: impl FnMut() -> Option<Chunk>) -> bool {
        let mut wrote = false;
        loop {
            if self.writing.is_empty() {
                self.begin_write(&mut more);
            }
            if self.writing.is_empty() {
                return wrote;
            }
            let mut slices = [IoSlice::new(&[]); BUFFERS_MAX];
            slices.iter_mut().zip(&self.writing).for_each(|(slice, bytes)| *slice = IoSlice::new(bytes));
            let sent = self.socket.write(&slices[..self.writing.len()]);
            if sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {
                self.has_failed = false;
                return true;
            }
            self.has_failed = sent.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock);
            let Ok(mut count) = sent else { return wrote };
            (wrote, self.is_active) = (true, true);
            while let Some(bytes) = self.writing.pop_front_if(|bytes| bytes.len() <= count) {
                count -= bytes.len();
            }
            if let Some(bytes) = self.writing.front_mut() {
                bytes.advance(count);
                return true;
            }
        }
    }

    fn begin_write(&mut self, mut more: impl FnMut() -> Option<Chunk>) {
        while self.writing.len() < BUFFERS_MAX {
            let waited = self.waiting.pop_front().inspect(|chunk| self.waiting_control_bytes -= chunk.control_bytes());
            let Some(chunk) = waited.or_else(&mut more) else { return };
            self.posts_end = chunk.posts_end.unwrap_or(self.posts_end);
            self.writing.push_back(chunk.bytes);
        }
    }

    /// Sends a heartbeat, unless something was written since the last call, or by it.
    pub(super) fn keep_alive(&mut self) {
        if !std::mem::take(&mut self.is_active) && self.is_empty() {
            let mut heartbeat = EventWriter::new();
            heartbeat.heartbeat_response();
            self.writing.push_back(heartbeat.take());
            self.write(|| None);
        }
    }
}
