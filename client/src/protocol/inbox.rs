//! What waits for the application: messages, ACKs and events.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use tickspool_wire::{Features, FrameError, Push, PushIter, Receipt, Transcoder};

use super::queues::Queues;
use crate::{Ack, Compression, Error, Event, Guid, Message, MessageError, Properties, Queue, Token};

const NOTICES_MAX: usize = 1024;
/// A receipt beyond these is dropped, which only makes its confirms go out again.
const RECEIPTS_MAX: usize = 1 << 19;
const SLOW_MESSAGES: usize = 2000;
const CAUGHT_UP_MESSAGES: usize = 50;
/// Expanded messages are cut from buffers of this size.
const ARENA_BYTES: usize = 256 << 10;

/// A message as it arrived. It is expanded only when taken, so that the window bounds the memory held.
#[derive(Debug)]
struct Arrival {
    message: Message,
    broadcast: bool,
    fault: Option<Box<MessageError>>,
}

impl Arrival {
    #[inline]
    fn broadcast_bytes(&self) -> usize {
        if self.broadcast { size_of::<Self>() + self.message.data.len() } else { 0 }
    }
}

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// Bounded, with the posts in flight, by `posts_max`.
    acks: VecDeque<Ack>,
    /// Bounded by the subscriptions' windows, and by `broadcast_bytes_max`.
    arrivals: VecDeque<Arrival>,
    broadcast_bytes: usize,
    broadcast_bytes_max: usize,
    slow: bool,
    /// The last message that failed its CRC.
    last_corrupt: Option<Guid>,
    /// Only a delivery mode asks for them, and that reads one queue.
    receipts: VecDeque<Receipt>,
    /// One for each request that the application made.
    completions: VecDeque<(Queue, Result<(), Error>)>,
    notices: VecDeque<Event>,
    transcoder: Transcoder,
    arena: BytesMut,
}

/// A message has failed its CRC.
pub(super) struct CorruptPush {
    /// Whether the last one to fail was this same message.
    pub(super) is_repeat: bool,
}

impl Inbox {
    pub(super) fn new(broadcast_bytes_max: usize) -> Self {
        Self { broadcast_bytes_max, ..Self::default() }
    }

    #[inline]
    pub(super) fn ack_count(&self) -> usize {
        self.acks.len()
    }

    #[inline]
    pub(super) fn add_ack(&mut self, ack: Ack) {
        self.acks.push_back(ack);
    }

    #[inline]
    pub(super) fn next_ack(&mut self) -> Option<Ack> {
        self.acks.pop_front()
    }

    pub(super) fn take_ack(&mut self, token: Token) -> Option<Ack> {
        self.acks.remove(self.acks.iter().rposition(|ack| ack.token == token)?)
    }

    /// Adds the messages in the `body` of a PUSH `event`, up to the first that is corrupt.
    pub(super) fn add_pushes(
        &mut self,
        event: &Bytes,
        body: &[u8],
        broker: &Features,
        queues: &mut Queues,
    ) -> Result<Option<CorruptPush>, FrameError> {
        for push in PushIter::new(body) {
            let mut push = push?;
            push.crc = push.crc.filter(|_| broker.checksum);
            push.stamp = push.stamp.filter(|_| broker.sequence);
            let fault = push.validate().err();
            if let Some(MessageError::Crc { .. }) = fault {
                let route = push.subscription_ids.clone().find_map(|id| queues.route(push.queue_id, id));
                if let Some(state) = route.and_then(|route| queues.get_mut(route.queue)) {
                    state.meter.total.corrupt += 1;
                }
                return Ok(Some(CorruptPush { is_repeat: self.last_corrupt.replace(push.guid) == Some(push.guid) }));
            }
            for subscription_id in push.subscription_ids.clone() {
                self.add_push(event, &push, subscription_id, fault, queues);
            }
        }
        Ok(None)
    }

    #[inline]
    fn add_push(
        &mut self,
        event: &Bytes,
        push: &Push<'_>,
        subscription_id: u32,
        fault: Option<MessageError>,
        queues: &mut Queues,
    ) {
        let Some(route) = queues.route(push.queue_id, subscription_id) else { return };
        let Some(state) = queues.get_mut(route.queue).filter(|state| !state.is_closing()) else { return };
        let mut stamp = push.stamp.unwrap_or_default();
        if state.broadcast {
            // A full inbox drops the message. To stop reading would also hold up the ACKs and responses behind it.
            let Some(lost) = state.count_losses(&stamp, self.broadcast_bytes < self.broadcast_bytes_max) else {
                return;
            };
            stamp.lost = lost.try_into().unwrap_or(u32::MAX);
            if lost > 0 {
                self.notify(Event::Gap { queue: route.queue, lost });
            }
        }
        state.meter.total.messages_in += 1;
        state.meter.total.bytes_in += push.data.len() as u64;

        let message = Message {
            data: event.slice_ref(push.data),
            // For compressed data this is worked out again on expanding it.
            payload_start: Properties::parse(push.data, push.format.style).map_or(0, |area| area.area_len() as u32),
            format: push.format,
            queue: route.queue,
            guid: push.guid,
            subscription: route.subscription,
            out_of_order: push.out_of_order,
            stamp,
        };
        self.add(Arrival { message, broadcast: state.broadcast, fault: fault.map(Box::new) });
    }

    #[inline]
    pub(super) fn has_messages(&self) -> bool {
        !self.arrivals.is_empty()
    }

    #[inline]
    pub(super) fn message_count(&self) -> usize {
        self.arrivals.len()
    }

    #[inline]
    pub(super) fn has_events(&self) -> bool {
        !self.completions.is_empty() || !self.notices.is_empty()
    }

    #[inline]
    fn add(&mut self, arrival: Arrival) {
        self.broadcast_bytes += arrival.broadcast_bytes();
        self.arrivals.push_back(arrival);
        if !self.slow && self.arrivals.len() >= SLOW_MESSAGES {
            self.slow = true;
            self.notify(Event::SlowConsumer);
        }
    }

    #[inline]
    pub(super) fn next_message(&mut self) -> Option<Result<Message, Error>> {
        if self.slow && self.arrivals.len() <= CAUGHT_UP_MESSAGES + 1 {
            self.slow = false;
            self.notify(Event::CaughtUp);
        }
        let arrival = self.arrivals.pop_front()?;
        self.broadcast_bytes -= arrival.broadcast_bytes();
        if arrival.fault.is_none() && arrival.message.format.compression == Compression::None {
            return Some(Ok(arrival.message));
        }
        Some(self.unpack(arrival))
    }

    fn unpack(&mut self, Arrival { mut message, fault, .. }: Arrival) -> Result<Message, Error> {
        let expanded = fault.map_or_else(|| self.expand(&mut message), |fault| Err(*fault));
        self.transcoder.release();
        match expanded {
            Ok(()) => Ok(message),
            Err(cause) => Err(Error::Unreadable { delivery: message.delivery(), cause }),
        }
    }

    fn expand(&mut self, message: &mut Message) -> Result<(), MessageError> {
        let (format, data) = self.transcoder.expand(message.format, &message.data)?;
        message.payload_start = Properties::parse(data, format.style)?.area_len() as u32;
        message.format = format;
        message.data = if data.len() > ARENA_BYTES {
            data.to_vec().into()
        } else {
            if self.arena.capacity() < data.len() {
                self.arena.reserve(ARENA_BYTES);
            }
            self.arena.extend_from_slice(data);
            self.arena.split().freeze()
        };
        Ok(())
    }

    /// Drops the messages that `unwanted` picks by their queue and whether it is a broadcast one.
    pub(super) fn discard(&mut self, unwanted: impl Fn(Queue, bool) -> bool) {
        self.arrivals.retain(|arrival| !unwanted(arrival.message.queue, arrival.broadcast));
        self.broadcast_bytes = self.arrivals.iter().map(Arrival::broadcast_bytes).sum();
    }

    pub(super) fn notify(&mut self, event: Event) {
        if self.notices.len() == NOTICES_MAX {
            self.notices.pop_front();
        }
        self.notices.push_back(event);
    }

    pub(super) fn add_receipts(&mut self, receipts: impl Iterator<Item = Receipt>) {
        self.receipts.extend(receipts.take(RECEIPTS_MAX - self.receipts.len()));
    }

    #[inline]
    pub(super) fn next_receipt(&mut self) -> Option<Receipt> {
        self.receipts.pop_front()
    }

    /// Why a queue could not be reopened, if that event is still here.
    pub(super) fn cause_of_loss(&self, lost: Queue) -> Option<Error> {
        self.notices.iter().find_map(|event| match event {
            Event::QueueLost { queue, error } if *queue == lost => Some(error.clone()),
            _ => None,
        })
    }

    pub(super) fn complete(&mut self, queue: Queue, result: Result<(), Error>) {
        self.completions.push_back((queue, result));
    }

    pub(super) fn take_completion(&mut self, queue: Queue) -> Option<Result<(), Error>> {
        let index = self.completions.iter().position(|&(completed, _)| completed == queue)?;
        self.completions.remove(index).map(|(_, result)| result)
    }

    #[inline]
    pub(super) fn next_event(&mut self) -> Option<Event> {
        let completed = self.completions.pop_front().map(|(queue, result)| Event::Completed { queue, result });
        completed.or_else(|| self.notices.pop_front())
    }
}
