//! How a message, or a feed's event, is printed.

use serde_json::json;
use tickspool_client::{FeedEvent, Message, Position};

use crate::exact_json::ExactJson;
use crate::message_json::with_contents;

#[derive(Debug, Clone, Copy, clap::Args)]
pub(super) struct Format {
    /// Print each message as a line of JSON, with its properties, in the form that `post --json` reads
    ///
    /// A property whose name is not UTF-8 goes into "base64_properties", under the base64 of its name.
    #[arg(long)]
    json: bool,

    /// Print payloads exactly, with no line feed after each
    #[arg(long, conflicts_with = "json")]
    raw: bool,
}

impl Format {
    pub(super) fn is_json(self) -> bool {
        self.json
    }

    pub(super) fn has_lines(self) -> bool {
        !self.raw
    }

    pub(super) fn print(self, message: &Message, mut append: impl FnMut(&[u8])) {
        if self.json {
            append(to_json(message).to_string().as_bytes());
        } else {
            append(message.payload());
        }
        if self.has_lines() {
            append(b"\n");
        }
    }
}

fn to_json(message: &Message) -> ExactJson {
    let mut place = json!({
        "guid": message.guid().to_string(),
        // The epoch is a string, since it has more digits than a reader that uses floats would keep.
        "epoch": message.position().map(|position| position.epoch.to_string()),
        "sequence": message.position().map(|position| position.sequence),
        "arrival": message.arrival().map(|time| humantime::format_rfc3339_nanos(time).to_string()),
        "attempts": message.failed_attempts(),
    });
    let flags = [
        ("snapshot", message.is_snapshot()),
        ("conflated", message.is_conflated()),
        ("left", message.has_left_filter()),
    ];
    for (name, _) in flags.into_iter().filter(|&(_, is_set)| is_set) {
        place[name] = true.into();
    }
    with_contents(place, message.properties(), message.payload())
}

/// The line of JSON for an event that changes what the messages around it mean.
pub(super) fn event_line(event: FeedEvent) -> Option<String> {
    let at =
        |name, Position { epoch, sequence }| json!({ "event": name, "epoch": epoch.to_string(), "sequence": sequence });
    let line = match event {
        FeedEvent::SnapshotBegin => json!({ "event": "snapshot-begin" }),
        FeedEvent::SnapshotEnd(position) => at("snapshot-end", position),
        FeedEvent::Rewound(position) => at("rewound", position),
        FeedEvent::Lost { first, last } => json!({ "event": "lost", "first": first, "last": last }),
        _ => return None,
    };
    Some(format!("{line}\n"))
}
