//! The producer of the keyed queue.

use tickspool_client::{Event, Queue, QueueOptions};

use super::message::{self, URI};
use crate::checks::keys::KeyLedger;
use crate::clients::driver::Driver;
use crate::env::{Env, MILLISECOND, NEVER};
use crate::member::Member;
use crate::plan::Plan;

const UNACKED_MAX: usize = 64;
const BURST_MAX: usize = 8;
/// One message in this many is one that a choosy worker leaves unmatched.
const LATE_RARITY: u32 = 100;

pub(crate) struct Writer {
    pub(crate) driver: Driver,
    pub(crate) key_count: u64,
    pub(crate) pause_max: u64,
    /// The key of each message, by its id.
    pub(crate) keys: Vec<u64>,
    queue: Option<Queue>,
    open_at: u64,
    burst_at: u64,
}

impl Writer {
    pub(super) fn new(key_count: u64, plan: &Plan, env: &mut Env) -> Self {
        let (driver, pause_max) = (Driver::new(plan.network, plan.members, env), plan.storm_length / 60);
        Self { driver, key_count, pause_max, keys: Vec::new(), queue: None, open_at: 0, burst_at: NEVER }
    }

    pub(crate) fn set_posting(&mut self, is_posting: bool) {
        self.burst_at = if is_posting { 0 } else { NEVER };
    }

    pub(super) fn due(&self) -> u64 {
        self.driver.due().min(self.burst_at).min(self.open_at)
    }

    pub(super) fn step(&mut self, env: &mut Env, members: &mut [Member], ledger: &mut KeyLedger) {
        self.driver.take_input(env, members);
        while let Some(ack) = self.driver.protocol.next_ack() {
            ack.is_success().then(|| ledger.acked(ack.token.index()));
        }
        while let Some(event) = self.driver.next_event() {
            match event {
                Event::Completed { queue, result: Ok(()) } => self.queue = Some(queue),
                // The journal is full, or the node is stopping.
                Event::Completed { .. } => self.open_at = env.within(100 * MILLISECOND),
                _ => {}
            }
        }
        if self.open_at <= env.now {
            self.open_at = NEVER;
            self.driver.protocol.open(self.driver.now(env), URI, QueueOptions::writer()).expect("the open is valid");
        }
        if self.burst_at <= env.now {
            self.burst_at = env.within(self.pause_max);
            let queue = self.queue.filter(|_| self.driver.protocol.unacked() < UNACKED_MAX);
            queue.into_iter().for_each(|queue| self.burst(queue, env));
        }
        self.driver.give_output(env);
    }

    fn burst(&mut self, queue: Queue, env: &mut Env) {
        for _ in 0..env.rng.usize(1..=BURST_MAX) {
            let (id, key) = (self.keys.len() as u64, env.rng.u64(..self.key_count));
            let token = message::post(&mut self.driver, queue, (id, key), env.one_in(LATE_RARITY), None);
            self.keys.extend(token.map(|_| key));
        }
    }
}
