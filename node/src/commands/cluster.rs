//! The cluster as a command sees it: ask a shard or a partition's leader, and wait for the answer.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use tickspool_core::query::{CatalogQuery, Query, QueryAnswer, QueryResult};
use tickspool_core::{FileReader, NameInfo, NodeId, Notice, PartitionId};
use tickspool_shard::{ShardQuery, UserTable};
use tickspool_wire::admin::CommandError;

use crate::config::NodeConfig;
use crate::domain_files::DomainFiles;

pub(super) const SECOND: u64 = 1_000_000_000;
const LEADER_PATIENCE: u64 = 10 * SECOND;
/// How long to wait for an answer from a shard of this node, or from another node.
pub(super) const SHORT_PATIENCE: u64 = 2 * SECOND;

/// Takes the one kind of answer that a query has. Any other kind is a bug in the leader, and becomes an error.
macro_rules! take {
    ($answer:expr, $pattern:pat => $value:expr) => {
        match $answer {
            $pattern => $value,
            other => {
                return Err(tickspool_wire::admin::CommandError::Invalid(format!("a leader has answered {other:?}")))
            }
        }
    };
}
pub(super) use take;

/// Which shard a query goes to.
#[derive(Clone, Copy)]
pub(crate) enum Recipient {
    /// The one that holds this partition, in the member that is best placed.
    Partition(PartitionId),
    /// One of all the shards of the process.
    Shard(usize),
}

pub(crate) struct Cluster {
    config: NodeConfig,
    pub(super) files: DomainFiles,
    partition_count: u16,
    shard_count: usize,
    exchange: RefCell<Exchange>,
}

/// The state that the node and its commands share. No command may keep it borrowed across an `await`.
pub(crate) struct Exchange {
    pub(crate) now: u64,
    /// The earliest time at which a command has to be polled again.
    pub(crate) wake_at: u64,
    /// The identity under which the catalog records the files that this node has read.
    pub(crate) reader: FileReader,
    /// The cluster's other nodes, and whether each is within reach.
    pub(crate) peers: Vec<(NodeId, bool)>,
    pub(crate) users: UserTable,
    /// The shards must be sent `users` ahead of `queries`.
    pub(crate) has_new_users: bool,
    pub(crate) queries: Vec<(u64, Recipient, ShardQuery)>,
    pub(crate) notices: Vec<Notice>,
    /// The answer to each query that is still awaited, by the query's number. It is `None` until it arrives.
    answers: BTreeMap<u64, Option<QueryResult>>,
    last_query: u64,
}

/// A query that is on its way. Start several before awaiting the first, and they run together.
pub(super) struct Pending<'a> {
    cluster: &'a Cluster,
    number: u64,
    partition: PartitionId,
    deadline: u64,
}

impl Cluster {
    pub(crate) fn new(
        config: NodeConfig,
        files: DomainFiles,
        reader: FileReader,
        partition_count: u16,
        shard_count: usize,
    ) -> Self {
        let (peers, users, queries, notices, answers) = Default::default();
        let exchange = Exchange {
            now: 0,
            wake_at: 0,
            reader,
            peers,
            users,
            has_new_users: false,
            queries,
            notices,
            answers,
            last_query: 0,
        };
        Self { config, files, partition_count, shard_count, exchange: RefCell::new(exchange) }
    }

    pub(crate) fn config(&self) -> &NodeConfig {
        &self.config
    }

    pub(crate) fn exchange(&self) -> RefMut<'_, Exchange> {
        self.exchange.borrow_mut()
    }

    /// Takes a shard's answer, unless its asker has given up.
    pub(crate) fn answered(&self, number: u64, result: QueryResult) {
        self.exchange().answers.entry(number).and_modify(|awaited| *awaited = Some(result));
    }

    /// Waits until the catalog's leader has sent the users, by when this node's files are in the catalog too. Returns
    /// false if that has not happened by the deadline.
    pub(crate) async fn has_heard_by(&self, deadline: u64) -> bool {
        poll_fn(|_| {
            let mut exchange = self.exchange();
            if exchange.users.is_confirmed { Poll::Ready(true) } else { exchange.wait_until(deadline).map(|()| false) }
        })
        .await
    }

    pub(super) fn now(&self) -> u64 {
        self.exchange().now
    }

    pub(super) async fn sleep(&self, nanos: u64) {
        let deadline = self.now() + nanos;
        poll_fn(|_| self.exchange().wait_until(deadline)).await;
    }

    pub(super) fn log(&self, notice: Notice) {
        self.exchange().notices.push(notice);
    }

    pub(super) fn partitions(&self) -> impl Iterator<Item = PartitionId> + use<> {
        (0..self.partition_count).map(PartitionId)
    }

    pub(super) fn send(&self, recipient: Recipient, query: ShardQuery, patience: u64) -> Pending<'_> {
        let mut exchange = self.exchange();
        exchange.last_query += 1;
        let number = exchange.last_query;
        exchange.queries.push((number, recipient, query));
        exchange.answers.insert(number, None);
        let partition = if let Recipient::Partition(partition) = recipient { partition } else { PartitionId::CATALOG };
        Pending { cluster: self, number, partition, deadline: exchange.now.saturating_add(patience) }
    }

    /// The answers of this node's shards, but for those that do not answer in time.
    pub(super) async fn ask_shards(&self, query: impl Fn() -> ShardQuery) -> Vec<QueryAnswer> {
        let pending = (0..self.shard_count).map(|shard| self.send(Recipient::Shard(shard), query(), SHORT_PATIENCE));
        join_all(pending).await.into_iter().flatten().collect()
    }

    pub(super) fn ask_within(&self, partition: PartitionId, query: Query, patience: u64) -> Pending<'_> {
        self.send(Recipient::Partition(partition), ShardQuery::Leader(partition, query), patience)
    }

    pub(super) fn ask(&self, partition: PartitionId, query: Query) -> Pending<'_> {
        self.ask_within(partition, query, LEADER_PATIENCE)
    }

    pub(super) fn ask_catalog(&self, query: CatalogQuery) -> Pending<'_> {
        self.ask(PartitionId::CATALOG, Query::Catalog(query))
    }

    /// Puts each query to its partition's leader, and adds up what they count.
    pub(super) async fn count(
        &self,
        queries: impl IntoIterator<Item = (PartitionId, Query)>,
    ) -> Result<u64, CommandError> {
        let answers = join_all(queries.into_iter().map(|(partition, query)| self.ask(partition, query))).await;
        answers.into_iter().map(|answer| Ok(if let QueryAnswer::Count(count) = answer? { count } else { 0 })).sum()
    }

    /// Puts one query to every partition's leader, and adds up what they count.
    pub(super) async fn count_everywhere(&self, query: Query) -> Result<u64, CommandError> {
        self.count(self.partitions().map(|partition| (partition, query.clone()))).await
    }

    pub(super) async fn lookup(&self, name: &str) -> Result<NameInfo, CommandError> {
        Ok(
            take!(self.ask_catalog(CatalogQuery::Lookup { name: name.to_owned() }).await?, QueryAnswer::Name(info) => info),
        )
    }

    pub(super) async fn names(&self) -> Result<Vec<NameInfo>, CommandError> {
        Ok(take!(self.ask_catalog(CatalogQuery::List).await?, QueryAnswer::Names(names) => names))
    }
}

impl Exchange {
    fn wait_until(&mut self, deadline: u64) -> Poll<()> {
        if self.now >= deadline {
            return Poll::Ready(());
        }
        self.wake_at = self.wake_at.min(deadline);
        Poll::Pending
    }
}

impl Future for Pending<'_> {
    type Output = QueryResult;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<QueryResult> {
        let mut exchange = self.cluster.exchange();
        match exchange.answers.get_mut(&self.number).and_then(Option::take) {
            Some(result) => Poll::Ready(result),
            None => exchange.wait_until(self.deadline).map(|()| Err(CommandError::NoAnswer(self.partition))),
        }
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.cluster.exchange().answers.remove(&self.number);
    }
}

/// Runs futures together. Those of the `futures` crate poll only what has been woken, and nothing here has a waker.
pub(super) async fn join_all<F: Future>(futures: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    let mut slots = Vec::from_iter(futures.into_iter().map(|future| (Box::pin(future), Poll::Pending)));
    poll_fn(|context| {
        for (future, outcome) in slots.iter_mut().filter(|(_, outcome)| outcome.is_pending()) {
            *outcome = future.as_mut().poll(context);
        }
        if slots.iter().all(|(_, outcome)| outcome.is_ready()) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    slots
        .into_iter()
        .filter_map(|(_, outcome)| if let Poll::Ready(output) = outcome { Some(output) } else { None })
        .collect()
}
