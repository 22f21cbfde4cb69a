//! At least once: a message is confirmed after it is processed, at once or with others.

use std::collections::VecDeque;
use std::time::Duration;

use super::reader::Reader;
use super::source::Source;
use crate::error::Mode;
use crate::protocol::Protocol;
use crate::{Delivery, Error, Message};

/// The logic of [`AtLeastOnce`](crate::modes::AtLeastOnce).
#[derive(Debug)]
pub struct Confirms {
    reader: Reader,
    messages_max: usize,
    delay: Duration,
    /// Processed and not yet confirmed. The window bounds them.
    held: VecDeque<Delivery>,
    held_bytes: usize,
    due: Duration,
}

impl Confirms {
    /// A consumer that confirms each message as soon as it is processed.
    pub fn prompt(source: &Source) -> Result<Self, Error> {
        Ok(Self::new(Reader::new(Mode::AtLeastOnce, source)?, 1, Duration::ZERO))
    }

    /// A consumer that holds confirms until there are `messages_max`, the oldest is `delay` old, or they take up half
    /// the window.
    pub fn lazy(source: &Source, messages_max: usize, delay: Duration) -> Result<Self, Error> {
        Ok(Self::new(Reader::new(Mode::DuplicatesAllowed, source)?, messages_max, delay))
    }

    fn new(reader: Reader, messages_max: usize, delay: Duration) -> Self {
        Self { reader, messages_max, delay, held: VecDeque::new(), held_bytes: 0, due: Duration::ZERO }
    }

    /// Goes on opening the queue and sends the confirms that are due. Tells whether the queue is open.
    #[inline]
    pub fn poll(&mut self, protocol: &mut Protocol) -> Result<bool, Error> {
        let is_open = self.reader.poll(protocol)?.is_some();
        if !self.held.is_empty() {
            if protocol.now >= self.due { self.flush(protocol) } else { protocol.wake_by(self.due) }
        }
        Ok(is_open)
    }

    /// The next message. Follow it with [`processed`](Self::processed) or [`failed`](Self::failed).
    #[inline]
    pub fn next_message(&mut self, protocol: &mut Protocol) -> Result<Option<Message>, Error> {
        if self.poll(protocol)? { protocol.next_message().transpose() } else { Ok(None) }
    }

    /// Confirms a message, now or later.
    #[inline]
    pub fn processed(&mut self, protocol: &mut Protocol, message: &Message) {
        if self.held.is_empty() {
            self.due = protocol.now.saturating_add(self.delay);
        }
        self.held.push_back(message.delivery());
        self.held_bytes += message.data.len();
        if self.held.len() >= self.messages_max || self.reader.fills_half_the_window(self.held.len(), self.held_bytes) {
            self.flush(protocol);
        } else {
            protocol.wake_by(self.due);
        }
    }

    /// Gives a message back. Where that cannot be done, it goes back when the connection ends.
    pub fn failed(&mut self, protocol: &mut Protocol, message: &Message) {
        let _ = protocol.reject(message);
    }

    /// Sends the confirms that are held, or has them follow once the client can. Call it before a stop.
    pub fn flush(&mut self, protocol: &mut Protocol) {
        while self.held.pop_front_if(|delivery| protocol.confirm(*delivery).is_ok()).is_some() {}
        (self.held_bytes, self.due) = (0, Duration::ZERO);
    }
}
