//! The alarms as a domain's room for deduplication fills.

use std::collections::BTreeMap;

use crate::id::{DomainId, PartitionId};
use crate::notice::{Code, Notice};
use crate::store::Store;

/// How near a limit the last alarm said that something is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum AlarmLevel {
    #[default]
    Normal,
    High,
    Full,
}

/// The alarm that stands for each domain whose history has neared its room.
#[derive(Default)]
pub(super) struct HistoryAlarms(BTreeMap<DomainId, AlarmLevel>);

impl HistoryAlarms {
    /// Returns the notice that is due, if the alarm changes. It falls only well below 80%, so that it does not flap.
    pub(super) fn watch(&mut self, id: DomainId, store: &Store, partition: PartitionId) -> Option<Notice> {
        let share = store.domains.get(&id)?;
        let (size, room) = (share.history, store.room_of(share));
        let reaches =
            |percent| 100 * size.keys >= percent * room.keys || 100 * size.all_producers() >= percent * room.producers;
        let before = self.0.get(&id).copied().unwrap_or_default();
        let level = match (reaches(100), reaches(80), reaches(40)) {
            (true, ..) => AlarmLevel::Full,
            (_, true, _) => AlarmLevel::High.max(before),
            (.., true) => before,
            _ => AlarmLevel::Normal,
        };
        if level == before {
            return None;
        }
        self.0.insert(id, level);
        let (name, keys, producers) = (&share.domain.name, size.keys, size.all_producers());
        let text = format!(
            "the domain {name} on partition {partition} remembers {keys} of {} keys and {producers} of {} \
             producer-and-queue pairs",
            room.keys, room.producers
        );
        let remedy = "raise --deduplication-bytes, which gets at most an eighth of a partition's journal, or lower \
            deduplicationTimeMs";
        Some(match level {
            AlarmLevel::Normal => Notice::info(Code::DeduplicationNormal, text),
            AlarmLevel::High => Notice::alarm(Code::DeduplicationHighWatermark, format!("{text}; {remedy}")),
            AlarmLevel::Full => {
                Notice::alarm(Code::DeduplicationFull, format!("{text}, and refuses new ones; {remedy}"))
            }
        })
    }
}
