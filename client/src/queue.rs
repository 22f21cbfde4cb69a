//! The handle of an open queue, and the options to open one with.

use tickspool_wire::control::{Backlog, FeedOpened, OpenQueueResponse};
use tickspool_wire::{self as wire, FeedRequest};

use crate::{Position, Start, Until, Uri};

const PRIORITIES: std::ops::Range<i32> = -(1 << 30)..1 << 30;
/// With these two limits a configure request fits a control event.
const SUBSCRIPTIONS_MAX: usize = 4096;
const EXPRESSIONS_BYTES_MAX: usize = 512 << 10;

/// A queue that one client has opened. It means nothing to another client.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Queue {
    pub(crate) slot: u32,
    /// Tells this queue from a later one in the same slot.
    pub(crate) serial: u32,
}

impl Queue {
    /// A small number for indexing your own tables. They count from 0, and a closed queue's is used again.
    #[inline]
    pub fn index(self) -> usize {
        self.slot as usize
    }
}

/// What a queue held for a reader at its last open, so that the reader can tell when it has had all of that.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The sequence number of the queue's newest message, or 0.
    pub end: u64,
    /// For a reader of a stored feed: the position just before its start. For a start at a time it may be earlier, since
    /// the broker finds the exact message only as it reads.
    pub after: Option<Position>,
    /// For a consumer: how many messages its app had yet to confirm.
    pub pending: u64,
    /// For a consumer: the sequence number of the newest of those, or 0.
    pub newest_pending: u64,
    /// For a consumer: whether an earlier open had asked to [`keep`](QueueOptions::keep) the queue.
    pub was_kept: bool,
}

impl Extent {
    pub(crate) fn of(response: &OpenQueueResponse) -> Option<Self> {
        let of_feed =
            |feed: &FeedOpened| Self { end: feed.end, after: feed.after.as_ref().map(Into::into), ..Self::default() };
        let of_app = |&Backlog { messages, newest, end, was_kept }: &Backlog| Self {
            end,
            after: None,
            pending: messages,
            newest_pending: newest,
            was_kept,
        };
        response.feed.as_ref().map(of_feed).or(response.backlog.as_ref().map(of_app))
    }
}

/// The roles to take on a queue, and what to read from it.
///
/// ```
/// use tickspool_client::{QueueOptions, Subscription};
///
/// let large_trades = Subscription::matching("qty >= 1000").max_unconfirmed_messages(100);
/// let options = QueueOptions::reader().subscribe(large_trades);
/// ```
#[derive(Debug, Clone)]
pub struct QueueOptions {
    pub(crate) read: bool,
    pub(crate) write: bool,
    pub(crate) exclusive: bool,
    pub(crate) keep: bool,
    pub(crate) resumable: bool,
    pub(crate) feed: Option<FeedRequest>,
    pub(crate) subscriptions: Vec<Subscription>,
}

impl QueueOptions {
    /// To receive. For a fanout queue, name the app in the URI: `bmq://domain/queue?id=app`.
    pub fn reader() -> Self {
        Self::with_roles(true, false)
    }

    /// To post.
    pub fn writer() -> Self {
        Self::with_roles(false, true)
    }

    /// To post and to receive.
    pub fn read_write() -> Self {
        Self::with_roles(true, true)
    }

    fn with_roles(read: bool, write: bool) -> Self {
        Self { read, write, exclusive: false, keep: false, resumable: false, feed: None, subscriptions: Vec::new() }
    }

    /// Adds a subscription. A reader with none gets [`Subscription::all`].
    pub fn subscribe(mut self, subscription: Subscription) -> Self {
        self.subscriptions.push(subscription);
        self
    }

    /// Makes this a replaying reader, which starts in the past and then follows what is live. It needs a Tickspool
    /// broker, and a domain with `retention`, or with `lastValue` for [`Start::LastValues`].
    ///
    /// Such a reader takes nothing from the queue's consumers, confirms nothing, and needs no app in a fanout queue. Of
    /// its subscriptions only the expressions count, and a window of zero, which pauses it. In a stored queue it resumes
    /// by itself after a lost connection, with no gap and no repeat.
    ///
    /// ```no_run
    /// use tickspool_client::{Client, FeedEvent, QueueOptions, Start, Update};
    ///
    /// let mut client = Client::connect("127.0.0.1:30114")?;
    /// client.open("bmq://local.feed/quotes", QueueOptions::reader().start(Start::LastValues))?;
    /// loop {
    ///     match client.receive_update()? {
    ///         Update::Message(quote) => println!("{:?}", quote.properties().get("sym")),
    ///         Update::Event(_, FeedEvent::SnapshotEnd(_)) => println!("that was every symbol; the rest is live"),
    ///         Update::Event(..) => {}
    ///     }
    /// }
    /// # Ok::<(), tickspool_client::Error>(())
    /// ```
    pub fn start(mut self, start: Start) -> Self {
        self.feed.get_or_insert_default().start = start.to_wire();
        self
    }

    /// Ends a replaying reader or a broadcast listener there, with [`FeedEvent::End`](crate::FeedEvent::End).
    pub fn until(mut self, until: Until) -> Self {
        self.feed.get_or_insert_default().until = Some(until.to_wire());
        self
    }

    /// While the application is behind, it gets only the newest message of each key. It needs a domain with a `key`,
    /// and a [`start`](Self::start) unless it is broadcast. After a lost connection a key's newest message may come
    /// twice, but never an older one.
    pub fn conflate(mut self) -> Self {
        self.feed.get_or_insert_default().conflates = true;
        self
    }

    /// Makes this the app's only reader, so that even after a crash it gets messages in their order. The open is
    /// refused with [`NotReady`](crate::StatusCategory::NotReady) while there is another, and others are refused while
    /// this one is attached. It needs a Tickspool broker.
    pub fn exclusive(self) -> Self {
        Self { exclusive: true, ..self }
    }

    /// Has the broker keep the queue for good, where it would otherwise collect one that stays empty and unused. Its
    /// [positions](crate::Message::position) then keep their meaning. Other brokers ignore this.
    pub fn keep(self) -> Self {
        Self { keep: true, ..self }
    }

    /// Lets a [named producer](crate::Config::producer) go on where its last run ended, however long ago that was. It
    /// needs a Tickspool broker, and a broadcast queue must be a stored one.
    ///
    /// The broker keeps one [`Progress`](crate::Progress) for each name and queue, and [`progress`] gives it once the
    /// queue is open: all zeros at first. Each post says which progress it is [`reaching`](crate::Post::reaching), and
    /// is stored together with that, provided that the post before it was. So the queue always holds the input up to
    /// the recorded number, with no gap and no repeat. After a post has failed, close the queue and open it again.
    ///
    /// ```no_run
    /// use tickspool_client::{Client, Config, Post, Progress, QueueOptions};
    ///
    /// # let rows = ["a", "b"];
    /// let mut client = Client::connect(Config::new("127.0.0.1:30114").producer("nightly-export"))?;
    /// let queue = client.open("bmq://local.priority/rows", QueueOptions::writer().resumable())?;
    /// let stored = client.progress(queue).unwrap_or_default().number;
    /// for (number, row) in (1..).zip(rows).skip(stored as usize) {
    ///     // A running hash of the rows, in place of the number, would also tell this input from another.
    ///     client.post(queue, Post::new(row).reaching(Progress { number, digest: number }))?;
    /// }
    /// client.close()?;
    /// # Ok::<(), tickspool_client::Error>(())
    /// ```
    ///
    /// [`progress`]: crate::Client::progress
    pub fn resumable(self) -> Self {
        Self { resumable: true, ..self }
    }

    pub(crate) fn validate(&self, uri: &Uri, has_producer_name: bool) -> Result<(), &'static str> {
        if self.write && uri.app_id().is_some() {
            Err("a writer takes no ?id=; open the bare URI to post, and the app's to read")
        } else if !self.read && !self.subscriptions.is_empty() {
            Err("only a reader has subscriptions")
        } else if !self.read && self.exclusive {
            Err("only a reader can be exclusive")
        } else if !self.read && self.feed.is_some() {
            Err("only a reader has a start or an end, or conflates")
        } else if self.exclusive && self.feed.is_some() {
            Err("a reader of a feed keeps nothing from other readers, so it cannot be exclusive")
        } else if self.feed.is_some_and(|feed| feed.start == wire::Start::Sequence(0)) {
            Err("sequence numbers count from 1; use Start::Oldest for the oldest message that is kept")
        } else if self.resumable && !(self.write && has_producer_name) {
            Err("only a writer with a name is resumable; set Config::producer")
        } else {
            Subscription::validate(&self.subscriptions)
        }
    }
}

/// Which messages a reader wants, how many at a time, and with what priority.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subscription {
    pub(crate) expression: Option<String>,
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
    pub(crate) priority: i32,
}

impl Subscription {
    /// Every message, with a window of 1,000 messages and 32 MiB, at priority 0.
    pub fn all() -> Self {
        Self { expression: None, messages: 1000, bytes: 32 << 20, priority: 0 }
    }

    /// Like [`all`](Self::all), for messages whose properties satisfy `expression`, such as `sym == "VOD.L"`.
    pub fn matching(expression: impl Into<String>) -> Self {
        Self { expression: Some(expression.into()), ..Self::all() }
    }

    /// The broker pauses once this many messages are unconfirmed. Zero pauses it at once.
    pub fn max_unconfirmed_messages(self, messages: u64) -> Self {
        Self { messages, ..self }
    }

    /// The broker pauses once this many bytes are unconfirmed. Zero pauses it at once.
    pub fn max_unconfirmed_bytes(self, bytes: u64) -> Self {
        Self { bytes, ..self }
    }

    /// Only the consumers with the highest priority are served. It lies between -2^30 and 2^30 - 1.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    pub(crate) fn validate(subscriptions: &[Self]) -> Result<(), &'static str> {
        let expressions = || subscriptions.iter().filter_map(|subscription| subscription.expression.as_deref());
        let fault = if subscriptions.iter().any(|subscription| !PRIORITIES.contains(&subscription.priority)) {
            "a priority must lie between -1073741824 and 1073741823"
        } else if expressions().any(|expression| expression.trim().is_empty()) {
            "an expression is empty; use Subscription::all to match everything"
        } else if subscriptions.len() > SUBSCRIPTIONS_MAX {
            "a queue takes at most 4,096 subscriptions"
        } else if expressions().map(str::len).sum::<usize>() > EXPRESSIONS_BYTES_MAX {
            "a queue's expressions may have 512 KiB in all"
        } else {
            return Ok(());
        };
        Err(fault)
    }
}
