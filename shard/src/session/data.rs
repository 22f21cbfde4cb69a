//! PUT and CONFIRM events: checked where they arrive, then passed to partitions as slices of the receive buffer.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use tickspool_core::{BATCH_BYTES_MAX, BATCH_MESSAGES_MAX, ClientRequest, Code, Notice, PartitionId, PutBatch};
use tickspool_wire::{
    Ack, AckCause, Compression, ConfirmIter, DATA_BYTES_MAX, EventWriter, ExpandError, Format, Guid, MessageError, Put,
    PutIter, Transcoder,
};

use super::expansions::EXPANDED_BYTES_MAX;
use super::{Context, Session};

/// Reading pauses while this much of a client's PUTs is undecided or not yet durable. One event may overshoot it.
const PUT_CREDIT_BYTES: usize = 4 << 20;
/// What keeping track of a batch costs, counted against the credit so that tiny ones are bounded too.
const BATCH_OVERHEAD_BYTES: usize = 256;
/// A client's PUTs wait for the next turn once this much has been expanded for them, so that a small event which expands
/// a thousandfold holds up the other clients no longer than a large one would.
const TURN_EXPANDED_BYTES_MAX: usize = 1 << 20;
/// Beyond this, NACKs that were to wait for a client's first request are sent after all.
const WITHHELD_BYTES_MAX: usize = 1 << 20;

/// The batches that partitions have yet to answer.
#[derive(Default)]
pub(super) struct Puts {
    /// Each one's number and cost, oldest first.
    unanswered: VecDeque<(u64, usize)>,
    unanswered_bytes: usize,
    next_number: u64,
    /// For a client that makes no GUIDs: the tick of the next that we make for it.
    next_tick: Option<u64>,
    has_logged_refusal: bool,
    /// What has been expanded for the client in this turn.
    pub(super) expanded_bytes: usize,
    /// The rest of an event, which waits for the next turn.
    pub(super) unread: Option<Bytes>,
    /// NACKs that wait for the client's first request.
    withheld: Option<Box<EventWriter>>,
}

impl Puts {
    pub(super) fn make_guids(&mut self) {
        self.next_tick = Some(1);
    }

    /// The Java SDK sends PUTs while it still negotiates, and stops for good if their NACKs come before it has finished.
    /// Its first request shows that it has.
    pub(super) fn withhold_nacks(&mut self) {
        self.withheld = Some(Box::default());
    }

    #[inline]
    pub(super) fn has_had_its_turn(&self) -> bool {
        self.expanded_bytes >= TURN_EXPANDED_BYTES_MAX
    }

    fn expand<'a>(
        &mut self,
        put: &Put<'_>,
        transcoder: &'a mut Transcoder,
    ) -> Result<(Format, &'a [u8]), MessageError> {
        let expanded = transcoder.expand(put.format, put.data);
        // How far a failed one got is not known, so it ends the client's turn.
        self.expanded_bytes += expanded.map_or(TURN_EXPANDED_BYTES_MAX, |(_, data)| data.len());
        expanded
    }

    pub(super) fn needs_guids(&self) -> bool {
        self.next_tick.is_some()
    }

    pub(super) fn has_credit(&self) -> bool {
        self.unanswered_bytes < PUT_CREDIT_BYTES
    }

    pub(super) fn are_all_answered(&self) -> bool {
        self.unanswered.is_empty()
    }

    pub(super) fn answered(&mut self, batch: u64) {
        let position = self.unanswered.binary_search_by_key(&batch, |&(number, _)| number).ok();
        if let Some((_, cost)) = position.and_then(|position| self.unanswered.remove(position)) {
            self.unanswered_bytes -= cost;
        }
    }
}

/// Consecutive good messages for one handle.
struct Stretch {
    handle: u32,
    partition: PartitionId,
    /// The client id of the GUIDs that count as their producer's own series.
    producer: [u8; 6],
    span: Range<usize>,
    count: usize,
}

/// Why a message is answered without reaching its queue.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("its queue is not open for writing")]
    NotAWriter,
    #[error("its GUID is all zeros")]
    NoGuid,
    #[error("the limit is {} MiB of expanded messages that await their ACKs on a shard", EXPANDED_BYTES_MAX >> 20)]
    NoRoomToExpand,
    #[error(transparent)]
    Malformed(#[from] MessageError),
}

impl Refusal {
    fn cause(&self) -> AckCause {
        match self {
            Self::NotAWriter => AckCause::NotOpen,
            Self::NoRoomToExpand => AckCause::ExpansionsFull(EXPANDED_BYTES_MAX as u64),
            Self::Malformed(MessageError::Crc { .. }) => AckCause::Checksum,
            Self::Malformed(MessageError::TooLarge(_)) => AckCause::TooLarge(DATA_BYTES_MAX as u64),
            Self::Malformed(MessageError::Expand(ExpandError::TooLarge)) => {
                AckCause::ExpandsTooFar(DATA_BYTES_MAX as u64)
            }
            Self::Malformed(MessageError::Expand(_)) => AckCause::CorruptCompression,
            Self::NoGuid | Self::Malformed(_) => AckCause::Malformed,
        }
    }
}

impl Session {
    pub(super) fn take_puts(&mut self, body: &Bytes, context: &mut Context) {
        let (mut stretch, mut offset) = (None::<Stretch>, 0);
        for put in PutIter::new(body) {
            if self.puts.has_had_its_turn() {
                self.puts.unread = Some(body.slice(offset..));
                break;
            }
            let put = match put {
                Ok(put) => put,
                Err(error) => {
                    self.send_stretch(stretch, body, context);
                    return self.refuse(error, context);
                }
            };
            let span = offset..offset + put.raw.len();
            offset = span.end;
            let (is_good, producer) = (self.check(&put, context), self.producer_of(&put));
            if let Some(stretch) = &mut stretch
                && (is_good.is_ok() && !put.format.hides_properties())
                && (stretch.handle == put.queue_id && stretch.producer == producer)
                && (stretch.count < BATCH_MESSAGES_MAX && span.end - stretch.span.start <= BATCH_BYTES_MAX)
            {
                stretch.span.end = span.end;
                stretch.count += 1;
                continue;
            }
            self.send_stretch(stretch.take(), body, context);
            let partition = is_good.and_then(|()| self.writer_partition(put.queue_id).ok_or(Refusal::NotAWriter));
            let alone = |partition| Stretch { handle: put.queue_id, partition, producer, span, count: 1 };
            match partition.map(alone) {
                Ok(alone) if put.format.hides_properties() => self.send_expanded(&put, alone, context),
                Ok(alone) => stretch = Some(alone),
                Err(refusal) => self.nack(&put, &refusal, context),
            }
        }
        self.send_stretch(stretch, body, context);
    }

    pub(super) fn take_confirms(&mut self, body: Bytes, request: fn(Bytes) -> ClientRequest, context: &mut Context) {
        let records = match ConfirmIter::new(&body) {
            Ok(records) => records,
            Err(error) => return self.refuse(error, context),
        };
        let has_one_route = self.routes.len() == 1;
        for (&partition, route) in &mut self.routes {
            let mut last = None;
            let mut handles = records.clone().map(|record| record.queue_id).filter(|&id| last.replace(id) != Some(id));
            if has_one_route || handles.any(|id| self.handles.get(&id).and_then(|it| it.partition()) == Some(partition))
            {
                route.unsettled_bytes += body.len();
                context
                    .requests
                    .push_back((partition, tickspool_core::Request::Client(self.id, request(body.clone()))));
            }
        }
    }

    /// A compressed payload is expanded once here, so that no message is ACKed which a consumer could not read.
    #[inline]
    fn check(&mut self, put: &Put<'_>, context: &mut Context) -> Result<(), Refusal> {
        put.validate()?;
        if put.format.compression != Compression::None && !put.format.hides_properties() {
            self.puts.expand(put, &mut context.transcoder)?;
        }
        if put.guid.is_zero() && !self.puts.needs_guids() { Err(Refusal::NoGuid) } else { Ok(()) }
    }

    #[inline]
    fn producer_of(&self, put: &Put<'_>) -> [u8; 6] {
        let is_numbered = put.is_numbered && self.profile.features.resume && !self.puts.needs_guids();
        if is_numbered { put.guid.client_id() } else { self.profile.producer }
    }

    fn writer_partition(&self, handle: u32) -> Option<PartitionId> {
        self.handles.get(&handle).filter(|handle| handle.writers > 0)?.partition()
    }

    fn send_stretch(&mut self, stretch: Option<Stretch>, body: &Bytes, context: &mut Context) {
        let Some(Stretch { handle, partition, producer, span, count }) = stretch else { return };
        let (number, cost) = (self.puts.next_number, span.len() + BATCH_OVERHEAD_BYTES);
        self.puts.next_number += 1;
        self.puts.unanswered.push_back((number, cost));
        self.puts.unanswered_bytes += cost;
        let first_tick = self.puts.next_tick;
        self.puts.next_tick = first_tick.map(|tick| tick + count as u64);
        let batch = PutBatch {
            handle,
            number,
            messages: body.slice(span),
            first_tick,
            producer,
            tells_causes: self.profile.features.cause,
        };
        self.send(partition, ClientRequest::Put(batch), context);
    }

    /// The old style compresses the properties too, and subscriptions have to read those.
    #[cold]
    fn send_expanded(&mut self, put: &Put<'_>, alone: Stretch, context: &mut Context) {
        if !context.expansions.has_room() {
            return self.nack(put, &Refusal::NoRoomToExpand, context);
        }
        let (format, data) = match self.puts.expand(put, &mut context.transcoder) {
            Ok(expanded) => expanded,
            Err(error) => return self.nack(put, &error.into(), context),
        };
        let mut expanded = Put::new(put.queue_id, put.guid, format, data);
        (expanded.ack_requested, expanded.step) = (put.ack_requested, put.step);
        let mut writer = EventWriter::new();
        writer.put(&expanded);
        let event = context.expansions.count(writer.take());
        let header = tickspool_wire::frame(&event).ok().flatten().expect("the writer makes whole events");
        let span = header.header_length..header.length;
        self.send_stretch(Some(Stretch { span, ..alone }), &event, context);
    }

    /// Sends the NACKs that were waiting for the client's first request.
    pub(super) fn release_withheld(&mut self) {
        if let Some(mut withheld) = self.puts.withheld.take() {
            self.outbox.add_answers(withheld.take());
        }
    }

    #[cold]
    fn nack(&mut self, put: &Put<'_>, refusal: &Refusal, context: &mut Context) {
        let (guid, correlation_id) =
            if self.puts.needs_guids() { (Guid::ZERO, put.correlation_id) } else { (put.guid, 0) };
        let (status, cause) = (refusal.cause().status(), self.profile.features.cause.then(|| refusal.cause()));
        let ack = Ack { status, correlation_id, guid, queue_id: put.queue_id, cause };
        match &mut self.puts.withheld {
            Some(withheld) if withheld.len() < WITHHELD_BYTES_MAX => withheld.ack(&ack),
            _ => {
                self.release_withheld();
                self.outbox.write(|writer| writer.ack(&ack));
            }
        }
        if !std::mem::replace(&mut self.puts.has_logged_refusal, true) {
            let text =
                format!("{}: a PUT was refused, and later ones will be without a word here: {refusal}", self.name);
            context.notices.push_back(Notice::warning(Code::PutRefused, text));
        }
    }
}
