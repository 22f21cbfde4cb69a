//! The messages that an exactly-once consumer has on offer, and how far their commit has come.

use super::LogFault;
use crate::protocol::{Ledger, Protocol};
use crate::{Error, Message};

/// A batch ends with the message that takes it to this size.
const BATCH_BYTES_MAX: usize = 16 << 20;

#[derive(Debug)]
pub(super) struct Offer {
    pub(super) ledger: Ledger,
    stage: Stage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Offering,
    /// The messages have been acknowledged.
    Committed,
    /// A commit has begun. If it has failed, only a fresh look at the log can tell whether it took effect.
    InDoubt,
}

impl Offer {
    pub(super) fn new(ledger: Ledger) -> Self {
        Self { ledger, stage: Stage::Offering }
    }

    /// Drops `messages` if they have been acknowledged. Otherwise they are offered again.
    pub(super) fn renew(&mut self, messages: &mut Vec<Message>) -> Result<(), Error> {
        match self.stage {
            Stage::InDoubt => return Err(self.ledger.fault(LogFault::Interrupted)),
            Stage::Committed => messages.clear(),
            Stage::Offering => {}
        }
        self.stage = Stage::Offering;
        Ok(())
    }

    /// Adds the messages that have arrived, and tells whether there are any.
    pub(super) fn gather(
        &mut self,
        protocol: &mut Protocol,
        messages: &mut Vec<Message>,
        messages_max: usize,
    ) -> Result<bool, Error> {
        self.ledger.poll(protocol)?;
        let mut bytes: usize = messages.iter().map(|message| message.data.len()).sum();
        while messages.len() < messages_max && bytes < BATCH_BYTES_MAX {
            let Some(message) = self.ledger.next_message(protocol)? else { break };
            bytes += message.data.len();
            messages.push(message);
        }
        Ok(!messages.is_empty())
    }

    /// The record to commit. Nothing more is offered until that is [`committed`](Self::committed).
    pub(super) fn begin_commit(&mut self) -> Vec<u8> {
        self.stage = Stage::InDoubt;
        self.ledger.record()
    }

    pub(super) fn committed(&mut self, protocol: &mut Protocol) {
        self.stage = Stage::Committed;
        self.ledger.committed(protocol);
    }
}
