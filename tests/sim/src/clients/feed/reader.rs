//! A reader of feeds. It keeps to one request, or else draws a new one each time that it has closed or crashed.

use std::time::Duration;

use tickspool_client::{Event, FeedEvent, Queue, Start, Until, Update};
use tickspool_core::Mode;

use super::handles::is_passing;
use crate::checks::feed::{FeedLedger, Filter, ReadingId, Request};
use crate::clients::driver::Driver;
use crate::env::{Env, MILLISECOND, NEVER, SECOND};
use crate::faults::UNNOTICED_MAX;
use crate::member::Member;
use crate::plan::{FeedPlan, Plan, feed_uri, pick};
use crate::tally::Count;

#[derive(Clone, Copy)]
enum State {
    Closed { until: u64 },
    Opening(ReadingId),
    Open(ReadingId, Queue),
    Closing,
}

pub(super) struct Reader {
    driver: Driver,
    /// A reader with this is prompt, and meets only the faults of the broker.
    request: Option<Request>,
    state: State,
    /// The longest that it works on one update.
    work_max: u64,
    busy_until: u64,
    frozen_until: u64,
    mishap_at: u64,
    mishap_gap_max: u64,
}

impl Reader {
    pub(super) fn new(request: Option<Request>, plan: &Plan, env: &mut Env) -> Self {
        let mut driver = Driver::new(plan.network, plan.members, env);
        if request.is_none() && env.rng.bool() {
            driver.pause_feeds_at(32 << 10, env);
        }
        Self {
            driver,
            request,
            state: State::Closed { until: 0 },
            work_max: 0,
            busy_until: NEVER,
            frozen_until: 0,
            mishap_at: if request.is_some() { NEVER } else { 0 },
            mishap_gap_max: plan.storm_length / pick(&mut env.rng, &[1, 2, 6]),
        }
    }

    pub(super) fn is_settled(&self, env: &Env) -> bool {
        let is_steady = match self.state {
            State::Open(..) => self.driver.protocol.is_connected(),
            State::Closed { .. } => self.request.is_none(),
            State::Opening(_) | State::Closing => false,
        };
        is_steady && self.frozen_until <= env.now
    }

    pub(super) fn due(&self) -> u64 {
        let open_at = if let State::Closed { until } = self.state { until } else { NEVER };
        self.driver.due().min(open_at).min(self.busy_until).min(self.mishap_at).max(self.frozen_until)
    }

    pub(super) fn step(&mut self, plan: &Plan, env: &mut Env, members: &mut [Member], ledger: &mut FeedLedger) {
        let is_lost = self.driver.take_input(env, members);
        env.tally.add(Count::ReadersResumed, (is_lost && matches!(self.state, State::Open(..))).into());
        while let Some(event) = self.driver.next_event() {
            let Event::Completed { queue, result } = event else { continue };
            let closed = State::Closed { until: env.within(50 * MILLISECOND) };
            self.state = match self.state {
                State::Opening(reading) if !result.as_ref().is_err_and(is_passing) => {
                    let state = if result.is_ok() { State::Open(reading, queue) } else { closed };
                    ledger.opened(reading, result, env);
                    state
                }
                _ => closed,
            };
        }
        self.take_updates(env, ledger);
        if self.mishap_at <= env.now {
            self.mishap_at = env.within(self.mishap_gap_max);
            if env.is_stormy {
                self.meet_mishap(env, ledger);
            }
        }
        if matches!(self.state, State::Closed { until } if until <= env.now) {
            self.open(plan, env, ledger);
        }
        self.driver.give_output(env);
    }

    fn take_updates(&mut self, env: &mut Env, ledger: &mut FeedLedger) {
        if self.busy_until <= env.now {
            self.busy_until = NEVER;
        }
        while let (State::Open(reading, _), NEVER) = (self.state, self.busy_until) {
            let Some(update) = self.driver.protocol.next_update() else { break };
            match update.unwrap_or_else(|error| panic!("a feed delivered damage: {error}")) {
                Update::Message(message) => ledger.delivered(reading, &message, env),
                Update::Event(_, event) => {
                    ledger.told(reading, event, env);
                    if event == FeedEvent::End && self.request.is_none() {
                        self.close(env, ledger);
                    }
                }
            }
            if self.work_max > 0 && env.is_stormy {
                self.busy_until = env.within(self.work_max);
            }
        }
    }

    fn meet_mishap(&mut self, env: &mut Env, ledger: &mut FeedLedger) {
        match (env.rng.u8(..5), self.state) {
            (0, State::Open(reading, _) | State::Opening(reading)) => {
                ledger.closed(reading, env);
                self.driver.restart(env);
                self.state = State::Closed { until: env.within(50 * MILLISECOND) };
            }
            (1, _) => self.close(env, ledger),
            (2, _) => {
                let length = pick(&mut env.rng, &[100 * MILLISECOND, SECOND, 6 * SECOND]);
                self.frozen_until = env.within(length);
            }
            _ => {
                let unnoticed_max = pick(&mut env.rng, &[MILLISECOND, 50 * MILLISECOND, UNNOTICED_MAX]);
                self.driver.cut(env, unnoticed_max);
            }
        }
    }

    fn close(&mut self, env: &Env, ledger: &mut FeedLedger) {
        let State::Open(reading, handle) = self.state else { return };
        ledger.closed(reading, env);
        self.driver.protocol.close_queue(self.driver.now(env), handle).expect("an open queue can be closed");
        self.state = State::Closing;
        // Without a connection, it has completed already.
        self.driver.wake();
    }

    fn open(&mut self, plan: &Plan, env: &mut Env, ledger: &mut FeedLedger) {
        if self.request.is_none() {
            if !env.is_stormy {
                return self.state = State::Closed { until: env.within(200 * MILLISECOND) };
            }
            self.work_max = pick(&mut env.rng, &[0, 0, 4 * MILLISECOND, 40 * MILLISECOND]);
        }
        let request = self.request.unwrap_or_else(|| draw_request(&plan.feeds, ledger, env));
        let now = self.driver.now(env);
        self.driver.protocol.open(now, feed_uri(request.feed), request.options()).expect("the open is valid");
        self.state = State::Opening(ledger.asked(request, env));
    }
}

fn draw_request(feeds: &[FeedPlan], ledger: &FeedLedger, env: &mut Env) -> Request {
    let feed = env.rng.usize(..feeds.len());
    let FeedPlan { mode, durability, retention, keeps_last_values, .. } = feeds[feed];
    let (first, last) = (ledger.any_entry(feed, env), ledger.any_entry(feed, env));
    let rng = &mut env.rng;
    let mut starts = Vec::new();
    if mode == Mode::Broadcast {
        starts.extend([None; 2]);
    }
    if keeps_last_values {
        starts.extend([Some(Start::LastValues); 4]);
    }
    if retention.is_some() {
        starts.extend([Some(Start::Oldest); 2]);
        if let Some((position, arrival)) = first.and_then(|it| Some((it.position, it.arrival?))) {
            let time = Start::Time(arrival + Duration::from_nanos(rng.u64(..2)));
            starts.extend([Start::Sequence(position.sequence), Start::After(position), time].map(Some));
        }
    }
    let start = pick(rng, &starts);
    let mut ends = vec![None; 4];
    if durability.is_some() {
        ends.push(Some(Until::Now));
    }
    let has_end = durability.is_some() && start != Some(Start::LastValues);
    if let Some((position, arrival)) = last.filter(|_| has_end).and_then(|it| Some((it.position, it.arrival?))) {
        ends.push(Some(Until::Sequence(position.sequence + pick(rng, &[0, 50]))));
        ends.push(Some(Until::Time(arrival + Duration::from_millis(pick(rng, &[0, 300])))));
    }
    Request {
        feed,
        start,
        anchor: first.map(|entry| entry.id),
        until: pick(rng, &ends),
        filter: if rng.u8(..4) == 0 { Filter::All } else { pick(rng, &Filter::EACH) },
        conflates: mode == Mode::Broadcast && rng.u8(..3) == 0,
    }
}
