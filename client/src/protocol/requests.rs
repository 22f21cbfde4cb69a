//! Opens, configures and closes queues: sends each queue's next request, and takes its response or its timeout.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tickspool_wire::Features;
use tickspool_wire::control::{
    self, Body, CloseQueue, ConfigureQueueStream, ConfigureStream, ConsumerInfo, Control, DEFAULT_APP_ID, Expression,
    ExpressionVersion, OpenQueue, QueueHandleParameters, QueueStreamParameters, Status, StreamParameters,
    SubQueueIdInfo,
};

use super::connection::Connection;
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::queue_state::{Goal, QueueState, Request, Step};
use super::queues::Queues;
use crate::{Error, Event, Queue, StatusCategory, Subscription};

/// The code with which a broker that is stopping refuses an open.
const BROKER_STOPPING: i32 = -11;

/// The parts that a request acts on, lent for one call.
pub(super) struct Context<'a> {
    pub(super) now: Duration,
    pub(super) connection: &'a mut Connection,
    pub(super) queues: &'a mut Queues,
    pub(super) outbox: &'a mut Outbox,
    pub(super) inbox: &'a mut Inbox,
}

impl Context<'_> {
    fn state(&mut self, queue: Queue) -> &mut QueueState {
        self.queues.get_mut(queue).expect("requests and deadlines are removed with their queue")
    }

    fn fail_goal(&mut self, queue: Queue, error: Error) {
        self.state(queue).take_goal();
        self.inbox.complete(queue, Err(error));
    }
}

#[derive(Debug, Default)]
pub(super) struct Requests {
    last_subscription_id: u32,
    in_flight: BTreeMap<i32, (Queue, Request)>,
    /// Of each queue that has a goal or is being reopened.
    deadlines: BTreeMap<Queue, Duration>,
    restoring: BTreeSet<Queue>,
    /// Exclusive readers whose open is repeated at the next check for expiry.
    retries: Vec<Queue>,
}

impl Requests {
    pub(super) fn is_restoring(&self) -> bool {
        !self.restoring.is_empty()
    }

    pub(super) fn has_deadlines(&self) -> bool {
        !self.deadlines.is_empty()
    }

    /// Starts an open, a configure or a close for the application.
    pub(super) fn begin(&mut self, cx: &mut Context<'_>, queue: Queue, goal: Goal) -> Result<(), Error> {
        cx.queues.get_mut(queue).ok_or(Error::NotOpen)?.set_goal(goal)?;
        self.deadlines.insert(queue, cx.now + cx.connection.config().request_timeout);
        self.advance(cx, queue);
        Ok(())
    }

    /// Takes the queue's next step.
    pub(super) fn advance(&mut self, cx: &mut Context<'_>, queue: Queue) {
        let Some(state) = cx.queues.get(queue) else { return };
        let broker = cx.connection.takes_requests().then(|| cx.connection.features());
        match state.next_step(broker, cx.connection.is_moving(), cx.inbox.backlog.pauses_feeds()) {
            Step::Wait => {}
            // Posts are sent again only once no queue is being reopened, so this one must stop counting as such.
            Step::AwaitAcks => drop(self.restoring.remove(&queue)),
            Step::Remove(result) => self.remove(cx, queue, result),
            Step::Send(request) => {
                let body = self.body(cx, queue, request);
                self.in_flight.insert(cx.connection.send_request(body), (queue, request));
                cx.state(queue).set_awaits_response(true);
            }
            Step::Ready => {
                self.deadlines.remove(&queue);
                if self.restoring.remove(&queue) {
                    cx.inbox.notify(Event::QueueReopened(queue));
                }
                if cx.state(queue).take_goal().is_some() {
                    cx.inbox.complete(queue, Ok(()));
                }
            }
        }
    }

    fn body(&mut self, cx: &mut Context<'_>, queue: Queue, request: Request) -> Body {
        let (features, producer) = (*cx.connection.features(), cx.connection.config().producer);
        let state = &*cx.state(queue);
        match request {
            Request::Open => {
                let mut handle_parameters = handle_parameters(state);
                handle_parameters.producer = producer.filter(|_| state.options.resumable).map(|producer| producer.hash);
                handle_parameters.feed = state.feed_request().filter(|_| features.feed).map(Into::into);
                if state.options.keep && features.resume {
                    handle_parameters.flags |= QueueHandleParameters::KEEP;
                }
                Body::OpenQueue(OpenQueue { handle_parameters })
            }
            Request::Close => {
                let handle_parameters = handle_parameters(state);
                Body::CloseQueue(CloseQueue { handle_parameters, is_final: cx.queues.release(queue) })
            }
            Request::Unsubscribe => self.configure(state, &[], features.configure_stream),
            Request::Configure { pauses, .. } => {
                let wanted =
                    if let Some(Goal::Configure(new)) = state.goal() { new } else { &state.options.subscriptions };
                if !pauses {
                    return self.configure(state, wanted, features.configure_stream);
                }
                // The expressions stay, since a change of filter would bring a reader of last values a new snapshot.
                let paused: Vec<_> = wanted.iter().map(|it| it.clone().max_unconfirmed_messages(0)).collect();
                self.configure(state, &paused, features.configure_stream)
            }
        }
    }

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

    /// An `Err` ends the connection.
    pub(super) fn handle_response(
        &mut self,
        cx: &mut Context<'_>,
        Control { id, body }: Control,
    ) -> Result<(), String> {
        let Some((queue, request)) = id.and_then(|id| self.in_flight.remove(&id)) else { return Ok(()) };
        let Some(state) = cx.queues.get_mut(queue) else { return Ok(()) };
        state.set_awaits_response(false);
        match (request, body) {
            (Request::Open, Body::OpenQueueResponse(response)) => state.opened(&response),
            (Request::Configure { replaces, pauses }, Body::ConfigureStreamResponse(response)) => {
                let subscriptions = response.request.stream_parameters.subscriptions;
                subscribed(
                    cx,
                    queue,
                    replaces,
                    pauses,
                    subscriptions.iter().map(|subscription| subscription.id).collect(),
                );
            }
            (Request::Configure { replaces, pauses }, Body::ConfigureQueueStreamResponse(_)) => {
                let ids = vec![state.sub_id];
                subscribed(cx, queue, replaces, pauses, ids);
            }
            (Request::Unsubscribe, _) => state.unsubscribed(),
            (Request::Close, Body::CloseQueueResponse(_)) => state.closed(),
            (request, Body::Status(status)) => self.handle_refusal(cx, queue, request, status)?,
            (request, _) => return Err(format!("the broker's answer to {request:?} is of the wrong type")),
        }
        self.advance(cx, queue);
        Ok(())
    }

    fn handle_refusal(
        &mut self,
        cx: &mut Context<'_>,
        queue: Queue,
        request: Request,
        status: Status,
    ) -> Result<(), String> {
        let Status { category, code, message } = status;
        let is_temporary = matches!(category, StatusCategory::NotReady | StatusCategory::Timeout)
            || (category, code) == (StatusCategory::Refused, BROKER_STOPPING);
        let &Features { failover: has_failover, feed: has_feed, .. } = cx.connection.features();
        let state = cx.state(queue);
        let uri = state.uri.clone();
        let error = match code {
            Status::NOT_KEPT if has_feed => Error::NotKept { uri, message },
            Status::UNKNOWN_POSITION if has_feed => Error::UnknownPosition { uri, message },
            _ => Error::Refused { uri, category, code, message },
        };
        let blocks_itself = state.options.exclusive && state.may_be_open_on_old_connection();
        match request {
            // A node with FAILOVER would say if it could not serve, so the reader in the way is most likely this
            // client's own last connection. The broker drops that soon, and another connection would not hurry it.
            Request::Open if blocks_itself && category == StatusCategory::NotReady && has_failover => {
                state.set_awaits_response(true);
                self.retries.push(queue);
            }
            // Giving up would cost the application a queue that the next connection may well open.
            _ if is_temporary && self.restoring.contains(&queue) => return Err(error.to_string()),
            // The same goes for the pause of a feed, or its end, which the application did not ask for.
            Request::Configure { replaces: false, .. } if is_temporary && state.is_configured() => {
                return Err(error.to_string());
            }
            Request::Configure { replaces: true, .. } => cx.fail_goal(queue, error),
            Request::Configure { replaces: false, .. } => state.fail(error),
            Request::Open | Request::Unsubscribe | Request::Close => self.remove(cx, queue, Err(error)),
        }
        Ok(())
    }

    /// Ends a handle. A request that waits on it gets `result`, and its open posts fail.
    pub(super) fn remove(&mut self, cx: &mut Context<'_>, queue: Queue, result: Result<(), Error>) {
        if cx.state(queue).options.write {
            cx.outbox.fail(cx.now, cx.queues, cx.inbox, |state, _, _| state.handle == queue);
        }
        self.deadlines.remove(&queue);
        self.restoring.remove(&queue);
        let state = cx.queues.remove(queue);
        if !matches!(state.goal(), Some(Goal::Open)) {
            tracing::info!(queue = %state.uri, total = %state.meter.total, "queue summary");
        }
        let result = state.failure().cloned().map_or(result, Err);
        if state.goal().is_some() {
            cx.inbox.complete(queue, result.clone());
        }
        if let (Err(error), None | Some(Goal::Configure(_)), None) = (result, state.goal(), cx.connection.outcome()) {
            tracing::error!(queue = %state.uri, %error, "cannot reopen a queue");
            cx.inbox.notify(Event::QueueLost { queue, error });
        }
    }

    pub(super) fn connection_lost(&mut self, cx: &mut Context<'_>) {
        self.in_flight.clear();
        self.retries.clear();
        self.restoring.clear();
        for queue in cx.queues.handles() {
            cx.queues.set_routes(queue, Vec::new());
            cx.state(queue).connection_lost();
            if cx.state(queue).goal().is_none() {
                self.deadlines.remove(&queue);
            }
            self.advance(cx, queue);
        }
    }

    pub(super) fn reopen_all(&mut self, cx: &mut Context<'_>) {
        for queue in cx.queues.handles() {
            if !matches!(cx.state(queue).goal(), Some(Goal::Open)) {
                self.restoring.insert(queue);
                self.deadlines.entry(queue).or_insert(cx.now + cx.connection.config().request_timeout);
            }
            self.advance(cx, queue);
        }
    }

    /// Pauses the readers of feeds, or has them go on, as the inbox now wants.
    #[cold]
    pub(super) fn pace_feeds(&mut self, cx: &mut Context<'_>) {
        cx.queues.handles().into_iter().for_each(|queue| self.advance(cx, queue));
    }

    /// Repeats the opens that were put off, and returns whether there were any.
    pub(super) fn retry_opens(&mut self, cx: &mut Context<'_>) -> bool {
        let retries = std::mem::take(&mut self.retries);
        for &queue in &retries {
            if let Some(state) = cx.queues.get_mut(queue) {
                state.set_awaits_response(false);
                self.advance(cx, queue);
            }
        }
        !retries.is_empty()
    }

    /// Fails the requests whose time is up, and returns whether there were any.
    pub(super) fn expire(&mut self, cx: &mut Context<'_>) -> bool {
        let late: Vec<_> = self.deadlines.extract_if(.., |_, deadline| *deadline <= cx.now).collect();
        for &(queue, _) in &late {
            match cx.state(queue).goal() {
                Some(Goal::Open | Goal::Close) => self.remove(cx, queue, Err(Error::Timeout)),
                Some(Goal::Configure(_)) => cx.fail_goal(queue, Error::Timeout),
                None => {}
            }
        }
        !late.is_empty()
    }
}

/// Takes a configure response, after which every PUSH carries one of these ids.
fn subscribed(cx: &mut Context<'_>, queue: Queue, replaces: bool, pauses: bool, subscription_ids: Vec<u32>) {
    cx.queues.set_routes(queue, subscription_ids);
    if cx.state(queue).subscribed(replaces, pauses) {
        cx.inbox.complete(queue, Ok(()));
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
        feed: None,
        uri: state.uri.to_string(),
        queue_id: state.queue_id,
        sub_id_info: sub_id_info(state),
        flags: flag(state.options.read, QueueHandleParameters::READ)
            | flag(state.options.write, QueueHandleParameters::WRITE)
            | flag(state.options.exclusive, QueueHandleParameters::EXCLUSIVE),
        read_count: state.options.read.into(),
        write_count: state.options.write.into(),
        admin_count: 0,
        producer: None,
    }
}
