//! Opens, configures and closes queues.
//!
//! Each queue records what is wanted and what the present connection has. `advance` sends the one request that brings
//! them closer, so a first open, a reopen and a request cut off by a lost connection all take the same path.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tickspool_wire::Encoding;
use tickspool_wire::control::{
    self, Body, CloseQueue, ConfigureQueueStream, ConfigureStream, ConsumerInfo, Control, DEFAULT_APP_ID, Expression,
    ExpressionVersion, OpenQueue, QueueHandleParameters, QueueStreamParameters, RoutingConfiguration, Status,
    StreamParameters, SubQueueIdInfo,
};

use super::Protocol;
use super::link::Phase;
use super::queues::{Goal, QueueState};
use crate::{Error, Event, Queue, QueueOptions, StatusCategory, Subscription, Uri};

/// The code with which a broker that is stopping refuses an open.
const BROKER_STOPPING: i32 = -11;

#[derive(Debug)]
enum Request {
    Open,
    /// `replaces` tells a change by the application from a repeat of what it had.
    Configure {
        replaces: bool,
    },
    /// The empty configure before a close.
    Unsubscribe,
    Close,
}

#[derive(Debug, Default)]
pub(super) struct Requests {
    last_id: i32,
    last_subscription_id: u32,
    in_flight: BTreeMap<i32, (Queue, Request)>,
    /// Of each queue that has a goal or is being reopened.
    deadlines: BTreeMap<Queue, Duration>,
    restoring: BTreeSet<Queue>,
    /// Exclusive readers whose open is repeated at the next sweep.
    retries: Vec<Queue>,
}

impl Requests {
    pub(super) fn is_restoring(&self) -> bool {
        !self.restoring.is_empty()
    }

    pub(super) fn has_deadlines(&self) -> bool {
        !self.deadlines.is_empty()
    }
}

impl Protocol {
    /// Starts to open a queue, creating it if need be. The handle works once [`Event::Completed`] says so.
    pub fn open(&mut self, now: Duration, uri: impl AsRef<str>, mut options: QueueOptions) -> Result<Queue, Error> {
        self.check_running()?;
        let uri = Uri::parse(uri.as_ref())?;
        if options.write && uri.app_id().is_some() {
            return Err(Error::Invalid("a writer takes no ?id=; open the bare URI to post, and the app's to read"));
        }
        if !options.read && !options.subscriptions.is_empty() {
            return Err(Error::Invalid("only a reader has subscriptions"));
        }
        if !options.read && options.exclusive {
            return Err(Error::Invalid("only a reader can be exclusive"));
        }
        if options.resumable && !(options.write && self.config.producer.is_some()) {
            return Err(Error::Invalid("only a writer with a name is resumable; set Config::producer"));
        }
        Subscription::validate(&options.subscriptions)?;
        if options.read && options.subscriptions.is_empty() {
            options.subscriptions.push(Subscription::all());
        }
        let queue = self.queues.insert(uri, options)?;
        self.pursue(now, queue, Goal::Open).map(|()| queue)
    }

    /// Starts to replace a reader's subscriptions; none pauses it. [`Event::Completed`] follows.
    pub fn configure(
        &mut self,
        now: Duration,
        queue: Queue,
        subscriptions: impl IntoIterator<Item = Subscription>,
    ) -> Result<(), Error> {
        let subscriptions: Vec<_> = subscriptions.into_iter().collect();
        Subscription::validate(&subscriptions)?;
        if self.queues.get(queue).is_some_and(|state| !state.read) {
            return Err(Error::Invalid("only a reader has subscriptions"));
        }
        self.pursue(now, queue, Goal::Configure(subscriptions))
    }

    /// Starts to close a queue, once its posts are acknowledged. [`Event::Completed`] follows.
    ///
    /// Messages not yet taken go back to the broker. Without a connection the close completes at once, and open posts
    /// fail as unknown.
    pub fn close_queue(&mut self, now: Duration, queue: Queue) -> Result<(), Error> {
        self.pursue(now, queue, Goal::Close)?;
        self.inbox.discard(|other, _| other == queue);
        Ok(())
    }

    fn pursue(&mut self, now: Duration, queue: Queue, goal: Goal) -> Result<(), Error> {
        self.set_time(now);
        self.check_running()?;
        let state = self.queues.get_mut(queue).ok_or(Error::NotOpen)?;
        if state.goal.is_some() || state.failure.is_some() {
            return Err(Error::Busy);
        }
        state.goal = Some(goal);
        self.requests.deadlines.insert(queue, self.now + self.config.request_timeout);
        self.schedule_sweep();
        self.advance(queue);
        self.advance_link();
        Ok(())
    }

    pub(super) fn advance(&mut self, queue: Queue) {
        let Some(state) = self.queues.get(queue).filter(|state| !state.asking) else { return };
        if state.is_closing() && !state.attached && !(self.link.is_moving && state.unacked > 0) {
            return self.remove(queue, Ok(()));
        }
        if self.link.phase < Phase::Restoring || self.link.farewell.is_some() {
            return;
        }
        if state.exclusive && !self.features.exclusive {
            return self.remove(queue, Err(Error::Unsupported("EXCLUSIVE")));
        }
        if state.resumable && !self.features.resume {
            return self.remove(queue, Err(Error::Unsupported("RESUME")));
        }
        let (request, body) = if !state.attached {
            (Request::Open, Body::OpenQueue(OpenQueue { handle_parameters: self.open_parameters(state) }))
        } else if state.is_closing() {
            if state.failure.is_none() && state.unacked > 0 {
                // Its posts cannot be acknowledged while it holds up their resending.
                self.requests.restoring.remove(&queue);
                return;
            } else if state.configured {
                (Request::Unsubscribe, self.requests.configure(state, &[], self.features.configure_stream))
            } else {
                let handle_parameters = handle_parameters(state);
                let is_final = self.queues.release(queue);
                (Request::Close, Body::CloseQueue(CloseQueue { handle_parameters, is_final }))
            }
        } else if let Some(Goal::Configure(wanted)) = &state.goal {
            let body = self.requests.configure(state, wanted, self.features.configure_stream);
            (Request::Configure { replaces: true }, body)
        } else if state.read && !state.configured {
            let body = self.requests.configure(state, &state.subscriptions, self.features.configure_stream);
            (Request::Configure { replaces: false }, body)
        } else {
            return self.settle(queue);
        };
        let id = self.send_request(body);
        self.requests.in_flight.insert(id, (queue, request));
        self.state(queue).asking = true;
    }

    fn open_parameters(&self, state: &QueueState) -> QueueHandleParameters {
        let mut parameters = handle_parameters(state);
        parameters.producer = self.config.producer.filter(|_| state.resumable).map(|producer| producer.hash);
        if state.keep && self.features.resume {
            parameters.flags |= QueueHandleParameters::KEEP;
        }
        parameters
    }

    /// Reports that a queue is as it should be.
    fn settle(&mut self, queue: Queue) {
        self.requests.deadlines.remove(&queue);
        if self.requests.restoring.remove(&queue) {
            self.inbox.notify(Event::QueueReopened(queue));
        }
        if self.state(queue).goal.take().is_some() {
            self.inbox.complete(queue, Ok(()));
        }
    }

    pub(super) fn send_request(&mut self, body: Body) -> i32 {
        self.requests.last_id = self.requests.last_id.checked_add(1).unwrap_or(1);
        self.output.control(&Control::new(self.requests.last_id, body), Encoding::Ber);
        self.requests.last_id
    }

    /// An `Err` ends the connection.
    pub(super) fn handle_response(&mut self, Control { id, body }: Control) -> Result<(), String> {
        if id.is_some() && id == self.link.farewell {
            self.finish(Ok(()));
            return Ok(());
        }
        let Some((queue, request)) = id.and_then(|id| self.requests.in_flight.remove(&id)) else { return Ok(()) };
        let Some(state) = self.queues.get_mut(queue) else { return Ok(()) };
        state.asking = false;
        match (request, body) {
            (Request::Open, Body::OpenQueueResponse(response)) => {
                state.attached = true;
                state.attachments = state.attachments.wrapping_add(1);
                state.durability = response.durability;
                state.broadcast = response.routing_configuration.flags & RoutingConfiguration::AT_MOST_ONCE != 0;
                state.deduplication_time = Duration::from_millis(response.deduplication_time_ms.max(0) as u64);
                // After a reopening, the posts that are sent again still follow on from the first answer.
                if state.resumable && state.progress.is_none() {
                    state.progress = response.progress.filter(|_| !state.broadcast);
                    state.failure = state.progress.is_none().then_some(Error::Invalid(
                        "this queue keeps no progress, and would store a repeated post twice; use no broadcast domain",
                    ));
                }
            }
            (Request::Configure { replaces }, Body::ConfigureStreamResponse(response)) => {
                let subscriptions = response.request.stream_parameters.subscriptions;
                self.switch_over(queue, replaces, subscriptions.iter().map(|subscription| subscription.id).collect());
            }
            (Request::Configure { replaces }, Body::ConfigureQueueStreamResponse(_)) => {
                let ids = vec![state.sub_id];
                self.switch_over(queue, replaces, ids);
            }
            (Request::Unsubscribe, _) => state.configured = false,
            (Request::Close, Body::CloseQueueResponse(_)) => state.attached = false,
            (request, Body::Status(status)) => self.handle_refusal(queue, request, status)?,
            (request, _) => return Err(format!("the broker's answer to {request:?} is of the wrong type")),
        }
        self.advance(queue);
        Ok(())
    }

    /// Takes a configure response, after which every PUSH carries one of these ids.
    fn switch_over(&mut self, queue: Queue, replaces: bool, subscription_ids: Vec<u32>) {
        self.queues.set_routes(queue, subscription_ids);
        let state = self.state(queue);
        state.configured = true;
        if let Some(Goal::Configure(wanted)) = state.goal.take_if(|_| replaces) {
            state.subscriptions = wanted;
            self.inbox.complete(queue, Ok(()));
        }
    }

    fn handle_refusal(&mut self, queue: Queue, request: Request, status: Status) -> Result<(), String> {
        let Status { category, code, message } = status;
        let passing = matches!(category, StatusCategory::NotReady | StatusCategory::Timeout)
            || (category, code) == (StatusCategory::Refused, BROKER_STOPPING);
        let error = Error::Refused { uri: self.state(queue).uri.clone(), category, code, message };
        let state = self.state(queue);
        let awaits_place = state.exclusive && state.has_predecessor && category == StatusCategory::NotReady;
        match request {
            // A node with FAILOVER would say if it could not serve, so the reader in the way is most likely this
            // client's own last connection. The broker drops that soon, and another connection would not hurry it.
            Request::Open if awaits_place && self.features.failover => {
                self.state(queue).asking = true;
                self.requests.retries.push(queue);
            }
            // Giving up would cost the application a queue that the next connection may well open.
            _ if passing && self.requests.restoring.contains(&queue) => return Err(error.to_string()),
            Request::Configure { replaces: true } => self.fail_goal(queue, error),
            Request::Configure { replaces: false } => self.state(queue).failure = Some(error),
            Request::Open | Request::Unsubscribe | Request::Close => self.remove(queue, Err(error)),
        }
        Ok(())
    }

    fn fail_goal(&mut self, queue: Queue, error: Error) {
        self.state(queue).goal = None;
        self.inbox.complete(queue, Err(error));
    }

    /// Kills a handle. Whoever waits on it hears of that, and its open posts fail.
    fn remove(&mut self, queue: Queue, result: Result<(), Error>) {
        if self.state(queue).write {
            self.fail_posts(|state, _, _| state.handle == queue);
        }
        self.requests.deadlines.remove(&queue);
        self.requests.restoring.remove(&queue);
        let state = self.queues.remove(queue);
        if !matches!(state.goal, Some(Goal::Open)) {
            tracing::info!(queue = %state.uri, total = %state.meter.total, "queue summary");
        }
        let result = state.failure.map_or(result, Err);
        if state.goal.is_some() {
            self.inbox.complete(queue, result.clone());
        }
        if let (Err(error), None | Some(Goal::Configure(_)), None) = (result, state.goal, self.outcome()) {
            tracing::error!(queue = %state.uri, %error, "cannot reopen a queue");
            self.inbox.notify(Event::QueueLost { queue, error });
        }
    }

    pub(super) fn remove_queues(&mut self) {
        self.fail_posts(|_, _, _| true);
        self.inbox.discard(|_, broadcast| !broadcast);
        for queue in self.queues.handles() {
            self.remove(queue, self.check_running());
        }
    }

    pub(super) fn detach_queues(&mut self) {
        self.requests.in_flight.clear();
        self.requests.retries.clear();
        self.requests.restoring.clear();
        // The broker will deliver these again, so handing them over as well would only make duplicates.
        self.inbox.discard(|_, broadcast| !broadcast);
        for queue in self.queues.handles() {
            self.queues.set_routes(queue, Vec::new());
            let state = self.state(queue);
            state.has_predecessor |= state.attached || state.asking;
            (state.attached, state.configured, state.asking) = (false, false, false);
            state.gap.spans_connections = true;
            if state.goal.is_none() {
                self.requests.deadlines.remove(&queue);
            }
            self.advance(queue);
        }
    }

    pub(super) fn reopen_queues(&mut self) {
        for queue in self.queues.handles() {
            if !matches!(self.state(queue).goal, Some(Goal::Open)) {
                self.requests.restoring.insert(queue);
                self.requests.deadlines.entry(queue).or_insert(self.now + self.config.request_timeout);
            }
            self.advance(queue);
        }
    }

    pub(super) fn retry_opens(&mut self) {
        for queue in std::mem::take(&mut self.requests.retries) {
            if let Some(state) = self.queues.get_mut(queue) {
                state.asking = false;
                self.advance(queue);
                self.advance_link();
            }
        }
    }

    pub(super) fn expire_requests(&mut self) {
        let now = self.now;
        let late: Vec<_> = self.requests.deadlines.extract_if(.., |_, deadline| *deadline <= now).collect();
        for &(queue, _) in &late {
            match self.state(queue).goal {
                Some(Goal::Open | Goal::Close) => self.remove(queue, Err(Error::Timeout)),
                Some(Goal::Configure(_)) => self.fail_goal(queue, Error::Timeout),
                None => {}
            }
        }
        // The broker may yet carry the request out. Only a new connection makes both sides agree again.
        if !late.is_empty() && self.link.phase >= Phase::Restoring {
            self.abandon("a request timed out");
        }
    }

    fn state(&mut self, queue: Queue) -> &mut QueueState {
        self.queues.get_mut(queue).expect("requests and deadlines are removed with their queue")
    }
}

impl Requests {
    /// A request for these subscriptions, under new ids.
    fn configure(&mut self, state: &QueueState, subscriptions: &[Subscription], advertised: bool) -> Body {
        let queue_id = state.queue_id;
        // BlazingMQ's release builds take the newer request without saying so, and the older one loses expressions.
        if !advertised && matches!(subscriptions, [] | [Subscription { expression: None, .. }]) {
            let consumer = subscriptions.first().map(consumer_info).unwrap_or_default();
            let stream_parameters = QueueStreamParameters {
                sub_id_info: sub_id_info(state),
                max_unconfirmed_messages: consumer.max_unconfirmed_messages,
                max_unconfirmed_bytes: consumer.max_unconfirmed_bytes,
                consumer_priority: consumer.consumer_priority,
                consumer_priority_count: consumer.consumer_priority_count,
            };
            return Body::ConfigureQueueStream(ConfigureQueueStream { queue_id, stream_parameters });
        }
        // Without the feature, other apps of this queue may be using their small sub ids as subscription ids.
        let offset = if advertised { 0 } else { 1 << 30 };
        let subscriptions = subscriptions
            .iter()
            .map(|subscription| {
                self.last_subscription_id = self.last_subscription_id % (1 << 30) + 1;
                let expression = subscription.expression.as_deref().map_or_else(Expression::default, |text| {
                    Expression { version: ExpressionVersion::Version1, text: text.into() }
                });
                let consumers = vec![consumer_info(subscription)];
                control::Subscription { id: offset + self.last_subscription_id, expression, consumers }
            })
            .collect();
        let app_id = state.uri.app_id().unwrap_or(DEFAULT_APP_ID).into();
        let stream_parameters = StreamParameters { app_id, subscriptions };
        Body::ConfigureStream(ConfigureStream { queue_id, stream_parameters })
    }
}

fn consumer_info(subscription: &Subscription) -> ConsumerInfo {
    ConsumerInfo {
        max_unconfirmed_messages: subscription.messages.try_into().unwrap_or(i64::MAX),
        max_unconfirmed_bytes: subscription.bytes.try_into().unwrap_or(i64::MAX),
        consumer_priority: subscription.priority,
        consumer_priority_count: 1,
    }
}

fn sub_id_info(state: &QueueState) -> Option<SubQueueIdInfo> {
    state.uri.app_id().map(|app_id| SubQueueIdInfo { sub_id: state.sub_id, app_id: app_id.into() })
}

fn handle_parameters(state: &QueueState) -> QueueHandleParameters {
    let flag = |set: bool, flag: u64| if set { flag } else { 0 };
    QueueHandleParameters {
        uri: state.uri.to_string(),
        queue_id: state.queue_id,
        sub_id_info: sub_id_info(state),
        flags: flag(state.read, QueueHandleParameters::READ)
            | flag(state.write, QueueHandleParameters::WRITE)
            | flag(state.exclusive, QueueHandleParameters::EXCLUSIVE),
        read_count: state.read.into(),
        write_count: state.write.into(),
        admin_count: 0,
        producer: None,
    }
}
