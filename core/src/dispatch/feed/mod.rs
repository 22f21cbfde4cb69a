//! The readers that only look at a queue's log: broadcast listeners, replays, and readers of last values.
//!
//! Each has a cursor, which walks from the disk through the recent batches to the live end. Nothing is kept for a reader
//! that is behind but its place. At the live end, a reader that asks for particular values stops walking, and an index
//! finds it for each message that it may want. It walks again as soon as its connection cannot take one.
//!
//! | Job | Parts |
//! |---|---|
//! | judge a request, and find where it starts | `start` |
//! | hold the log | `tail` for the newest batches, `read_ahead` for those on disk |
//! | move one reader through it | `reader`, `snapshot` |
//! | decide what that reader gets | `selection`, `ranking`, `line` for conflation |
//! | know which keys a stock listener has | `sent_keys`, `key_table` |
//! | write it | `output`, `encodings` |

mod encodings;
mod key_table;
mod line;
mod output;
mod ranking;
mod read_ahead;
mod reader;
mod readers;
mod selection;
mod sent_keys;
mod snapshot;
mod start;
mod tail;

pub(super) use self::readers::Feed;
pub(super) use self::start::Placement;
