//! Cuts what the broker sends into events, and turns PUSHes and ACKs into what the application takes.

use std::error::Error as StdError;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tickspool_wire::control::{Authentication, Control, Negotiation};
use tickspool_wire::{AckIter, EventHeader, EventType, FrameError, Push, PushIter, ReceiptIter, Stamp, frame};

use super::Protocol;
use super::inbox::Arrival;
use super::link::Phase;
use super::outbox::Answer;
use super::queues::QueueState;
use crate::{AckStatus, Event, Message, MessageError, Properties};

const BUFFER_BYTES: usize = 256 << 10;
const READ_BYTES_MIN: usize = 32 << 10;

/// Anything that makes the connection unusable.
type Fault = Box<dyn StdError>;

impl Protocol {
    /// Takes bytes from the broker, cut anywhere. Bytes that make no sense end the connection.
    pub fn handle_input(&mut self, now: Duration, bytes: &[u8]) {
        self.input_buffer().extend_from_slice(bytes);
        self.handle_buffered_input(now);
    }

    /// The buffer that a driver reads into, with room for a read. It grows only as bytes arrive.
    pub(crate) fn input_buffer(&mut self) -> &mut BytesMut {
        if self.input.capacity() - self.input.len() < READ_BYTES_MIN {
            self.input.reserve(BUFFER_BYTES.saturating_sub(self.input.len()).max(self.input.len()));
        }
        &mut self.input
    }

    pub(crate) fn handle_buffered_input(&mut self, now: Duration) {
        self.set_time(now);
        self.link.liveness.note_input();
        while self.link.phase >= Phase::Negotiating {
            match self.handle_next_event() {
                Ok(true) => self.advance_link(),
                Ok(false) => return,
                Err(fault) => self.abandon(&fault.to_string()),
            }
        }
        self.input.clear();
    }

    /// Returns whether there was a whole event.
    fn handle_next_event(&mut self) -> Result<bool, Fault> {
        let Some(header) = frame(&self.input)? else { return Ok(false) };
        let event = self.input.split_to(header.length).freeze();
        if header.length > 16 * BUFFER_BYTES {
            // Lets the buffer of a large message go with it.
            self.input = BytesMut::from(&self.input[..]);
        }
        let body = header.body(&event);
        match header.event_type {
            EventType::Control => self.handle_control(&header, body)?,
            EventType::Authentication if self.link.phase == Phase::Negotiating && self.config.credentials.is_some() => {
                self.handle_authentication(Authentication::decode(body, header.encoding)?)?;
            }
            _ if self.link.phase == Phase::Negotiating => {}
            EventType::Push => self.handle_pushes(&event, body)?,
            EventType::Ack => self.handle_acks(body)?,
            EventType::Receipt => self.inbox.add_receipts(ReceiptIter::new(body)?),
            EventType::NoLeader => self.handle_no_leader(),
            // Any output is a sign of life, so a flood of requests cannot make it grow.
            EventType::HeartbeatRequest if self.control_bytes() == 0 => self.output.heartbeat_response(),
            _ => {}
        }
        Ok(true)
    }

    fn handle_control(&mut self, header: &EventHeader, body: &[u8]) -> Result<(), Fault> {
        if self.link.phase == Phase::Negotiating {
            let Negotiation::BrokerResponse(response) = Negotiation::decode(body, header.encoding)? else {
                return Err("the peer is not a broker".into());
            };
            return Ok(self.handle_broker_response(response)?);
        }
        match Control::decode(body, header.encoding) {
            Ok(control) => self.handle_response(control)?,
            // A later broker may send something new. If it was an answer, its request will time out.
            Err(error) => tracing::warn!(%error, "skipped a control message"),
        }
        Ok(())
    }

    fn handle_acks(&mut self, body: &[u8]) -> Result<(), FrameError> {
        for record in AckIter::new(body)? {
            let ack = match self.outbox.acknowledge(&record) {
                Answer::Resolved(ack) => ack,
                Answer::Unawaited if record.status != AckStatus::Success => {
                    self.inbox.notify(Event::PostDropped { guid: record.guid, status: record.status });
                    continue;
                }
                Answer::Unawaited | Answer::Resending => continue,
            };
            self.inbox.acks.push_back(ack);
            if let Some(state) = self.queues.get_mut(ack.queue) {
                state.unacked -= 1;
                if state.unacked == 0 && state.is_closing() {
                    self.advance(ack.queue);
                }
            }
        }
        Ok(())
    }

    fn handle_pushes(&mut self, event: &Bytes, body: &[u8]) -> Result<(), FrameError> {
        for push in PushIter::new(body) {
            let mut push = push?;
            push.crc = push.crc.filter(|_| self.features.checksum);
            let fault = push.validate().err();
            if let Some(MessageError::Crc { .. }) = fault {
                self.handle_corrupt_push(&push);
                break;
            }
            for subscription_id in push.subscription_ids.clone() {
                self.handle_push(event, &push, subscription_id, fault);
            }
        }
        Ok(())
    }

    /// Ends the connection, so that the message comes again and nothing that followed it overtakes it.
    #[cold]
    fn handle_corrupt_push(&mut self, push: &Push<'_>) {
        const CAUSE: &str = "a message was altered on its way from the broker";
        let route = push.subscription_ids.clone().find_map(|id| self.queues.route(push.queue_id, id));
        if let Some(state) = route.and_then(|route| self.queues.get_mut(route.queue)) {
            state.meter.total.corrupt += 1;
        }
        // One that fails twice running may be damaged at the broker. Only failed attempts can then move it aside.
        if self.inbox.last_corrupt.replace(push.guid) == Some(push.guid) {
            self.abandon(CAUSE);
        } else {
            self.leave(CAUSE);
        }
    }

    #[inline]
    fn handle_push(&mut self, event: &Bytes, push: &Push<'_>, subscription_id: u32, fault: Option<MessageError>) {
        let Some(route) = self.queues.route(push.queue_id, subscription_id) else { return };
        let Some(state) = self.queues.get_mut(route.queue).filter(|state| !state.is_closing()) else { return };
        let mut stamp = push.stamp.filter(|_| self.features.sequence).unwrap_or_default();
        if state.broadcast {
            count_losses(state, &stamp);
            if self.inbox.broadcast_bytes >= self.config.broadcast_bytes_max {
                // Not reading instead would hold up the ACKs and responses behind this message.
                state.gap.lost += 1;
                state.meter.total.lost += 1;
                return;
            }
            let lost = std::mem::take(&mut state.gap.lost);
            stamp.lost = lost.try_into().unwrap_or(u32::MAX);
            if lost > 0 {
                self.inbox.notify(Event::Gap { queue: route.queue, lost });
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
        self.inbox.add(Arrival { message, broadcast: state.broadcast, fault: fault.map(Box::new) });
    }
}

/// Adds what the broker dropped for a listener, or what passed while it was away.
#[inline]
fn count_losses(state: &mut QueueState, stamp: &Stamp) {
    let mut lost = u64::from(stamp.lost);
    let last = std::mem::replace(&mut state.gap.last, stamp.position());
    // With a filter, a jump in the sequence says nothing about what would have matched.
    if std::mem::take(&mut state.gap.spans_connections)
        && last.sequence != 0
        && last.epoch == stamp.epoch
        && state.subscriptions.iter().any(|subscription| subscription.expression.is_none())
    {
        lost = lost.max(stamp.sequence.saturating_sub(last.sequence).saturating_sub(1));
    }
    let lost = lost.min(u32::MAX.into());
    state.gap.lost += lost;
    state.meter.total.lost += lost;
}
