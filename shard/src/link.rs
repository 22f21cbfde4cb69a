//! A two-way link between two threads, made of lock-free rings.

use std::collections::VecDeque;

use rtrb::{Consumer, Producer, PushError, RingBuffer};

/// One end of a link.
///
/// Sending never waits, or two shards with full rings could wait for each other. What the ring cannot take stays here,
/// in order. Each sender's flow-control credits bound that list.
pub struct Link<Out, In> {
    outbound: Producer<Out>,
    inbound: Consumer<In>,
    overflow: VecDeque<Out>,
    has_sent: bool,
}

/// The two ends of a new link whose rings each have `slots`.
pub fn link<A, B>(slots: usize) -> (Link<A, B>, Link<B, A>) {
    let ((a_out, a_in), (b_out, b_in)) = (RingBuffer::new(slots), RingBuffer::new(slots));
    (
        Link { outbound: a_out, inbound: b_in, overflow: VecDeque::new(), has_sent: false },
        Link { outbound: b_out, inbound: a_in, overflow: VecDeque::new(), has_sent: false },
    )
}

impl<Out, In> Link<Out, In> {
    /// Sends a message, now or at a later [`flush`](Self::flush).
    pub fn send(&mut self, message: Out) {
        if !self.overflow.is_empty() {
            return self.overflow.push_back(message);
        }
        match self.outbound.push(message) {
            Ok(()) => self.has_sent = true,
            Err(PushError::Full(message)) => self.overflow.push_back(message),
        }
    }

    /// Moves what it can into the ring. Returns whether anything has gone there since the last call, in which case
    /// the other end may need waking.
    pub fn flush(&mut self) -> bool {
        while let Some(message) = self.overflow.pop_front() {
            if let Err(PushError::Full(message)) = self.outbound.push(message) {
                self.overflow.push_front(message);
                break;
            }
            self.has_sent = true;
        }
        std::mem::take(&mut self.has_sent)
    }

    /// The next message from the other end.
    pub fn receive(&mut self) -> Option<In> {
        self.inbound.pop().ok()
    }

    /// How many messages are waiting to be received.
    pub fn inbound_len(&self) -> usize {
        self.inbound.slots()
    }

    /// How many messages are waiting for room in the ring. It is 0 once the other end has been dropped.
    pub fn overflow_len(&self) -> usize {
        if self.outbound.is_abandoned() { 0 } else { self.overflow.len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_ring_loses_and_reorders_nothing() {
        let (mut sender, mut receiver) = link::<u32, ()>(2);
        let mut received = Vec::new();
        for message in 0..20 {
            sender.send(message);
            if message % 3 == 0 {
                received.extend(receiver.receive());
            }
        }
        while sender.flush() || receiver.inbound_len() > 0 {
            received.extend(receiver.receive());
        }
        assert_eq!(received, Vec::from_iter(0..20));
        assert_eq!(sender.overflow_len(), 0);
    }
}
