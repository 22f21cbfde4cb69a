//! Checks a client's PUTs where they arrive, passes them to partitions as slices of the receive buffer, and answers them.

use std::ops::Range;

use bytes::Bytes;
use tickspool_core::{
    BATCH_BYTES_MAX, BATCH_MESSAGES_MAX, ClientRequest, Code, Notice, PartitionId, PutBatch, Refusals,
};
use tickspool_wire::{
    AckCause, Compression, DATA_BYTES_MAX, EventWriter, ExpandError, Format, FrameError, Guid, MessageError, Put,
    PutIter, Transcoder,
};

use super::acks::{AckRecord, PendingAcks};
use super::context::Context;
use super::expansions::EXPANDED_BYTES_MAX;
use super::handshake::Identity;
use super::send_buffer::SendBuffer;

/// A client's PUTs wait for the next turn once this much has been expanded for them, so that a small event which expands
/// a thousandfold holds up the other clients no longer than a large one would.
const TURN_EXPANDED_BYTES_MAX: usize = 1 << 20;
/// Beyond this, NACKs that were to wait for a client's first request are sent after all.
const WITHHELD_BYTES_MAX: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Puts {
    acks: PendingAcks,
    /// For a client that makes no GUIDs: the tick of the next that we make for it.
    next_tick: Option<u64>,
    has_logged_refusal: bool,
    /// What has been expanded for the client in this turn.
    expanded_bytes: usize,
    /// NACKs that wait for the client's first request.
    withheld: Option<Box<EventWriter>>,
}

/// Consecutive good messages for one handle, which will go to its partition together.
struct OpenBatch {
    handle: u32,
    partition: PartitionId,
    /// The client id of the GUIDs that count as their producer's own series.
    producer: [u8; 6],
    first_tick: Option<u64>,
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

impl Puts {
    pub(super) fn make_guids(&mut self) {
        self.next_tick = Some(1);
    }

    /// The Java SDK sends PUTs while it still negotiates, and stops for good if their NACKs come before it has finished.
    /// Its first request shows that it has.
    pub(super) fn withhold_nacks(&mut self) {
        self.withheld = Some(Box::default());
    }

    pub(super) fn release_withheld(&mut self, output: &mut SendBuffer) {
        self.withheld.take().into_iter().for_each(|mut withheld| output.add(withheld.take()));
    }

    #[inline]
    pub(super) fn has_had_its_turn(&self) -> bool {
        self.expanded_bytes >= TURN_EXPANDED_BYTES_MAX
    }

    /// Ends the client's share of this turn, and returns how many bytes were expanded in it.
    pub(super) fn end_turn(&mut self) -> usize {
        std::mem::take(&mut self.expanded_bytes)
    }

    pub(super) fn has_credit(&self) -> bool {
        self.acks.has_credit()
    }

    pub(super) fn are_all_answered(&self) -> bool {
        self.acks.is_empty()
    }

    /// Whether the client could send its unanswered PUTs again without doubling any, which takes GUIDs of its own.
    pub(super) fn may_be_resent(&self) -> bool {
        self.next_tick.is_none() || self.are_all_answered()
    }

    pub(super) fn answer(&mut self, batch: u64, refusals: &Refusals, client: &Identity, output: &mut SendBuffer) {
        output.write(|writer| self.acks.answer(batch, refusals, client.profile.features.cause, writer));
    }

    pub(super) fn release_memory(&mut self) {
        self.acks.release_memory();
    }

    /// Acts on the body of a PUT event, and returns the rest of it if that must wait for the next turn.
    /// `partition_of` gives the partition of a handle that is open for writing.
    pub(super) fn take(
        &mut self,
        body: &Bytes,
        partition_of: impl Fn(u32) -> Option<PartitionId>,
        client: &Identity,
        output: &mut SendBuffer,
        context: &mut Context,
    ) -> Result<Option<Bytes>, FrameError> {
        let (mut open, mut offset, mut outcome) = (None::<OpenBatch>, 0, Ok(None));
        for put in PutIter::new(body) {
            let put = match put {
                Ok(put) if !self.has_had_its_turn() => put,
                last => {
                    outcome = last.map(|_| Some(body.slice(offset..)));
                    break;
                }
            };
            let span = offset..offset + put.raw.len();
            offset = span.end;
            let is_good = self.check(&put, client, &mut context.transcoder);
            let is_numbered = put.is_numbered && client.profile.features.resume && self.next_tick.is_none();
            let producer = if is_numbered { put.guid.client_id() } else { client.profile.producer };
            if let Some(batch) = &mut open
                && (is_good.is_ok() && !put.format.hides_properties())
                && (batch.handle == put.queue_id && batch.producer == producer)
                && (batch.count < BATCH_MESSAGES_MAX && span.end - batch.span.start <= BATCH_BYTES_MAX)
            {
                batch.span.end = span.end;
                self.add(&put, batch);
                continue;
            }
            open.take().into_iter().for_each(|batch| self.send(batch, body, client, context));
            let partition = is_good.and_then(|()| partition_of(put.queue_id).ok_or(Refusal::NotAWriter));
            let taken = partition.and_then(|partition| {
                let batch =
                    OpenBatch { handle: put.queue_id, partition, producer, first_tick: self.next_tick, span, count: 0 };
                if put.format.hides_properties() {
                    return self.send_expanded(&put, batch, client, context);
                }
                self.add(&put, open.insert(batch));
                Ok(())
            });
            taken.unwrap_or_else(|refusal| self.nack(&put, &refusal, client, output, context));
        }
        open.into_iter().for_each(|batch| self.send(batch, body, client, context));
        outcome
    }

    /// A compressed payload is expanded once here, so that no message is ACKed which a consumer could not read.
    #[inline(always)]
    fn check(&mut self, put: &Put<'_>, client: &Identity, transcoder: &mut Transcoder) -> Result<(), Refusal> {
        put.validate_from(&client.profile.features)?;
        if put.format.compression != Compression::None && !put.format.hides_properties() {
            self.expand(put, transcoder)?;
        }
        if put.guid.is_zero() && self.next_tick.is_none() { Err(Refusal::NoGuid) } else { Ok(()) }
    }

    fn expand<'a>(
        &mut self,
        put: &Put<'_>,
        transcoder: &'a mut Transcoder,
    ) -> Result<(Format, &'a [u8]), MessageError> {
        let expanded = transcoder.expand(put.format, put.data);
        // How much work a failed expansion took is not known, so it ends the client's turn.
        self.expanded_bytes += expanded.map_or(TURN_EXPANDED_BYTES_MAX, |(_, data)| data.len());
        expanded
    }

    #[inline(always)]
    fn add(&mut self, put: &Put<'_>, batch: &mut OpenBatch) {
        batch.count += 1;
        self.acks.push(match &mut self.next_tick {
            None => AckRecord { guid: put.guid, correlation_id: 0, is_wanted: put.ack_requested },
            Some(tick) => {
                let guid = PutBatch::guid_for(std::mem::replace(tick, *tick + 1), batch.producer);
                AckRecord { guid, correlation_id: put.correlation_id, is_wanted: put.correlation_id != 0 }
            }
        });
    }

    fn send(&mut self, batch: OpenBatch, body: &Bytes, client: &Identity, context: &mut Context) {
        let OpenBatch { handle, partition, producer, first_tick, span, count } = batch;
        let number = self.acks.seal(handle, count, span.len());
        let batch = PutBatch { handle, number, messages: body.slice(span), first_tick, producer };
        context.send(client.id, partition, ClientRequest::Put(batch));
    }

    /// The old style compresses the properties too, and subscriptions have to read those.
    #[cold]
    fn send_expanded(
        &mut self,
        put: &Put<'_>,
        mut batch: OpenBatch,
        client: &Identity,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        if !context.expansions.has_room() {
            return Err(Refusal::NoRoomToExpand);
        }
        let (format, data) = self.expand(put, &mut context.transcoder)?;
        let mut expanded = Put::new(put.queue_id, put.guid, format, data);
        expanded.validate_from(&client.profile.features)?;
        (expanded.ack_requested, expanded.step) = (put.ack_requested, put.step);
        let mut writer = EventWriter::new();
        writer.put(&expanded);
        let event = context.expansions.count(writer.take());
        let header = tickspool_wire::frame(&event).ok().flatten().expect("the writer makes whole events");
        batch.span = header.header_length..header.length;
        self.add(put, &mut batch);
        self.send(batch, &event, client, context);
        Ok(())
    }

    #[cold]
    fn nack(
        &mut self,
        put: &Put<'_>,
        refusal: &Refusal,
        client: &Identity,
        output: &mut SendBuffer,
        context: &mut Context,
    ) {
        let (guid, correlation_id) =
            if self.next_tick.is_some() { (Guid::ZERO, put.correlation_id) } else { (put.guid, 0) };
        let record = AckRecord { guid, correlation_id, is_wanted: true };
        let write =
            |writer: &mut _| record.write(put.queue_id, Some(refusal.cause()), client.profile.features.cause, writer);
        match &mut self.withheld {
            Some(withheld) if withheld.len() < WITHHELD_BYTES_MAX => write(withheld),
            _ => {
                self.release_withheld(output);
                output.write(write);
            }
        }
        if !std::mem::replace(&mut self.has_logged_refusal, true) {
            let text = format!("a PUT was refused, and later refusals of this client are not logged: {refusal}");
            client.log(Notice::warning, Code::PutRefused, &text, context);
        }
    }
}
