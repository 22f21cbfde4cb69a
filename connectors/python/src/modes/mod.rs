//! The delivery modes.

mod at_least_once;
mod at_most_once;
mod checkpointed;
mod exactly_once;

pub(crate) use self::at_least_once::AtLeastOnce;
pub(crate) use self::at_most_once::AtMostOnce;
pub(crate) use self::checkpointed::Checkpointed;
pub(crate) use self::exactly_once::ExactlyOnce;
