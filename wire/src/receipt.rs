//! The records of a RECEIPT event, each about a run of confirms.
//!
//! ```text
//! | queue id u32 | sub id u32 | epoch u64 | first sequence u64 | count u32 | outcome u8 | reserved (24 bits) |
//! ```

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::records::Records;
use crate::{FrameError, Position};

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct ReceiptLayout {
    queue_id: U32,
    sub_id: U32,
    epoch: U64,
    first: U64,
    count: U32,
    outcome: u8,
    reserved: [u8; 3],
}

const _: () = assert!(size_of::<ReceiptLayout>() == 32);

/// The result of a confirm.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum ConfirmOutcome {
    /// It removed the message for its app, durably. No confirm in another event gets this outcome.
    Removed = 0,
    /// The message had already been removed for the app, for example by another confirm or by expiry.
    AlreadyGone = 1,
    /// The queue has delivered nothing at that position, and nothing was confirmed. The message was another queue's, or
    /// was lost in a crash.
    Foreign = 2,
}

/// The common outcome of the confirms of consecutive messages. It says nothing of any other message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Receipt {
    /// The client's number for the queue.
    pub queue_id: u32,
    /// The client's number for the app.
    pub sub_id: u32,
    /// The first of the messages.
    pub first: Position,
    /// How many there are.
    pub count: u32,
    /// The result of their confirms.
    pub outcome: ConfirmOutcome,
}

impl Receipt {
    /// Merges `next` into this receipt if it starts where this one ends, and tells whether it did.
    #[inline]
    pub fn absorb(&mut self, next: &Self) -> bool {
        let kind = |receipt: &Self| (receipt.queue_id, receipt.sub_id, receipt.first.epoch, receipt.outcome);
        let follows =
            kind(self) == kind(next) && self.first.sequence.checked_add(self.count.into()) == Some(next.first.sequence);
        self.count.checked_add(next.count).filter(|_| follows).map(|count| self.count = count).is_some()
    }

    pub(crate) fn layout(&self) -> ReceiptLayout {
        ReceiptLayout {
            queue_id: self.queue_id.into(),
            sub_id: self.sub_id.into(),
            epoch: self.first.epoch.into(),
            first: self.first.sequence.into(),
            count: self.count.into(),
            outcome: self.outcome as u8,
            reserved: [0; 3],
        }
    }
}

/// The records of a RECEIPT event. One with an outcome that is not known here is skipped.
#[derive(Debug, Clone)]
pub struct ReceiptIter<'a>(Records<'a>);

impl<'a> ReceiptIter<'a> {
    /// Reads an event's body.
    pub fn new(body: &'a [u8]) -> Result<Self, FrameError> {
        Records::new::<ReceiptLayout>(body).map(Self)
    }
}

impl Iterator for ReceiptIter<'_> {
    type Item = Receipt;

    fn next(&mut self) -> Option<Receipt> {
        std::iter::from_fn(|| self.0.next::<ReceiptLayout>()).find_map(|(record, _)| {
            let outcomes = [ConfirmOutcome::Removed, ConfirmOutcome::AlreadyGone, ConfirmOutcome::Foreign];
            Some(Receipt {
                queue_id: record.queue_id.get(),
                sub_id: record.sub_id.get(),
                first: Position { epoch: record.epoch.get(), sequence: record.first.get() },
                count: record.count.get(),
                outcome: *outcomes.get(usize::from(record.outcome))?,
            })
        })
    }
}
