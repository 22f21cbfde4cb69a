//! The frozen last values that readers are being sent.

use std::rc::{Rc, Weak};

use crate::id::Sequence;
use crate::request::Subscription;
use crate::store::last_values::{FrozenValues, LastValues};
use crate::store::queue::Queue;

/// A snapshot keeps each value that is replaced while it is read, so at worst it is a whole copy. Past this many, a new
/// reader shares the newest, and has more of the log to read after it.
const SNAPSHOTS_MAX: usize = 8;

pub(super) struct Snapshot {
    pub(super) values: FrozenValues,
    /// It includes every message below this.
    pub(super) end: Sequence,
}

#[derive(Default)]
pub(super) struct Snapshots(Vec<Weak<Snapshot>>);

impl Snapshots {
    /// The queue's values, or at least all those that these subscriptions can match.
    pub(super) fn take(&mut self, values: &LastValues, served: &[Subscription], queue: &Queue) -> Rc<Snapshot> {
        let (name, end) = (queue.settings().last_value_key().unwrap_or_default(), queue.next);
        let lists = served.iter().map(|subscription| subscription.expression.keys_for(name));
        if let Some(lists) = lists.collect::<Option<Vec<_>>>() {
            return Rc::new(Snapshot { values: values.freeze_only(&lists.concat()), end });
        }
        self.0.retain(|snapshot| snapshot.strong_count() > 0);
        let newest = self.0.last().and_then(Weak::upgrade);
        newest.filter(|newest| newest.end == end || self.0.len() >= SNAPSHOTS_MAX).unwrap_or_else(|| {
            let snapshot = Rc::new(Snapshot { values: values.freeze(), end });
            self.0.push(Rc::downgrade(&snapshot));
            snapshot
        })
    }

    /// Whether readers that have stalled should give theirs up.
    pub(super) fn are_scarce(&self) -> bool {
        self.0.iter().filter(|snapshot| snapshot.strong_count() > 0).count() > SNAPSHOTS_MAX / 2
    }
}
