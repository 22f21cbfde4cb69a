//! The catalog: a cluster's domains, aliases and users, and the address of every queue.
//!
//! It is a replicated state machine of its own, in the log of partition 0. A [`Catalog`] changes only by applying a
//! [`CatalogRecord`]. The partition's leader decides on those records with its `controller`.

mod state;
mod users;

pub use self::state::{Binding, FileKey, FileReader, NameInfo};
pub(crate) use self::state::{Catalog, CatalogRecord, CatalogSetting, Listing, Target};
pub use self::users::{User, Users, covers};
