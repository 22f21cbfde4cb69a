//! The node's part in a backup: it freezes the partitions together, and passes on the reads of each.

use tickspool_core::PartitionId;
use tickspool_core::query::{BackupStep, Query, QueryAnswer};
use tickspool_wire::admin::{Answer, CommandError, FrozenPartition};

use super::cluster::{Cluster, SHORT_PATIENCE, join_all, take};
use super::operator::Operator;

/// A backup holds every domain's messages and every user's password hash, so each step needs the admin right for `*`.
pub(super) async fn begin(cluster: &Cluster, operator: &Operator, id: u64) -> Result<Answer, CommandError> {
    operator.require_all()?;
    let frozen = freeze(cluster, id).await;
    if frozen.is_err() {
        end(cluster, operator, id).await?;
    }
    frozen.map(Answer::BackupBegun)
}

pub(super) async fn read(
    cluster: &Cluster,
    operator: &Operator,
    id: u64,
    partition: PartitionId,
    offset: u64,
) -> Result<Answer, CommandError> {
    operator.require_all()?;
    if !cluster.partitions().any(|known| known == partition) {
        return Err(CommandError::Invalid(format!("there is no partition {partition}")));
    }
    let answer = cluster.ask(partition, Query::Backup(id, BackupStep::Read(offset))).await?;
    Ok(take!(answer, QueryAnswer::BackupChunk(chunk) => Answer::BackupChunk(chunk)))
}

/// A leader that does not hear of the end drops the backup by itself, once it has been idle for long enough.
pub(super) async fn end(cluster: &Cluster, operator: &Operator, id: u64) -> Result<Answer, CommandError> {
    operator.require_all()?;
    let end = |partition| cluster.ask_within(partition, Query::Backup(id, BackupStep::End), SHORT_PATIENCE);
    join_all(cluster.partitions().map(end)).await;
    Ok(Answer::Done)
}

/// [`BackupStep`] explains the order.
async fn freeze(cluster: &Cluster, id: u64) -> Result<Vec<FrozenPartition>, CommandError> {
    let ask = |partition, step| cluster.ask(partition, Query::Backup(id, step));
    for prepared in join_all(cluster.partitions().map(|partition| ask(partition, BackupStep::Prepare))).await {
        prepared?;
    }
    let others = join_all(cluster.partitions().skip(1).map(|partition| ask(partition, BackupStep::Freeze))).await;
    let others = others.into_iter().collect::<Result<Vec<_>, _>>()?;
    let catalog = ask(PartitionId::CATALOG, BackupStep::Freeze).await?;
    [catalog].into_iter().chain(others).map(|answer| Ok(take!(answer, QueryAnswer::Frozen(frozen) => frozen))).collect()
}
