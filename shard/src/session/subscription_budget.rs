//! Keeps one connection's subscriptions within their limits.

use std::collections::BTreeMap;

use tickspool_core::{ClientRequest, Subscription};
use tickspool_wire::control::{Status, StatusCategory};

const SUBSCRIPTIONS_MAX: usize = 65_536;
const TEXT_BYTES_MAX: usize = 4 << 20;

#[derive(Default)]
pub(super) struct SubscriptionBudget {
    /// By handle and sub id: how many, and the length of their expressions.
    readers: BTreeMap<(u32, u32), (usize, usize)>,
    total: (usize, usize),
    /// By handle: the sub id of its latest configure, and what that reader had before, in case the partition refuses.
    replaced: BTreeMap<u32, (u32, (usize, usize))>,
}

impl SubscriptionBudget {
    /// Counts a request that is about to be sent, or refuses it.
    pub(super) fn count(&mut self, request: &ClientRequest) -> Result<(), Status> {
        let (key, subscriptions): (_, &[Subscription]) = match request {
            ClientRequest::Configure { handle, sub_id, subscriptions } => ((*handle, *sub_id), subscriptions),
            ClientRequest::Close { handle, roles } => match &roles.reader {
                Some(reader) => ((*handle, reader.sub_id), &[]),
                None => return Ok(()),
            },
            _ => return Ok(()),
        };
        let old = self.readers.get(&key).copied().unwrap_or_default();
        let new = (subscriptions.len(), subscriptions.iter().map(|it| it.expression.text().len()).sum());
        let total = (self.total.0 + new.0 - old.0, self.total.1 + new.1 - old.1);
        if (new.0 > old.0 && total.0 > SUBSCRIPTIONS_MAX) || (new.1 > old.1 && total.1 > TEXT_BYTES_MAX) {
            let text = format!(
                "the limit is {SUBSCRIPTIONS_MAX} subscriptions a connection, with {} MiB of expressions",
                TEXT_BYTES_MAX >> 20
            );
            return Err(Status::new(StatusCategory::Refused, -1, text));
        }
        match request {
            ClientRequest::Configure { .. } => self.replaced.insert(key.0, (key.1, old)),
            _ => self.replaced.remove(&key.0),
        };
        self.set(key, new);
        Ok(())
    }

    /// The partition has refused the handle's latest configure, so the subscriptions before it still count.
    pub(super) fn take_back(&mut self, handle: u32) {
        self.replaced.remove(&handle).into_iter().for_each(|(sub_id, old)| self.set((handle, sub_id), old));
    }

    fn set(&mut self, key: (u32, u32), new: (usize, usize)) {
        let old = if new.0 == 0 { self.readers.remove(&key) } else { self.readers.insert(key, new) };
        let old = old.unwrap_or_default();
        self.total = (self.total.0 + new.0 - old.0, self.total.1 + new.1 - old.1);
    }
}
