//! At most once: a message is handed over only after the broker says that this confirm removed it for good.

use tickspool_wire::ConfirmOutcome;

use super::positions::{self, Key, Positions};
use super::reader::Reader;
use super::receipts::Awaited;
use super::source::Source;
use crate::error::Mode;
use crate::protocol::Protocol;
use crate::{Error, Message, Queue};

/// The logic of [`AtMostOnce`](crate::modes::AtMostOnce).
///
/// Two consumers can hold copies of one message, after a lost connection, a confirm timeout or a change of leader. Only
/// one confirm removes it, and the other copy is dropped.
#[derive(Debug)]
pub struct Claims {
    reader: Reader,
    /// Confirmed, with no receipt yet to say that this consumer's confirm removed them.
    claimed: Vec<(Key, Message)>,
    awaited: Awaited,
    won: Positions,
    /// An unreadable message, to be reported once those before it are handed over.
    fault: Option<Error>,
}

impl Claims {
    /// A consumer that has yet to open `source`.
    pub fn new(source: &Source) -> Result<Self, Error> {
        let (claimed, awaited, won) = Default::default();
        Ok(Self { reader: Reader::new(Mode::AtMostOnce, source)?, claimed, awaited, won, fault: None })
    }

    /// Goes on opening the queue, and tells whether it is open.
    pub fn poll(&mut self, protocol: &mut Protocol) -> Result<bool, Error> {
        Ok(self.reader.poll(protocol)?.is_some())
    }

    /// Whether messages are confirmed and not yet handed over. To stop now would lose them.
    pub fn is_claiming(&self) -> bool {
        !self.claimed.is_empty()
    }

    /// Adds to `ours` the messages that this consumer's confirms have removed. If there are none, and no confirm awaits
    /// its receipt, it confirms up to `messages_max` more.
    pub fn take(&mut self, protocol: &mut Protocol, messages_max: usize, ours: &mut Vec<Message>) -> Result<(), Error> {
        let Some(queue) = self.reader.poll(protocol)? else { return Ok(()) };
        let before = ours.len();
        self.awaited.take_receipts(protocol, |run, outcome| {
            if outcome == ConfirmOutcome::Removed {
                self.won.insert(run);
            }
        });
        // A confirm that went with its connection either took effect, and the message is lost, or did not, and the
        // message comes again. Asking once more would change neither.
        if self.reader.take_new_attachment() || !protocol.queues.get(queue).is_some_and(|state| state.is_attached()) {
            self.awaited = Awaited::default();
        }
        self.awaited.watch(protocol, queue);
        if !self.awaited.positions.is_empty() {
            return Ok(());
        }
        let won = std::mem::take(&mut self.won);
        ours.extend(self.claimed.drain(..).filter(|&(key, _)| won.contains(key)).map(|(_, message)| message));
        if ours.len() == before && messages_max > 0 {
            if self.fault.is_none() {
                self.fault = self.claim(protocol, queue, messages_max, ours).err();
            }
            if ours.len() == before && self.claimed.is_empty() {
                return self.fault.take().map_or(Ok(()), Err);
            }
        }
        Ok(())
    }

    fn claim(
        &mut self,
        protocol: &mut Protocol,
        queue: Queue,
        count: usize,
        ours: &mut Vec<Message>,
    ) -> Result<(), Error> {
        let is_broadcast = protocol.queues.get(queue).is_some_and(|state| state.broadcast);
        for _ in 0..count {
            let Some(message) = protocol.next_message().transpose()? else { break };
            if is_broadcast {
                ours.push(message);
                continue;
            }
            let key = positions::key_of(&message)?;
            if !self.awaited.positions.contains(key) {
                self.awaited.confirm(protocol, queue, positions::only(key));
                self.claimed.push((key, message));
            }
        }
        Ok(())
    }
}
