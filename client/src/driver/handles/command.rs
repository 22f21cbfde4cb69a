//! What the handles ask of the connection's task.

use tokio::sync::oneshot;

use super::acks::Slot;
use super::lender::Loan;
use super::queued_post::QueuedPost;
use crate::{Delivery, Error, Queue, QueueOptions, Subscription, Uri};

pub(super) type Answer = oneshot::Sender<Result<Queue, Error>>;

#[derive(Debug)]
pub(super) enum Command {
    /// These wait behind a post that the client has no room for.
    InOrder(Work),
    /// The reader has handed out all that it had. This is its empty buffer.
    Refill(Loan),
    /// There is something in the rings.
    Wake,
    Close,
}

#[derive(Debug)]
pub(super) enum Work {
    Post(QueuedPost),
    Confirm(Delivery),
    Reject(Delivery),
    Request(Box<Request>, Answer),
    /// Answered once every earlier post has its result, with the oldest failure that nobody has seen.
    WaitForAcks(oneshot::Sender<Option<Slot>>),
    /// The reader is gone, and so is every message that it handed out.
    StopReading,
}

#[derive(Debug)]
pub(super) enum Request {
    /// It gives the queue that is open for posts to this URI, if there is one.
    OpenWriter(Uri),
    Open(Uri, QueueOptions),
    Configure(Queue, Vec<Subscription>),
    CloseQueue(Queue),
}
