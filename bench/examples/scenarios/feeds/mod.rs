//! What a stored feed costs: posting to it, replaying it, its last values, and many listeners.

mod clients;
mod listeners;
mod rates;
mod retained;
mod rivals;

pub(crate) use self::clients::{Replay, fill, start};
pub(crate) use self::listeners::listeners;
pub(crate) use self::rates::{posting, replay};
pub(crate) use self::retained::{memory, seek};
