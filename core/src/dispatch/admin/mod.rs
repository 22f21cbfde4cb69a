//! Answers an operator's queries.

mod describe;
mod peek;
mod purge;

use tickspool_wire::admin::{CommandError, DeduplicationUsage};

pub(super) use self::peek::Peek;
use super::Dispatcher;
use crate::domain::Domain;
use crate::id::{ClientId, QueueId, Sequence};
use crate::query::{Query, QueryAnswer, QueryResult};
use crate::record::{Change, Structure};
use crate::request::{Output, Reply};
use crate::store::queue::{Queue, Sequences, clip, count_of};

impl Dispatcher {
    pub(super) fn query(&mut self, asker: ClientId, query: Query) {
        let result = match query {
            Query::Catalog(query) => {
                return self
                    .with_controller(Ok(()), |controller, transaction| controller.query(asker, query, transaction));
            }
            Query::Define(domain) => {
                self.define(&domain);
                Ok(QueryAnswer::Done)
            }
            Query::CountDropped(next) => Ok(QueryAnswer::Count(
                self.queues_in(Some(&next.name)).map(|queue| self.count_dropped(queue, &next)).sum(),
            )),
            Query::Queues { domain, after } => Ok(QueryAnswer::Queues(self.list_queues(domain.as_deref(), after))),
            Query::Describe { queue } | Query::Peek { queue, .. } if !self.queues.contains_key(&queue) => {
                Ok(QueryAnswer::QueueGone)
            }
            Query::Describe { queue } => Ok(QueryAnswer::Queue(Box::new(self.describe(queue)))),
            Query::Peek { queue, app, start, count, with_data } => {
                match Peek::new(asker, &self.store.queues[&queue], app.as_deref(), (start, count), with_data) {
                    Ok(peek) => return self.peeks.push(peek),
                    Err(refusal) => Err(refusal),
                }
            }
            Query::Purge { queues, app } => queues
                .into_iter()
                .map(|id| self.purge(id, app.as_deref()))
                .sum::<Result<_, _>>()
                .map(QueryAnswer::Count),
            Query::Collect => {
                let queues = Vec::from_iter(self.queues_in(None).map(|queue| queue.id));
                Ok(QueryAnswer::Count(
                    queues.into_iter().filter(|&id| self.collect_if_unused_for(id, Default::default())).count() as u64,
                ))
            }
            Query::Delete { queues, with_messages } => self.delete(queues, with_messages).map(QueryAnswer::Count),
            Query::Backup(..) => unreachable!("the replica answers a backup's queries"),
        };
        self.answer_query(asker, result);
    }

    pub(super) fn answer_query(&mut self, asker: ClientId, result: QueryResult) {
        self.after_commit(Output::Reply(asker, Reply::Answer(result)));
    }

    /// The messages that an app would lose at once if the queue followed `next`.
    fn count_dropped(&self, queue: &Queue, next: &Domain) -> u64 {
        let expired = Sequence(0)..queue.expired_under(&next.settings, self.now).unwrap_or_default();
        let mut dropped = Sequences::new();
        for (app, state) in queue.settings().apps.iter().zip(&queue.apps) {
            if !next.settings.apps.iter().any(|kept| kept.name == app.name) {
                dropped.extend(state.pending.iter().cloned());
            } else if !expired.is_empty() {
                dropped.extend(state.pending.overlapping(&expired).map(|range| clip(range, &expired)));
            }
        }
        count_of(&dropped)
    }

    /// How much of its room for deduplication each domain has used.
    pub fn deduplication_usage(&self) -> Vec<DeduplicationUsage> {
        let usages = self.store.domains.values().map(|share| {
            let room = self.store.room_of(share);
            DeduplicationUsage {
                domain: share.domain.name.clone(),
                keys: share.history.keys as u64,
                keys_max: room.keys as u64,
                producers: share.history.all_producers() as u64,
                producers_max: room.producers as u64,
            }
        });
        usages.collect()
    }

    /// Deletes all of the queues or none, and returns how many messages they held.
    fn delete(&mut self, ids: Vec<QueueId>, with_messages: bool) -> Result<u64, CommandError> {
        for (queue, live) in ids.iter().filter_map(|id| self.store.queues.get(id).zip(self.queues.get(id))) {
            let (uri, messages) = (queue.uri(), queue.usage.messages);
            if messages > 0 && !with_messages {
                return Err(CommandError::QueueNotEmpty { uri, messages });
            } else if live.is_attached() {
                return Err(CommandError::QueueOpen { uri });
            }
        }
        let mut messages = 0;
        for id in ids {
            messages += self.purge(id, None)?;
            // What is left are dead letters on their way out, which no purge takes.
            while self.store.queues.get(&id).is_some_and(|queue| !queue.outbox.is_empty()) {
                self.change(id, &Change::LetterSent);
            }
            // The catalog may have given out an id that has not reached this partition yet. No open may create it later.
            if !self.delete_if_unused(id) && !self.store.retired.contains(&id) {
                self.restructure(Structure::Retire(id));
            }
        }
        Ok(messages)
    }

    fn queues_in(&self, domain: Option<&str>) -> impl Iterator<Item = &Queue> {
        self.store
            .queues
            .values()
            .map(|queue| &**queue)
            .filter(move |queue| domain.is_none_or(|it| it == queue.domain.name))
    }
}
