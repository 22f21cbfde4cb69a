//! A client that does exactly what it is told, for what an SDK cannot say or would hide.

mod dialect;
mod requests;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use tickspool_wire::control::{Body, BrokerResponse, Control, Negotiation, Status, StatusCategory};
use tickspool_wire::{Ack, AckIter, Confirm, EventType, EventWriter, Guid, PushIter, Put};

pub use self::dialect::Dialect;
pub use self::requests::{Handle, Role, Want};
use crate::traps::Traps;
use crate::{Connection, Delivery, Draft, PATIENCE};

/// A negotiated connection. What it is told to send leaves together, at the next wait or [`flush`](Self::flush).
#[derive(Debug)]
pub struct Session {
    connection: Connection,
    dialect: Dialect,
    client_id: [u8; 6],
    greeting: Option<BrokerResponse>,
    output: EventWriter,
    traps: Traps,
    queue_ids: HashMap<String, u32>,
    last_sub_id: u32,
    last_subscription_id: u32,
    last_request_id: i32,
    last_post: u32,
    answers: HashMap<i32, Body>,
    acks: VecDeque<Ack>,
    deliveries: VecDeque<Delivery>,
}

impl Session {
    /// Connects and negotiates.
    #[track_caller]
    pub fn connect(address: impl ToString, dialect: Dialect) -> Self {
        let mut session = Self::start_connect(address, dialect);
        session.greeting();
        session
    }

    /// Connects and negotiates, with a client id of the test's choosing.
    #[track_caller]
    pub fn connect_as(address: impl ToString, dialect: Dialect, client_id: [u8; 6]) -> Self {
        let mut session = Self::start_connect_as(address, dialect, client_id);
        session.greeting();
        session
    }

    /// Connects. The identity leaves with whatever follows it.
    pub fn start_connect(address: impl ToString, dialect: Dialect) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let [_, _, client_id @ ..] = NEXT.fetch_add(1, Ordering::Relaxed).to_be_bytes();
        Self::start_connect_as(address, dialect, client_id)
    }

    fn start_connect_as(address: impl ToString, dialect: Dialect, client_id: [u8; 6]) -> Self {
        let mut output = EventWriter::new();
        output.control(&Negotiation::ClientIdentity(dialect.identity(client_id)), dialect.encoding());
        Self {
            connection: Connection::open(address),
            dialect,
            client_id,
            greeting: None,
            output,
            traps: Traps::default(),
            queue_ids: HashMap::new(),
            last_sub_id: 0,
            last_subscription_id: 0,
            last_request_id: 0,
            last_post: 0,
            answers: HashMap::new(),
            acks: VecDeque::new(),
            deliveries: VecDeque::new(),
        }
    }

    /// The broker's answer to the identity.
    #[track_caller]
    pub fn greeting(&mut self) -> BrokerResponse {
        self.wait("the broker's greeting", |session| session.greeting.clone())
    }

    /// Adds a request to what is to be sent, and returns its id.
    pub fn start(&mut self, request: Body) -> i32 {
        self.last_request_id += 1;
        self.traps.requested(self.last_request_id, &request);
        self.output.control(&Control::new(self.last_request_id, request), self.dialect.encoding());
        self.last_request_id
    }

    /// Waits for the answer to a request.
    #[track_caller]
    pub fn outcome(&mut self, id: i32) -> Result<Body, Status> {
        match self.wait("an answer", |session| session.answers.remove(&id)) {
            Body::Status(status) => Err(status),
            answer => Ok(answer),
        }
    }

    /// Sends a request and waits for its answer, which may be a status.
    #[track_caller]
    pub fn request(&mut self, request: Body) -> Body {
        let id = self.start(request);
        self.outcome(id).unwrap_or_else(Body::Status)
    }

    /// Adds a PUT to what is to be sent. Returns what it has in the GUID's place.
    pub fn post(&mut self, handle: &Handle, draft: impl Into<Draft>) -> Guid {
        let draft = draft.into();
        self.last_post += 1;
        let guid = draft.guid.unwrap_or_else(|| match self.dialect.is_java() {
            true => correlation_key(if draft.wants_ack { self.last_post } else { 0 }),
            false => Guid::from_parts(self.last_post, self.last_post.into(), self.client_id),
        });
        let mut put = Put::new(handle.queue_id, guid, draft.format, &draft.data);
        (put.ack_requested, put.crc) = (draft.wants_ack, draft.crc.unwrap_or(put.crc));
        put.step = draft.step;
        self.traps.posted(handle.queue_id, guid, draft.wants_ack);
        self.output.put(&put);
        guid
    }

    /// Adds a CONFIRM to what is to be sent.
    pub fn confirm(&mut self, record: &Confirm) {
        self.output.confirm(record);
    }

    /// Adds a REJECT to what is to be sent.
    pub fn reject(&mut self, record: &Confirm) {
        self.output.reject(record);
    }

    /// Waits for the next ACK.
    #[track_caller]
    pub fn ack(&mut self) -> Ack {
        self.wait("an ACK", |session| session.acks.pop_front())
    }

    /// Waits for the next PUSH.
    #[track_caller]
    pub fn receive(&mut self) -> Delivery {
        self.wait("a PUSH", |session| session.deliveries.pop_front())
    }

    /// The ACKs that were read while waiting for something else.
    pub fn take_acks(&mut self) -> Vec<Ack> {
        self.acks.drain(..).collect()
    }

    /// The PUSHes that were read while waiting for something else.
    pub fn take_deliveries(&mut self) -> Vec<Delivery> {
        self.deliveries.drain(..).collect()
    }

    /// Takes what was to be sent, for the test to cut up or spoil and then [`send`](Self::send).
    pub fn take_output(&mut self) -> Vec<u8> {
        self.output.take().into()
    }

    /// Sends any bytes, after what was to be sent.
    pub fn send(&mut self, bytes: &[u8]) {
        self.flush();
        self.connection.send(bytes);
    }

    /// Sends what was to be sent.
    #[track_caller]
    pub fn flush(&mut self) {
        self.connection.send(&self.output.take());
    }

    /// Gives up the protocol, and keeps the socket.
    pub fn into_connection(mut self) -> Connection {
        self.flush();
        self.connection
    }

    #[track_caller]
    fn wait<T>(&mut self, what: &str, mut take: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            self.flush();
            if let Some(value) = take(self) {
                return value;
            }
            assert!(Instant::now() < deadline, "gave up waiting for {what}");
            assert!(self.read(), "the broker closed the connection in place of {what}");
        }
    }

    /// Takes in one event. Returns false once the broker has closed the connection.
    #[track_caller]
    fn read(&mut self) -> bool {
        let Some(event) = self.connection.receive() else { return false };
        self.traps.heard();
        let (body, encoding, is_java) = (event.body(), event.header.encoding, self.dialect.is_java());
        match event.header.event_type {
            EventType::Control if encoding != self.dialect.encoding() => panic!("an answer came in {encoding:?}"),
            EventType::Control if self.greeting.is_none() => match Negotiation::decode(body, encoding).unwrap() {
                Negotiation::BrokerResponse(response) if response.result.category == StatusCategory::Success => {
                    self.greeting = Some(response);
                }
                other => panic!("the identity was answered with {other:?}"),
            },
            EventType::Control => {
                let Control { id, body } = Control::decode(body, encoding).unwrap();
                let id = id.expect("an answer repeats its request's id");
                self.traps.answered(id, &body);
                self.answers.insert(id, body);
            }
            EventType::Ack => {
                for ack in AckIter::new(body).unwrap() {
                    self.traps.acked(&ack, if is_java { correlation_key(ack.correlation_id) } else { ack.guid });
                    assert!(ack.cause.is_none() || self.dialect.features().cause, "extensions are for those who ask");
                    self.acks.push_back(ack);
                }
            }
            EventType::Push => self.read_pushes(body),
            EventType::HeartbeatRequest if !is_java => self.output.heartbeat_response(),
            EventType::HeartbeatResponse if !is_java => {}
            EventType::NoLeader if self.dialect == Dialect::Native => {}
            other => panic!("a {:?} client cannot take an event of type {other:?}", self.dialect),
        }
        true
    }

    fn read_pushes(&mut self, body: &[u8]) {
        let features = self.dialect.features();
        for push in PushIter::new(body).map(Result::unwrap) {
            assert_eq!(push.crc.is_some(), features.checksum, "extensions are for those who ask");
            for (sub_id, subscription) in self.traps.pushed(&push, &features) {
                self.deliveries.push_back(Delivery {
                    queue_id: push.queue_id,
                    sub_id,
                    subscription,
                    guid: push.guid,
                    format: push.format,
                    data: push.data.to_vec(),
                    is_out_of_order: push.out_of_order,
                    stamp: push.stamp,
                });
            }
        }
    }
}

/// A correlation id, where a PUT carries it.
fn correlation_key(id: u32) -> Guid {
    Guid((u128::from(id) << 96).to_be_bytes())
}
