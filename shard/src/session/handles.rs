//! Open, configure and close: from the client's request, by way of the catalog and a partition, to the answer.
//!
//! An answer joins the output at the point where the partition's reply came among its ACKs and PUSHes. SDKs rely on
//! that: they take the answer to a configure as the point where the old subscriptions end.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tickspool_core::{ClientRequest, Domain, Durability, Mode, PartitionId, Profile, Reply, Unresolved};
use tickspool_wire::admin::Rights;
use tickspool_wire::control::{
    Body, ConfigureQueueStreamResponse, ConfigureStreamResponse, DurabilityLevel, Empty, FeedOpened, OpenQueue,
    OpenQueueResponse, RoutingConfiguration, Status, StatusCategory,
};
use tickspool_wire::{Progress, Uri};

use super::handle::Handle;
use super::subscription_budget::SubscriptionBudget;

/// Reading pauses while this many requests are unanswered.
const REQUESTS_WAITING_MAX: usize = 256;
const HANDLES_MAX: usize = 65_536;

/// A client's queues, by the numbers that it has given them.
#[derive(Default)]
pub(super) struct Handles {
    entries: FxHashMap<u32, Entry>,
    /// The requests in all of `entries`.
    request_count: usize,
    subscriptions: SubscriptionBudget,
}

#[derive(Default)]
struct Entry {
    handle: Handle,
    /// With their ids. They are served one at a time.
    requests: VecDeque<(i32, Body)>,
    /// The first request is with a partition, or with the node.
    is_waiting: bool,
}

/// What a request is judged by.
pub(super) struct Permissions<'a> {
    pub(super) profile: Profile,
    pub(super) rights: &'a Rights,
    /// The rights are a user's, and the catalog's leader has not confirmed this node's copy of the users.
    pub(super) are_rights_stale: bool,
    pub(super) is_draining: bool,
}

/// What the session is to do for a handle.
pub(super) enum Action {
    Ask(PartitionId, ClientRequest),
    /// Ask the node whether it has a file for this domain, which the catalog lacks.
    FindDomain(String),
    /// Answer the client's request with this id.
    Answer(i32, Body),
}

impl Handles {
    pub(super) fn has_too_many_requests(&self) -> bool {
        self.request_count >= REQUESTS_WAITING_MAX
    }

    pub(super) fn numbers(&self) -> Vec<u32> {
        self.entries.keys().copied().collect()
    }

    pub(super) fn get(&self, number: u32) -> Option<&Handle> {
        self.entries.get(&number).map(|entry| &entry.handle)
    }

    pub(super) fn open_queues(&self) -> impl Iterator<Item = &Uri> {
        self.entries.values().filter(|entry| entry.handle.has_roles()).filter_map(|entry| entry.handle.uri())
    }

    /// Checks the roles that the handles have, and those that partitions are about to give them.
    pub(super) fn check_rights(&self, rights: &Rights) -> Result<(), Status> {
        self.entries.values().try_for_each(|entry| {
            let opening = entry.open_request().filter(|_| entry.is_waiting);
            entry.handle.check_rights(opening.map_or(0, |open| open.handle_parameters.flags), rights)
        })
    }

    /// Queues a request behind the others of its handle, and returns that handle. `None` if it is not about a queue.
    pub(super) fn push(&mut self, id: i32, request: Body) -> Option<Result<u32, Status>> {
        let number = match &request {
            Body::OpenQueue(open) => open.handle_parameters.queue_id,
            Body::CloseQueue(close) => close.handle_parameters.queue_id,
            Body::ConfigureStream(configure) => configure.queue_id,
            Body::ConfigureQueueStream(configure) => configure.queue_id,
            _ => return None,
        };
        if self.entries.len() >= HANDLES_MAX && !self.entries.contains_key(&number) {
            let text = format!("the limit is {HANDLES_MAX} queues a connection; close some, or connect again");
            return Some(Err(Status::new(StatusCategory::Refused, -1, text)));
        }
        self.entries.entry(number).or_default().requests.push_back((id, request));
        self.request_count += 1;
        Some(Ok(number))
    }

    /// The next step for a handle's first request, unless that has to wait.
    pub(super) fn next_action(&mut self, number: u32, permissions: &Permissions<'_>) -> Option<Action> {
        let entry = self.entries.get_mut(&number).filter(|entry| !entry.is_waiting)?;
        let Some((_, request)) = entry.requests.front() else {
            if !entry.handle.has_roles() {
                self.entries.remove(&number);
            }
            return None;
        };
        // With stale rights an open goes only as far as the catalog, whose relay tells the client of an outage.
        if permissions.are_rights_stale && entry.handle.partition().is_some() {
            return None;
        }
        let translated = entry.handle.translate(request, number, permissions.profile, permissions.rights);
        let checked = translated.and_then(|(partition, request)| match request {
            ClientRequest::Resolve { .. } | ClientRequest::Open { .. } if permissions.is_draining => {
                Err(Status::new(StatusCategory::NotReady, -1, "this broker is stopping"))
            }
            _ => self.subscriptions.count(&request).map(|()| Action::Ask(partition, request)),
        });
        entry.is_waiting = checked.is_ok();
        checked.map_or_else(|status| self.finish(number, |_, _| Body::Status(status)), Some)
    }

    /// Takes a partition's reply about a handle.
    pub(super) fn take_reply(&mut self, number: u32, reply: Reply, profile: &Profile) -> Option<Action> {
        let entry = self.entries.get_mut(&number)?;
        let uri = |entry: &Entry| Uri::parse(&entry.open_request()?.handle_parameters.uri).ok();
        entry.is_waiting = false;
        match reply {
            Reply::Resolved { outcome: Ok(declaration), .. } => {
                entry.handle.set_queue(Some((uri(entry)?, declaration)))
            }
            Reply::Retired { .. } => entry.handle.set_queue(None),
            Reply::Resolved { outcome: Err(Unresolved::Domain(_)), .. } => {
                let domain = uri(entry)?.domain().to_owned();
                entry.is_waiting = true;
                return Some(Action::FindDomain(domain));
            }
            Reply::Resolved { outcome: Err(Unresolved::Refused(status)), .. }
            | Reply::Opened { outcome: Err(status), .. } => {
                return self.finish(number, |_, _| Body::Status(status));
            }
            Reply::Configured { outcome: Err(status), .. } => {
                self.subscriptions.take_back(number);
                return self.finish(number, |_, _| Body::Status(status));
            }
            reply => return self.finish(number, |handle, request| success(handle, request, reply, profile)),
        }
        None
    }

    /// The node has looked for a file of the domain that the catalog lacked. If it had one, the open starts again.
    pub(super) fn domain_found(&mut self, number: u32, outcome: Result<(), Status>) -> Option<Action> {
        self.entries.get_mut(&number)?.is_waiting = false;
        outcome.err().and_then(|status| self.finish(number, |_, _| Body::Status(status)))
    }

    /// Ends a handle's first request, with the answer that `respond` makes of it.
    fn finish(&mut self, number: u32, respond: impl FnOnce(&mut Handle, Body) -> Body) -> Option<Action> {
        let Entry { handle, requests, .. } = self.entries.get_mut(&number)?;
        let (id, request) = requests.pop_front()?;
        self.request_count -= 1;
        let response = respond(handle, request);
        if !handle.has_roles() {
            handle.set_queue(None);
        }
        Some(Action::Answer(id, response))
    }
}

impl Entry {
    fn open_request(&self) -> Option<&OpenQueue> {
        if let Some((_, Body::OpenQueue(open))) = self.requests.front() { Some(open) } else { None }
    }
}

/// The answer to a request that a partition has carried out.
fn success(handle: &mut Handle, request: Body, reply: Reply, profile: &Profile) -> Body {
    match (request, reply) {
        (Body::OpenQueue(open), Reply::Opened { outcome: Ok(domain), progress, placed, backlog, .. }) => {
            handle.count_open(&open.handle_parameters);
            let feed = placed.filter(|_| profile.features.feed);
            let feed = feed.map(|placed| FeedOpened { after: placed.after.map(Into::into), end: placed.end });
            let backlog = backlog.filter(|_| profile.features.feed);
            Body::OpenQueueResponse(OpenQueueResponse {
                feed,
                backlog,
                ..open_response(open, &domain, progress, profile)
            })
        }
        (Body::ConfigureStream(request), _) => Body::ConfigureStreamResponse(ConfigureStreamResponse { request }),
        (Body::ConfigureQueueStream(request), _) => {
            Body::ConfigureQueueStreamResponse(ConfigureQueueStreamResponse { request })
        }
        _ => Body::CloseQueueResponse(Empty {}),
    }
}

fn open_response(open: OpenQueue, domain: &Domain, progress: Option<Progress>, profile: &Profile) -> OpenQueueResponse {
    OpenQueueResponse {
        original_request: open,
        progress,
        feed: None,
        backlog: None,
        routing_configuration: match domain.settings.mode {
            Mode::Priority => RoutingConfiguration::PRIORITY,
            Mode::Fanout => RoutingConfiguration::FANOUT,
            Mode::Broadcast => RoutingConfiguration::BROADCAST,
        },
        deduplication_time_ms: domain.settings.deduplication_ms as i32,
        durability: profile.features.receipt.then_some(match domain.settings.durability {
            None => DurabilityLevel::None,
            Some(Durability::Memory) => DurabilityLevel::Memory,
            Some(Durability::Disk) => DurabilityLevel::Disk,
            Some(Durability::Quorum) => DurabilityLevel::Quorum,
        }),
    }
}
