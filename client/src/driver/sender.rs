//! Moves a protocol's output into one connection's socket: at once, or by way of the keeper.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use super::keeper::{Cell, Keeper};
use super::outlet::Outlet;
use crate::protocol::{Pending, Protocol};

pub(super) struct Sender {
    outlet: Arc<Cell<Outlet>>,
    keeper: Option<Keeper>,
    /// Whether output has left the protocol, and was not yet in the socket when this thread last looked.
    has_backlog: bool,
    /// Whether the keeper had the outlet at the last attempt to write.
    was_contended: bool,
}

impl Sender {
    pub(super) fn new(socket: Arc<TcpStream>) -> Self {
        let outlet = Arc::new(Cell::new(Some(Box::new(Outlet::new(socket)))));
        Self { outlet, keeper: None, has_backlog: false, was_contended: false }
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.has_backlog
    }

    pub(super) fn has_keeper(&self) -> bool {
        self.keeper.is_some()
    }

    pub(super) fn start_keeper(&mut self, socket: Arc<TcpStream>, heartbeat_interval: Duration) -> io::Result<()> {
        self.keeper = Some(Keeper::start(self.outlet.clone(), socket, heartbeat_interval)?);
        Ok(())
    }

    /// Ends the keeper. What it had yet to collect is left for the next [`write`](Self::write).
    pub(super) fn stop_keeper(&mut self) {
        let mut pending = Pending::default();
        if let Some(keeper) = self.keeper.take() {
            keeper.if_armed(|armed| std::mem::swap(armed, &mut pending));
        }
        if let Some(mut outlet) = self.outlet.take() {
            outlet.collect(&mut pending);
            self.outlet.store(Some(outlet));
        }
    }

    /// Tells the protocol how far its posts got on this connection. The others are still its to send.
    pub(super) fn close(mut self, protocol: &mut Protocol) {
        self.keeper = None;
        if let Some(outlet) = self.outlet.take() {
            protocol.note_sent(outlet.posts_end(), 0);
        }
    }

    /// Writes all the output that the socket takes, and leaves the rest to the keeper if there is one. False means
    /// that there was nothing to write, or no room.
    pub(super) fn write(&mut self, protocol: &mut Protocol, now: Duration) -> bool {
        if !self.has_backlog && !protocol.has_output() {
            return false;
        }
        let Some(mut outlet) = self.outlet.take() else {
            // The keeper has it for the length of one write, so a caller that waits should come straight back.
            self.hand_over(protocol, now);
            if std::mem::replace(&mut self.was_contended, true) {
                // The keeper may be waiting for this very core.
                std::thread::yield_now();
            }
            return true;
        };
        if let Some(keeper) = &self.keeper {
            keeper.if_armed(|pending| outlet.collect(pending));
        }
        let wrote = outlet.write(|| protocol.take_output(now));
        protocol.note_sent(outlet.posts_end(), outlet.waiting_control_bytes());
        (self.has_backlog, self.was_contended) = (!outlet.is_empty(), false);
        self.outlet.store(Some(outlet));
        if self.has_backlog {
            self.hand_over(protocol, now);
        }
        wrote
    }

    /// Has the keeper write all the protocol's output, as soon as the socket has room.
    fn hand_over(&mut self, protocol: &mut Protocol, now: Duration) {
        let Some(keeper) = &self.keeper else { return };
        let mut fill = |pending: &mut Pending| protocol.hand_over(now, pending);
        keeper.if_armed(&mut fill).unwrap_or_else(|| keeper.arm(fill));
        self.has_backlog = true;
    }

    /// Lets `add` join the burst that the keeper is about to write, or start one unless the connection `is_idle`.
    /// `None` means that nothing was added, and that the caller should write for itself.
    #[inline]
    pub(super) fn join_burst<T>(
        &mut self,
        is_idle: impl FnOnce() -> bool,
        mut add: impl FnMut(&mut Pending) -> Option<T>,
    ) -> Option<T> {
        let keeper = self.keeper.as_ref()?;
        let added = keeper.if_armed(&mut add).unwrap_or_else(|| if is_idle() { None } else { keeper.arm(add) })?;
        self.has_backlog = true;
        Some(added)
    }
}
