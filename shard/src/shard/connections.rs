//! A shard's client connections: which of them to read and write in this turn, and their timers.

use std::collections::VecDeque;
use std::io;

use rustc_hash::FxHashMap;
use tickspool_core::ShardId;

use super::partial_events::{self, PartialEventBudget};
use crate::connection::Connection;
use crate::network::Network;
use crate::session::{Context, Session};

/// A session that has nothing to answer shows that the broker is alive within two of these.
const SIGN_OF_LIFE_NANOS: u64 = 50_000_000;

/// A connection's number is also its socket's token.
pub(super) struct Connections<Socket> {
    entries: FxHashMap<u64, Entry<Socket>>,
    last_token: u64,
    lists: Lists,
    heartbeat_due: u64,
    partial_events: PartialEventBudget,
}

/// The numbers of the connections that have something due.
#[derive(Default)]
struct Lists {
    to_read: VecDeque<u64>,
    /// Those with PUSHes are in front, since a delivery matters more than its ACK.
    to_write: VecDeque<u64>,
    /// Those that get a sign of life at `signs_due`, unless they are sent something else first.
    to_reassure: Vec<u64>,
    signs_due: Option<u64>,
}

struct Entry<Socket> {
    connection: Connection<Socket>,
    is_listed_to_read: bool,
    is_listed_to_write: bool,
    is_listed_to_reassure: bool,
    /// Whether it has been sent anything since it was listed to be reassured.
    has_written: bool,
}

impl<Socket> Connections<Socket> {
    pub(super) fn new(now: u64) -> Self {
        let (entries, lists, partial_events) = Default::default();
        Self { entries, last_token: 0, lists, heartbeat_due: now, partial_events }
    }

    pub(super) fn sessions(&self) -> impl ExactSizeIterator<Item = (u64, &Session)> {
        self.entries.iter().map(|(&number, entry)| (number, &entry.connection.session))
    }

    /// Has a client's or a peer's socket watched, and returns its token.
    pub(super) fn watch(
        &mut self,
        network: &mut impl Network<Socket = Socket>,
        socket: &mut Socket,
    ) -> io::Result<u64> {
        self.last_token += 1;
        network.watch(socket, self.last_token).map(|()| self.last_token)
    }

    pub(super) fn insert(&mut self, number: u64, connection: Connection<Socket>, now: u64) {
        let (is_listed_to_read, is_listed_to_write, is_listed_to_reassure, has_written) = Default::default();
        let mut entry = Entry { connection, is_listed_to_read, is_listed_to_write, is_listed_to_reassure, has_written };
        self.lists.add_to_reassure(number, &mut entry, false, now);
        self.lists.add(number, &mut entry);
        self.entries.insert(number, entry);
    }

    /// Closes every socket, without a word to the clients or their partitions.
    pub(super) fn close_all(&mut self, network: &mut impl Network<Socket = Socket>) {
        self.entries.drain().for_each(|(_, entry)| network.unwatch(&entry.connection.socket));
    }

    /// Lets `work` act on a connection, and then lists it for whatever it can do. Returns false if there is none.
    pub(super) fn with(&mut self, number: u64, work: impl FnOnce(&mut Connection<Socket>)) -> bool {
        let Some(entry) = self.entries.get_mut(&number) else { return false };
        work(&mut entry.connection);
        self.lists.add(number, entry);
        true
    }

    pub(super) fn with_each(&mut self, mut work: impl FnMut(&mut Connection<Socket>)) {
        for number in Vec::from_iter(self.entries.keys().copied()) {
            self.with(number, &mut work);
        }
    }

    pub(super) fn readable_count(&self) -> usize {
        self.lists.to_read.len()
    }

    /// Reads the connection that has waited longest, and returns how many bytes were read or expanded.
    pub(super) fn read_next(&mut self, network: &mut impl Network<Socket = Socket>, context: &mut Context) -> usize {
        let Some(number) = self.lists.to_read.pop_front() else { return 0 };
        let Some(entry) = self.entries.get_mut(&number) else { return 0 };
        entry.is_listed_to_read = false;
        let bytes = entry.connection.read(network, context);
        self.partial_events.note(number, entry.connection.session.partial_event_bytes(), context.now);
        self.lists.add_to_reassure(number, entry, bytes > 0, context.now);
        self.lists.add(number, entry);
        while let Some(slowest) = self.partial_events.take_excess() {
            self.with(slowest, |connection| connection.session.turn_away(&partial_events::refusal(), context));
        }
        bytes
    }

    /// Writes the connections that have output, closes those that are over, and hands those that move to `send_away`.
    pub(super) fn write_all(
        &mut self,
        network: &mut impl Network<Socket = Socket>,
        context: &mut Context,
        mut send_away: impl FnMut(ShardId, Connection<Socket>),
    ) {
        let mut numbers = std::mem::take(&mut self.lists.to_write);
        for number in numbers.drain(..) {
            let Some(entry) = self.entries.get_mut(&number) else { continue };
            entry.has_written |= entry.connection.write(network, context);
            entry.is_listed_to_write = false;
            let (is_over, moving_to) = (entry.connection.session.is_over(), entry.connection.session.moving_to());
            if !is_over && moving_to.is_none() {
                self.lists.add(number, entry);
                continue;
            }
            self.partial_events.note(number, 0, 0);
            network.unwatch(&entry.connection.socket);
            if let Some((entry, shard)) = self.entries.remove(&number).zip(moving_to.filter(|_| !is_over)) {
                send_away(shard, entry.connection);
            }
        }
        if self.lists.to_write.is_empty() {
            self.lists.to_write = numbers;
        }
    }

    /// Asks silent clients for a heartbeat, and shows waiting ones that the broker is alive, as far as either is due.
    pub(super) fn run_timers(&mut self, network: &impl Network<Socket = Socket>, context: &mut Context) {
        if context.now >= self.heartbeat_due {
            self.heartbeat_due = context.now + context.config.heartbeat_interval.as_nanos() as u64;
            self.with_each(|Connection { socket, session, .. }| {
                session.check_heartbeat(|silence| network.is_unreachable(socket, silence), context);
            });
        }
        if self.lists.signs_due.take_if(|due| *due <= context.now).is_some() {
            for number in std::mem::take(&mut self.lists.to_reassure) {
                let Some(entry) = self.entries.get_mut(&number) else { continue };
                entry.is_listed_to_reassure = false;
                if !entry.has_written {
                    entry.connection.session.give_sign_of_life();
                }
                self.lists.add_to_reassure(number, entry, false, context.now);
                self.lists.add(number, entry);
            }
            // Among many busy connections, one can wait for its turn to be read for longer than its client would.
            for number in Vec::from(self.lists.to_read.clone()) {
                let Some(entry) = self.entries.get_mut(&number) else { continue };
                self.lists.add_to_reassure(number, entry, true, context.now);
            }
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.lists.to_read.is_empty() || !self.lists.to_write.is_empty()
    }

    pub(super) fn next_timer(&self) -> u64 {
        self.lists.signs_due.map_or(self.heartbeat_due, |due| due.min(self.heartbeat_due))
    }
}

impl Lists {
    /// Lists a connection for whatever it can do now.
    #[inline]
    fn add<Socket>(&mut self, number: u64, entry: &mut Entry<Socket>) {
        let Entry { connection, is_listed_to_read, is_listed_to_write, .. } = entry;
        if !*is_listed_to_read && connection.can_read() {
            *is_listed_to_read = true;
            self.to_read.push_back(number);
        }
        let session = &connection.session;
        if !*is_listed_to_write && (connection.can_write() || session.is_over() || session.moving_to().is_some()) {
            *is_listed_to_write = true;
            if session.has_pushes() { self.to_write.push_front(number) } else { self.to_write.push_back(number) }
        }
    }

    #[inline]
    fn add_to_reassure<Socket>(&mut self, number: u64, entry: &mut Entry<Socket>, has_read: bool, now: u64) {
        if !entry.is_listed_to_reassure && entry.connection.session.needs_sign_of_life(has_read) {
            (entry.is_listed_to_reassure, entry.has_written) = (true, false);
            self.to_reassure.push(number);
            self.signs_due.get_or_insert(now + SIGN_OF_LIFE_NANOS);
        }
    }
}
