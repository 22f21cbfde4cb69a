//! Poison messages: into the queue's outbox, and from there to the dead-letter queue or a file.
//!
//! The move crosses partitions, so no one entry can make it. A letter is committed at its source before it is sent,
//! and is sent again until its destination has committed it too. Each queue sends its letters in order, one at a
//! time, so the destination knows a repeat by its number. A crash at any step neither loses nor doubles it.

use std::time::Duration;

use bytes::Bytes;
use tickspool_wire::{Features, Uri, Value, crc32c};

use super::admit::Offer;
use super::loader::{Bookmark, Cursor};
use super::log::Deferred;
use super::{Dispatcher, Space};
use crate::domain::{Durability, Mode, dead_letter_domain};
use crate::id::{PartitionId, QueueId, Sequence, Timestamp};
use crate::notice::Notice;
use crate::record::batch::{MESSAGE_HEADER_BYTES, Message};
use crate::record::{Change, Failure, NewChange, QueueAddress};
use crate::request::{DeadLetter, Declaration, Output, PeerRequest};

const RESEND_UNANSWERED: Duration = Duration::from_secs(5);
const RESEND_REFUSED: Duration = Duration::from_secs(1);

/// The progress of one queue's outbox.
pub(super) struct Postman {
    /// Letters up to this number may be sent.
    pub(super) committed: u64,
    send_at: Timestamp,
    is_refused: bool,
    /// Messages given up on since the last report.
    pub(super) poisoned: u64,
}

impl Postman {
    pub(super) fn new(committed: u64) -> Self {
        Self { committed, send_at: Timestamp(0), is_refused: false, poisoned: 0 }
    }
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
            let target = queue.settings().dead_letter_queue.as_deref().unwrap_or("a file in the data directory");
            let text = format!("{uri}: the app {app:?} gave up on message {sequence} ({reason}); it goes to {target}");
            self.notify(Notice::alarm("POISON_PILL", text));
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
            let origin = queue.uri();
            let cause = [
                ("tickspool.origin", Value::String(origin.as_bytes())),
                ("tickspool.origin.app", Value::String(letter.app.as_bytes())),
                ("tickspool.origin.sequence", Value::Int64(letter.sequence.0 as i64)),
                ("tickspool.reason", Value::String(letter.failure.name().as_bytes())),
                ("tickspool.attempts", Value::Int32(letter.attempts.into())),
            ];
            let labelled = self.clients.transcoder.rewrite(message.format, message.data, &Features::ALL, &cause);
            let (format, data) = labelled.unwrap_or((message.format, message.data));
            let target = queue.settings().dead_letter_queue.as_deref().and_then(|uri| Uri::parse(uri).ok());
            // A dead-letter queue in the domain that it serves would otherwise pass its own poison to itself for ever.
            let target = target.filter(|target| target.canonical() != origin);
            let source = QueueAddress { partition: self.config.partition, queue: id };
            let (number, guid, data) = (letter.number, message.guid, Bytes::copy_from_slice(data));
            let letter = Box::new(DeadLetter { source, number, origin, guid, format, data });
            let own = || Uri::parse(&format!("bmq://{}/{}", dead_letter_domain(&queue.domain.name), queue.name)).ok();
            if let Some(target) = target.or_else(own) {
                let request = PeerRequest::Route { target: target.into(), letter };
                self.outputs.push_back(Output::Send(PartitionId::CATALOG, request));
            }
            live.postman.send_at = self.now + RESEND_UNANSWERED;
        }
        let due = live.postman.send_at;
        self.wake_at(id, due);
    }

    pub(super) fn receive_letter(&mut self, declaration: &Declaration, letter: &DeadLetter, space: Space) {
        let (id, source, number) = (declaration.address.queue, letter.source, letter.number);
        let outcome = if declaration.domain.settings.mode == Mode::Broadcast {
            Err("a broadcast queue would not keep it".to_owned())
        } else if !self.declare(declaration) {
            Err("the queue has just been collected".to_owned())
        } else if self.store.queues[&id].letters_received.get(&source).is_some_and(|&last| last >= number) {
            Ok(())
        } else {
            self.store_letter(id, letter, space)
        };
        self.after_commit(Output::Send(source.partition, letter.answer(outcome)));
    }

    fn store_letter(&mut self, id: QueueId, letter: &DeadLetter, space: Space) -> Result<(), String> {
        let message =
            Message { guid: letter.guid, format: letter.format, crc: crc32c(&letter.data), data: &letter.data };
        let offer = Offer { queue: id, producer: None, bytes: MESSAGE_HEADER_BYTES + letter.data.len(), space };
        let mut verdict = Ok(());
        let outcome = self.admit(&offer, [(message, ())].into_iter(), |(), decided| verdict = decided);
        verdict.map_err(|cause| cause.to_string())?;
        outcome.stored_up_to.ok_or("no app of that queue takes it")?;
        let receipt: NewChange<'_> = Change::LetterReceived { source: letter.source, number: letter.number };
        if outcome.awaits.is_some() {
            receipt.encode(id, self.log.same_entry());
        }
        self.store.change(id, &receipt);
        self.publish(id, outcome);
        Ok(())
    }

    pub(super) fn letter_answered(&mut self, id: QueueId, number: u64, outcome: Result<(), String>) {
        let Some((queue, live)) = self.store.queues.get(&id).zip(self.queues.get_mut(&id)) else { return };
        if queue.outbox.front().is_none_or(|letter| letter.number != number) {
            return;
        }
        let was_refused = std::mem::replace(&mut live.postman.is_refused, outcome.is_err());
        live.postman.send_at = if outcome.is_ok() { self.now } else { self.now + RESEND_REFUSED };
        match outcome {
            Ok(()) => self.change(id, &Change::LetterSent),
            Err(_) if was_refused => {}
            Err(reason) => {
                let text = format!("{} keeps a poison message until its destination takes it: {reason}", queue.uri());
                self.notify(Notice::alarm("DEAD_LETTER_REFUSED", text));
            }
        }
        self.mark_ready(id);
    }
}

impl DeadLetter {
    /// The answer for the partition that sent it.
    pub fn answer(&self, outcome: Result<(), String>) -> PeerRequest {
        PeerRequest::LetterAnswered { queue: self.source.queue, number: self.number, outcome }
    }
}
