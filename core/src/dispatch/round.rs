//! What one round of deliveries from one queue is lent.

use std::collections::VecDeque;

use super::clients::Clients;
use super::loader::Loader;
use super::meter::Meter;
use crate::id::{Sequence, Timestamp};
use crate::request::Output;
use crate::store::payloads::Payloads;
use crate::store::queue::Queue;

pub(super) struct Round<'a> {
    pub(super) queue: &'a Queue,
    pub(super) visible: Sequence,
    pub(super) payloads: &'a Payloads,
    pub(super) clients: &'a mut Clients,
    pub(super) loader: &'a mut Loader,
    pub(super) outputs: &'a mut VecDeque<Output>,
    pub(super) meter: Meter<'a>,
    pub(super) now: Timestamp,
    /// The most that one app looks at, once it meets a message that was read back from the journal.
    pub(super) backlog_steps_max: usize,
    /// The messages looked at so far.
    pub(super) steps: usize,
}
