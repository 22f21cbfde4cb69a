//! Everything that can go wrong, and what to do about it.

use std::fmt;

use tickspool_wire::printable;

use crate::{Ack, AckStatus, Delivery, Guid, MessageError, StatusCategory, Uri, UriError};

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
    /// The broker did not accept a post, or its result is unknown.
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
    #[error("{0:?} is not a broker address; write host:port, such as 127.0.0.1:30114, or tls://host:port or ipc:PATH")]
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
    /// A feed's [`Start`](crate::Start) is older than all that the queue keeps. Start from the oldest message, or from the
    /// last values.
    #[error("cannot read {uri} from there: {}", printable(message))]
    #[non_exhaustive]
    NotKept {
        /// The queue.
        uri: Uri,
        /// The broker's words, which name the oldest position that is kept.
        message: String,
    },
    /// A feed's [`Start`](crate::Start) is a position that the queue does not have, so it is not the queue that the
    /// position came from, or has lost messages since.
    #[error("cannot read {uri} from there: {}", printable(message))]
    #[non_exhaustive]
    UnknownPosition {
        /// The queue.
        uri: Uri,
        /// The broker's words.
        message: String,
    },
    /// Every reader has reached its [`Until`](crate::Until), so there is nothing to wait for.
    #[error("every reader has reached the end that it asked for")]
    Ended,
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
    #[error("cannot connect to {0}")]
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

impl Ack {
    /// The GUID, or [`Error::PostFailed`].
    #[inline]
    pub fn result(self) -> Result<Guid, Error> {
        if self.is_success() { Ok(self.guid) } else { Err(Error::PostFailed(self)) }
    }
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

/// Why a consumer cannot go on from its log or checkpoint. None of these is ever taken for a fresh start.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LogFault {
    /// Its checksum or its content is wrong.
    #[error("it is damaged; restore it, or delete it to start afresh, which may repeat or lose effects")]
    Damaged,
    /// Another mode wrote it, or a later version.
    #[error("it was written by another mode or version")]
    OtherFormat,
    /// It follows the queue or app with this URI.
    #[error("it belongs to {}; give each queue and app its own", printable(.0))]
    OtherQueue(String),
    /// Its state was computed by these steps.
    #[error("it is a checkpoint of other processing steps, \"{}\"", printable(.0))]
    OtherSteps(String),
    /// Its state is not of the type asked for.
    #[error("its state is of another type; give changed steps a new name and a new checkpoint")]
    OtherState,
    /// The broker's queue is not the one that it follows. See [`Source::accept_new_queue`](crate::modes::Source).
    #[error(
        "the broker does not know the last message recorded there, so the broker has lost data or is a different one; if that is expected, accept the new queue"
    )]
    QueueReplaced,
    /// Something else has it open.
    #[error("another process is using it")]
    InUse,
    /// The file that it appends to is no longer as it was left.
    #[error("the output {0:?} has lost or changed what was written to it; put that back, or remove both")]
    OutputChanged(std::path::PathBuf),
    /// A commit or a batch failed part of the way.
    #[error("an earlier step failed part of the way; open the consumer again to go on from what is saved")]
    Interrupted,
    /// Its storage failed, in these words.
    #[error("{0}")]
    Failed(String),
}

impl LogFault {
    pub(crate) fn failed(error: impl ToString) -> Self {
        Self::Failed(error.to_string())
    }

    pub(crate) fn of(self, log_name: &str) -> Error {
        Error::Log { name: log_name.into(), fault: self }
    }
}

/// A delivery mode, as errors name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// [`AtMostOnce`](crate::modes::AtMostOnce).
    AtMostOnce,
    /// [`AtLeastOnce::open`](crate::modes::AtLeastOnce::open).
    AtLeastOnce,
    /// [`AtLeastOnce::with_duplicates_allowed`](crate::modes::AtLeastOnce::with_duplicates_allowed).
    DuplicatesAllowed,
    /// [`ExactlyOnce`](crate::modes::ExactlyOnce).
    ExactlyOnce,
    /// [`Checkpointed`](crate::modes::Checkpointed).
    Checkpointed,
}

impl Mode {
    pub(crate) fn keeps_log(self) -> bool {
        matches!(self, Self::ExactlyOnce | Self::Checkpointed)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AtMostOnce => "at-most-once",
            Self::AtLeastOnce => "at-least-once",
            Self::DuplicatesAllowed => "duplicates-allowed",
            Self::ExactlyOnce => "exactly-once",
            Self::Checkpointed => "checkpointed",
        })
    }
}
