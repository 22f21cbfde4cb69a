//! The task that owns a split client: it carries out the handles' commands, and hands out what the broker sends.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use super::acks::Promises;
use super::command::{Answer, Command, Request, Work};
use super::lender::Lender;
use super::link::Shared;
use super::rings::Rings;
use crate::driver::asynchronous::AsyncClient;
use crate::{Error, Event, Queue, QueueOptions};

const COMMANDS_PER_TURN_MAX: usize = 1024;

pub(super) struct Task {
    client: AsyncClient,
    inbox: Inbox,
    shared: Arc<Shared>,
    /// A post that the client had no room for, and all the work that came after it.
    blocked: VecDeque<Work>,
    /// The room of the posts that have been taken in this turn.
    room_freed: usize,
    promises: Promises,
    /// Who waits for each queue's open, configure or close.
    requests: FxHashMap<Queue, Vec<Answer>>,
    lender: Lender,
    /// Once a close has been asked for: how long blocked work may hold it up.
    close_by: Option<Duration>,
}

struct Inbox {
    channel: mpsc::UnboundedReceiver<Command>,
    commands: Vec<Command>,
    /// Every handle is gone.
    is_abandoned: bool,
}

impl Inbox {
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_abandoned {
            return Poll::Pending;
        }
        self.channel.poll_recv_many(cx, &mut self.commands, COMMANDS_PER_TURN_MAX).map(|count| {
            self.is_abandoned = count == 0;
            self.commands.extend(self.is_abandoned.then_some(Command::Close));
        })
    }
}

impl Task {
    pub(super) fn new(
        client: AsyncClient,
        channel: mpsc::UnboundedReceiver<Command>,
        shared: Arc<Shared>,
        lender: Lender,
    ) -> Self {
        let inbox = Inbox { channel, commands: Vec::new(), is_abandoned: false };
        let (blocked, room_freed, promises, requests, close_by) = Default::default();
        Self { client, inbox, shared, blocked, room_freed, promises, requests, lender, close_by }
    }

    pub(super) async fn run(mut self) {
        let outcome = loop {
            let progress = self.client.turn() | self.hand_out();
            if let Some(outcome) = self.client.protocol().outcome() {
                break outcome.clone();
            }
            if let Err(error) = self.wait(progress).await {
                self.client.protocol().finish(Err(error));
            }
            self.carry_out_commands();
        };
        self.fail_blocked();
        let failure = self.promises.oldest_unseen_failure().and_then(|slot| slot.take_failure());
        // A handle that finds the task gone must find the cause here, so a lost connection comes before a failed post.
        let _ = self.shared.outcome.set(outcome.and(failure.map_or(Ok(()), Err)));
    }

    /// Takes the commands that have come. With neither those nor `progress`, it waits for them or for the connection.
    async fn wait(&mut self, progress: bool) -> Result<(), Error> {
        let Self { client, inbox, shared, blocked, close_by, .. } = self;
        if progress || !shared.rings.may_sleep() {
            shared.rings.note_awake();
            tokio::task::yield_now().await;
            let _ = poll_fn(|cx| Poll::Ready(inbox.poll_fill(cx))).await;
            return Ok(());
        }
        let mut idle = pin!(client.idle(close_by.filter(|_| !blocked.is_empty())));
        let woken =
            poll_fn(|cx| if inbox.poll_fill(cx).is_ready() { Poll::Ready(Ok(())) } else { idle.as_mut().poll(cx) });
        let outcome = woken.await;
        shared.rings.note_awake();
        outcome
    }

    /// The commands have been taken before the confirms are counted, and those before the posts. So nothing is carried out
    /// ahead of a post that came before it, and no command ahead of such a confirm.
    fn carry_out_commands(&mut self) {
        while let Some(work) = self.blocked.pop_front() {
            if let Some(work) = self.try_work(work) {
                self.blocked.push_front(work);
                break;
            }
        }
        let shared = Arc::clone(&self.shared);
        let Rings { posts, confirms, .. } = &shared.rings;
        let confirm_count = confirms.len();
        // This ends, since no room is given back meanwhile.
        while let Some(post) = posts.pop() {
            self.do_in_order(Work::Post(post));
        }
        for delivery in std::iter::from_fn(|| confirms.pop()).take(confirm_count) {
            self.do_in_order(Work::Confirm(delivery));
        }
        let mut commands = std::mem::take(&mut self.inbox.commands);
        for command in commands.drain(..) {
            match command {
                Command::InOrder(work) => self.do_in_order(work),
                Command::Wake => {}
                Command::Refill(buffer) => self.lender.note_refill(buffer),
                Command::Close => {
                    let engine = &self.client.engine;
                    self.close_by.get_or_insert(engine.now() + engine.protocol.config().close_timeout);
                    self.shared.room.close();
                }
            }
        }
        self.inbox.commands = commands;
        if self.room_freed > 0 {
            self.shared.room.add_permits(std::mem::take(&mut self.room_freed));
        }
        if let Some(close_by) = self.close_by {
            let now = self.client.engine.now();
            if self.blocked.is_empty() || !self.client.is_connected() || now >= close_by {
                self.client.protocol().stop(now);
            }
        }
    }

    #[inline(always)]
    fn do_in_order(&mut self, work: Work) {
        if let Some(work) = if self.blocked.is_empty() { self.try_work(work) } else { Some(work) } {
            self.blocked.push_back(work);
        }
    }

    /// Gives the work back if it must wait for room.
    #[inline(always)]
    fn try_work(&mut self, work: Work) -> Option<Work> {
        let protocol = self.client.protocol();
        match work {
            Work::Post(post) => {
                let outcome = post.post_to(protocol);
                if let Err(Error::Full | Error::AcksNotTaken) = outcome {
                    return Some(Work::Post(post));
                }
                self.room_freed += post.room() as usize;
                match outcome {
                    Ok(token) => self.promises.add(token, post.promise),
                    Err(error) => self.promises.refuse(post.promise, error),
                }
            }
            // These fail only where the message comes again anyway.
            Work::Confirm(delivery) => drop(protocol.confirm(delivery)),
            Work::Reject(delivery) => drop(protocol.reject(delivery)),
            Work::Request(request, answer) => self.begin_request(*request, answer),
            Work::WaitForAcks(answer) => self.promises.add_barrier(answer),
            Work::StopReading => self.stop_reading(),
        }
        None
    }

    #[cold]
    fn begin_request(&mut self, request: Request, answer: Answer) {
        let (now, protocol) = (self.client.engine.now(), self.client.protocol());
        let begun = match request {
            Request::OpenWriter(uri) => match protocol.writer_of(&uri) {
                Some((queue, true)) => return drop(answer.send(Ok(queue))),
                Some((queue, false)) => Ok(queue),
                None => protocol.open(now, &uri, QueueOptions::writer()),
            },
            Request::Open(uri, options) => {
                let is_read = options.read;
                protocol.open(now, &uri, options).inspect(|&queue| {
                    if is_read {
                        self.lender.note_reading(queue);
                    }
                })
            }
            Request::Configure(queue, subscriptions) => protocol.configure(now, queue, subscriptions).map(|()| queue),
            Request::CloseQueue(queue) => protocol.close_queue(now, queue).map(|()| {
                self.lender.note_closed(queue);
                queue
            }),
        };
        match begun {
            Ok(queue) => self.requests.entry(queue).or_default().push(answer),
            Err(error) => drop(answer.send(Err(error))),
        }
    }

    /// A queue that is busy with another request is left as it is, until the connection closes.
    fn stop_reading(&mut self) {
        let (now, protocol) = (self.client.engine.now(), self.client.protocol());
        for (queue, is_written) in protocol.readers() {
            let begun = if is_written { protocol.configure(now, queue, []) } else { protocol.close_queue(now, queue) };
            if begun.is_ok() {
                self.requests.entry(queue).or_default();
            }
        }
    }

    /// Returns whether any post got its result, which may have made room for blocked work.
    fn hand_out(&mut self) -> bool {
        let protocol = self.client.protocol();
        let mut has_acks = false;
        while let Some(ack) = protocol.next_ack() {
            self.promises.resolve(&ack);
            has_acks = true;
        }
        self.promises.release_barriers(protocol.unacked());
        while let Some(event) = protocol.next_event() {
            match &event {
                Event::Completed { queue, result } => {
                    if let Some(answers) = self.requests.remove(queue) {
                        answers.into_iter().for_each(|answer| drop(answer.send(result.clone().map(|()| *queue))));
                        continue;
                    }
                }
                Event::ConnectionLost { .. } => self.lender.note_connection_lost(),
                Event::QueueLost { queue, error } => self.lender.note_queue_lost(*queue, error),
                _ => {}
            }
            let _ = self.shared.events.send(event);
        }
        self.lender.lend(protocol);
        // Taking messages may have left output that lets a feed go on.
        self.client.write();
        has_acks && !self.blocked.is_empty()
    }

    fn fail_blocked(&mut self) {
        for work in std::mem::take(&mut self.blocked) {
            if let Work::Post(post) = work {
                self.promises.refuse(post.promise, Error::Stopped);
            }
        }
    }
}

/// This also runs if the runtime drops the task, so that nobody waits for what will never come.
impl Drop for Task {
    fn drop(&mut self) {
        self.shared.room.close();
        self.inbox.channel.close();
        self.shared.rings.abandon();
    }
}
