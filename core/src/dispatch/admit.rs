//! Takes posted messages into a queue: it has each judged, logs those that are kept, and answers when they are durable.

use bytes::BytesMut;
use tickspool_wire::{AckCause, Step};

use super::batch_builder::BatchBuilder;
use super::log::Deferred;
use super::quota::{Headroom, Scope};
use super::{Dispatcher, Space};
use crate::domain::{Durability, Settings};
use crate::id::{ClientId, Epoch, QueueId, Sequence};
use crate::record::batch::{
    BATCH_MESSAGES_MAX, BatchWriter, HEADER_BYTES, MESSAGE_HEADER_BYTES, Message, ProducerId, Stamp,
};
use crate::request::{ClientRequest, Output, PeerRequest, PutBatch, Reply, Request};

/// Batches that bypass the journal are cut from buffers of up to this size.
const BUFFER_BYTES_MAX: usize = 64 << 10;

/// Messages that ask to join a queue together.
pub(super) struct Offer {
    pub(super) queue: QueueId,
    /// `None` for a dead letter, which is not deduplicated by its GUID.
    pub(super) producer: Option<ProducerId>,
    /// At least what the messages take in a batch.
    pub(super) bytes: usize,
    pub(super) space: Space,
}

/// What an offer came to.
#[derive(Clone, Copy, Default)]
pub(super) struct Outcome {
    /// What the answer has to wait for.
    pub(super) awaits: Option<Durability>,
    /// The end of the stored messages, which consumers may see at the same time.
    pub(super) stored_up_to: Option<Sequence>,
    /// How many were answered with success.
    acks: u64,
}

impl Dispatcher {
    /// At most what `request` would add to the journal, if it asks to store messages there.
    pub fn journal_bytes(&self, request: &Request) -> Option<usize> {
        let (settings, bytes) = match request {
            Request::Client(client, ClientRequest::Put(batch)) => {
                let queue = self.clients[self.clients.key_of(*client)?].handles.get(&batch.handle)?.queue;
                (self.store.queues.get(&queue)?.settings(), batch.messages.len())
            }
            Request::Peer(PeerRequest::Deliver { declaration, letter }) => {
                (&declaration.domain.settings, MESSAGE_HEADER_BYTES + letter.data.len())
            }
            _ => return None,
        };
        settings.is_journaled().then(|| logged_bytes_max(settings, bytes))
    }

    pub(super) fn put(&mut self, client: ClientId, batch: &PutBatch, space: Space) {
        let attached = self.clients.key_of(client).map(|key| &self.clients[key]);
        let takes_steps = attached.is_some_and(|client| client.profile.features.resume);
        let handle = attached.and_then(|client| client.handles.get(&batch.handle)).filter(|handle| handle.is_writer);
        let queue = handle.map(|handle| handle.queue);

        let (outcome, events) = match queue {
            Some(queue) => {
                let offer = Offer { queue, producer: Some(batch.producer), bytes: batch.messages.len(), space };
                let messages = batch.puts().map(|(put, ack_to)| {
                    (
                        Message { guid: ack_to.guid, format: put.format, crc: put.crc, data: put.data },
                        put.step.filter(|_| takes_steps),
                        ack_to,
                    )
                });
                let mut acks = std::mem::take(&mut self.acks);
                let outcome = self.admit(&offer, messages, |ack_to, outcome| ack_to.answer(outcome, &mut acks));
                self.acks = acks;
                (outcome, self.acks.take())
            }
            None => (Outcome::default(), batch.answer_all(Err(AckCause::NotOpen))),
        };
        let reply = Reply::Acked { batch: batch.number, events };
        self.after(outcome.awaits, Deferred::Output(Output::Reply(client, reply)));
        queue.into_iter().for_each(|queue| self.publish(queue, outcome));
    }

    pub(super) fn publish(&mut self, queue: QueueId, Outcome { awaits, stored_up_to, acks }: Outcome) {
        self.pace.posted(acks as usize, self.now);
        self.after(awaits, Deferred::Publish { queue, end: stored_up_to, acks, since: self.now });
    }

    /// Stores those of `messages` that may be stored, as one batch, and tells `answer` the outcome of each.
    pub(super) fn admit<'a, Tag>(
        &mut self,
        offer: &Offer,
        messages: impl Iterator<Item = (Message<'a>, Option<Step>, Tag)>,
        mut answer: impl FnMut(Tag, Result<(), AckCause>),
    ) -> Outcome {
        let queue = &self.store.queues[&offer.queue];
        let (domain, durability, mut headroom) = (queue.domain.id, queue.settings().durability, self.headroom(queue));
        let live = self.queues.get_mut(&offer.queue).expect("every stored queue is live");
        let (is_broadcast, is_committed_first) = (live.feed.is_some(), durability == Some(Durability::Quorum));
        let remembers = offer.producer.is_some() && !is_broadcast;
        let stamp = Stamp {
            queue: offer.queue,
            first: live.feed.as_ref().map_or(queue.next, |feed| feed.next),
            epoch: Epoch::following(queue.latest_epoch(), live.began, self.log.term_start, is_committed_first),
            arrival: self.now,
            producer: offer.producer.unwrap_or_default(),
            remembered_ms: if remembers { queue.settings().deduplication_ms } else { 0 },
        };
        if is_broadcast {
            headroom = Headroom::UNLIMITED;
        }
        let (settings, history) = self.store.deduplicator(&stamp).expect("every stored queue has a domain");
        let space = if durability.is_some() { offer.space } else { Ok(()) };
        let writer = BatchWriter::new(match durability {
            Some(_) => self.log.draft(space.map_or(0, |()| logged_bytes_max(settings, offer.bytes)), self.now),
            None => with_room(&mut live.buffer, HEADER_BYTES + offer.bytes),
        });
        let mut builder = BatchBuilder::new(stamp.first, writer, &settings.apps, history, headroom, space);

        let (mut refusals, before) = (Refusals::default(), live.counters);
        for (message, step, tag) in messages {
            let outcome = builder.offer(&message, step.as_ref());
            live.counters.puts += 1;
            live.counters.put_bytes += message.data.len() as u64;
            outcome.unwrap_or_else(|cause| refusals.note(cause));
            answer(tag, outcome);
        }
        live.counters.nacks += refusals.count;
        let acks = live.counters.puts - before.puts - refusals.count;

        let (writer, changes) = builder.finish();
        let batch = writer.finish(stamp, durability.is_some());
        let stored_up_to = batch.map(|batch| batch.sequences().end);
        if let Some(batch) = batch.filter(|_| !is_broadcast) {
            self.store.append(&batch);
        }
        if batch.is_some() && durability.is_none() {
            let bytes = live.buffer.split().freeze();
            match &mut live.feed {
                Some(feed) => feed.publish(&bytes),
                None => self.store.payloads.pin((offer.queue, stamp.first), bytes),
            }
        }
        if !is_broadcast {
            // They go in the entry that stores the batch, so that a crash keeps both or neither.
            for change in changes.iter() {
                if durability.is_some() {
                    change.encode(offer.queue, self.log.same_entry());
                }
                self.store.change(offer.queue, &change);
            }
            self.usage_changed(offer.queue);
        }
        if let Some(scope) = refusals.quota {
            self.quota_refused(offer.queue, scope);
        }
        if refusals.count > 0 {
            self.watch_history_room(domain);
        }
        // Its successor may have stored what this leader refuses.
        let must_prove_lead = refusals.count > 0 && is_committed_first && self.config.is_replicated;
        if must_prove_lead {
            self.prove_lead(offer.queue);
        }
        // The original of a duplicate may not be durable yet.
        let must_wait = refusals.has_duplicate || must_prove_lead || stored_up_to.is_some() || changes.has_progress();
        Outcome { awaits: durability.filter(|_| must_wait), stored_up_to, acks }
    }
}

/// What became of the messages of an offer that were not stored.
#[derive(Default)]
struct Refusals {
    /// Duplicates are not counted, as they are answered with success.
    count: u64,
    has_duplicate: bool,
    /// The widest quota that refused one.
    quota: Option<Scope>,
}

impl Refusals {
    fn note(&mut self, cause: AckCause) {
        self.count += u64::from(cause != AckCause::Duplicate);
        self.has_duplicate |= cause == AckCause::Duplicate;
        self.quota = self.quota.max(Scope::of(cause));
    }
}

/// The most that an offer of `bytes` can put in the log: its batch, a dead letter's receipt or a producer's progress, and for each app with
/// subscriptions a confirm of every other message.
fn logged_bytes_max(settings: &Settings, bytes: usize) -> usize {
    let messages = (bytes / MESSAGE_HEADER_BYTES).min(BATCH_MESSAGES_MAX);
    let selective_apps = settings.apps.iter().filter(|app| !app.subscriptions.is_empty()).count();
    2 * HEADER_BYTES + bytes + selective_apps * (40 + 8 * messages)
}

/// One message that outlives its neighbours keeps their buffer, so the buffer's size follows the messages'.
fn with_room(buffer: &mut BytesMut, bytes: usize) -> &mut BytesMut {
    if !buffer.try_reclaim(bytes) {
        *buffer = BytesMut::with_capacity((bytes * 16).min(BUFFER_BYTES_MAX).max(bytes));
    }
    buffer
}
