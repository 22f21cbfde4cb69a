//! Opens a mode's queue, and checks on every connection that broker and domain can keep the mode's promise.

use std::time::Duration;

use tickspool_wire::control::DurabilityLevel;

use super::source::Source;
use crate::error::Mode;
use crate::protocol::Protocol;
use crate::protocol::queue_state::QueueState;
use crate::{Error, Queue, QueueOptions, StatusCategory, Subscription, Uri};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The default window of a mode that waits for a disk once for each batch.
const BATCHING_WINDOW: u64 = 32_768;

#[derive(Debug, Clone, Copy)]
enum Stage {
    Closed { until: Duration },
    Opening(Queue),
    Open(Queue),
}

#[derive(Debug)]
pub(super) struct Reader {
    mode: Mode,
    pub(super) uri: Uri,
    options: QueueOptions,
    wait_max: Duration,
    first_refusal: Option<Duration>,
    stage: Stage,
    /// The last of the queue's attachments that passed the check.
    checked: u32,
    is_newly_attached: bool,
    half_window: (usize, usize),
}

impl Reader {
    pub(super) fn new(mode: Mode, source: &Source) -> Result<Self, Error> {
        let mut options = QueueOptions::reader();
        options.exclusive = mode.keeps_log() && !source.competes;
        // A queue that was collected and made anew could not be told from one that has lost its data.
        options.keep = mode.keeps_log();
        options.subscriptions = source.subscriptions.clone();
        if options.subscriptions.is_empty() {
            let all = Subscription::all();
            options.subscriptions.push(if mode.keeps_log() {
                all.max_unconfirmed_messages(BATCHING_WINDOW)
            } else {
                all
            });
        }
        let half = |limit: fn(&Subscription) -> u64| {
            let least = options.subscriptions.iter().map(limit).filter(|&limit| limit > 0).min();
            usize::try_from(least.unwrap_or(1).div_ceil(2)).unwrap_or(usize::MAX)
        };
        Ok(Self {
            mode,
            uri: Uri::parse(&source.uri)?,
            half_window: (half(|it| it.messages), half(|it| it.bytes)),
            options,
            wait_max: source.wait_max,
            first_refusal: None,
            stage: Stage::Closed { until: Duration::ZERO },
            checked: 0,
            is_newly_attached: false,
        })
    }

    /// Whether this much, held unconfirmed, must be confirmed for the broker to keep sending.
    pub(super) fn fills_half_the_window(&self, messages: usize, bytes: usize) -> bool {
        messages >= self.half_window.0 || bytes >= self.half_window.1
    }

    /// The queue, once it has been opened.
    #[inline]
    pub(super) fn poll(&mut self, protocol: &mut Protocol) -> Result<Option<Queue>, Error> {
        match self.stage {
            Stage::Open(queue) if protocol.queues.get(queue).is_some_and(|it| it.attachments() == self.checked) => {
                Ok(Some(queue))
            }
            _ => self.advance(protocol),
        }
    }

    /// Whether the queue has been opened on a new connection since this was last asked.
    pub(super) fn take_new_attachment(&mut self) -> bool {
        std::mem::take(&mut self.is_newly_attached)
    }

    #[cold]
    fn advance(&mut self, protocol: &mut Protocol) -> Result<Option<Queue>, Error> {
        protocol.check_running()?;
        match self.stage {
            Stage::Closed { until } if protocol.now < until => protocol.wake_by(until),
            Stage::Closed { .. } if !protocol.is_connected() => {}
            Stage::Closed { .. } if protocol.has_readers() => {
                return Err(Error::Invalid("a delivery mode needs a client that reads no other queue"));
            }
            Stage::Closed { .. } => {
                // At most once needs no receipts on a broadcast queue, so that mode is checked once the queue is open.
                if self.mode.keeps_log() && !has_receipts(protocol) {
                    return Err(Error::NoReceipts(self.mode));
                }
                self.stage = Stage::Opening(protocol.open(protocol.now, &self.uri, self.options.clone())?);
            }
            Stage::Opening(queue) => {
                let Some(outcome) = protocol.take_completion(queue) else { return Ok(None) };
                self.stage = match outcome {
                    Ok(()) => Stage::Open(queue),
                    Err(_) => Stage::Closed { until: protocol.now + RETRY_PAUSE },
                };
                return match outcome {
                    Err(error) if !self.should_retry(&error, protocol.now) => Err(error),
                    _ => self.advance(protocol),
                };
            }
            Stage::Open(queue) => {
                let Some(state) = protocol.queues.get(queue) else {
                    return Err(protocol.inbox.cause_of_loss(queue).unwrap_or(Error::NotOpen));
                };
                self.check(state, has_receipts(protocol))?;
                (self.checked, self.is_newly_attached) = (state.attachments(), true);
                return Ok(Some(queue));
            }
        }
        Ok(None)
    }

    /// The reader that blocks an exclusive open may be a dead connection that the broker has yet to drop.
    fn should_retry(&mut self, error: &Error, now: Duration) -> bool {
        matches!(error, Error::Refused { category: StatusCategory::NotReady, .. })
            && now - *self.first_refusal.get_or_insert(now) < self.wait_max
    }

    fn check(&self, state: &QueueState, has_receipts: bool) -> Result<(), Error> {
        let need = match self.mode {
            Mode::AtMostOnce if state.broadcast => return Ok(()),
            _ if state.broadcast => "a priority or fanout domain, since a broadcast is never delivered again",
            Mode::AtLeastOnce | Mode::DuplicatesAllowed => return Ok(()),
            _ if !has_receipts => return Err(Error::NoReceipts(self.mode)),
            Mode::AtMostOnce => return Ok(()),
            _ if state.durability == Some(DurabilityLevel::Quorum) => return Ok(()),
            _ => "the durability level `quorum`; give its domain fileBacked storage and strong consistency",
        };
        Err(Error::Unsuitable { mode: self.mode, uri: self.uri.clone(), need })
    }
}

fn has_receipts(protocol: &Protocol) -> bool {
    protocol.connection.features().receipt && protocol.connection.features().sequence
}
