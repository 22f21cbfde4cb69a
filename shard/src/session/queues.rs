//! Open, configure and close: from the client's request, by way of the catalog and a partition, to the answer.
//!
//! An answer joins the output at the point where the partition's reply came among its ACKs and PUSHes. That is what
//! makes it the switch-over point that SDKs take it for.

use std::sync::Arc;

use tickspool_core::{ClientRequest, Declaration, Domain, Durability, Mode, PartitionId, Reply, Unresolved};
use tickspool_wire::admin::Rights;
use tickspool_wire::control::{
    Body, ConfigureQueueStreamResponse, ConfigureStreamResponse, DurabilityLevel, Empty, OpenQueueResponse,
    RoutingConfiguration, Status, StatusCategory,
};
use tickspool_wire::{Progress, Uri};

use super::handle::{Handle, check_rights, unknown};
use super::{Context, Home, Session};
use crate::message::ToNode;

/// Reading pauses while this many requests are unanswered.
pub(super) const REQUESTS_WAITING_MAX: usize = 256;
const HANDLES_MAX: usize = 65_536;

impl Session {
    pub(super) fn take_queue_request(&mut self, id: i32, body: Body, context: &mut Context) {
        let handle = match &body {
            Body::OpenQueue(open) => open.handle_parameters.queue_id,
            Body::CloseQueue(close) => close.handle_parameters.queue_id,
            Body::ConfigureStream(configure) => configure.queue_id,
            Body::ConfigureQueueStream(configure) => configure.queue_id,
            _ => return,
        };
        if self.handles.len() >= HANDLES_MAX && !self.handles.contains_key(&handle) {
            let text = format!("the limit is {HANDLES_MAX} queues a connection; close some, or connect again");
            return self.answer(id, Body::Status(Status::new(StatusCategory::Refused, -1, text)));
        }
        self.handles.entry(handle).or_default().requests.push_back((id, body));
        self.requests_waiting += 1;
        self.work_on(handle, context);
    }

    pub(super) fn take_queue_reply(&mut self, reply: Reply, context: &mut Context) {
        let (Reply::Resolved { handle: number, .. }
        | Reply::Opened { handle: number, .. }
        | Reply::Retired { handle: number }
        | Reply::Configured { handle: number }
        | Reply::Closed { handle: number }) = reply
        else {
            return;
        };
        let Some(handle) = self.handles.get_mut(&number) else { return };
        handle.is_waiting = false;
        match reply {
            Reply::Resolved { outcome: Ok(declaration), .. } => self.resolved(number, declaration, context),
            Reply::Retired { .. } => handle.queue = None,
            Reply::Resolved { outcome: Err(Unresolved::Domain(_)), .. } => {
                if let Some((_, Body::OpenQueue(open))) = handle.requests.front()
                    && let Ok(uri) = Uri::parse(&open.handle_parameters.uri)
                {
                    handle.is_waiting = true;
                    context
                        .for_node
                        .push_back(ToNode::DomainWanted(uri.domain().to_owned(), Some((self.id.number, number))));
                }
            }
            Reply::Resolved { outcome: Err(Unresolved::Refused(status)), .. }
            | Reply::Opened { outcome: Err(status), .. } => {
                self.finish_request(number, Err(status));
            }
            Reply::Opened { outcome: Ok(domain), progress, .. } => {
                self.finish_request(number, Ok(Some((&domain, progress))))
            }
            _ => self.finish_request(number, Ok(None)),
        }
        if self.moving_to().is_none() {
            self.work_on(number, context);
        }
    }

    /// The node has looked for a file of the domain that the catalog lacked. If it had one, the open starts again.
    pub(crate) fn domain_found(&mut self, number: u32, outcome: Result<(), Status>, context: &mut Context) {
        let Some(handle) = self.handles.get_mut(&number) else { return };
        handle.is_waiting = false;
        if let Err(status) = outcome {
            self.finish_request(number, Err(status));
        }
        self.work_on(number, context);
    }

    /// Serves a handle's requests until one has to wait for a partition.
    pub(super) fn work_on(&mut self, number: u32, context: &mut Context) {
        while let Some(handle) = self.handles.get_mut(&number).filter(|handle| !handle.is_waiting) {
            if handle.requests.is_empty() {
                if !handle.has_roles() {
                    self.handles.remove(&number);
                }
                return;
            }
            // A user's rights may be stale. The open goes as far as the catalog, which tells the client of an outage.
            if self.login.is_some() && !context.users.is_confirmed && handle.queue.is_some() {
                return;
            }
            let step =
                next_step(handle, number, self.profile, &self.rights).and_then(|(partition, request)| match request {
                    ClientRequest::Resolve { .. } | ClientRequest::Open { .. } if context.is_draining => {
                        Err(Status::new(StatusCategory::NotReady, -1, "this broker is stopping"))
                    }
                    _ => self.subscribed.count(&request).map(|()| (partition, request)),
                });
            match step {
                Ok((partition, request)) => {
                    handle.is_waiting = true;
                    if !matches!(request, ClientRequest::Resolve { .. }) {
                        self.routes.entry(partition).or_default();
                    } else if self.home == Home::Unknown {
                        self.home = Home::Asking;
                    }
                    self.send(partition, request, context);
                }
                Err(status) => self.finish_request(number, Err(status)),
            }
        }
    }

    fn resolved(&mut self, number: u32, declaration: Arc<Declaration>, context: &Context) {
        if self.home == Home::Asking {
            let owner = context.config.owner_of(declaration.address.partition);
            self.home = if owner == self.id.shard { Home::Found } else { Home::Moving(owner) };
        }
        if let Some(handle) = self.handles.get_mut(&number)
            && let Some((_, Body::OpenQueue(open))) = handle.requests.front()
        {
            handle.queue = Uri::parse(&open.handle_parameters.uri).ok().map(|uri| (uri, declaration));
        }
    }

    /// Answers a handle's first request. A successful open comes with its domain, and any progress that it asked for.
    fn finish_request(&mut self, number: u32, outcome: Result<Option<(&Domain, Option<Progress>)>, Status>) {
        let Some(handle) = self.handles.get_mut(&number) else { return };
        let Some((id, request)) = handle.requests.pop_front() else { return };
        self.requests_waiting -= 1;
        if self.home == Home::Asking {
            self.home = Home::Unknown;
        }
        let response = match (request, outcome) {
            (_, Err(status)) => Body::Status(status),
            (Body::OpenQueue(open), Ok(Some((domain, progress)))) => {
                handle.count_open(&open.handle_parameters);
                Body::OpenQueueResponse(OpenQueueResponse {
                    original_request: open,
                    progress,
                    routing_configuration: match domain.settings.mode {
                        Mode::Priority => RoutingConfiguration::PRIORITY,
                        Mode::Fanout => RoutingConfiguration::FANOUT,
                        Mode::Broadcast => RoutingConfiguration::BROADCAST,
                    },
                    deduplication_time_ms: domain.settings.deduplication_ms as i32,
                    durability: self.profile.features.receipt.then_some(match domain.settings.durability {
                        None => DurabilityLevel::None,
                        Some(Durability::Memory) => DurabilityLevel::Memory,
                        Some(Durability::Disk) => DurabilityLevel::Disk,
                        Some(Durability::Quorum) => DurabilityLevel::Quorum,
                    }),
                })
            }
            (Body::ConfigureStream(request), _) => Body::ConfigureStreamResponse(ConfigureStreamResponse { request }),
            (Body::ConfigureQueueStream(request), _) => {
                Body::ConfigureQueueStreamResponse(ConfigureQueueStreamResponse { request })
            }
            _ => Body::CloseQueueResponse(Empty {}),
        };
        if !handle.has_roles() {
            handle.queue = None;
        }
        self.answer(id, response);
    }
}

/// What to ask of which partition for the handle's first request.
fn next_step(
    handle: &mut Handle,
    number: u32,
    profile: tickspool_core::Profile,
    rights: &Rights,
) -> Result<(PartitionId, ClientRequest), Status> {
    let configure = |(sub_id, subscriptions)| ClientRequest::Configure { handle: number, sub_id, subscriptions };
    let request = match &handle.requests[0].1 {
        Body::OpenQueue(open) => {
            let (uri, mut roles) = handle.check_open(&open.handle_parameters)?;
            roles.reader.iter_mut().for_each(|reader| reader.is_exclusive &= profile.features.exclusive);
            if !profile.features.resume {
                (roles.producer, roles.keeps_queue) = (None, false);
            }
            check_rights(rights, open.handle_parameters.flags, uri.domain())?;
            let Some((_, declaration)) = &handle.queue else {
                return Ok((PartitionId::CATALOG, ClientRequest::Resolve { handle: number, uri: Box::new(uri) }));
            };
            // The name may have been one that redirects.
            check_rights(rights, open.handle_parameters.flags, &declaration.domain.name)?;
            ClientRequest::Open {
                handle: number,
                declaration: Arc::clone(declaration),
                profile,
                roles: Box::new(roles),
            }
        }
        Body::ConfigureStream(request) => configure(handle.check_stream(&request.stream_parameters)?),
        Body::ConfigureQueueStream(request) => configure(handle.check_queue_stream(&request.stream_parameters)?),
        Body::CloseQueue(close) => {
            let parameters = close.handle_parameters.clone();
            ClientRequest::Close { handle: number, roles: Box::new(handle.count_close(&parameters)?) }
        }
        _ => unreachable!("only queue requests are kept"),
    };
    Ok((handle.partition().ok_or_else(|| unknown("that queue id is not open"))?, request))
}
