//! The clients that are attached to this partition: the queues that each has open, and its credit for PUSHes.

use std::collections::VecDeque;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use slab::Slab;
use tickspool_wire::{Mark, MessageError, Transcoder};

use super::push_writer::{Push, PushWriter, Written};
use crate::id::{ClientId, Generation, QueueId};
use crate::request::{Output, Profile, ReaderPosition, Reply, Roles};

/// The bytes of PUSHes that one partition may have on their way to one connection, short of the socket.
pub const PUSH_CREDIT_BYTES: usize = 1 << 20;
/// A session is told of settled confirms in amounts of this size, so that each does not cost a reply.
const SETTLED_REPORT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Clients {
    clients: Slab<Client>,
    keys: FxHashMap<ClientId, usize>,
    /// The clients that may have PUSHes which their sessions have not been sent.
    unflushed: Vec<usize>,
    transcoder: Transcoder,
}

struct Client {
    id: ClientId,
    profile: Profile,
    handles: FxHashMap<u32, Attachment>,
    /// The bytes of CONFIRMs that have been acted on since its session was last told.
    settled_bytes: usize,
    /// The broker that it is connected to is stopping.
    is_quiesced: bool,
    pushes: PushWriter,
    /// Where `pushes` bring its readers of feeds, if a relay has to know.
    positions: Vec<ReaderPosition>,
    /// The bytes that were sent to the session and not yet credited back.
    unpaid_bytes: usize,
    /// Queues that wait for credit: those that got nothing of the last, then those that got some. Serving them in
    /// that order keeps one long backlog from taking it all every time.
    starved: [Vec<QueueId>; 2],
}

/// The roles that one handle has in its queue.
pub(super) struct Attachment {
    pub(super) queue: QueueId,
    pub(super) is_writer: bool,
    pub(super) readers: Vec<ReaderKey>,
    is_starved: bool,
}

/// Finds a reader's consumer in its queue.
#[derive(Clone, Copy)]
pub(super) struct ReaderKey {
    pub(super) sub_id: u32,
    pub(super) app: usize,
    pub(super) consumer: usize,
}

impl ReaderKey {
    /// The `app` of a reader that is one of the feed's.
    pub(super) const FEED: usize = usize::MAX;
}

/// Where a consumer's PUSHes go.
#[derive(Clone, Copy, Debug)]
pub(super) struct PushTarget {
    client: u32,
    pub(super) handle: u32,
}

impl Client {
    #[inline]
    fn has_credit(&self) -> bool {
        self.unpaid_bytes + self.pushes.len() < PUSH_CREDIT_BYTES && !self.is_quiesced
    }

    fn send(&mut self, events: Bytes, outputs: &mut VecDeque<Output>) {
        if self.send_positions(outputs) || !events.is_empty() {
            self.unpaid_bytes += events.len();
            outputs.push_back(Output::Reply(self.id, Reply::Pushes(events)));
        }
    }

    /// Returns whether there were any, in which case PUSHes must follow, if only none.
    fn send_positions(&mut self, outputs: &mut VecDeque<Output>) -> bool {
        let has_positions = !self.positions.is_empty();
        if has_positions {
            outputs.push_back(Output::Reply(self.id, Reply::Positions(std::mem::take(&mut self.positions))));
        }
        has_positions
    }
}

impl Clients {
    pub(super) fn under(&self, generation: Generation) -> Vec<ClientId> {
        self.keys.keys().copied().filter(|client| client.generation == generation).collect()
    }

    /// Records the roles of an open. `attach` adds them to the queue, and returns the new reader if there is one.
    pub(super) fn add_roles(
        &mut self,
        id: ClientId,
        profile: Profile,
        handle: u32,
        queue: QueueId,
        roles: &Roles,
        attach: impl FnOnce(PushTarget) -> Option<ReaderKey>,
    ) {
        let key = *self.keys.entry(id).or_insert_with(|| {
            let (pushes, (handles, starved)) = (PushWriter::new(profile.features), Default::default());
            self.clients.insert(Client {
                id,
                profile,
                handles,
                settled_bytes: 0,
                is_quiesced: false,
                pushes,
                positions: Vec::new(),
                unpaid_bytes: 0,
                starved,
            })
        });
        let new = || Attachment { queue, is_writer: false, readers: Vec::new(), is_starved: false };
        let attachment = self.clients[key].handles.entry(handle).or_insert_with(new);
        attachment.is_writer |= roles.writer;
        attachment.readers.extend(attach(PushTarget { client: key as u32, handle }));
    }

    /// Returns those of `roles` that the handle had.
    pub(super) fn remove_roles(&mut self, id: ClientId, handle: u32, roles: &Roles) -> Option<Attachment> {
        let handles = &mut self.get_mut(id)?.handles;
        let (left, sub_id) = (handles.get_mut(&handle)?, roles.reader.as_ref().map(|reader| reader.sub_id));
        let is_writer = roles.writer && std::mem::take(&mut left.is_writer);
        let readers = left.readers.extract_if(.., |reader| Some(reader.sub_id) == sub_id).collect();
        let removed = Attachment { is_writer, readers, ..*left };
        if !left.is_writer && left.readers.is_empty() {
            handles.remove(&handle);
        }
        Some(removed)
    }

    pub(super) fn remove(&mut self, id: ClientId) -> impl Iterator<Item = Attachment> + use<> {
        self.keys.remove(&id).map(|key| self.clients.remove(key).handles.into_values()).into_iter().flatten()
    }

    /// Stops all PUSHes to a client, and yields what it has open.
    pub(super) fn quiesce(&mut self, id: ClientId) -> impl Iterator<Item = &Attachment> {
        self.get_mut(id).into_iter().flat_map(|client| {
            client.is_quiesced = true;
            client.handles.values()
        })
    }

    /// The queue that a handle may post to.
    pub(super) fn writer(&self, id: ClientId, handle: u32) -> Option<(QueueId, &Profile)> {
        let client = self.get(id)?;
        Some((client.handles.get(&handle).filter(|attachment| attachment.is_writer)?.queue, &client.profile))
    }

    pub(super) fn reader(&self, id: ClientId, handle: u32, sub_id: u32) -> Option<(QueueId, ReaderKey)> {
        let attachment = self.get(id)?.handles.get(&handle)?;
        Some((attachment.queue, *attachment.readers.iter().find(|reader| reader.sub_id == sub_id)?))
    }

    pub(super) fn takes_receipts(&self, id: ClientId) -> bool {
        self.get(id).is_some_and(|client| client.profile.features.receipt)
    }

    pub(super) fn id_of(&self, target: PushTarget) -> ClientId {
        self.clients[target.client as usize].id
    }

    pub(super) fn profile(&self, target: PushTarget) -> &Profile {
        &self.clients[target.client as usize].profile
    }

    /// Counts a CONFIRM or REJECT event, and returns how many bytes to report to the session now. A relay keeps each
    /// event until it is told, and with it the whole buffer that the event was read into, so it is told at once.
    pub(super) fn count_settled(&mut self, id: ClientId, bytes: usize, has_relay: bool) -> Option<usize> {
        let Some(client) = self.get_mut(id) else { return Some(bytes) };
        client.settled_bytes += bytes;
        (client.settled_bytes >= SETTLED_REPORT_BYTES || has_relay).then(|| std::mem::take(&mut client.settled_bytes))
    }

    #[inline]
    pub(super) fn has_credit(&self, target: PushTarget) -> bool {
        self.clients[target.client as usize].has_credit()
    }

    /// If the target lacks credit, has its queue served again when some comes.
    pub(super) fn await_credit(&mut self, target: PushTarget, was_served: bool) {
        let client = &mut self.clients[target.client as usize];
        if !client.has_credit()
            && let Some(attachment) = client.handles.get_mut(&target.handle)
            && !std::mem::replace(&mut attachment.is_starved, true)
        {
            client.starved[usize::from(was_served)].push(attachment.queue);
        }
    }

    /// Takes credit back, and yields the queues that were waiting for it.
    pub(super) fn repay(&mut self, id: ClientId, bytes: usize) -> impl Iterator<Item = QueueId> + use<> {
        let mut starved = <[Vec<QueueId>; 2]>::default();
        if let Some(client) = self.get_mut(id) {
            client.unpaid_bytes = client.unpaid_bytes.saturating_sub(bytes);
            if client.has_credit() && client.starved.iter().any(|queues| !queues.is_empty()) {
                client.handles.values_mut().for_each(|attachment| attachment.is_starved = false);
                starved = std::mem::take(&mut client.starved);
            }
        }
        starved.into_iter().flatten()
    }

    /// # Errors
    /// The message cannot be put in a form that the client reads.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        target: PushTarget,
        push: &Push<'_>,
        outputs: &mut VecDeque<Output>,
    ) -> Result<(), MessageError> {
        self.note_unflushed(target);
        let client = &mut self.clients[target.client as usize];
        if let Written::HeaderOnly(padding) = client.pushes.write(target.handle, push, &mut self.transcoder)? {
            let (head, data) =
                (client.pushes.take(), push.batch.expect("only then is it shared").slice_ref(push.message.data));
            client.send_positions(outputs);
            client.unpaid_bytes += head.len() + data.len() + padding.len();
            outputs.push_back(Output::Reply(client.id, Reply::SharedPush { head, data, padding: padding.into() }));
        }
        Ok(())
    }

    pub(super) fn mark(&mut self, target: PushTarget, mark: &Mark) {
        self.note_unflushed(target);
        self.clients[target.client as usize].pushes.mark(mark);
    }

    /// Has the client's relay told of a reader's position, together with what is written for the client next.
    #[inline]
    pub(super) fn note_position(&mut self, target: PushTarget, position: ReaderPosition) {
        self.note_unflushed(target);
        let positions = &mut self.clients[target.client as usize].positions;
        positions.pop_if(|last| (last.handle, last.sub_id) == (position.handle, position.sub_id));
        positions.push(position);
    }

    /// Hands one client's PUSHes to its session, and returns them too.
    pub(super) fn flush_one(&mut self, target: PushTarget, outputs: &mut VecDeque<Output>) -> Bytes {
        let client = &mut self.clients[target.client as usize];
        let events = client.pushes.take();
        client.send(events.clone(), outputs);
        events
    }

    /// Sends PUSHes that were written for another client, which must read them as this one does. Its own must have
    /// been flushed.
    pub(super) fn push_again(&mut self, target: PushTarget, events: Bytes, outputs: &mut VecDeque<Output>) {
        self.clients[target.client as usize].send(events, outputs);
    }

    /// Hands each client's PUSHes to its session. None may stay behind, or a later reply could overtake them.
    pub(super) fn flush(&mut self, outputs: &mut VecDeque<Output>) {
        for key in self.unflushed.drain(..) {
            let client = &mut self.clients[key];
            let events = client.pushes.take();
            client.send(events, outputs);
        }
    }

    /// Frees the buffers that a burst or a huge message left behind.
    pub(super) fn release_buffers(&mut self) {
        self.transcoder.release();
        self.clients.iter_mut().for_each(|(_, client)| client.pushes = PushWriter::new(client.profile.features));
    }

    #[inline(always)]
    fn note_unflushed(&mut self, target: PushTarget) {
        let client = &self.clients[target.client as usize];
        if client.pushes.len() == 0 && client.positions.is_empty() {
            self.unflushed.push(target.client as usize);
        }
    }

    fn get(&self, id: ClientId) -> Option<&Client> {
        Some(&self.clients[*self.keys.get(&id)?])
    }

    fn get_mut(&mut self, id: ClientId) -> Option<&mut Client> {
        Some(&mut self.clients[*self.keys.get(&id)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_goes_first_to_the_queue_that_got_none_of_the_last() {
        let (mut clients, client, mut targets) = (Clients::default(), ClientId::default(), Vec::new());
        for handle in [1, 2] {
            clients.add_roles(
                client,
                Profile::default(),
                handle,
                QueueId(handle.into()),
                &Roles::default(),
                |target| {
                    targets.push(target);
                    None
                },
            );
        }
        clients.push_again(targets[0], vec![0; PUSH_CREDIT_BYTES + 1].into(), &mut VecDeque::new());
        clients.await_credit(targets[0], true);
        clients.await_credit(targets[1], false);
        assert_eq!(clients.repay(client, 1).count(), 0);
        assert_eq!(Vec::from_iter(clients.repay(client, 1)), [QueueId(2), QueueId(1)]);
    }
}
