// A small stand-in for a broker: it acknowledges each post, and pushes it to the readers on the same connection.
// The documentation's examples include this file, which is why the first line is not a doc comment.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use tickspool_wire::control::*;
use tickspool_wire::*;

/// The broker's side of one connection, without I/O.
#[derive(Default)]
pub struct Session {
    /// What to advertise. By default, all that the client lists.
    pub features: Option<Features>,
    /// The heartbeat interval to name, in place of 3 s.
    pub heartbeat_ms: Option<i32>,
    /// The deduplication time to name, in place of five minutes.
    pub deduplication_ms: Option<i32>,
    /// The client id that the client has announced.
    pub client_id: String,
    /// The answer to give to the next requests, in place of success.
    pub refusal: Option<Status>,
    /// Whether ACKs go to `held` rather than to the client.
    pub holds_acks: bool,
    /// Where to put each listener and replaying reader.
    pub feed: FeedOpened,
    /// The ACKs held back.
    pub held: Vec<Ack>,
    /// Bytes for the client.
    pub output: EventWriter,
    /// Every request so far.
    pub requests: Vec<Body>,
    /// Every event since this was last cleared.
    pub events: Vec<(EventType, Vec<u8>)>,
    input: Vec<u8>,
    agreed: Option<Features>,
    /// Queue id and subscription id of each reader.
    readers: Vec<(u32, u32)>,
    sequence: u64,
}

impl Session {
    /// Takes bytes from the client.
    pub fn handle(&mut self, bytes: &[u8]) {
        let mut input = std::mem::take(&mut self.input);
        input.extend_from_slice(bytes);
        let mut rest = &input[..];
        while let Some(header) = frame(rest).unwrap() {
            let body = header.body(rest);
            match header.event_type {
                EventType::Control if self.agreed.is_none() => self.negotiate(body),
                EventType::Control => self.answer(Control::decode(body, header.encoding).unwrap()),
                EventType::Put => PutIter::new(body).for_each(|put| self.put(&put.unwrap())),
                EventType::HeartbeatRequest => self.output.heartbeat_response(),
                _ => {}
            }
            self.events.push((header.event_type, body.to_vec()));
            rest = &rest[header.length..];
        }
        input.drain(..input.len() - rest.len());
        self.input = input;
    }

    /// Pushes a message to the readers of a queue.
    pub fn push(&mut self, queue_id: u32, guid: Guid, format: Format, data: &[u8], stamp: Stamp) {
        let stamp = self.agreed.is_some_and(|features| features.sequence).then_some(stamp);
        let crc = self.agreed.is_some_and(|features| features.checksum).then(|| crc32c(data));
        for &(_, subscription_id) in self.readers.iter().filter(|reader| reader.0 == queue_id) {
            self.output
                .push(&PushHeader { queue_id, subscription_id, guid, format, out_of_order: false, stamp, crc }, data);
        }
    }

    /// Serves a connection until it ends, or until `go_on`, which runs before each reply, says no.
    pub fn serve(&mut self, mut socket: TcpStream, mut go_on: impl FnMut(&mut Self) -> bool) {
        socket.set_nodelay(true).unwrap();
        let mut buffer = vec![0; 256 << 10];
        while let Ok(count @ 1..) = socket.read(&mut buffer) {
            self.handle(&buffer[..count]);
            if !go_on(self) || socket.write_all(&self.output.take()).is_err() {
                return;
            }
        }
    }

    fn negotiate(&mut self, body: &[u8]) {
        let Ok(Negotiation::ClientIdentity(client)) = Negotiation::decode(body, Encoding::Ber) else { panic!() };
        let features = *self.agreed.insert(self.features.unwrap_or(Features::parse(&client.features).answer()));
        self.client_id = client.guid_info.client_id;
        let response = BrokerResponse {
            broker_identity: ClientIdentity { features: features.to_string(), ..Default::default() },
            heartbeat_interval_ms: self.heartbeat_ms.unwrap_or(3000),
            ..Default::default()
        };
        self.output.control(&Negotiation::BrokerResponse(response), Encoding::Ber);
    }

    fn answer(&mut self, Control { id, body }: Control) {
        self.requests.push(body.clone());
        let body = self.refusal.clone().map_or_else(|| self.grant(body), Body::Status);
        self.output.control(&Control { id, body }, Encoding::Ber);
    }

    fn grant(&mut self, request: Body) -> Body {
        match request {
            Body::OpenQueue(original_request) => {
                let parameters = &original_request.handle_parameters;
                let is_unstored = parameters.uri.contains("broadcast");
                let broadcast = is_unstored || parameters.uri.contains("feed");
                let is_feed_reader = parameters.read_count > 0 && (broadcast || parameters.feed.is_some());
                let has_feed = is_feed_reader && self.agreed.is_some_and(|features| features.feed);
                let durability = if is_unstored { DurabilityLevel::None } else { DurabilityLevel::Quorum };
                let routing_configuration =
                    if broadcast { RoutingConfiguration::BROADCAST } else { RoutingConfiguration::PRIORITY };
                Body::OpenQueueResponse(OpenQueueResponse {
                    original_request,
                    routing_configuration,
                    deduplication_time_ms: self.deduplication_ms.unwrap_or(300_000),
                    durability: self.agreed.filter(|features| features.receipt).map(|_| durability),
                    feed: has_feed.then(|| self.feed.clone()),
                    ..Default::default()
                })
            }
            Body::ConfigureStream(request) => {
                self.readers.retain(|reader| reader.0 != request.queue_id);
                self.readers.extend(request.stream_parameters.subscriptions.last().map(|s| (request.queue_id, s.id)));
                Body::ConfigureStreamResponse(ConfigureStreamResponse { request })
            }
            Body::ConfigureQueueStream(request) => {
                self.readers = vec![(request.queue_id, 0)];
                Body::ConfigureQueueStreamResponse(ConfigureQueueStreamResponse { request })
            }
            Body::CloseQueue(_) => Body::CloseQueueResponse(Empty {}),
            Body::Disconnect(_) => Body::DisconnectResponse(Empty {}),
            other => panic!("a client sent {other:?}"),
        }
    }

    fn put(&mut self, put: &Put<'_>) {
        put.validate().unwrap();
        let ack =
            Ack { status: AckStatus::Success, correlation_id: 0, guid: put.guid, queue_id: put.queue_id, cause: None };
        match (put.ack_requested, self.holds_acks) {
            (true, true) => self.held.push(ack),
            (true, false) => self.output.ack(&ack),
            (false, _) => {}
        }
        self.sequence += 1;
        let stamp = Stamp { epoch: 1, sequence: self.sequence, arrival_ns: 1_000_000_000, ..Stamp::default() };
        self.push(put.queue_id, put.guid, put.format, put.data, stamp);
    }
}

/// A loopback port of its own, where each connection gets a [`Session`].
pub struct Broker(SocketAddr);

impl Broker {
    /// Serves until the process ends.
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                // The ACKs of one read go out together, as a broker's do after a group commit.
                let mut session = Session { holds_acks: true, ..Session::default() };
                std::thread::spawn(move || {
                    session.serve(socket, |session| {
                        session.held.drain(..).for_each(|ack| session.output.ack(&ack));
                        session.events.clear();
                        true
                    });
                });
            }
        });
        Self(address)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.0
    }
}
