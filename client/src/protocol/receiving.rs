//! Acts on each event that comes from the broker.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tickspool_wire::control::Control;
use tickspool_wire::{AckIter, EventHeader, EventType, FrameError, MarkIter, ReceiptIter};

use super::Protocol;
use super::connection::{Ending, Fault, Phase};
use super::inbox::Interruption;
use super::input::InputBuffer;
use super::outbox::AckOutcome;
use super::requests::Requests;
use crate::{AckStatus, Event};

impl Protocol {
    /// The buffer that a driver reads into, with room for a read.
    pub(crate) fn input_buffer(&mut self) -> &mut BytesMut {
        self.input.for_reading()
    }

    pub(crate) fn handle_buffered_input(&mut self, now: Duration) {
        self.set_time(now);
        self.connection.note_input(self.now);
        while self.connection.phase() >= Phase::Negotiating {
            let Some(event) = self.input.next_event().transpose() else { return };
            match event.map_err(Fault::from).and_then(|(header, event)| self.handle_event(&header, &event)) {
                Ok(()) => self.advance_connection(),
                Err(fault) => self.end_connection(Ending::Abort, &fault.to_string()),
            }
        }
        self.input = InputBuffer::default();
    }

    fn handle_event(&mut self, header: &EventHeader, event: &Bytes) -> Result<(), Fault> {
        let body = header.body(event);
        match header.event_type {
            _ if self.connection.phase() == Phase::Negotiating => {
                self.connection.negotiate(self.now, header, body, &mut self.inbox)?;
                if self.connection.phase() == Phase::Restoring {
                    self.with_requests(Requests::reopen_all);
                }
            }
            EventType::Control => match Control::decode(body, header.encoding) {
                Ok(control) if self.connection.is_answer_to_disconnect(control.id) => self.finish(Ok(())),
                Ok(control) => self.with_requests(|requests, cx| requests.handle_response(cx, control))?,
                // A later broker may send something new. If it was an answer, its request will time out.
                Err(error) => tracing::warn!(%error, "skipped a control message"),
            },
            EventType::Push => {
                let interruption = self.inbox.add_pushes(event, body, self.connection.features(), &mut self.queues)?;
                self.handle_arrivals(interruption);
            }
            EventType::Mark => {
                let interruption = self.inbox.add_marks(MarkIter::new(body)?, &mut self.queues);
                self.handle_arrivals(interruption);
            }
            EventType::Ack => self.handle_acks(body)?,
            EventType::Receipt => self.inbox.add_receipts(ReceiptIter::new(body)?),
            EventType::NoLeader => self.handle_no_leader(),
            EventType::HeartbeatRequest => self.connection.send_heartbeat(),
            _ => {}
        }
        Ok(())
    }

    fn handle_arrivals(&mut self, interruption: Option<Interruption>) {
        match interruption {
            None => {}
            // Ending the connection makes a corrupt message come again, and no later one overtakes it. One that fails
            // twice in a row may be damaged at the broker, and only failed attempts can then move it aside.
            Some(Interruption::Corrupt { is_repeat }) => {
                let ending = if is_repeat { Ending::Abort } else { Ending::Leave };
                self.end_connection(ending, "a message was altered on its way from the broker");
            }
            Some(Interruption::Overrun) => self.end_connection(Ending::Leave, "a feed was too slow to pause"),
        }
        self.pace_feeds();
    }

    fn handle_acks(&mut self, body: &[u8]) -> Result<(), FrameError> {
        for record in AckIter::new(body)? {
            let ack = match self.outbox.acknowledge(&record) {
                AckOutcome::Resolved(ack) => ack,
                AckOutcome::Unawaited if record.status != AckStatus::Success => {
                    self.inbox.notify(Event::PostDropped { guid: record.guid, status: record.status });
                    continue;
                }
                AckOutcome::Unawaited | AckOutcome::Resending => continue,
            };
            self.inbox.add_ack(ack);
            if let Some(state) = self.queues.get_mut(ack.queue) {
                state.unacked -= 1;
                if state.unacked == 0 && state.is_closing() {
                    self.with_requests(|requests, cx| requests.advance(cx, ack.queue));
                }
            }
        }
        Ok(())
    }

    /// Moves to another node, if that can help. The broker repeats NO_LEADER, so a client that stays can move later.
    fn handle_no_leader(&mut self) {
        // A post to a queue without deduplication cannot be sent again, so only this node can still get it stored.
        let would_fail_posts = self.queues.iter().any(|state| state.unacked > 0 && state.deduplication_time.is_zero());
        let can_move = self.config().reconnect && self.connection.takes_requests() && !would_fail_posts;
        if can_move && self.connection.rotation().take_move(self.now) {
            self.end_connection(Ending::Leave, "the node has no leader");
        }
    }
}
