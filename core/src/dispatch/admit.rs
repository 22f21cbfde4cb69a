//! Decides the fate of each posted message: a duplicate, unwanted, refused, or stored.

use std::ops::Range;

use bytes::BytesMut;
use tickspool_wire::{AckCause, AckStatus};

use super::log::Deferred;
use super::quota::{Headroom, Scope};
use super::{Dispatcher, Space};
use crate::domain::{App, Durability, Settings};
use crate::id::{ClientId, Epoch, QueueId, Sequence};
use crate::record::batch::{
    BATCH_MESSAGES_MAX, BatchWriter, HEADER_BYTES, MESSAGE_HEADER_BYTES, Message, ProducerId, Stamp,
};
use crate::record::{AppSlot, Change, NewChange};
use crate::request::{ClientRequest, Output, PeerRequest, PutBatch, Reply, Request};
use crate::store::queue::only;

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
        let handle = attached.and_then(|client| client.handles.get(&batch.handle)).filter(|handle| handle.is_writer);
        let queue = handle.map(|handle| handle.queue);

        let (outcome, events) = match queue {
            Some(queue) => {
                let offer = Offer { queue, producer: Some(batch.producer), bytes: batch.messages.len(), space };
                let messages = batch.puts().map(|(put, ack_to)| {
                    (Message { guid: ack_to.guid, format: put.format, crc: put.crc, data: put.data }, ack_to)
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

    /// Stores those of `messages` that may be stored, as one batch, and tells `answer` the status of each.
    pub(super) fn admit<'a, Tag>(
        &mut self,
        offer: &Offer,
        messages: impl Iterator<Item = (Message<'a>, Tag)>,
        mut answer: impl FnMut(Tag, Result<(), AckCause>),
    ) -> Outcome {
        let queue = &self.store.queues[&offer.queue];
        let (settings, mut headroom) = (queue.settings(), self.headroom(queue));
        let live = self.queues.get_mut(&offer.queue).expect("every stored queue is live");
        let (durability, is_broadcast) = (settings.durability, live.feed.is_some());
        let remembers = offer.producer.is_some() && !is_broadcast;
        let is_committed_first = durability == Some(Durability::Quorum);
        let stamp = Stamp {
            queue: offer.queue,
            first: live.feed.as_ref().map_or(queue.next, |feed| feed.next),
            epoch: Epoch::following(queue.latest_epoch(), live.began, self.log.term_start, is_committed_first),
            arrival: self.now,
            producer: offer.producer.unwrap_or_default(),
            remembered_ms: if remembers { settings.deduplication_ms } else { 0 },
        };
        if is_broadcast {
            headroom = Headroom::UNLIMITED;
        }
        let is_selective = settings.apps.is_empty() || settings.apps.iter().any(|app| !app.subscriptions.is_empty());
        let space = if durability.is_some() { offer.space } else { Ok(()) };
        let mut writer = BatchWriter::new(match durability {
            Some(_) => {
                self.log.draft(if space.is_ok() { logged_bytes_max(settings, offer.bytes) } else { 0 }, self.now)
            }
            None => with_room(&mut live.buffer, HEADER_BYTES + offer.bytes),
        });

        let (mut has_duplicate, mut refused_by, before) = (false, None, live.counters);
        let (mut declined, mut history) = (Declined::default(), self.store.history.intake(stamp));
        for (message, tag) in messages {
            let outcome = if remembers && history.contains(message.guid) {
                has_duplicate = true;
                Err(AckCause::Duplicate)
            } else if is_selective && !declined.ask(&settings.apps, &message) {
                Ok(())
            } else if let Err(cause) = headroom.check(message.data.len()) {
                refused_by = refused_by.max(Scope::of(cause));
                Err(cause)
            } else if space.is_err() {
                space
            } else {
                if is_selective {
                    declined.record(stamp.first + writer.count());
                }
                headroom.take(message.data.len());
                writer.push(&message);
                history.remember(message.guid);
                Ok(())
            };
            live.counters.puts += 1;
            live.counters.put_bytes += message.data.len() as u64;
            live.counters.nacks += u64::from(outcome.is_err_and(|cause| cause.status() != AckStatus::Success));
            answer(tag, outcome);
        }
        drop(history);

        let nacks = live.counters.nacks - before.nacks;
        let acks = live.counters.puts - before.puts - nacks;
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
            self.confirm_declined(offer.queue, &declined, durability.is_some());
            self.usage_changed(offer.queue);
        }
        if let Some(scope) = refused_by {
            self.quota_refused(offer.queue, scope);
        }
        // Its successor may have stored what this leader refuses.
        let must_prove_lead = nacks > 0 && is_committed_first && self.config.is_replicated;
        if must_prove_lead {
            self.prove_lead(offer.queue);
        }
        // The original of a duplicate may not be durable yet.
        Outcome {
            awaits: durability.filter(|_| has_duplicate || must_prove_lead || stored_up_to.is_some()),
            stored_up_to,
            acks,
        }
    }

    /// Confirms messages for the apps whose subscriptions declined them. This goes in the entry that stores them, or
    /// a crash between the two would deliver them after all.
    fn confirm_declined(&mut self, queue: QueueId, declined: &Declined, is_journaled: bool) {
        for (app, ranges) in declined.ranges.iter().enumerate().filter(|(_, ranges)| !ranges.is_empty()) {
            let change: NewChange<'_> = Change::Confirm(app as AppSlot, ranges);
            if is_journaled {
                change.encode(queue, self.log.same_entry());
            }
            self.store.change(queue, &change);
        }
    }
}

/// The most that an offer of `bytes` can put in the log: its batch, a dead letter's receipt, and for each app with
/// subscriptions a confirm of every other message.
fn logged_bytes_max(settings: &Settings, bytes: usize) -> usize {
    let messages = (bytes / MESSAGE_HEADER_BYTES).min(BATCH_MESSAGES_MAX);
    let selective_apps = settings.apps.iter().filter(|app| !app.subscriptions.is_empty()).count();
    2 * HEADER_BYTES + bytes + selective_apps * (40 + 8 * messages)
}

/// The messages of a batch that each app's subscriptions decline.
#[derive(Default)]
struct Declined {
    ranges: Vec<Vec<Range<Sequence>>>,
    /// The apps that declined the message last asked about.
    latest: Vec<usize>,
}

impl Declined {
    /// Returns whether any app wants the message.
    fn ask(&mut self, apps: &[App], message: &Message<'_>) -> bool {
        let properties = message.properties();
        let wants =
            |app: &App| app.subscriptions.is_empty() || app.subscriptions.iter().any(|it| it.matches(&properties));
        self.latest.clear();
        self.latest.extend((0..apps.len()).filter(|&slot| !wants(&apps[slot])));
        self.latest.len() < apps.len()
    }

    /// The message last asked about is stored as `sequence`.
    fn record(&mut self, sequence: Sequence) {
        for &app in &self.latest {
            if self.ranges.len() <= app {
                self.ranges.resize_with(app + 1, Vec::new);
            }
            extend(&mut self.ranges[app], sequence);
        }
    }
}

/// Adds `sequence` to a list of ranges, joining it to the last where it can.
#[inline]
pub(super) fn extend(ranges: &mut Vec<Range<Sequence>>, sequence: Sequence) {
    match ranges.last_mut() {
        Some(last) if last.end == sequence => last.end += 1,
        _ => ranges.push(only(sequence)),
    }
}

/// One message that outlives its neighbours keeps their buffer, so the buffer's size follows the messages'.
fn with_room(buffer: &mut BytesMut, bytes: usize) -> &mut BytesMut {
    if !buffer.try_reclaim(bytes) {
        *buffer = BytesMut::with_capacity((bytes * 16).min(BUFFER_BYTES_MAX).max(bytes));
    }
    buffer
}
