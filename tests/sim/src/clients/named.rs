//! A named producer: it posts one long input to the first queue, and after each crash goes on from the broker's progress.
//!
//! It never gives up on a message, so the ledger holds the broker to storing every one of them exactly once.

use tickspool_client::{Error, Event, Post, Progress, Queue, QueueOptions};

use super::driver::{Driver, is_stopping};
use crate::checks::{Ledger, MessageId, Posting, payload};
use crate::env::{Env, MILLISECOND, NEVER};
use crate::member::Member;
use crate::plan::{Plan, uri};
use crate::tally::Count;

const PAYLOAD_BYTES: usize = 100;
const BURST_MAX: usize = 8;
/// The input stops growing while this many messages are not known to be stored, as a pipe would.
const UNSTORED_MAX: usize = 64;
/// No client's id is this large.
const LEDGER_ID: u64 = u64::MAX;

pub(crate) struct NamedProducer {
    driver: Driver,
    pause_max: u64,
    handle: Option<Queue>,
    open_at: u64,
    burst_at: u64,
    input: Vec<MessageId>,
    /// How much of the input is known to be stored, and how much this run has stored or posted.
    stored: usize,
    posted: usize,
}

impl NamedProducer {
    pub(crate) fn new(plan: &Plan, env: &mut Env) -> Self {
        Self {
            driver: Driver::named("export", plan.network, plan.members, env),
            pause_max: plan.load.pause_max,
            handle: None,
            open_at: 0,
            burst_at: NEVER,
            input: Vec::new(),
            stored: 0,
            posted: 0,
        }
    }

    pub(crate) fn set_posting(&mut self, is_posting: bool) {
        self.burst_at = if is_posting { 0 } else { NEVER };
    }

    pub(crate) fn due(&self) -> u64 {
        self.driver.due().min(self.burst_at).min(self.open_at)
    }

    pub(crate) fn step(&mut self, env: &mut Env, members: &mut [Member], ledger: &mut Ledger) {
        if env.is_stormy && self.posted > self.stored && env.one_in(40) {
            self.restart(env);
        }
        self.driver.take_input(env, members);
        while let Some(ack) = self.driver.protocol.next_ack() {
            match ack.result() {
                Ok(_) => self.note_stored(self.stored + 1, env, ledger),
                // The posts behind it are out of step, so the next run takes over.
                Err(_) => self.restart(env),
            }
        }
        while let Some(event) = self.driver.next_event() {
            match event {
                Event::Completed { queue, result: Ok(()) } => self.resume(queue, env, ledger),
                Event::Completed { result: Err(Error::Refused { message, .. }), .. }
                    if message.contains("no queue can be made") =>
                {
                    self.restart(env);
                }
                Event::Completed { result: Err(error), .. } if is_stopping(&error) => self.restart(env),
                Event::Completed { result: Err(error), .. } => panic!("the named producer cannot open: {error}"),
                _ => {}
            }
        }
        if self.open_at <= env.now {
            let (now, options) = (self.driver.now(env), QueueOptions::writer().resumable());
            self.driver.protocol.open(now, uri(0), options).expect("the open is valid");
            self.open_at = NEVER;
        }
        if self.burst_at <= env.now {
            self.burst_at = env.within(self.pause_max);
            self.extend_input(env, ledger);
        }
        self.post_the_rest();
        self.driver.give_output(env);
    }

    fn restart(&mut self, env: &mut Env) {
        self.driver.restart(env);
        // A quick one races the posts that the last run left on their way.
        let delay_max = if env.rng.bool() { MILLISECOND } else { 200 * MILLISECOND };
        (self.handle, self.posted, self.open_at) = (None, self.stored, env.within(delay_max));
    }

    fn resume(&mut self, handle: Queue, env: &mut Env, ledger: &mut Ledger) {
        let progress = self.driver.protocol.progress(handle).expect("the writer is resumable");
        let count = progress.number as usize;
        assert!(count >= self.stored, "the progress has gone back from {} to {count}", self.stored);
        assert_eq!(progress, self.progress_after(count), "the broker's progress is not of this input");
        env.tally.add(Count::StoredUnheard, (count - self.stored) as u64);
        self.note_stored(count, env, ledger);
        (self.handle, self.posted) = (Some(handle), count);
    }

    fn progress_after(&self, count: usize) -> Progress {
        let digest = count.checked_sub(1).map_or(0, |last| self.input[last] as u64 + 1);
        Progress { number: count as u64, digest }
    }

    fn note_stored(&mut self, count: usize, env: &mut Env, ledger: &mut Ledger) {
        self.input[self.stored..count].iter().for_each(|&message| ledger.acked(message, env));
        self.stored = count;
    }

    fn extend_input(&mut self, env: &mut Env, ledger: &mut Ledger) {
        let room = UNSTORED_MAX - (self.input.len() - self.stored);
        let posting = Posting { producer: LEDGER_ID, queue: 0, lane: None, bytes: PAYLOAD_BYTES };
        let count = env.rng.usize(1..=BURST_MAX).min(room);
        self.input.extend((0..count).map(|_| ledger.posted(posting, env)));
    }

    fn post_the_rest(&mut self) {
        let Some(handle) = self.handle else { return };
        while let Some(&message) = self.input.get(self.posted) {
            self.posted += 1;
            let payload = payload::make(message, PAYLOAD_BYTES);
            let post = Post::new(&payload).reaching(self.progress_after(self.posted));
            self.driver.protocol.post(handle, post).expect("the client has room");
        }
    }
}
