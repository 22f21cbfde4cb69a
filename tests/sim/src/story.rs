//! The phases of a run: a storm of faults under load, and then proof that nothing was lost and everything works.

use tickspool_shard::{NodeReport, Report as Group, Standing};

use crate::checks::quota;
use crate::clients::{Consumer, FeedClients, KeyedClients, Producer};
use crate::env::{MILLISECOND, NEVER, SECOND};
use crate::faults::{ClusterFault, Fault, UNNOTICED_MAX};
use crate::member::{Crash, Member, node_of};
use crate::runner::Report;
use crate::tally::Count;
use crate::world::World;

const OPERATOR_DELAY: u64 = 12 * SECOND;
const HEALING_MAX: u64 = 30 * SECOND;

impl World {
    pub(crate) fn play(mut self) -> Report {
        self.storm();
        self.finish()
    }

    pub(crate) fn set_posting(&mut self, is_posting: bool) {
        self.producers.iter_mut().for_each(|producer| producer.set_posting(is_posting));
        self.named_producer.iter_mut().for_each(|producer| producer.set_posting(is_posting));
    }

    fn storm(&mut self) {
        // Now and then the storm strikes a cluster that is still being founded.
        if self.members.len() > 1 && !self.env.one_in(8) {
            self.wait_until_healthy();
            if self.plan.faults.iter().any(|(_, fault)| matches!(fault, Fault::Cluster(ClusterFault::RestoreCopy))) {
                self.copy_a_directory();
            }
        }
        let began = self.env.now;
        self.env.is_stormy = true;
        self.operator.iter_mut().for_each(|operator| operator.set_working(true));
        self.keyed.iter_mut().for_each(KeyedClients::begin_storm);
        self.set_posting(true);
        self.feeds.iter_mut().for_each(|feeds| feeds.begin_storm(&self.plan, &mut self.env));
        for (at, fault) in self.plan.faults.clone() {
            self.run_for(began + at - self.env.now);
            self.inject(fault);
            self.keyed.iter_mut().for_each(|keyed| keyed.note_silence(&self.members, &self.env));
        }
        self.run_for(began + self.plan.storm_length - self.env.now);
    }

    /// Every member then sees that directory's next start. If none had, a majority could forget what it has ACKed.
    fn copy_a_directory(&mut self) {
        self.set_posting(true);
        self.run_for(100 * MILLISECOND);
        self.set_posting(false);
        // A post that reached a stand-in leader's in-memory queue would rightly keep the lead there.
        self.wait_for("the answers", |world| world.ledger.unanswered == 0);
        let member = &mut self.members[self.plan.unlucky[0]];
        member.takes_copy = true;
        if self.env.rng.bool() {
            member.stop(&mut self.env)
        } else {
            member.crash_now(Crash::Kill, &self.env)
        }
        self.wait_for("a copy", |world| world.members.iter().any(Member::has_copy));
        self.wait_until_healthy();
        self.run_for(100 * MILLISECOND);
    }

    /// Heals every fault, and checks all that can only be checked at the end.
    pub(crate) fn finish(mut self) -> Report {
        self.keyed.iter_mut().for_each(|keyed| keyed.drain(&mut self.env));
        self.drain();
        self.finish_keyed();
        self.close_consumers();
        // Long enough for a journal that is in no hurry to tidy up.
        if self.env.one_in(8) && self.members.len() == 1 {
            self.run_for(31 * SECOND);
        }
        // Without a restart the probe tests the accounts that the storm left; with one, those that recovery rebuilds.
        if self.env.rng.bool() {
            self.cut_power();
        }
        self.members.iter_mut().for_each(|member| member.repair_damage(&self.env));
        self.run_for(SECOND);
        self.wait_until_healthy();
        self.check_settings();
        self.probe();
        self.drain();
        self.ledger.check_order(&self.env.tally);
        self.finish_feeds();
        self.members.iter_mut().for_each(|member| member.stop(&mut self.env));
        self.members.iter_mut().for_each(|member| member.stays_down_until = NEVER);
        self.wait_for("a clean stop", |world| world.members.iter().all(Member::is_down));
        Report { trace_hash: self.env.trace_hash, tally: self.env.tally }
    }

    /// Each reader must come to rest with all that it wants, and still be served after that. Then all are judged.
    fn finish_feeds(&mut self) {
        let Some(feeds) = &mut self.feeds else { return };
        feeds.add_late_readers(&self.plan, &mut self.env);
        let is_settled = |world: &Self| world.feeds.as_ref().is_some_and(|feeds| feeds.is_settled(&world.env));
        self.wait_for("the feeds' clients to settle", is_settled);
        self.run_for(UNNOTICED_MAX + SECOND);
        self.wait_for("the feeds' clients to settle", is_settled);
        for feeds in self.feeds.iter_mut() {
            feeds.ledger.note_quiet(&self.env);
            feeds.post_last_messages(&self.plan, &self.env);
        }
        self.run_for(SECOND);
        self.feeds.iter().for_each(FeedClients::check_stock_listeners);
        let Some(FeedClients { mut ledger, .. }) = self.feeds.take() else { return };
        ledger.judge(&self.ledger, &mut self.env);
        assert_eq!(ledger.unfinished(), None, "a reading never gets its feed's last message");
    }

    /// Ends the load and the faults, and has the consumers empty every queue.
    pub(crate) fn drain(&mut self) {
        self.env.say(format_args!("phase: drain"));
        self.env.is_stormy = false;
        self.operator.iter_mut().for_each(|operator| operator.set_working(false));
        self.set_posting(false);
        self.members.iter_mut().for_each(Member::heal);
        self.feeds.iter_mut().for_each(FeedClients::end_storm);
        self.consumers.iter_mut().for_each(Consumer::take_everything);
        let healed_at = self.members.iter().map(Member::healed_at).fold(self.fabric.healed_at(), u64::max);
        self.run_for(healed_at.saturating_sub(self.env.now));
        self.relieve_full_followers();
        loop {
            const DELIVERED: &str = "every ACKed message to be delivered";
            let is_delivered = |world: &Self| world.ledger.is_settled() && world.is_up();
            // Damage may come to light only now, as the backlog is read.
            let needs_operator =
                |world: &Self| world.members.iter().any(|it| it.has_asked_for_room) && world.lacks_voter();
            let began = self.env.now;
            self.wait_for(DELIVERED, |it| is_delivered(it) || needs_operator(it) || it.is_stuck_for_room(began));
            if !is_delivered(self) {
                if self.is_stuck_for_room(began) {
                    self.raise_budgets();
                }
                self.relieve_full_followers();
                self.wait_for(DELIVERED, is_delivered);
            }
            // A connection that is cut and does not know it may still hold messages.
            self.wait_until_healthy();
            let since = self.env.now;
            self.run_for(if self.ledger.is_calm && self.members.len() > 1 {
                SECOND / 4
            } else {
                UNNOTICED_MAX + SECOND / 2
            });
            let is_steady = self.members.iter().all(|member| member.serving_since().is_some_and(|at| at <= since));
            if is_steady && self.ledger.progress_at <= since && self.is_up() {
                return self.ledger.write_off_undelivered(&mut self.env);
            }
        }
    }

    /// A follower that has no room for what it missed comes back once the others have committed a way for it. If one of
    /// those is gone for good, that takes an operator who does what the alarm says.
    fn relieve_full_followers(&mut self) {
        for _ in 0..OPERATOR_DELAY / SECOND {
            if !self.lacks_voter() || self.members.len() == 1 {
                return;
            }
            self.readmit_removed();
            self.run_for(SECOND);
        }
        self.raise_budgets();
    }

    /// Whether so many followers have no room that the rest are no majority, which also takes that operator.
    fn is_stuck_for_room(&self, since: u64) -> bool {
        let full = self.members.iter().filter(|member| member.has_asked_for_room).count();
        2 * full > self.members.len() && self.env.now > since.max(self.ledger.progress_at) + OPERATOR_DELAY
    }

    fn raise_budgets(&mut self) {
        let full = self.members.iter_mut().filter(|member| member.has_asked_for_room);
        full.for_each(|member| member.restart_with_more_room(&mut self.env));
    }

    fn lacks_voter(&self) -> bool {
        let all_vote =
            |report: &Group| report.nodes.iter().all(|it| it.standing == Standing::Voter && it.concern.is_none());
        !self.members.iter().all(|member| member.reports().into_iter().all(all_vote))
    }

    fn readmit_removed(&mut self) {
        for &removed in &self.plan.unlucky {
            self.members.iter_mut().for_each(|it| it.change_membership(node_of(removed), true, &mut self.env));
        }
    }

    /// Waits until every member votes, has the whole log, and leads the partitions that it should.
    pub(crate) fn wait_until_healthy(&mut self) {
        let (count, began) = (self.members.len(), self.env.now);
        // A leader that holds last values in memory alone is not moved for balance.
        let may_stay = self.plan.feeds.iter().any(|feed| feed.durability.is_none() && feed.keeps_last_values);
        let is_well = |(partition, report): (usize, &Group)| {
            let has_all = |it: &NodeReport| {
                it.standing == Standing::Voter && it.concern.is_none() && it.last_entry == Some(report.committed)
            };
            (report.leader == Some(node_of(partition % count)) || (may_stay && report.leader.is_some()))
                && report.nodes.len() == count
                && report.nodes.iter().all(has_all)
        };
        let is_healthy =
            |member: &Member| member.serving_since().is_some() && member.reports().into_iter().enumerate().all(is_well);
        while count > 1 && !self.members.iter().all(is_healthy) {
            let reports = || Vec::from_iter(self.members.iter().map(Member::reports));
            assert!(self.env.now < began + HEALING_MAX, "the cluster does not become healthy: {:?}", reports());
            self.readmit_removed();
            self.run_for(200 * MILLISECOND);
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        self.members.iter().all(|member| member.serving_since().is_some())
            && self.producers.iter().all(Producer::has_opened_all)
            && self.consumers.iter().all(Consumer::is_as_wanted)
    }

    /// Every ACKed message of the keyed queue must get through, and every suspicion be cleared. Its clients then leave.
    fn finish_keyed(&mut self) {
        let end = self.env.now + HEALING_MAX;
        while let Some(keyed) = self.keyed.as_mut().filter(|keyed| !keyed.ledger.is_settled()) {
            keyed.ledger.judge(&self.env);
            let unconfirmed = Vec::from_iter(keyed.ledger.unconfirmed());
            assert!(self.env.now < end, "the keyed workers never get the messages with the ids {unconfirmed:?}");
            keyed.drain(&mut self.env);
            self.run_for(100 * MILLISECOND);
        }
        self.keyed = None;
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
