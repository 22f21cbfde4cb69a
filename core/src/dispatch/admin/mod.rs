//! Answers an operator's queries.

mod describe;
mod peek;
mod purge;

use std::sync::Arc;

pub(super) use self::peek::Peek;
use super::Dispatcher;
use crate::admin::{Answer, DeduplicationUsage, Query};
use crate::id::{ClientId, QueueId};
use crate::request::{Output, Reply};
use crate::store::queue::Queue;

impl Dispatcher {
    pub(super) fn query(&mut self, asker: ClientId, query: Query) {
        let answer = match query {
            Query::Domains => {
                let listings = self.store.catalog.domains.values().filter(|listing| !listing.queues.is_empty());
                Answer::Domains(listings.map(|listing| Arc::clone(&listing.domain)).collect())
            }
            Query::Reload { domain } => return self.reload(asker, &domain),
            Query::Define(domain) => {
                self.define(&domain);
                Answer::Done
            }
            Query::Block { domain, is_blocked } => {
                self.block(domain, is_blocked);
                Answer::Done
            }
            Query::Queues { domain, after } => Answer::Queues(self.list_queues(domain.as_deref(), after)),
            Query::Describe { domain, queue } => {
                self.find(&domain, &queue).map_or(Answer::NoSuchQueue, |id| Answer::Queue(Box::new(self.describe(id))))
            }
            Query::Peek { domain, queue, app, start, count, with_data } => {
                let Some(id) = self.find(&domain, &queue) else { return self.answer_query(asker, Answer::NoSuchQueue) };
                match Peek::new(asker, &self.store.queues[&id], app.as_deref(), (start, count), with_data) {
                    Ok(peek) => return self.peeks.push(peek),
                    Err(refusal) => Answer::Refused(refusal),
                }
            }
            Query::Purge { domain, queue: Some(queue), app } => match self.find(&domain, &queue) {
                Some(id) => self.purge(id, app.as_deref()).map_or_else(Answer::Refused, Answer::Count),
                None => Answer::NoSuchQueue,
            },
            Query::Purge { domain, queue: None, .. } => {
                let queues = Vec::from_iter(self.queues_in(Some(&domain)).map(|queue| queue.id));
                Answer::Count(queues.into_iter().filter_map(|id| self.purge(id, None).ok()).sum())
            }
            Query::Deduplication => {
                // A scrape must not wait for a majority, so this answer does not wait for a commit.
                let answer = Answer::Deduplication(self.deduplication_usage());
                return self.outputs.push_back(Output::Reply(asker, Reply::Answer(answer)));
            }
            Query::Collect => {
                let queues = Vec::from_iter(self.queues_in(None).map(|queue| queue.id));
                Answer::Count(
                    queues.into_iter().filter(|&id| self.collect_if_unused_for(id, Default::default())).count() as u64,
                )
            }
            Query::Delete { domain, queue: Some(queue) } => {
                self.find(&domain, &queue).map_or(Answer::NoSuchQueue, |id| self.delete(id))
            }
            Query::Delete { domain, queue: None } => {
                let queues = Vec::from_iter(self.queues_in(Some(&domain)).map(|queue| queue.id));
                Answer::Count(queues.into_iter().filter(|&id| self.delete_if_unused(id)).count() as u64)
            }
        };
        self.answer_query(asker, answer);
    }

    pub(super) fn answer_query(&mut self, asker: ClientId, answer: Answer) {
        self.after_commit(Output::Reply(asker, Reply::Answer(answer)));
    }

    fn deduplication_usage(&self) -> Vec<DeduplicationUsage> {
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

    fn delete(&mut self, id: QueueId) -> Answer {
        let queue = &self.store.queues[&id];
        let (uri, messages) = (queue.uri(), queue.usage.messages);
        match messages {
            _ if self.delete_if_unused(id) => Answer::Count(1),
            0 => Answer::Refused(format!("{uri} is open; stop its clients first")),
            _ => Answer::Refused(format!("{uri} holds {messages} message(s); consume or purge them first")),
        }
    }

    fn queues_in(&self, domain: Option<&str>) -> impl Iterator<Item = &Queue> {
        self.store
            .queues
            .values()
            .map(|queue| &**queue)
            .filter(move |queue| domain.is_none_or(|it| it == queue.domain.name))
    }

    fn find(&self, domain: &str, name: &str) -> Option<QueueId> {
        self.queues_in(Some(domain)).find(|queue| queue.name == name).map(|queue| queue.id)
    }
}
