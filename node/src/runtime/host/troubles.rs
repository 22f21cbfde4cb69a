//! Logs a trouble that keeps recurring once in a while, and not each time.

use std::collections::BTreeMap;

use tickspool_shard::runtime::monotonic_nanos;

const REPEAT_NANOS: u64 = 30_000_000_000;
/// With this many different ones within that time, further ones go unlogged.
const TROUBLES_MAX: usize = 256;

#[derive(Default)]
pub(super) struct Troubles {
    logged_at: BTreeMap<String, u64>,
}

impl Troubles {
    pub(super) fn log(&mut self, code: &str, text: String) {
        let now = monotonic_nanos();
        self.logged_at.retain(|_, at| now < *at + REPEAT_NANOS);
        if !self.logged_at.contains_key(&text) && self.logged_at.len() < TROUBLES_MAX {
            tracing::warn!("{code}: {text}");
            self.logged_at.insert(text, now);
        }
    }
}
