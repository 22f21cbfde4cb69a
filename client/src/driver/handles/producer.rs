//! The handle that posts.

use std::cell::Cell;

use tokio::sync::broadcast;

use super::acks::PendingAck;
use super::command::{Request, Work};
use super::link::Link;
use super::queued_post::QueuedPost;
use crate::driver::asynchronous::AsyncClient;
use crate::{Config, Error, Event, Guid, Post, Queue, Uri};

/// A loop of posts looks this often whether it should let other tasks run.
const POSTS_PER_CHECK: u32 = 32;
/// It lets the connection's task run once this many posts wait. Fewer would not pay for a write, and many more would have
/// left the CPU's cache by then.
const POSTS_PER_WRITE: usize = 1024;

/// Posts from any number of tasks over one connection. Clones are cheap, and the posts of one task keep their order.
///
/// The connection's task does the writing, so posts leave as soon as the runtime runs that.
///
/// ```
/// # mod mock { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/mock.rs")); }
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tickspool_client::Error> {
/// # let broker = mock::Broker::start();
/// # let address = broker.address();
/// use tickspool_client::Producer;
///
/// let producer = Producer::connect(address).await?;
/// let trades = producer.open("bmq://local.priority/trades").await?;
/// let first = producer.post(trades, "VOD.L 300 @ 101.25").await?; // waits only for room
/// let second = producer.post(trades, "VOD.L 200 @ 101.50").await?;
/// println!("stored {} and {}", first.await?.guid, second.await?.guid);
/// producer.close().await
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Producer {
    link: Link,
}

impl Producer {
    pub(super) fn new(link: Link) -> Self {
        Self { link }
    }

    /// Makes a connection that only posts. To read on it too, use [`AsyncClient::split`].
    ///
    /// **Safe to cancel.**
    pub async fn connect(config: impl Into<Config>) -> Result<Self, Error> {
        Ok(AsyncClient::connect(config).await?.split().0)
    }

    /// The queue to post to at this URI. The first call opens it, and creates it if need be.
    ///
    /// **Safe to cancel:** the open goes on, and the next call gives its queue.
    pub async fn open(&self, uri: impl AsRef<str>) -> Result<Queue, Error> {
        self.link.request(Request::OpenWriter(Uri::parse(uri.as_ref())?)).await
    }

    /// Posts a message, and gives a future of its ACK. With the buffer full, it waits for [`Config::post_timeout`] and
    /// then gives [`Error::Full`].
    ///
    /// **Safe to cancel:** nothing is posted then.
    #[inline]
    pub async fn post<'a>(&self, queue: Queue, post: impl Into<Post<'a>>) -> Result<PendingAck, Error> {
        let post = post.into();
        thread_local!(static POSTS: Cell<u32> = const { Cell::new(0) });
        if POSTS.replace(POSTS.get().wrapping_add(1)).is_multiple_of(POSTS_PER_CHECK) {
            match self.link.posts_waiting() {
                POSTS_PER_WRITE.. => tokio::task::yield_now().await,
                _ => tokio::task::coop::consume_budget().await,
            }
        }
        match self.try_post(queue, post) {
            Err(Error::Full) => Box::pin(self.post_owned(queue, post)).await,
            posted => posted,
        }
    }

    /// Like [`post`](Self::post), but it copies the message at once, and its future borrows nothing.
    ///
    /// **Safe to cancel:** nothing is posted then.
    pub fn post_owned(&self, queue: Queue, post: Post<'_>) -> impl Future<Output = Result<PendingAck, Error>> + use<> {
        let (link, queued) = (self.link.clone(), QueuedPost::new(queue, &post));
        async move {
            let (queued, ack) = queued?;
            link.reserve(queued.room()).await?;
            link.post(queued);
            Ok(ack)
        }
    }

    /// Like [`post`](Self::post), for code that cannot wait. With the buffer full, it gives [`Error::Full`] at once.
    #[inline(always)]
    pub fn try_post<'a>(&self, queue: Queue, post: impl Into<Post<'a>>) -> Result<PendingAck, Error> {
        let (queued, ack) = QueuedPost::new(queue, &post.into())?;
        if !self.link.try_reserve(queued.room())? {
            return Err(Error::Full);
        }
        self.link.post(queued);
        Ok(ack)
    }

    /// Posts one message and waits for its ACK. Any result but success is an error.
    ///
    /// **If cancelled** the message may have been posted. With a [`Post::key`], it is safe to send again.
    pub async fn send<'a>(&self, queue: Queue, post: impl Into<Post<'a>>) -> Result<Guid, Error> {
        Ok(self.post(queue, post).await?.await?.guid)
    }

    /// Waits until every earlier post, of any clone, has its result. It gives the oldest failure that no future has
    /// given; call it again for the next. It keeps up to 1,024 of those.
    ///
    /// **Safe to cancel.**
    pub async fn wait_for_acks(&self) -> Result<(), Error> {
        let failure = self.link.ask(Work::WaitForAcks).await?;
        failure.and_then(|slot| slot.take_failure()).map_or(Ok(()), Err)
    }

    /// Closes a queue for every clone, once its posts are acknowledged.
    ///
    /// **If cancelled** it still takes effect.
    pub async fn close_queue(&self, queue: Queue) -> Result<(), Error> {
        self.link.request(Request::CloseQueue(queue)).await.map(drop)
    }

    /// The connection's changes of state from now on. A listener that is 256 behind loses the oldest.
    pub fn events(&self) -> broadcast::Receiver<Event> {
        self.link.events()
    }

    /// Closes the connection for every handle, as [`Client::close`](crate::Client::close) does.
    ///
    /// **Safe to cancel:** the close goes on, and another call gives its result.
    pub async fn close(&self) -> Result<(), Error> {
        self.link.close().await
    }
}
