//! The table of a client's queues, and the numbers that name them on the wire.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::queue_state::QueueState;
use crate::{Error, Queue, QueueOptions, Uri};

/// Where a PUSH goes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Route {
    pub(super) queue: Queue,
    pub(super) subscription: u16,
}

/// The handles that share a canonical URI, and so a queue id: a writer, a reader, or several apps.
#[derive(Debug)]
struct SharedId {
    queue_id: u32,
    handles: Vec<Queue>,
}

#[derive(Debug, Default)]
pub(super) struct Queues {
    states: Slab<QueueState>,
    shared_ids: BTreeMap<String, SharedId>,
    /// By queue id and subscription id.
    routes: FxHashMap<(u32, u32), Route>,
    subscription_ids: FxHashMap<Queue, Vec<u32>>,
    /// By queue id and sub id, which is how a mark names its reader.
    readers: FxHashMap<(u32, u32), Queue>,
    last_route: Option<((u32, u32), Route)>,
    next_serial: u32,
    next_queue_id: u32,
}

impl Queues {
    #[inline]
    pub(super) fn get(&self, queue: Queue) -> Option<&QueueState> {
        self.states.get(queue.index()).filter(|state| state.handle == queue)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, queue: Queue) -> Option<&mut QueueState> {
        self.states.get_mut(queue.index()).filter(|state| state.handle == queue)
    }

    pub(super) fn reader_mut(&mut self, queue_id: u32, sub_id: u32) -> Option<&mut QueueState> {
        self.get_mut(*self.readers.get(&(queue_id, sub_id))?)
    }

    #[cfg(feature = "tokio")]
    pub(super) fn writer_of(&self, uri: &Uri) -> Option<&QueueState> {
        let mut states = self.shared_ids.get(uri.canonical())?.handles.iter().map(|it| &self.states[it.index()]);
        states.find(|state| state.uri == *uri && state.options.write)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &QueueState> {
        self.states.iter().map(|(_, state)| state)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut QueueState> {
        self.states.iter_mut().map(|(_, state)| state)
    }

    pub(super) fn handles(&self) -> Vec<Queue> {
        self.iter().map(|state| state.handle).collect()
    }

    pub(super) fn insert(&mut self, uri: Uri, options: QueueOptions) -> Result<Queue, Error> {
        let QueueOptions { read, write, .. } = options;
        let shared = self.shared_ids.entry(uri.canonical().into()).or_insert_with(|| {
            let queue_id = self.next_queue_id;
            self.next_queue_id = queue_id.wrapping_add(1);
            SharedId { queue_id, handles: Vec::new() }
        });
        let others = shared.handles.iter().map(|handle| &self.states[handle.index()]);
        if others.clone().any(|other| other.uri == uri && (other.options.read && read || other.options.write && write))
        {
            return Err(Error::AlreadyOpen(uri));
        }
        // BlazingMQ sizes an array by the sub id, so an app takes the lowest that is free.
        let is_free = |id: &u32| others.clone().all(|other| other.sub_id != *id);
        let sub_id = uri.app_id().and_then(|_| (1..u32::MAX).find(is_free)).unwrap_or(0);
        let entry = self.states.vacant_entry();
        let handle = Queue { slot: entry.key() as u32, serial: self.next_serial };
        self.next_serial = self.next_serial.wrapping_add(1);
        shared.handles.push(handle);
        self.readers.extend(read.then_some(((shared.queue_id, sub_id), handle)));
        entry.insert(QueueState::new(handle, uri, options, shared.queue_id, sub_id));
        Ok(handle)
    }

    /// Gives up a handle's share of its queue id, and tells whether it was the last. That id is then never used again.
    pub(super) fn release(&mut self, queue: Queue) -> bool {
        let state = &self.states[queue.index()];
        if self.readers.get(&(state.queue_id, state.sub_id)) == Some(&queue) {
            self.readers.remove(&(state.queue_id, state.sub_id));
        }
        let canonical = state.uri.canonical();
        let Some(shared) = self.shared_ids.get_mut(canonical) else { return true };
        shared.handles.retain(|&handle| handle != queue);
        shared.handles.is_empty() && self.shared_ids.remove(canonical).is_some()
    }

    pub(super) fn remove(&mut self, queue: Queue) -> QueueState {
        self.release(queue);
        self.set_routes(queue, Vec::new());
        self.states.remove(queue.index())
    }

    /// Replaces the subscription ids that lead to a queue.
    pub(super) fn set_routes(&mut self, queue: Queue, subscription_ids: Vec<u32>) {
        let queue_id = self.states[queue.index()].queue_id;
        for id in self.subscription_ids.remove(&queue).unwrap_or_default() {
            self.routes.remove(&(queue_id, id));
        }
        for (&id, subscription) in subscription_ids.iter().zip(0..=u16::MAX) {
            self.routes.insert((queue_id, id), Route { queue, subscription });
        }
        self.subscription_ids.extend((!subscription_ids.is_empty()).then_some((queue, subscription_ids)));
        self.last_route = None;
    }

    /// Messages come in runs, so most lookups are one comparison.
    #[inline]
    pub(super) fn route(&mut self, queue_id: u32, subscription_id: u32) -> Option<Route> {
        let key = (queue_id, subscription_id);
        if self.last_route.is_none_or(|(last, _)| last != key) {
            self.last_route = Some((key, *self.routes.get(&key)?));
        }
        self.last_route.map(|(_, route)| route)
    }
}
