//! All that a node does to the world outside its links.

use tickspool_core::{Notice, PartitionId};
use tickspool_shard::{Channel, PartitionError, PartitionPlan, Secret};
use tickspool_wire::admin::{Answer, CommandError};

use crate::error::BrokerError;
use crate::text::Style;

/// The machine around a [`Node`](super::Node). A member is named by its place among those that the node was made with.
pub trait System {
    /// Writes a line to the broker's log.
    fn log(&mut self, notice: Notice);

    /// Wakes a shard that has been sent something.
    fn wake(&mut self, member: usize, shard: usize);

    /// Looks at a member's data directory.
    fn directory_state(&mut self, member: usize) -> DirectoryState;

    /// Records that each of the member's partitions has a journal, so that one without files has lost them.
    ///
    /// # Errors
    /// The member file cannot be written.
    fn mark_formatted(&mut self, member: usize) -> Result<(), BrokerError>;

    /// Says where on the member's disk a replica has failed.
    fn locate_failure(&mut self, member: usize, partition: PartitionId, cause: PartitionError) -> BrokerError;

    /// Sets aside what the member's directory holds, for good if `keeps_data`, and plans a blank replica of each
    /// partition.
    ///
    /// # Errors
    /// The directory cannot be written.
    fn make_anew(&mut self, member: usize, keeps_data: bool) -> Result<Vec<PartitionPlan>, BrokerError>;

    /// Removes the damaged data that was set aside.
    fn remove_damaged(&mut self, member: usize);

    /// A partition belongs to this cluster, so no node of another may connect to it.
    fn learn_cluster(&mut self, partition: PartitionId, cluster: u128);

    /// Starts to connect to another node. The outcome goes to [`Node::dialled`](super::Node::dialled).
    fn dial(&mut self, channel: Channel);

    /// Starts to check a password. The outcome goes to [`Node::password_checked`](super::Node::password_checked).
    fn check_password(&mut self, check: PasswordCheck);

    /// Passes on the outcome of a command. For a session, its text goes to
    /// [`Node::finish_command`](super::Node::finish_command).
    fn answer(&mut self, caller: Caller, outcome: Result<Answer, CommandError>);
}

/// What has become of a data directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirectoryState {
    /// The directory has its member file.
    Present,
    /// The directory exists and is empty, as after its drive was replaced.
    Empty,
    /// The member file is gone, and the directory is missing or not empty. Its drive may only be unmounted.
    Missing,
}

/// A session, on one shard of one member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId {
    pub(super) member: usize,
    pub(super) shard: usize,
    pub(super) number: u64,
}

/// Who waits for a command.
#[derive(Clone, Copy, Debug)]
pub enum Caller {
    /// An admin session, which wants its answer in this style.
    Session(SessionId, Style),
    /// The node's own driver, which has every right, and gave the command this number.
    Local(u64),
}

/// A password that a session has given.
#[derive(Debug)]
pub struct PasswordCheck {
    /// The session.
    pub session: SessionId,
    /// The name of the user that the session claims to be.
    pub user: String,
    /// The password, as the session sent it.
    pub password: Secret,
    /// That user's hash. For an unknown user it is another's, so that the time taken does not tell which users exist.
    pub password_hash: String,
    /// Whether the hash is that user's own.
    pub is_known: bool,
}
