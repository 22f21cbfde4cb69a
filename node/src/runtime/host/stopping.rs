//! The steps of a graceful stop: drain the consumers, hand over the lead, close the journals.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tickspool_shard::runtime::monotonic_nanos;

use super::Broker;
use super::member::State;
use crate::runtime::BrokerError;
use tickspool_shard::FromNode;
use tickspool_shard::runtime::Doorbells;

/// Stops a broker from another thread.
#[derive(Clone)]
pub struct Stopper {
    requests: Arc<AtomicUsize>,
    pub(super) doorbells: Arc<Doorbells>,
}

impl Stopper {
    pub(super) fn new(doorbells: Arc<Doorbells>) -> Self {
        Self { requests: Arc::default(), doorbells }
    }

    /// Has [`Broker::run`] stop in good order and return. A second call ends its wait for consumers.
    pub fn stop(&self) {
        self.requests.fetch_add(1, Ordering::Relaxed);
        self.doorbells.node.ring();
    }

    pub(super) fn requests(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }
}

impl Broker {
    /// Takes no more clients and pushes no more, and gives consumers time to confirm what they hold.
    pub(super) fn drain(&mut self) -> Result<(), BrokerError> {
        self.listener.close();
        let timeout = self.config.shutdown_timeout;
        if self.failure.is_some() || timeout.is_zero() {
            return Ok(());
        }
        tracing::info!(
            "stopping; consumers have up to {timeout:?} to confirm what they hold, or until a second signal"
        );
        let until = monotonic_nanos() + timeout.as_nanos() as u64;
        self.draining = Some((self.shards().count(), until));
        self.members
            .iter_mut()
            .flat_map(|member| &mut member.shards)
            .for_each(|shard| shard.link.send(FromNode::Drain));
        let outcome = self.serve_until(false, |broker| {
            let is_over = |(awaited, until)| awaited == 0 || monotonic_nanos() >= until;
            broker.draining.is_some_and(is_over) || broker.failure.is_some() || broker.stopper.requests() > 1
        });
        self.draining = None;
        outcome
    }

    /// Has each leader commit what it has decided and hand over, while sessions and followers are still there.
    pub(super) fn retire(&mut self) -> Result<(), BrokerError> {
        if !self.config.has_peers() {
            return Ok(());
        }
        self.members.iter_mut().for_each(|member| member.enter(State::Retiring, || FromNode::Retire));
        let has_lost_shard = |broker: &Self| broker.shards().any(|shard| shard.thread.is_none());
        self.serve_until(false, |broker| {
            has_lost_shard(broker) || broker.members.iter().all(|it| it.state == State::Retired)
        })
    }

    pub(super) fn stop_shards(&mut self) -> Result<(), BrokerError> {
        self.listener.close();
        self.members.iter_mut().for_each(|member| member.enter(State::Retired, || FromNode::Stop));
        self.serve_until(false, |broker| broker.shards().all(|shard| shard.thread.is_none()))
    }
}
