//! Times each entry that an answer waits for, on its way to the disk and to a majority.

use std::collections::VecDeque;

use tickspool_journal::Durable;

use tickspool_wire::admin::Stages;

#[derive(Default)]
pub(super) struct StageTimer {
    pub(super) stages: Stages,
    /// Each entry with the time at which it reached that stage.
    appended: VecDeque<(u64, u64)>,
    synced: VecDeque<(u64, u64)>,
}

impl StageTimer {
    pub(super) fn start(&mut self, index: u64, now: u64) {
        if self.appended.back().is_none_or(|&(last, _)| last < index) {
            self.appended.push_back((index, now));
        }
    }

    pub(super) fn observe(&mut self, durable: Durable, committed: u64, now: u64) {
        while let Some((index, at)) = self.appended.pop_front_if(|(index, _)| *index <= durable.index) {
            let began = durable.write_began.max(at);
            self.stages.queueing.record(began - at, 1);
            self.stages.sync.record(now.saturating_sub(began), 1);
            self.synced.push_back((index, now));
        }
        while let Some((_, at)) = self.synced.pop_front_if(|(index, _)| *index <= committed) {
            self.stages.replication.record(now - at, 1);
        }
    }
}
