//! Returns dead letters to the queue and the app that gave up on them, a batch at a time.
//!
//! It takes the steps of [`dead_letters`](super::dead_letters): a redrive is committed at its source before it is sent,
//! it is sent again until the origin has committed its answer, and the origin knows a repeat by its number. But the
//! origin may refuse letters for good. So the letters stay pending at the source until the answer, and the origin logs
//! which it refused, so that no copy of the request that arrives later can store them after all.
//!
//! A queue has one redrive at a time. The next is logged after the end of the last, so once an origin sees a higher
//! number, the source will never ask about a lower one again.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use tickspool_wire::admin::CommandError;
use tickspool_wire::crc32c;

use super::config::Space;
use super::intake::Offer;
use super::loader::{Bookmark, Cursor, Loader, Wait};
use super::proposals::Milestone;
use super::proposer::Proposer;
use super::queue::LiveQueue;
use super::queues::LiveQueues;
use super::quota::Quotas;
use super::schedule::Schedule;
use crate::domain::{Durability, Mode};
use crate::id::{ClientId, QueueId, Sequence, Timestamp};
use crate::labels;
use crate::query::{QueryAnswer, QueryResult, RedriveOrder};
use crate::record::batch::{BATCH_MESSAGES_MAX, Message};
use crate::record::{AppSlot, Change, Redrive, Structure};
use crate::request::{Output, PartitionRequest, Redelivery, Reply, ReturnedLetter};
use crate::store::Store;
use crate::store::queue::{ALL, Sequences, count_of, extend, first_overlap, only};

/// An answer is lost only with a leader or a link. This is well within the time that a command waits for one.
const RESEND_UNANSWERED: Duration = Duration::from_secs(2);
/// Each command has one order at a time, so only commands that run together, or have given up, leave orders waiting.
const WAITING_MAX: usize = 16;

/// The sending side, for the queues of a partition that have a redrive under way or orders waiting.
pub(super) struct Redrives(BTreeMap<QueueId, Sender>);

#[derive(Default)]
struct Sender {
    waiting: VecDeque<(ClientId, RedriveOrder)>,
    /// Who ordered the redrive under way, and how many of the letters were left out because consumers hold them.
    asker: Option<(ClientId, u64)>,
    /// A redrive with this number may be sent.
    committed: u64,
    send_at: Timestamp,
    /// The letters that have been read for the next sending. Reading them from the journal may take several turns.
    gathered: Vec<ReturnedLetter>,
    wait: Wait,
}

impl Redrives {
    /// All that is in `store` is committed.
    pub(super) fn new(store: &Store) -> Self {
        let under_way = store.queues.values().filter_map(|queue| Some((queue.id, queue.redrive.as_ref()?.number)));
        Self(under_way.map(|(id, committed)| (id, Sender { committed, ..Sender::default() })).collect())
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = QueueId> {
        self.0.keys().copied()
    }

    pub(super) fn order(&mut self, asker: ClientId, queue: QueueId, order: RedriveOrder, proposer: &mut Proposer) {
        let waiting = &mut self.0.entry(queue).or_default().waiting;
        if waiting.len() < WAITING_MAX {
            return waiting.push_back((asker, order));
        }
        let what = "redrives that wait for an earlier one of the same queue".to_owned();
        answer(asker, Err(CommandError::Limit { limit: WAITING_MAX as u64, what }), proposer);
    }

    pub(super) fn committed(&mut self, queue: QueueId, number: u64) {
        self.0.entry(queue).and_modify(|sender| sender.committed = number);
    }

    /// Begins the redrives that can begin, and sends those that are due.
    pub(super) fn advance(
        &mut self,
        queues: &LiveQueues,
        loader: &mut Loader,
        schedule: &mut Schedule,
        proposer: &mut Proposer,
    ) {
        if self.0.is_empty() {
            return;
        }
        self.0.retain(|&id, sender| {
            if !proposer.store.queues.contains_key(&id) {
                let askers =
                    sender.waiting.iter().map(|(asker, _)| asker).chain(sender.asker.iter().map(|(asker, _)| asker));
                askers.for_each(|&asker| answer(asker, Ok(QueryAnswer::QueueGone), proposer));
                return false;
            }
            while proposer.queue(id).redrive.is_none() {
                let Some((asker, order)) = sender.waiting.pop_front() else { return false };
                sender.begin(id, asker, order, &queues[id], proposer);
            }
            sender.send(id, loader, proposer).into_iter().for_each(|due| schedule.wake_at(id, due, proposer.now));
            true
        });
    }

    /// Drops the letters that the origin has taken, and lets consumers have the others again.
    pub(super) fn answered(
        &mut self,
        id: QueueId,
        number: u64,
        refused: Vec<Range<Sequence>>,
        reason: String,
        proposer: &mut Proposer,
    ) {
        let Some((queue, sender)) = proposer.store.queues.get(&id).zip(self.0.get_mut(&id)) else { return };
        let Some(redrive) = queue.redrive.as_ref().filter(|redrive| redrive.number == number) else { return };
        let mut taken = redrive.letters.clone();
        refused.into_iter().filter(|range| !range.is_empty()).for_each(|range| taken.remove(range));
        let (sent, returned, taken) = (count_of(&redrive.letters), count_of(&taken), Vec::from_iter(taken));
        for app in (0..queue.apps.len() as AppSlot).filter(|_| returned > 0) {
            proposer.change(id, &Change::Confirm(app, &taken));
        }
        proposer.change(id, &Change::RedriveEnded);
        if let Some((asker, held)) = sender.asker.take() {
            answer(asker, Ok(outcome(returned, held, (reason, sent - returned))), proposer);
        }
    }
}

impl Sender {
    /// Logs a redrive of those letters of the order that are still pending, and that no consumer holds.
    fn begin(&mut self, id: QueueId, asker: ClientId, order: RedriveOrder, live: &LiveQueue, proposer: &mut Proposer) {
        let (queue, mut letters, mut held) = (proposer.queue(id), Sequences::new(), 0);
        for &(sequence, arrival) in order.letters.iter().take(BATCH_MESSAGES_MAX) {
            let is_same = queue.runs.get(sequence).is_some_and(|run| run.arrival == arrival);
            if !is_same || !queue.apps.iter().any(|app| app.pending.contains(&sequence)) {
                continue;
            }
            if live.apps().any(|app| app.is_held(sequence)) { held += 1 } else { letters.insert(only(sequence)) }
        }
        if letters.is_empty() {
            return answer(asker, Ok(outcome(0, held, Default::default())), proposer);
        }
        let (number, level) =
            (queue.next_letter(proposer.now), queue.settings().durability.map(|_| Durability::Quorum));
        let RedriveOrder { origin, origin_uri, app, .. } = order;
        proposer.change(id, &Change::RedriveBegun(Box::new(Redrive { number, origin, origin_uri, app, letters })));
        proposer.milestone_after(level, Milestone::RedriveCommitted { queue: id, number });
        (self.asker, self.send_at, self.gathered) = (Some((asker, held)), proposer.now, Vec::new());
    }

    /// Sends the redrive under way if it is due, and returns when it is due again.
    fn send(&mut self, id: QueueId, loader: &mut Loader, proposer: &mut Proposer) -> Option<Timestamp> {
        let queue = &proposer.store.queues[&id];
        let redrive = queue
            .redrive
            .as_ref()
            .filter(|redrive| redrive.number == self.committed && !loader.is_still_waiting(self.wait))?;
        if self.send_at > proposer.now {
            return Some(self.send_at);
        }
        let mut cursor = Cursor::new(queue, &proposer.store.payloads, Bookmark::default());
        let mut next = self.gathered.last().map_or(Sequence::FIRST, |last| last.sequence + 1);
        while let Some(Range { start: sequence, .. }) = first_overlap(&redrive.letters, &(next..ALL.end)) {
            // A letter may have expired, or been purged, since the redrive began.
            if queue.first_wanted(&only(sequence)).is_some() {
                let Some((letter, _)) = cursor.read(sequence, loader, &mut proposer.outputs) else {
                    self.wait = loader.wait();
                    return None;
                };
                self.gathered.push(original_of(sequence, &letter));
            }
            next = sequence + 1;
        }
        let Redrive { number, origin, ref origin_uri, ref app, .. } = **redrive;
        let redelivery = Redelivery {
            source: proposer.address_of(id),
            number,
            origin: origin.queue,
            origin_uri: origin_uri.clone(),
            app: app.clone(),
            letters: std::mem::take(&mut self.gathered),
        };
        proposer.outputs.push_back(Output::Send(origin.partition, PartitionRequest::Redeliver(Box::new(redelivery))));
        self.send_at = proposer.now + RESEND_UNANSWERED;
        Some(self.send_at)
    }
}

fn answer(asker: ClientId, result: QueryResult, proposer: &mut Proposer) {
    proposer.after_commit(Output::Reply(asker, Reply::Answer(result)));
}

fn outcome(returned: u64, held: u64, refused: (String, u64)) -> QueryAnswer {
    let kept = [("a consumer of this queue holds them".to_owned(), held), refused];
    QueryAnswer::Redriven { returned, kept: kept.into_iter().filter(|&(_, count)| count > 0).collect() }
}

fn original_of(sequence: Sequence, letter: &Message<'_>) -> ReturnedLetter {
    // Removing the labels needs a new CRC, which would hide that the data no longer matches the old one.
    let stripped = labels::strip(letter).filter(|_| crc32c(letter.data) == letter.crc);
    let (format, crc, data) = match stripped {
        Some((format, data)) => (format, crc32c(&data), Bytes::from(data)),
        None => (letter.format, letter.crc, Bytes::copy_from_slice(letter.data)),
    };
    ReturnedLetter { sequence, guid: labels::original_guid(letter).unwrap_or(letter.guid), format, crc, data }
}

/// Stores returned letters at their origin unless they are a repeat, and answers their source once that is committed.
pub(super) fn receive(
    redelivery: &Redelivery,
    space: Space,
    queues: &mut LiveQueues,
    quotas: &mut Quotas,
    proposer: &mut Proposer,
) {
    let &Redelivery { source, number, origin: id, .. } = redelivery;
    let (refused, reason) = match proposer.store.queues.get(&id).map(|queue| queue.redrives_received.get(&source)) {
        Some(Some((last, refused))) if *last >= number => {
            (if *last == number { refused.clone() } else { vec![ALL] }, "it refused them before a restart".to_owned())
        }
        Some(_) => store(redelivery, space, queues, quotas, proposer),
        None => {
            // Retiring the id makes the refusal final: the queue cannot come to exist and take a later copy.
            if !proposer.store.retired.contains(&id) {
                proposer.restructure(Structure::Retire(id));
            }
            (vec![ALL], "it has just been deleted".to_owned())
        }
    };
    let reason = format!("{} does not take them: {reason}", redelivery.origin_uri);
    let answer = PartitionRequest::RedriveAnswered { queue: source.queue, number, refused, reason };
    proposer.after_commit(Output::Send(source.partition, answer));
}

/// Stores the letters that fit, and logs and returns which are refused, with the reason for the first of those.
fn store(
    redelivery: &Redelivery,
    space: Space,
    queues: &mut LiveQueues,
    quotas: &mut Quotas,
    proposer: &mut Proposer,
) -> (Vec<Range<Sequence>>, String) {
    let &Redelivery { source, number, origin: id, ref origin_uri, ref app, ref letters } = redelivery;
    let queue = proposer.queue(id);
    // After a restore from a backup, the address could be that of another queue.
    let is_origin = queue.uri() == *origin_uri && queue.settings().mode != Mode::Broadcast;
    let only_app @ Some(_) = queue.slot_of(app).filter(|_| is_origin) else {
        proposer.change(id, &Change::RedriveReceived { source, number, refused: &[ALL] });
        return (vec![ALL], format!("it has no app {app:?}"));
    };
    let offer = Offer { queue: id, producer: None, only_app, bytes: redelivery.logged_bytes(queue.apps.len()), space };
    let messages =
        letters.iter().map(|it| (Message { guid: it.guid, format: it.format, crc: it.crc, data: &it.data }, None));
    let refusals = queues[id].admit(&offer, messages, quotas, proposer).refusals;
    let mut refused = Vec::new();
    for (position, letter) in letters.iter().enumerate() {
        refusals.cause_at(position).into_iter().for_each(|_| extend(&mut refused, letter.sequence));
    }
    proposer.change_with_batch(id, &Change::RedriveReceived { source, number, refused: &refused });
    (refused, refusals.runs().next().map(|(cause, _)| cause.to_string()).unwrap_or_default())
}
