//! The task's side of the reader: it lends messages a batch at a time, and calls back those that will come again.
//!
//! A batch leaves the client only when the reader has asked for one. So a slow reader pauses its feeds, and has them
//! conflated, just as a slow caller of the client itself would.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;
use tokio::sync::mpsc;

use crate::protocol::Protocol;
use crate::{Error, FeedEvent, Message, Queue, Update};

const LOAN_MESSAGES_MAX: usize = 4096;
/// A loan ends with the message that takes it to this size.
const LOAN_BYTES_MAX: usize = 1 << 20;

pub(super) type Loan = VecDeque<Lent>;

#[derive(Debug)]
pub(super) enum Lent {
    Message {
        message: Message,
        /// Whether it comes again unless it is confirmed.
        needs_confirm: bool,
    },
    Event(Queue, FeedEvent),
    Fault(Box<Error>),
}

#[derive(Debug)]
pub(super) enum News {
    /// The answer to a request for more. If it is empty, nothing is left to read.
    Loan(Loan),
    /// The broker takes back every message that needs a confirm.
    ConnectionLost,
    QueueClosed(Queue),
    /// The task has ended.
    End,
}

#[derive(Debug)]
pub(super) struct Lender {
    news: mpsc::UnboundedSender<News>,
    /// The reader's empty buffer, while it waits for more.
    wanted: Option<Loan>,
    /// Whether the reader may have messages that a lost connection would make void.
    has_lent: bool,
    reading: FxHashSet<Queue>,
    /// A reader that has yet to be given a queue waits for one.
    has_ever_read: bool,
    /// Why queues could not be opened again.
    faults: Vec<Error>,
}

impl Lender {
    pub(super) fn new(protocol: &Protocol) -> (Self, mpsc::UnboundedReceiver<News>) {
        let (news, receiver) = mpsc::unbounded_channel();
        let reading = FxHashSet::from_iter(protocol.readers().into_iter().map(|(queue, _)| queue));
        let has_ever_read = !reading.is_empty();
        (Self { news, wanted: None, has_lent: false, reading, has_ever_read, faults: Vec::new() }, receiver)
    }

    pub(super) fn note_refill(&mut self, buffer: Loan) {
        (self.wanted, self.has_lent) = (Some(buffer), false);
    }

    pub(super) fn note_reading(&mut self, queue: Queue) {
        self.reading.insert(queue);
        self.has_ever_read = true;
    }

    pub(super) fn note_connection_lost(&mut self) {
        if std::mem::take(&mut self.has_lent) {
            let _ = self.news.send(News::ConnectionLost);
        }
    }

    pub(super) fn note_closed(&mut self, queue: Queue) {
        if self.reading.remove(&queue) && self.wanted.is_none() {
            let _ = self.news.send(News::QueueClosed(queue));
        }
    }

    pub(super) fn note_queue_lost(&mut self, queue: Queue, error: &Error) {
        if self.reading.remove(&queue) {
            self.faults.push(error.clone());
        }
    }

    /// Answers the reader, if it waits and there is something to say.
    pub(super) fn lend(&mut self, protocol: &mut Protocol) {
        let Some(loan) = &mut self.wanted else { return };
        let mut bytes = 0;
        while loan.len() < LOAN_MESSAGES_MAX && bytes < LOAN_BYTES_MAX {
            match protocol.next_update() {
                Some(Ok(Update::Message(message))) => {
                    bytes += message.data.len();
                    loan.push_back(Lent::Message { needs_confirm: protocol.needs_confirms(message.queue()), message });
                }
                Some(Ok(Update::Event(queue, event))) => loan.push_back(Lent::Event(queue, event)),
                Some(Err(error)) => loan.push_back(Lent::Fault(Box::new(error))),
                None => break,
            }
        }
        if loan.is_empty() {
            loan.extend(self.faults.drain(..).map(Box::new).map(Lent::Fault));
        }
        let has_ended = || self.has_ever_read && protocol.outcome().is_none() && protocol.have_readers_ended();
        if !loan.is_empty() || has_ended() {
            self.has_lent = true;
            let _ = self.news.send(News::Loan(self.wanted.take().unwrap_or_default()));
        }
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        let _ = self.news.send(News::End);
    }
}
