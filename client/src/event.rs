//! What happens to a client, apart from messages and ACKs.

use crate::{AckStatus, Error, FeedEvent, Guid, Queue};

/// A change in a client's state. Taking these is optional: the newest 1,024 are kept, and every `Completed`.
///
/// A restart of the broker reads `ConnectionLost`, `Reconnected`, a `QueueReopened` for each queue, `StateRestored`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An open, configure or close that was only started has ended.
    Completed {
        /// The queue.
        queue: Queue,
        /// How it ended. After a failed open or any close, the handle is no longer valid.
        result: Result<(), Error>,
    },
    /// The connection ended. Posts are kept meanwhile; confirms fail.
    ConnectionLost {
        /// The broker's address and what happened.
        cause: String,
    },
    /// A broker has accepted the client again.
    Reconnected,
    /// A queue is open again, with its subscriptions.
    QueueReopened(Queue),
    /// A queue could not be reopened, and its handle is no longer valid.
    QueueLost {
        /// The queue.
        queue: Queue,
        /// The broker's refusal.
        error: Error,
    },
    /// Every queue is reopened, and unacknowledged posts are being sent again.
    StateRestored,
    /// This listener or replaying reader missed messages. The message after the gap [says so too](crate::Message::lost).
    Gap {
        /// The queue.
        queue: Queue,
        /// How many.
        lost: u64,
    },
    /// A feed's event that was passed over to take a message; a loss is a `Gap` instead. To get these in order with the
    /// messages, take [`Update`](crate::Update)s.
    Feed(Queue, FeedEvent),
    /// A post that asked for no ACK failed.
    PostDropped {
        /// The message.
        guid: Guid,
        /// Why.
        status: AckStatus,
    },
    /// 2,000 messages wait to be taken.
    SlowConsumer,
    /// After `SlowConsumer`: no more than 50 messages wait to be taken.
    CaughtUp,
}

impl Event {
    /// What becomes of a feed's event for an application that takes only messages.
    pub(crate) fn passed_over(queue: Queue, event: FeedEvent) -> Self {
        match event {
            FeedEvent::Lost { .. } => Self::Gap { queue, lost: event.lost_count() },
            _ => Self::Feed(queue, event),
        }
    }
}
