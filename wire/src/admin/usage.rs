//! Amounts of messages.

use std::ops::{AddAssign, SubAssign};

use serde::{Deserialize, Serialize};

/// What stored messages cost against a quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// How many there are.
    pub messages: u64,
    /// The bytes of their properties and payloads, as sent.
    pub bytes: u64,
}

impl AddAssign for Usage {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
    }
}

impl SubAssign for Usage {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.messages -= other.messages;
        self.bytes -= other.bytes;
    }
}
