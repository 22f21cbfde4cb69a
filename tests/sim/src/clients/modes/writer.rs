//! A producer of numbered messages that, after a crash, posts again from some way back.

use tickspool_client::{Event, Post, Queue, QueueOptions};

use super::Step;
use crate::clients::driver::Driver;
use crate::env::{Env, MILLISECOND, NEVER};
use crate::member::Member;
use crate::plan::{Plan, uri};

const UNACKED_MAX: u64 = 16;

pub(super) struct Writer {
    pub(super) driver: Driver,
    is_opening: bool,
    queue: Option<Queue>,
    next: u64,
    /// The numbers below this have had their ACKs.
    acked: u64,
    /// The numbers below this have been posted, by any process.
    posted: u64,
    end: u64,
    posts_at: u64,
    has_just_posted: bool,
}

impl Writer {
    pub(super) fn new(plan: &Plan, env: &mut Env) -> Self {
        let driver = Driver::new(plan.network, plan.members, env);
        let (next, acked, posted, posts_at) = (0, 0, 0, NEVER);
        Self {
            driver,
            is_opening: false,
            queue: None,
            next,
            acked,
            posted,
            end: u64::MAX,
            posts_at,
            has_just_posted: false,
        }
    }

    pub(super) fn crash(&mut self, env: &mut Env) {
        self.driver.restart(env);
        self.acked = self.acked.saturating_sub(env.rng.u64(..20));
        (self.is_opening, self.queue, self.next, self.has_just_posted) = (false, None, self.acked, false);
    }

    /// Posts no new number, and tells how many there are.
    pub(super) fn stop(&mut self) -> u64 {
        self.end = self.posted;
        self.end
    }

    pub(super) fn is_done(&self) -> bool {
        self.acked == self.end
    }

    pub(super) fn due(&self) -> u64 {
        self.driver.due().min(self.posts_at)
    }

    pub(super) fn step(&mut self, env: &mut Env, members: &mut [Member]) -> Option<Step> {
        self.driver.take_input(env, members);
        let now = self.driver.now(env);
        if !std::mem::replace(&mut self.is_opening, true) {
            self.driver.protocol.open(now, uri(0), QueueOptions::writer()).unwrap();
        }
        while let Some(event) = self.driver.next_event() {
            if let Event::Completed { queue, result } = event {
                (self.queue, self.posts_at) = (Some(result.map(|()| queue).unwrap()), env.now);
            }
        }
        let acked = self.acked;
        while let Some(ack) = self.driver.protocol.next_ack() {
            self.acked += ack.result().map(|_| 1).unwrap();
        }
        if std::mem::take(&mut self.has_just_posted) {
            return Some(Step::PostsSent);
        }
        if self.posts_at <= env.now {
            self.posts_at = if self.queue.is_none() || self.is_done() { NEVER } else { env.within(8 * MILLISECOND) };
            let end = (self.next + env.rng.u64(1..=4)).min(self.acked + UNACKED_MAX).min(self.end);
            if let Some(queue) = self.queue.filter(|_| self.next < end) {
                for payload in (self.next..end).map(u64::to_le_bytes) {
                    self.driver.protocol.post(queue, Post::new(&payload).key(payload)).unwrap();
                }
                (self.next, self.posted, self.has_just_posted) = (end, self.posted.max(end), true);
                self.driver.wake();
                return Some(Step::Posted);
            }
        }
        (self.acked > acked).then_some(Step::Acked)
    }
}
