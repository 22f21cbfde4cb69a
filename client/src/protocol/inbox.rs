//! What waits for the application: messages, ACKs and events.

use std::collections::VecDeque;

use bytes::BytesMut;
use tickspool_wire::{Receipt, Transcoder};

use crate::{Ack, Compression, Error, Event, Guid, Message, MessageError, Properties, Queue};

const NOTICES_MAX: usize = 1024;
/// A receipt beyond these is dropped, which only makes its confirms go out again.
const RECEIPTS_MAX: usize = 1 << 19;
const SLOW_MESSAGES: usize = 2000;
const CAUGHT_UP_MESSAGES: usize = 50;
/// Expanded messages are cut from buffers of this size.
const ARENA_BYTES: usize = 256 << 10;

/// A message as it arrived. It is expanded only when taken, so that the window bounds the memory held.
#[derive(Debug)]
pub(super) struct Arrival {
    pub(super) message: Message,
    pub(super) broadcast: bool,
    pub(super) fault: Option<Box<MessageError>>,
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
    pub(super) acks: VecDeque<Ack>,
    /// Bounded by the subscriptions' windows, and by `broadcast_bytes_max`.
    arrivals: VecDeque<Arrival>,
    pub(super) broadcast_bytes: usize,
    slow: bool,
    /// The last message that failed its CRC.
    pub(super) last_corrupt: Option<Guid>,
    /// Only a delivery mode asks for them, and that reads one queue.
    pub(super) receipts: VecDeque<Receipt>,
    /// One for each request that the application made.
    completions: VecDeque<(Queue, Result<(), Error>)>,
    notices: VecDeque<Event>,
    transcoder: Transcoder,
    arena: BytesMut,
}

impl Inbox {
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
    pub(super) fn add(&mut self, arrival: Arrival) {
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
