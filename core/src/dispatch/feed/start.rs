//! Judges what a reader of a feed asks for, and finds where in the queue that is.

use tickspool_wire::control::{Status, StatusCategory};
use tickspool_wire::{FeedRequest, Position, Start, Until};

use crate::domain::Mode;
use crate::id::{Epoch, Sequence, Timestamp};
use crate::request::{Placed, Profile, Reader, ValuesHeld};
use crate::store::archive::Archive;
use crate::store::last_values::LastValues;
use crate::store::queue::Queue;

const INVALID: i32 = -1;

/// A request that can be served, with its start and end as sequences where those are known.
#[derive(Clone, Copy)]
pub(in crate::dispatch) struct Placement {
    pub(super) request: FeedRequest,
    pub(super) next: Sequence,
    /// It gets no message from this one on.
    pub(super) until: Sequence,
    pub(super) takes_marks: bool,
    pub(super) wants_values: bool,
    /// It is resuming, and the last values that it has are still good.
    pub(super) has_values: bool,
    pub(super) values_held: ValuesHeld,
    pub(super) is_rewound: bool,
}

/// The position of a reader whose next message is `next`.
pub(super) fn position_before(next: Sequence, queue: &Queue) -> Position {
    let sequence = next.0 - 1;
    Position { epoch: queue.epoch_of(Sequence(sequence)).unwrap_or_default().0, sequence }
}

impl Placement {
    /// `None` if the reader is a consumer of one of the queue's apps.
    pub(in crate::dispatch) fn of(
        reader: &Reader,
        profile: &Profile,
        queue: &Queue,
        values: Option<&LastValues>,
    ) -> Result<Option<Self>, Status> {
        let is_broadcast = queue.settings().mode == Mode::Broadcast;
        let Some(request) = reader.feed.or(is_broadcast.then(FeedRequest::default)) else { return Ok(None) };
        let refuse =
            |(code, reason)| Status::new(StatusCategory::InvalidArgument, code, format!("{} {reason}", queue.uri()));
        check_domain(&request, queue).map_err(|reason| refuse((INVALID, reason.to_owned())))?;
        let (next, is_rewound) = match request.resumes_after {
            Some(position) => resume(position, request.newest_conflated, queue),
            None => (begin(request.start, queue).map_err(refuse)?, false),
        };
        let until = match request.until {
            Some(Until::Now) => queue.next,
            Some(Until::Sequence(last)) => Sequence(last.saturating_add(1)),
            Some(Until::Time(_)) | None => Sequence(u64::MAX),
        };
        // A stock SDK has no way to ask.
        let wants_values = request.start == Start::LastValues || !profile.features.feed;
        let has_values = request.resumes_after.is_some() && !is_rewound && values.is_some_and(|it| it.since() < next);
        Ok(Some(Self {
            request,
            next,
            until,
            takes_marks: profile.features.feed,
            wants_values,
            has_values,
            values_held: reader.values_held,
            is_rewound,
        }))
    }

    /// Whether it is an ordinary listener, which has a priority and counts as one of the queue's consumers.
    pub(in crate::dispatch) fn is_listener(&self) -> bool {
        self.request.start == Start::Live
    }

    /// What the reader is told with the answer to its open.
    pub(in crate::dispatch) fn answer(&self, queue: &Queue) -> Placed {
        let takes_snapshot = self.wants_values && queue.settings().keeps_last_values;
        // Until a reader has been told of a rewind or sent a snapshot, it must come back as it came this time.
        let after = match takes_snapshot || self.is_rewound {
            true => self.request.resumes_after,
            false => Some(position_before(self.next, queue)),
        };
        Placed { after: after.filter(|_| queue.settings().is_journaled()), end: queue.next.0 - 1 }
    }
}

fn check_domain(request: &FeedRequest, queue: &Queue) -> Result<(), &'static str> {
    let settings = queue.settings();
    match request.start {
        _ if request.conflates && settings.key.is_none() => Err("cannot be conflated, since its domain has no `key`"),
        Start::Live if settings.mode != Mode::Broadcast => {
            Err("is not a broadcast queue; to read it without consuming it, say where to start")
        }
        Start::LastValues if !settings.keeps_last_values => {
            Err("keeps no last values; give its domain `key` and `lastValue`")
        }
        _ => Ok(()),
    }
}

fn begin(start: Start, queue: &Queue) -> Result<Sequence, (i32, String)> {
    let archive = match (start, &queue.archive) {
        (Start::Live | Start::LastValues, _) => return Ok(queue.next),
        (_, Some(archive)) => archive,
        (_, None) => return Err((INVALID, "keeps nothing to replay; give its domain `retention`".to_owned())),
    };
    let not_kept = |what: String| (Status::NOT_KEPT, format!("no longer keeps {what}; {}", oldest(archive, queue)));
    let next = match start {
        Start::Time(time) => {
            return archive
                .seek(Timestamp(time))
                .ok_or_else(|| not_kept(format!("all since {}", Timestamp(time).date())));
        }
        Start::Sequence(sequence) => Sequence(sequence.max(1)),
        Start::After(position) => Sequence(position.sequence.saturating_add(1)),
        _ => archive.floor(),
    };
    match start {
        Start::After(position) if queue.is_foreign(position, queue.next) => {
            let (Position { epoch, sequence }, newest) = (position, position_before(queue.next, queue));
            let reason = format!(
                "has no message {sequence} of epoch {epoch}; it ends at message {} of epoch {}. It was made anew or \
                 restored, or lost its newest messages in a crash",
                newest.sequence, newest.epoch
            );
            Err((Status::UNKNOWN_POSITION, reason))
        }
        _ if next > queue.next => {
            Err((Status::UNKNOWN_POSITION, format!("has no message {next} yet; its next will be {}", queue.next)))
        }
        _ if next < archive.floor() => Err(not_kept(format!("message {next}"))),
        _ => Ok(next),
    }
}

fn oldest(archive: &Archive, queue: &Queue) -> String {
    match archive.oldest() {
        Some(extent) => {
            format!("the oldest is message {}, from about {}", archive.floor(), extent.first_arrival.date())
        }
        None => format!("it keeps none now, and its next will be message {}", queue.next),
    }
}

/// Where a reader goes on, and whether that is because the queue no longer has what the reader had.
fn resume(position: Position, newest_conflated: Option<Position>, queue: &Queue) -> (Sequence, bool) {
    if !queue.is_foreign(position, queue.next) {
        return (
            Sequence(position.sequence + 1),
            newest_conflated.is_some_and(|newest| queue.is_foreign(newest, queue.next)),
        );
    }
    // Epochs rise with time. The reader may have had all that is in its own and earlier ones, and nothing in a later one.
    let later = queue.epochs.iter().find(|&&(_, epoch)| epoch > Epoch(position.epoch));
    let next = later.map_or(queue.next, |&(first, _)| first).min(Sequence(position.sequence.saturating_add(1)));
    (next, true)
}
