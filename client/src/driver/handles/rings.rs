//! The way of posts and confirms to the task. A ring costs two atomic steps for each, where a channel costs five.

use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_queue::ArrayQueue;

use super::queued_post::{QUEUED_POSTS_MAX, QueuedPost};
use crate::Delivery;

/// Further confirms take the channel.
const CONFIRMS_MAX: usize = 8192;

#[derive(Debug)]
pub(super) struct Rings {
    /// A post has taken its room before it comes here, so this is never full.
    pub(super) posts: ArrayQueue<QueuedPost>,
    pub(super) confirms: ArrayQueue<Delivery>,
    /// The task sets this and then looks at the rings. A handle adds to a ring and then looks at this. All four steps are
    /// sequentially consistent, so at least one of the two sees what the other did.
    wants_wake: AtomicBool,
}

impl Rings {
    pub(super) fn new() -> Self {
        Self {
            posts: ArrayQueue::new(QUEUED_POSTS_MAX),
            confirms: ArrayQueue::new(CONFIRMS_MAX),
            wants_wake: false.into(),
        }
    }

    /// For the task: whether it may sleep, in which case a handle that adds anything will wake it.
    pub(super) fn may_sleep(&self) -> bool {
        self.wants_wake.store(true, Ordering::SeqCst);
        self.posts.is_empty() && self.confirms.is_empty()
    }

    pub(super) fn note_awake(&self) {
        self.wants_wake.store(false, Ordering::Relaxed);
    }

    /// For a handle that has added something: whether it is the one that must wake the task.
    #[inline(always)]
    pub(super) fn take_wake(&self) -> bool {
        self.wants_wake.load(Ordering::SeqCst) && self.wants_wake.swap(false, Ordering::SeqCst)
    }

    /// Once the task has ended, drops the posts, which tells their futures. A handle that adds one later tries to wake the
    /// task, and so comes here too.
    pub(super) fn abandon(&self) {
        self.wants_wake.store(true, Ordering::SeqCst);
        while self.posts.pop().is_some() {}
    }
}
