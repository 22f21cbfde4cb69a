//! A client that says what the fuzzer tells it to, in any order, and checks that all it hears is well formed.

use std::collections::VecDeque;

use arbitrary::Arbitrary;
use bytes::Buf;
use tickspool_wire::control::*;
use tickspool_wire::{
    AckIter, AckStatus, Compression, Compressor, Confirm, Encoding, EventType, EventWriter, Features, Format, Guid,
    Position, PropertyStyle, PushIter, Put, ReceiptIter, Value, frame, write_properties,
};

use crate::broker::{Broker, Socket};

const QUEUES: [&str; 8] = [
    "local.priority/q",
    "local.priority/r",
    "local.fanout/q",
    "local.broadcast/q",
    "tight/q",
    "tight/r",
    "volatile/q",
    "missing/q",
];
const APPS: [&str; 4] = [DEFAULT_APP_ID, "a", "b", "stranger"];
const EXPRESSIONS: [&str; 4] = ["", "n > 0", "n <= 0 || s == \"x\"", "n >"];

/// Mostly one of a few values, so that requests meet each other, and otherwise any.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Number {
    Zero,
    One,
    Two,
    Any(i64),
}

impl Number {
    fn get(self) -> i64 {
        match self {
            Self::Zero => 0,
            Self::One => 1,
            Self::Two => 2,
            Self::Any(number) => number,
        }
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Dialect {
    /// One bit for each feature that it lacks.
    pub lacks: u8,
    pub is_java: bool,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Handle {
    /// It is also the handle's number, unless `other_id` is given.
    queue: u8,
    other_id: Option<Number>,
    app: u8,
}

#[derive(Arbitrary, Debug)]
pub enum Say {
    /// An open and a configure that are right for the queue.
    Attach(Handle),
    Open(Handle, u8, [Number; 2]),
    Close(Handle, u8, [Number; 2], bool),
    Configure(Handle, [Option<(u8, [Number; 4])>; 2]),
    ConfigureAsBefore(Handle, [Number; 4]),
    Post {
        handle: Handle,
        format: u8,
        n: i8,
        length: u8,
        tick: Option<Number>,
        wants_ack: bool,
    },
    /// Any data, under a CRC that holds.
    PostData {
        handle: Handle,
        format: u8,
        data: Vec<u8>,
    },
    Settle {
        delivery: u8,
        how: u8,
        position: Option<[Number; 2]>,
    },
    Authenticate(Vec<u8>),
    Disconnect,
    Event {
        kind: u8,
        is_json: bool,
        body: Vec<u8>,
    },
}

impl Handle {
    fn id(self) -> u32 {
        self.other_id.map_or(u32::from(self.queue) % QUEUES.len() as u32, |id| id.get() as u32)
    }

    fn app(self) -> SubQueueIdInfo {
        let index = usize::from(self.app) % APPS.len();
        SubQueueIdInfo { sub_id: index as u32 ^ u32::from(self.app >> 7), app_id: APPS[index].into() }
    }

    fn parameters(self, flags: u8, [readers, writers]: [Number; 2]) -> QueueHandleParameters {
        let sub_id_info = Some(self.app()).filter(|app| app.app_id != DEFAULT_APP_ID);
        let query = sub_id_info.as_ref().map(|app| format!("?id={}", app.app_id)).unwrap_or_default();
        QueueHandleParameters {
            uri: format!("bmq://{}{query}", QUEUES[usize::from(self.queue) % QUEUES.len()]),
            queue_id: self.id(),
            sub_id_info,
            flags: u64::from(flags & 15) | (u64::from(flags >> 7) * QueueHandleParameters::EXCLUSIVE),
            read_count: readers.get() as i32,
            write_count: writers.get() as i32,
            admin_count: 0,
            producer: None,
            feed: None,
        }
    }
}

pub struct Client {
    pub socket: Socket,
    number: u8,
    encoding: Encoding,
    writer: EventWriter,
    count: u32,
    has_greeting: bool,
    deliveries: VecDeque<Confirm>,
    pub acked: usize,
}

impl Client {
    pub fn connect(broker: &mut Broker, number: u8, Dialect { lacks, is_java }: Dialect) -> Self {
        let [ber, new_properties, lz4, sequence, reject, receipt, exclusive, makes_guids] =
            std::array::from_fn(|bit| lacks >> bit & 1 == 0);
        let features = Features { ber, new_properties, lz4, sequence, reject, receipt, exclusive, ..Features::ALL };
        let client_id = if makes_guids { format!("{number:012X}") } else { String::new() };
        let identity = ClientIdentity {
            protocol_version: PROTOCOL_VERSION,
            client_type: ClientType::Client,
            sdk_language: if is_java { ClientLanguage::Java } else { ClientLanguage::Cpp },
            features: features.to_string(),
            guid_info: GuidInfo { client_id, nanoseconds_from_epoch: 0 },
            ..ClientIdentity::default()
        };
        let (socket, encoding, mut writer) = (broker.connect(), features.encoding(), EventWriter::new());
        writer.control(&Negotiation::ClientIdentity(identity), encoding);
        Self { socket, number, encoding, writer, count: 0, has_greeting: false, deliveries: VecDeque::new(), acked: 0 }
    }

    /// Posts one message to a queue that no [`Handle`] names, and reads from there.
    pub fn use_own_queue(&mut self) {
        let handle = Handle { queue: 0, other_id: None, app: 0 };
        let uri = "bmq://local.priority/own".into();
        let handle_parameters = QueueHandleParameters { uri, ..handle.parameters(14, [Number::One; 2]) };
        self.request(Body::OpenQueue(OpenQueue { handle_parameters }));
        self.subscribe(handle);
    }

    pub fn post_to_own_queue(&mut self) {
        self.put(Handle { queue: 0, other_id: None, app: 0 }, Format::PLAIN, b"still served", None, true);
    }

    pub fn delivered(&self) -> usize {
        self.deliveries.len()
    }

    pub fn say(&mut self, say: &Say) {
        match *say {
            Say::Attach(handle) => {
                let (flags, writers) = if handle.app % 4 == 0 { (14, Number::One) } else { (2, Number::Zero) };
                self.say(&Say::Open(handle, flags, [Number::One, writers]));
                self.subscribe(handle);
            }
            Say::Open(handle, flags, counts) => {
                self.request(Body::OpenQueue(OpenQueue { handle_parameters: handle.parameters(flags, counts) }));
            }
            Say::Close(handle, flags, counts, is_final) => {
                let handle_parameters = handle.parameters(flags, counts);
                self.request(Body::CloseQueue(CloseQueue { handle_parameters, is_final }));
            }
            Say::Configure(handle, wants) => {
                let subscription = |(choice, numbers): (u8, _)| Subscription {
                    id: u32::from(choice >> 6),
                    expression: Expression {
                        version: ExpressionVersion::Version1,
                        text: EXPRESSIONS[usize::from(choice) % EXPRESSIONS.len()].into(),
                    },
                    consumers: vec![consumer(numbers)],
                };
                let subscriptions = wants.into_iter().flatten().map(subscription).collect();
                let stream_parameters = StreamParameters { app_id: handle.app().app_id, subscriptions };
                self.request(Body::ConfigureStream(ConfigureStream { queue_id: handle.id(), stream_parameters }));
            }
            Say::ConfigureAsBefore(handle, numbers) => {
                let (queue_id, consumer) = (handle.id(), consumer(numbers));
                let stream_parameters = QueueStreamParameters {
                    sub_id_info: Some(handle.app()),
                    max_unconfirmed_messages: consumer.max_unconfirmed_messages,
                    max_unconfirmed_bytes: consumer.max_unconfirmed_bytes,
                    consumer_priority: consumer.consumer_priority,
                    consumer_priority_count: consumer.consumer_priority_count,
                };
                self.request(Body::ConfigureQueueStream(ConfigureQueueStream { queue_id, stream_parameters }));
            }
            Say::Post { handle, format, n, length, tick, wants_ack } => {
                let (format, data) = message(format, n, length);
                self.put(handle, format, &data, tick, wants_ack);
            }
            Say::PostData { handle, format, ref data } => {
                self.put(handle, Format::from_byte(format % 32).unwrap_or_default(), data, None, true);
            }
            Say::Settle { delivery, how, position } => {
                let index = usize::from(delivery) % self.deliveries.len().max(1);
                let Some(&(mut record)) = self.deliveries.get(index) else { return };
                if let Some([epoch, sequence]) = position {
                    let epoch = record.position.map_or(0, |known| known.epoch) ^ epoch.get() as u64;
                    record.position = Some(Position { epoch, sequence: sequence.get() as u64 });
                }
                match how % 3 {
                    0 => self.writer.confirm(&record),
                    1 => self.writer.confirm_for_receipt(&record),
                    _ => self.writer.reject(&record),
                }
            }
            Say::Authenticate(ref data) => {
                let request = AuthenticationRequest { mechanism: "BASIC".into(), data: Some(Blob(data.clone())) };
                self.writer.control(&Authentication::Request(request), self.encoding);
            }
            Say::Disconnect => self.request(Body::Disconnect(Empty {})),
            Say::Event { kind, is_json, ref body } => {
                let length = (8 + body.len() as u32).to_be_bytes();
                let event = [&length[..], &[0x40 | kind & 0x3f, 2, u8::from(is_json) << 5, 0], body].concat();
                self.socket.borrow_mut().to_broker.extend([&self.writer.take()[..], &event].concat());
            }
        }
    }

    pub fn send(&mut self, broker: &mut Broker) {
        self.socket.borrow_mut().to_broker.extend_from_slice(&self.writer.take());
        broker.notify(&self.socket);
    }

    pub fn listen(&mut self) {
        let mut stream = self.socket.borrow_mut().to_client.split();
        while let Some(header) = frame(&stream).unwrap() {
            let (body, encoding) = (header.body(&stream), header.encoding);
            match header.event_type {
                EventType::Control if self.has_greeting => drop(Control::decode(body, encoding).unwrap()),
                EventType::Control => self.has_greeting = Negotiation::decode(body, encoding).map(|_| true).unwrap(),
                EventType::Authentication => drop(Authentication::decode(body, encoding).unwrap()),
                EventType::Ack => {
                    self.acked += AckIter::new(body).unwrap().filter(|ack| ack.status == AckStatus::Success).count();
                }
                EventType::Receipt => assert!(ReceiptIter::new(body).unwrap().count() > 0),
                EventType::Push => {
                    for push in PushIter::new(body).map(Result::unwrap) {
                        assert_eq!(push.validate(), Ok(()));
                        let (queue_id, guid, position) = (push.queue_id, push.guid, push.stamp.map(|it| it.position()));
                        self.deliveries.extend((0..3).map(|sub_id| Confirm { queue_id, guid, sub_id, position }));
                    }
                }
                EventType::HeartbeatRequest => self.writer.heartbeat_response(),
                EventType::HeartbeatResponse => {}
                other => panic!("a broker does not send {other:?}"),
            }
            stream.advance(header.length);
        }
        assert!(stream.is_empty(), "the broker sent part of an event");
    }

    fn subscribe(&mut self, handle: Handle) {
        let numbers = [Number::Two, Number::Any(1 << 20), Number::One, Number::One];
        self.say(&Say::Configure(handle, [Some((handle.app << 6, numbers)), None]));
    }

    fn request(&mut self, body: Body) {
        self.count += 1;
        self.writer.control(&Control::new(self.count as i32, body), self.encoding);
    }

    fn put(&mut self, handle: Handle, format: Format, data: &[u8], tick: Option<Number>, wants_ack: bool) {
        self.count += 1;
        let tick = tick.map_or(self.count.into(), |tick| tick.get() as u64);
        let mut put = Put::new(handle.id(), Guid::from_parts(1, tick, [0, 0, 0, 0, 0, self.number]), format, data);
        put.ack_requested = wants_ack;
        self.writer.put(&put);
    }
}

fn consumer(numbers: [Number; 4]) -> ConsumerInfo {
    let [max_unconfirmed_messages, max_unconfirmed_bytes, priority, count] = numbers.map(Number::get);
    let (consumer_priority, consumer_priority_count) = (priority as i32, count as i32);
    ConsumerInfo { max_unconfirmed_messages, max_unconfirmed_bytes, consumer_priority, consumer_priority_count }
}

/// A sound message. Its length is squared, so that most are short and a few fit no segment.
fn message(format: u8, n: i8, length: u8) -> (Format, Vec<u8>) {
    let (mut format, mut data) = (Format::from_byte(format % 32).unwrap_or_default(), Vec::new());
    write_properties(&mut data, format.style, [("n", Value::Char(n))]).unwrap();
    let clear = if format.style == PropertyStyle::New { data.len() } else { 0 };
    data.resize(data.len() + 1 + usize::from(length).pow(2), b'x');
    let mut packed = data[..clear].to_vec();
    if !Compressor::new().compress(format.compression, &data[clear..], &mut packed) {
        (format.compression, packed) = (Compression::None, data);
    }
    (format, packed)
}
