//! A producer: it opens every queue on one connection, and posts bursts of numbered messages.

use tickspool_client::{Error, Event, Post, Queue, QueueOptions};
use tickspool_core::Mode;

use super::driver::{Driver, is_stopping};
use crate::checks::{Ledger, MessageId, Posting, payload};
use crate::env::{Env, MILLISECOND, NEVER};
use crate::member::Member;
use crate::plan::{Lane, LoadPlan, PAYLOAD_BYTES_MIN, Plan, uri};
use crate::tally::Count;

pub(crate) struct Producer {
    pub(crate) driver: Driver,
    load: LoadPlan,
    /// Each queue's number, as often as its weight.
    targets: Vec<usize>,
    broadcast_queue: Option<usize>,
    handles: Vec<Option<Queue>>,
    /// The first queue to open, whose shard the connection moves to.
    home: usize,
    opening: Option<usize>,
    /// It opens only the queues below this number.
    opens_below: usize,
    open_at: u64,
    burst_at: u64,
    /// By token.
    posted: Vec<MessageId>,
}

impl Producer {
    pub(crate) fn new(plan: &Plan, members: usize, env: &mut Env) -> Self {
        let targets = plan.queues.iter().enumerate().flat_map(|(number, queue)| vec![number; queue.weight as usize]);
        Self {
            driver: Driver::new(plan.network, members, env),
            load: plan.load,
            targets: targets.collect(),
            broadcast_queue: plan.queues.iter().position(|queue| queue.mode == Mode::Broadcast),
            handles: vec![None; plan.queues.len()],
            home: 0,
            opening: None,
            opens_below: usize::MAX,
            open_at: 0,
            burst_at: NEVER,
            posted: Vec::new(),
        }
    }

    pub(crate) fn has_opened_all(&self) -> bool {
        self.driver.protocol.is_connected() && self.handles.iter().all(Option::is_some)
    }

    pub(crate) fn has_opened(&self, queue: usize) -> bool {
        self.handles[queue].is_some()
    }

    /// Call this while no open is in flight.
    #[cfg(test)]
    pub(crate) fn open_queues_below(&mut self, number: usize) {
        (self.opens_below, self.open_at) = (number, 0);
    }

    pub(crate) fn set_posting(&mut self, is_posting: bool) {
        self.burst_at = if is_posting { 0 } else { NEVER };
    }

    pub(crate) fn crash(&mut self, env: &mut Env, ledger: &mut Ledger) {
        if self.has_opened_all() {
            self.home = env.rng.usize(..self.handles.len());
        }
        self.posted.drain(..).for_each(|message| ledger.abandoned(message));
        self.driver.restart(env);
        self.handles.fill(None);
        (self.opening, self.open_at) = (None, 0);
    }

    pub(crate) fn due(&self) -> u64 {
        self.driver.due().min(self.burst_at).min(self.open_at)
    }

    pub(crate) fn step(&mut self, env: &mut Env, members: &mut [Member], ledger: &mut Ledger) {
        let is_lost = self.driver.take_input(env, members);
        while let Some(ack) = self.driver.protocol.next_ack() {
            ledger.answered(self.posted[ack.token.index() as usize], &ack, env);
        }
        if is_lost {
            ledger.will_resend(&self.posted);
        }
        while let Some(event) = self.driver.next_event() {
            let Event::Completed { queue, result } = event else { continue };
            let number = self.opening.take().expect("a producer asks for nothing but opens");
            match result {
                Ok(()) => (self.handles[number], self.open_at) = (Some(queue), env.now),
                Err(Error::Refused { message, .. }) if message.contains("no queue can be made") => {
                    env.tally.note(Count::RefusedOpens);
                    self.open_at = env.within(100 * MILLISECOND);
                }
                Err(error) if is_stopping(&error) => self.open_at = env.within(100 * MILLISECOND),
                Err(error) => panic!("a producer cannot open queue {number}: {error}"),
            }
        }
        if self.open_at <= env.now {
            self.open_next(env);
        }
        if self.burst_at <= env.now {
            self.burst_at = env.within(self.load.pause_max);
            self.burst(env, ledger);
        }
        self.driver.give_output(env);
    }

    /// One at a time, so that the queues are made in the plan's order.
    fn open_next(&mut self, env: &Env) {
        let count = self.handles.len();
        self.opening = (self.home..self.home + count)
            .map(|it| it % count)
            .find(|&it| self.handles[it].is_none() && it < self.opens_below);
        self.open_at = NEVER;
        if let Some(number) = self.opening {
            let now = self.driver.now(env);
            self.driver.protocol.open(now, uri(number), QueueOptions::writer()).expect("the open is valid");
        }
    }

    fn burst(&mut self, env: &mut Env, ledger: &mut Ledger) {
        let mut queue = 0;
        for position in 0..env.rng.usize(1..=self.load.burst_max) {
            if position == 0 || env.one_in(4) {
                queue = self.targets[env.rng.usize(..self.targets.len())];
            }
            let lane = [Lane::Late, Lane::Odd].get(env.rng.u32(..self.load.rarity) as usize).unwrap_or(&Lane::Usual);
            let bytes = env.rng.usize(PAYLOAD_BYTES_MIN..=self.load.payload_bytes_max);
            self.post(Posting { producer: self.driver.id, queue, lane: Some(*lane), bytes }, env, ledger);
        }
    }

    /// Posts a message without properties, whose cost against a quota is therefore known.
    pub(crate) fn post_plain(&mut self, queue: usize, bytes: usize, env: &mut Env, ledger: &mut Ledger) {
        self.post(Posting { producer: self.driver.id, queue, lane: None, bytes }, env, ledger);
        self.driver.wake();
    }

    fn post(&mut self, posting: Posting, env: &Env, ledger: &mut Ledger) {
        let Some(handle) = self.handles[posting.queue] else { return };
        let payload = payload::make(ledger.next_id(), posting.bytes);
        let lane = posting.lane.map(|lane| ("lane", (lane as i32).into()));
        let post = Post::new(&payload).properties(lane.as_slice());
        // One producer in four gives keys, so that its resends are known by the other half of the history.
        let has_key =
            self.driver.id.is_multiple_of(4) && posting.lane.is_some() && Some(posting.queue) != self.broadcast_queue;
        match self.driver.protocol.post(handle, if has_key { post.key(ledger.next_id().to_le_bytes()) } else { post }) {
            Ok(_) => self.posted.push(ledger.posted(posting, env)),
            Err(Error::Full) => {}
            Err(error) => panic!("a producer cannot post: {error}"),
        }
    }
}
