//! What a node does for as long as it runs: it submits its files, and then follows the catalog's users.

use std::sync::Arc;

use tickspool_core::query::{CatalogQuery, Query, QueryAnswer};
use tickspool_core::{Code, Notice, PartitionId, Users};
use tickspool_shard::{ShardQuery, UserTable};
use tickspool_wire::admin::CommandError;

use super::clients::ask_here;
use super::cluster::{Cluster, Recipient, SECOND};
use super::{files, users};

const RETRY_NANOS: u64 = SECOND / 100;

pub(crate) async fn follow_catalog(cluster: &Cluster) -> ! {
    // Until a leader answers, an operator must still be able to log in and see why none does.
    let mut stored =
        match cluster.send(Recipient::Partition(PartitionId::CATALOG), ShardQuery::StoredUsers, u64::MAX).await {
            Ok(QueryAnswer::Users(users)) => Users::clone(&users),
            _ => Users::default(),
        };
    for (name, user) in cluster.config().access.catalog_users() {
        stored.by_name.entry(name.clone()).or_insert(Some(user));
    }
    publish(cluster, UserTable { users: Arc::new(stored), is_confirmed: false });

    while let Err(error) = submit_files(cluster).await {
        if !files::is_transient(&error) {
            let text = format!("this node's files are not all applied, and the stored settings stay in force: {error}");
            cluster.log(Notice::alarm(Code::DomainFile, text));
            break;
        }
        cluster.sleep(RETRY_NANOS).await;
    }

    let (node, mut users_revision) = (cluster.exchange().reader.node, None);
    loop {
        // The relay repeats a watch to each new leader, so it needs no time limit.
        let watch = Query::Catalog(CatalogQuery::Watch { node, users_revision });
        let Ok(QueryAnswer::News { users, questions }) =
            cluster.ask_within(PartitionId::CATALOG, watch, u64::MAX).await
        else {
            continue;
        };
        if let Some(users) = users {
            users_revision = Some(users.revision);
            publish(cluster, UserTable { users, is_confirmed: true });
        }
        for (asker, question) in questions {
            let clients = ask_here(cluster, &question).await;
            drop(cluster.ask_catalog(CatalogQuery::Respond { asker, clients }));
        }
    }
}

async fn submit_files(cluster: &Cluster) -> Result<(), CommandError> {
    let read = files::files_read(cluster).await?;
    files::submit_all(cluster, &read).await?;
    users::submit_all(cluster, &read).await
}

fn publish(cluster: &Cluster, users: UserTable) {
    let mut exchange = cluster.exchange();
    (exchange.users, exchange.has_new_users) = (users, true);
}
