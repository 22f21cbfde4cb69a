//! The phases of a run: a storm of faults under load, and then proof that nothing was lost and everything works.

use crate::checks::quota;
use crate::clients::{Consumer, Producer};
use crate::env::SECOND;
use crate::faults::UNNOTICED_MAX;
use crate::member::{Crash, Member};
use crate::runner::Report;
use crate::tally::Count;
use crate::world::World;

impl World {
    pub(crate) fn play(mut self) -> Report {
        self.storm();
        self.finish()
    }

    pub(crate) fn set_posting(&mut self, is_posting: bool) {
        self.producers.iter_mut().for_each(|producer| producer.set_posting(is_posting));
    }

    fn storm(&mut self) {
        self.env.is_stormy = true;
        self.set_posting(true);
        for (at, fault) in self.plan.faults.clone() {
            self.run_for(at - self.env.now);
            self.inject(fault);
        }
        self.run_for(self.plan.storm_length - self.env.now);
    }

    /// Heals every fault, and checks all that can only be checked at the end.
    pub(crate) fn finish(mut self) -> Report {
        self.drain();
        self.close_consumers();
        // Long enough for a journal that is in no hurry to tidy up.
        if self.env.one_in(8) {
            self.run_for(31 * SECOND);
        }
        // Without a restart the probe tests the accounts that the storm left; with one, those that recovery rebuilds.
        if self.env.rng.bool() {
            self.cut_power();
        }
        self.members.iter_mut().for_each(|member| member.repair_damage(&self.env));
        self.run_for(SECOND);
        self.probe();
        self.drain();
        self.ledger.check_order(&self.env.tally);
        self.members.iter_mut().for_each(|member| member.stop(&mut self.env));
        self.wait_for("a clean stop", |world| world.members.iter().all(Member::is_down));
        Report { trace_hash: self.env.trace_hash, tally: self.env.tally }
    }

    /// Ends the load and the faults, and has the consumers empty every queue.
    pub(crate) fn drain(&mut self) {
        self.env.say(format_args!("phase: drain"));
        self.env.is_stormy = false;
        self.set_posting(false);
        self.members.iter_mut().for_each(Member::heal);
        self.consumers.iter_mut().for_each(Consumer::take_everything);
        loop {
            self.wait_for("every ACKed message to be delivered", |world| world.ledger.is_settled() && world.is_up());
            // A connection that is cut and does not know it may still hold messages.
            let since = self.env.now;
            self.run_for(UNNOTICED_MAX + SECOND / 2);
            let is_steady = self.members.iter().all(|member| member.serving_since().is_some_and(|at| at <= since));
            if is_steady && self.ledger.progress_at <= since && self.is_up() {
                return self.ledger.write_off_undelivered(&mut self.env);
            }
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        self.members.iter().all(|member| member.serving_since().is_some())
            && self.producers.iter().all(Producer::has_opened_all)
            && self.consumers.iter().all(Consumer::is_as_wanted)
    }

    fn close_consumers(&mut self) {
        self.consumers.iter_mut().for_each(Consumer::leave);
        self.wait_for("the consumers to close", Self::is_up);
    }

    pub(crate) fn cut_power(&mut self) {
        self.members.iter_mut().for_each(|member| member.crash_now(Crash::PowerCut, &self.env));
        self.run_for(SECOND);
        self.wait_for("a restart", Self::is_up);
    }

    /// Every queue is empty now, so each must take a message, and one with a quota exactly as many as that allows.
    fn probe(&mut self) {
        self.env.say(format_args!("phase: probe"));
        let queues = self.plan.queues.clone();
        let unlimited = self.consumers.iter_mut().filter(|consumer| queues[consumer.queue].quota.is_none());
        unlimited.for_each(Consumer::take_everything);
        self.wait_for("the consumers to open", Self::is_up);
        self.ledger.is_calm = true;
        for (number, queue) in queues.iter().enumerate() {
            let probe = quota::Probe::of(queue.quota);
            let before = self.env.tally.get(Count::Acks);
            for _ in 0..probe.posts {
                self.producers[0].post_plain(number, probe.payload_bytes, &mut self.env, &mut self.ledger);
            }
            self.wait_for("the probe's ACKs", |world| world.ledger.unanswered == 0);
            probe.check(number, self.env.tally.get(Count::Acks) - before, &mut self.env.tally);
        }
    }
}
