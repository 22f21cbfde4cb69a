//! How the result of each post reaches the future that waits for it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use atomic_waker::AtomicWaker;
use tokio::sync::oneshot;

use crate::{Ack, AckCause, AckStatus, Error, Guid, Queue, Token};

/// This many posts share an allocation.
const CELLS_PER_BLOCK: usize = 256;
/// Further failures reach only their own futures.
const UNSEEN_FAILURES_MAX: usize = 1024;

/// The states of a cell. Only its future makes it `AWAITED`, and only its promise moves it on from those first two.
const OPEN: u8 = 0;
const AWAITED: u8 = 1;
const STORED: u8 = 2;
const DUPLICATE: u8 = 3;
const FAILED: u8 = 4;

/// A success is kept in plain words, so that giving it takes one atomic exchange. That publishes the other fields.
#[derive(Debug, Default)]
struct Cell {
    state: AtomicU8,
    token: AtomicU64,
    guid: [AtomicU64; 2],
    failure: OnceLock<Box<Error>>,
    /// Whether the application has been told of its failure.
    is_seen: AtomicBool,
    waker: AtomicWaker,
}

/// The place for one post's result.
#[derive(Clone)]
pub(super) struct Slot {
    block: Arc<[Cell; CELLS_PER_BLOCK]>,
    index: usize,
}

impl Slot {
    #[inline(always)]
    fn new() -> Self {
        thread_local!(static NEXT: RefCell<Slot> = RefCell::new(Slot::first_of_block()));
        NEXT.with_borrow_mut(|next| {
            if next.index == CELLS_PER_BLOCK {
                *next = Self::first_of_block();
            }
            let slot = next.clone();
            next.index += 1;
            slot
        })
    }

    #[cold]
    fn first_of_block() -> Self {
        Self { block: Arc::new(std::array::from_fn(|_| Cell::default())), index: 0 }
    }

    #[inline]
    fn cell(&self) -> &Cell {
        &self.block[self.index]
    }

    /// The failure, if there has been one. It counts as reported from then on.
    pub(super) fn take_failure(&self) -> Option<Error> {
        let error = self.cell().failure.get()?;
        self.cell().is_seen.store(true, Ordering::Relaxed);
        Some(Error::clone(error))
    }
}

impl std::fmt::Debug for Slot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.cell().fmt(f)
    }
}

/// The result of a [`post`](super::Producer::post): its ACK, or else an error such as [`Error::PostFailed`].
///
/// **Safe to cancel**, and to drop: the post goes on. A failure that no future has given is reported by
/// [`wait_for_acks`](super::Producer::wait_for_acks) or [`close`](super::Producer::close).
#[derive(Debug)]
pub struct PendingAck {
    slot: Slot,
    queue: Queue,
}

impl PendingAck {
    /// The result, if it has come.
    #[inline(always)]
    pub fn result(&self) -> Option<Result<Ack, Error>> {
        let cell = self.slot.cell();
        let cause = match cell.state.load(Ordering::Acquire) {
            STORED => None,
            DUPLICATE => Some(AckCause::Duplicate),
            FAILED => return self.slot.take_failure().map(Err),
            _ => return None,
        };
        let [low, high] = cell.guid.each_ref().map(|half| u128::from(half.load(Ordering::Relaxed)));
        let (token, guid) = (Token(cell.token.load(Ordering::Relaxed)), Guid((high << 64 | low).to_le_bytes()));
        Some(Ok(Ack { token, queue: self.queue, guid, status: AckStatus::Success, cause, is_in_doubt: false }))
    }

    /// What the future does, through a shared reference. Only the last waker that it was given is woken.
    #[inline(always)]
    pub fn poll_result(&self, cx: &mut Context<'_>) -> Poll<Result<Ack, Error>> {
        if let Some(result) = self.result() {
            return Poll::Ready(result);
        }
        let cell = self.slot.cell();
        cell.waker.register(cx.waker());
        // Either the promise sees this and wakes us, or we see its result below.
        let _ = cell.state.compare_exchange(OPEN, AWAITED, Ordering::AcqRel, Ordering::Acquire);
        self.result().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Future for PendingAck {
    type Output = Result<Ack, Error>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_result(cx)
    }
}

/// The task's side of a [`PendingAck`]. If it is dropped unused, the client has stopped.
#[derive(Debug)]
pub(super) struct Promise(Slot);

impl Promise {
    #[inline(always)]
    pub(super) fn new(queue: Queue) -> (Self, PendingAck) {
        let slot = Slot::new();
        (Self(slot.clone()), PendingAck { slot, queue })
    }

    #[inline(always)]
    fn succeed(&self, ack: &Ack) {
        let (cell, guid) = (self.0.cell(), u128::from_le_bytes(ack.guid.0));
        cell.token.store(ack.token.index(), Ordering::Relaxed);
        cell.guid[0].store(guid as u64, Ordering::Relaxed);
        cell.guid[1].store((guid >> 64) as u64, Ordering::Relaxed);
        self.publish(if ack.is_duplicate() { DUPLICATE } else { STORED });
    }

    #[cold]
    fn fail(&self, error: Error) {
        self.0.cell().failure.get_or_init(|| Box::new(error));
        self.publish(FAILED);
    }

    #[inline(always)]
    fn publish(&self, state: u8) {
        if self.0.cell().state.swap(state, Ordering::AcqRel) == AWAITED {
            self.0.cell().waker.wake();
        }
    }
}

impl Drop for Promise {
    #[inline(always)]
    fn drop(&mut self) {
        if matches!(self.0.cell().state.load(Ordering::Relaxed), OPEN | AWAITED) {
            self.fail(Error::Stopped);
        }
    }
}

/// The posts that the client has taken, by token, and the calls that wait for all of them.
#[derive(Debug, Default)]
pub(super) struct Promises {
    /// The oldest is still open.
    by_token: VecDeque<Option<Promise>>,
    first_token: u64,
    open_count: usize,
    unseen_failures: VecDeque<Slot>,
    /// Each waits for the posts below its token.
    barriers: VecDeque<(u64, oneshot::Sender<Option<Slot>>)>,
}

impl Promises {
    /// Tokens are consecutive, since only the task posts.
    #[inline]
    pub(super) fn add(&mut self, token: Token, promise: Promise) {
        if self.by_token.is_empty() {
            self.first_token = token.index();
        }
        self.by_token.push_back(Some(promise));
        self.open_count += 1;
    }

    #[cold]
    pub(super) fn refuse(&mut self, promise: Promise, error: Error) {
        promise.fail(error);
        self.forget_seen_failures();
        if self.unseen_failures.len() < UNSEEN_FAILURES_MAX {
            self.unseen_failures.push_back(promise.0.clone());
        }
    }

    #[inline(always)]
    pub(super) fn resolve(&mut self, ack: &Ack) {
        let index = ack.token.index().wrapping_sub(self.first_token) as usize;
        let promise = self.by_token.get_mut(index).and_then(Option::take);
        self.open_count -= usize::from(promise.is_some());
        match promise {
            Some(promise) if ack.is_success() => promise.succeed(ack),
            None if ack.is_success() => {}
            // A post from before the client was split has none, and its failure must be reported too.
            _ => self.refuse(promise.unwrap_or_else(|| Promise::new(ack.queue).0), Error::PostFailed(*ack)),
        }
        while self.by_token.pop_front_if(|promise| promise.is_none()).is_some() {
            self.first_token += 1;
        }
    }

    fn forget_seen_failures(&mut self) {
        while self.unseen_failures.pop_front_if(|slot| slot.cell().is_seen.load(Ordering::Relaxed)).is_some() {}
    }

    pub(super) fn oldest_unseen_failure(&mut self) -> Option<Slot> {
        self.forget_seen_failures();
        self.unseen_failures.front().cloned()
    }

    pub(super) fn add_barrier(&mut self, answer: oneshot::Sender<Option<Slot>>) {
        self.barriers.retain(|(_, answer)| !answer.is_closed());
        let end = if self.by_token.is_empty() { 0 } else { self.first_token + self.by_token.len() as u64 };
        self.barriers.push_back((end, answer));
    }

    /// `unacked` is the client's count, which includes posts from before it was split.
    pub(super) fn release_barriers(&mut self, unacked: usize) {
        let (has_earlier, first_open) = (unacked > self.open_count, self.first_token);
        while let Some((_, answer)) = self.barriers.pop_front_if(|(end, _)| !has_earlier && *end <= first_open) {
            let _ = answer.send(self.oldest_unseen_failure());
        }
    }
}
