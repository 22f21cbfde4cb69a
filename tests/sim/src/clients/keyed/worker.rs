//! One of the workers that share the keyed queue. It confirms what it gets, and now and then rejects it first.

use std::collections::VecDeque;

use tickspool_client::{Delivery, Event, Queue, QueueOptions, Subscription};

use super::message::{self, LATE, URI};
use crate::checks::keys::{KeyLedger, Received, Shift};
use crate::clients::driver::Driver;
use crate::env::{Env, MILLISECOND, NEVER, SECOND};
use crate::member::Member;
use crate::plan::Plan;
use crate::tally::Count;

/// The broker keeps a worker's keys for 3 s without word from its node.
const SILENCE_EXCUSED: u64 = 2 * SECOND;

/// How a worker subscribes and works.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Habits {
    pub(crate) priority: i32,
    pub(crate) window: u64,
    /// The longest that it works on a message.
    pub(crate) work_max: u64,
    pub(crate) rejects: bool,
    /// Its filter leaves some messages unmatched.
    pub(crate) is_choosy: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It opens the queue at this time.
    Away(u64),
    Opening(Queue),
    Open(Queue),
    Closing,
}

pub(crate) struct Worker {
    pub(crate) driver: Driver,
    pub(crate) habits: Habits,
    /// Until then it reads and finishes nothing.
    pub(crate) frozen_until: u64,
    /// It reads, and finishes nothing.
    pub(crate) is_stalled: bool,
    /// The keys of the messages that it has got.
    pub(crate) keys_seen: u64,
    state: State,
    shift: Shift,
    /// What it is working on, each with the time at which it is done.
    held: VecDeque<(u64, Received, Delivery)>,
}

impl Worker {
    pub(super) fn new(habits: Habits, plan: &Plan, env: &mut Env) -> Self {
        let (driver, state) = (Driver::new(plan.network, plan.members, env), State::Away(0));
        Self {
            driver,
            habits,
            frozen_until: 0,
            is_stalled: false,
            keys_seen: 0,
            state,
            shift: 0,
            held: VecDeque::new(),
        }
    }

    /// A worker under suspicion stays as it is, until it is clear whether its connection is alive.
    pub(super) fn may_leave(&self, ledger: &KeyLedger) -> bool {
        !ledger.is_suspected(self.shift)
    }

    pub(super) fn crash(&mut self, env: &mut Env, ledger: &mut KeyLedger) {
        self.driver.restart(env);
        self.end_shift(env, ledger);
        self.state = State::Away(env.within(300 * MILLISECOND));
    }

    pub(super) fn close(&mut self, env: &mut Env, ledger: &mut KeyLedger) {
        let State::Open(queue) = self.state else { return };
        if self.driver.protocol.close_queue(self.driver.now(env), queue).is_ok() {
            self.end_shift(env, ledger);
            self.state = State::Closing;
            self.driver.wake();
        }
    }

    pub(super) fn due(&self) -> u64 {
        let done_at = self.held.front().filter(|_| !self.is_stalled).map_or(NEVER, |&(at, ..)| at);
        let opens_at = if let State::Away(at) = self.state { at } else { NEVER };
        done_at.min(opens_at).min(self.driver.due()).max(self.frozen_until)
    }

    /// A node that is not run tells its clients nothing, so their connections outlast the broker's wait for them.
    pub(super) fn note_silence(&self, members: &[Member], env: &Env, ledger: &mut KeyLedger) {
        if members[self.driver.member].healed_at() > env.now + SILENCE_EXCUSED {
            ledger.excuse(self.shift);
        }
    }

    pub(super) fn step(&mut self, env: &mut Env, members: &mut [Member], ledger: &mut KeyLedger) {
        if self.driver.take_input(env, members) {
            ledger.excuse(self.shift);
            self.end_shift(env, ledger);
        }
        while let Some(event) = self.driver.protocol.next_event() {
            match (event, self.state) {
                (Event::Completed { result: Ok(()), .. }, State::Opening(queue)) => self.state = State::Open(queue),
                (Event::Completed { .. }, State::Closing) => self.state = State::Away(env.within(100 * MILLISECOND)),
                // The journal is full, the node is stopping, or the broker has yet to miss a worker with another filter.
                (Event::Completed { result: Err(error), .. } | Event::QueueLost { error, .. }, _) => {
                    env.say(format_args!("a worker is refused: {error}"));
                    env.tally.add(Count::FiltersRefused, error.to_string().contains("same filters").into());
                    ledger.excuse(self.shift);
                    return self.crash(env, ledger);
                }
                _ => {}
            }
        }
        self.receive(env, ledger);
        while let Some((_, got, delivery)) = self.held.pop_front_if(|(at, ..)| *at <= env.now && !self.is_stalled) {
            self.settle(got, delivery, env, ledger);
        }
        if matches!(self.state, State::Away(at) if at <= env.now) {
            self.open(env, ledger);
        }
        self.driver.give_output(env);
    }

    fn end_shift(&mut self, env: &mut Env, ledger: &mut KeyLedger) {
        env.say(format_args!("shift {} ends", self.shift));
        ledger.end_shift(self.shift, env);
        self.held.clear();
        self.shift = ledger.begin_shift();
    }

    fn open(&mut self, env: &mut Env, ledger: &mut KeyLedger) {
        let Habits { priority, window, is_choosy, .. } = self.habits;
        let filter = if is_choosy { Subscription::matching(format!("!{LATE}")) } else { Subscription::all() };
        let options = QueueOptions::read_write().subscribe(filter.priority(priority).max_unconfirmed_messages(window));
        let queue = self.driver.protocol.open(self.driver.now(env), URI, options).expect("the open is valid");
        (self.state, self.shift) = (State::Opening(queue), ledger.begin_shift());
        env.say(format_args!("shift {} begins: {:?}", self.shift, self.habits));
        env.tally.add(Count::JoinsWhileKeysAreHeld, ledger.is_any_held().into());
    }

    fn receive(&mut self, env: &mut Env, ledger: &mut KeyLedger) {
        while let Some(message) = self.driver.protocol.next_message() {
            let message = message.unwrap_or_else(|error| panic!("the keyed queue delivered damage: {error}"));
            let got = message::read(&message);
            ledger.delivered(self.shift, got, env);
            self.keys_seen |= 1 << got.key;
            // One answer does for both copies of a message that a new leader has sent again.
            self.held.retain(|(_, earlier, _)| earlier.sequence != got.sequence);
            let place = if env.one_in(8) { 0 } else { self.held.len() };
            self.held.insert(place, (env.within(self.habits.work_max), got, message.delivery()));
        }
    }

    fn settle(&mut self, got: Received, delivery: Delivery, env: &mut Env, ledger: &mut KeyLedger) {
        const ATTACHED: &str = "what a worker holds came over its present connection";
        if !(self.habits.rejects && got.failed_attempts < 3 && env.one_in(12)) {
            env.say(format_args!("shift {} confirms {}", self.shift, got.sequence));
            self.driver.protocol.confirm(delivery).expect(ATTACHED);
            return ledger.confirmed(got);
        }
        env.say(format_args!("shift {} rejects {}", self.shift, got.sequence));
        self.driver.protocol.reject(delivery).expect(ATTACHED);
        ledger.rejected(self.shift, got);
        if let State::Open(queue) = self.state {
            // The client sends a post ahead of a REJECT that it still has, as it does while its socket is full.
            self.driver.give_output(env);
            let (id, has_left) = (env.rng.u64(1 << 32..), !self.driver.protocol.has_output());
            message::post(&mut self.driver, queue, (id, got.key), false, has_left.then_some(got.sequence));
        }
        while self.driver.protocol.next_ack().is_some() {}
    }
}
