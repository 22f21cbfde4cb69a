//! Chooses the queues that get series of their own, when there are too many for all to have them.
//!
//! Queues are ranked by their *need* of an operator's eye. One that is shown keeps its place until another has twice the
//! need that it has lately had, so series do not come and go from one scrape to the next.

use std::collections::BTreeMap;
use std::time::Duration;

use tickspool_wire::admin::QueueSummary;

/// What having a client adds to a queue's need, so that one in use takes the place of one that is not.
const IN_USE_NEED: f64 = 20.0;
/// What a queue must have beyond twice the need of the one that it replaces, since small needs vary the most.
const MARGIN: f64 = 10.0;
/// A need that has passed counts for half after this long.
const HALF_LIFE: Duration = Duration::from_secs(300);
/// This many apps have as many series as a queue, and so take a queue's place.
const APPS_PER_PLACE: usize = 8;

pub(crate) struct QueueSelection {
    places: usize,
    /// The queues that the last scrape showed, by domain and name, each with the need that it had lately had.
    shown: BTreeMap<String, BTreeMap<String, f64>>,
    chosen_at: Duration,
}

impl QueueSelection {
    pub(crate) fn new(places: usize) -> Self {
        Self { places, shown: BTreeMap::new(), chosen_at: Duration::ZERO }
    }

    /// The queues to show, in their order in `queues`. `now` counts from any fixed moment.
    pub(crate) fn choose<'a>(&mut self, queues: &'a [QueueSummary], now: Duration) -> Vec<&'a QueueSummary> {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.chosen_at, now));
        let (decay, shown) = (0.5f64.powf(elapsed.div_duration_f64(HALF_LIFE)), std::mem::take(&mut self.shown));
        let mut candidates = Vec::from_iter(queues.iter().enumerate().map(|(index, queue)| {
            let past = shown.get(&queue.domain).and_then(|shown| shown.get(&queue.name));
            let need = past.map_or(0.0, |past| past * decay).max(need_of(queue));
            (if past.is_some() { 2.0 * need + MARGIN } else { need }, need, index)
        }));
        // Of two with the same rank, the one with the lower need is the one that is shown already.
        candidates.sort_by(|one, other| other.0.total_cmp(&one.0).then(one.1.total_cmp(&other.1)));
        let mut free = self.places;
        candidates.retain(|&(.., index)| {
            let left = free.checked_sub(1 + queues[index].apps.len() / APPS_PER_PLACE);
            left.inspect(|&left| free = left).is_some()
        });
        candidates.sort_unstable_by_key(|&(.., index)| index);
        let chosen = candidates.into_iter().map(|(_, need, index)| {
            let queue = &queues[index];
            self.shown.entry(queue.domain.clone()).or_default().insert(queue.name.clone(), need);
            queue
        });
        chosen.collect()
    }
}

/// One for each message that is pending or that its slowest reader has yet to pass, and for each second that its oldest
/// has waited.
fn need_of(queue: &QueueSummary) -> f64 {
    let waiting = queue.stored.messages + queue.reader_lag_max.unwrap_or(0) + queue.oldest_age_ms.unwrap_or(0) / 1000;
    waiting as f64 + if queue.producers + queue.consumers > 0 { IN_USE_NEED } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use tickspool_wire::admin::{AppSummary, Mode, PartitionId, Usage};

    use super::*;

    fn queue(id: u64, messages: u64) -> QueueSummary {
        QueueSummary {
            domain: "d".to_owned(),
            name: id.to_string(),
            partition: PartitionId(0),
            id,
            mode: Mode::Priority,
            stored: Usage { messages, bytes: 0 },
            limit: Usage::default(),
            oldest_age_ms: None,
            retained: None,
            last_values: None,
            reader_lag_max: None,
            producers: 0,
            consumers: 0,
            apps: Vec::new(),
            counters: Default::default(),
        }
    }

    fn chosen(selection: &mut QueueSelection, queues: &[QueueSummary], minute: u64) -> Vec<u64> {
        selection.choose(queues, Duration::from_secs(60 * minute)).iter().map(|queue| queue.id).collect()
    }

    #[test]
    fn a_queue_keeps_its_place_until_another_has_twice_the_need_that_it_lately_had() {
        let mut selection = QueueSelection::new(2);
        let scrapes = [
            (0, [0, 500, 100, 90], [1, 2]),
            (1, [0, 500, 100, 200], [1, 2]),
            (2, [0, 0, 100, 250], [1, 3]),
            (3, [300, 0, 100, 250], [1, 3]),
            (15, [300, 0, 100, 250], [0, 3]),
        ];
        for (minute, pending, expected) in scrapes {
            let queues = Vec::from_iter((0..).zip(pending).map(|(id, messages)| queue(id, messages)));
            assert_eq!(chosen(&mut selection, &queues, minute), expected, "at minute {minute}");
        }
    }

    #[test]
    fn an_old_message_a_slow_reader_and_a_client_each_take_an_idle_queues_place() {
        let (mut selection, mut queues) = (QueueSelection::new(3), Vec::from_iter((0..6).map(|id| queue(id, 0))));
        assert_eq!(chosen(&mut selection, &queues, 0), [0, 1, 2]);
        (queues[3].oldest_age_ms, queues[4].reader_lag_max, queues[5].producers) = (Some(60_000), Some(50), 1);
        assert_eq!(chosen(&mut selection, &queues, 1), [3, 4, 5]);
    }

    #[test]
    fn a_queue_with_many_apps_takes_several_places() {
        let mut queues = Vec::from_iter((0..4).map(|id| queue(id, 10 - id)));
        queues[0].apps = vec![AppSummary { name: String::new(), backlog: 0, unconfirmed: 0, consumers: 0 }; 16];
        assert_eq!(chosen(&mut QueueSelection::new(4), &queues, 0), [0, 1]);
    }
}
