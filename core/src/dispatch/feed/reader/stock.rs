//! Keeps a stock listener's keys right across a new snapshot and a change of leader.
//!
//! A snapshot can only delete the keys that this leader knows the listener to have. A new leader learns them from the
//! last values, and the listener learns of those deleted meanwhile from the log. Where that fails, the one thing left
//! that makes a stock listener drop its keys is the end of its connection.

use tickspool_wire::{FeedFlags, Format, Guid, PropertyStyle, crc32c};

use super::sink::Sink;
use super::walk::{Log, Stop};
use crate::dispatch::feed::output::Posted;
use crate::dispatch::feed::sent_keys::SentKeys;
use crate::dispatch::feed::snapshot::Snapshot;
use crate::dispatch::feed::start::position_before;
use crate::dispatch::round::Round;
use crate::id::{Epoch, Sequence};
use crate::record::batch::Message;
use crate::store::last_values::FrozenValues;

/// The SDKs take no message without a payload.
const DELETE_PAYLOAD: &[u8] = b"deleted";
/// Stands for the broker where a GUID names its client.
const GUID_SOURCE: [u8; 6] = *b"delete";

/// A listener may have keys that this leader does not know of.
#[derive(Clone, Copy)]
pub(super) enum UnknownKeys {
    /// Each has a delete in the log below this message.
    DeletedBelow(Sequence),
    Untraceable,
}

impl UnknownKeys {
    /// Whether a listener can still have some once it has read the log up to `next`.
    pub(super) fn remain_at(self, next: Sequence) -> bool {
        !matches!(self, Self::DeletedBelow(end) if end <= next)
    }
}

/// Works out which keys a listener has from an earlier leader. It may count some that the listener never had.
pub(super) struct Recall {
    /// The first message that the earlier leader did not send.
    resumed_at: Sequence,
    /// The values, and the first slot that has not been looked at.
    progress: Option<(FrozenValues, usize)>,
    /// The keys that it has not found, once it is done.
    pub(super) missed: UnknownKeys,
}

/// Sends the deletes that go before a snapshot. If they went after it, a listener that is overtaken in one snapshot after
/// another would never get them, and its keys would pile up.
pub(super) struct Sweep {
    /// The first slot of the snapshot that has not been looked at.
    next_slot: usize,
}

impl Recall {
    pub(super) fn new(resumed_at: Sequence) -> Self {
        Self { resumed_at, progress: None, missed: UnknownKeys::Untraceable }
    }

    /// `None` once it is done.
    pub(super) fn advance(&mut self, sink: &mut Sink, log: &mut Log<'_>, round: &mut Round<'_>) -> Option<Stop> {
        let (name, values) = round.queue.settings().last_value_key().zip(log.values)?;
        // The values show neither what another filter chose, nor what a purge has removed.
        let is_purged = self.progress.is_none() && values.since() >= self.resumed_at;
        if is_purged || sink.output.values_held.filter != Some(sink.selection.digest()) {
            self.missed = UnknownKeys::Untraceable;
            return None;
        }
        let (values, next_slot) = self.progress.get_or_insert_with(|| {
            self.missed = UnknownKeys::DeletedBelow(values.deletes_end(round.queue.next));
            sink.selection.resume(name, round.queue.next);
            (values.freeze(), 0)
        });
        let keys = sink.output.sent_keys.get_or_insert_with(|| Box::new(SentKeys::new(log.key_table, name)));
        let can_lose_keys = sink.selection.can_lose(name);
        for (slot, value) in values.iter_from(*next_slot) {
            *next_slot = slot;
            if !log.take_step(round) {
                return Some(Stop::Yielded);
            }
            let message = value.message();
            if sink.selection.matches(&message) || (can_lose_keys && value.sequence >= self.resumed_at) {
                keys.assume(&message);
                sink.selection.assume(value.key());
            }
        }
        None
    }
}

impl Sweep {
    pub(super) fn begin(name: &str, sink: &mut Sink, log: &Log<'_>) -> Self {
        sink.output.sent_keys.get_or_insert_with(|| Box::new(SentKeys::new(log.key_table, name))).mark_all_stale(name);
        Self { next_slot: 0 }
    }

    /// `None` once it is done.
    pub(super) fn advance(
        &mut self,
        snapshot: &Snapshot,
        sink: &mut Sink,
        log: &mut Log<'_>,
        round: &mut Round<'_>,
    ) -> Option<Stop> {
        let keys = sink.output.sent_keys.as_mut()?;
        for (slot, value) in snapshot.values.iter_from(self.next_slot) {
            if !keys.has_stale() {
                return None;
            } else if !log.take_step(round) {
                return Some(Stop::Yielded);
            }
            self.next_slot = slot + 1;
            if sink.selection.matches(&value.message()) {
                keys.keep(&value.message());
            }
        }
        let (subscription, position) =
            (sink.selection.served().first()?.id, position_before(snapshot.end, round.queue));
        let (sequence, epoch, mut data) = (Sequence(position.sequence), Epoch(position.epoch), Vec::new());
        while sink.output.sent_keys.as_mut()?.has_stale() {
            if !sink.output.is_open(round.clients) {
                return Some(Stop::Blocked);
            } else if !log.take_step(round) {
                return Some(Stop::Yielded);
            }
            data.clear();
            sink.output.sent_keys.as_mut()?.delete_stale(&mut data);
            data.extend_from_slice(DELETE_PAYLOAD);
            let guid = Guid::from_parts(round.steps as u32, round.now.0, GUID_SOURCE);
            let format = Format { style: PropertyStyle::New, ..Format::PLAIN };
            let message = Message { guid, format, crc: crc32c(&data), data: &data };
            let posted = Posted { message, buffer: None, sequence, epoch, arrival: round.now };
            sink.output.push(&posted, subscription, FeedFlags { is_snapshot: true, ..FeedFlags::default() }, round);
        }
        None
    }
}
