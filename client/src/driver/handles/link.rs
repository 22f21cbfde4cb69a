//! A handle's way to the connection's task.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{Semaphore, TryAcquireError, broadcast, mpsc, oneshot};

use super::command::{Command, Request, Work};
use super::queued_post::{QUEUED_BYTES_MAX, QueuedPost};
use super::rings::Rings;
use crate::{Delivery, Error, Event, Queue};

/// A listener that falls further behind than this loses the oldest events.
const EVENTS_MAX: usize = 256;

#[derive(Debug, Clone)]
pub(super) struct Link {
    /// Verdicts on messages in it are bounded by the windows, and the rest by the callers that wait.
    commands: mpsc::UnboundedSender<Command>,
    shared: Arc<Shared>,
}

/// What the task and the handles both have.
#[derive(Debug)]
pub(super) struct Shared {
    /// A permit for each byte of posts that may be on their way to the task. It is closed with the connection.
    pub(super) room: Semaphore,
    pub(super) rings: Rings,
    pub(super) events: broadcast::Sender<Event>,
    /// What `close` reports. It is set before the task drops its end of the channel.
    pub(super) outcome: OnceLock<Result<(), Error>>,
    post_timeout: Duration,
}

impl Link {
    pub(super) fn new(post_timeout: Duration) -> (Self, mpsc::UnboundedReceiver<Command>) {
        let (commands, receiver) = mpsc::unbounded_channel();
        let (room, events) = (Semaphore::new(QUEUED_BYTES_MAX as usize), broadcast::Sender::new(EVENTS_MAX));
        (
            Self {
                commands,
                shared: Arc::new(Shared { room, rings: Rings::new(), events, outcome: OnceLock::new(), post_timeout }),
            },
            receiver,
        )
    }

    pub(super) fn shared(&self) -> Arc<Shared> {
        Arc::clone(&self.shared)
    }

    pub(super) fn events(&self) -> broadcast::Receiver<Event> {
        self.shared.events.subscribe()
    }

    pub(super) fn announce(&self, event: Event) {
        let _ = self.shared.events.send(event);
    }

    /// A command for a task that has ended is dropped, which tells whoever waits for it.
    pub(super) fn send(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    pub(super) fn posts_waiting(&self) -> usize {
        self.shared.rings.posts.len()
    }

    /// The post must have taken its room.
    #[inline(always)]
    pub(super) fn post(&self, post: QueuedPost) {
        assert!(self.shared.rings.posts.push(post).is_ok(), "the ring has a place for each post that has room");
        self.wake();
    }

    #[inline(always)]
    pub(super) fn confirm(&self, delivery: Delivery) {
        match self.shared.rings.confirms.push(delivery) {
            Ok(()) => self.wake(),
            Err(delivery) => self.send(Command::InOrder(Work::Confirm(delivery))),
        }
    }

    #[inline(always)]
    fn wake(&self) {
        if self.shared.rings.take_wake() && self.commands.send(Command::Wake).is_err() {
            self.shared.rings.abandon();
        }
    }

    /// Takes room for a post, which the task gives back. While there is room, that is one atomic step.
    #[inline]
    pub(super) fn try_reserve(&self, bytes: u32) -> Result<bool, Error> {
        match self.shared.room.try_acquire_many(bytes).map(|permits| permits.forget()) {
            Ok(()) => Ok(true),
            Err(TryAcquireError::NoPermits) => Ok(false),
            Err(TryAcquireError::Closed) => Err(self.cause_of_end()),
        }
    }

    pub(super) async fn reserve(&self, bytes: u32) -> Result<(), Error> {
        let permits = tokio::time::timeout(self.shared.post_timeout, self.shared.room.acquire_many(bytes)).await;
        permits.map_err(|_| Error::Full)?.map(|permits| permits.forget()).map_err(|_| self.cause_of_end())
    }

    pub(super) async fn ask<T>(&self, question: impl FnOnce(oneshot::Sender<T>) -> Work) -> Result<T, Error> {
        let (answer, answered) = oneshot::channel();
        self.send(Command::InOrder(question(answer)));
        answered.await.map_err(|_| self.cause_of_end())
    }

    pub(super) async fn request(&self, request: Request) -> Result<Queue, Error> {
        self.ask(|answer| Work::Request(Box::new(request), answer)).await?
    }

    pub(super) async fn close(&self) -> Result<(), Error> {
        self.send(Command::Close);
        self.commands.closed().await;
        self.shared.outcome.get().cloned().unwrap_or(Err(Error::Stopped))
    }

    pub(super) fn cause_of_end(&self) -> Error {
        match self.shared.outcome.get() {
            Some(Err(error @ (Error::ConnectionLost(_) | Error::System(_)))) => error.clone(),
            _ => Error::Stopped,
        }
    }
}
