//! Blocking calls to the host, and through it to the shards.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use tickspool_core::admin::{Answer, DeduplicationUsage, QUEUES_PER_PAGE, Query, QueueSummary};
use tickspool_core::{PartitionId, QueueId};

use crate::runtime::{Broker, BrokerConfig};
use tickspool_shard::runtime::Doorbells;
use tickspool_shard::sample::{Finding, Inquiry, ShardSample};

const LEADER_PATIENCE: Duration = Duration::from_secs(10);
const SHARD_PATIENCE: Duration = Duration::from_secs(2);
/// An election is over well within this many pauses.
const NO_LEADER_RETRIES: usize = 30;
const NO_LEADER_PAUSE: Duration = Duration::from_millis(100);
const STOPPED: &str = "the broker is stopping";

/// Something for the host thread to do.
pub(crate) type Errand = Box<dyn FnOnce(&mut Broker) + Send>;

#[derive(Clone)]
pub(crate) struct Desk {
    pub(super) config: Arc<BrokerConfig>,
    pub(super) partition_count: u16,
    errands: Sender<Errand>,
    doorbells: Arc<Doorbells>,
}

impl Desk {
    pub(crate) fn new(
        config: BrokerConfig,
        partition_count: u16,
        doorbells: Arc<Doorbells>,
    ) -> (Self, Receiver<Errand>) {
        let (errands, receiver) = mpsc::channel();
        (Self { config: Arc::new(config), partition_count, errands, doorbells }, receiver)
    }

    /// Has the host do something, without waiting for it.
    pub(crate) fn tell_host(&self, errand: impl FnOnce(&mut Broker) + Send + 'static) {
        if self.errands.send(Box::new(errand)).is_ok() {
            self.doorbells.node.ring_anyway();
        }
    }

    pub(super) fn ask_host<T: Send + 'static>(
        &self,
        ask: impl FnOnce(&mut Broker) -> T + Send + 'static,
    ) -> Result<T, String> {
        let (sender, receiver) = mpsc::channel();
        self.tell_host(move |broker| drop(sender.send(ask(broker))));
        receiver.recv().map_err(|_| STOPPED.to_owned())
    }

    pub(super) fn partitions(&self) -> impl Iterator<Item = PartitionId> + use<> {
        (0..self.partition_count).map(PartitionId)
    }

    pub(super) fn ask_leader(&self, partition: PartitionId, query: &Query) -> Result<Answer, String> {
        for _ in 0..NO_LEADER_RETRIES {
            let inquiry = Inquiry::Query(partition, query.clone());
            match self
                .ask_host(move |broker| broker.inquire_of_partition(partition, inquiry))?
                .recv_timeout(LEADER_PATIENCE)
            {
                Ok(Finding::Answer(Answer::NoLeader)) => std::thread::sleep(NO_LEADER_PAUSE),
                Ok(Finding::Answer(Answer::Refused(reason))) => return Err(reason),
                Ok(Finding::Answer(answer)) => return Ok(answer),
                _ => {
                    return Err(format!(
                        "the leader of partition {partition} has not answered, and may or may not have acted"
                    ));
                }
            }
        }
        Err(format!("partition {partition} has no leader within this node's reach; see `tickspool cluster status`"))
    }

    pub(super) fn ask_every_leader(&self, query: &Query) -> Result<Vec<Answer>, String> {
        self.partitions().map(|partition| self.ask_leader(partition, query)).collect()
    }

    /// The queues of one domain or all, in the whole cluster, by name.
    pub(super) fn queues(&self, domain: Option<&str>) -> Result<Vec<QueueSummary>, String> {
        self.gather(|partition, after| {
            self.ask_leader(partition, &Query::Queues { domain: domain.map(Into::into), after })
        })
    }

    /// The queues that this process leads.
    pub(super) fn own_queues(&self) -> Result<Vec<QueueSummary>, String> {
        self.gather(|partition, after| {
            let ask =
                move |broker: &mut Broker| broker.inquire_of_partition(partition, Inquiry::OwnQueues(partition, after));
            match self.ask_host(ask)?.recv_timeout(SHARD_PATIENCE) {
                Ok(Finding::Answer(answer)) => Ok(answer),
                _ => Ok(Answer::NoLeader),
            }
        })
    }

    /// Each domain's use of its room for deduplication on a partition, or nothing if its leader does not answer in time.
    pub(super) fn deduplication(&self, partition: PartitionId) -> Result<Vec<DeduplicationUsage>, String> {
        let inquiry = Inquiry::Query(partition, Query::Deduplication);
        match self.ask_host(move |broker| broker.inquire_of_partition(partition, inquiry))?.recv_timeout(SHARD_PATIENCE)
        {
            Ok(Finding::Answer(Answer::Deduplication(usages))) => Ok(usages),
            _ => Ok(Vec::new()),
        }
    }

    /// The figures of each shard that answers in time, and the number of those that do not.
    pub(super) fn samples(&self) -> Result<(Vec<ShardSample>, usize), String> {
        let pending = self.ask_host(Broker::sample_shards)?;
        let sample = |answer: &Receiver<_>| {
            if let Ok(Finding::Sample(it)) = answer.recv_timeout(SHARD_PATIENCE) { Some(*it) } else { None }
        };
        let samples = Vec::from_iter(pending.iter().filter_map(sample));
        let silent = pending.len() - samples.len();
        Ok((samples, silent))
    }

    fn gather(
        &self,
        page: impl Fn(PartitionId, QueueId) -> Result<Answer, String>,
    ) -> Result<Vec<QueueSummary>, String> {
        let mut all = Vec::new();
        for partition in self.partitions() {
            let mut after = Some(QueueId(0));
            while let Some(Answer::Queues(queues)) = after.map(|after| page(partition, after)).transpose()? {
                after = queues.get(QUEUES_PER_PAGE - 1).map(|last| last.id);
                all.extend(queues);
            }
        }
        all.sort_unstable_by(|a, b| (&a.domain, &a.name).cmp(&(&b.domain, &b.name)));
        // A queue that moved between two leaders' pages, or was made anew, would be a repeated series to Prometheus.
        all.dedup_by(|a, b| (&a.domain, &a.name) == (&b.domain, &b.name));
        Ok(all)
    }
}
