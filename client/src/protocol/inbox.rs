//! What waits for the application: messages, ACKs and events.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use tickspool_wire::{Confirm, Features, FrameError, Mark, MarkKind, Push, PushIter, Receipt, Transcoder};

use super::backlog::{Backlog, Bound};
use super::queues::Queues;
use crate::{Ack, Compression, Error, Event, FeedEvent, Guid, Message, MessageError, Properties, Queue, Token, Update};

const NOTICES_MAX: usize = 1024;
/// A receipt beyond these is dropped, which only makes its confirms go out again.
const RECEIPTS_MAX: usize = 1 << 19;
const SLOW_MESSAGES: usize = 2000;
const CAUGHT_UP_MESSAGES: usize = 50;
/// Expanded messages are cut from buffers of this size.
const ARENA_BYTES: usize = 256 << 10;

/// One thing from the broker, in the order of a reader's messages.
#[derive(Debug)]
struct Arrival {
    content: Content,
    bound: Bound,
}

#[derive(Debug)]
enum Content {
    /// A message is expanded only when it is taken, so that the window bounds the memory held.
    Message(Message, Option<Box<MessageError>>),
    Event(Queue, FeedEvent),
    /// What tells the broker that the application has taken all of a conflating reader's messages up to here.
    Echo(Queue, Confirm),
}

impl Arrival {
    #[inline]
    fn bytes(&self) -> usize {
        size_of::<Self>() + if let Content::Message(message, _) = &self.content { message.data.len() } else { 0 }
    }

    fn queue(&self) -> Queue {
        match self.content {
            Content::Message(Message { queue, .. }, _) | Content::Event(queue, _) | Content::Echo(queue, _) => queue,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// Bounded, with the posts in flight, by `posts_max`.
    acks: VecDeque<Ack>,
    /// Bounded by the subscriptions' windows, and by `backlog`.
    arrivals: VecDeque<Arrival>,
    pub(super) backlog: Backlog,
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

/// Why the connection must end. The broker sends whatever was not kept again on the next one.
pub(super) enum Interruption {
    /// A message has failed its CRC. `is_repeat` says that the last one to fail was this same message.
    Corrupt { is_repeat: bool },
    /// A feed has sent far too much since it was asked to pause.
    Overrun,
}

impl Inbox {
    pub(super) fn new(broadcast_bytes_max: usize) -> Self {
        Self { backlog: Backlog::new(broadcast_bytes_max), ..Self::default() }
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

    /// Adds the messages in the `body` of a PUSH `event`, up to the first that interrupts it.
    pub(super) fn add_pushes(
        &mut self,
        event: &Bytes,
        body: &[u8],
        broker: &Features,
        queues: &mut Queues,
    ) -> Result<Option<Interruption>, FrameError> {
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
                let is_repeat = self.last_corrupt.replace(push.guid) == Some(push.guid);
                return Ok(Some(Interruption::Corrupt { is_repeat }));
            }
            for subscription_id in push.subscription_ids.clone() {
                if let Err(interruption) = self.add_push(event, &push, subscription_id, fault, queues) {
                    return Ok(Some(interruption));
                }
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn add_push(
        &mut self,
        event: &Bytes,
        push: &Push<'_>,
        subscription_id: u32,
        fault: Option<MessageError>,
        queues: &mut Queues,
    ) -> Result<(), Interruption> {
        let Some(route) = queues.route(push.queue_id, subscription_id) else { return Ok(()) };
        let Some(state) = queues.get_mut(route.queue).filter(|state| state.takes_messages()) else { return Ok(()) };
        let (mut stamp, bound) = (push.stamp.unwrap_or_default(), state.bound());
        if bound != Bound::Window {
            let has_room = self.backlog.has_room(bound);
            if !has_room && bound == Bound::Pausing {
                return Err(Interruption::Overrun);
            }
            let Some(lost) = state.count_losses(&stamp, has_room) else { return Ok(()) };
            if lost > 0 {
                self.notify(Event::Gap { queue: route.queue, lost });
            }
            stamp.lost = (lost + state.take_marked_losses()).try_into().unwrap_or(u32::MAX);
            if let Some(feed) = &mut state.feed {
                feed.note_message(&stamp);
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
        self.add(Arrival { content: Content::Message(message, fault.map(Box::new)), bound });
        Ok(())
    }

    /// Adds the marks of a MARK event, up to the first that interrupts it.
    pub(super) fn add_marks(&mut self, marks: impl Iterator<Item = Mark>, queues: &mut Queues) -> Option<Interruption> {
        for mark @ Mark { queue_id, sub_id, kind, position } in marks {
            let Some(state) = queues.reader_mut(queue_id, sub_id).filter(|state| state.takes_messages()) else {
                continue;
            };
            // No mark may be dropped, even one for a listener whose messages may be.
            if !self.backlog.has_room(Bound::Pausing) {
                return Some(Interruption::Overrun);
            }
            let content = if kind == MarkKind::Echo {
                Content::Echo(state.handle, Confirm { queue_id, guid: Guid::ZERO, sub_id, position: Some(position) })
            } else {
                let Some(event) = state.note_mark(&mark) else { continue };
                Content::Event(state.handle, event)
            };
            self.add(Arrival { content, bound: Bound::Pausing });
        }
        None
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

    #[inline(always)]
    fn add(&mut self, arrival: Arrival) {
        self.backlog.add(arrival.bound, arrival.bytes());
        self.arrivals.push_back(arrival);
        if !self.slow && self.arrivals.len() >= SLOW_MESSAGES {
            self.slow = true;
            self.notify(Event::SlowConsumer);
        }
    }

    /// Takes the next arrival if it is an echo. Take them all after each other change, and before the next update.
    #[inline]
    pub(super) fn next_echo(&mut self) -> Option<Confirm> {
        let &Arrival { content: Content::Echo(_, confirm), .. } = self.arrivals.front()? else { return None };
        self.pop().map(|_| confirm)
    }

    /// Whether an attempt to take an update would give nothing and change nothing.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.arrivals.is_empty() && !self.slow
    }

    /// Takes the next arrival if it is a message that is ready as it is. That spares it the moves of becoming an update.
    #[inline(always)]
    pub(super) fn next_plain_message(&mut self) -> Option<Message> {
        let Content::Message(message, None) = &self.arrivals.front()?.content else { return None };
        if message.format.compression != Compression::None {
            return None;
        }
        if let Content::Message(message, _) = self.pop()? { Some(message) } else { None }
    }

    pub(super) fn next_update(&mut self) -> Option<Result<Update, Error>> {
        Some(match self.pop()? {
            Content::Message(message, None) if message.format.compression == Compression::None => {
                Ok(Update::Message(message))
            }
            Content::Message(message, fault) => self.unpack(message, fault).map(Update::Message),
            Content::Event(queue, event) => Ok(Update::Event(queue, event)),
            Content::Echo(..) => unreachable!("an echo is sent as soon as nothing is ahead of it"),
        })
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Content> {
        if self.slow && self.arrivals.len() <= CAUGHT_UP_MESSAGES + 1 {
            self.slow = false;
            self.notify(Event::CaughtUp);
        }
        let arrival = self.arrivals.pop_front()?;
        self.backlog.remove(arrival.bound, arrival.bytes());
        Some(arrival.content)
    }

    fn unpack(&mut self, mut message: Message, fault: Option<Box<MessageError>>) -> Result<Message, Error> {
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

    pub(super) fn discard_queue(&mut self, queue: Queue) {
        self.discard(|arrival| arrival.queue() == queue);
    }

    /// Drops what ends with a connection: the echoes owed to it, and the messages that the broker will deliver again.
    pub(super) fn discard_unconfirmed(&mut self) {
        self.discard(|arrival| arrival.bound == Bound::Window || matches!(arrival.content, Content::Echo(..)));
    }

    fn discard(&mut self, is_unwanted: impl Fn(&Arrival) -> bool) {
        self.arrivals.retain(|arrival| {
            let is_kept = !is_unwanted(arrival);
            if !is_kept {
                self.backlog.remove(arrival.bound, arrival.bytes());
            }
            is_kept
        });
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
