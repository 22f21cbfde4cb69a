//! A protocol joined to a mock session under a fake clock.

use std::iter::from_fn;
use std::time::Duration;

use tickspool_client::protocol::{Action, Identity, Protocol};
use tickspool_client::{Ack, Config, Error, Event, Guid, Message, Queue, QueueOptions};
use tickspool_wire::{EventType, Put, PutIter};

use crate::mock::Session;

pub(crate) const URI: &str = "bmq://local.priority/q";
pub(crate) const BROADCAST: &str = "bmq://local.broadcast/q";

pub(crate) fn config() -> Config {
    Config::new("mock:1")
}

pub(crate) fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(crate) fn guid(number: u8) -> Guid {
    Guid([number; 16])
}

pub(crate) struct Pair {
    pub(crate) client: Protocol,
    pub(crate) broker: Session,
    /// What answers the next attempt to connect, in the place of `broker`.
    pub(crate) next_broker: Option<Session>,
    pub(crate) now: Duration,
    /// Whether attempts to connect succeed.
    pub(crate) reachable: bool,
    /// Whether the broker's output is lost.
    pub(crate) mute: bool,
    pub(crate) actions: Vec<Action>,
}

impl Pair {
    pub(crate) fn new() -> Self {
        Self::with(config(), Session::default())
    }

    pub(crate) fn with(config: Config, broker: Session) -> Self {
        let mut pair = Self::unconnected(config, broker);
        pair.run();
        assert!(pair.client.is_connected());
        pair
    }

    pub(crate) fn unconnected(config: Config, broker: Session) -> Self {
        let client = Protocol::new(config, Identity::new(*b"client", 1)).unwrap();
        Self {
            client,
            broker,
            next_broker: None,
            now: Duration::ZERO,
            reachable: true,
            mute: false,
            actions: Vec::new(),
        }
    }

    /// Moves bytes until both sides are quiet.
    pub(crate) fn run(&mut self) {
        while self.step() {}
    }

    /// Does one thing, if there is one to do. The client gets its bytes in awkward pieces.
    pub(crate) fn step(&mut self) -> bool {
        if let Some(action) = self.client.poll_action() {
            self.actions.push(action);
            if let Some(broker) = self.next_broker.take_if(|_| matches!(action, Action::Connect(_))) {
                (self.broker, self.reachable, self.mute) = (broker, true, false);
            }
            match action {
                Action::Connect(_) if self.reachable => self.client.handle_connected(self.now),
                Action::Connect(_) => self.client.handle_closed(self.now, "refused"),
                Action::Close => self.reachable = false,
            }
        } else if let Some(bytes) = self.client.poll_output(self.now) {
            self.broker.handle(&bytes);
        } else if self.broker.output.is_empty() {
            return false;
        } else if let (bytes, false) = (self.broker.output.take(), self.mute) {
            bytes.chunks(61).for_each(|piece| self.client.handle_input(self.now, piece));
        }
        true
    }

    pub(crate) fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        self.run();
        while let Some(deadline) = self.client.deadline().filter(|deadline| *deadline <= end) {
            self.now = self.now.max(deadline);
            self.client.handle_time(self.now);
            self.run();
        }
        self.now = end;
    }

    pub(crate) fn cut(&mut self) {
        self.reachable = false;
        self.client.handle_closed(self.now, "cut");
    }

    pub(crate) fn restart(&mut self, broker: Session) {
        self.next_broker = Some(broker);
        self.pass(seconds(1));
    }

    pub(crate) fn open(&mut self, uri: &str, options: QueueOptions) -> Queue {
        let queue = self.client.open(self.now, uri, options).unwrap();
        assert_eq!(self.completion(), Ok(()));
        queue
    }

    pub(crate) fn completion(&mut self) -> Result<(), Error> {
        self.run();
        let Some(Event::Completed { result, .. }) = self.client.next_event() else { panic!("nothing completed") };
        result
    }

    pub(crate) fn events(&mut self) -> Vec<Event> {
        self.run();
        from_fn(|| self.client.next_event()).collect()
    }

    pub(crate) fn acks(&mut self) -> Vec<Ack> {
        self.run();
        from_fn(|| self.client.next_ack()).collect()
    }

    pub(crate) fn messages(&mut self) -> Vec<Message> {
        self.run();
        from_fn(|| self.client.next_message()).map(Result::unwrap).collect()
    }

    pub(crate) fn bodies(&mut self, wanted: EventType) -> Vec<&[u8]> {
        self.run();
        self.broker.events.iter().filter(|(event_type, _)| *event_type == wanted).map(|(_, body)| &body[..]).collect()
    }

    pub(crate) fn puts(&mut self) -> Vec<Put<'_>> {
        self.bodies(EventType::Put).into_iter().flat_map(PutIter::new).map(Result::unwrap).collect()
    }
}

pub(crate) fn session(prepare: impl FnOnce(&mut Session)) -> Session {
    let mut session = Session::default();
    prepare(&mut session);
    session
}
