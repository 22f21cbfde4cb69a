//! The table of a client's queues, and the numbers that name them on the wire.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;
use tickspool_wire::control::DurabilityLevel;

use crate::stats::Meter;
use crate::{Error, Position, Progress, Queue, QueueOptions, Subscription, Uri};

/// What the application has asked of a queue, and not yet heard back about.
#[derive(Debug)]
pub(super) enum Goal {
    Open,
    Configure(Vec<Subscription>),
    Close,
}

#[derive(Debug)]
pub(super) struct QueueState {
    pub(super) handle: Queue,
    pub(super) uri: Uri,
    pub(super) read: bool,
    pub(super) write: bool,
    pub(super) exclusive: bool,
    pub(super) keep: bool,
    pub(super) resumable: bool,
    /// What the next resumable post follows on from, once the broker has said.
    pub(super) progress: Option<Progress>,
    pub(super) queue_id: u32,
    pub(super) sub_id: u32,
    pub(super) subscriptions: Vec<Subscription>,
    pub(super) goal: Option<Goal>,
    /// Set while a queue that the broker opened, but would not configure, is closed again.
    pub(super) failure: Option<Error>,

    /// Whether it is open on the present connection.
    pub(super) attached: bool,
    /// How many connections it has been opened on.
    pub(super) attachments: u32,
    /// Whether the present connection has `subscriptions` in force.
    pub(super) configured: bool,
    /// The ids of the subscriptions in force.
    subscription_ids: Vec<u32>,
    /// Whether a request about it awaits its response.
    pub(super) asking: bool,
    /// Whether a connection that this client has lost may still have the queue open at the broker.
    pub(super) has_predecessor: bool,

    pub(super) broadcast: bool,
    pub(super) deduplication_time: Duration,
    /// Only a broker with receipts says.
    pub(super) durability: Option<DurabilityLevel>,
    pub(super) unacked: usize,
    pub(super) gap: Gap,
    pub(super) meter: Meter,
}

/// What a broadcast listener has missed.
#[derive(Debug, Default)]
pub(super) struct Gap {
    /// Lost since the last message that was kept.
    pub(super) lost: u64,
    pub(super) last: Position,
    /// The broker counts losses within one connection only.
    pub(super) spans_connections: bool,
}

impl QueueState {
    #[inline]
    pub(super) fn is_closing(&self) -> bool {
        matches!(self.goal, Some(Goal::Close)) || self.failure.is_some()
    }

    #[inline]
    pub(super) fn is_usable(&self) -> bool {
        matches!(self.goal, None | Some(Goal::Configure(_))) && self.failure.is_none()
    }
}

/// Where a PUSH goes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Route {
    pub(super) queue: Queue,
    pub(super) subscription: u16,
}

/// The handles that share a canonical URI, and so a queue id: a writer, a reader, or several apps.
#[derive(Debug)]
struct Family {
    queue_id: u32,
    members: Vec<Queue>,
}

#[derive(Debug, Default)]
pub(super) struct Queues {
    states: Slab<QueueState>,
    families: BTreeMap<String, Family>,
    /// By queue id and subscription id.
    routes: FxHashMap<(u32, u32), Route>,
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
        let QueueOptions { read, write, exclusive, keep, resumable, subscriptions } = options;
        let family = self.families.entry(uri.canonical().into()).or_insert_with(|| {
            let queue_id = self.next_queue_id;
            self.next_queue_id = queue_id.wrapping_add(1);
            Family { queue_id, members: Vec::new() }
        });
        let relatives = family.members.iter().map(|member| &self.states[member.index()]);
        if relatives.clone().any(|other| other.uri == uri && (other.read && read || other.write && write)) {
            return Err(Error::AlreadyOpen(uri));
        }
        // BlazingMQ sizes an array by the sub id, so an app takes the lowest that is free.
        let is_free = |id: &u32| relatives.clone().all(|other| other.sub_id != *id);
        let sub_id = uri.app_id().and_then(|_| (1..u32::MAX).find(is_free)).unwrap_or(0);
        let entry = self.states.vacant_entry();
        let handle = Queue { slot: entry.key() as u32, serial: self.next_serial };
        self.next_serial = self.next_serial.wrapping_add(1);
        family.members.push(handle);
        entry.insert(QueueState {
            handle,
            read,
            write,
            exclusive,
            keep,
            resumable,
            progress: None,
            queue_id: family.queue_id,
            sub_id,
            uri,
            subscriptions,
            goal: None,
            failure: None,
            attached: false,
            attachments: 0,
            configured: false,
            subscription_ids: Vec::new(),
            asking: false,
            has_predecessor: false,
            broadcast: false,
            deduplication_time: Duration::ZERO,
            durability: None,
            unacked: 0,
            gap: Gap::default(),
            meter: Meter::default(),
        });
        Ok(handle)
    }

    /// Takes a queue out of its family, and tells whether it was the last. The queue id is then never used again.
    pub(super) fn release(&mut self, queue: Queue) -> bool {
        let canonical = self.states[queue.index()].uri.canonical();
        let Some(family) = self.families.get_mut(canonical) else { return true };
        family.members.retain(|&member| member != queue);
        family.members.is_empty() && self.families.remove(canonical).is_some()
    }

    pub(super) fn remove(&mut self, queue: Queue) -> QueueState {
        self.release(queue);
        self.set_routes(queue, Vec::new());
        self.states.remove(queue.index())
    }

    /// Replaces the subscription ids that lead to a queue.
    pub(super) fn set_routes(&mut self, queue: Queue, subscription_ids: Vec<u32>) {
        let state = &mut self.states[queue.index()];
        for id in &state.subscription_ids {
            self.routes.remove(&(state.queue_id, *id));
        }
        for (&id, subscription) in subscription_ids.iter().zip(0..=u16::MAX) {
            self.routes.insert((state.queue_id, id), Route { queue, subscription });
        }
        state.subscription_ids = subscription_ids;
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
