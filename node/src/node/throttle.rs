//! Logs a trouble that keeps recurring once in a while, and not each time.

use std::collections::BTreeMap;

use tickspool_core::Notice;

const REPEAT_NANOS: u64 = 30_000_000_000;
/// The most different texts that are remembered at once. Further ones are not logged.
const TEXTS_MAX: usize = 256;

#[derive(Default)]
pub(super) struct Throttle {
    logged_at: BTreeMap<String, u64>,
}

impl Throttle {
    /// Returns the notice, unless the same was logged a moment ago.
    pub(super) fn admit(&mut self, notice: Notice, now: u64) -> Option<Notice> {
        self.logged_at.retain(|_, at| now < *at + REPEAT_NANOS);
        let is_due = !self.logged_at.contains_key(&notice.text) && self.logged_at.len() < TEXTS_MAX;
        is_due.then_some(notice).inspect(|notice| self.logged_at.extend([(notice.text.clone(), now)]))
    }
}
