//! PUT and CONFIRM events: checked where they arrive, then passed to partitions as slices of the receive buffer.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use tickspool_core::{BATCH_BYTES_MAX, BATCH_MESSAGES_MAX, ClientRequest, Notice, PartitionId, PutBatch};
use tickspool_wire::{Ack, AckStatus, ConfirmIter, EventWriter, Guid, MessageError, Put, PutIter};

use super::expansions::EXPANDED_BYTES_MAX;
use super::{Context, Session};

/// Reading pauses while this much of a client's PUTs is undecided or not yet durable. One event may overshoot it.
const PUT_CREDIT_BYTES: usize = 4 << 20;
/// What keeping track of a batch costs, counted against the credit so that tiny ones are bounded too.
const BATCH_OVERHEAD_BYTES: usize = 256;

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
}

impl Puts {
    pub(super) fn make_guids(&mut self) {
        self.next_tick = Some(1);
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

impl Session {
    pub(super) fn take_puts(&mut self, body: &Bytes, context: &mut Context) {
        let (mut stretch, mut offset) = (None::<Stretch>, 0);
        for put in PutIter::new(body) {
            let put = match put {
                Ok(put) => put,
                Err(error) => {
                    self.send_stretch(stretch, body, context);
                    return self.refuse(error, context);
                }
            };
            let span = offset..offset + put.raw.len();
            offset = span.end;
            let is_good = self.check(&put);
            if let Some(stretch) = &mut stretch
                && (is_good.is_ok() && !put.format.hides_properties())
                && (stretch.handle == put.queue_id && stretch.count < BATCH_MESSAGES_MAX)
                && span.end - stretch.span.start <= BATCH_BYTES_MAX
            {
                stretch.span.end = span.end;
                stretch.count += 1;
                continue;
            }
            self.send_stretch(stretch.take(), body, context);
            let partition = is_good.and_then(|()| self.writer_partition(put.queue_id).ok_or(Refusal::NotAWriter));
            match partition {
                Ok(partition) if put.format.hides_properties() => self.send_expanded(&put, partition, context),
                Ok(partition) => stretch = Some(Stretch { handle: put.queue_id, partition, span, count: 1 }),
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

    #[inline]
    fn check(&self, put: &Put<'_>) -> Result<(), Refusal> {
        put.validate()?;
        if put.guid.is_zero() && self.puts.next_tick.is_none() { Err(Refusal::NoGuid) } else { Ok(()) }
    }

    fn writer_partition(&self, handle: u32) -> Option<PartitionId> {
        self.handles.get(&handle).filter(|handle| handle.writers > 0)?.partition()
    }

    fn send_stretch(&mut self, stretch: Option<Stretch>, body: &Bytes, context: &mut Context) {
        let Some(Stretch { handle, partition, span, count }) = stretch else { return };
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
            producer: self.profile.producer,
            tells_causes: self.profile.features.cause,
        };
        self.send(partition, ClientRequest::Put(batch), context);
    }

    /// The old style compresses the properties too, and subscriptions have to read those.
    #[cold]
    fn send_expanded(&mut self, put: &Put<'_>, partition: PartitionId, context: &mut Context) {
        if !context.expansions.has_room() {
            return self.nack(put, &Refusal::NoRoomToExpand, context);
        }
        let (format, data) = match context.transcoder.expand(put.format, put.data) {
            Ok(expanded) => expanded,
            Err(error) => return self.nack(put, &error.into(), context),
        };
        let mut expanded = Put::new(put.queue_id, put.guid, format, data);
        expanded.ack_requested = put.ack_requested;
        let mut writer = EventWriter::new();
        writer.put(&expanded);
        let event = context.expansions.count(writer.take());
        let header = tickspool_wire::frame(&event).ok().flatten().expect("the writer makes whole events");
        let span = header.header_length..header.length;
        self.send_stretch(Some(Stretch { handle: put.queue_id, partition, span, count: 1 }), &event, context);
    }

    #[cold]
    fn nack(&mut self, put: &Put<'_>, refusal: &Refusal, context: &mut Context) {
        let (guid, correlation_id) =
            if self.puts.next_tick.is_some() { (Guid::ZERO, put.correlation_id) } else { (put.guid, 0) };
        let ack = Ack { status: AckStatus::Unknown, correlation_id, guid, queue_id: put.queue_id, cause: None };
        self.outbox.write(|writer| writer.ack(&ack));
        if !std::mem::replace(&mut self.puts.has_logged_refusal, true) {
            let text =
                format!("{}: a PUT was refused, and later ones will be without a word here: {refusal}", self.name);
            context.notices.push_back(Notice::warning("PUT_REFUSED", text));
        }
    }
}
