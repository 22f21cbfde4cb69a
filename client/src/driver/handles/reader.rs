//! The handle that receives, and the messages that it gives.

use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use tokio::sync::{broadcast, mpsc};

use super::command::{Command, Request, Work};
use super::lender::{Lent, Loan, News};
use super::link::Link;
use crate::driver::asynchronous::AsyncClient;
use crate::{Config, Delivery, Error, Event, FeedEvent, Message, Queue, QueueOptions, Subscription, Uri};

/// A [`Stream`] of the messages of every queue that its connection reads.
///
/// It ends when each of those has reached its [`Until`](crate::Until) or is closed, and when the connection ends for
/// good. An error concerns one message or one queue, unless the end follows it. Once the reader and all its messages are
/// dropped, its queues are closed, or paused if they are open for posts too.
///
/// Waiting for an item is **safe to cancel:** no message is taken then.
///
/// ```no_run
/// use futures_lite::StreamExt;
/// use tickspool_client::{QueueOptions, Reader};
///
/// # async fn example() -> Result<(), tickspool_client::Error> {
/// let mut orders = Reader::connect("127.0.0.1:30114", "bmq://local.priority/orders", QueueOptions::reader()).await?;
/// while let Some(order) = orders.try_next().await? {
///     tokio::spawn(async move {
///         println!("{:?}", order.payload());
///         order.confirm();
///     });
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Reader {
    lease: Arc<Lease>,
    news: mpsc::UnboundedReceiver<News>,
    loan: Loan,
    state: State,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    HandingOut,
    AwaitingLoan,
    Ended,
}

/// Keeps the queues open for as long as the reader, or a message that is still to be confirmed, has a share of it.
#[derive(Debug)]
struct Lease(Link);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.send(Command::InOrder(Work::StopReading));
    }
}

impl Reader {
    pub(super) fn new(link: Link, news: mpsc::UnboundedReceiver<News>) -> Self {
        Self { lease: Arc::new(Lease(link)), news, loan: Loan::new(), state: State::HandingOut }
    }

    /// Makes a connection that reads one queue. To post on it too, use [`AsyncClient::split`].
    ///
    /// **Safe to cancel.**
    pub async fn connect(
        config: impl Into<Config>,
        uri: impl AsRef<str>,
        options: QueueOptions,
    ) -> Result<Self, Error> {
        let (_, reader) = AsyncClient::connect(config).await?.split();
        reader.open(uri, options).await.map(|_| reader)
    }

    /// Opens one more queue, creating it if need be.
    ///
    /// **If cancelled** it still takes effect, and each of its messages names the [`queue`](Message::queue).
    pub async fn open(&self, uri: impl AsRef<str>, options: QueueOptions) -> Result<Queue, Error> {
        self.lease.0.request(Request::Open(Uri::parse(uri.as_ref())?, options)).await
    }

    /// Replaces a queue's subscriptions; none pauses it. If the broker refuses, the old ones stay.
    ///
    /// **If cancelled** it still takes effect.
    pub async fn configure(
        &self,
        queue: Queue,
        subscriptions: impl IntoIterator<Item = Subscription>,
    ) -> Result<(), Error> {
        self.lease.0.request(Request::Configure(queue, subscriptions.into_iter().collect())).await.map(drop)
    }

    /// Closes a queue. Its unconfirmed messages go back to the broker.
    ///
    /// **If cancelled** it still takes effect.
    pub async fn close_queue(&self, queue: Queue) -> Result<(), Error> {
        self.lease.0.request(Request::CloseQueue(queue)).await.map(drop)
    }

    /// Like the stream, but also gives [feed events](FeedEvent), in order with the messages.
    ///
    /// **Safe to cancel:** no message is taken then.
    pub async fn next_update(&mut self) -> Option<Result<ReceivedUpdate, Error>> {
        std::future::poll_fn(|cx| self.poll_update(cx)).await
    }

    /// What to confirm or reject a message with that has no [`Received`], such as an [`Error::Unreadable`] one.
    pub fn confirmer(&self, delivery: Delivery) -> Confirmer {
        Confirmer { delivery, lease: Some(Arc::clone(&self.lease)) }
    }

    /// The connection's changes of state from now on, and the feed events that the stream passes over. A listener that is
    /// 256 behind loses the oldest.
    pub fn events(&self) -> broadcast::Receiver<Event> {
        self.lease.0.events()
    }

    /// Closes the connection for every handle, once the confirms so far are sent.
    ///
    /// **Safe to cancel:** the close goes on, and another call gives its result.
    pub async fn close(&self) -> Result<(), Error> {
        self.lease.0.close().await
    }

    /// What [`next_update`](Self::next_update) polls.
    #[inline(always)]
    pub fn poll_update(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<ReceivedUpdate, Error>>> {
        Poll::Ready(ready!(self.poll_lent(cx)).map(|lent| match lent {
            Lent::Message { message, needs_confirm } => {
                Ok(ReceivedUpdate::Message(self.hand_out(message, needs_confirm)))
            }
            Lent::Event(queue, event) => Ok(ReceivedUpdate::Event(queue, event)),
            Lent::Fault(error) => Err(*error),
        }))
    }

    #[inline(always)]
    fn poll_lent(&mut self, cx: &mut Context<'_>) -> Poll<Option<Lent>> {
        if self.loan.is_empty() || !self.news.is_empty() {
            ready!(self.take_news(cx));
        }
        Poll::Ready(self.loan.pop_front())
    }

    #[inline(always)]
    fn hand_out(&self, message: Message, needs_confirm: bool) -> Received {
        let lease = needs_confirm.then(|| Arc::clone(&self.lease));
        Received { confirmer: Confirmer { delivery: message.delivery(), lease }, message }
    }

    /// Drops what the task has called back, and asks for more if that leaves nothing. If it leaves the loan empty, the
    /// stream ends.
    #[inline(never)]
    fn take_news(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.state != State::Ended {
            if self.loan.is_empty() && self.state == State::HandingOut {
                self.lease.0.send(Command::Refill(std::mem::take(&mut self.loan)));
                self.state = State::AwaitingLoan;
            }
            if !self.loan.is_empty() && self.news.is_empty() {
                break;
            }
            match ready!(self.news.poll_recv(cx)) {
                Some(News::Loan(loan)) => {
                    (self.loan, self.state) = (loan, State::HandingOut);
                    if self.loan.is_empty() {
                        break;
                    }
                }
                Some(News::ConnectionLost) => {
                    self.loan.retain(|lent| !matches!(lent, Lent::Message { needs_confirm: true, .. }))
                }
                Some(News::QueueClosed(closed)) => self.loan.retain(|lent| match lent {
                    Lent::Message { message: Message { queue, .. }, .. } | Lent::Event(queue, _) => *queue != closed,
                    Lent::Fault(_) => true,
                }),
                Some(News::End) | None => {
                    let cause = Some(self.lease.0.cause_of_end()).filter(|cause| *cause != Error::Stopped);
                    (self.loan, self.state) =
                        (cause.map(Box::new).map(Lent::Fault).into_iter().collect(), State::Ended);
                }
            }
        }
        Poll::Ready(())
    }
}

impl Stream for Reader {
    type Item = Result<Received, Error>;

    #[inline(always)]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            return Poll::Ready(match ready!(self.poll_lent(cx)) {
                Some(Lent::Message { message, needs_confirm }) => Some(Ok(self.hand_out(message, needs_confirm))),
                Some(Lent::Event(queue, event)) => {
                    self.lease.0.announce(Event::passed_over(queue, event));
                    continue;
                }
                Some(Lent::Fault(error)) => Some(Err(*error)),
                None => None,
            });
        }
    }
}

/// An [`Update`](crate::Update) from a [`Reader`].
#[derive(Debug)]
pub enum ReceivedUpdate {
    /// A message.
    Message(Received),
    /// An event of this queue, which comes after every message that was taken before it.
    Event(Queue, FeedEvent),
}

/// A [`Message`] that can confirm itself, from any task. If it is dropped without that, it is rejected.
#[derive(Debug)]
pub struct Received {
    message: Message,
    confirmer: Confirmer,
}

impl Received {
    /// See [`Confirmer::confirm`].
    #[inline(always)]
    pub fn confirm(self) {
        self.confirmer.confirm();
    }

    /// See [`Confirmer::reject`].
    pub fn reject(self) {
        self.confirmer.reject();
    }

    /// The two apart, to keep the message after its confirm, or to confirm it later without keeping its bytes.
    #[inline(always)]
    pub fn split(self) -> (Message, Confirmer) {
        (self.message, self.confirmer)
    }
}

impl Deref for Received {
    type Target = Message;

    #[inline(always)]
    fn deref(&self) -> &Message {
        &self.message
    }
}

/// Confirms or rejects one message. For a listener or a replay, neither does anything.
///
/// Dropping it rejects the message. So one whose task panics or is cancelled comes again, and ends as a dead letter if it
/// always does.
#[derive(Debug)]
pub struct Confirmer {
    delivery: Delivery,
    lease: Option<Arc<Lease>>,
}

impl Confirmer {
    /// Tells the broker that the message is done with. If the connection is lost first, the message comes again.
    #[inline(always)]
    pub fn confirm(mut self) {
        if let Some(lease) = self.lease.take() {
            lease.0.confirm(self.delivery);
        }
    }

    /// Gives the message back, which counts as a failed attempt. A broker without the REJECT extension takes it back when
    /// its queue is closed.
    pub fn reject(self) {
        drop(self);
    }

    /// Leaves the message unconfirmed until its queue is closed, and counts no failed attempt.
    pub fn hold(mut self) {
        self.lease = None;
    }
}

impl Drop for Confirmer {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.0.send(Command::InOrder(Work::Reject(self.delivery)));
        }
    }
}
