//! Among listeners' subscriptions with the same text, only those of the highest priority are served.

use std::collections::BTreeMap;

use crate::request::Subscription;

/// For each text, how many subscriptions have each priority.
#[derive(Default)]
pub(super) struct Ranking(BTreeMap<Box<str>, BTreeMap<i32, usize>>);

impl Ranking {
    /// Returns whether that may change which of the other subscriptions are served.
    pub(super) fn replace(&mut self, old: &[Subscription], new: &[Subscription]) -> bool {
        let mut affects_others = false;
        for subscription in new {
            let counts = self.0.entry(subscription.expression.text().into()).or_default();
            *counts.entry(subscription.priority).or_default() += 1;
            affects_others |= counts.len() > 1;
        }
        for Subscription { expression, priority, .. } in old {
            let Some(counts) = self.0.get_mut(expression.text()) else { continue };
            affects_others |= counts.len() > 1;
            counts.retain(|other, count| {
                *count -= usize::from(other == priority);
                *count > 0
            });
            if counts.is_empty() {
                self.0.remove(expression.text());
            }
        }
        affects_others
    }

    pub(super) fn is_top(&self, subscription: &Subscription) -> bool {
        let top = self.0.get(subscription.expression.text()).and_then(BTreeMap::last_key_value);
        top.is_none_or(|(&priority, _)| priority == subscription.priority)
    }
}
