//! A consumer of one app of one queue. It confirms what it gets, and rejects poison.

use std::collections::VecDeque;

use tickspool_client::{Delivery, Event, Position, Queue, QueueOptions, Subscription};
use tickspool_core::Mode;

use super::Producer;
use super::driver::{Driver, is_stopping};
use crate::checks::{Ledger, MessageId, Seat, bounds, order};
use crate::env::{Env, MICROSECOND, MILLISECOND, NEVER};
use crate::member::Member;
use crate::plan::{Lane, Pace, Plan, QueuePlan, pick, uri};

#[derive(Clone, Copy, Debug)]
enum State {
    Closed,
    Opening(Queue),
    Open(Queue),
    Closing,
}

pub(crate) struct Consumer {
    pub(crate) driver: Driver,
    pub(crate) queue: usize,
    pub(crate) frozen_until: u64,
    app: usize,
    plan: QueuePlan,
    /// It waits until a producer has made the queues.
    has_started: bool,
    takes_everything: bool,
    pace: Pace,
    hoards: bool,
    wants_reopen: bool,
    state: State,
    window: u64,
    opened_at: u64,
    order: order::Stream,
    /// What it is working on, each with the time at which it is done.
    held: VecDeque<(u64, MessageId, Delivery)>,
    /// What it has confirmed on this connection. A close that is answered makes these final.
    confirmed: Vec<(MessageId, Position)>,
}

impl Consumer {
    pub(crate) fn new(plan: &Plan, (queue, app): (usize, usize), members: usize, env: &mut Env) -> Self {
        Self {
            driver: Driver::new(plan.network, members, env),
            queue,
            frozen_until: 0,
            app,
            plan: plan.queues[queue],
            has_started: false,
            takes_everything: false,
            pace: plan.queues[queue].pace,
            hoards: false,
            wants_reopen: false,
            state: State::Closed,
            window: 0,
            opened_at: 0,
            order: order::Stream::default(),
            held: VecDeque::new(),
            confirmed: Vec::new(),
        }
    }

    pub(crate) fn start_after(&mut self, producer: &Producer) {
        // A journal that filled early has no room for the other queues until this one is consumed.
        let may_start = || producer.has_opened_all() || (self.takes_everything && producer.has_opened(self.queue));
        if !self.has_started && may_start() {
            self.has_started = true;
            self.driver.wake();
        }
    }

    pub(crate) fn take_everything(&mut self) {
        self.wants_reopen |= self.pace == Pace::Choosy || std::mem::take(&mut self.hoards);
        (self.pace, self.frozen_until, self.takes_everything) = (Pace::Prompt, 0, true);
        self.driver.wake();
    }

    /// It takes messages and finishes none.
    #[cfg(test)]
    pub(crate) fn hoard(&mut self) {
        (self.pace, self.hoards) = (Pace::Prompt, true);
        self.driver.wake();
    }

    pub(crate) fn leave(&mut self) {
        self.pace = Pace::Absent;
        self.driver.wake();
    }

    pub(crate) fn reopen(&mut self) {
        self.wants_reopen = true;
        self.driver.wake();
    }

    pub(crate) fn crash(&mut self, env: &mut Env) {
        self.driver.restart(env);
        self.forget_connection();
        self.state = State::Closed;
        self.frozen_until = env.within(50 * MILLISECOND);
    }

    pub(crate) fn is_as_wanted(&self) -> bool {
        match self.state {
            State::Closed => self.pace == Pace::Absent,
            State::Open(_) => !self.wants_closing() && self.driver.protocol.is_connected(),
            State::Opening(_) | State::Closing => false,
        }
    }

    pub(crate) fn due(&self) -> u64 {
        self.held.front().map_or(NEVER, |&(at, ..)| at).min(self.driver.due()).max(self.frozen_until)
    }

    pub(crate) fn step(&mut self, env: &mut Env, members: &mut [Member], ledger: &mut Ledger) {
        if self.driver.take_input(env, members) {
            self.forget_connection();
        }
        while let Some(event) = self.driver.next_event() {
            let Event::Completed { result, .. } = event else { continue };
            if result.as_ref().is_err_and(is_stopping) {
                return self.crash(env);
            }
            result.unwrap_or_else(|error| panic!("a consumer cannot open or close queue {}: {error}", self.queue));
            self.state = if let State::Opening(handle) = self.state { State::Open(handle) } else { State::Closed };
            env.say(format_args!("a consumer of queue {}, app {}: {:?}", self.queue, self.app, self.state));
            let seat = self.seat();
            self.confirmed.drain(..).for_each(|(message, position)| ledger.sealed(message, position, seat, env));
        }
        self.receive(env, ledger);
        while let Some((_, message, delivery)) = self.held.pop_front_if(|(at, ..)| *at <= env.now) {
            self.settle(message, delivery, env, ledger);
        }
        self.open_or_close(env);
        self.driver.give_output(env);
    }

    fn seat(&self) -> Seat {
        Seat { queue: self.queue, app: self.app, since: self.opened_at.max(self.driver.connected_at) }
    }

    fn forget_connection(&mut self) {
        self.held.clear();
        self.confirmed.clear();
        self.order = order::Stream::default();
    }

    fn receive(&mut self, env: &mut Env, ledger: &mut Ledger) {
        while let Some(message) = self.driver.protocol.next_message() {
            let message = message.unwrap_or_else(|error| panic!("queue {} delivered damage: {error}", self.queue));
            let id = ledger.delivered(&message, self.seat(), env);
            if ledger.leaders_may_change() {
                // A new leader starts again from what is unconfirmed, with a window of its own.
                self.order = order::Stream::default();
            }
            self.order.check(id, &message);
            if self.plan.mode == Mode::Broadcast {
                ledger.confirmed(id, self.seat(), env);
                continue;
            }
            let done_at = env.within(if self.pace == Pace::Slow { 80 * MILLISECOND } else { 200 * MICROSECOND });
            // Now and then it finishes out of order.
            let place = if env.one_in(8) { 0 } else { self.held.len() };
            self.held.insert(place, (if self.hoards { NEVER } else { done_at }, id, message.delivery()));
            if !ledger.leaders_may_change() {
                bounds::check_window(self.held.len(), self.window);
            }
        }
    }

    fn settle(&mut self, message: MessageId, delivery: Delivery, env: &mut Env, ledger: &mut Ledger) {
        const ATTACHED: &str = "what a consumer holds came over its present connection";
        if self.plan.dead_letters.is_some() && ledger.lane(message) == Some(Lane::Odd) {
            return self.driver.protocol.reject(delivery).expect(ATTACHED);
        }
        self.driver.protocol.confirm(delivery).expect(ATTACHED);
        self.confirmed.push((message, delivery.position().expect("the ledger has checked that it has one")));
        if self.driver.is_cut() {
            ledger.confirm_lost(message);
        }
        ledger.confirmed(message, self.seat(), env);
    }

    fn wants_closing(&self) -> bool {
        self.wants_reopen || self.pace == Pace::Absent
    }

    fn open_or_close(&mut self, env: &mut Env) {
        let now = self.driver.now(env);
        match self.state {
            State::Closed if self.has_started && self.pace != Pace::Absent => {
                self.window = if self.hoards { 1000 } else { pick(&mut env.rng, &[2, 16, 1000]) };
                let subscription = match self.pace {
                    Pace::Choosy => Subscription::matching(format!("lane != {}", Lane::Late as i32)),
                    _ => Subscription::all(),
                };
                let options = QueueOptions::reader().subscribe(subscription.max_unconfirmed_messages(self.window));
                let app = if self.plan.mode == Mode::Fanout { ["?id=a", "?id=b"][self.app] } else { "" };
                let handle = self.driver.protocol.open(now, uri(self.queue) + app, options).expect("the open is valid");
                (self.state, self.opened_at, self.wants_reopen) = (State::Opening(handle), env.now, false);
                self.order = order::Stream::default();
            }
            State::Open(handle) if self.wants_closing() => {
                self.driver.protocol.close_queue(now, handle).expect("an open queue can be closed");
                self.held.clear();
                self.state = State::Closing;
                // Without a connection, it has completed already.
                self.driver.wake();
            }
            _ => {}
        }
    }
}
