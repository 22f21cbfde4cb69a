//! Reads a range of a feed, and blocks while it does.

use std::time::{Duration, Instant};

use tickspool_client::{Client, Config, Error, FeedEvent, Message, QueueOptions, Update};

use crate::errors::{ConnectError, DataError, Raised, Result};

/// How soon a wait notices that it is no longer wanted.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(super) struct Range {
    pub(super) config: Config,
    /// How long the broker may be away.
    pub(super) timeout: Duration,
    pub(super) uri: String,
    pub(super) options: QueueOptions,
}

pub(super) enum Step {
    Message(Message),
    /// A snapshot begins, and replaces all that came before.
    Restart,
    /// Nothing has come for a while.
    Pause,
    End,
}

pub(super) struct RangeReader {
    client: Client,
    range: Range,
    away_since: Option<Instant>,
}

impl RangeReader {
    pub(super) fn open(range: Range) -> Result<Self> {
        let mut client = Client::connect(range.config.clone())?;
        client.open(&range.uri, range.options.clone())?;
        Ok(Self { client, range, away_since: None })
    }

    /// It holds nothing, so a close that fails loses nothing.
    pub(super) fn close(self) {
        let _ = self.client.close();
    }

    #[inline]
    pub(super) fn step(&mut self) -> Result<Step> {
        let Self { client, range: Range { uri, timeout, .. }, away_since } = self;
        // Only a call that may wait reads the clock.
        let update =
            client.next_update().map_or_else(|| client.receive_update_timeout(CHECK_INTERVAL), |it| it.map(Some));
        let loss = match update {
            Ok(Some(Update::Message(message))) => {
                *away_since = None;
                return Ok(Step::Message(message));
            }
            Ok(Some(Update::Event(_, FeedEvent::End))) | Err(Error::Ended) => return Ok(Step::End),
            Ok(Some(Update::Event(_, FeedEvent::SnapshotBegin))) => return Ok(Step::Restart),
            Ok(Some(Update::Event(_, FeedEvent::Lost { first, last }))) => {
                format!("dropped messages {first} to {last}")
            }
            Ok(Some(Update::Event(_, FeedEvent::Rewound(to)))) => format!("lost the messages after {}", to.sequence),
            Ok(_) if client.is_connected() => {
                *away_since = None;
                return Ok(Step::Pause);
            }
            Ok(_) if away_since.get_or_insert_with(Instant::now).elapsed() < *timeout => return Ok(Step::Pause),
            Ok(_) => {
                return Err(Raised::new::<ConnectError>(format!(
                    "the broker has been away for {timeout:?}, in a replay of {uri}"
                )));
            }
            Err(error) => return Err(error.into()),
        };
        Err(Raised::new::<DataError>(format!("{uri} {loss} while they were replayed")))
    }
}
