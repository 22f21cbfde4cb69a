//! Posts, from the call to the ACK.
//!
//! A post is encoded once, into a batch that is one PUT event. The same bytes are sent and kept for resending, and are
//! freed once every post up to the batch's end is resolved. Tokens are consecutive, so they index the table of posts.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use tickspool_wire::{
    Compressor, DATA_BYTES_MAX, DELETE_PROPERTY, EventWriter, Features, Format, PropertyStyle, Put, PutIter, Step,
    Transcoder, Value, frame, turn_decimals_into_strings, write_properties,
};

use super::inbox::Inbox;
use super::queue_state::QueueState;
use super::queues::Queues;
use crate::post::{Name, ProducerName};
use crate::{Ack, AckCause, AckStatus, Compression, Error, Event, Guid, MessageError, Post, Queue, Token};

/// The size of a batch, and of the buffers that batches are cut from.
pub(crate) const BATCH_BYTES: usize = 128 << 10;
/// More than an event's header and a message's longest header and padding.
const OVERHEAD_BYTES: usize = 96;
const COMPRESS_BYTES_MIN: usize = 1024;
const COUNTER_MASK: u64 = (1 << 22) - 1;

/// Whole events, ready to be written.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub(crate) bytes: Bytes,
    /// If they are PUTs, the token after that of the last.
    pub(crate) posts_end: Option<u64>,
}

impl Chunk {
    pub(crate) fn control_bytes(&self) -> usize {
        if self.posts_end.is_some() { 0 } else { self.bytes.len() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Awaits {
    Ack,
    /// It asked for no ACK.
    Sending,
    Nothing,
}

#[derive(Debug, Clone, Copy)]
struct Entry {
    guid: Guid,
    queue: Queue,
    queue_id: u32,
    awaits: Awaits,
}

/// The fields of a post's header that the application chooses.
#[derive(Debug, Clone, Copy)]
struct PostHeader {
    /// `None` asks for a fresh one.
    guid: Option<Guid>,
    wants_ack: bool,
    is_numbered: bool,
    step: Option<Step>,
}

/// What an ACK from the broker means for its post.
#[derive(Debug)]
pub(super) enum AckOutcome {
    Resolved(Ack),
    Resending,
    Unawaited,
}

/// What the posts of a batch have in common.
#[derive(Debug, Default)]
struct Batch {
    event: Bytes,
    tokens: std::ops::Range<u64>,
    /// Its age counts from here: when it was first sent or found waiting, so never after the broker first saw it.
    since: Option<Duration>,
    /// The most demanding style and compression in it.
    needs: Format,
    /// Whether it has a numbered post, whose flag only a broker with RESUME may see.
    has_numbers: bool,
    /// Whether a post has a decimal property, which a broker without DECIMAL is sent as a string.
    has_decimals: bool,
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    client_id: [u8; 6],
    producer: Option<ProducerName>,
    /// Every post from the oldest unresolved one, whose token is `first`.
    entries: VecDeque<Entry>,
    first: u64,
    unacked: usize,

    sealed: VecDeque<Batch>,
    sealed_bytes: usize,
    /// How many of `sealed` the present connection has had.
    sent: usize,
    /// Posts below this token have been written to some connection, at least in part.
    sent_below: u64,
    /// Posts below this token went to an earlier connection too.
    resent_below: u64,
    /// The last post that was sent again because it had been altered on its way.
    repaired: Option<u64>,
    open: Batch,
    writer: EventWriter,
    /// Whether the driver has a copy of each post in the open batch, which then needs no sending.
    is_open_copied: bool,

    /// Finds posts below `indexed` when the counter in the GUID cannot. Empty while ACKs come in order.
    index: BTreeSet<(u32, Guid, u64)>,
    indexed: u64,

    compressor: Compressor,
    scratch: Vec<u8>,
}

impl Outbox {
    pub(super) fn new(client_id: [u8; 6], producer: Option<ProducerName>) -> Self {
        Self { client_id, producer, ..Self::default() }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.sealed_bytes + self.writer.len()
    }

    #[inline]
    pub(super) fn unacked(&self) -> usize {
        self.unacked
    }

    #[inline]
    fn has_full_batch(&self) -> bool {
        self.sent < self.sealed.len()
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        self.has_full_batch() || !(self.writer.is_empty() || self.is_open_copied)
    }

    pub(super) fn is_open(&self, Token(token): Token) -> bool {
        self.entry(token).is_some_and(|entry| entry.awaits != Awaits::Nothing)
    }

    #[inline]
    fn entry(&self, token: u64) -> Option<&Entry> {
        self.entries.get(token.checked_sub(self.first)? as usize)
    }

    /// Adds a post. With `copy`, its PUT is also written there for the caller to send, and all before it must be sent.
    pub(super) fn add(
        &mut self,
        now: Duration,
        state: &mut QueueState,
        post: &Post<'_>,
        broker: &Features,
        copy: Option<&mut EventWriter>,
    ) -> Result<Token, Error> {
        if post.payload.is_empty() {
            return Err(MessageError::Empty.into());
        }
        let header = PostHeader {
            guid: self.chosen_guid(state, post.name)?,
            wants_ack: post.wants_ack,
            is_numbered: matches!(post.name, Name::Number(_)),
            step: self.step(state, post.name)?,
        };
        let copy = copy.map(|copy| (copy, broker));
        let compression = match post.compression {
            _ if post.payload.len() < COMPRESS_BYTES_MIN => Compression::None,
            Compression::Lz4 if !broker.lz4 => Compression::None,
            compression => compression,
        };
        if post.properties.is_empty() && !post.is_delete && compression == Compression::None {
            check_size(post.payload.len())?;
            return Ok(self.append(now, state, header, Format::PLAIN, post.payload, copy));
        }
        let mut data = std::mem::take(&mut self.scratch);
        data.clear();
        let token = self.assemble(state, post, compression, &mut data).map(|format| {
            let has_decimals = post.properties.iter().any(|(_, value)| matches!(value, Value::Decimal(_)));
            // A copy leaves as it is written here. Other posts are fitted to their broker when they are sent.
            if has_decimals && copy.is_some() && !broker.decimal {
                turn_decimals_into_strings(&mut data);
            }
            let token = self.append(now, state, header, format, &data, copy);
            self.open.has_decimals |= has_decimals;
            token
        });
        if data.capacity() <= 8 * BATCH_BYTES {
            self.scratch = data;
        }
        token
    }

    #[inline]
    fn chosen_guid(&self, state: &QueueState, name: Name) -> Result<Option<Guid>, Error> {
        let guid = match name {
            Name::Fresh | Name::Reaching(_) => return Ok(None),
            Name::Guid(Guid::ZERO) => Err("a GUID cannot be all zeros"),
            Name::Guid(guid) => Ok(guid),
            _ if state.is_unstored_broadcast() || state.deduplication_time.is_zero() => Err(
                "this queue would store a repeated post twice; use a domain with a deduplicationTimeMs, and with retention if it is broadcast",
            ),
            Name::Key(guid) => Ok(guid),
            Name::Number(number) => match self.producer {
                Some(producer) => producer.guid(number).ok_or("a post's number must be below 2^56"),
                None => Err("a numbered post needs a producer's name; set Config::producer"),
            },
        };
        guid.map(Some).map_err(Error::Invalid)
    }

    #[inline]
    fn step(&self, state: &QueueState, name: Name) -> Result<Option<Step>, Error> {
        let Name::Reaching(reaches) = name else { return Ok(None) };
        let (Some(producer), Some(progress)) = (self.producer, state.progress) else {
            return Err(Error::Invalid("a post with a progress needs a queue opened with QueueOptions::resumable"));
        };
        if reaches.digest == 0 {
            return Err(Error::Invalid("a digest of 0 stands for a producer that has posted nothing; use another"));
        }
        Ok(Some(Step { producer: producer.hash, after: progress.digest, reaches }))
    }

    /// Writes properties and payload into `data`.
    fn assemble(
        &mut self,
        state: &mut QueueState,
        post: &Post<'_>,
        compression: Compression,
        data: &mut Vec<u8>,
    ) -> Result<Format, Error> {
        if !post.properties.iter().all(|(name, _)| name.starts_with(|c: char| c.is_ascii_alphanumeric())) {
            return Err(Error::Invalid("a property name must start with a letter or digit"));
        }
        let properties =
            post.properties.iter().copied().chain(post.is_delete.then_some((DELETE_PROPERTY, true.into())));
        let style = write_properties(data, PropertyStyle::New, properties).map_err(MessageError::from)?;
        let area_len = data.len();
        // The limit holds before compression too, or no consumer could expand the message.
        check_size(area_len + post.payload.len())?;
        if !self.compressor.compress(compression, post.payload, data) {
            data.extend_from_slice(post.payload);
            return Ok(Format { style, compression: Compression::None });
        }
        state.meter.total.compressed += 1;
        state.meter.total.ratio_sum += post.payload.len() as f64 / (data.len() - area_len) as f64;
        Ok(Format { style, compression })
    }

    #[inline(always)]
    fn append(
        &mut self,
        now: Duration,
        state: &mut QueueState,
        PostHeader { guid, wants_ack, is_numbered, step }: PostHeader,
        format: Format,
        data: &[u8],
        copy: Option<(&mut EventWriter, &Features)>,
    ) -> Token {
        let bytes = data.len() + OVERHEAD_BYTES;
        if self.writer.spare() < bytes || self.writer.len() + bytes > BATCH_BYTES {
            // Sealing first means that a growing buffer never copies what it holds.
            self.seal();
            self.writer.reserve(bytes.max(BATCH_BYTES));
        }
        if self.is_open_copied != copy.is_some() {
            self.seal();
            self.is_open_copied = copy.is_some();
        }
        let token = self.open.tokens.end;
        self.open.tokens.end += 1;
        if format.style == PropertyStyle::New {
            self.open.needs.style = format.style;
        }
        if format.compression == Compression::Lz4 {
            self.open.needs.compression = format.compression;
        }
        let guid = guid.unwrap_or_else(|| self.fresh_guid(token));
        let mut put = Put::new(state.queue_id, guid, format, data);
        (put.ack_requested, put.is_numbered, put.step) = (wants_ack, is_numbered, step);
        self.open.has_numbers |= is_numbered;
        if let Some(step) = step {
            state.progress = Some(step.reaches);
        }
        self.writer.put(&put);
        if let Some((copy, broker)) = copy {
            put.is_numbered &= broker.resume;
            copy.put(&put);
            self.open.since.get_or_insert(now);
        }

        let awaits = if wants_ack { Awaits::Ack } else { Awaits::Sending };
        self.entries.push_back(Entry { guid, queue: state.handle, queue_id: state.queue_id, awaits });
        self.unacked += usize::from(wants_ack);
        state.unacked += usize::from(wants_ack);
        state.meter.total.messages_out += 1;
        state.meter.total.bytes_out += data.len() as u64;
        Token(token)
    }

    /// Tick and counter both rise by one from post to post, so the broker can remember a run of them as one range.
    #[inline]
    fn fresh_guid(&self, token: u64) -> Guid {
        Guid::from_parts(token as u32, token + 1, self.client_id)
    }

    fn seal(&mut self) {
        if self.writer.is_empty() {
            return;
        }
        let end = self.open.tokens.end;
        let batch = std::mem::replace(&mut self.open, Batch { tokens: end..end, ..Batch::default() });
        let event = self.writer.take();
        if event.len() > BATCH_BYTES {
            // With a new buffer here, the large one is freed together with its message.
            self.writer = EventWriter::new();
        }
        self.sealed_bytes += event.len();
        self.sealed.push_back(Batch { event, ..batch });
        self.sent += usize::from(self.is_open_copied);
    }

    /// The next PUT event for a broker with these features.
    pub(super) fn next_batch(&mut self, now: Duration, broker: &Features) -> Option<Chunk> {
        if !self.has_full_batch() {
            self.seal();
        }
        while let Some(batch) = self.sealed.get_mut(self.sent) {
            self.sent += 1;
            batch.since.get_or_insert(now);
            let start = batch.tokens.start.max(self.first);
            let entries = (start - self.first) as usize..(batch.tokens.end - self.first) as usize;
            let open = |entry: &Entry| entry.awaits != Awaits::Nothing;
            let whole = start == batch.tokens.start && self.entries.range(entries.clone()).all(open);
            let is_known = (broker.resume || !batch.has_numbers) && (broker.decimal || !batch.has_decimals);
            let event = if whole && batch.needs.is_readable_by(broker) && is_known {
                batch.event.clone()
            } else {
                let skipped = (start - batch.tokens.start) as usize;
                let keep = std::iter::repeat_n(false, skipped).chain(self.entries.range(entries.clone()).map(open));
                rebuild(&batch.event, keep, broker)
            };
            if !event.is_empty() {
                return Some(Chunk { bytes: event, posts_end: Some(batch.tokens.end) });
            }
        }
        None
    }

    /// Notes that the posts below `end` are being written. That resolves those that asked for no ACK.
    pub(super) fn mark_sent(&mut self, end: u64) {
        let start = self.sent_below.max(self.first);
        self.sent_below = self.sent_below.max(end);
        if start < end {
            let entries = self.entries.range_mut((start - self.first) as usize..(end - self.first) as usize);
            entries.filter(|entry| entry.awaits == Awaits::Sending).for_each(|entry| entry.awaits = Awaits::Nothing);
            self.trim();
        }
    }

    /// Notes that each post sent so far went to a connection that has ended.
    pub(super) fn mark_sent_posts_in_doubt(&mut self) {
        self.resent_below = self.sent_below;
    }

    /// Starts again from the oldest unresolved post, for a new connection.
    pub(super) fn rewind(&mut self) {
        self.seal();
        self.trim();
        self.mark_sent_posts_in_doubt();
        self.sent = 0;
    }

    /// Resolves the post that an ACK names, if one awaits it.
    #[inline(always)]
    pub(super) fn acknowledge(&mut self, record: &tickspool_wire::Ack) -> AckOutcome {
        let &tickspool_wire::Ack { queue_id, guid, status, cause, .. } = record;
        let is_it = |token: &u64| {
            self.entry(*token).is_some_and(|e| e.guid == guid && e.queue_id == queue_id && e.awaits == Awaits::Ack)
        };
        let by_counter = self.first + (u64::from(guid.counter()).wrapping_sub(self.first) & COUNTER_MASK);
        let Some(token) = [self.first, by_counter].into_iter().find(is_it).or_else(|| self.search(queue_id, guid))
        else {
            return AckOutcome::Unawaited;
        };
        if cause == Some(AckCause::Checksum) && self.resend_altered(token) {
            return AckOutcome::Resending;
        }
        let mut ack = Ack { status, cause, is_in_doubt: false, ..self.resolve(token) };
        if status == AckStatus::Success {
            // A fresh GUID can only be a duplicate of this post's own first copy, which the application need not know.
            ack.cause = cause.filter(|_| guid != self.fresh_guid(token));
        } else if token < self.resent_below {
            // A refusal concerns one copy. The copy sent on the earlier connection may still arrive and be stored.
            (ack.status, ack.is_in_doubt) = (AckStatus::Unknown, true);
        } else {
            ack.is_in_doubt = cause.map_or(status == AckStatus::Unknown, AckCause::is_in_doubt);
        }
        self.trim();
        AckOutcome::Resolved(ack)
    }

    /// Sends a post that the broker found altered once more, unless a later one has left and may be stored ahead of it.
    #[cold]
    fn resend_altered(&mut self, token: u64) -> bool {
        self.seal();
        let last_sent = self.sealed.range(..self.sent).next_back();
        // Every unresolved post of its batch is sent again with it, so it must be the only one.
        let is_alone = token == self.first && last_sent.is_some_and(|batch| batch.tokens.end == token + 1);
        let resends = is_alone && self.sent_below <= token + 1 && self.repaired.replace(token) != Some(token);
        self.sent -= usize::from(resends);
        resends
    }

    /// Finds a post whose GUID the application supplied, and whose ACK has overtaken another.
    #[cold]
    fn search(&mut self, queue_id: u32, guid: Guid) -> Option<u64> {
        let start = self.indexed.max(self.first);
        for (entry, token) in self.entries.range((start - self.first) as usize..).zip(start..) {
            if entry.awaits == Awaits::Ack {
                self.index.insert((entry.queue_id, entry.guid, token));
            }
        }
        self.indexed = self.open.tokens.end;
        self.index.range((queue_id, guid, 0)..=(queue_id, guid, u64::MAX)).next().map(|&(_, _, token)| token)
    }

    /// Ends a post's wait. The ACK that this gives says that its result is unknown.
    #[inline(always)]
    fn resolve(&mut self, token: u64) -> Ack {
        let entry = &mut self.entries[(token - self.first) as usize];
        self.unacked -= usize::from(entry.awaits == Awaits::Ack);
        entry.awaits = Awaits::Nothing;
        if token < self.indexed {
            self.index.remove(&(entry.queue_id, entry.guid, token));
        }
        let (queue, guid) = (entry.queue, entry.guid);
        Ack { token: Token(token), queue, guid, status: AckStatus::Unknown, cause: None, is_in_doubt: true }
    }

    /// Frees the resolved posts at the front, and their batches.
    #[inline]
    fn trim(&mut self) {
        while self.entries.pop_front_if(|entry| entry.awaits == Awaits::Nothing).is_some() {
            self.first += 1;
        }
        while let Some(batch) = self.sealed.pop_front_if(|batch| batch.tokens.end <= self.first) {
            self.sealed_bytes -= batch.event.len();
            self.sent = self.sent.saturating_sub(1);
        }
    }

    /// Fails, as unknown, each open post that `picks` chooses by its queue, its age and whether it was sent.
    pub(super) fn fail(
        &mut self,
        now: Duration,
        queues: &mut Queues,
        inbox: &mut Inbox,
        picks: impl Fn(&QueueState, Duration, bool) -> bool,
    ) {
        self.seal();
        for index in 0..self.sealed.len() {
            let batch = &mut self.sealed[index];
            let age = now - *batch.since.get_or_insert(now);
            for token in batch.tokens.clone() {
                let Some(&Entry { queue, guid, awaits, .. }) = self.entry(token) else { continue };
                let Some(state) = queues.get_mut(queue) else { continue };
                if awaits == Awaits::Nothing || !picks(state, age, token < self.sent_below) {
                    continue;
                }
                let ack = self.resolve(token);
                if awaits == Awaits::Ack {
                    state.unacked -= 1;
                    inbox.add_ack(ack);
                } else {
                    inbox.notify(Event::PostDropped { guid, status: ack.status });
                }
            }
        }
        self.trim();
    }
}

fn check_size(bytes: usize) -> Result<(), MessageError> {
    if bytes > DATA_BYTES_MAX { Err(MessageError::TooLarge(bytes)) } else { Ok(()) }
}

/// A copy of one of our PUT events with only the messages to `keep`, in a form that the broker reads.
#[cold]
fn rebuild(event: &[u8], keep: impl Iterator<Item = bool>, broker: &Features) -> Bytes {
    const OURS: &str = "the event was written by this client";
    let header = frame(event).ok().flatten().expect(OURS);
    let (mut writer, mut transcoder, mut fitted) = (EventWriter::new(), Transcoder::new(), Vec::new());
    for (put, _) in PutIter::new(header.body(event)).zip(keep).filter(|&(_, keep)| keep) {
        let put = put.expect(OURS);
        let (format, data) = if put.format.is_readable_by(broker) {
            (put.format, put.data)
        } else {
            transcoder.rewrite(put.format, put.data, broker, &[]).expect(OURS)
        };
        fitted.clear();
        fitted.extend_from_slice(data);
        if format.style != PropertyStyle::None && !broker.decimal {
            turn_decimals_into_strings(&mut fitted);
        }
        let mut rewritten = Put::new(put.queue_id, put.guid, format, &fitted);
        (rewritten.ack_requested, rewritten.step) = (put.ack_requested, put.step);
        rewritten.is_numbered = put.is_numbered && broker.resume;
        writer.put(&rewritten);
    }
    writer.take()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{QueueOptions, Uri};

    #[test]
    fn a_new_connection_gets_only_the_posts_without_an_ack() {
        let (handle, uri) = (Queue { slot: 0, serial: 0 }, Uri::parse("bmq://local.priority/q").unwrap());
        let (mut outbox, mut state) = (Outbox::default(), QueueState::new(handle, uri, QueueOptions::writer(), 0, 0));
        for payload in ["first", "second"] {
            outbox.add(Duration::ZERO, &mut state, &Post::new(payload), &Features::ALL, None).unwrap();
        }
        outbox.next_batch(Duration::ZERO, &Features::ALL).unwrap();
        outbox.resolve(1);
        outbox.rewind();
        let event = outbox.next_batch(Duration::ZERO, &Features::ALL).unwrap().bytes;
        let puts = PutIter::new(frame(&event).unwrap().unwrap().body(&event));
        assert_eq!(Vec::from_iter(puts.map(|put| put.unwrap().data)), [b"first"]);
    }
}
