//! Takes posted messages into one queue: it has each judged, and logs those that are kept as one batch.

use bytes::BytesMut;
use tickspool_wire::admin::QueueCounters;
use tickspool_wire::{AckCause, Step};

use super::batch_builder::BatchBuilder;
use super::config::Space;
use super::feed::Feed;
use super::key_gate::{KeyGate, ValueRoom};
use super::proposals::{Milestone, Stored};
use super::proposer::Proposer;
use super::quota::{Headroom, Quotas};
use crate::domain::{Durability, Mode, Settings};
use crate::id::{Epoch, QueueId, Timestamp};
use crate::record::AppSlot;
use crate::record::batch::{
    BATCH_MESSAGES_MAX, BatchWriter, HEADER_BYTES, MESSAGE_HEADER_BYTES, Message, ProducerId, Stamp,
};
use crate::request::Refusals;
use crate::store::queue::Usage;

/// Batches that bypass the journal are cut from buffers of up to this size.
const BUFFER_BYTES_MAX: usize = 64 << 10;

/// Messages that are offered to a queue together.
pub(super) struct Offer {
    pub(super) queue: QueueId,
    /// `None` for a dead letter, whose GUID is not remembered.
    pub(super) producer: Option<ProducerId>,
    /// For dead letters that return: the one app that gets them, whatever its subscriptions and their GUIDs.
    pub(super) only_app: Option<AppSlot>,
    /// At least what the messages take in a batch.
    pub(super) bytes: usize,
    pub(super) space: Space,
}

/// The outcome of an offer.
pub(super) struct Admitted {
    pub(super) refusals: Refusals,
    /// How many messages are answered with success: those that are stored, duplicates, and those that no app wants.
    pub(super) successes: u64,
    pub(super) has_stored: bool,
    /// The level that the log must reach before the answer is given.
    pub(super) awaits: Option<Durability>,
}

pub(super) struct Intake {
    /// When this leader took the queue over, or made it. New epochs come from it.
    began: Timestamp,
    /// What batches that bypass the journal are cut from. Each queue has its own, so that a message which stays for
    /// long keeps no other queue's memory in use.
    buffer: BytesMut,
}

impl Intake {
    pub(super) fn new(now: Timestamp) -> Self {
        Self { began: now, buffer: BytesMut::new() }
    }

    /// Stores those of `messages` that may be stored. `feed` gets them from here if they bypass the journal.
    pub(super) fn admit<'a>(
        &mut self,
        offer: &Offer,
        messages: impl Iterator<Item = (Message<'a>, Option<Step>)>,
        feed: Option<&mut Feed>,
        counters: &mut QueueCounters,
        quotas: &mut Quotas,
        proposer: &mut Proposer,
    ) -> Admitted {
        let (queue, now) = (proposer.queue(offer.queue), proposer.now);
        let (domain, durability) = (queue.domain.id, queue.settings().durability);
        let (is_committed_first, has_values) =
            (durability == Some(Durability::Quorum), queue.settings().keeps_last_values);
        let remembers = offer.producer.is_some() && !queue.settings().is_transient();
        let has_quota = queue.settings().mode != Mode::Broadcast || has_values;
        let stamp = Stamp {
            queue: offer.queue,
            first: queue.next,
            epoch: Epoch::following(queue.latest_epoch(), self.began, proposer.log.term_start(), is_committed_first),
            arrival: now,
            producer: offer.producer.unwrap_or_default(),
            remembered_ms: if remembers { queue.settings().deduplication_ms } else { 0 },
        };
        let headroom = if has_quota { quotas.headroom(queue, &proposer.store) } else { Headroom::UNLIMITED };
        let used = if has_values { proposer.store.last_values_bytes() } else { 0 };
        let (settings, history, values) = proposer.store.deduplicator(&stamp).expect("every stored queue has a domain");
        let keys = settings.key.as_deref().map(|name| {
            let (messages, bytes) = (BATCH_MESSAGES_MAX as u64, offer.bytes as u64);
            // A message can count twice: while it is pending, and as its key's value.
            let fits_quota = headroom.check(Usage { messages: 2 * messages, bytes: 2 * bytes }).is_ok();
            let room = ValueRoom { used, limit: proposer.config.last_values_bytes_max };
            KeyGate::new(name, values, room, Usage { messages, bytes }, fits_quota)
        });
        let space = if durability.is_some() { offer.space } else { Ok(()) };
        let writer = BatchWriter::new(match durability {
            Some(_) => proposer.log.draft(space.map_or(0, |()| logged_bytes_max(settings, offer.bytes)), now),
            None => with_room(&mut self.buffer, HEADER_BYTES + offer.bytes),
        });
        let mut builder = BatchBuilder::new(stamp.first, writer, settings, history, keys, headroom, space);

        let (mut refusals, mut count, mut bytes) = (Refusals::default(), 0, 0);
        for (message, step) in messages {
            let outcome = match offer.only_app {
                None => builder.offer(&message, step.as_ref()),
                Some(slot) => builder.offer_to(slot.into(), settings.apps.len(), &message),
            };
            outcome.unwrap_or_else(|cause| refusals.push(count, cause));
            (count, bytes) = (count + 1, bytes + message.data.len());
        }
        let failures = || refusals.runs().filter(|&(cause, _)| cause != AckCause::Duplicate);
        let nacks = failures().map(|(_, count)| count as u64).sum::<u64>();
        counters.puts += count as u64;
        counters.put_bytes += bytes as u64;
        counters.nacks += nacks;

        let (writer, changes) = builder.finish();
        let batch = writer.finish(stamp, durability.is_some());
        let end = batch.map(|batch| batch.sequences().end);
        counters.keyless += changes.keyless;
        batch.iter().for_each(|batch| proposer.store.append(batch));
        if end.is_some() && durability.is_none() {
            let bytes = self.buffer.split().freeze();
            feed.into_iter().for_each(|feed| feed.push(bytes.clone()));
            if proposer.queue(offer.queue).runs.get(stamp.first).is_some() {
                proposer.store.payloads.pin((offer.queue, stamp.first), bytes);
            }
        }
        changes.iter().for_each(|change| proposer.change_with_batch(offer.queue, &change));
        if has_quota {
            quotas.watch(offer.queue, domain, None, proposer);
            failures().for_each(|(cause, _)| quotas.watch(offer.queue, domain, Some(cause), proposer));
        }
        // A refusal is final, so it must not come from a deposed leader whose successor may have stored the message.
        let must_prove_lead = nacks > 0 && is_committed_first && proposer.config.is_replicated;
        if must_prove_lead {
            proposer.prove_lead(offer.queue);
        }
        // The original of a duplicate may not be durable yet.
        let has_duplicate = refusals.runs().any(|(cause, _)| cause == AckCause::Duplicate);
        let awaits = durability.filter(|_| has_duplicate || must_prove_lead || end.is_some() || changes.has_progress());
        let successes = count as u64 - nacks;
        proposer
            .milestone_after(awaits, Milestone::Stored(Stored { queue: offer.queue, end, successes, arrival: now }));
        Admitted { refusals, successes, has_stored: end.is_some(), awaits }
    }
}

/// The most that an offer of `bytes` can put in the log: its batch, a dead letter's receipt or a producer's progress,
/// and for each app with subscriptions a confirm of every other message.
pub(super) fn logged_bytes_max(settings: &Settings, bytes: usize) -> usize {
    let messages = (bytes / MESSAGE_HEADER_BYTES).min(BATCH_MESSAGES_MAX);
    let selective_apps = settings.apps.iter().filter(|app| !app.subscriptions.is_empty()).count();
    2 * HEADER_BYTES + bytes + selective_apps * (40 + 8 * messages)
}

/// One message that stays for long keeps its whole buffer in memory, so small messages get small buffers.
fn with_room(buffer: &mut BytesMut, bytes: usize) -> &mut BytesMut {
    if !buffer.try_reclaim(bytes) {
        *buffer = BytesMut::with_capacity((bytes * 16).min(BUFFER_BYTES_MAX).max(bytes));
    }
    buffer
}
