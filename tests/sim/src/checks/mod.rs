//! The broker's promises. They are judged from outside: by what clients hear, and by what the disk is asked.

pub(crate) mod bounds;
pub(crate) mod damage;
pub(crate) mod feed;
pub(crate) mod keys;
mod ledger;
pub(crate) mod order;
pub(crate) mod payload;
pub(crate) mod quota;
pub(crate) mod settings;

pub(crate) use ledger::{BackedUp, Ledger, MessageId, Posting, Seat};
