//! Answers an operator's queries about the partition's queues.

mod describe;
mod peek;
mod purge;

use std::time::Duration;

pub(super) use self::describe::{deduplication_usage, domain_counters, list_queues};
use self::peek::{Peek, PeekProgress};
use super::clients::Clients;
use super::loader::Loader;
use super::proposer::Proposer;
use super::queues::LiveQueues;
use super::schedule::Schedule;
use crate::id::{ClientId, QueueId};
use crate::query::{Query, QueryAnswer};
use crate::request::{Declaration, Output, Reply};

#[derive(Default)]
pub(super) struct Admin {
    /// The peeks in progress, each with who asked for it.
    peeks: Vec<(ClientId, Peek)>,
}

impl Admin {
    pub(super) fn query(
        &mut self,
        asker: ClientId,
        query: Query,
        queues: &mut LiveQueues,
        clients: &Clients,
        proposer: &mut Proposer,
    ) {
        let result = match query {
            Query::Catalog(_) => unreachable!("the controller answers the catalog's queries"),
            Query::Backup(..) => unreachable!("the replica answers a backup's queries"),
            Query::Redrive { .. } => unreachable!("a redrive has a part of its own"),
            Query::Declare { address, name, domain } => {
                queues.declare(&Declaration { address, name, domain }, proposer);
                Ok(QueryAnswer::Done)
            }
            Query::Define(domain) => {
                queues.define(&domain, proposer);
                Ok(QueryAnswer::Done)
            }
            Query::CountDropped(next) => {
                let in_domain = proposer.store.queues.values().filter(|queue| queue.domain.name == next.name);
                let values_of = |id| proposer.store.last_values.get(&id);
                Ok(QueryAnswer::Count(
                    in_domain.map(|queue| purge::count_dropped(queue, values_of(queue.id), &next, proposer.now)).sum(),
                ))
            }
            Query::Queues { domain, after } => {
                Ok(QueryAnswer::Queues(list_queues(domain.as_deref(), after, queues, proposer)))
            }
            Query::Describe { queue } | Query::Peek { queue, .. } if !proposer.store.queues.contains_key(&queue) => {
                Ok(QueryAnswer::QueueGone)
            }
            Query::Describe { queue } => {
                Ok(QueryAnswer::Queue(Box::new(describe::describe(queue, &queues[queue], clients, proposer))))
            }
            Query::Peek { queue, app, start, count, with_data } => {
                match Peek::new(proposer.queue(queue), app.as_deref(), start, count, with_data) {
                    Ok(peek) => return self.peeks.push((asker, peek)),
                    Err(refusal) => Err(refusal),
                }
            }
            Query::Purge { queues: ids, app } => {
                let counts = ids.into_iter().map(|id| purge::purge(id, app.as_deref(), queues, proposer));
                counts.sum::<Result<_, _>>().map(QueryAnswer::Count)
            }
            Query::Collect => {
                let ids = Vec::from_iter(queues.ids_after(QueueId(0)).map(|(id, _)| id)).into_iter();
                let collected = ids.filter(|&id| queues.collect_if_unused_for(id, Duration::ZERO, proposer));
                Ok(QueryAnswer::Count(collected.count() as u64))
            }
            Query::Delete { queues: ids, with_messages } => {
                purge::delete(ids, with_messages, queues, proposer).map(QueryAnswer::Count)
            }
        };
        proposer.after_commit(Output::Reply(asker, Reply::Answer(result)));
    }

    /// Gives each peek its share of a turn, and answers those that are finished.
    pub(super) fn advance(&mut self, loader: &mut Loader, schedule: &mut Schedule, proposer: &mut Proposer) {
        for (asker, mut peek) in std::mem::take(&mut self.peeks) {
            match peek.advance(&proposer.store, loader, &mut proposer.outputs) {
                PeekProgress::Finished => {
                    let page = QueryAnswer::Messages(peek.into_page());
                    proposer.after_commit(Output::Reply(asker, Reply::Answer(Ok(page))));
                    continue;
                }
                PeekProgress::Yielded(queue) => schedule.mark_ready(queue),
                PeekProgress::Loading => {}
            }
            self.peeks.push((asker, peek));
        }
    }
}
