//! The numbers of a cluster's parts.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u16);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )*};
}

numbers! {
    /// A node's number in its cluster. It stays the same when the node's disk is replaced.
    NodeId,
    /// One Raft group, with its journal and its queues.
    PartitionId,
    /// One pinned thread of a node.
    ShardId
}

impl PartitionId {
    /// The partition that also holds the catalog.
    pub const CATALOG: Self = Self(0);
}
