//! A session and its socket: moving bytes between the two without ever waiting.

use std::io::{self, IoSlice};

use crate::network::Network;
use crate::session::{Context, Session};

/// The most pieces in one write.
const SLICES_MAX: usize = 64;

pub(crate) struct Connection<Socket> {
    pub(crate) socket: Socket,
    pub(crate) session: Session,
    is_readable: bool,
    is_writable: bool,
    /// The client has closed, so no further edge will come and a short read proves nothing.
    has_hung_up: bool,
}

impl<Socket> Connection<Socket> {
    pub(crate) fn new(socket: Socket, session: Session) -> Self {
        Self { socket, session, is_readable: true, is_writable: true, has_hung_up: false }
    }

    pub(crate) fn socket_ready(&mut self, is_readable: bool, is_writable: bool, has_hung_up: bool) {
        self.is_readable |= is_readable || has_hung_up;
        self.is_writable |= is_writable || has_hung_up;
        self.has_hung_up |= has_hung_up;
    }

    pub(crate) fn can_write(&self) -> bool {
        self.is_writable && self.session.has_output()
    }

    pub(crate) fn can_read(&self) -> bool {
        (self.is_readable || self.session.has_unparsed_event()) && self.session.wants_input()
    }

    /// Acts on the events that had to wait, then reads once. Returns how many bytes were read or expanded.
    pub(crate) fn read(&mut self, network: &mut impl Network<Socket = Socket>, context: &mut Context) -> usize {
        if self.session.has_unparsed_event() {
            self.session.parse_input(context);
        }
        let may_read = self.is_readable && self.session.wants_input() && !self.session.has_unparsed_event();
        let read_bytes = if may_read { self.read_socket(network, context) } else { 0 };
        read_bytes + self.session.end_turn()
    }

    fn read_socket(&mut self, network: &mut impl Network<Socket = Socket>, context: &mut Context) -> usize {
        let (buffer, limit) = self.session.input_buffer();
        match network.read(&mut self.socket, buffer, limit) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_readable = false,
            Err(error) if error.kind() == io::ErrorKind::InvalidData => self.session.transport_failed(&error, context),
            Ok(0) | Err(_) => self.session.connection_lost(context),
            Ok(count) => {
                self.is_readable = count == limit || self.has_hung_up;
                self.session.received(count, context);
                return count;
            }
        }
        0
    }

    /// Writes until the output is empty or the socket is full. Returns whether it wrote anything.
    pub(crate) fn write(&mut self, network: &mut impl Network<Socket = Socket>, context: &mut Context) -> bool {
        let mut has_written = false;
        while self.can_write() {
            // Most output is one piece, and to fill the long array would take longer than to write that.
            let slices = if self.session.is_output_in_one_piece() {
                &mut [IoSlice::new(&[]); 1][..]
            } else {
                &mut [IoSlice::new(&[]); SLICES_MAX][..]
            };
            let slices = self.session.output(slices);
            let length: usize = slices.iter().map(|slice| slice.len()).sum();
            let written = match network.write(&mut self.socket, slices) {
                Ok(count) => count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                // Confirms and a request to disconnect may still be waiting to be read, so it is the read that ends the session.
                Err(_) => {
                    (self.is_readable, self.has_hung_up) = (true, true);
                    self.session.output_lost();
                    break;
                }
            };
            self.is_writable = written == length;
            has_written |= written > 0;
            self.session.sent(written, context);
        }
        has_written
    }
}
