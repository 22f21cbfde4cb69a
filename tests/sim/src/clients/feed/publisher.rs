//! Posts quotes to every feed, and confirms them for the apps of those that have any.

use std::collections::VecDeque;

use tickspool_client::{Post, QueueOptions};
use tickspool_core::Mode;

use super::handles::Handles;
use crate::checks::feed::{FeedLedger, Quote};
use crate::checks::{Ledger, MessageId, payload};
use crate::clients::driver::Driver;
use crate::env::{Env, NEVER};
use crate::member::Member;
use crate::plan::{FeedPlan, PAYLOAD_BYTES_MIN, Plan, feed_uri};

/// It holds back beyond this, so that the apps' backlogs are never the reason for a full journal.
const UNCONFIRMED_BYTES_MAX: usize = 128 << 10;
const UNANSWERED_MAX: usize = 400;

pub(super) struct Publisher {
    pub(super) driver: Driver,
    handles: Handles,
    /// The apps' consumer has a connection of its own.
    worker: Driver,
    worker_handles: Handles,
    feeds: Vec<FeedPlan>,
    /// For each feed with apps, the id and size of what was posted after the newest message that was confirmed.
    unconfirmed: Vec<VecDeque<(MessageId, usize)>>,
    burst_at: Vec<u64>,
}

impl Publisher {
    pub(super) fn new(plan: &Plan, env: &mut Env) -> Self {
        let apps = plan.feeds.iter().enumerate().flat_map(|(number, feed)| {
            let ids: &[&str] = match feed.mode {
                Mode::Broadcast => &[],
                Mode::Priority => &[""],
                Mode::Fanout => &["?id=a", "?id=b"],
            };
            ids.iter().map(move |id| (feed_uri(number) + id, QueueOptions::reader()))
        });
        Self {
            driver: Driver::new(plan.network, plan.members, env),
            handles: Handles::new((0..plan.feeds.len()).map(|feed| (feed_uri(feed), QueueOptions::writer()))),
            worker: Driver::new(plan.network, plan.members, env),
            worker_handles: Handles::new(apps),
            feeds: plan.feeds.clone(),
            unconfirmed: vec![VecDeque::new(); plan.feeds.len()],
            burst_at: vec![NEVER; plan.feeds.len()],
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.handles.are_all_open() && self.driver.protocol.is_connected()
    }

    pub(super) fn set_posting(&mut self, is_posting: bool) {
        self.burst_at.fill(if is_posting { 0 } else { NEVER });
    }

    pub(super) fn due(&self) -> u64 {
        let clients = [self.driver.due(), self.handles.due, self.worker.due(), self.worker_handles.due];
        clients.iter().chain(&self.burst_at).copied().fold(NEVER, u64::min)
    }

    pub(super) fn step(&mut self, env: &mut Env, members: &mut [Member], ledger: &mut FeedLedger, queues: &Ledger) {
        self.confirm(env, members);
        self.driver.take_input(env, members);
        while let Some(ack) = self.driver.protocol.next_ack() {
            ledger.answered(ack.token.index() as usize, ack.status, queues, env);
        }
        self.handles.step(&mut self.driver, env);
        for feed in 0..self.feeds.len() {
            if self.burst_at[feed] <= env.now {
                self.burst_at[feed] = env.within(self.feeds[feed].pause_max);
                self.burst(feed, env, ledger);
            }
        }
        self.driver.give_output(env);
    }

    fn confirm(&mut self, env: &mut Env, members: &mut [Member]) {
        self.worker.take_input(env, members);
        self.worker_handles.step(&mut self.worker, env);
        while let Some(message) = self.worker.protocol.next_message() {
            let message = message.expect("a feed's apps get no damage");
            let id = payload::id_of(message.payload());
            for unconfirmed in &mut self.unconfirmed {
                unconfirmed.drain(..unconfirmed.iter().position(|it| Some(it.0) == id).map_or(0, |index| index + 1));
            }
            self.worker.protocol.confirm(message.delivery()).expect("it came over the present connection");
        }
        self.worker.give_output(env);
    }

    fn burst(&mut self, feed: usize, env: &mut Env, ledger: &mut FeedLedger) {
        let FeedPlan { keys, burst_max, payload_bytes_max, .. } = self.feeds[feed];
        for _ in 0..env.rng.usize(1..=burst_max) {
            // What was purged or lost is never confirmed, so a little always goes on.
            let is_ahead = self.unconfirmed[feed].iter().map(|it| it.1).sum::<usize>() > UNCONFIRMED_BYTES_MAX;
            if ledger.unanswered >= UNANSWERED_MAX || (is_ahead && !env.one_in(16)) {
                return;
            }
            let busy_keys = if env.rng.bool() { keys.min(4) } else { keys };
            let key = (!env.one_in(16)).then(|| env.rng.u8(..busy_keys));
            let is_delete = key.is_some() && env.one_in(8);
            let quote = Quote { key, price: env.rng.i32(0..100), side: env.rng.i32(0..2), is_delete };
            self.post(feed, quote, env.rng.usize(PAYLOAD_BYTES_MIN..=payload_bytes_max), env, ledger);
        }
    }

    /// Tokens count posts as the ledger's ids do.
    pub(super) fn post(&mut self, feed: usize, quote: Quote, bytes: usize, env: &Env, ledger: &mut FeedLedger) {
        let Some(&handle) = self.handles.open.get(feed) else { return };
        let (payload, symbol) = (payload::make(ledger.next_id(), bytes), quote.symbol());
        let mut properties = vec![("px", quote.price.into()), ("side", quote.side.into())];
        properties.extend(symbol.as_deref().map(|symbol| ("sym", symbol.into())));
        let post = Post::new(&payload).properties(&properties);
        self.driver.protocol.post(handle, if quote.is_delete { post.delete() } else { post }).expect("a quote fits");
        if self.feeds[feed].mode != Mode::Broadcast {
            self.unconfirmed[feed].push_back((ledger.next_id(), bytes));
        }
        ledger.posted(feed, quote, bytes, env);
    }
}
