//! The nodes that wait for news of the users, and the questions that nodes have for each other.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::transaction::Transaction;
use crate::id::{ClientId, NodeId, Timestamp};
use crate::query::{NodeQuestion, QueryAnswer};
use crate::request::{Output, Reply};

/// A question that has waited this long is dropped. Its asker has given up, and a disconnection must not come later.
const QUESTION_LIFETIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Watchers(BTreeMap<NodeId, Watcher>);

#[derive(Default)]
struct Watcher {
    /// The watch that has not been answered yet, and the revision of the users that the node has.
    watch: Option<(ClientId, Option<u64>)>,
    /// Oldest first, each with when it was asked.
    questions: VecDeque<(Timestamp, ClientId, NodeQuestion)>,
}

impl Watchers {
    pub(super) fn watch(
        &mut self,
        node: NodeId,
        asker: ClientId,
        users_revision: Option<u64>,
        transaction: &mut Transaction<'_>,
    ) {
        let watcher = self.0.entry(node).or_default();
        watcher.watch = Some((asker, users_revision));
        watcher.tell(transaction);
    }

    pub(super) fn ask(
        &mut self,
        node: NodeId,
        asker: ClientId,
        question: NodeQuestion,
        transaction: &mut Transaction<'_>,
    ) {
        let watcher = self.0.entry(node).or_default();
        watcher.questions.push_back((transaction.now, asker, question));
        watcher.tell(transaction);
    }

    pub(super) fn tell_all(&mut self, transaction: &mut Transaction<'_>) {
        self.0.values_mut().for_each(|watcher| watcher.tell(transaction));
    }
}

impl Watcher {
    /// Answers the watch, if there is one and there is news for it.
    fn tell(&mut self, transaction: &mut Transaction<'_>) {
        self.questions.retain(|&(asked_at, ..)| transaction.now.since(asked_at) < QUESTION_LIFETIME);
        let Some((asker, known_revision)) = self.watch else { return };
        let users = transaction.catalog().users();
        let users = (known_revision != Some(users.revision)).then(|| Arc::clone(users));
        if users.is_some() || !self.questions.is_empty() {
            self.watch = None;
            let questions = self.questions.drain(..).map(|(_, asker, question)| (asker, question)).collect();
            transaction.output(Output::Reply(asker, Reply::Answer(Ok(QueryAnswer::News { users, questions }))));
        }
    }
}
