//! One reader's way to its connection: its PUSHes, the marks among them, and whether it can take more.

use bytes::Bytes;
use tickspool_wire::{FeedFlags, Mark, MarkKind, Position, Stamp};

use super::sent_keys::SentKeys;
use crate::dispatch::clients::{Clients, PushTarget};
use crate::dispatch::push_writer::Push;
use crate::dispatch::round::Round;
use crate::id::{Epoch, Sequence, Timestamp};
use crate::record::batch::Message;
use crate::request::{Output, ReaderPosition, Reply, ValuesHeld};

/// The most that is written ahead of a conflating reader's application. Credit alone would allow a megabyte, and the
/// sockets' buffers several more.
const UNECHOED_BYTES_MAX: u64 = 64 << 10;
const ECHO_EVERY_BYTES: u64 = UNECHOED_BYTES_MAX / 4;
/// About what a PUSH adds to its data.
const PUSH_OVERHEAD_BYTES: u64 = 76;

/// A message with its place in its queue.
#[derive(Clone, Copy)]
pub(super) struct Posted<'a> {
    pub(super) message: Message<'a>,
    /// What `message` borrows from, if that can be shared.
    pub(super) buffer: Option<&'a Bytes>,
    pub(super) sequence: Sequence,
    pub(super) epoch: Epoch,
    pub(super) arrival: Timestamp,
}

pub(super) struct ReaderOutput {
    pub(super) target: PushTarget,
    sub_id: u32,
    pub(super) takes_marks: bool,
    has_relay: bool,
    /// Its relay must be able to tell the next leader where it had come to.
    tells_relay: bool,
    echoes: Option<Echoes>,
    /// How many messages it has lost without a mark to say so. The next PUSH tells it.
    pub(super) lost: u32,
    /// How many it has lost in all, since that was last reported to the operator.
    pub(super) unreported: u64,
    /// The sequence of the last position that it was given.
    pub(super) told: Option<u64>,
    /// The newest message that it was given out of its line, by this leader or an earlier one.
    pub(super) newest_conflated: Option<Position>,
    /// Present if it follows last values and takes no marks.
    pub(super) sent_keys: Option<Box<SentKeys>>,
    pub(super) values_held: ValuesHeld,
}

/// Counts of bytes since the reader attached.
#[derive(Default)]
struct Echoes {
    /// Tells this reader's echoes from those that it owed to an earlier leader.
    token: u64,
    written: u64,
    asked: u64,
    echoed: u64,
}

impl ReaderOutput {
    /// `echo_token` is given for a reader that is paced by its application.
    pub(super) fn new(
        target: PushTarget,
        sub_id: u32,
        takes_marks: bool,
        has_relay: bool,
        is_stored: bool,
        echo_token: Option<u64>,
    ) -> Self {
        let echoes = echo_token.map(|token| Echoes { token, ..Echoes::default() });
        Self {
            target,
            sub_id,
            takes_marks,
            has_relay,
            tells_relay: has_relay && is_stored,
            echoes,
            lost: 0,
            unreported: 0,
            told: None,
            newest_conflated: None,
            sent_keys: None,
            values_held: ValuesHeld::default(),
        }
    }

    #[inline]
    pub(super) fn is_open(&self, clients: &Clients) -> bool {
        clients.has_credit(self.target)
            && self.echoes.as_ref().is_none_or(|it| it.written - it.echoed < UNECHOED_BYTES_MAX)
    }

    pub(super) fn take_echo(&mut self, position: Position) {
        if let Some(echoes) = self.echoes.as_mut().filter(|echoes| echoes.token == position.epoch) {
            echoes.echoed = position.sequence.clamp(echoes.echoed, echoes.written);
        }
    }

    pub(super) fn count_lost(&mut self, count: u64) {
        self.lost = self.lost.saturating_add(count.try_into().unwrap_or(u32::MAX));
        self.unreported += count;
    }

    /// A message that cannot be put in a form that the client reads is counted as lost.
    #[inline(always)]
    pub(super) fn push(&mut self, posted: &Posted<'_>, subscription: u32, feed: FeedFlags, round: &mut Round<'_>) {
        let (epoch, sequence, arrival_ns) = (posted.epoch.0, posted.sequence.0, posted.arrival.0);
        self.note_sending(round.clients);
        if feed.is_in_sequence() {
            self.advance(Some(Position { epoch, sequence }), round.clients);
        }
        let push = Push {
            message: posted.message,
            batch: posted.buffer,
            subscription,
            stamp: Stamp { epoch, sequence, arrival_ns, lost: self.lost, attempts: 0, feed },
            is_out_of_order: false,
            exposes_sequence: round.queue.settings().expose_sequence,
            previous: None,
        };
        match round.clients.push(self.target, &push, round.outputs) {
            Ok(()) => self.lost = 0,
            Err(_) => self.count_lost(1),
        }
        if let Some(keys) = &mut self.sent_keys {
            keys.note(&posted.message, feed.has_left);
        }
        let Some(echoes) = &mut self.echoes else { return };
        echoes.written += posted.message.data.len() as u64 + PUSH_OVERHEAD_BYTES;
        if echoes.written - echoes.asked >= ECHO_EVERY_BYTES {
            echoes.asked = echoes.written;
            let token = Position { epoch: echoes.token, sequence: echoes.written };
            self.write_mark(MarkKind::Echo, token, round.clients);
        }
    }

    /// Messages are about to be written. Follow it with [`advance`](Self::advance) unless they are from a snapshot.
    #[inline]
    pub(super) fn note_sending(&mut self, clients: &mut Clients) {
        if self.sent_keys.is_some() && !std::mem::replace(&mut self.values_held.has_keys, true) && self.has_relay {
            self.note_position(None, clients);
        }
    }

    /// Ends the client's connection.
    pub(super) fn evict(&self, reason: String, round: &mut Round<'_>) {
        round.outputs.push_back(Output::Reply(round.clients.id_of(self.target), Reply::Evicted(reason)));
    }

    /// Tells the client, if it takes marks, and its relay in any case.
    pub(super) fn mark(&mut self, kind: MarkKind, position: Option<Position>, clients: &mut Clients) {
        if matches!(kind, MarkKind::Rewound | MarkKind::SnapshotBegin) {
            self.newest_conflated = None;
        }
        self.advance(position, clients);
        if self.takes_marks {
            self.write_mark(kind, position.unwrap_or_default(), clients);
        }
    }

    /// What is written next brings the reader to this position.
    #[inline]
    pub(super) fn advance(&mut self, after: Option<Position>, clients: &mut Clients) {
        self.told = after.map(|position| position.sequence);
        self.tell_relay(after, clients);
    }

    /// What is written next is the conflated message at `position`, and the reader has all that it wants up to `after`.
    pub(super) fn run_ahead(&mut self, position: Position, after: Position, clients: &mut Clients) {
        if self.newest_conflated.is_none_or(|newest| newest.sequence < position.sequence) {
            self.newest_conflated = Some(position);
            self.tell_relay(Some(after), clients);
        }
    }

    #[inline]
    fn tell_relay(&self, after: Option<Position>, clients: &mut Clients) {
        if self.tells_relay {
            self.note_position(after, clients);
        }
    }

    #[inline]
    fn note_position(&self, after: Option<Position>, clients: &mut Clients) {
        let Self { target, sub_id, newest_conflated, values_held, .. } = *self;
        let position = ReaderPosition { handle: target.handle, sub_id, after, newest_conflated, values_held };
        clients.note_position(target, position);
    }

    fn write_mark(&self, kind: MarkKind, position: Position, clients: &mut Clients) {
        clients.mark(self.target, &Mark { queue_id: self.target.handle, sub_id: self.sub_id, kind, position });
    }
}
