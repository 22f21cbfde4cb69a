//! The leader's part in each domain's room for deduplication: proposing it, and raising the alarms as it fills.

use std::collections::BTreeMap;

use super::Dispatcher;
use super::quota::Level;
use crate::id::DomainId;
use crate::notice::{Code, Notice};
use crate::record::Structure;
use crate::store::history::{HistorySize, Room};

/// The alarm that stands for each domain whose history has neared its room.
#[derive(Default)]
pub(super) struct HistoryAlarms(BTreeMap<DomainId, Level>);

impl HistoryAlarms {
    /// Returns the notice that is due, if the alarm changes. It falls only well below 80%, so that it does not flap.
    fn update(&mut self, id: DomainId, name: impl FnOnce() -> String, size: HistorySize, room: Room) -> Option<Notice> {
        let reaches =
            |percent| 100 * size.keys >= percent * room.keys || 100 * size.all_producers() >= percent * room.producers;
        let before = self.0.get(&id).copied().unwrap_or_default();
        let level = match (reaches(100), reaches(80), reaches(40)) {
            (true, ..) => Level::Full,
            (_, true, _) => Level::High.max(before),
            (.., true) => before,
            _ => Level::Normal,
        };
        if level == before {
            return None;
        }
        self.0.insert(id, level);
        let (name, keys, producers) = (name(), size.keys, size.all_producers());
        let text = format!(
            "{name} remembers {keys} of {} keys and {producers} of {} producer-and-queue pairs",
            room.keys, room.producers
        );
        let remedy = "raise --deduplication-bytes, which gets at most an eighth of a partition's journal, or lower \
            deduplicationTimeMs";
        Some(match level {
            Level::Normal => Notice::info(Code::DeduplicationNormal, text),
            Level::High => Notice::alarm(Code::DeduplicationHighWatermark, format!("{text}; {remedy}")),
            Level::Full => Notice::alarm(Code::DeduplicationFull, format!("{text}, and refuses new ones; {remedy}")),
        })
    }
}

impl Dispatcher {
    /// Logs this replica's setting as the domain's room. In a cluster that only ever raises the room, or one node with
    /// a lower setting would refuse posts whenever it came to lead.
    pub(super) fn propose_history_room(&mut self, domain: DomainId) {
        let (Some(share), bytes) = (self.store.domains.get(&domain), self.store.history_bytes_proposed) else { return };
        if share.history_bytes.is_none_or(|room| room < bytes || (room > bytes && !self.config.is_replicated)) {
            self.restructure(Structure::HistoryRoom { domain, bytes });
        }
    }

    pub(super) fn watch_history_room(&mut self, domain: DomainId) {
        let Some(share) = self.store.domains.get(&domain) else { return };
        let name = || format!("the domain {} on partition {}", share.domain.name, self.config.partition);
        let notice = self.history_alarms.update(domain, name, share.history, self.store.room_of(share));
        notice.into_iter().for_each(|notice| self.notify(notice));
    }
}
