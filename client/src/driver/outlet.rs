//! The sending half of a connection, and the keeper that uses it while the application is busy.
//!
//! The outlet is a baton: whoever swaps it out of its cell may write, and nobody ever waits for it. It holds whole
//! events and the tail of one begun, so the keeper's heartbeat cannot land inside a message.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::{Buf, Bytes};
use crossbeam_utils::atomic::AtomicCell;
use rustix::net::{SendAncillaryBuffer, SendFlags};
use tickspool_wire::EventWriter;

/// The most buffers in one write.
const BUFFERS_MAX: usize = 16;

pub(super) type Baton = Arc<AtomicCell<Option<Box<Outlet>>>>;

const _: () = assert!(AtomicCell::<Option<Box<Outlet>>>::is_lock_free());

pub(super) struct Outlet {
    socket: Arc<TcpStream>,
    unsent: VecDeque<Bytes>,
    /// Whether anything was written since the keeper last looked.
    active: bool,
}

impl Outlet {
    pub(super) fn baton(socket: Arc<TcpStream>) -> Baton {
        Arc::new(AtomicCell::new(Some(Box::new(Self { socket, unsent: VecDeque::new(), active: true }))))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Writes until `more` has nothing or the socket is full, and tells whether any bytes went.
    ///
    /// An error is left for the next read to find, which first delivers what the broker had still sent.
    pub(super) fn write(&mut self, mut more: impl FnMut() -> Option<Bytes>) -> bool {
        let mut wrote = false;
        loop {
            if self.unsent.is_empty() {
                self.unsent.extend(std::iter::from_fn(&mut more).take(BUFFERS_MAX));
            }
            if self.unsent.is_empty() {
                return wrote;
            }
            let mut slices = [IoSlice::new(&[]); BUFFERS_MAX];
            slices.iter_mut().zip(&self.unsent).for_each(|(slice, bytes)| *slice = IoSlice::new(bytes));
            let (slices, control) = (&slices[..self.unsent.len()], &mut SendAncillaryBuffer::default());
            let Ok(mut count) = rustix::net::sendmsg(&self.socket, slices, control, SendFlags::NOSIGNAL) else {
                return wrote;
            };
            (wrote, self.active) = (true, true);
            while let Some(bytes) = self.unsent.pop_front_if(|bytes| bytes.len() <= count) {
                count -= bytes.len();
            }
            if let Some(bytes) = self.unsent.front_mut() {
                bytes.advance(count);
                return true;
            }
        }
    }

    fn keep_alive(&mut self) {
        let mut heartbeat = EventWriter::new();
        if !self.active && self.is_empty() {
            heartbeat.heartbeat_response();
        }
        self.write(|| (!heartbeat.is_empty()).then(|| heartbeat.take()));
        self.active = false;
    }
}

/// A thread that gives the broker a sign of life whenever the application has not. It ends when this is dropped.
pub(super) struct Keeper {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    pub(super) fn start(baton: Baton, interval: Duration) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("tickspool-keeper".into()).spawn(move || {
            while stopped.recv_timeout(interval / 2) == Err(RecvTimeoutError::Timeout) {
                if let Some(mut outlet) = baton.take() {
                    outlet.keep_alive();
                    baton.store(Some(outlet));
                }
            }
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // The thread shares the socket, which stays open until it has gone. It never blocks, so that is at once.
        if let (Ok(()), Some(thread)) = (self.stop.send(()), self.thread.take()) {
            let _ = thread.join();
        }
    }
}
