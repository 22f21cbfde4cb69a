//! The connections that are attached to this partition, and the PUSHes on their way to each.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use slab::Slab;
use tickspool_wire::{Compression, EventWriter, MessageError, PushHeader, Stamp, Transcoder, Value, crc32c};

use crate::id::{ClientId, QueueId, Sequence, Ticket};
use crate::record::batch::Message;
use crate::request::{Output, Profile, Reply};

/// The bytes of PUSHes that one partition may have on their way to one connection, short of the socket.
pub const PUSH_CREDIT_BYTES: usize = 1 << 20;
/// From this size, a message's bytes are sent from where they lie. Below it, copying costs less than a longer write.
const SHARED_BYTES_MIN: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ClientKey(u32);

pub(super) struct Client {
    pub(super) id: ClientId,
    pub(super) profile: Profile,
    pub(super) handles: FxHashMap<u32, Handle>,
    /// CONFIRM bytes that the session has yet to hear of.
    pub(super) settled_bytes: usize,
    /// The broker that it is connected to is stopping.
    pub(super) is_quiet: bool,
    pushes: EventWriter,
    /// Sent to the session and not yet credited back.
    unpaid_bytes: usize,
    /// Queues that wait for credit: those that got nothing of the last, then those that got some. Serving them in
    /// that order keeps one long backlog from taking it all every time.
    starved: [Vec<QueueId>; 2],
}

/// A client's attachment to one queue.
pub(super) struct Handle {
    pub(super) queue: QueueId,
    pub(super) is_writer: bool,
    pub(super) readers: Vec<Seat>,
    is_starved: bool,
}

/// Where a reader sits in its queue.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub(super) sub_id: u32,
    /// Unused in a broadcast queue.
    pub(super) app: usize,
    pub(super) consumer: usize,
}

/// The way to a consumer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outlet {
    pub(super) client: ClientKey,
    pub(super) handle: u32,
}

/// One message on its way to one subscription.
pub(super) struct Parcel<'a> {
    pub(super) message: Message<'a>,
    /// The batch that `message` borrows from.
    pub(super) batch: &'a Bytes,
    pub(super) subscription: u32,
    pub(super) stamp: Stamp,
    pub(super) is_out_of_order: bool,
    pub(super) exposes_sequence: bool,
    /// If sequences are exposed, the nearest older message that the app has yet to confirm. By this a consumer tells
    /// a number that it will never get from one that is still to come.
    pub(super) previous: Option<Sequence>,
}

#[derive(Default)]
pub(super) struct Clients {
    clients: Slab<Client>,
    keys: FxHashMap<ClientId, ClientKey>,
    unflushed: Vec<ClientKey>,
    pub(super) transcoder: Transcoder,
}

impl Handle {
    pub(super) fn new(queue: QueueId) -> Self {
        Self { queue, is_writer: false, readers: Vec::new(), is_starved: false }
    }

    pub(super) fn seat(&self, sub_id: u32) -> Option<Seat> {
        self.readers.iter().find(|seat| seat.sub_id == sub_id).copied()
    }
}

impl Client {
    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        self.unpaid_bytes + self.pushes.len() < PUSH_CREDIT_BYTES && !self.is_quiet
    }

    /// Takes credit back, and yields the queues that were waiting for it.
    pub(super) fn repay(&mut self, bytes: usize) -> impl Iterator<Item = QueueId> + use<> {
        self.unpaid_bytes = self.unpaid_bytes.saturating_sub(bytes);
        let starved = if self.has_credit() { std::mem::take(&mut self.starved) } else { Default::default() };
        if starved.iter().any(|queues| !queues.is_empty()) {
            self.handles.values_mut().for_each(|handle| handle.is_starved = false);
        }
        starved.into_iter().flatten()
    }

    fn take_pushes(&mut self) -> Bytes {
        self.unpaid_bytes += self.pushes.len();
        self.pushes.take()
    }
}

impl Clients {
    pub(super) fn key_of(&self, id: ClientId) -> Option<ClientKey> {
        self.keys.get(&id).copied()
    }

    pub(super) fn under(&self, ticket: Ticket) -> Vec<ClientId> {
        self.keys.keys().copied().filter(|client| client.ticket == ticket).collect()
    }

    pub(super) fn admit(&mut self, id: ClientId, profile: Profile) -> ClientKey {
        *self.keys.entry(id).or_insert_with(|| {
            let (handles, pushes, starved) = Default::default();
            let client =
                Client { id, profile, handles, settled_bytes: 0, is_quiet: false, pushes, unpaid_bytes: 0, starved };
            ClientKey(self.clients.insert(client) as u32)
        })
    }

    pub(super) fn remove(&mut self, id: ClientId) -> Option<Client> {
        self.keys.remove(&id).map(|key| self.clients.remove(key.0 as usize))
    }

    /// If the outlet lacks credit, has its queue served again when some comes.
    pub(super) fn await_credit(&mut self, outlet: Outlet, was_served: bool) {
        let client = &mut self[outlet.client];
        if !client.has_credit()
            && let Some(handle) = client.handles.get_mut(&outlet.handle)
            && !std::mem::replace(&mut handle.is_starved, true)
        {
            client.starved[usize::from(was_served)].push(handle.queue);
        }
    }

    /// Writes a PUSH, in a form that the client can read.
    ///
    /// # Errors
    /// The message had to be expanded for that, and its data is corrupt. Nothing is written.
    #[inline]
    pub(super) fn push(
        &mut self,
        outlet: Outlet,
        parcel: &Parcel<'_>,
        outputs: &mut VecDeque<Output>,
    ) -> Result<(), MessageError> {
        let client = &mut self.clients[outlet.client.0 as usize];
        if client.pushes.is_empty() {
            self.unflushed.push(outlet.client);
        }
        let Message { guid, format, crc, data } = parcel.message;
        let features = &client.profile.features;
        let header = PushHeader {
            queue_id: outlet.handle,
            subscription_id: parcel.subscription,
            guid,
            format,
            out_of_order: parcel.is_out_of_order,
            stamp: features.sequence.then_some(parcel.stamp),
            crc: features.checksum.then_some(crc),
        };
        if parcel.exposes_sequence || !format.is_readable_by(features) {
            return push_rewritten(client, header, parcel, &mut self.transcoder);
        }
        if data.len() < SHARED_BYTES_MIN {
            push_copy(client, &header, data);
        } else {
            let padding = client.pushes.push_header(&header, data.len());
            client.unpaid_bytes += data.len() + padding.len();
            let reply = Reply::SharedPush {
                head: client.take_pushes(),
                data: parcel.batch.slice_ref(data),
                padding: Bytes::from_static(padding),
            };
            outputs.push_back(Output::Reply(client.id, reply));
        }
        Ok(())
    }

    /// Hands one client's PUSHes to its session, and returns them too.
    pub(super) fn flush_one(&mut self, key: ClientKey, outputs: &mut VecDeque<Output>) -> Bytes {
        let client = &mut self[key];
        let events = client.take_pushes();
        if !events.is_empty() {
            outputs.push_back(Output::Reply(client.id, Reply::Pushes(events.clone())));
        }
        events
    }

    /// Sends PUSHes that were written for another client, which must read them as this one does.
    pub(super) fn push_again(&mut self, key: ClientKey, events: Bytes, outputs: &mut VecDeque<Output>) {
        self.flush_one(key, outputs);
        let client = &mut self[key];
        client.unpaid_bytes += events.len();
        outputs.push_back(Output::Reply(client.id, Reply::Pushes(events)));
    }

    /// Hands each client's PUSHes to its session. None may stay behind, or a later reply could overtake them.
    pub(super) fn flush(&mut self, outputs: &mut VecDeque<Output>) {
        for key in self.unflushed.drain(..) {
            let client = &mut self.clients[key.0 as usize];
            if !client.pushes.is_empty() {
                outputs.push_back(Output::Reply(client.id, Reply::Pushes(client.take_pushes())));
            }
        }
    }

    /// Frees the buffers that a burst or a huge message left behind.
    pub(super) fn release_buffers(&mut self) {
        self.transcoder.release();
        self.clients.iter_mut().for_each(|(_, client)| client.pushes = EventWriter::new());
    }
}

#[inline]
fn push_copy(client: &mut Client, header: &PushHeader, data: &[u8]) {
    // The official SDKs drop the rest of an event at a payload that will not expand, and we do not look inside those.
    let stands_alone = header.format.compression != Compression::None && header.stamp.is_none();
    if stands_alone {
        client.pushes.end_event();
    }
    client.pushes.push(header, data);
    if stands_alone {
        client.pushes.end_event();
    }
}

#[inline(never)]
fn push_rewritten(
    client: &mut Client,
    header: PushHeader,
    parcel: &Parcel<'_>,
    transcoder: &mut Transcoder,
) -> Result<(), MessageError> {
    let (Message { format, crc, data, .. }, features) = (parcel.message, client.profile.features);
    // The new CRC vouches for the data from here on, so the producer's must hold up to here.
    let actual = header.crc.map_or(crc, |_| crc32c(data));
    if actual != crc {
        return Err(MessageError::Crc { stated: crc, actual });
    }
    let rewritten = |format, data: &[u8]| PushHeader { format, crc: header.crc.map(|_| crc32c(data)), ..header };
    if parcel.exposes_sequence {
        let exposed = [
            ("tickspool.epoch", Value::Int64(parcel.stamp.epoch as i64)),
            ("tickspool.sequence", Value::Int64(parcel.stamp.sequence as i64)),
            ("tickspool.arrival", Value::Int64(parcel.stamp.arrival_ns as i64)),
            ("tickspool.previous", Value::Int64(parcel.previous.map_or(0, |previous| previous.0 as i64))),
        ];
        // A message with no room for four more properties is better delivered without them than not at all.
        if let Ok((format, data)) = transcoder.rewrite(format, data, &features, &exposed) {
            push_copy(client, &rewritten(format, data), data);
            return Ok(());
        }
    }
    let (format, data) = transcoder.rewrite(format, data, &features, &[])?;
    push_copy(client, &rewritten(format, data), data);
    Ok(())
}

impl Index<ClientKey> for Clients {
    type Output = Client;

    fn index(&self, key: ClientKey) -> &Client {
        &self.clients[key.0 as usize]
    }
}

impl IndexMut<ClientKey> for Clients {
    fn index_mut(&mut self, key: ClientKey) -> &mut Client {
        &mut self.clients[key.0 as usize]
    }
}
