//! The work of a node that takes several steps: admin commands, submitting its files, and following the catalog.
//!
//! Each piece is an `async` function, which is only a readable way to write a state machine. There is no executor,
//! thread or I/O here. A function leaves queries in the node's [`Cluster`], and the node polls it again in its turn.

mod apply;
mod backup;
mod clients;
mod cluster;
mod domains;
mod files;
mod operator;
mod queues;
mod redrive;
mod users;
mod watch;

use tickspool_core::query::Query;
use tickspool_wire::admin::{Answer, Command, CommandError};

pub(crate) use self::cluster::{Cluster, Recipient};
pub(crate) use self::files::find_for_open;
pub(crate) use self::operator::Operator;
pub(crate) use self::watch::follow_catalog;

/// Carries out a command, other than those about membership, which the node answers from its partitions' reports.
pub(crate) async fn run(cluster: &Cluster, operator: &Operator, command: Command) -> Result<Answer, CommandError> {
    match command {
        Command::ClusterStatus | Command::ChangeMembership { .. } => unreachable!("the node answers these at once"),
        Command::ShowConfig => operator.require_all().map(|()| Answer::Config(cluster.config().description.clone())),
        Command::ShowShards => queues::sample_shards(cluster, operator).await,
        Command::ListOwnQueues => queues::list_own(cluster, operator).await,
        Command::ListDomains => domains::list(cluster, operator).await,
        Command::DescribeDomain { domain } => domains::describe(cluster, operator, &domain).await,
        Command::ExportDomain { domain } => domains::export(cluster, operator, &domain).await,
        Command::ApplyDomain { domain, file, consent } => {
            domains::apply(cluster, operator, &domain, &file, consent).await
        }
        Command::ReloadDomain { domain, consent } => domains::reload(cluster, operator, &domain, consent).await,
        Command::RemoveDomain { domain } => domains::remove(cluster, operator, domain).await,
        Command::FinalizeRemoval { domain } => domains::finalize_removal(cluster, operator, domain).await,
        Command::PurgeDomain { domain } => queues::purge(cluster, operator, &domain, None, None).await,
        Command::PurgeQueue { domain, queue, app } => {
            queues::purge(cluster, operator, &domain, Some(&queue), app).await
        }
        Command::ListQueues { domain } => queues::list(cluster, operator, domain.as_deref()).await,
        Command::DescribeQueue { domain, queue } => queues::describe(cluster, operator, &domain, &queue).await,
        Command::Peek { domain, queue, app, start, count, with_data } => {
            let query = |queue| Query::Peek { queue, app, start, count, with_data };
            queues::peek(cluster, operator, &domain, &queue, query).await
        }
        Command::Redrive { domain, queue, sequences } => {
            redrive::run(cluster, operator, &domain, &queue, sequences).await
        }
        Command::DeleteQueue { domain, queue } => queues::delete(cluster, operator, &domain, &queue).await,
        Command::CollectQueues => queues::collect(cluster, operator).await,
        Command::BeginBackup { id } => backup::begin(cluster, operator, id).await,
        Command::ReadBackup { id, partition, offset } => backup::read(cluster, operator, id, partition, offset).await,
        Command::EndBackup { id } => backup::end(cluster, operator, id).await,
        Command::ListUsers => users::list(cluster, operator).await,
        Command::ChangeUser { user, change, consent } => users::change(cluster, operator, user, change, consent).await,
        Command::ListClients => clients::list(cluster, operator).await,
        Command::DisconnectClients(selector) => clients::disconnect(cluster, operator, selector).await,
    }
}
