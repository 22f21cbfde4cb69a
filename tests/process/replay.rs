//! Recorded conversations with a BlazingMQ broker: we play the clients' side and must answer as it did.
//!
//! Each recorded row is `[scenario, connection, direction, event in hex, reading]`.
//! Answers are compared by meaning, since batching, schema ids, wording and the broker's identity are free.

use std::collections::{BTreeMap, VecDeque};

use bytes::BytesMut;
use serde_json::Value;
use tickspool_tests::{Connection, Domain, Event, Setup};
use tickspool_wire::control::{Authentication, Body, Control, Negotiation};
use tickspool_wire::{AckIter, EventType, Guid, Properties, PushIter, Transcoder};

const RECORDINGS: &str = include_str!("../../wire/tests/recordings.jsonl");

/// One answer, ACK or delivery.
#[derive(Debug)]
struct Item {
    /// Order counts within a stream.
    stream: String,
    meaning: String,
    guid: Option<Guid>,
}

fn items(event: &Event) -> Vec<Item> {
    let (body, encoding) = (event.body(), event.header.encoding);
    let answer =
        |meaning| vec![Item { stream: "answers".into(), meaning: format!("{encoding:?} {meaning}"), guid: None }];
    match event.header.event_type {
        EventType::Authentication => match Authentication::decode(body, encoding).unwrap() {
            Authentication::Response(response) => answer(format!("authentication {}", response.status.category)),
            other => panic!("{other:?}"),
        },
        EventType::Control => match (Negotiation::decode(body, encoding), Control::decode(body, encoding)) {
            (Ok(Negotiation::BrokerResponse(response)), _) => answer(format!("greeting {}", response.result.category)),
            (_, Ok(Control { id, body: Body::Status(it) })) => answer(format!("{id:?} {} {}", it.category, it.code)),
            (_, control) => answer(format!("{:?}", control.unwrap())),
        },
        EventType::Ack => Vec::from_iter(AckIter::new(body).unwrap().map(|ack| Item {
            stream: format!("ACKs of queue {}", ack.queue_id),
            meaning: format!("{:?} {}", ack.status, ack.correlation_id),
            guid: Some(ack.guid),
        })),
        EventType::Push => Vec::from_iter(PushIter::new(body).map(Result::unwrap).flat_map(|push| {
            let mut transcoder = Transcoder::new();
            let (format, data) = transcoder.expand(push.format, push.data).unwrap();
            let properties = Properties::parse(data, format.style).unwrap();
            let meaning =
                format!("{:?} {:?} {:?}", push.format, Vec::from_iter(properties), &data[properties.area_len()..]);
            push.subscription_ids.map(move |id| Item {
                stream: format!("PUSHes of queue {} for subscription {id}", push.queue_id),
                meaning: meaning.clone(),
                guid: Some(push.guid),
            })
        })),
        other => answer(format!("{other:?}")),
    }
}

/// From each recorded GUID to ours, which differs where the broker made it.
type Guids = BTreeMap<[u8; 16], [u8; 16]>;

/// One recorded client.
struct Player {
    connection: Connection,
    unclaimed: VecDeque<Item>,
    makes_guids: bool,
}

impl Player {
    fn say(&mut self, event: &Event, guids: &Guids) {
        if let Ok(Negotiation::ClientIdentity(identity)) = Negotiation::decode(event.body(), event.header.encoding) {
            self.makes_guids = !identity.guid_info.client_id.is_empty();
        }
        let mut bytes = event.bytes.to_vec();
        for (theirs, ours) in guids {
            if let Some(at) = bytes.windows(16).position(|window| window == theirs) {
                bytes[at..at + 16].copy_from_slice(ours);
            }
        }
        self.connection.send(&bytes);
    }

    fn expect(&mut self, event: &Event, guids: &mut Guids) {
        for theirs in items(event) {
            let ours = self.next_of(&theirs.stream);
            assert_eq!(ours.meaning, theirs.meaning);
            if let Some((Guid(theirs), Guid(ours))) = theirs.guid.zip(ours.guid) {
                assert_eq!(ours, *guids.entry(theirs).or_insert(if self.makes_guids { theirs } else { ours }));
            }
        }
    }

    fn leave(&mut self) {
        self.connection.finish();
        while let Some(event) = self.connection.receive() {
            self.unclaimed.extend(items(&event));
        }
        assert!(self.unclaimed.is_empty(), "we also sent {:?}", self.unclaimed);
    }

    fn next_of(&mut self, stream: &str) -> Item {
        loop {
            if let Some(index) = self.unclaimed.iter().position(|item| item.stream == stream) {
                return self.unclaimed.remove(index).unwrap();
            }
            self.unclaimed.extend(items(&self.connection.receive().expect("the connection should stay open")));
        }
    }
}

fn replay(scenario: &str) {
    let rows = RECORDINGS.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    // This one connection is an SDK that BlazingMQ finds too old. We have no such limit.
    let rows: Vec<_> = rows.filter(|row| row[0] == scenario && !(row[0] == "raw_refusals" && row[1] == 2)).collect();
    assert!(!rows.is_empty());
    let broker = Setup::default()
        .domain("bmq.test.mem.priority", Domain::priority().in_memory())
        .domain("bmq.test.mem.fanout", Domain::fanout(&["foo", "bar", "baz"]).in_memory())
        .domain("bmq.test.mem.broadcast", Domain::broadcast())
        .start();
    let (mut players, mut guids) = (BTreeMap::new(), Guids::new());
    for (index, row) in rows.iter().enumerate() {
        let player = players.entry(row[1].as_u64()).or_insert_with(|| Player {
            connection: Connection::open(broker.address()),
            unclaimed: VecDeque::new(),
            makes_guids: true,
        });
        let hex = row[3].as_str().unwrap();
        let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
        let event = Event::take(&mut BytesMut::from_iter(bytes)).unwrap();
        if row[2] == "c2b" {
            player.say(&event, &guids);
        } else {
            player.expect(&event, &mut guids);
        }
        if rows[index + 1..].iter().all(|later| later[1] != row[1]) {
            player.leave();
        }
    }
}

macro_rules! scenarios {
    ($($name:ident)*) => {
        mod answers_as_blazingmq_did {$(
            #[test]
            fn $name() {
                super::replay(stringify!($name));
            }
        )*}
    };
}

// Left out: `heartbeat`, which waits for a timer, and `raw_admin`, which is all wording.
scenarios! {
    broadcast fanout priority properties reconnect refusals subscriptions two_producers zlib_payloads
    raw_authentication raw_json_correlation raw_old_style raw_refusals raw_subscriptions
}
