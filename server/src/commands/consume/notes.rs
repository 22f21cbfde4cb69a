//! What `consume` says on standard error about a feed, where the output itself has room only for payloads.

use std::io::IsTerminal;

use serde_json::json;
use tickspool_client::{FeedEvent, Message, Position};

use crate::message_json::with_contents;
use crate::terminal::warn;

#[derive(Debug)]
pub(super) struct Notes {
    /// Whether the output shows snapshots and keys that leave, so that only faults need a note.
    is_output_complete: bool,
    has_seen_snapshot: bool,
}

impl Notes {
    pub(super) fn new(is_output_complete: bool) -> Self {
        Self { is_output_complete, has_seen_snapshot: false }
    }

    pub(super) fn event(&mut self, event: FeedEvent) {
        match event {
            FeedEvent::Lost { first, last } => {
                warn(format_args!("lost messages {first} to {last}, which the queue dropped before they were read"));
            }
            FeedEvent::Rewound(Position { sequence, .. }) => {
                warn(format_args!(
                    "the queue has lost its messages after {sequence}, and will use their numbers again"
                ));
            }
            _ if self.is_output_complete => {}
            FeedEvent::SnapshotBegin if std::mem::replace(&mut self.has_seen_snapshot, true) => {
                warn("the last values begin again, and replace all that was printed");
            }
            // Nothing is wrong, so this is only for a person who is watching.
            FeedEvent::SnapshotEnd(Position { epoch, sequence }) if std::io::stderr().is_terminal() => {
                warn(format_args!("those were the last values, as of {epoch}:{sequence}"));
            }
            _ => {}
        }
    }
}

/// Tells of a message that is not printed, because its payload would pass for one that matches.
pub(super) fn warn_of_leaving(message: &Message) {
    let place = json!({ "sequence": message.position().map(|position| position.sequence) });
    let line = with_contents(place, message.properties(), message.payload());
    warn(format_args!("a key left the subscription: {line}"));
}
