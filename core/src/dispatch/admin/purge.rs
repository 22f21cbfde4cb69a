//! Drops messages, or whole queues, at an operator's command.
//!
//! A purge needs no record of its own: for one app it is a confirm of everything, and for all it is an expiry and
//! a trim. Each is a few bytes however long the backlog, so it fits in the reserve of a full journal.

use std::ops::Range;

use tickspool_wire::admin::CommandError;

use crate::dispatch::proposer::Proposer;
use crate::dispatch::queues::LiveQueues;
use crate::domain::Domain;
use crate::id::{QueueId, Sequence, Timestamp};
use crate::notice::{Code, Notice};
use crate::record::{AppSlot, Change, Structure};
use crate::store::last_values::LastValues;
use crate::store::queue::{Queue, Sequences, clip, count_of};

/// Returns how many messages it dropped.
pub(super) fn purge(
    id: QueueId,
    app: Option<&str>,
    queues: &mut LiveQueues,
    proposer: &mut Proposer,
) -> Result<u64, CommandError> {
    let Some(queue) = proposer.store.queues.get(&id) else { return Ok(0) };
    let (uri, next, all) = (queue.uri(), queue.next, [Sequence::FIRST..queue.next]);
    let (slot, mut dropped) = backlog_of(queue, app)?;
    let (has_pending, has_feed) = (!dropped.is_empty(), app.is_none() && queue.settings().is_feed());
    if has_feed {
        dropped.extend(retained_below(queue, next));
    }
    let count = count_with_values(&dropped, proposer.store.last_values.get(&id).filter(|_| has_feed));
    if has_pending {
        proposer.change(id, &slot.map_or(Change::Expire(next), |slot| Change::Confirm(slot, &all[..])));
    }
    if count > 0 && has_feed {
        [Change::Trim(next), Change::DropValues].iter().for_each(|change| proposer.change(id, change));
        queues[id].feed_mut().into_iter().for_each(|feed| feed.purged(proposer.queue(id)));
    }
    if count > 0 {
        let whom = app.map_or("every app".to_owned(), |app| format!("the app {app:?}"));
        proposer.notify(Notice::info(Code::QueuePurged, format!("{uri}: purged {count} messages for {whom}")));
    }
    Ok(count)
}

/// Deletes all of the queues or none, and returns how many messages they held.
pub(super) fn delete(
    ids: Vec<QueueId>,
    with_messages: bool,
    queues: &mut LiveQueues,
    proposer: &mut Proposer,
) -> Result<u64, CommandError> {
    for queue in ids.iter().filter_map(|id| proposer.store.queues.get(id)) {
        let uri = queue.uri();
        if !queue.is_empty() && !with_messages {
            let retained = queue.archive.as_ref().map_or(0, |archive| archive.summary().usage.messages);
            let messages = queue.usage.messages.max(queue.values_usage.messages).max(retained);
            return Err(CommandError::QueueNotEmpty { uri, messages });
        } else if queues[queue.id].is_attached() {
            return Err(CommandError::QueueOpen { uri });
        }
    }
    let mut messages = 0;
    for id in ids {
        messages += purge(id, None, queues, proposer)?;
        // What is left are dead letters on their way out, which no purge takes.
        while proposer.store.queues.get(&id).is_some_and(|queue| !queue.outbox.is_empty()) {
            proposer.change(id, &Change::LetterSent);
        }
        // The catalog may have given out an id that has not reached this partition yet. No open may create it later.
        if !queues.delete_if_unused(id, proposer) && !proposer.store.retired.contains(&id) {
            proposer.restructure(Structure::Retire(id));
        }
    }
    Ok(messages)
}

/// The messages that an app or a reader of the feed would lose at once if the queue followed `next`.
pub(super) fn count_dropped(queue: &Queue, values: Option<&LastValues>, next: &Domain, now: Timestamp) -> u64 {
    let expired = Sequence(0)..queue.expired_under(&next.settings, now).unwrap_or_default();
    let mut dropped = Sequences::new();
    for (app, state) in queue.settings().apps.iter().zip(&queue.apps) {
        if !next.settings.apps.iter().any(|kept| kept.name == app.name) {
            dropped.extend(state.pending.iter().cloned());
        } else if !expired.is_empty() {
            dropped.extend(state.pending.overlapping(&expired).map(|range| clip(range, &expired)));
        }
    }
    let floor = match next.settings.retention {
        Some(retention) => queue.archive.as_ref().and_then(|archive| archive.floor_under(retention, now)),
        None => Some(queue.next),
    };
    dropped.extend(floor.and_then(|floor| retained_below(queue, floor)));
    count_with_values(&dropped, values.filter(|_| queue.settings().last_value_key() != next.settings.last_value_key()))
}

fn retained_below(queue: &Queue, end: Sequence) -> Option<Range<Sequence>> {
    Some(queue.archive.as_ref()?.floor()..end).filter(|retained| !retained.is_empty())
}

/// Counts each message once, even if it is its key's last value too.
fn count_with_values(messages: &Sequences, values: Option<&LastValues>) -> u64 {
    let others =
        |values: &LastValues| values.freeze().iter_from(0).filter(|(_, it)| !messages.contains(&it.sequence)).count();
    count_of(messages) + values.map_or(0, others) as u64
}

/// What one app has pending, with its slot, or what any app has.
pub(super) fn backlog_of(queue: &Queue, app: Option<&str>) -> Result<(Option<AppSlot>, Sequences), CommandError> {
    let slot_of =
        |app| queue.slot_of(app).ok_or_else(|| CommandError::NoSuchApp { uri: queue.uri(), app: app.to_owned() });
    let slot = app.map(slot_of).transpose()?;
    let apps = slot.map_or(&queue.apps[..], |slot| &queue.apps[usize::from(slot)..][..1]);
    Ok((slot, apps.iter().flat_map(|app| app.pending.iter().cloned()).collect()))
}
