//! A stand-in for the host thread.

use tickspool_core::{PartitionId, PeerRequest, Settings};
use tickspool_shard::{Channel, FromNode, Report, Rights, ToNode, Visitor};

use super::{Process, STALL_NANOS_MAX, Setup, WAKE_NANOS_MAX};
use crate::env::{Env, MILLISECOND, NEVER};
use crate::network::Socket;
use crate::tally::Count;

const HOST_RETRY: u64 = 10 * MILLISECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Serving,
    /// One of them is damaged or distrusted.
    ClosingReplicas,
    ReplicasClosed,
    Retiring,
    Stopping,
}

impl Process {
    pub(crate) fn stop(&mut self, env: &mut Env) {
        match self.phase {
            Phase::Retiring | Phase::Stopping => {}
            _ if self.has_peers => self.enter(Phase::Retiring, || FromNode::Retire, env),
            _ => self.enter(Phase::Stopping, || FromNode::Stop, env),
        }
    }

    pub(crate) fn close_replicas(&mut self, env: &mut Env) {
        self.enter(Phase::ClosingReplicas, || FromNode::CloseReplicas, env);
    }

    pub(crate) fn open_replicas(&mut self, setup: &Setup, env: &mut Env) {
        let shard_count = self.links.len();
        for (shard, (link, core)) in self.links.iter_mut().zip(&mut self.cores).enumerate() {
            link.send(FromNode::OpenReplicas(setup.plans(shard, shard_count, env)));
            core.is_ready = false;
        }
        (self.phase, self.has_recovered) = (Phase::Serving, false);
        self.reports.fill(Report::default());
        self.ring_host(env);
    }

    pub(crate) fn tell_all(&mut self, message: impl Fn() -> FromNode<Socket>, env: &mut Env) {
        self.links.iter_mut().for_each(|link| link.send(message()));
        self.ring_host(env);
    }

    pub(crate) fn tell_owner(&mut self, partition: PartitionId, message: FromNode<Socket>, env: &mut Env) {
        let owner = usize::from(partition.0) % self.links.len();
        self.links[owner].send(message);
        self.ring_host(env);
    }

    pub(crate) fn take_unconnected(&mut self) -> Vec<Channel> {
        self.dial_at = NEVER;
        std::mem::take(&mut self.unconnected)
    }

    pub(crate) fn redial(&mut self, channel: Channel, at: u64) {
        self.unconnected.push(channel);
        self.dial_at = self.dial_at.min(at);
    }

    fn enter(&mut self, phase: Phase, message: impl Fn() -> FromNode<Socket>, env: &mut Env) {
        (self.phase, self.awaited) = (phase, self.links.len());
        self.tell_all(message, env);
    }

    /// Returns whether every shard has now answered.
    fn answered(&mut self, phase: Phase) -> bool {
        self.awaited -= usize::from(self.phase == phase);
        self.phase == phase && self.awaited == 0
    }

    pub(super) fn ring_host(&mut self, env: &mut Env) {
        let stalls = env.is_stormy && env.one_in(20);
        self.host_due = self.host_due.min(env.within(if stalls { STALL_NANOS_MAX } else { WAKE_NANOS_MAX }));
    }

    /// Does the host's work if that is due, and returns the codes of what it has logged.
    pub(crate) fn run_host(&mut self, domains: &[(String, Settings)], env: &mut Env) -> Vec<tickspool_core::Code> {
        let mut codes = Vec::new();
        if self.host_due > env.now {
            return codes;
        }
        for index in 0..self.links.len() {
            while let Some(message) = self.links[index].receive() {
                codes.extend(self.hear(index, message, domains, env));
            }
        }
        if self.phase == Phase::Serving && self.cores.iter().all(|core| core.is_ready) {
            self.ready_at.get_or_insert(env.now);
            self.has_recovered = true;
            for socket in self.backlog.drain(..) {
                let shard = env.rng.usize(..self.links.len());
                let visitor =
                    Visitor { address: ([127, 0, 0, 1], 1).into(), anonymous: Rights::all().into(), is_beyond: None };
                self.links[shard].send(FromNode::Accept(socket, visitor));
            }
        }
        for (link, core) in self.links.iter_mut().zip(&mut self.cores) {
            if link.flush() {
                core.ring(env);
            }
        }
        let has_overflow = self.links.iter().any(|link| link.overflow_len() > 0);
        self.host_due = if has_overflow { env.now + HOST_RETRY } else { NEVER };
        codes
    }

    fn hear(
        &mut self,
        index: usize,
        message: ToNode,
        domains: &[(String, Settings)],
        env: &mut Env,
    ) -> Option<tickspool_core::Code> {
        match message {
            ToNode::Ready => self.cores[index].is_ready = true,
            ToNode::Stopped => {}
            ToNode::Report(partition, report) => self.reports[usize::from(partition.0)] = report,
            ToNode::PeerLost(channel, cause) => {
                env.say(format_args!("lost {channel:?}: {cause}"));
                let is_blamed = cause.contains("message") || cause.contains("never sent");
                assert!(!is_blamed, "a peer was blamed for what it sent: {cause}");
                if channel.node < self.node {
                    self.redial(channel, env.now);
                }
            }
            ToNode::Failed(partition, error) => {
                env.say(format_args!("partition {partition} has failed: {error}"));
                match self.phase {
                    Phase::Serving if self.has_peers && error.is_corruption() => self.close_replicas(env),
                    Phase::ClosingReplicas => {}
                    _ => self.stop(env),
                }
                self.failures.push((partition, error));
            }
            ToNode::ReplicasClosed if self.answered(Phase::ClosingReplicas) => self.phase = Phase::ReplicasClosed,
            ToNode::Retired if self.answered(Phase::Retiring) => self.enter(Phase::Stopping, || FromNode::Stop, env),
            ToNode::ReplicasClosed | ToNode::Retired => {}
            news @ (ToNode::Command { .. } | ToNode::Authenticate { .. } | ToNode::Found(..) | ToNode::Drained) => {
                unreachable!("nothing called for {news:?}")
            }
            ToNode::Notice(notice) => {
                env.say(format_args!("{}: {}", notice.code, notice.text));
                env.tally.note(Count::Notice(notice.code));
                env.tally.add(Count::Removals, notice.text.ends_with("is removed").into());
                env.tally.add(Count::DroppedLearners, notice.text.ends_with("its learner goes").into());
                return Some(notice.code);
            }
            ToNode::ReadDomain(name) => {
                let domain = domains.iter().find(|(known, _)| *known == name).expect("only known domains are used");
                let answer = PeerRequest::DomainRead { name, found: Box::new(Ok(domain.clone())) };
                self.links[index].send(FromNode::Answer(PartitionId::CATALOG, answer));
            }
        }
        None
    }
}
