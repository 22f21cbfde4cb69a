//! Poison messages: into the queue's outbox, and from there to the dead-letter queue.
//!
//! The move crosses partitions, so no one entry can make it. A letter is committed at its source before it is sent,
//! and is sent again until its destination has committed it too. Each queue sends its letters in order, one at a
//! time, so the destination knows a repeat by its number. A crash at any step neither loses nor doubles it.

use std::time::Duration;

use bytes::Bytes;
use tickspool_wire::{AckCause, Features, Guid, Uri, Value, crc32c};
use xxhash_rust::xxh3::xxh3_128;

use super::admit::Offer;
use super::loader::{Bookmark, Cursor};
use super::log::Deferred;
use super::{Dispatcher, Space};
use crate::domain::{Durability, Mode, dead_letter_domain};
use crate::id::{PartitionId, QueueId, Sequence, Timestamp};
use crate::notice::{Code, Notice};
use crate::record::batch::{MESSAGE_HEADER_BYTES, Message};
use crate::record::{Change, Failure, NewChange, QueueAddress};
use crate::request::{CatalogRequest, DeadLetter, Declaration, LetterRefusal, Output, PeerRequest};
use crate::store::queue::Queue;

const RESEND_UNANSWERED: Duration = Duration::from_secs(5);
const RESEND_REFUSED: Duration = Duration::from_secs(1);

/// The progress of one queue's outbox.
pub(super) struct Postman {
    /// Letters up to this number may be sent.
    pub(super) committed: u64,
    send_at: Timestamp,
    is_refused: bool,
    /// The oldest letter does not fit its destination with the properties that say where it comes from.
    is_too_large: bool,
    /// Messages given up on since the last report.
    pub(super) poisoned: u64,
}

impl Postman {
    pub(super) fn new(committed: u64) -> Self {
        Self { committed, send_at: Timestamp(0), is_refused: false, is_too_large: false, poisoned: 0 }
    }
}

/// The URI of the queue that takes this queue's dead letters.
fn destination(queue: &Queue) -> String {
    let named = queue.settings().dead_letter_queue.clone();
    named.unwrap_or_else(|| format!("bmq://{}/{}", dead_letter_domain(&queue.domain.name), queue.name))
}

/// Two apps can give up on one message, and a stock SDK confirms by GUID, so each letter needs a GUID of its own.
fn letter_guid(source: QueueAddress, number: u64, original: Guid) -> Guid {
    let place = [source.partition.0.into(), source.queue.0, number].map(u64::to_le_bytes);
    Guid(xxh3_128(&[place.as_flattened(), &original.0].concat()).max(1).to_be_bytes())
}

impl Dispatcher {
    pub(super) fn give_up(&mut self, id: QueueId, app: usize, sequence: Sequence, failure: Failure) {
        let (queue, live) = (&self.store.queues[&id], self.queues.get_mut(&id).expect("every stored queue is live"));
        let Some(slot) = live.apps[app].slot else { return };
        live.apps[app].deliveries.remove(sequence);
        live.postman.poisoned += 1;
        live.counters.poisoned += 1;
        // An in-memory queue forgets its last number in a restart, while its destination may not. The clock does not.
        let number = self.now.0.max(queue.last_letter + 1);
        let level = queue.settings().durability.map(|_| Durability::Quorum);
        if live.postman.poisoned == 1 {
            let (uri, app, reason) = (queue.uri(), &live.apps[app].name, failure.name());
            let target = destination(queue);
            let text = format!("{uri}: the app {app:?} gave up on message {sequence} ({reason}); it goes to {target}");
            self.notify(Notice::alarm(Code::PoisonPill, text));
        }
        self.change(id, &Change::DeadLetter { app: slot, sequence, number, failure });
        self.after(level, Deferred::Letter { queue: id, number });
    }

    /// Sends the oldest letter of the queue's outbox, if it is due.
    pub(super) fn send_letter(&mut self, id: QueueId) {
        let (queue, live) = (&self.store.queues[&id], self.queues.get_mut(&id).expect("every stored queue is live"));
        let Some(letter) = queue.outbox.front().filter(|letter| letter.number <= live.postman.committed) else {
            return;
        };
        if live.postman.send_at <= self.now {
            let mut cursor = Cursor::new(queue, &self.store.payloads, Bookmark::default());
            let Some((message, _)) = cursor.read(letter.sequence, &mut self.loader, &mut self.outputs) else { return };
            let (origin, original_guid) = (queue.uri(), message.guid.to_string());
            let labels = [
                ("tickspool.origin", Value::String(origin.as_bytes())),
                ("tickspool.origin.app", Value::String(letter.app.as_bytes())),
                ("tickspool.origin.guid", Value::String(original_guid.as_bytes())),
                ("tickspool.origin.sequence", Value::Int64(letter.sequence.0 as i64)),
                ("tickspool.reason", Value::String(letter.failure.name().as_bytes())),
                ("tickspool.attempts", Value::Int32(letter.attempts.into())),
            ];
            // Labels need a new CRC, which must not come to vouch for data that the producer's does not.
            let may_label = !live.postman.is_too_large && crc32c(message.data) == message.crc;
            let transcoder = &mut self.clients.transcoder;
            let labelled =
                may_label.then(|| transcoder.rewrite(message.format, message.data, &Features::ALL, &labels).ok());
            let labelled = labelled.flatten().map(|(format, data)| (format, crc32c(data), data));
            let (format, crc, data) = labelled.unwrap_or((message.format, message.crc, message.data));
            let (source, number) = (QueueAddress { partition: self.config.partition, queue: id }, letter.number);
            let (guid, data) = (letter_guid(source, number, message.guid), Bytes::copy_from_slice(data));
            let letter = Box::new(DeadLetter { source, number, guid, format, crc, data });
            let (to, request) = match destination(queue).parse::<Uri>() {
                Ok(target) => (
                    PartitionId::CATALOG,
                    PeerRequest::Catalog(CatalogRequest::Route { target: target.into(), letter }),
                ),
                Err(error) => (source.partition, letter.answer(Err(error.to_string().into()))),
            };
            self.outputs.push_back(Output::Send(to, request));
            live.postman.send_at = self.now + RESEND_UNANSWERED;
        }
        let due = live.postman.send_at;
        self.wake_at(id, due);
    }

    pub(super) fn receive_letter(&mut self, declaration: &Declaration, letter: &DeadLetter, space: Space) {
        let (id, source, number) = (declaration.address.queue, letter.source, letter.number);
        let outcome = if declaration.domain.settings.mode == Mode::Broadcast {
            Err("a broadcast queue would not keep it".to_owned().into())
        } else if !self.declare(declaration) {
            Err("the queue has just been collected".to_owned().into())
        } else if self.store.queues[&id].letters_received.get(&source).is_some_and(|&last| last >= number) {
            Ok(())
        } else {
            self.store_letter(id, letter, space)
        };
        self.after_commit(Output::Send(source.partition, letter.answer(outcome)));
    }

    fn store_letter(&mut self, id: QueueId, letter: &DeadLetter, space: Space) -> Result<(), LetterRefusal> {
        let message = Message { guid: letter.guid, format: letter.format, crc: letter.crc, data: &letter.data };
        let offer = Offer { queue: id, producer: None, bytes: MESSAGE_HEADER_BYTES + letter.data.len(), space };
        let mut verdict = Ok(());
        let outcome = self.admit(&offer, [(message, None, ())].into_iter(), |(), decided| verdict = decided);
        verdict.map_err(|cause| {
            let is_too_large = match cause {
                AckCause::TooLarge(_) => true,
                AckCause::QueueBytes(limit) | AckCause::DomainBytes(limit) => letter.data.len() as u64 > limit,
                _ => false,
            };
            LetterRefusal { reason: cause.to_string(), is_too_large }
        })?;
        outcome.stored_up_to.ok_or_else(|| "no app of that queue takes it".to_owned())?;
        let receipt: NewChange<'_> = Change::LetterReceived { source: letter.source, number: letter.number };
        if outcome.awaits.is_some() {
            receipt.encode(id, self.log.same_entry());
        }
        self.store.change(id, &receipt);
        self.publish(id, outcome);
        Ok(())
    }

    pub(super) fn letter_answered(&mut self, id: QueueId, number: u64, outcome: Result<(), LetterRefusal>) {
        let Some((queue, live)) = self.store.queues.get(&id).zip(self.queues.get_mut(&id)) else { return };
        if queue.outbox.front().is_none_or(|letter| letter.number != number) {
            return;
        }
        let was_too_large = live.postman.is_too_large;
        live.postman.is_too_large = outcome.as_ref().is_err_and(|refusal| refusal.is_too_large || was_too_large);
        if live.postman.is_too_large && !was_too_large {
            live.postman.send_at = self.now;
            return self.mark_ready(id);
        }
        let was_refused = std::mem::replace(&mut live.postman.is_refused, outcome.is_err());
        live.postman.send_at = if outcome.is_ok() { self.now } else { self.now + RESEND_REFUSED };
        match outcome {
            Ok(()) => self.change(id, &Change::LetterSent),
            Err(_) if was_refused => {}
            Err(LetterRefusal { reason, .. }) => {
                let text = format!("{} keeps a poison message until its destination takes it: {reason}", queue.uri());
                self.notify(Notice::alarm(Code::DeadLetterRefused, text));
            }
        }
        self.mark_ready(id);
    }
}

impl DeadLetter {
    /// The answer for the partition that sent it.
    pub fn answer(&self, outcome: Result<(), LetterRefusal>) -> PeerRequest {
        PeerRequest::LetterAnswered { queue: self.source.queue, number: self.number, outcome }
    }
}
