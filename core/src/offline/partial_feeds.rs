//! What is left in a checkpoint of each queue's last values and of where its retention begins.
//!
//! These parts are read apart from the store, which would refuse them if the slice with their queue or domain is lost.

use std::collections::BTreeMap;

use crate::id::{QueueId, Sequence, Timestamp};
use crate::record::codec::{Decoder, Malformed};
use crate::store::archive::{ARCHIVE, Archive, EXTENTS};
use crate::store::checkpoint::QUEUE;
use crate::store::last_values::{FRAME_BYTES, LastValues, VALUES, VALUES_SINCE, begins_with_value};

/// One queue's parts.
#[derive(Debug, Default)]
pub(super) struct PartialFeed {
    /// Its floor, without its extents.
    pub(super) archive: Option<Archive>,
    pub(super) values_since: Option<Sequence>,
    /// Whether no slice is missing between the queue's first part and its last.
    pub(super) is_whole: bool,
    /// The frames of values, in stretches that each begin with a value. Only a domain's key makes a table of them.
    stretches: Vec<Vec<Vec<u8>>>,
}

#[derive(Debug, Default)]
pub(super) struct PartialFeeds {
    pub(super) queues: BTreeMap<QueueId, PartialFeed>,
    /// The queue whose parts are being read.
    current: Option<QueueId>,
    /// After a gap, a frame may begin in the middle of a value.
    is_adrift: bool,
}

impl PartialFeeds {
    /// Looks at a checkpoint's next frame. Returns whether the store can do without it.
    pub(super) fn take(&mut self, kind: u32, mut body: Decoder<'_>) -> Result<bool, Malformed> {
        if ![QUEUE, ARCHIVE, EXTENTS, VALUES_SINCE, VALUES].contains(&kind) {
            return Ok(false);
        }
        let id = QueueId(body.u64()?);
        let feed = self.queues.entry(id).or_default();
        self.current = Some(id);
        match kind {
            QUEUE => feed.is_whole = true,
            ARCHIVE => feed.archive.insert(Archive::new(Sequence::FIRST, Timestamp(0))).restore(kind, &mut body)?,
            VALUES_SINCE => {
                (feed.values_since, feed.is_whole, self.is_adrift) = (Some(Sequence(body.u64()?)), true, false);
                feed.stretches.push(Vec::new());
            }
            VALUES => {
                let piece = body.rest();
                let begins = self.is_adrift && begins_with_value(piece);
                // A frame that is not full ends with a value, so the next begins with one.
                if begins || (self.is_adrift && piece.len() < FRAME_BYTES) {
                    feed.stretches.push(Vec::new());
                }
                if begins || !self.is_adrift {
                    if feed.stretches.is_empty() {
                        feed.stretches.push(Vec::new());
                    }
                    feed.stretches.last_mut().into_iter().for_each(|stretch| stretch.push(piece.to_vec()));
                }
                self.is_adrift &= !begins && piece.len() == FRAME_BYTES;
            }
            _ => {}
        }
        Ok(kind != QUEUE)
    }

    pub(super) fn note_gap(&mut self) {
        self.is_adrift = true;
        if let Some(feed) = self.current.take().and_then(|id| self.queues.get_mut(&id)) {
            feed.is_whole = false;
        }
    }
}

impl PartialFeed {
    pub(super) fn has_values(&self) -> bool {
        self.stretches.iter().any(|stretch| !stretch.is_empty())
    }

    /// The values that are intact, in a domain whose key is the property `name`.
    pub(super) fn take_values(&mut self, name: &str) -> LastValues {
        let mut values = LastValues::new(self.values_since.unwrap_or(Sequence::FIRST));
        for stretch in std::mem::take(&mut self.stretches) {
            let outcome = stretch.into_iter().try_for_each(|it| values.restore(VALUES, &mut Decoder::new(&it), name));
            self.is_whole &= outcome.is_ok();
            values.drop_unrestored();
        }
        values
    }
}
