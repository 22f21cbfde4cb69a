//! Our client takes the place of the recorded one, and hears the recorded BlazingMQ broker's own bytes.
//!
//! For each event that the recorded client sent, ours must send the same, on its own or after the matching call.

use std::collections::{BTreeMap, VecDeque};
use std::iter::from_fn;
use std::time::Duration;

use tickspool_client::protocol::{Identity, Protocol};
use tickspool_client::*;
use tickspool_wire::control::{self, Body, Control, QueueHandleParameters};
use tickspool_wire::{
    AckIter, ConfirmIter, Encoding, EventType, EventWriter, Format, PushIter, Put, PutIter, Transcoder, frame,
};

struct Recorded {
    connection: u64,
    from_client: bool,
    event: Vec<u8>,
}

fn recording(scenario: &str, connections: &[u64]) -> VecDeque<Recorded> {
    let lines = include_str!("../../../wire/tests/recordings.jsonl").lines();
    let rows = lines.map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    rows.filter(|row| row[0] == scenario && connections.contains(&row[1].as_u64().unwrap()) && row[2] != "withheld")
        .map(|row| {
            let hex = row[3].as_str().unwrap();
            let event = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect();
            Recorded { connection: row[1].as_u64().unwrap(), from_client: row[2] == "c2b", event }
        })
        .collect()
}

fn parts(event: &[u8]) -> (EventType, &[u8]) {
    let header = frame(event).unwrap().unwrap();
    (header.event_type, header.body(event))
}

/// `None` for a negotiation, or any event but CONTROL.
fn control(event: &[u8]) -> Option<Control> {
    let header = frame(event).unwrap().filter(|header| header.event_type == EventType::Control)?;
    Control::decode(header.body(event), header.encoding).ok().filter(|control| control.id.is_some())
}

fn expanded(format: Format, data: &[u8]) -> Vec<u8> {
    Transcoder::new().expand(format, data).unwrap().1.to_vec()
}

/// An event without what two clients may differ in: request and subscription ids, schema ids and zlib's choices.
fn essence(event: &[u8]) -> String {
    match (control(event).map(|control| control.body), parts(event)) {
        (Some(Body::ConfigureStream(mut request)), _) => {
            request.stream_parameters.subscriptions.iter_mut().for_each(|subscription| subscription.id = 0);
            format!("{request:?}")
        }
        (Some(body), _) => format!("{body:?}"),
        (_, (EventType::Control, _)) => "an identity".into(),
        (_, (EventType::Put, body)) => {
            let Put { queue_id, guid, ack_requested, format, data, .. } = PutIter::new(body).next().unwrap().unwrap();
            format!("{queue_id} {guid} {ack_requested} {format:?} {:?}", expanded(format, data))
        }
        _ => format!("{event:?}"),
    }
}

fn subscriptions(request: &control::ConfigureStream) -> Vec<Subscription> {
    let convert = |recorded: &control::Subscription| {
        let (text, window) = (recorded.expression.text.to_string(), &recorded.consumers[0]);
        (if text.is_empty() { Subscription::all() } else { Subscription::matching(text) })
            .max_unconfirmed_messages(window.max_unconfirmed_messages as u64)
            .max_unconfirmed_bytes(window.max_unconfirmed_bytes as u64)
            .priority(window.consumer_priority)
    };
    request.stream_parameters.subscriptions.iter().map(convert).collect()
}

struct Replay {
    client: Protocol,
    now: Duration,
    script: VecDeque<Recorded>,
    /// By queue id and sub id.
    queues: BTreeMap<(u32, u32), Queue>,
    unconfirmed: Vec<Message>,
    /// Requests that we refused locally, by which our request ids lag.
    skipped: i32,
    /// Messages, ACKs and refusals.
    counts: [usize; 3],
}

impl Replay {
    fn run(scenario: &str, connections: &[u64]) -> [usize; 3] {
        let client = Protocol::new(Config::new("recorded:1"), Identity::new(*b"client", 1)).unwrap();
        let script = recording(scenario, connections);
        let (queues, unconfirmed) = Default::default();
        let mut replay = Self { client, now: Duration::ZERO, script, queues, unconfirmed, skipped: 0, counts: [0; 3] };
        let mut current = None;
        while let Some(Recorded { connection, from_client, event }) = replay.script.pop_front() {
            if current.replace(connection) != Some(connection) {
                replay.connect();
            }
            if from_client { replay.say(&event) } else { replay.hear(&event) }
        }
        assert_eq!(replay.client.outcome(), Some(&Ok(())), "{scenario}");
        replay.counts
    }

    fn connect(&mut self) {
        if self.client.is_connected() {
            self.client.handle_closed(self.now, "cut");
            self.now += Duration::from_secs(1);
            self.client.handle_time(self.now);
        }
        self.client.handle_connected(self.now);
    }

    fn say(&mut self, event: &[u8]) {
        if !self.client.has_output()
            && let Err(error) = self.call(event)
        {
            assert!(matches!(error, Error::BadUri(_)), "{error}");
            self.script.pop_front();
            self.skipped += 1;
            return;
        }
        assert_eq!(essence(&self.client.poll_output(self.now).unwrap()), essence(event));
    }

    fn next_request(&self) -> Option<Body> {
        self.script.iter().filter(|next| next.from_client).find_map(|next| control(&next.event)).map(|next| next.body)
    }

    fn call(&mut self, event: &[u8]) -> Result<(), Error> {
        let key =
            |handle: &QueueHandleParameters| (handle.queue_id, handle.sub_id_info.as_ref().map_or(0, |i| i.sub_id));
        match (control(event).map(|control| control.body), self.next_request(), parts(event)) {
            (Some(Body::OpenQueue(control::OpenQueue { handle_parameters: handle })), next, _) => {
                let mut options = match (handle.read_count, handle.write_count) {
                    (0, _) => QueueOptions::writer(),
                    (_, 0) => QueueOptions::reader(),
                    _ => QueueOptions::read_write(),
                };
                if let Some(Body::ConfigureStream(request)) = next {
                    options = subscriptions(&request).into_iter().fold(options, QueueOptions::subscribe);
                }
                self.queues.insert(key(&handle), self.client.open(self.now, &handle.uri, options)?);
            }
            (Some(Body::ConfigureStream(request)), _, _) if !request.stream_parameters.subscriptions.is_empty() => {
                self.client.configure(self.now, self.queues[&(request.queue_id, 0)], subscriptions(&request))?;
            }
            (Some(Body::CloseQueue(close)), _, _)
            | (Some(Body::ConfigureStream(_)), Some(Body::CloseQueue(close)), _) => {
                self.client.close_queue(self.now, self.queues[&key(&close.handle_parameters)])?;
            }
            (Some(Body::Disconnect(_)), _, _) => self.client.stop(self.now),
            (None, _, (EventType::Put, body)) => {
                let put = PutIter::new(body).next().unwrap().unwrap();
                let data = expanded(put.format, put.data);
                let area = Properties::parse(&data, put.format.style).unwrap();
                let properties: Vec<_> =
                    area.iter().map(|(name, value)| (str::from_utf8(name).unwrap(), value)).collect();
                let post = Post::new(&data[area.area_len()..]).properties(&properties).guid(put.guid);
                let post = if put.ack_requested { post } else { post.without_ack() };
                self.client.post(self.queues[&(put.queue_id, 0)], post.compression(put.format.compression))?;
            }
            (None, _, (EventType::Confirm, body)) => {
                let record = ConfirmIter::new(body).unwrap().next().unwrap();
                let wanted = (self.queues[&(record.queue_id, record.sub_id)], record.guid);
                let index = self.unconfirmed.iter().position(|message| (message.queue(), message.guid()) == wanted);
                self.client.confirm(&self.unconfirmed.remove(index.unwrap()))?;
            }
            (request, _, (event_type, _)) => panic!("no call makes {event_type:?} {request:?}"),
        }
        Ok(())
    }

    fn hear(&mut self, event: &[u8]) {
        if let Some(Control { id: Some(id), body }) = control(event).filter(|_| self.skipped > 0) {
            let mut renumbered = EventWriter::new();
            renumbered.control(&Control::new(id - self.skipped, body), Encoding::Ber);
            self.client.handle_input(self.now, renumbered.finished());
        } else {
            event.chunks(5).for_each(|piece| self.client.handle_input(self.now, piece));
        }
        let (event_type, body) = parts(event);
        for push in PushIter::new(body).take_while(|_| event_type == EventType::Push).map(Result::unwrap) {
            for _ in push.subscription_ids {
                let (message, data) = (self.client.next_message().unwrap().unwrap(), expanded(push.format, push.data));
                let area = Properties::parse(&data, push.format.style).unwrap();
                assert_eq!((message.guid(), message.payload()), (push.guid, &data[area.area_len()..]));
                assert!(message.properties().iter().eq(area) && message.position().is_none());
                self.unconfirmed.push(message);
                self.counts[0] += 1;
            }
        }
        for record in AckIter::new(body).into_iter().filter(|_| event_type == EventType::Ack).flatten() {
            assert_eq!(self.client.next_ack().unwrap().result(), Ok(record.guid));
            self.counts[1] += 1;
        }
        let refused = |event: &Event| matches!(event, Event::Completed { result: Err(Error::Refused { .. }), .. });
        self.counts[2] += from_fn(|| self.client.next_event()).filter(refused).count();
    }
}

#[test]
fn our_client_plays_the_official_sdks_part_in_every_recording() {
    for (scenario, connections, messages_acks_refusals) in [
        ("priority", &[1][..], [0, 4, 0]),
        ("priority", &[2], [5, 0, 0]),
        ("priority", &[3], [1, 0, 0]),
        ("fanout", &[1], [4, 2, 0]),
        ("fanout", &[2], [2, 0, 0]),
        ("broadcast", &[1], [0, 2, 0]),
        ("broadcast", &[2], [2, 0, 0]),
        ("broadcast", &[3], [2, 0, 0]),
        ("properties", &[1], [4, 4, 0]),
        ("zlib_payloads", &[1], [5, 5, 0]),
        ("subscriptions", &[1], [3, 3, 0]),
        ("two_producers", &[1], [0, 3, 0]),
        ("two_producers", &[2], [0, 2, 0]),
        ("two_producers", &[3], [5, 0, 0]),
        ("refusals", &[1], [0, 0, 3]),
        ("reconnect", &[1, 2], [0, 2, 0]),
        ("reconnect", &[3], [2, 0, 0]),
        ("heartbeat", &[1], [0, 0, 0]),
        ("raw_subscriptions", &[1], [3, 0, 0]),
        ("raw_subscriptions", &[2], [0, 3, 0]),
        ("raw_old_style", &[2], [0, 1, 0]),
    ] {
        println!("{scenario} {connections:?}");
        assert_eq!(Replay::run(scenario, connections), messages_acks_refusals);
    }
}

/// Our client would not have said what these clients did, but must understand the answers.
#[test]
fn answers_in_json_and_in_the_old_style_are_understood() {
    for (scenario, values) in [("raw_json_correlation", &["s"][..]), ("raw_old_style", &["old", "new"])] {
        let mut client = Protocol::new(Config::new("recorded:1"), Identity::default()).unwrap();
        client.handle_connected(Duration::ZERO);
        client.open(Duration::ZERO, "bmq://d/q", QueueOptions::reader()).unwrap();
        for recorded in recording(scenario, &[1]).iter().filter(|recorded| !recorded.from_client) {
            client.handle_input(Duration::ZERO, &recorded.event);
        }
        let messages: Vec<_> = from_fn(|| client.next_message()).map(Result::unwrap).collect();
        let read: Vec<_> = messages.iter().filter_map(|message| message.properties().get("a")?.as_str()).collect();
        assert_eq!(read, values);
    }
}

#[test]
fn a_refused_negotiation_gives_the_brokers_reason() {
    let mut client = Protocol::new(Config::new("recorded:1"), Identity::default()).unwrap();
    client.handle_connected(Duration::ZERO);
    client.handle_input(Duration::ZERO, &recording("raw_refusals", &[2])[1].event);
    assert!(matches!(client.outcome(), Some(Err(Error::Connect(cause))) if cause.contains("E_NOT_SUPPORTED")));
}
