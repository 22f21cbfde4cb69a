//! A producer and some workers on a queue with order by key. In a storm the workers come, go, freeze and stall.
//!
//! The domain is their own, and they have their own ledger.

mod message;
mod worker;
mod writer;

use tickspool_core::{DomainFile, Settings, built_in_domain};

use self::message::{DOMAIN, KEY};
pub(crate) use self::worker::Habits;
use self::worker::Worker;
use self::writer::Writer;
use crate::checks::keys::KeyLedger;
use crate::env::{Env, MILLISECOND, NEVER, SECOND};
use crate::faults::UNNOTICED_MAX;
use crate::member::Member;
use crate::plan::{Plan, pick};

/// About this many things befall the workers in one storm.
const MISHAPS_PER_STORM: u64 = 6;

pub(crate) struct KeyedClients {
    pub(crate) writer: Writer,
    pub(crate) workers: Vec<Worker>,
    pub(crate) ledger: KeyLedger,
    mishap_at: u64,
}

impl KeyedClients {
    /// It starts without workers.
    pub(crate) fn new(key_count: u64, plan: &Plan, members: &[Member], env: &mut Env) -> Self {
        let settings = Settings {
            key: Some(KEY.to_owned()),
            orders_by_key: true,
            redelivery_delay_ms: pick(&mut env.rng, &[0, 20]),
            deduplication_ms: 3_600_000,
            ..built_in_domain("local.priority").expect("the domain is built in")
        };
        let file = DomainFile::Definition(Box::new(settings));
        members.iter().for_each(|member| member.files.write(DOMAIN, &file));
        let writer = Writer::new(key_count, plan, env);
        Self { writer, workers: Vec::new(), ledger: KeyLedger::default(), mishap_at: NEVER }
    }

    /// Two to four workers, of any habits.
    pub(crate) fn at_random(plan: &Plan, members: &[Member], env: &mut Env) -> Self {
        let mut clients = Self::new(pick(&mut env.rng, &[2, 8, 64]), plan, members, env);
        let is_choosy = env.one_in(4);
        for _ in 0..env.rng.u8(2..=4) {
            clients.add_worker(draw_habits(is_choosy, env), plan, env);
        }
        clients
    }

    pub(crate) fn add_worker(&mut self, habits: Habits, plan: &Plan, env: &mut Env) -> &mut Worker {
        self.workers.push(Worker::new(habits, plan, env));
        self.workers.last_mut().expect("one was added")
    }

    pub(crate) fn begin_storm(&mut self) {
        self.writer.set_posting(true);
        self.mishap_at = 0;
    }

    /// Ends the load and the mishaps, and has the workers take everything. Repeat it until the ledger is settled.
    pub(crate) fn drain(&mut self, env: &mut Env) {
        self.writer.set_posting(false);
        self.mishap_at = NEVER;
        for worker in &mut self.workers {
            let was_choosy = worker.habits.is_choosy;
            (worker.habits.work_max, worker.is_stalled) = (MILLISECOND, false);
            if was_choosy && worker.may_leave(&self.ledger) {
                worker.habits.is_choosy = false;
                worker.crash(env, &mut self.ledger);
            }
        }
    }

    pub(crate) fn due(&self) -> u64 {
        self.workers.iter().map(Worker::due).fold(self.writer.due().min(self.mishap_at), u64::min)
    }

    /// Call it after each fault that holds a member up.
    pub(crate) fn note_silence(&mut self, members: &[Member], env: &Env) {
        self.workers.iter().for_each(|worker| worker.note_silence(members, env, &mut self.ledger));
    }

    pub(crate) fn step(&mut self, plan: &Plan, env: &mut Env, members: &mut [Member]) {
        if self.mishap_at <= env.now {
            self.mishap_at = env.within(2 * plan.storm_length / MISHAPS_PER_STORM);
            self.strike(env);
        }
        if self.writer.due() <= env.now {
            self.writer.step(env, members, &mut self.ledger);
        }
        for worker in &mut self.workers {
            if worker.due() <= env.now {
                worker.step(env, members, &mut self.ledger);
            }
        }
        self.ledger.judge(env);
    }

    fn strike(&mut self, env: &mut Env) {
        let victim = env.rng.usize(..self.workers.len());
        let worker = &mut self.workers[victim];
        if !worker.may_leave(&self.ledger) {
            return;
        }
        worker.habits = draw_habits(worker.habits.is_choosy, env);
        match env.rng.u8(..8) {
            0 | 1 => worker.crash(env, &mut self.ledger),
            2..=4 => worker.close(env, &mut self.ledger),
            5 => {
                let unnoticed_max = pick(&mut env.rng, &[MILLISECOND, UNNOTICED_MAX]);
                worker.driver.cut(env, unnoticed_max);
            }
            6 => {
                let length = pick(&mut env.rng, &[100 * MILLISECOND, 2 * SECOND]);
                worker.frozen_until = env.within(length);
            }
            _ => worker.is_stalled = !worker.is_stalled,
        }
    }
}

fn draw_habits(is_choosy: bool, env: &mut Env) -> Habits {
    Habits {
        priority: pick(&mut env.rng, &[0, 0, 0, 1]),
        window: pick(&mut env.rng, &[2, 16, 1000]),
        work_max: pick(&mut env.rng, &[MILLISECOND, 80 * MILLISECOND, 800 * MILLISECOND]),
        rejects: env.rng.bool(),
        is_choosy,
    }
}
