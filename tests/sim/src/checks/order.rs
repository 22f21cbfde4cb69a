//! Order: a queue keeps each producer's, and a consumer gets first deliveries in the queue's.

use std::collections::BTreeMap;

use tickspool_client::{Message, Position};

use super::{MessageId, Posting};

/// What one consumer has had since it opened or reconnected.
#[derive(Default)]
pub(crate) struct Stream {
    last_sequence: u64,
}

impl Stream {
    pub(crate) fn check(&mut self, id: MessageId, message: &Message) {
        if let Some(Position { sequence, .. }) = message.position().filter(|_| !message.is_out_of_order()) {
            let last = std::mem::replace(&mut self.last_sequence, sequence);
            assert!(last < sequence, "message {id} came as number {sequence} after {last}, and was not marked late");
        }
    }
}

/// `stored` is in the order of posting.
pub(super) fn check_producers(
    stored: impl Iterator<Item = (MessageId, Posting, Position)>,
    is_durable: impl Fn(usize) -> bool,
) {
    let mut latest = BTreeMap::new();
    for (id, Posting { producer, queue, .. }, position) in stored {
        // Where messages can be lost, the numbers can go back in a new epoch.
        let epoch = (!is_durable(queue)).then_some(position.epoch);
        if let Some((earlier, sequence)) = latest.insert((producer, queue, epoch), (id, position.sequence)) {
            assert!(sequence < position.sequence, "in queue {queue}, message {id} has overtaken message {earlier}");
        }
    }
}
