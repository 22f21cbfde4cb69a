//! Moves dead letters from a queue's outbox to its dead-letter queue.
//!
//! The move crosses partitions, so no one entry can make it. A letter is committed at its source before it is sent,
//! and is sent again until its destination has committed it too. Each queue sends its letters in order, one at a
//! time, so the destination knows a repeat by its number. A crash at any step neither loses nor doubles it.

use std::time::Duration;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tickspool_wire::{AckCause, Features, Guid, Transcoder, Uri, Value, crc32c};
use xxhash_rust::xxh3::xxh3_128;

use super::config::Space;
use super::intake::Offer;
use super::loader::{Bookmark, Cursor, Loader};
use super::proposer::Proposer;
use super::queues::LiveQueues;
use super::quota::Quotas;
use crate::domain::Mode;
use crate::id::{PartitionId, QueueAddress, QueueId, Timestamp};
use crate::labels::LABELS;
use crate::notice::{Code, Notice};
use crate::record::Change;
use crate::record::batch::{MESSAGE_HEADER_BYTES, Message};
use crate::request::{CatalogRequest, DeadLetter, Declaration, LetterRefusal, Output, PartitionRequest};
use crate::store::Store;

const RESEND_UNANSWERED: Duration = Duration::from_secs(5);
const RESEND_REFUSED: Duration = Duration::from_secs(1);

/// The sending side, for all queues of a partition.
pub(super) struct DeadLetters {
    outboxes: FxHashMap<QueueId, OutboxProgress>,
    transcoder: Transcoder,
}

#[derive(Default)]
struct OutboxProgress {
    /// Letters up to this number may be sent.
    committed: u64,
    send_at: Timestamp,
    is_refused: bool,
    /// The oldest letter does not fit its destination with the properties that say where it comes from.
    is_too_large: bool,
}

impl DeadLetters {
    /// All that is in `store` is committed.
    pub(super) fn new(store: &Store) -> Self {
        let mut letters = Self { outboxes: FxHashMap::default(), transcoder: Transcoder::new() };
        let sending = store.queues.values().filter(|queue| queue.has_letters_to_send());
        sending.for_each(|queue| letters.committed(queue.id, queue.last_letter));
        letters
    }

    pub(super) fn committed(&mut self, queue: QueueId, number: u64) {
        self.outboxes.entry(queue).or_default().committed = number;
    }

    /// Sends the oldest letter of the queue's outbox if it is due, and returns when it is due again.
    pub(super) fn send(&mut self, id: QueueId, loader: &mut Loader, proposer: &mut Proposer) -> Option<Timestamp> {
        let (queue, progress) = (&proposer.store.queues[&id], self.outboxes.get_mut(&id)?);
        let letter = queue.outbox.front().filter(|letter| letter.number <= progress.committed)?;
        if progress.send_at > proposer.now {
            return Some(progress.send_at);
        }
        let mut cursor = Cursor::new(queue, &proposer.store.payloads, Bookmark::default());
        let (message, _) = cursor.read(letter.sequence, loader, &mut proposer.outputs)?;
        let (origin, original_guid) = (queue.uri(), message.guid.to_string());
        let values = [
            Value::String(origin.as_bytes()),
            Value::String(letter.app.as_bytes()),
            Value::String(original_guid.as_bytes()),
            Value::Int64(letter.sequence.0 as i64),
            Value::String(letter.failure.name().as_bytes()),
            Value::Int32(letter.attempts.into()),
        ];
        let labels = Vec::from_iter(LABELS.into_iter().zip(values));
        // Labels need a new CRC, which would hide that the data no longer matches the producer's.
        let may_label = !progress.is_too_large && crc32c(message.data) == message.crc;
        let labelled =
            may_label.then(|| self.transcoder.rewrite(message.format, message.data, &Features::ALL, &labels).ok());
        let labelled = labelled.flatten().map(|(format, data)| (format, crc32c(data), data));
        let (format, crc, data) = labelled.unwrap_or((message.format, message.crc, message.data));
        let (source, number) = (proposer.address_of(id), letter.number);
        let (guid, data) = (letter_guid(source, number, message.guid), Bytes::copy_from_slice(data));
        let letter = Box::new(DeadLetter { source, number, guid, format, crc, data });
        let (to, request) = match queue.dead_letter_uri().parse::<Uri>() {
            Ok(target) => (
                PartitionId::CATALOG,
                PartitionRequest::Catalog(CatalogRequest::Route { target: target.into(), letter }),
            ),
            Err(error) => (source.partition, letter.answer(Err(error.to_string().into()))),
        };
        proposer.outputs.push_back(Output::Send(to, request));
        progress.send_at = proposer.now + RESEND_UNANSWERED;
        Some(progress.send_at)
    }

    pub(super) fn answered(
        &mut self,
        id: QueueId,
        number: u64,
        outcome: Result<(), LetterRefusal>,
        proposer: &mut Proposer,
    ) {
        let Some((queue, progress)) = proposer.store.queues.get(&id).zip(self.outboxes.get_mut(&id)) else { return };
        if queue.outbox.front().is_none_or(|letter| letter.number != number) {
            return;
        }
        let was_too_large = progress.is_too_large;
        progress.is_too_large = outcome.as_ref().is_err_and(|refusal| refusal.is_too_large || was_too_large);
        if progress.is_too_large && !was_too_large {
            progress.send_at = proposer.now;
            return;
        }
        let was_refused = std::mem::replace(&mut progress.is_refused, outcome.is_err());
        progress.send_at = if outcome.is_ok() { proposer.now } else { proposer.now + RESEND_REFUSED };
        match outcome {
            Ok(()) => proposer.change(id, &Change::LetterSent),
            Err(_) if was_refused => {}
            Err(LetterRefusal { reason, .. }) => {
                let text = format!("{} keeps a poison message until its destination takes it: {reason}", queue.uri());
                proposer.notify(Notice::alarm(Code::DeadLetterRefused, text));
            }
        }
    }

    /// Frees what a huge letter left behind, and forgets the queues that have nothing to send.
    pub(super) fn release_memory(&mut self, store: &Store) {
        self.transcoder.release();
        self.outboxes.retain(|id, _| store.queues.get(id).is_some_and(|queue| queue.has_letters_to_send()));
    }
}

/// Two apps can give up on one message, and a stock SDK confirms by GUID, so each letter needs a GUID of its own.
fn letter_guid(source: QueueAddress, number: u64, original: Guid) -> Guid {
    let place = [source.partition.0.into(), source.queue.0, number].map(u64::to_le_bytes);
    Guid(xxh3_128(&[place.as_flattened(), &original.0].concat()).max(1).to_be_bytes())
}

/// Stores a letter at its destination unless it is a repeat, and answers its source once that is committed.
pub(super) fn receive(
    declaration: &Declaration,
    letter: &DeadLetter,
    space: Space,
    queues: &mut LiveQueues,
    quotas: &mut Quotas,
    proposer: &mut Proposer,
) {
    let (id, &DeadLetter { source, number, guid, format, crc, ref data }) = (declaration.address.queue, letter);
    let outcome = if declaration.domain.settings.mode == Mode::Broadcast {
        Err("a broadcast queue would not keep it".to_owned().into())
    } else if !queues.declare(declaration, proposer) {
        Err("the queue has just been collected".to_owned().into())
    } else if proposer.queue(id).letters_received.get(&source).is_some_and(|&last| last >= number) {
        Ok(())
    } else {
        let offer =
            Offer { queue: id, producer: None, only_app: None, bytes: MESSAGE_HEADER_BYTES + data.len(), space };
        let messages = [(Message { guid, format, crc, data }, None)].into_iter();
        let admitted = queues[id].admit(&offer, messages, quotas, proposer);
        match admitted.refusals.cause_at(0) {
            Some(cause) => Err(refusal(cause, data.len())),
            None if !admitted.has_stored => Err("no app of that queue takes it".to_owned().into()),
            None => {
                proposer.change_with_batch(id, &Change::LetterReceived { source, number });
                Ok(())
            }
        }
    };
    proposer.after_commit(Output::Send(source.partition, letter.answer(outcome)));
}

fn refusal(cause: AckCause, letter_bytes: usize) -> LetterRefusal {
    let is_too_large = match cause {
        AckCause::TooLarge(_) => true,
        AckCause::QueueBytes(limit) | AckCause::DomainBytes(limit) => letter_bytes as u64 > limit,
        _ => false,
    };
    LetterRefusal { reason: cause.to_string(), is_too_large }
}
