//! The commands about queues and shards.

use std::collections::BTreeMap;

use tickspool_core::query::{CatalogQuery, QUEUES_PER_PAGE, Query, QueryAnswer};
use tickspool_core::{Domain, PartitionId, QueueId};
use tickspool_shard::ShardQuery;
use tickspool_wire::admin::{Answer, CommandError, QueueSummary};

use super::cluster::{Cluster, Pending, Recipient, SHORT_PATIENCE, join_all, take};
use super::operator::Operator;

pub(super) async fn sample_shards(cluster: &Cluster, operator: &Operator) -> Result<Answer, CommandError> {
    operator.require_all()?;
    let sample = |answer| if let QueryAnswer::Shard(sample) = answer { Some(*sample) } else { None };
    Ok(Answer::Shards(cluster.ask_shards(|| ShardQuery::Sample).await.into_iter().filter_map(sample).collect()))
}

pub(super) async fn list(cluster: &Cluster, operator: &Operator, name: Option<&str>) -> Result<Answer, CommandError> {
    let mut queues = match name {
        Some(name) => gather(cluster, Some(&operator.domain_to_read(cluster, name).await?.name)).await?,
        None => {
            operator.require_any()?;
            gather(cluster, None).await?
        }
    };
    queues.retain(|queue| operator.require(&queue.domain).is_ok());
    Ok(Answer::Queues(queues))
}

/// A shard that does not answer in time is left out, so that a scrape still shows the others.
pub(super) async fn list_own(cluster: &Cluster, operator: &Operator) -> Result<Answer, CommandError> {
    operator.require_all()?;
    let page = |partition, after| {
        cluster.send(Recipient::Partition(partition), ShardQuery::OwnQueues(partition, after), SHORT_PATIENCE)
    };
    let lists = join_all(cluster.partitions().map(|partition| pages(move |after| page(partition, after)))).await;
    Ok(Answer::Queues(in_order(lists.into_iter().flatten().flatten().collect())))
}

pub(super) async fn describe(
    cluster: &Cluster,
    operator: &Operator,
    name: &str,
    queue: &str,
) -> Result<Answer, CommandError> {
    let domain = operator.domain_to_read(cluster, name).await?;
    Ok(
        take!(ask_holder(cluster, &domain, queue, |queue| Query::Describe { queue }).await?, QueryAnswer::Queue(detail) => Answer::Queue(detail)),
    )
}

pub(super) async fn peek(
    cluster: &Cluster,
    operator: &Operator,
    name: &str,
    queue: &str,
    query: impl FnOnce(QueueId) -> Query,
) -> Result<Answer, CommandError> {
    let domain = operator.domain_to_read(cluster, name).await?;
    Ok(take!(ask_holder(cluster, &domain, queue, query).await?, QueryAnswer::Messages(page) => Answer::Messages(page)))
}

pub(super) async fn purge(
    cluster: &Cluster,
    operator: &Operator,
    name: &str,
    queue: Option<&str>,
    app: Option<String>,
) -> Result<Answer, CommandError> {
    operator.domain_to_change(cluster, name).await?;
    let located = locate(cluster, name, queue).await?;
    count_in_pages(cluster, located, |queues| Query::Purge { queues, app: app.clone() }).await.map(Answer::Purged)
}

pub(super) async fn delete(
    cluster: &Cluster,
    operator: &Operator,
    name: &str,
    queue: &str,
) -> Result<Answer, CommandError> {
    let domain = operator.domain_to_change(cluster, name).await?;
    ask_holder(cluster, &domain, queue, |id| Query::Delete { queues: vec![id], with_messages: false }).await?;
    Ok(Answer::Deleted { uri: format!("bmq://{name}/{queue}") })
}

pub(super) async fn collect(cluster: &Cluster, operator: &Operator) -> Result<Answer, CommandError> {
    operator.require_all()?;
    cluster.count_everywhere(Query::Collect).await.map(Answer::Collected)
}

/// The queues of one domain or all, in the whole cluster, by name.
pub(super) async fn gather(cluster: &Cluster, domain: Option<&str>) -> Result<Vec<QueueSummary>, CommandError> {
    let page = |partition, after| cluster.ask(partition, Query::Queues { domain: domain.map(Into::into), after });
    let lists = join_all(cluster.partitions().map(|partition| pages(move |after| page(partition, after)))).await;
    Ok(in_order(lists.into_iter().collect::<Result<Vec<_>, _>>()?.concat()))
}

/// The ids of one queue of a domain, which must exist, or of all its queues, by partition.
pub(super) async fn locate(
    cluster: &Cluster,
    domain: &str,
    queue: Option<&str>,
) -> Result<BTreeMap<PartitionId, Vec<QueueId>>, CommandError> {
    let query = CatalogQuery::Locate { domain: domain.to_owned(), queue: queue.map(Into::into) };
    let mut located = BTreeMap::<_, Vec<_>>::new();
    for address in take!(cluster.ask_catalog(query).await?, QueryAnswer::Addresses(addresses) => addresses) {
        located.entry(address.partition).or_default().push(address.queue);
    }
    match queue {
        Some(queue) if located.is_empty() => Err(no_such_queue(domain, queue)),
        _ => Ok(located),
    }
}

/// Puts a query about many queues to their leaders a page at a time, so that no turn of a shard is long. Returns the sum
/// of what they count.
pub(super) async fn count_in_pages(
    cluster: &Cluster,
    located: BTreeMap<PartitionId, Vec<QueueId>>,
    query: impl Fn(Vec<QueueId>) -> Query,
) -> Result<u64, CommandError> {
    let count_on = async |(partition, ids): (PartitionId, Vec<QueueId>)| {
        let mut count = 0;
        for page in ids.chunks(QUEUES_PER_PAGE) {
            count += cluster.count([(partition, query(page.to_vec()))]).await?;
        }
        Ok(count)
    };
    join_all(located.into_iter().map(count_on)).await.into_iter().sum()
}

/// Asks the leader of the partition that holds a queue.
pub(super) async fn ask_holder(
    cluster: &Cluster,
    domain: &Domain,
    queue: &str,
    query: impl FnOnce(QueueId) -> Query,
) -> Result<QueryAnswer, CommandError> {
    let (partition, ids) = locate(cluster, &domain.name, Some(queue)).await?.pop_first().expect("the queue exists");
    match cluster.ask(partition, query(ids[0])).await? {
        QueryAnswer::QueueGone => Err(no_such_queue(&domain.name, queue)),
        answer => Ok(answer),
    }
}

fn no_such_queue(domain: &str, queue: &str) -> CommandError {
    CommandError::NoSuchQueue { uri: format!("bmq://{domain}/{queue}") }
}

async fn pages<'a>(page_after: impl Fn(QueueId) -> Pending<'a>) -> Result<Vec<QueueSummary>, CommandError> {
    let (mut all, mut next) = (Vec::new(), Some(QueueId(0)));
    while let Some(after) = next {
        let queues = take!(page_after(after).await?, QueryAnswer::Queues(queues) => queues);
        next = queues.get(QUEUES_PER_PAGE - 1).map(|last| QueueId(last.id));
        all.extend(queues);
    }
    Ok(all)
}

fn in_order(mut queues: Vec<QueueSummary>) -> Vec<QueueSummary> {
    queues.sort_unstable_by(|a, b| (&a.domain, &a.name).cmp(&(&b.domain, &b.name)));
    // A queue that was made anew between two pages would be a repeated series to Prometheus.
    queues.dedup_by(|a, b| (&a.domain, &a.name) == (&b.domain, &b.name));
    queues
}
