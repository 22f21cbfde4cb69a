//! Everything that can go wrong, and what to do about it.

use tickspool_wire::printable;

use crate::modes::{LogFault, Mode};
use crate::{Ack, AckStatus, Delivery, MessageError, StatusCategory, Uri, UriError};

/// Why a call failed. Only `Connect`, `ConnectionLost` and `Stopped` end the client.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Back-pressure: nothing was posted. Let the client run, take its ACKs, and try again.
    #[error("the client's send buffer is full; wait for ACKs, then try again")]
    Full,
    /// ACKs that nobody takes fill the buffer, so waiting would not help.
    #[error("too many ACKs wait to be taken; call next_ack or wait_for_acks, or post without ACKs")]
    AcksNotTaken,
    /// The broker did not accept a post, or its fate is unknown.
    #[error("message {} was not acknowledged: {}", .0.guid, explain(.0))]
    PostFailed(Ack),
    /// A message was refused before it was sent.
    #[error("cannot post this message: {0}")]
    BadPost(#[from] MessageError),
    /// One message is malformed as it was posted; the others are unaffected. Confirm it to discard it, or reject it.
    #[error("message {} cannot be read: {cause}; confirm or reject it, and go on", delivery.guid())]
    #[non_exhaustive]
    Unreadable {
        /// What to confirm or reject.
        delivery: Delivery,
        /// What is wrong with it.
        cause: MessageError,
    },
    /// A queue URI is malformed.
    #[error(transparent)]
    BadUri(#[from] UriError),
    /// A broker's address is malformed.
    #[error("{0:?} is not a broker address; write host:port, such as 127.0.0.1:30114")]
    BadAddress(String),
    /// The arguments make no sense together.
    #[error("{0}")]
    Invalid(&'static str),
    /// This client has the queue open in that role.
    #[error("{0} is already open in this role; use the handle that the first open returned")]
    AlreadyOpen(Uri),
    /// The handle's queue is closed or still opening.
    #[error("the queue is not open")]
    NotOpen,
    /// An earlier open, configure or close of the queue has not completed.
    #[error("the queue is busy with an earlier request; wait for that to complete")]
    Busy,
    /// The broker refused a request.
    #[error("the broker refused {uri}: {} ({category}, code {code})", printable(message))]
    #[non_exhaustive]
    Refused {
        /// The queue.
        uri: Uri,
        /// The kind of refusal.
        category: StatusCategory,
        /// The broker's code for the cause.
        code: i32,
        /// The broker's words.
        message: String,
    },
    /// The broker lacks the named extension.
    #[error("this needs the {0} extension, which the broker does not offer; use a Tickspool broker")]
    Unsupported(&'static str),
    /// The broker gives no receipts for confirms, and the mode cannot keep its promise without them.
    #[error("the {0} mode needs confirm receipts, which the broker does not offer; use a Tickspool broker")]
    NoReceipts(Mode),
    /// The mode cannot keep its promise on this queue.
    #[error("for the {mode} mode, {uri} needs {need}")]
    #[non_exhaustive]
    Unsuitable {
        /// The mode.
        mode: Mode,
        /// The queue.
        uri: Uri,
        /// What it lacks.
        need: &'static str,
    },
    /// A consumer cannot go on from its log or checkpoint.
    #[error("cannot use {name}: {fault}")]
    #[non_exhaustive]
    Log {
        /// The log's [name](crate::modes::Log::name), such as its file.
        name: String,
        /// What is wrong.
        fault: LogFault,
    },
    /// The broker did not answer in time.
    #[error("the broker did not answer in time")]
    Timeout,
    /// The client is reconnecting. The broker will deliver again whatever was not confirmed.
    #[error("the client is reconnecting; unconfirmed messages will be delivered again")]
    NotConnected,
    /// No broker could be reached at first. The text names each address and its failure.
    #[error("cannot connect to {0}; check the address, and that a broker runs there")]
    Connect(String),
    /// The connection ended, and reconnecting is off or the client was closing.
    #[error("lost the connection to {0}")]
    ConnectionLost(String),
    /// The client is closed or closing.
    #[error("the client is closed")]
    Stopped,
    /// The operating system refused the client something other than a connection.
    #[error("cannot {0}")]
    System(String),
}

fn explain(ack: &Ack) -> String {
    match ack.cause {
        None => explain_status(ack.status).into(),
        Some(cause) if ack.is_in_doubt() && !cause.is_in_doubt() => {
            format!("it may or may not be stored (UNKNOWN); it was sent twice, and the second time {cause}")
        }
        Some(cause) => cause.to_string(),
    }
}

fn explain_status(status: AckStatus) -> &'static str {
    match status {
        AckStatus::Success => "it was stored",
        AckStatus::LimitMessages => "the queue or its domain is at its message quota (LIMIT_MESSAGES)",
        AckStatus::LimitBytes => "the queue or its domain is at its byte quota (LIMIT_BYTES)",
        AckStatus::StorageFailure => "the broker's store is full or has failed (STORAGE_FAILURE)",
        AckStatus::NotReady => "the broker is not ready (NOT_READY)",
        AckStatus::Unknown => "it may or may not be stored (UNKNOWN); post it again with the same GUID",
    }
}
