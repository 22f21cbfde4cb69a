//! The commands about clients, which every node answers for its own.

use tickspool_core::query::{CatalogQuery, NodeQuestion, Query, QueryAnswer};
use tickspool_core::{NodeId, PartitionId};
use tickspool_shard::ShardQuery;
use tickspool_wire::admin::{Answer, ClientInfo, ClientSelector, CommandError};

use super::cluster::{Cluster, SHORT_PATIENCE, join_all};
use super::operator::Operator;

pub(super) async fn list(cluster: &Cluster, operator: &Operator) -> Result<Answer, CommandError> {
    operator.require_all()?;
    let (clients, unreached) = ask_everywhere(cluster, NodeQuestion::ListClients).await;
    Ok(Answer::Clients { clients, unreached })
}

pub(super) async fn disconnect(
    cluster: &Cluster,
    operator: &Operator,
    selector: ClientSelector,
) -> Result<Answer, CommandError> {
    operator.require_all()?;
    match ask_everywhere(cluster, NodeQuestion::Disconnect(selector)).await {
        (clients, unreached) if clients.is_empty() && unreached.is_empty() => Err(CommandError::NoSuchClient),
        (clients, unreached) => Ok(Answer::Disconnected { clients, unreached }),
    }
}

/// Puts a question to this node's shards. A shard answers only after it has handled the node's earlier messages.
pub(super) async fn ask_here(cluster: &Cluster, question: &NodeQuestion) -> Vec<ClientInfo> {
    cluster.ask_shards(|| ShardQuery::Clients(question.clone())).await.into_iter().flat_map(clients_in).collect()
}

/// Puts a question to a node by way of the catalog's leader, which every node watches.
pub(super) async fn ask_node(cluster: &Cluster, node: NodeId, question: &NodeQuestion) -> Option<Vec<ClientInfo>> {
    let query = Query::Catalog(CatalogQuery::AskNode { node, question: question.clone() });
    cluster.ask_within(PartitionId::CATALOG, query, SHORT_PATIENCE).await.ok().map(clients_in)
}

/// Returns the clients that all nodes name, and the nodes that do not answer.
pub(super) async fn ask_everywhere(cluster: &Cluster, question: NodeQuestion) -> (Vec<ClientInfo>, Vec<NodeId>) {
    let (peers, question) = (cluster.exchange().peers.clone(), &question);
    let ask = async |&(node, is_in_reach): &(NodeId, bool)| {
        if is_in_reach { ask_node(cluster, node, question).await.ok_or(node) } else { Err(node) }
    };
    let (mut clients, mut unreached) = (ask_here(cluster, question).await, Vec::new());
    for answer in join_all(peers.iter().map(ask)).await {
        answer.map_or_else(|node| unreached.push(node), |theirs| clients.extend(theirs));
    }
    clients.sort_unstable_by_key(|client| (client.node, client.address));
    (clients, unreached)
}

fn clients_in(answer: QueryAnswer) -> Vec<ClientInfo> {
    if let QueryAnswer::Clients(clients) = answer { clients } else { Vec::new() }
}
