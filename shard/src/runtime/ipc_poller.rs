//! Watches a shard's shared-memory clients, and reports their readiness on edges as epoll does for sockets.
//!
//! Those that were lately active are polled, which takes no system call on either side. The others have been asked to
//! send a wake-up, and cost nothing until they do.

use std::cmp::Reverse;
use std::sync::Arc;

use slab::Slab;
use tickspool_transport::ipc::IpcStream;

use super::socket::Readiness;

/// The clients that were active last stay polled however long they are idle, so a slow feed is as prompt as a busy one.
const ALWAYS_POLLED: usize = 8;
/// Any other is polled for this long after it was last active.
const IDLE_NANOS: u64 = 5_000_000;

#[derive(Default)]
pub(super) struct IpcPoller {
    clients: Slab<Client>,
    /// Slots of `clients`.
    polled: Vec<usize>,
    review_due: u64,
}

struct Client {
    stream: Arc<IpcStream>,
    token: u64,
    /// A read has found its ring empty, and the shard has not been told of input since.
    awaits_input: bool,
    awaits_room: bool,
    is_polled: bool,
    /// Its socket holds wake-ups. They are taken when it stops being polled, which is on no message's path.
    has_wakeups: bool,
    last_active: u64,
}

impl IpcPoller {
    /// Returns the client's slot. Nothing is reported of it until it is awaited.
    pub(super) fn insert(&mut self, stream: Arc<IpcStream>, token: u64) -> usize {
        let (awaits_input, awaits_room, is_polled, has_wakeups, last_active) = Default::default();
        self.clients.insert(Client { stream, token, awaits_input, awaits_room, is_polled, has_wakeups, last_active })
    }

    pub(super) fn remove(&mut self, slot: usize) {
        if self.clients.remove(slot).is_polled {
            self.polled.retain(|&other| other != slot);
        }
    }

    pub(super) fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    #[inline]
    pub(super) fn await_input(&mut self, slot: usize) {
        self.start_polling(slot).awaits_input = true;
    }

    pub(super) fn await_room(&mut self, slot: usize) {
        self.start_polling(slot).awaits_room = true;
    }

    /// The client's socket has an event. Returns the news of a hang-up.
    pub(super) fn woken(&mut self, slot: usize, has_hung_up: bool) -> Option<Readiness> {
        let client = self.start_polling(slot);
        client.has_wakeups = true;
        has_hung_up.then(|| {
            client.stream.note_hang_up();
            Readiness { token: client.token, is_readable: true, is_writable: true, has_hung_up }
        })
    }

    /// Adds each polled client that has what was awaited to `changes`.
    #[inline]
    pub(super) fn poll(&mut self, now: u64, changes: &mut Vec<Readiness>) {
        for &slot in &self.polled {
            let client = &mut self.clients[slot];
            let is_readable = client.awaits_input && client.stream.has_input();
            let is_writable = client.awaits_room && client.stream.has_room();
            if is_readable || is_writable {
                client.awaits_input &= !is_readable;
                client.awaits_room &= !is_writable;
                client.last_active = now;
                changes.push(Readiness { token: client.token, is_readable, is_writable, has_hung_up: false });
            }
        }
    }

    /// Stops polling the clients that have been idle for long enough.
    pub(super) fn review(&mut self, now: u64) {
        if self.polled.len() > ALWAYS_POLLED && now >= self.review_due {
            self.review_due = now + IDLE_NANOS / 2;
            self.polled.sort_unstable_by_key(|&slot| Reverse(self.clients[slot].last_active));
            let active = self.polled.partition_point(|&slot| self.clients[slot].last_active + IDLE_NANOS > now);
            self.stop_polling_from(active.max(ALWAYS_POLLED));
        }
    }

    /// Asks every client for a wake-up. Returns false if one has what was awaited already.
    pub(super) fn may_sleep(&mut self) -> bool {
        self.stop_polling_from(0);
        self.polled.is_empty()
    }

    #[inline]
    fn start_polling(&mut self, slot: usize) -> &mut Client {
        let client = &mut self.clients[slot];
        if !std::mem::replace(&mut client.is_polled, true) {
            self.polled.push(slot);
        }
        client
    }

    fn stop_polling_from(&mut self, first: usize) {
        let now_asleep = |&mut slot: &mut usize| {
            let Client { stream, awaits_input, awaits_room, is_polled, has_wakeups, .. } = &mut self.clients[slot];
            if std::mem::take(has_wakeups) {
                stream.take_wakeups();
            }
            *is_polled = (*awaits_input && stream.ask_for_input()) || (*awaits_room && stream.ask_for_room());
            !*is_polled
        };
        self.polled.extract_if(first.., now_asleep).for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use std::io::IoSlice;

    use rustix::event::{PollFd, PollFlags, Timespec};

    use super::*;

    #[test]
    fn idle_clients_beyond_the_most_recent_are_not_polled_and_send_a_wakeup() {
        let (mut poller, mut changes) = (IpcPoller::default(), Vec::new());
        let pairs = Vec::from_iter((0..20).map(|_| IpcStream::pair().unwrap()).map(|(it, ours)| (it, Arc::new(ours))));
        for (token, (client, ours)) in (0..).zip(&pairs) {
            let slot = poller.insert(Arc::clone(ours), token);
            poller.await_input(slot);
            client.write(&[IoSlice::new(b"!")]).unwrap();
            poller.poll(token, &mut changes);
            ours.read(&mut Default::default(), 1).unwrap();
            poller.await_input(slot);
        }
        assert!(changes.drain(..).map(|change| change.token).eq(0..20));

        poller.review(2 * IDLE_NANOS);
        pairs.iter().for_each(|(client, _)| assert_eq!(client.write(&[IoSlice::new(b"!")]).unwrap(), 1));
        poller.poll(2 * IDLE_NANOS, &mut changes);
        assert!(changes.iter().map(|change| change.token).eq((12..20).rev()));
        let mut sockets = Vec::from_iter(pairs.iter().map(|(_, ours)| PollFd::new(ours, PollFlags::IN)));
        rustix::event::poll(&mut sockets, Some(&Timespec::default())).unwrap();
        assert!(sockets.iter().enumerate().all(|(index, socket)| socket.revents().is_empty() == (index >= 12)));
    }
}
