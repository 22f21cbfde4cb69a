//! A raw session with one queue, so that a test reads as a short story.

use std::fmt::Display;

use tickspool_wire::{AckCause, AckStatus, Guid};

use crate::{Delivery, Draft, Handle, Role, Session, Want, texts};

/// One producer or one consumer, on a connection of its own.
#[derive(Debug)]
pub struct Endpoint {
    /// The connection.
    pub session: Session,
    /// The queue.
    pub handle: Handle,
}

impl Session {
    /// Opens a queue for writing.
    #[track_caller]
    pub fn into_producer(mut self, uri: &str) -> Endpoint {
        Endpoint { handle: self.open(uri, Role::Writer), session: self }
    }

    /// Opens a queue for reading, and configures it.
    #[track_caller]
    pub fn into_consumer(mut self, uri: &str, wants: &[Want]) -> Endpoint {
        let mut consumer = Endpoint { handle: self.open(uri, Role::Reader), session: self };
        consumer.configure(wants);
        consumer
    }
}

impl Endpoint {
    /// Posts one message and returns the status of its ACK.
    #[track_caller]
    pub fn offer(&mut self, draft: impl Into<Draft>) -> AckStatus {
        self.session.post(&self.handle, draft);
        self.session.ack().status
    }

    /// Posts one message, and returns why it was not stored. Only a native session is told.
    #[track_caller]
    pub fn cause_of(&mut self, draft: impl Into<Draft>) -> Option<AckCause> {
        self.session.post(&self.handle, draft);
        self.session.ack().cause
    }

    /// Posts messages in one event, and returns the status of each. Their GUIDs must differ.
    #[track_caller]
    pub fn offer_all(&mut self, drafts: impl IntoIterator<Item: Into<Draft>>) -> Vec<AckStatus> {
        let guids: Vec<_> = drafts.into_iter().map(|draft| self.session.post(&self.handle, draft)).collect();
        let mut statuses = std::collections::HashMap::new();
        for _ in &guids {
            let ack = self.session.ack();
            statuses.insert(ack.guid, ack.status);
        }
        guids.iter().map(|guid| statuses[guid]).collect()
    }

    /// Posts one message, which must be accepted, and returns the GUID in its ACK.
    #[track_caller]
    pub fn post(&mut self, draft: impl Into<Draft>) -> Guid {
        self.session.post(&self.handle, draft);
        let ack = self.session.ack();
        assert_eq!(ack.status, AckStatus::Success);
        ack.guid
    }

    /// Posts messages in one event, all of which must be accepted.
    #[track_caller]
    pub fn post_all(&mut self, drafts: impl IntoIterator<Item: Into<Draft>>) {
        let count = drafts.into_iter().map(|draft| self.session.post(&self.handle, draft)).count();
        for _ in 0..count {
            assert_eq!(self.session.ack().status, AckStatus::Success);
        }
    }

    /// Replaces the subscriptions.
    #[track_caller]
    pub fn configure(&mut self, wants: &[Want]) {
        self.session.configure(&self.handle, wants);
    }

    /// Waits for the next message.
    #[track_caller]
    pub fn receive(&mut self) -> Delivery {
        self.session.receive()
    }

    /// Passes a [barrier](Session::barrier), and returns the messages that came before it.
    #[track_caller]
    pub fn arrived(&mut self) -> Vec<Delivery> {
        self.session.barrier(&self.handle);
        self.session.take_deliveries()
    }

    /// Receives exactly these payloads in this order, and shows with a barrier that no more were sent.
    #[track_caller]
    pub fn expect(&mut self, payloads: impl IntoIterator<Item: Display>) -> Vec<Delivery> {
        let expected: Vec<_> = payloads.into_iter().map(|payload| payload.to_string()).collect();
        let mut deliveries = Vec::new();
        for payload in &expected {
            deliveries.push(self.receive());
            if deliveries.last().unwrap().text() != *payload {
                break;
            }
        }
        deliveries.extend(self.arrived());
        assert_eq!(texts(&deliveries), expected);
        deliveries
    }

    /// Shows with a barrier that no message was sent.
    #[track_caller]
    pub fn expect_nothing(&mut self) {
        self.expect([""; 0]);
    }

    /// Confirms messages, and passes a barrier, after which the confirms are durable.
    #[track_caller]
    pub fn confirm(&mut self, deliveries: &[Delivery]) {
        deliveries.iter().for_each(|delivery| self.session.confirm(&delivery.record()));
        self.session.barrier(&self.handle);
    }

    /// Receives exactly these payloads, and confirms them.
    #[track_caller]
    pub fn consume(&mut self, payloads: impl IntoIterator<Item: Display>) {
        let deliveries = self.expect(payloads);
        self.confirm(&deliveries);
    }

    /// Rejects a message.
    pub fn reject(&mut self, delivery: &Delivery) {
        self.session.reject(&delivery.record());
        self.session.flush();
    }

    /// Closes the queue, and keeps the session.
    #[track_caller]
    pub fn close(mut self) -> Session {
        self.session.close(&self.handle, true);
        self.session
    }

    /// Ends the connection with no goodbye.
    #[track_caller]
    pub fn crash(self) {
        self.session.into_connection().cut();
    }
}
