//! Opening, configuring and closing queues on a raw session.

use tickspool_wire::control::{
    Body, CloseQueue, ConfigureQueueStream, ConfigureStream, ConsumerInfo, Empty, Expression, ExpressionVersion,
    OpenQueue, QueueHandleParameters, QueueStreamParameters, Status, StreamParameters, SubQueueIdInfo, Subscription,
};

use super::{Dialect, Session};

/// One open of a queue, in the words of its request.
pub type Handle = QueueHandleParameters;

/// What a queue is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// To receive.
    Reader,
    /// To post.
    Writer,
    /// Both, in one request.
    Both,
}

/// A subscription to ask for.
#[derive(Clone, Debug)]
pub struct Want {
    text: Option<String>,
    consumer: ConsumerInfo,
}

impl Want {
    /// Every message, with an SDK's default window and priority.
    pub fn all() -> Self {
        let consumer = ConsumerInfo {
            max_unconfirmed_messages: 1000,
            max_unconfirmed_bytes: 32 << 20,
            consumer_priority: 0,
            consumer_priority_count: 1,
        };
        Self { text: None, consumer }
    }

    /// The messages that satisfy an expression.
    pub fn matching(text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..Self::all() }
    }

    /// Sets the window in messages.
    pub fn window(mut self, messages: i64) -> Self {
        self.consumer.max_unconfirmed_messages = messages;
        self
    }

    /// Sets the window in bytes.
    pub fn window_bytes(mut self, bytes: i64) -> Self {
        self.consumer.max_unconfirmed_bytes = bytes;
        self
    }

    /// Sets the priority.
    pub fn priority(mut self, priority: i32) -> Self {
        self.consumer.consumer_priority = priority;
        self
    }
}

impl Session {
    /// Numbers an open as an SDK would, and sends nothing.
    pub fn handle(&mut self, uri: &str, role: Role) -> Handle {
        let (canonical, app) = uri.split_once("?id=").map_or((uri, None), |(queue, app)| (queue, Some(app)));
        let next_id = self.queue_ids.len() as u32;
        let (reads, writes) = (role != Role::Writer, role != Role::Reader);
        self.last_sub_id += u32::from(app.is_some());
        Handle {
            feed: None,
            uri: if self.dialect.is_java() { canonical } else { uri }.to_owned(),
            queue_id: *self.queue_ids.entry(canonical.to_owned()).or_insert(next_id),
            sub_id_info: app.map(|app| SubQueueIdInfo { sub_id: self.last_sub_id, app_id: app.to_owned() }),
            flags: (u64::from(reads) * Handle::READ) | (u64::from(writes) * Handle::WRITE),
            read_count: reads.into(),
            write_count: writes.into(),
            admin_count: 0,
            producer: None,
        }
    }

    /// Adds an open to what is to be sent, and returns the request's id.
    pub fn start_open(&mut self, handle: &Handle) -> i32 {
        self.start(Body::OpenQueue(OpenQueue { handle_parameters: handle.clone() }))
    }

    /// Opens a queue, or gives the refusal. A reader gets nothing until it configures.
    #[track_caller]
    pub fn try_open(&mut self, uri: &str, role: Role) -> Result<Handle, Status> {
        let handle = self.handle(uri, role);
        let id = self.start_open(&handle);
        self.outcome(id).map(|_| handle)
    }

    /// Opens a queue.
    #[track_caller]
    pub fn open(&mut self, uri: &str, role: Role) -> Handle {
        self.try_open(uri, role).expect("the open should succeed")
    }

    /// Adds a configure, with new subscription ids, to what is to be sent.
    pub fn start_configure(&mut self, handle: &Handle, wants: &[Want]) -> i32 {
        let queue_id = handle.queue_id;
        if self.dialect == Dialect::OldJava {
            let consumer = wants.first().map(|want| want.consumer.clone()).unwrap_or_default();
            let stream_parameters = QueueStreamParameters {
                sub_id_info: handle.sub_id_info.clone(),
                max_unconfirmed_messages: consumer.max_unconfirmed_messages,
                max_unconfirmed_bytes: consumer.max_unconfirmed_bytes,
                consumer_priority: consumer.consumer_priority,
                consumer_priority_count: consumer.consumer_priority_count,
            };
            return self.start(Body::ConfigureQueueStream(ConfigureQueueStream { queue_id, stream_parameters }));
        }
        let subscription = |want: &Want| {
            self.last_subscription_id += 1;
            let expression = |text: &str| Expression { version: ExpressionVersion::Version1, text: text.into() };
            let expression = want.text.as_deref().map(expression).unwrap_or_default();
            Subscription { id: self.last_subscription_id, expression, consumers: vec![want.consumer.clone()] }
        };
        let stream_parameters = StreamParameters {
            app_id: handle.sub_id_info.clone().unwrap_or_default().app_id,
            subscriptions: wants.iter().map(subscription).collect(),
        };
        self.start(Body::ConfigureStream(ConfigureStream { queue_id, stream_parameters }))
    }

    /// Replaces a reader's subscriptions, or gives the refusal.
    #[track_caller]
    pub fn try_configure(&mut self, handle: &Handle, wants: &[Want]) -> Result<(), Status> {
        let id = self.start_configure(handle, wants);
        self.outcome(id).map(drop)
    }

    /// Replaces a reader's subscriptions.
    #[track_caller]
    pub fn configure(&mut self, handle: &Handle, wants: &[Want]) {
        self.try_configure(handle, wants).expect("the configure should succeed");
    }

    /// Adds a close to what is to be sent. It is final if nothing else has the queue id open.
    pub fn start_close(&mut self, handle: &Handle, is_final: bool) -> i32 {
        self.start(Body::CloseQueue(CloseQueue { handle_parameters: handle.clone(), is_final }))
    }

    /// Undoes one open.
    #[track_caller]
    pub fn close(&mut self, handle: &Handle, is_final: bool) {
        let id = self.start_close(handle, is_final);
        self.outcome(id).expect("the close should succeed");
    }

    /// Sends a disconnect request, and checks that nothing follows the answer.
    #[track_caller]
    pub fn disconnect(mut self) {
        let id = self.start(Body::Disconnect(Empty {}));
        self.outcome(id).expect("the disconnect should succeed");
        self.connection.finish();
        while self.read() {}
    }

    /// Makes two round trips to the partition of a queue that is open for reading only, by opening and closing a
    /// writer. Afterwards all that was sent has been acted on, and what that set off in memory has arrived.
    #[track_caller]
    pub fn barrier(&mut self, reader: &Handle) {
        let queue = reader.uri.split('?').next().unwrap();
        let writer = self.open(queue, Role::Writer);
        self.close(&writer, false);
    }
}
